"""`tw.distributed` on CPUs over gloo. Each check runs on every rank of worlds that are started once."""

import contextlib
import functools
import gc
import importlib.util
import itertools
import os
import resource
import runpy
import tempfile
import time
import weakref
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from collective_cases import FUNCTIONS, GATHER, REDUCE, SCATTER, Case, EightBitCase
from fused_stand_in import standing_in
from quantized import E4M3, E5M2
from rank_helpers import fusing_group, is_last, new_group, on_ranks, ones
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import tilewright as tw
from tilewright.distributed import (
    all_gather_matmul,
    check,
    configure,
    dispatch,
    matmul_all_reduce,
    matmul_reduce_scatter,
    probes,
    tune,
    unfused,
)
from tilewright.distributed import channel as channels
from tilewright.distributed.groups import state_of
from tilewright.distributed.routes import FUSED, WHOLE, pipelined
from tilewright.kernels.arguments import ArenaWord, Fault, LocalWord
from tilewright.spec.call import Call, Communication, Operand

pytestmark = [
    pytest.mark.newest,
    pytest.mark.skipif(not dist.is_available(), reason="this torch has no torch.distributed"),
]

EVERYTHING = {"bias": True, "c": True, "alpha": 0.5, "beta": -2.0}
SHAPES = [((12, 16), 0), ((7, 16), 0), ((1, 16), 0), ((2, 12, 16), 1), ((3, 5, 16), 1), ((5, 2, 16), 0)]
EMPTY_SHAPES = [((0, 16), 0), ((6, 0), 0), ((0, 6, 4), 1), ((3, 0, 4), 1)]


# Results


@on_ranks(2)
def test_ranks_must_agree_on_alpha_and_on_an_all_reduce_s_addend():
    with pytest.raises(RuntimeError, match=r"alpha is 1\.0 on rank 0 but 2\.0 on rank 1"):
        all_gather_matmul(*ones(), alpha=1 + dist.get_rank())
    with pytest.raises(RuntimeError, match=r"c is unread on rank 0 but added with beta=1\.0 on rank 1"):
        matmul_all_reduce(*ones(), c=torch.ones(8) if is_last() else None)


@on_ranks(2)
def test_a_rank_that_misses_the_group_s_collective_ends_the_group():
    failure = MemoryError if is_last() else None
    with new_group() as group:
        # As with NCCL, the peer only queues its part.
        with mock.patch.object(dist, "all_reduce", side_effect=failure), contextlib.suppress(MemoryError):
            matmul_all_reduce(*ones(), group)
        for call in (configure, lambda group: matmul_all_reduce(*ones(), group)):
            with pytest.raises(RuntimeError, match=r"rank 1 failed within an unfused call.*make a new one"):
                call(group)


@on_ranks(2, 3)
def test_a_bare_call_takes_a_short_way_that_its_peers_need_not():
    with new_group() as group, mock.patch.object(unfused, "run_bare", wraps=unfused.run_bare) as run_bare:
        for function in FUNCTIONS:
            Case(function, out_dtype=torch.float32, dtype=torch.bfloat16).check(group)
            Case(function, c=is_last(), beta=0.0).check(group)
        Case(GATHER, bias=True, activation="swiglu", alpha=0.5, return_gathered=True).check(group)
        assert run_bare.call_count == (4 if is_last() else 7)
        run_bare.reset_mock()
        for case in (Case(SCATTER, alpha=0.5), Case(REDUCE, bias=True), Case(SCATTER, (7, 16)), Case(GATHER, (7, 16))):
            case.check(group)
        assert not run_bare.called


@on_ranks(2, 3, 4)
def test_every_shape_whole_and_pipelined():
    for route, function, (shape, dim) in itertools.product((WHOLE, pipelined(2)), FUNCTIONS, SHAPES):
        with probes.forced(route):
            Case(function, shape, dim=dim, return_gathered=function == GATHER, **EVERYTHING).check()
        assert probes.last_route() == route


@on_ranks(2)
def test_empty_products():
    for route, function in itertools.product((WHOLE, pipelined(2)), FUNCTIONS):
        with probes.forced(route):
            for shape, dim in EMPTY_SHAPES:
                Case(function, shape, dim=dim, bias=True, tracked="a b bias").check()
            Case(function, n=0, return_gathered=function == GATHER).check()


@on_ranks(2)
def test_dtypes_layouts_and_epilogues():
    variants = [
        {"dtype": torch.bfloat16},
        {"dtype": torch.float16, "linear": True, "bias": True},
        {"dtype": torch.bfloat16, "out_dtype": torch.float32, "alpha": 3.0},
        {"dtype": torch.bfloat16, "c": True},
        {"activation": "gelu"},
        {"activation": tw.Gated("gelu", interleaved=True, limit=1.0), **EVERYTHING},
    ]
    for function, variant in itertools.product(FUNCTIONS, variants):
        Case(function, **variant).check()
    with probes.forced(pipelined(4)):
        for function in FUNCTIONS:
            Case(function, (1100, 8)).check()


@on_ranks(2)
def test_out_with_any_strides_and_as_c():
    for route, function, (shape, dim) in itertools.product((WHOLE, pipelined(2)), FUNCTIONS, SHAPES[::5]):
        case = Case(function, shape, dim=dim, c=True)
        c = case.arguments()[2]["c"]
        out = c.transpose(0, -2).mT.contiguous().mT.transpose(0, -2)
        with probes.forced(route):
            assert case.check(out=out, c=out) is out
            case._replace(c=False).check(out=c, c=torch.full_like(c, torch.nan), beta=0)


@on_ranks(2)
def test_an_even_matrix_is_not_copied():
    class Listing(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
            if not operator.is_view and "empty" not in operator.__name__:
                names.append(operator.__name__)
            return operator(*arguments, **keywords or {})

    (a, b), partial, whole = ones(), torch.ones(12, 8), torch.ones(24, 4)
    by_hand = {
        "reduce_scatter": lambda: dist.reduce_scatter_tensor(partial.new_empty(6, 8), partial),
        "all_gather": lambda: dist.all_gather_into_tensor(whole, a),
        "all_reduce": lambda: dist.all_reduce(partial),
    }
    for collective, plain in by_hand.items():
        names = []
        with Listing():
            plain()
        expected, names = names, []
        with mock.patch("tilewright.ops.eager.run", return_value=partial) as product, Listing():
            dispatch.run(dist.group.WORLD, Call(Operand(a), Operand(b), communication=Communication(collective)))
        assert (names, product.call_count) == (expected, 1)


@on_ranks(2)
def test_a_budget_keeps_to_our_kernels():
    if importlib.util.find_spec("triton") and not torch.cuda.is_available():  # then it interprets them
        with mock.patch.object(torch, "add", None), mock.patch.object(torch.Tensor, "mul_", None):
            Case(SCATTER, (2, 3, 16), dim=1, bias=True, alpha=0.5).check(sms=1, backend="triton")
            EightBitCase(GATHER, (2, 3, 16), 1).check(sms=1, backend="triton")


@on_ranks(2, 3)
def test_gradients():
    for function, (shape, dim) in itertools.product(FUNCTIONS, (SHAPES[2], SHAPES[4])):
        Case(function, shape, dim=dim, tracked="a b bias c", activation="swiglu", **EVERYTHING).check()
    for function, tracked in itertools.product(FUNCTIONS, ("a", "b", "bias")):
        Case(function, (7, 16), tracked=tracked, bias=True, linear=True).check()
    with probes.forced(pipelined(2)):
        for shape, dim in SHAPES[::4]:
            Case(GATHER, shape, dim=dim, tracked="a b", return_gathered=True, activation="relu").check()


@on_ranks(2)
def test_autocast_and_the_backward_pass_keeps_its_options():
    a, b, _ = Case(SCATTER, tracked="a b").arguments()
    with torch.autocast("cpu", torch.bfloat16), tw.sm_budget(7):
        result = matmul_reduce_scatter(a, b, method="unfused", sms=9)
    with mock.patch.object(dispatch, "run", wraps=dispatch.run) as run:
        result.sum().backward()
    call = run.call_args.args[1]
    assert (*call.communication[:2], call.request.sms) == ("all_gather", "unfused", 7)
    assert (result.dtype, a.grad.dtype, b.grad.dtype) == (torch.bfloat16, torch.float32, torch.float32)
    with pytest.raises(NotImplementedError, match="second derivative"):
        torch.autograd.grad(matmul_all_reduce(a, b).sum(), a, create_graph=True)


@on_ranks(4)
def test_subgroups():
    rank = dist.get_rank()
    groups = [dist.new_group(members) for members in ([0, 2], [1, 3])]
    for function in FUNCTIONS:
        Case(function, (5 + 2 * (rank % 2), 16), tracked="a b").check(groups[rank % 2])
    with pytest.raises(ValueError, match="member"):
        matmul_all_reduce(*ones(), groups[1 - rank % 2])


@on_ranks(2)
def test_compiled_with_dynamic_shapes_and_a_result_that_one_rank_drops():
    def block(x, weight, size):
        hidden = all_gather_matmul(x, weight, gathered_size=size, activation="silu")
        spare = matmul_all_reduce(hidden.detach(), weight.detach().mT)
        result = matmul_reduce_scatter(hidden, weight.mT, c=x)
        return (result, spare) if keeps_spare else (result,)

    keeps_spare = is_last()
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend="aot_eager")
    for size, stance in ((11, "default"), (20, "fail_on_recompile")):
        x, weight, _ = Case(GATHER, (size, 16), tracked="a b").arguments()
        with torch.compiler.set_stance(stance):
            found, expected = (function(x, weight, size) for function in (compiled, block))
        torch.testing.assert_close(found, expected)
        torch.testing.assert_close(*(torch.autograd.grad(each[0].sum(), (x, weight)) for each in (found, expected)))


@on_ranks(2)
def test_checkpointed_eagerly_and_compiled_with_static_shapes():
    def wrap(function):
        return lambda *arguments, **options: checkpoint(function, *arguments, use_reentrant=False, **options)

    case = Case(SCATTER, (7, 16), tracked="a b", activation="relu")
    case.check(wrap=wrap)
    case.check(wrap=lambda function: torch.compile(wrap(function), fullgraph=True, backend="aot_eager"))


@on_ranks(2)
def test_a_compiled_checkpoint_repeats_no_call_whatever_its_policy():
    def block(x, weight):
        return matmul_all_reduce(x.sin(), weight).sin()

    def checkpointed(x, weight, **options):
        return checkpoint(block, x, weight, use_reentrant=False, **options)

    def recompute_everything():
        return create_selective_checkpoint_contexts(lambda *_, **__: CheckpointPolicy.PREFER_RECOMPUTE)

    leaves = torch.randn(4, 8, requires_grad=True), torch.randn(8, 8, requires_grad=True)
    expected = torch.autograd.grad(block(*leaves).sum(), leaves)
    for options in ({}, {"context_fn": recompute_everything}):
        compiled = torch.compile(checkpointed, fullgraph=True, backend="aot_eager")
        with mock.patch.object(dispatch, "run", wraps=dispatch.run) as run:
            found = torch.autograd.grad(compiled(*leaves, **options).sum(), leaves)
        torch.testing.assert_close(found, expected)
        assert run.call_count == 1


@on_ranks(3)
def test_the_example_matches_one_process():
    example = runpy.run_path(Path(__file__).parents[2] / "examples" / "tensor_parallel_mlp.py")
    losses = example["train"](torch.device("cpu"), example["Sizes"](7, 32, 8), 3, "auto")
    assert all(parallel == pytest.approx(whole, rel=1e-5) for parallel, whole in losses)
    assert losses[-1][0] < 0.9 * losses[0][0]


# 8-bit operands


@on_ranks(3)
def test_each_ranks_scales_apply_to_its_own_rows_and_columns():
    kinds = [
        {},
        {"scalings": ("tensor", "tensor"), "dtypes": (E5M2, E4M3)},
        {"scalings": ("either", "row"), "dtypes": (torch.int8, torch.int8)},
    ]
    for route, function in itertools.product((WHOLE, pipelined(2)), FUNCTIONS):
        with probes.forced(route):
            for (shape, dim), kind in itertools.product([*SHAPES[:3], *SHAPES[4:], *EMPTY_SHAPES[:2]], kinds):
                EightBitCase(function, shape, dim, **kind).check()
            EightBitCase(function, dtypes=(torch.int8, torch.int8), scalings=None).check()
            EightBitCase(function).check(bias=None, alpha=1.0, out_dtype=None, fast_accum=True)
    for shape, dim in SHAPES[1::3]:
        EightBitCase(GATHER, shape, dim).check(return_gathered=False)


@on_ranks(2)
def test_8_bit_calls_compile_and_are_tuned():
    def compiled(function):
        return torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")

    EightBitCase(GATHER, (2, 7, 16), 1).check(wrap=compiled, fast_accum=True)
    for function in (SCATTER, GATHER):
        a, b, options = EightBitCase(function, (7, 16)).arguments()
        found = tune(getattr(tw.distributed, function), a, b, save=False, method="unfused", **options)
        assert len(found.trials) > 1 and not any(trial.objection for trial in found.trials)


@on_ranks(2)
def test_quantized_operands_bring_their_scales_and_each_rank_counts_its_flops():
    x, weight = tw.quantize(torch.randn(6, 16), "row"), tw.quantize(torch.randn(8, 16), "row")
    for function, rows in ((all_gather_matmul, 12), (matmul_reduce_scatter, 6), (matmul_all_reduce, 6)):
        expected = function(x.values, weight.values.mT, scale_a=x.scale, scale_b=weight.scale.mT, alpha=0.5)
        with FlopCounterMode(display=False) as counter:
            assert torch.equal(function(x, weight.mT, alpha=np.float64(0.5)), expected)
            function(x.dequantize(), weight.mT.dequantize())
        assert counter.get_total_flops() == 2 * (2 * rows * 8 * 16)
    assert tune(matmul_all_reduce, x, weight.mT, save=False, method="unfused").trials


@on_ranks(2)
def test_a_graph_that_was_traced_without_gradients_can_be_trained():
    for function in (all_gather_matmul, matmul_reduce_scatter):
        block = functools.partial(function, activation="gelu")
        inputs = torch.randn(6, 16), torch.randn(16, 8)
        traced = make_fx(lambda a, b: block(a, b))(*inputs)  # noqa: B023
        inputs = [each.requires_grad_() for each in inputs]
        found, expected = (torch.autograd.grad(each(*inputs).square().sum(), inputs) for each in (traced, block))
        torch.testing.assert_close(found, expected)


@on_ranks(2)
def test_8_bit_calls_that_are_wrong_or_differ_are_refused():
    (a, b), one = (torch.ones(shape).to(E4M3) for shape in ((12, 256), (256, 8))), torch.ones(1)
    right = {"a": a, "b": b, "scale_a": one, "scale_b": one}
    unscaled = {"scale_a": None, "scale_b": None}
    for message, change in {
        r"scale_a has shape \[12, 2\]; pass one element, or \[12, 1\] .* blocks": {"scale_a": torch.ones(12, 2)},
        r"scale_b has shape \[2, 1\]": {"scale_b": torch.ones(2, 1)},
        r"scale_a has shape \[24\]": {"scale_a": torch.ones(24)},
        "scale_b has type float": {"scale_b": 1.0},
        "fast_accum=1 is not a bool": {"fast_accum": 1},
        "out_dtype=None gives int32": {"a": a.to(torch.int8), "b": b.to(torch.int8), **unscaled},
        "scale_a has requires_grad=True": {"scale_a": torch.ones(1, requires_grad=True)},
        "overlaps scale_b": {"out": (out := torch.ones(24, 8)), "scale_b": out[0]},
        "dtype of b is float8_e4m3fn on rank 0 but float8_e5m2 on rank 1": {"b": b.to(E5M2)},
        "scale_a is given on rank 0 but None on rank 1": unscaled,
        "fast_accum is False on rank 0 but True on rank 1": {"fast_accum": True},
    }.items():
        with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
            all_gather_matmul(**right | (change if is_last() else {}))
    assert all_gather_matmul(**right).eq(256).all()


# Faults


@on_ranks(3)
def test_calls_that_differ_raise_on_all_ranks_and_leave_the_group_usable():
    a, b = ones()
    odd_calls = {
        r"shape of a is \[12, 4\] on ranks 0 and 1 but \[6, 4\] on rank 2": (ones(6), {}),
        "dtype of a is float32 on ranks 0 and 1 but bfloat16 on rank 2": (ones(dtype=torch.bfloat16), {}),
        "N is 8 on ranks 0 and 1 but 2 on rank 2": ((a, b[:, :2]), {}),
        "method is 'auto' on ranks 0 and 1 but 'fused' on rank 2": ((a, b), {"method": "fused"}),
        "bias is None on ranks 0 and 1 but given on rank 2": ((a, b), {"bias": b[0]}),
        "requires_grad is unset on ranks 0 and 1 but set for b on rank 2": ((a, b.clone().requires_grad_()), {}),
    }
    for shares_memory in (True, False):
        with new_group(shares_memory) as group:
            for rows in (12, 6):  # that both were seen before must not matter
                matmul_reduce_scatter(*ones(rows), group)
            for message, (operands, options) in odd_calls.items():
                with pytest.raises(RuntimeError, match=message):
                    matmul_reduce_scatter(*(operands if is_last() else (a, b)), group, **options if is_last() else {})
            with pytest.raises(RuntimeError, match="operation is matmul_all_reduce on ranks 0 and 1 but all_gather"):
                (all_gather_matmul if is_last() else matmul_all_reduce)(a, b, group)
            with pytest.raises(RuntimeError, match="unequal shards need gathered_size"):
                all_gather_matmul(a[is_last() :], b, group)
            Case(SCATTER).check(group)
            check(group)


@on_ranks(2)
def test_a_wrong_argument_on_one_rank_fails_its_peer_at_once():
    a, b = ones()
    tracked = b.clone().requires_grad_()
    wrong_calls = [
        (TypeError, "a has type list", lambda: matmul_all_reduce([1.0], b)),
        (ValueError, r"a has shape \[4\]", lambda: matmul_all_reduce(a[0], b)),
        (ValueError, r"b has shape \[1, 4, 8\]", lambda: matmul_all_reduce(a, b[None])),
        (ValueError, "K sizes", lambda: matmul_all_reduce(a, tracked.mT)),
        (ValueError, "method='quick' is unknown", lambda: matmul_all_reduce(a, b, method="quick")),
        (ValueError, "scatter_dim=-1", lambda: matmul_reduce_scatter(a, b, scatter_dim=-1)),
        (TypeError, "gather_dim='0'", lambda: all_gather_matmul(a, b, gather_dim="0")),
        (ValueError, "gives rank 1 of 2 a share of 11", lambda: all_gather_matmul(a, b, gathered_size=23)),
        (TypeError, "return_gathered=1", lambda: all_gather_matmul(a, b, return_gathered=1)),
        (ValueError, r"shape \[6, 8\]", lambda: matmul_reduce_scatter(a, b, out=a @ b)),
        (ValueError, r"c has shape \[12, 8\]", lambda: matmul_reduce_scatter(a, b, c=a @ b)),
        (ValueError, "overlaps a", lambda: matmul_all_reduce(a, b[:, :4], out=a)),
        (ValueError, "out cannot be used", lambda: matmul_all_reduce(a, tracked, out=a @ b)),
        (ValueError, "backend='hopper'", lambda: matmul_all_reduce(a, b, backend="hopper")),
        (TypeError, "has no routes", lambda: tune(tw.matmul, a, b)),
    ]
    for kind, message, wrong in wrong_calls:
        if is_last():
            with pytest.raises(kind, match=message):
                wrong()
        else:
            with pytest.raises(RuntimeError, match=f"rank 1 could not make the call: .*{message}"):
                matmul_all_reduce(a, b)
    Case(REDUCE).check()


@on_ranks(3)
def test_a_late_rank_is_named_and_learns_that_it_was():
    for shares_memory in (True, False):
        with new_group(shares_memory) as group:
            state_of(group).channel.timeout = 0.1 if dist.get_rank() == 0 else 30
            if dist.get_rank() == 0:
                time.sleep(0.1)
            if is_last():
                dist.barrier()
            with pytest.raises(RuntimeError, match=r"2 did not make the call within the timeout of rank 0, 0\.1 s"):
                matmul_all_reduce(*ones(), group)
            if not is_last():
                dist.barrier()
            with pytest.raises(RuntimeError, match=r"tw\.distributed\.configure"):
                matmul_all_reduce(*ones(), group)
            with pytest.raises(RuntimeError, match="2 did not make the call"):
                check(group)
            configure(group, timeout=30)
            Case(REDUCE).check(group)


@on_ranks(2)
def test_nothing_is_left_behind():
    with new_group(shares_memory=False) as group:
        store, counts = dist.distributed_c10d._get_process_group_store(group), []
        for calls in (3, 9):
            for _ in range(calls):
                matmul_all_reduce(*ones(), group)
                state_of(group).channel.gather("a value", 1)
            dist.barrier()
            counts.append(store.num_keys())
            dist.barrier()
        assert counts[0] == counts[1]
    with new_group() as group:
        state, name = weakref.ref(state_of(group)), state_of(group).channel._prefix.replace("/", "-")
    del group
    gc.collect()
    assert state() is None and name not in os.listdir(channels.SHARED_FOLDER)


@contextlib.contextmanager
def shared_folder_with_room_for(nbytes):
    """Writes past that fail, as they do on a full disk. The limit must not reach the store, which is a file too."""
    create, limits = channels.SharedMailbox.create, resource.getrlimit(resource.RLIMIT_FSIZE)

    def create_within_the_limit(*arguments):
        resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, limits[1]))
        try:
            create(*arguments)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    with tempfile.TemporaryDirectory() as own:
        dist.broadcast_object_list(folders := [own])
        with (
            mock.patch.object(channels, "SHARED_FOLDER", folders[0]),
            mock.patch.object(channels.SharedMailbox, "create", create_within_the_limit),
        ):
            yield
        dist.barrier()
        assert not os.listdir(own)


@on_ranks(2)
def test_the_store_is_used_when_shared_memory_is_full():
    for nbytes, fits in ((0, False), (4096, False), (2**20, True)):
        group = dist.new_group()
        with shared_folder_with_room_for(nbytes):
            Case(REDUCE).check(group)
        assert state_of(group).channel.is_local == fits
        dist.destroy_process_group(group)


@on_ranks(2)
def test_configure_checks_its_arguments():
    with pytest.raises(TypeError, match="timeout='1'"):
        configure(timeout="1")
    with pytest.raises(ValueError, match="timeout=0"):
        configure(timeout=0)
    with pytest.raises(ValueError, match="reserve_bytes=-1"):
        configure(reserve_bytes=-1)
    with pytest.raises(TypeError, match="group='world'"):
        configure("world")
    assert state_of(dist.group.WORLD).channel.timeout == 60


def test_there_must_be_a_group():
    with pytest.raises(ValueError, match="init_process_group"):
        matmul_all_reduce(*ones())


# The host's side of fused calls


@on_ranks(2)
def test_fused_raises_its_reason_where_it_cannot_run():
    with pytest.raises(RuntimeError, match=r"sm_90 .*\(ranks 0 and 1\)"):
        matmul_all_reduce(*ones(), method="fused")
    with new_group(shares_memory=False) as group, pytest.raises(RuntimeError, match="several hosts"):
        matmul_all_reduce(*ones(), group, method="fused")


@on_ranks(3)
def test_fused_results_and_gradients_share_one_arena():
    with fusing_group() as (group, stand_in):
        for function, (shape, dim) in itertools.product(FUNCTIONS, SHAPES[2:5:2]):
            case = Case(function, shape, dim=dim, activation="gelu", return_gathered=function == GATHER, **EVERYTHING)
            case.check(group, method="fused")
            case._replace(tracked="a b bias c").check(group, method="fused")
        Case(GATHER, activation="swiglu", tracked="b").check(group, method="fused")
        assert probes.last_route(group) == FUSED
        assert (stand_in.launches, len(stand_in.allocations)) == (12 + 4 + 1, 1)


@on_ranks(2)
def test_the_kernels_own_source_runs_on_memory_that_two_processes_share():
    if not (importlib.util.find_spec("triton") and importlib.util.find_spec("greenlet")):
        return
    from simulator import simulated_hopper

    with new_group() as group, standing_in(group, for_kernel=False), simulated_hopper(sms=2):
        for function in FUNCTIONS:
            case = Case(function, (2, 9, 64), 64, 1, torch.bfloat16, activation="silu", **EVERYTHING)
            case._replace(tracked="a b bias c").check(group, method="fused")
        for function in (SCATTER, GATHER):
            EightBitCase(function, (2, 5, 16), 1, scalings=("either", "either")).check(group, method="fused")
        check(group)

        operands = ones(12 - 6 * dist.get_rank(), torch.bfloat16)
        for rows in (12, 6):
            matmul_all_reduce(*ones(rows, torch.bfloat16), group, method="fused")
        time.sleep(0.1 * dist.get_rank())
        with pytest.raises(RuntimeError, match="differ"):
            assert matmul_all_reduce(*operands, group, method="fused").isnan().all()
            check(group)
        configure(group)
        assert matmul_all_reduce(*ones(12, torch.bfloat16), group, method="fused").eq(8).all()


@on_ranks(2)
def test_the_arena_grows_but_not_in_a_capture_and_outlives_its_graphs():
    with fusing_group() as (group, stand_in):
        arenas, stand_in.only_queues = state_of(group).arenas, True

        def call(mebibytes):
            matmul_all_reduce(*ones(int(mebibytes * 2**20) // 32), group, method="fused")
            return weakref.ref(arenas.current)

        first, second = call(0.5), call(2)
        assert call(2.2)() is call(1)() is second() and first() is None
        assert 2 * 2**20 < stand_in.allocations[-1] < 3.1 * 2**20

        stand_in.capturing = is_last()
        call(2)
        with pytest.raises(RuntimeError, match=r"capture.*reserve_bytes=\d+\) \(rank 1\)"):
            call(4)
        stand_in.capturing = False
        call(4)
        assert (second() is not None) == is_last()

        configure(group, timeout=25, reserve_bytes=8 * 2**20)
        stand_in.capturing = True
        call(8)
        assert all(arena.local_state[LocalWord.TIMEOUT] == 25e9 for arena in arenas.in_use())


@on_ranks(2)
def test_one_ranks_failure_to_set_up_is_everyones():
    with fusing_group() as (group, stand_in):
        for name, value, message in (
            ("allocation_error", "out of memory", "out of memory"),
            ("maps_itself", True, "not the peers' own"),
            ("compile_error", "ptxas failed", "ptxas failed"),
        ):
            setattr(stand_in, name, value if is_last() else None)
            with pytest.raises(RuntimeError, match=rf"method='fused' cannot run: .*{message} \(rank 1\)"):
                matmul_all_reduce(*ones(), group, method="fused")
            with probes.forced(FUSED, group):
                Case(REDUCE).check(group)
            assert probes.last_route(group) == WHOLE
            setattr(stand_in, name, None)
        assert stand_in.launches == 0

        with probes.forced(FUSED, group):  # also once the call is familiar
            for stand_in.compile_error, route in ((None, FUSED), ("ptxas failed" if is_last() else None, WHOLE)):
                Case(REDUCE).check(group)
                assert probes.last_route(group) == route


@on_ranks(2)
def test_ranks_that_prefer_different_routes_all_take_that_of_rank_0():
    with fusing_group() as (group, _):
        for routes in ((FUSED, pipelined(2)), (pipelined(2, 16), pipelined(3)), (WHOLE, FUSED)):
            with probes.forced(routes[dist.get_rank()], group):
                Case(SCATTER).check(group)
            assert probes.last_route(group) == routes[0]


@on_ranks(2)
def test_a_familiar_fused_call_waits_for_no_peer_but_cannot_lap_one():
    with fusing_group() as (group, stand_in):
        stand_in.only_queues = True
        matmul_all_reduce(*ones(), group, method="fused")
        for turn in range(2):
            if dist.get_rank() == turn:
                matmul_all_reduce(*ones(), group, method="fused")
            dist.barrier()

        channel = state_of(group).channel
        (call_key,) = channel.familiar.values()
        for _ in range(2 * channels.SLOTS):
            channel.announce(call_key)
        channel.agree(call_key)
        if is_last():
            channel.timeout = 0.05
            with pytest.raises(RuntimeError, match="rank 0 did not make the call"):
                for _ in range(channels.SLOTS - 1):
                    channel.announce(call_key)


@on_ranks(3)
def test_a_kernel_that_is_launched_in_vain_is_aborted_and_configure_recovers():
    with fusing_group() as (group, stand_in):
        for rows in (12, 6):
            matmul_all_reduce(*ones(rows), group, method="fused")
        message = r"shape of a is \[12, 4\] on rank 0 but \[6, 4\] on ranks 1 and 2.*configure"
        arena, stand_in.only_queues = state_of(group).arenas.current, True
        if dist.get_rank() == 0:
            matmul_all_reduce(*ones(12), group, method="fused")
        dist.barrier()
        if dist.get_rank() > 0:
            with pytest.raises(RuntimeError, match=message):
                matmul_all_reduce(*ones(6), group, method="fused")
        dist.barrier()
        assert arena.memories[0].view(torch.int64)[ArenaWord.ABORT] >> 16 == Fault.DIFFERS
        with pytest.raises(RuntimeError, match=message):
            matmul_all_reduce(*ones(12), group, method="fused")

        configure(group)
        stand_in.only_queues = False
        Case(REDUCE).check(group, method="fused")
        assert state_of(group).arenas.current is not arena


@on_ranks(2)
def test_a_kernels_fault_is_raised_by_the_next_call_of_any_method():
    with fusing_group() as (group, _):
        matmul_all_reduce(*ones(), group, method="fused")
        if is_last():
            state_of(group).arenas.current.report[0] = Fault.SILENT << 16 | 0 << 8 | 1
        with pytest.raises(RuntimeError, match="rank 0 did not deliver"):
            matmul_all_reduce(*ones(), group)
        with pytest.raises(RuntimeError, match="rank 0 did not deliver"):
            check(group)
        configure(group)
        Case(REDUCE).check(group, method="fused")
        check(group)


def _outlive_the_last_rank():
    configure(timeout=30)
    if is_last():
        os._exit(0)
    state_of(dist.group.WORLD).channel.timeout = 0.2
    with pytest.raises(RuntimeError, match="3 did not make the call"):
        matmul_all_reduce(*ones())


def test_a_rank_that_exits_is_named(worlds):
    worlds[4].run(_outlive_the_last_rank, exiting=(3,))
