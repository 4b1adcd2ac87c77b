"""From its third call on, a signature is replayed: for every call that has it, and for no other."""

import threading
from unittest import mock

import pytest
import torch
from moe_layers import CPU, assert_close, make_fp8_layer, make_layer, reference
from targets import FP32
from torch.utils._python_dispatch import TorchDispatchMode

import tilewright as tw
from tilewright.ops import eager
from tilewright.ops.grouped import bounds, dispatch, matmul
from tilewright.ops.moe import layer as moe_layer
from tilewright.runtime import direct, program
from tilewright.runtime.tape import Replay
from tilewright.storage import store

on_interpreter = pytest.mark.parametrize("target", ["interpreter"], indirect=True)


@pytest.fixture
def replayed():
    """Its `call_count` is the number of replays."""
    eager.forget()
    with mock.patch.object(Replay, "__call__", autospec=True, side_effect=Replay.__call__) as calls:
        yield calls
    eager.forget()


@pytest.fixture
def launches(target, monkeypatch):
    """In place of each launch: its kernel and grid, and what it was given."""
    made = []

    def bind(launch, device, place, dependent):
        return lambda addresses, *rest: made.append((launch.kernel, launch.ctas, dependent, list(addresses), *rest))

    for module in (direct, program):
        monkeypatch.setattr(module, "bind", bind)
    for module in (direct, eager):
        monkeypatch.setattr(module, "_cache", module._ThreadCache())
    return made


@pytest.fixture
def bounds_as_on_a_gpu(monkeypatch):
    for module in (bounds, matmul):
        monkeypatch.setattr(module, "stays_on_device", torch.is_tensor)


def small_layer(target, tokens=3, **options):
    return make_layer(target, tokens, 2, 2, 16, 16, **options) | {
        "expert_ids": torch.randint(3, (tokens, 2)).to(target.device)
    }


def check(target, layer, **options):
    out = tw.moe(**layer, backend=target.backend, **options)
    assert_close("out", out, reference(layer, "swiglu", torch.zeros_like(out))[0], out.dtype)
    return out


def learn(target, layer, **options):
    for _ in range(2):
        tw.moe(**layer, backend=target.backend, **options)


def shifted(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


def test_a_layer_is_replayed_on_other_addresses_and_values(layer_target, replayed, poisoned_memory):
    first, second = (small_layer(layer_target, biased=True) for _ in range(2))
    learn(layer_target, first)
    check(layer_target, second)
    assert replayed.call_count == (layer_target.backend != "torch")


def test_a_replay_on_fp8_experts_gives_the_bits_of_a_first_call(layer_target, replayed):
    first, second = (make_fp8_layer(layer_target, 1, 16, 16) for _ in range(2))
    expected = tw.moe(**first, backend=layer_target.backend)
    tw.moe(**second, backend=layer_target.backend)
    assert torch.equal(tw.moe(**first, backend=layer_target.backend), expected)
    assert replayed.call_count == (layer_target.backend != "torch")


@on_interpreter
def test_calls_near_a_replayed_one_are_right(target, replayed):
    layer = small_layer(target)
    learn(target, layer)
    check(target, layer | {"x": shifted(layer["x"])})
    check(target, small_layer(target, 4))
    with tw.sm_budget(1):
        check(target, layer)
    with tw.trace() as traced:
        check(target, layer)
    assert len(traced.kernels) >= 5
    assert not replayed.called


def test_a_grouped_product_is_replayed_on_other_addresses_and_groups(kernel_target, replayed, bounds_as_on_a_gpu):
    for ends in ([3, 9], [3, 9], [0, 7]):
        a, b = kernel_target.grouped_operands("rows", 2, 9, 16, 16)
        kernel_target.check_grouped(a, b, kernel_target.integers(ends), bias=kernel_target.randn(16), alpha=0.5)
    kernel_target.check_grouped(shifted(a), b, kernel_target.integers(ends), bias=kernel_target.randn(16), alpha=0.5)
    assert replayed.call_count == 1


LAYERS = {
    "plain": lambda: make_layer(CPU),
    "biased": lambda: make_layer(CPU, biased=True, order="column", dtype=FP32),
    "counting sort": lambda: make_layer(CPU, 700),
    "batched": lambda: {name: each[None] if each.dim() == 2 else each for name, each in make_layer(CPU).items()},
    "fp8": lambda: make_fp8_layer(CPU),
}
ALLOCATIONS_AND_VIEWS = {"empty", "new_empty", "view", "transpose", "select", "unsqueeze", "detach"}


class Work(TorchDispatchMode):
    """Notes torch's operators, and keeps their results, so that no address comes twice."""

    def __init__(self):
        super().__init__()
        self.names, self.results = set(), []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        self.names.add(operator.overloadpacket.__name__)
        self.results.append(operator(*arguments, **keywords or {}))
        return self.results[-1]


@pytest.mark.parametrize("target", ["interpreter", "simulator"], indirect=True)
@pytest.mark.parametrize("kind", LAYERS)
def test_a_replay_makes_the_same_launches_and_torch_had_no_part(target, launches, replayed, monkeypatch, kind):
    def run(layer):
        """With each address as its tensor's name, or else as its size and its rank by first use."""
        launches.clear()
        with Work() as work:
            out = tw.moe(**layer, backend=target.backend)
        assert work.names - {"fill_"} <= ALLOCATIONS_AND_VIEWS  # the simulator fills its scratch
        sizes = {each.data_ptr(): each.untyped_storage().nbytes() for each in work.results}
        names = {tensor.data_ptr(): name for name, tensor in (layer | {"out": out}).items()}
        return out.shape, [
            (
                *launch[:3],
                [
                    names.setdefault(at, (len(names), sizes[at])) if at in sizes else names.get(at, at)
                    for at in launch[3]
                ],
                *launch[4:],
            )
            for launch in launches
        ]

    monkeypatch.setattr("tilewright.ops.bypass._len_torch_dispatch_stack", lambda: 0)
    monkeypatch.setattr(dispatch, "gains_by_gathering", lambda *_: target.backend == "hopper" and kind == "plain")
    first, *later = [run(LAYERS[kind]()) for _ in range(3)]
    assert later == [first] * 2
    assert replayed.call_count == 1


@on_interpreter
def test_all_that_launches_depend_on_is_in_the_signature(target, launches, replayed):
    def run(**changes):
        tw.moe(**(layer | {"backend": "triton"} | changes))

    layer = make_layer(target, biased=True)
    learn(target, layer)
    for name, tensor in layer.items():
        run(**{name: shifted(tensor)})
        run(**{name: tensor.mT.contiguous().mT})
    for change in (
        {"expert_ids": layer["expert_ids"].int()},
        {"down_bias": None},
        {"activation": "geglu"},
        {"sms": 2},
        {"batch_invariant": True},
    ):
        run(**change)
    with tw.sm_budget(2):
        run()
    with mock.patch.object(eager, "allows_tf32", lambda: True):
        run()
    with mock.patch("tilewright.runtime.partitions.probe_of", lambda place: lambda: 2):
        run()
    with tw.trace():
        run()
    thread = threading.Thread(target=run)
    thread.start()
    thread.join()
    with pytest.raises(TypeError, match="batch_invariant=0"):
        run(batch_invariant=0)
    assert not replayed.called
    run()
    store.plan_afresh()  # as a new record does, and a recording of shapes
    run()
    assert replayed.call_count == 1


@on_interpreter
@pytest.mark.parametrize("fault", ["shared address", "copied tokens", "cast scale", "no tokens", "large"])
def test_what_a_tape_cannot_hold_is_never_replayed(target, launches, replayed, monkeypatch, fault):
    layer = make_layer(target, 0 if fault == "no tokens" else 6, biased=True)
    if fault == "shared address":
        layer["down_bias"] = layer["gate_up_bias"]
    elif fault == "copied tokens":
        layer |= {name: layer[name].view(3, 2, -1).transpose(0, 1) for name in ("x", "expert_ids", "expert_weights")}
    elif fault == "cast scale":
        layer = make_fp8_layer(target)
        layer["down_scale"] = layer["down_scale"].double()
    elif fault == "large":
        monkeypatch.setattr(moe_layer, "_MOST_REPLAYED_BYTES", 64)
    for _ in range(2):
        learn(target, layer)
    assert not replayed.called


@on_interpreter
def test_bounds_on_the_host_are_checked_on_every_call(target, launches):
    a, b = target.grouped_operands("rows", 2, 9, 16, 16)
    for _ in range(3):
        target.grouped_matmul(a, b, target.integers([3, 9]))
    with pytest.raises(ValueError, match="past M"):
        target.grouped_matmul(a, b, target.integers([3, 10]))


@on_interpreter
def test_replays_are_bounded_and_crowd_out_no_plan(target, launches, monkeypatch):
    monkeypatch.setattr(eager, "_MOST_FORMS", 3)
    for tokens in range(1, 6):
        learn(target, make_layer(target, tokens))
    assert len(eager._cache.replays) == len(eager._cache.prepared) == 3
