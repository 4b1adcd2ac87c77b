"""Gradients of grouped products, against autograd on a float64 loop over the groups."""

import itertools

import pytest
import torch
from gradient_reference import SIZES, inputs_for, leaves, loop
from targets import (
    BF16,
    FORMS,
    FP32,
    Target,
    accepted_lists,
    apart,
    cut_dims,
    dimensions,
    each_of,
    members,
    on_cpu_targets,
)

import tilewright as tw
from tilewright.measure.grouped_accuracy import assert_grouped_accurate
from tilewright.ops import group_bounds, grouped_programs

pytestmark = pytest.mark.usefixtures("poisoned_memory")

TORCH = Target("torch", "cpu")
GATED = tw.Gated("gelu", interleaved=True, limit=1.5, gate_scale=1.702, up_offset=1.0)


def assert_near(found, expected):
    """16-bit gradients are rounded on the way as well as at the end."""
    tolerance = 1e-5 if found.dtype is FP32 else 2e-2
    scale = float(expected.abs().max()) if expected.numel() else 0.0
    torch.testing.assert_close(found.double(), expected, rtol=0, atol=tolerance * scale)


def check_gradients(target, form, inputs, sizes=SIZES, weight_indices=None, on_host=False, **formula):
    place = list if on_host else target.integers
    groups = {"sizes": sizes and place(sizes), "weight_indices": weight_indices and place(weight_indices)}
    ours, exact = leaves(inputs), leaves(inputs, torch.float64)
    result = target.grouped_matmul(**ours, **groups, **formula)
    full = [inputs["a"].shape[-2]] * 4
    expected = loop(form, **exact, sizes=sizes or full, weight_indices=weight_indices, **formula)
    grad = torch.randn_like(result)
    found = torch.autograd.grad(result, list(ours.values()), grad)
    wanted = torch.autograd.grad(expected, list(exact.values()), grad.double())
    for pair in zip(found, wanted, strict=True):
        assert_near(*pair)


@pytest.mark.parametrize(
    ("form", "activation"),
    [
        *itertools.product(FORMS, [None, "relu", "silu"]),
        *itertools.product(["rows", "depth", "slabs"], ["swiglu", GATED]),
    ],
    ids=str,
)
def test_every_input_gets_its_gradient(form, activation):
    inputs = inputs_for(TORCH, form, FP32, gated=activation in ("swiglu", GATED))
    check_gradients(TORCH, form, inputs, activation=activation, alpha=0.5, beta=-2.0)


@on_cpu_targets
@pytest.mark.parametrize("form", FORMS)
def test_gradients_on_each_backend(target, form):
    check_gradients(target, form, inputs_for(target, form, BF16), activation="silu")


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", ["a", "b", "bias", "c"])
def test_one_input_alone_needs_a_gradient(form, name):
    inputs = inputs_for(TORCH, form, FP32)
    exact = leaves(inputs, torch.float64)
    inputs[name].requires_grad_()
    tw.grouped_matmul(**inputs, sizes=SIZES).sum().backward()
    loop(form, **exact, sizes=SIZES).sum().backward()
    assert_near(inputs[name].grad, exact[name].grad)


@pytest.mark.parametrize(("form", "sizes"), [("rows", SIZES), ("depth", SIZES), ("slabs", SIZES), ("slabs", None)])
def test_a_shared_bias_and_a_broadcast_addend(form, sizes):
    inputs = inputs_for(TORCH, form, FP32)
    check_gradients(TORCH, form, {**inputs, "bias": inputs["bias"][0], "c": inputs["bias"][1]}, sizes)


@pytest.mark.parametrize("form", FORMS)
def test_16_bit_operands_with_an_fp32_result_and_bias(form):
    inputs = inputs_for(TORCH, form, BF16)
    ours, exact = leaves({**inputs, "bias": inputs["bias"].float()}), leaves(inputs, torch.float64)
    tw.grouped_matmul(**ours, sizes=SIZES, activation="gelu", out_dtype=FP32).sum().backward()
    loop(form, **exact, sizes=SIZES, activation="gelu").sum().backward()
    for name in inputs:
        assert_near(ours[name].grad, exact[name].grad)


def test_a_batch_of_slabs():
    check_gradients(TORCH, "slabs", inputs_for(TORCH, "slabs", FP32), sizes=None)


@pytest.mark.parametrize(("form", "sizes"), [("rows", SIZES), ("columns", SIZES), ("slabs", SIZES), ("slabs", None)])
@pytest.mark.parametrize("indices", [[2, 1, 0, 2], [1, 1, -1, 3], [7, 7, 7, 0]], ids=str)
@pytest.mark.parametrize("on_host", [False, True])
def test_weight_indices(form, sizes, indices, on_host):
    check_gradients(TORCH, form, inputs_for(TORCH, form, FP32, weights=3), sizes, indices, on_host, activation="relu")


@pytest.mark.parametrize("on_host", [False, True])
def test_repeated_indices_are_summed_in_group_order_and_rounded_once(target, on_host):
    x, weights = target.grouped_operands("rows", 2, 40, 24, 40)
    place, grad = list if on_host else target.integers, target.randn(40, 24)
    x[5:12] = grad[5:12] = torch.nan
    groups = {"sizes": place([5, 7, 9, 11]), "weight_indices": place([1, -1, 0, 1])}
    (found,) = torch.autograd.grad(target.grouped_matmul(x, weights.requires_grad_(), **groups), weights, grad)

    order = [*range(12, 21), *range(5), *range(21, 32), *range(5, 12), *range(32, 40)]
    merged = target.check_grouped(grad[order].mT, x[order], target.integers([9, 25], torch.int64))
    assert torch.equal(found, merged.mT)


def test_nan_in_one_group_reaches_no_other_weight():
    inputs = leaves(inputs_for(TORCH, "rows", FP32, weights=3))
    grad = torch.randn(40, 24)
    grad[:5] = torch.nan
    tw.grouped_matmul(**inputs, sizes=SIZES, weight_indices=[1, 0, 2, 2]).backward(grad)
    for name in ("b", "bias"):
        assert inputs[name].grad.isnan().flatten(1).any(1).tolist() == [False, True, False]


@pytest.mark.parametrize("form", ["rows", "slabs"])
def test_nan_in_the_spare_rows_reaches_no_gradient(target, form):
    inputs = inputs_for(target, form, BF16)
    grad, spare = inputs.pop("c"), slice(33 if form == "rows" else 19, None)
    inputs["a"][..., spare, :] = grad[..., spare, :] = torch.nan
    inputs = leaves(inputs)
    result = target.grouped_matmul(**inputs, sizes=target.integers(SIZES))
    first, second = (torch.autograd.grad(result, list(inputs.values()), grad, retain_graph=True) for _ in range(2))
    assert not result[..., spare, :].any()
    assert not first[0][..., spare, :].any()
    assert all(torch.equal(*pair) for pair in zip(first, second, strict=True))  # NaN equals nothing
    assert not first[1][1].any()
    assert not first[2][1].any()


@pytest.mark.parametrize("sizes", [[5, 7, 9, 11], [16, 0, 70, 44, 0, 8]], ids=str)
def test_all_three_passes_keep_the_accuracy_promise(target, sizes):
    x, weights = (each.requires_grad_() for each in target.grouped_operands("rows", len(sizes), sum(sizes), 24, 40))
    result = target.check_grouped(x, weights, sizes=target.integers(sizes))
    grad = torch.randn_like(result)
    result.backward(grad)
    assert_grouped_accurate(x.grad, grad, weights.mT, sizes=sizes)
    assert_grouped_accurate(weights.grad, x.mT, grad, sizes=sizes)
    assert not weights.grad[[group for group, size in enumerate(sizes) if size == 0]].any()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("order", ["row", "column"])
def test_a_gradient_has_the_layout_of_its_operand(form, order):
    operands = TORCH.grouped_operands(form, 4, *dimensions(form, 40), FP32)
    a, b = (TORCH.randn(*each.shape, dtype=FP32, order=order).requires_grad_() for each in operands)
    sizes = None if form == "slabs" else SIZES
    grads = torch.autograd.grad(tw.grouped_matmul(a, b, sizes=sizes).sum(), (a, b))
    assert [grad.stride() for grad in grads] == [a.stride(), b.stride()]
    check_gradients(TORCH, form, {"a": a, "b": b}, sizes)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("listed", [("a",), ("b", "bias"), ("c",), ("a", "b", "bias", "c")], ids=str)
@pytest.mark.parametrize("indices", [None, [3, 1, -1, 3]], ids=str)
def test_lists_of_parameters(form, listed, indices):
    inputs = inputs_for(TORCH, form, FP32, extent=33)
    a_dim, b_dim, result_dim = cut_dims(form)
    dims = {"a": a_dim, "b": b_dim, "bias": None, "c": result_dim}
    listed = sorted(accepted_lists(form, listed, [*inputs, "sizes"])) or ["c"]
    ours = leaves({name: apart(x, dims[name], SIZES) if name in listed else x for name, x in inputs.items()})
    frozen = ours[listed[0]][0].requires_grad_(False)
    exact = leaves(inputs, torch.float64)
    formula = {"sizes": SIZES, "weight_indices": None if form == "depth" else indices, "activation": "silu"}
    sum(part.square().sum() for part in members(tw.grouped_matmul(**ours, **formula))).backward()
    loop(form, **exact, **formula).square().sum().backward()
    for name, given in ours.items():
        wanted = apart(exact[name].grad, dims[name], SIZES) if name in listed else [exact[name].grad]
        for member, grad in zip(members(given), wanted, strict=True):
            if member is not frozen:
                assert_near(member.grad, grad)


@on_cpu_targets
def test_lists_alone_give_the_sizes_to_the_backward_pass(target):
    x, weights = target.grouped_operands("rows", 4, 33, 24, 40)
    given = leaves({"a": apart(x, 0, SIZES), "b": apart(weights)})
    grad = target.randn(33, 24)
    torch.autograd.backward(target.check_grouped(**given), grad.split(SIZES))
    assert_grouped_accurate([piece.grad for piece in given["a"]], grad, weights.mT, sizes=SIZES)
    assert_grouped_accurate([weight.grad for weight in given["b"]], x.mT, grad, sizes=SIZES)


@pytest.mark.parametrize(("form", "indices"), [*((form, None) for form in FORMS), ("rows", [1, 1, -1, 1])], ids=str)
def test_second_derivatives(form, indices):
    def penalty(function, inputs):
        result = function(**inputs, sizes=SIZES, weight_indices=indices, activation="silu")
        grads = torch.autograd.grad(result.square().sum(), list(inputs.values()), create_graph=True)
        return torch.autograd.grad(sum(grad.square().sum() for grad in grads), list(inputs.values()))

    inputs = inputs_for(TORCH, form, FP32)
    expected = penalty(lambda **given: loop(form, **given), leaves(inputs, torch.float64))
    for pair in zip(penalty(tw.grouped_matmul, leaves(inputs)), expected, strict=True):
        assert_near(*pair)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("groups", "m", "n", "k"), [(3, 0, 8, 8), (3, 8, 0, 8), (3, 8, 8, 0), (0, 8, 8, 8)])
def test_nothing_to_differentiate(form, groups, m, n, k):
    a, b = (each.requires_grad_() for each in TORCH.grouped_operands(form, groups, m, n, k))
    tw.grouped_matmul(a, b, sizes=[0] * groups).sum().backward()
    assert not a.grad.any()
    assert not b.grad.any()


@pytest.mark.parametrize(
    ("form", "bad", "clamped"),
    [
        ("rows", {"offs": [9, -3, 2**62, 7]}, [9, 0, 31, 0]),
        ("rows", {"sizes": [-(2**63), 6, 2**63 - 1, 2**63 - 1]}, [0, 6, 34, 0]),
        ("slabs", {"sizes": [-1, 6, 2**40, 41]}, [0, 6, 40, 40]),
    ],
)
def test_the_backward_pass_clamps_bad_bounds_as_the_forward_one_does(form, bad, clamped, monkeypatch):
    monkeypatch.setattr(group_bounds, "values_to_check", lambda _: None)  # as if the tensors lay on a GPU
    inputs = leaves(inputs_for(TORCH, form, FP32))
    found, expected = (
        torch.autograd.grad(tw.grouped_matmul(**inputs, **groups, weight_indices=[3, 0, 3, 1]).sum(), inputs["b"])
        for groups in ({name: torch.tensor(values) for name, values in bad.items()}, {"sizes": clamped})
    )
    assert torch.equal(found[0], expected[0])


@pytest.mark.parametrize("name", ["sizes", "weight_indices"])
def test_indices_that_change_before_the_backward_pass_are_noticed(name):
    groups = {"sizes": torch.tensor(SIZES), "weight_indices": torch.arange(4)}
    result = tw.grouped_matmul(**leaves(inputs_for(TORCH, "rows", FP32)), **groups)
    groups[name].zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_the_backward_products_keep_the_options(monkeypatch):
    requests = []
    monkeypatch.setattr(
        grouped_programs, "run", lambda call, alpha, beta, request: requests.append(request) or (None, 0)
    )
    options = {"sms": 3, "schedule": "dynamic", "batch_invariant": True, "backend": "triton"}
    tw.grouped_matmul(**leaves(inputs_for(TORCH, "rows", FP32)), sizes=SIZES, **options).sum().backward()
    assert [request._asdict() for request in requests] == [options] * 4


def test_a_batch_invariant_gradient_ignores_the_other_groups(target):
    x, weights = target.grouped_operands("rows", 3, 90, 200, 24)
    grad = target.randn(90, 200)

    def gradient(rows, sizes):
        part = x[rows].requires_grad_()
        target.grouped_matmul(part, weights, sizes=target.integers(sizes), batch_invariant=True).backward(grad[rows])
        return part.grad

    assert torch.equal(gradient(slice(None), [70, 9, 2])[72:75], gradient(slice(72, 75), [0, 3, 0]))


def test_preact_out_is_filled_beside_a_gradient():
    inputs = leaves(inputs_for(TORCH, "rows", FP32, extent=33))
    preact = [torch.empty(size, 24, dtype=BF16) for size in SIZES]
    TORCH.check_grouped(**inputs, sizes=SIZES, activation="gelu", preact_out=preact).sum().backward()
    assert not any(piece.requires_grad for piece in preact)


def test_autocast_casts_operands_and_lists_but_not_c():
    inputs = inputs_for(TORCH, "rows", FP32)
    inputs = leaves({**inputs, "b": apart(inputs["b"])})
    with torch.autocast("cpu", dtype=BF16):
        result = tw.grouped_matmul(**inputs, sizes=SIZES)
        with torch.no_grad():
            TORCH.check_grouped(**inputs, sizes=SIZES, out=torch.empty(40, 24))
    cast = {name: each_of(torch.Tensor.bfloat16, inputs[name]) for name in ("a", "b", "bias")}
    assert torch.equal(result, tw.grouped_matmul(**cast, c=inputs["c"], sizes=SIZES))
    result.sum().backward()
    assert {member.grad.dtype for each in inputs.values() for member in members(each)} == {FP32}
