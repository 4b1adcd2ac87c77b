"""`tw.distributed.moe` on CPUs over gloo, against the layer in one process."""

import contextlib
import functools
import io
import runpy
import tempfile
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from expert_shares import BY_TOKEN, ROUTES, Shares
from rank_helpers import cache_of_its_own, is_last, new_group, on_ranks
from targets import BF16
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import tilewright as tw
from tilewright.commands.cli import main
from tilewright.distributed import configure, moe, probes, tune, tuning
from tilewright.distributed.experts import checks, layer, links
from tilewright.distributed.experts.records import ExpertRoute
from tilewright.distributed.experts.tuning import ExpertRace
from tilewright.distributed.routes import WHOLE, pipelined
from tilewright.planning.devices import CATALOG
from tilewright.storage import store

pytestmark = [
    pytest.mark.newest,
    pytest.mark.skipif(not dist.is_available(), reason="this torch has no torch.distributed"),
]


def uneven():
    return [7, 0, 11, 1][: dist.get_world_size()]


def each_route():
    for method, pipeline in ROUTES:
        with probes.forced(pipeline):
            yield method


@contextlib.contextmanager
def routes_taken():
    with mock.patch.object(layer, "_begin_chunks", wraps=layer._begin_chunks) as begin:
        yield lambda: begin.call_args.args[-1]


@on_ranks(2, 3, 4)
def test_results_and_gradients_by_every_route():
    ranks = dist.get_world_size()
    for method in each_route():
        for tokens in ([6] * ranks, uneven(), uneven()[::-1], [0] * ranks):
            Shares(tokens, biased=True).check(method=method)
        Shares(uneven(), dtype=BF16).check(tolerance=0.02, method=method)


@on_ranks(2)
def test_only_some_gradients():
    for method in each_route():
        for wanted in ((), ("x",), ("expert_weights",), ("down",)):
            Shares([5, 8], wanted=wanted).check(method=method)


@on_ranks(3)
def test_ids_that_crowd_one_rank_or_name_no_expert():
    for method in each_route():
        for choose in (lambda ids: ids % 2 + 4, lambda ids: ids * 3 - 4, lambda ids: (ids - 2**31).int()):
            shares = Shares([5, 8, 3])
            shares.whole["expert_ids"] = choose(shares.whole["expert_ids"])
            shares.check(method=method)


@on_ranks(2)
def test_the_keywords_of_the_layer():
    def paired(x, gate_up, down, **rest):
        return moe(x, gate_up.chunk(2, 1), down, **rest)

    def batched(**given):
        out = moe(**given | {name: given[name].unflatten(0, (2, -1)) for name in BY_TOKEN})
        assert out.dim() == 3
        return out.mul_(1).flatten(0, 1)

    for method in each_route():
        Shares([4, 6]).check(paired, method=method)
        Shares([4, 6]).check(batched, method=method)
        Shares([4, 6]).check(lambda **given: moe(**given).mul_(1), method=method)
        Shares([4, 6], gated=False).check(method=method, activation=torch.tanh)
        Shares([4, 6], dtype=BF16, wanted=(), size=128).check(tolerance=0.02, method=method, precision="fp8")
        with torch.autocast("cpu", BF16):
            assert Shares([4, 6]).check(tolerance=0.02, method=method).dtype == BF16


@on_ranks(2)
def test_quantised_experts_are_trained_through():
    def in_4_bits(gate_up, down, **rest):
        return moe(gate_up=tw.quantize(gate_up, "nvfp4"), down=tw.quantize(down, "mxfp4"), **rest)

    shares = Shares([4, 6], dtype=BF16, wanted=("x", "expert_weights"), size=64, width=32)
    for name, form in (("gate_up", "nvfp4"), ("down", "mxfp4")):  # values that quantising again keeps
        shares.whole[name] = tw.quantize(shares.whole[name], form).dequantize(BF16)
    for method in each_route():
        shares.check(in_4_bits, tolerance=0.02, method=method)


@on_ranks(2)
def test_more_tokens_than_a_post_can_count():
    Shares([3, 33_000], wanted=(), size=4, width=4).check(method="all_gather")


@on_ranks(3)
def test_all_to_all_sends_a_token_once_to_each_rank_that_needs_it():
    shares = Shares([4, 4, 4], wanted=())
    shares.whole["expert_ids"] = torch.tensor([[0, 1, 0], [0, 5, 4], [2, 9, -1], [9, 9, 9]] * 3)
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as swap:
        shares.check(method="all_to_all")
    assert swap.call_args_list[1].args[3] == [2, 1, 1]


@on_ranks(2)
def test_all_to_all_runs_no_operator_that_waits_for_the_device():
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
            assert not {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(operator.tags), operator
            return operator(*arguments, **keywords or {})

    ids = torch.tensor([[0, 1], [3, 0], [2, 9]])
    with Watch():
        first, second = links.all_to_all_links(dist.group.WORLD, ids.split(2), experts_per_rank=2)
    assert (first.sent.tolist(), first.to_ranks) == ([0, 1, 1], [2, 1])
    assert (second.sent.tolist(), second.to_ranks) == ([0], [0, 1])


@on_ranks(2)
def test_each_chunk_travels_beside_another_s_products_under_a_budget():
    events, begin, on = [], links._begin, checks.Layer.on

    def noting(collective, target, *rest):
        arrival = begin(collective, target, *rest)
        if target.shape[1] != 32:
            return arrival
        events.append("send")
        return lambda: events.append("wait") or arrival()

    def multiplying(self, *tensors, **changes):
        part = on(self, *tensors, **changes)
        events.append(changes["sms"])
        part.register_hook(lambda grad: events.append("back"))
        return part

    def on_a_card(given):
        given, setting = checks.checked(given)
        return given, setting._replace(device=CATALOG["h100"], takes_budget=True)

    shares = Shares([4, 6])
    with (
        mock.patch.object(links, "_begin", noting),
        mock.patch.object(layer, "checked", on_a_card),
        probes.forced(pipelined(2, 16)),
    ):
        for method in checks.METHODS:
            moe(**shares.own(), method=method)  # the first call's checks multiply too
            events.clear()
            with mock.patch.object(checks.Layer, "on", multiplying):
                shares.check(method=method)
            forward, backward = (
                ["send", "send", *["wait", work, "send"] * 2, "wait", "wait"] for work in (116, "back")
            )
            assert events == forward + backward


@on_ranks(3)
def test_a_token_s_bits_do_not_depend_on_the_others():
    shares = Shares([9, 9, 9], dtype=BF16, wanted=())
    own = shares.own()
    whole = moe(**own, batch_invariant=True)
    with probes.forced(pipelined(2)):
        few = moe(**own | {name: own[name][: dist.get_rank() + 1] for name in BY_TOKEN}, batch_invariant=True)
    assert torch.equal(whole[: len(few)], few)
    with pytest.raises(ValueError, match="batch_invariant=True rules out all_gather"):
        moe(**own, method="all_gather", batch_invariant=True)


@on_ranks(2)
def test_checkpoints_compiling_and_a_second_backward_pass():
    def checkpointed(reentrant, method, **given):
        return checkpoint(lambda *tensors: moe(*tensors, method=method), *given.values(), use_reentrant=reentrant)

    def twice(**given):
        out = moe(**given)
        torch.autograd.grad(out.sum(), given["x"], retain_graph=True)
        return out

    compiled = torch.compile(lambda **given: moe(**given) * 1, backend="aot_eager")
    for method in each_route():
        for reentrant in (False, True):
            Shares([0, 6], width=8).check(functools.partial(checkpointed, reentrant), method=method)
        Shares([4, 6]).check(twice, method=method)
        Shares([4, 6]).check(compiled, method=method)
    own = Shares([4, 6]).own()
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.autograd.grad(moe(**own).sum(), own["x"], create_graph=True)


@on_ranks(2)
def test_across_hosts():
    with new_group(shares_memory=False) as group:
        for method in checks.METHODS:
            Shares([4, 6]).check(group=group, method=method)


@on_ranks(3)
def test_the_untuned_route_follows_k():
    with routes_taken() as last:
        for top_k, method in ((3, "all_gather"), (2, "all_to_all")):
            Shares([4, 6, 2], top_k=top_k).check()
            assert last() == ExpertRoute(method, WHOLE)


@on_ranks(2)
def test_the_example_matches_one_process():
    example = runpy.run_path(Path(__file__).parents[2] / "examples" / "expert_parallel_moe.py")
    for method in checks.METHODS:
        losses = example["train"](torch.device("cpu"), example["Sizes"](16, 32, 8), 3, method)
        assert all(parallel == pytest.approx(whole, rel=1e-5) for parallel, whole in losses)
        assert losses[-1][0] < 0.9 * losses[0][0]


# Faults


@on_ranks(2)
def test_calls_that_differ_raise_on_all_ranks_and_leave_the_group_usable():
    shares = Shares([4, 6])
    own = shares.own()
    changes = {
        r"k is 3 on rank 0 but 2 on rank 1": {name: own[name][:, :2] for name in BY_TOKEN[1:]},
        r"shape of down is \[2, 32, 16\] on rank 0 but \[1, ": {name: own[name][:1] for name in ("gate_up", "down")},
        r"requires_grad is x, .* on rank 0 but expert_weights": {"x": own["x"].detach()},
        r"method is all_gather or all_to_all on rank 0 but all_to_all": {"method": "all_to_all"},
    }
    for text, change in changes.items():
        with pytest.raises(RuntimeError, match=text):
            moe(**own | (change if is_last() else {}))
    shares.check()


@on_ranks(2)
def test_a_wrong_argument_on_one_rank_is_named_on_all():
    shares = Shares([4, 6])
    own = shares.own()
    changes = {
        "method": {"method": "fused"},
        "expert_ids": {"expert_ids": own["expert_ids"][1:]},
        "down": {"down": own["down"].mT},
        "activation": {"activation": "none"},
        "x has type list": {"x": [1.0]},
        "sms": {"sms": [3]},
        "schedule": {"schedule": "auto"},
    }
    for text, change in changes.items():
        with pytest.raises((TypeError, ValueError) if is_last() else RuntimeError, match=text):
            moe(**own | (change if is_last() else {}))
    shares.check()


@on_ranks(2)
def test_a_rank_that_skips_the_backward_pass_is_named():
    shares = Shares([4, 0])
    with new_group() as group:
        out = moe(**shares.own(), group=group)
        with pytest.raises(RuntimeError, match="the gradient of the result in moe on rank 0 but moe on rank 1"):
            moe(**shares.own(), group=group) if is_last() else out.sum().backward()
        configure(group, timeout=0.2)
        if is_last():
            time.sleep(0.6)
        else:
            with pytest.raises(RuntimeError, match="rank 1 did not make the call"):
                moe(**shares.own(), group=group)
        configure(group, timeout=30)
        shares.check(group=group)


@on_ranks(2)
def test_a_rank_that_fails_within_a_call_ends_the_group():
    own = Shares([4, 6], wanted=()).own()
    with new_group() as group:
        # As with NCCL, the peer only queues its part.
        failing = mock.patch.object(dist, links.REDUCE_SCATTER, side_effect=MemoryError if is_last() else None)
        with failing, contextlib.suppress(MemoryError):
            moe(**own, group=group)
        with pytest.raises(RuntimeError, match=r"rank 1 failed within an unfused call.*make a new one"):
            configure(group)


# Tuning


@on_ranks(2)
def test_tune_records_the_fastest_route_of_each_method():
    fastest, gathering = ExpertRoute("all_to_all", pipelined(4)), ExpertRoute("all_gather", pipelined(2))
    seconds = mock.patch.object(
        ExpertRace, "_seconds", lambda _, route, n: {fastest: 0.5, gathering: 0.7}.get(route, 1)
    )
    shares = Shares([9, 12])
    own = shares.own()
    with tempfile.TemporaryDirectory() as folder, cache_of_its_own(folder), routes_taken() as last, seconds:
        assert not tune(moe, *own.values(), save=False).saved and not store.paths()
        found = tune(moe, **own)
        assert (found.choice, found.saved, len(found.trials)) == (fastest, True, 8)
        assert "all_to_all, pipelined in 4 chunks    500000.0 us  <- chosen" in str(found)
        assert all(each.grad is None for each in own.values())
        for other, keywords, route in (
            (Shares([16, 2]), {}, fastest),
            (shares, {"method": "all_gather"}, gathering),
            (Shares([17, 2]), {}, ExpertRoute("all_gather")),
        ):
            other.check(**keywords)
            assert last() == route
        with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.suppress(SystemExit):
            main(["records", "list"])
        assert is_last() or "moe" in printed.getvalue()


@on_ranks(2)
def test_tune_times_real_calls_and_passes_over_a_wrong_route():
    def losing(self, seen):
        return home(self, seen * (not is_last()))

    home, own = links.AllToAll.home, Shares([9, 12]).own()
    with mock.patch.object(links.AllToAll, "home", losing), mock.patch.object(tuning, "_ROUNDS", 1):
        found = tune(moe, **own, save=False)
    assert found.choice.method == "all_gather"
    for route, time_us, objection in found.trials:
        assert time_us > 0 if route.method == "all_gather" else "result differs" in objection
    with pytest.raises(TypeError, match="save=1"):
        tune(moe, **own, save=1)


def test_it_needs_a_group():
    with pytest.raises(ValueError, match="init_process_group"):
        tw.distributed.moe(*[torch.ones(1, 1)] * 5)
