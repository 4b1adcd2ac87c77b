"""A call is lowered once for each key. Its steps then serve every call with that key, and no other."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from moe_layers import CPU, assert_close, make_fp8_layer, make_layer, reference
from targets import FP32
from torch.utils._python_dispatch import TorchDispatchMode

import tilewright as tw
from tilewright.ops import group_bounds, grouped_programs, programs
from tilewright.runtime import cache, direct, placeholders, program
from tilewright.storage import store

on_interpreter = pytest.mark.parametrize("target", ["interpreter"], indirect=True)


@pytest.fixture
def lowered(monkeypatch):
    """The result of each lowering, which is None where torch has a part in the call."""
    made, lower = [], placeholders.lower
    monkeypatch.setattr(placeholders, "lower", lambda *arguments: made.append(lower(*arguments)) or made[-1])
    cache.forget()
    yield made
    cache.forget()


@pytest.fixture
def launches(target, monkeypatch):
    """In place of each launch: its kernel and grid, and what it was given."""
    made = []

    def bind(launch, device, place, dependent):
        return lambda addresses, *rest: made.append((launch.kernel, launch.ctas, dependent, list(addresses), *rest))

    for module in (direct, program):
        monkeypatch.setattr(module, "bind", bind)
    return made


@pytest.fixture
def bounds_as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(group_bounds, "stays_on_device", torch.is_tensor)


def small_layer(target, tokens=3, **options):
    return make_layer(target, tokens, 2, 2, 16, 16, **options) | {
        "expert_ids": torch.randint(3, (tokens, 2)).to(target.device)
    }


def check(target, layer, **options):
    out = tw.moe(**layer, backend=target.backend, **options)
    assert_close("out", out, reference(layer, "swiglu", torch.zeros_like(out))[0], out.dtype)
    return out


def shifted(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


def test_one_lowering_serves_other_addresses_and_values(layer_target, lowered, poisoned_memory):
    for _ in range(2):
        check(layer_target, small_layer(layer_target, biased=True))
    assert [each is None for each in lowered] == [layer_target.backend == "torch"]


def test_lowered_fp8_experts_give_the_bits_of_the_function_itself(layer_target, lowered, monkeypatch):
    first, second = (make_fp8_layer(layer_target, 1, 16, 16) for _ in range(2))
    tw.moe(**first, backend=layer_target.backend)
    out = tw.moe(**second, backend=layer_target.backend)
    assert [each is None for each in lowered] == [layer_target.backend == "torch"]
    cache.forget()
    monkeypatch.setattr(placeholders, "lower", lambda *arguments: None)
    assert torch.equal(out, tw.moe(**second, backend=layer_target.backend))


@on_interpreter
def test_calls_near_a_lowered_one_are_right(target):
    layer = small_layer(target)
    check(target, layer)
    check(target, layer | {"x": shifted(layer["x"])})
    check(target, small_layer(target, 4))
    with tw.sm_budget(1):
        check(target, layer)
    with tw.trace() as traced:
        check(target, layer)
    assert len(traced.kernels) >= 5


@on_interpreter
def test_a_lowering_ties_no_two_tensors_that_shared_an_address(target):
    layer = small_layer(target, biased=True)
    bias = layer["gate_up_bias"].flatten()[:32].view(2, 16)
    check(target, layer | {"down_bias": bias})
    check(target, layer)


def test_a_grouped_product_is_lowered_once_for_other_addresses_and_groups(kernel_target, bounds_as_on_a_gpu):
    with mock.patch.object(grouped_programs, "run", wraps=grouped_programs.run) as lowerings:
        for ends in ([3, 9], [3, 9], [0, 7]):
            a, b = kernel_target.grouped_operands("rows", 2, 9, 16, 16)
            options = {"bias": kernel_target.randn(16), "alpha": 0.5}
            kernel_target.check_grouped(a, b, kernel_target.integers(ends), **options)
        assert lowerings.call_count <= 1
        kernel_target.check_grouped(shifted(a), b, kernel_target.integers(ends), **options)


LAYERS = {
    "plain": lambda: make_layer(CPU),
    "biased": lambda: make_layer(CPU, biased=True, order="column", dtype=FP32),
    "counting sort": lambda: make_layer(CPU, 700),
    "batched": lambda: {name: each[None] if each.dim() == 2 else each for name, each in make_layer(CPU).items()},
    "fp8": lambda: make_fp8_layer(CPU),
}
ALLOCATIONS_AND_VIEWS = {
    "empty",
    "empty_strided",
    "resize_",
    "new_empty",
    "view",
    "transpose",
    "select",
    "unsqueeze",
    "detach",
}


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
def test_the_steps_make_the_launches_of_the_function_itself(target, launches, lowered, monkeypatch, kind):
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
    monkeypatch.setattr(
        grouped_programs, "gains_by_gathering", lambda *_: target.backend == "hopper" and kind == "plain"
    )
    steps = [run(LAYERS[kind]()) for _ in range(2)]
    assert len(lowered) == 1 and lowered[0] is not None
    cache.forget()
    monkeypatch.setattr(placeholders, "lower", lambda *arguments: None)
    assert steps == [run(LAYERS[kind]())] * 2


@on_interpreter
def test_all_that_launches_depend_on_is_in_the_key(target, launches, lowered):
    def run(is_new=True, **changes):
        before = len(lowered)
        tw.moe(**(layer | {"backend": "triton"} | changes))
        assert len(lowered) == before + is_new

    layer = make_layer(target, biased=True)
    run()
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
    with mock.patch.object(programs, "allows_tf32", lambda: True):
        run()
    with mock.patch("tilewright.runtime.partitions.probe_of", lambda place: lambda: 2):
        run()
    with ThreadPoolExecutor(1) as other_thread:
        other_thread.submit(run).result()
    with pytest.raises(TypeError, match="batch_invariant=0"):
        run(batch_invariant=0)
    run(is_new=False)
    store.plan_afresh()  # as a new record does, and a recording of shapes
    run()


@on_interpreter
@pytest.mark.parametrize("work", ["copied tokens", "cast scale"])
def test_a_call_with_work_for_torch_is_not_lowered(target, launches, lowered, work):
    if work == "copied tokens":
        layer = make_layer(target, 6)
        layer |= {name: layer[name].view(3, 2, -1).transpose(0, 1) for name in ("x", "expert_ids", "expert_weights")}
    else:
        layer = make_fp8_layer(target)
        layer["down_scale"] = layer["down_scale"].double()
    tw.moe(**layer, backend="triton")
    assert lowered == [None] and launches


@on_interpreter
def test_bounds_on_the_host_are_checked_on_every_call(target, launches):
    a, b = target.grouped_operands("rows", 2, 9, 16, 16)
    for _ in range(3):
        target.grouped_matmul(a, b, target.integers([3, 9]))
    with pytest.raises(ValueError, match="past M"):
        target.grouped_matmul(a, b, target.integers([3, 10]))


@on_interpreter
def test_the_cache_is_bounded(target, launches, monkeypatch):
    monkeypatch.setattr(cache, "MOST_ENTRIES", 3)
    for tokens in range(1, 6):
        tw.moe(**make_layer(target, tokens), backend="triton")
    assert len(cache.own.entries) == 3
