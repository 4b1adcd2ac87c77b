"""Arguments that look harmless and are not: numbers of other types, memory that is gone, tensors that are frozen."""

from fractions import Fraction

import numpy as np
import pytest
import torch
from moe_layers import CPU, make_layer
from targets import FORMS, FP32

import tilewright as tw
from tilewright.runtime import cache

pytestmark = pytest.mark.newest


@pytest.mark.parametrize("number", [1 / np.sqrt(7), np.float32(0.5), np.int64(3), Fraction(1, 3)], ids=repr)
def test_factors_may_be_any_real_number(target, number):
    a, b = target.operands(8, 16, 32)
    c = target.randn(8, 16)
    expected = target.check(a, b, c=c, alpha=float(number), beta=float(number))
    cache.forget()
    assert torch.equal(target.matmul(a, b, c=c, alpha=number, beta=number), expected)
    grouped = target.grouped_matmul(a, b[None], sizes=[8], c=c, alpha=number, beta=number)
    torch.testing.assert_close(grouped, expected)


@pytest.mark.parametrize("name", ["alpha", "beta"])
@pytest.mark.parametrize("number", [10**400, -1e39, Fraction(10**40)], ids=["int", "float", "fraction"])
def test_a_factor_beyond_fp32_is_refused_even_after_a_good_one(name, number):
    a = torch.ones(2, 2)
    for call in (lambda **more: tw.matmul(a, a, c=a, **more), lambda **more: tw.grouped_matmul([a], [a], **more)):
        call(**{name: type(number)(2)})
        with pytest.raises(ValueError, match=f"{name} is .* beyond fp32's range"):
            call(**{name: number})


@pytest.mark.parametrize("name", ["limit", "gate_scale", "up_offset"])
def test_a_gate_s_number_beyond_fp32_is_refused(name):
    with pytest.raises(ValueError, match=f"Gated: {name} is about 2..1329, beyond"):
        tw.Gated(**{name: 10**400})


@pytest.mark.parametrize("alpha", [float("inf"), float("nan")])
@pytest.mark.parametrize("form", [form for form in FORMS if form != "depth"])
def test_rows_in_no_group_are_zero_whatever_alpha_is(target, form, alpha):
    a, b = target.grouped_operands(form, 3, 24, 24, 32)
    groups = {"sizes": target.integers([5, 4, 3]), "weight_indices": target.integers([0, -1, 2])}
    unused = target.grouped_matmul(a, b, **groups) == 0
    result = target.grouped_matmul(a, b, alpha=alpha, **groups)
    assert unused.any() and not result[unused].any() and not result[~unused].isfinite().any()


def test_the_gradient_of_rows_in_no_group_is_zero_whatever_alpha_is(target):
    a, b = target.grouped_operands("rows", 2, 24, 24, 32)
    target.grouped_matmul(a.requires_grad_(), b, sizes=[5, 4], alpha=float("inf")).sum().backward()
    assert not a.grad[9:].any()


@pytest.mark.parametrize("name", ["out", "preact_out"])
def test_an_inference_tensor_is_not_written_outside_inference_mode(name):
    a = torch.ones(4, 4)
    with torch.inference_mode():
        frozen = torch.zeros(4, 4)
        tw.matmul(a, a, **{name: torch.empty(4, 4)})
    for call in (
        lambda: tw.matmul(a, a, **{name: frozen}),
        lambda: tw.grouped_matmul(a, a[None], sizes=[4], **{name: frozen}),
        lambda: tw.grouped_matmul([a], [a], **{name: [frozen]}),
    ):
        with pytest.raises(ValueError, match=rf"{name}(\[0\])? was made in inference mode"):
            call()
    assert not frozen.any()


def freed(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize("compiled", [False, True])
def test_a_weight_whose_storage_was_freed_is_refused(compiled):
    layer = make_layer(CPU, dtype=FP32)
    x, weights = layer["x"], layer["gate_up"]
    one = weights[1]
    calls = [
        lambda: tw.matmul(x, one),
        lambda: tw.grouped_matmul(x, weights, sizes=[11, 0, 0, 0]),
        lambda: tw.moe(**layer),
        lambda: tw.quantize(weights, "row"),
    ]
    calls += [] if compiled else [lambda: tw.linear(x, one)]
    calls = [torch.compile(call, backend="eager") if compiled else call for call in calls]
    for call in calls:
        call()
    freed(weights)
    for call in calls:
        with pytest.raises(ValueError, match="but its storage was freed"):
            call()


def test_a_weight_that_was_freed_between_the_passes_is_refused():
    x, weight = torch.randn(4, 8, requires_grad=True), torch.randn(8, 6)
    loss = tw.matmul(x, weight, sms=2).sum()
    freed(weight)
    with pytest.raises(ValueError, match=r"b has shape \[8, 6\], but its storage was freed"):
        loss.backward()


def test_bounds_that_were_freed_between_the_passes_are_refused():
    x, offs = torch.randn(4, 8, requires_grad=True), torch.tensor([1, 4])
    loss = tw.grouped_matmul(x, torch.randn(2, 8, 6), offs).sum()
    freed(offs)
    with pytest.raises(ValueError, match=r"has shape \[2\], but its storage was freed"):
        loss.backward()
