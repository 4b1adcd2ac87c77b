"""A repeated product that torch would run anyway gets torch's own autograd node, and keeps every promise of ours."""

import contextlib
import dataclasses

import pytest
import torch
from targets import BF16, FP32, launched_plans, on_hopper
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import tilewright as tw
from tilewright.ops import eager, forms, requests
from tilewright.planning import tuned
from tilewright.runtime import cache
from tilewright.shapes.files import read_shapes
from tilewright.spec.plan import Request

pytestmark = [pytest.mark.newest, on_hopper]

CALLS = {
    "linear": (tw.linear, [(72, 80), (96, 80)]),
    "layer": (tw.linear, [(3, 24, 80), (96, 80), (96,)]),
    "matmul": (tw.matmul, [(3, 24, 80), (80, 96)]),
    "addmm": (lambda a, b, bias: tw.matmul(a, b, bias=bias), [(72, 80), (80, 96), (96,)]),
}


@pytest.fixture(autouse=True)
def _as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(eager, "_has_library", lambda place: True)


def leaves_of(target, shapes, dtype=BF16):
    return [target.randn(*shape, dtype=dtype).requires_grad_() for shape in shapes]


def is_torch_s(result):
    return not isinstance(result.grad_fn, torch.autograd.function.BackwardCFunction)


def both_ways(target, name="linear", dtype=BF16):
    """The leaves, and the results of a first call and of a repeat."""
    function, shapes = CALLS[name]
    leaves = leaves_of(target, shapes, dtype)
    ours, theirs = function(*leaves), function(*leaves)
    assert (is_torch_s(ours), is_torch_s(theirs)) == (False, True)
    return leaves, ours, theirs


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, check_stride=True)


@pytest.mark.parametrize("name", CALLS)
def test_the_bits_and_layouts_are_those_of_our_node(kernel_target, name):
    leaves, ours, theirs = both_ways(kernel_target, name)
    grad = torch.randn_like(ours)
    assert theirs._base is None
    assert_same(theirs, ours)
    assert_same(*(torch.autograd.grad(each.mul_(2), leaves, grad) for each in (theirs, ours)))
    assert is_torch_s(CALLS[name][0](*leaves))


@pytest.mark.parametrize("name", ["linear", "layer"])
def test_a_budget_round_the_backward_pass_alone_holds(kernel_target, name):
    leaves, ours, theirs = both_ways(kernel_target, name)
    grad, seen = torch.randn_like(ours), []
    for result in (theirs, ours):
        with tw.trace() as trace, tw.sm_budget(2):
            grads = torch.autograd.grad(result, leaves, grad)
        assert not trace.torch_products and all(kernel.ctas <= 2 for kernel in trace.kernels)
        seen.append((grads, sorted(kernel.name for kernel in trace.kernels)))
    assert_same(seen[0][0], seen[1][0])
    assert seen[0][1] == seen[1][1] != []
    assert not is_torch_s(CALLS[name][0](*leaves))


def test_a_budget_is_seen_without_a_trace_and_in_a_second_derivative(kernel_target):
    (x, weight), _, result = both_ways(kernel_target)
    other = tw.linear(x, weight)
    (grad,) = torch.autograd.grad(result.square().sum(), x, create_graph=True)
    for start, products in ((other, 1), (grad, 2)):
        with torch.autograd.set_multithreading_enabled(False), launched_plans() as plans, tw.sm_budget(2):
            torch.autograd.grad(start, weight, torch.ones_like(start))
        assert len(plans) >= products and all(plan.backend == "hopper" and plan.ctas <= 2 for plan in plans)


def test_an_unaligned_gradient_is_not_left_to_the_library(kernel_target):
    leaves, ours, theirs = both_ways(kernel_target)
    grad = kernel_target.randn(72, 97)[:, 1:]
    with torch.autograd.set_multithreading_enabled(False), launched_plans() as plans:
        found = torch.autograd.grad(theirs, leaves, grad)
    assert [plan.backend for plan in plans] == ["hopper"] * 2
    assert_same(found, torch.autograd.grad(ours, leaves, grad))


@pytest.mark.parametrize("name", ["linear", "addmm"])
@pytest.mark.parametrize("operand", [0, 1])
def test_an_operand_that_was_freed_between_the_passes_is_not_read(kernel_target, name, operand):
    leaves, _, result = both_ways(kernel_target, name)
    leaves[operand].untyped_storage().resize_(0)
    with pytest.raises((ValueError, RuntimeError), match=r"storage was freed|storage of size 0"):
        result.backward(torch.ones_like(result))
    assert not torch._C._len_torch_dispatch_stack()


def test_autocast_round_the_backward_pass_casts_nothing(kernel_target):
    leaves, ours, theirs = both_ways(kernel_target, dtype=FP32)
    grad = torch.randn_like(ours)
    with torch.autocast(kernel_target.device, BF16):
        found = torch.autograd.grad(theirs, leaves, grad)
        assert torch.is_autocast_enabled(kernel_target.device)
    assert_same(found, torch.autograd.grad(ours, leaves, grad))


def test_a_hook_on_the_node_may_multiply_in_a_dtype_that_we_lack(kernel_target):
    result, seen = both_ways(kernel_target)[2], []
    result.grad_fn.register_hook(lambda _, grads: seen.append(grads[0].double().T @ grads[0].double()))
    result.sum().backward()  # its gradient is not contiguous, so our products run
    assert seen[0].eq(72).all()


def test_the_next_node_is_left_to_torch(kernel_target):
    x, weight, first = leaves_of(kernel_target, [(72, 80), (96, 80), (80, 80)])
    results = [tw.linear(x @ first, weight) for _ in range(2)]
    with tw.trace() as trace:
        results[1].backward(torch.ones_like(results[1]))
    assert is_torch_s(results[1]) and trace.torch_products == 2


def test_recordings_and_counts_round_the_backward_pass_see_its_products(kernel_target, tmp_path):
    seen = []
    for result in both_ways(kernel_target)[1:]:
        with tw.record_shapes(tmp_path / "shapes.csv"), FlopCounterMode(display=False) as counter:
            result.backward(torch.ones_like(result))
        seen.append((sorted(map(str, read_shapes(tmp_path / "shapes.csv"))), counter.get_total_flops()))
    assert seen[0] == seen[1] and len(seen[0][0]) == 2 and seen[0][1] == 4 * 72 * 96 * 80


def test_a_record_for_a_gradient_counts_even_if_it_comes_between_the_passes(kernel_target, records_folder):
    (x, weight), _, result = both_ways(kernel_target)
    grad, card = torch.ones_like(result), requests.device_of(x.device)
    plan = dataclasses.replace(tw.explain(grad, weight.detach(), backend="hopper"), measured_us=9.0)
    tuned.save(forms.problems_of(forms.form_of(x, weight, None, "auto", 1), card)[1], card, Request(), [plan])
    with torch.autograd.set_multithreading_enabled(False), launched_plans() as plans:
        result.backward(grad)
    assert sorted(plan.backend for plan in plans) == ["hopper", "torch"]
    assert not any(is_torch_s(tw.linear(x, weight)) for _ in range(2))


@pytest.mark.parametrize(
    ("rows", "keywords"), [(73, {}), (72, {"alpha": 2.0}), (72, {"backend": "hopper"}), (72, {"out_dtype": FP32})]
)
def test_any_other_call_keeps_our_node(kernel_target, rows, keywords):
    leaves = leaves_of(kernel_target, [(rows, 80), (96, 80)])
    assert not any(is_torch_s(tw.linear(*leaves, **keywords)) for _ in range(2))


@pytest.mark.parametrize("block", [contextlib.nullcontext, lambda: FlopCounterMode(display=False)])
def test_a_checkpoint_saves_the_same_tensors_in_both_runs(kernel_target, block):
    leaves, ours, _ = both_ways(kernel_target)
    grad, result = torch.randn_like(ours), checkpoint(tw.linear, *leaves, use_reentrant=False)
    cache.forget()
    with block():
        result.backward(grad)
    assert_same([each.grad for each in leaves], list(torch.autograd.grad(ours, leaves, grad)))


def test_batched_gradients_and_a_kept_graph(kernel_target):
    leaves, ours, theirs = both_ways(kernel_target, dtype=FP32)
    grads = kernel_target.randn(2, 72, 96, dtype=FP32)
    for options in ({"is_grads_batched": True}, {"create_graph": True}, {"create_graph": True}, {}):
        grad = grads if "is_grads_batched" in options else grads[0]
        found, expected = (torch.autograd.grad(y, leaves, grad, retain_graph=True, **options) for y in (theirs, ours))
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
