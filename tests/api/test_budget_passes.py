"""Under a budget a call runs none of torch's kernels, forward or backward, and none of ours has too many CTAs."""

import contextlib

import moe_layers
import pytest
import torch
from budget_watch import SMS, with_torch_products
from gradient_reference import SIZES, assert_near, coarse, formula, inputs_for, leaves, loop
from targets import BF16, FORMS, FP32, apart, cut_dims, each_of, members

import tilewright as tw
from tilewright.ops import operators
from tilewright.spec.call import Call, Operand
from tilewright.spec.plan import Request


def flat(inputs):
    return [member for each in inputs.values() for member in members(each)]


def whole(matrices, dim):
    if isinstance(matrices, torch.Tensor):
        return matrices
    return torch.stack(matrices) if dim is None else torch.cat(matrices, dim)


def check(watch, function, exact_function, inputs, make_grad=torch.randn_like, sms=SMS, warm=False):
    """The result and all gradients, against float64. `exact_function` returns tensors like those of `function`."""
    ours, exact = leaves(inputs), leaves(inputs, torch.float64)
    expected = members(exact_function(**exact))
    grads = [make_grad(each.detach().to(BF16)) for each in expected]
    for watching in [contextlib.nullcontext()] * warm + [watch.budget(sms)]:
        with watching:
            results = members(function(**ours))
            assert [each.dtype for each in results] == [BF16] * len(grads)
            found = torch.autograd.grad(results, flat(ours), grads)
    wanted = torch.autograd.grad(expected, flat(exact), [grad.double() for grad in grads])
    for pair in zip((*results, *found), (*expected, *wanted), strict=True):
        assert_near(*pair, 2e-2)


def expanded(like):
    return like.new_ones(()).expand(like.shape)


def scattered(like):
    """Its leading dimensions cannot be flattened."""
    return like.new_empty(like.shape[::-1]).normal_().permute(*reversed(range(like.dim())))


def dense_inputs(target, a=(16, 40), b=(40, 48), c=(16, 48), dtype=BF16, addends=BF16):
    shapes = {"a": (a, dtype), "b": (b, dtype), "bias": (b[-1:], addends), "c": (c, addends)}
    return {name: coarse(target, *shape, dtype=dtype) for name, (shape, dtype) in shapes.items()}


def check_dense(watch, target, inputs, how=None, *, grad=torch.randn_like, sms=SMS, **what):
    how = {"sms": sms} if how is None else how
    ours, exact = lambda **given: target.matmul(**given, **what, **how), lambda **given: formula(**given, **what)
    check(watch, ours, exact, inputs, grad, sms)


def test_a_layer_on_each_backend(layer_target, watch):
    if layer_target.backend == "torch":
        pytest.skip("torch keeps to no budget")
    inputs = dense_inputs(layer_target) | {"b": coarse(layer_target, 40, 48, dtype=BF16, order="column")}
    check_dense(watch, layer_target, inputs, activation="gelu_tanh", alpha=0.5, beta=-2.0)


@with_torch_products
@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        ({"c": (16, 24)}, {"activation": "swiglu", "beta": 0.5}),
        ({"c": (16, 1), "addends": FP32}, {"activation": "relu", "grad": expanded}),
        ({"c": (), "addends": torch.float64}, {"beta": 0}),
        ({"a": (3, 16, 40)}, {"activation": "silu", "grad": scattered}),
        ({"a": (2, 1, 16, 40), "b": (3, 40, 48), "c": (3, 1, 48)}, {"grad": expanded}),
        ({"a": (40,), "c": (48,)}, {"activation": "gelu"}),
        ({"dtype": FP32}, {"activation": "silu", "how": {"sms": SMS, "out_dtype": BF16}}),
        ({}, {"activation": "silu", "how": {"schedule": tw.Grid(1, 1)}, "sms": 1}),
    ],
    ids=["gated", "column of c", "unread c", "batch", "broadcast", "vector", "mixed dtypes", "grid"],
)
def test_dense(target, watch, shapes, options):
    check_dense(watch, target, dense_inputs(target, **shapes), **options)


@with_torch_products
def test_without_a_budget_torch_does_the_work(target, watch):
    inputs, grad = dense_inputs(target), target.randn(16, 48)
    with watch.torch_kernels() as names:
        torch.autograd.grad(target.matmul(**inputs, activation="silu"), inputs["a"], grad)
        torch.autograd.grad(target.matmul(**inputs), flat(inputs), grad)
    assert {"aten::silu_backward", "aten::sum"} <= names
    assert not watch.ctas


@with_torch_products
@pytest.mark.parametrize(("activation", "width", "wanted"), [("swiglu", 24, "a"), ("gelu", 48, "bias")])
def test_but_one_pass_of_ours_stands_for_several_of_torchs(target, watch, activation, width, wanted):
    inputs, grad = dense_inputs(target, c=(16, width)), target.randn(16, width)
    with watch.torch_kernels() as names:
        torch.autograd.grad(target.matmul(**inputs, activation=activation), inputs[wanted], grad)
    assert watch.ctas and not names


@with_torch_products
def test_a_budget_round_the_backward_pass_alone(target, watch):
    inputs, grad = dense_inputs(target), target.randn(16, 48)
    result = target.matmul(**inputs, activation="silu")
    with watch.budget(1), tw.sm_budget(1):
        torch.autograd.grad(result, flat(inputs), grad)


@with_torch_products
def test_batch_invariant_gradients_ignore_the_budget(target, watch):
    inputs, grad = dense_inputs(target, dtype=FP32, addends=FP32), target.randn(16, 48, dtype=FP32)
    results = [target.matmul(**inputs, activation="gelu", batch_invariant=True, sms=sms) for sms in (None, 1)]
    torch.testing.assert_close(*(torch.autograd.grad(each, flat(inputs), grad) for each in results), rtol=0, atol=0)


def autocast_in_a_budget(target, function, **options):
    def call(**inputs):
        with torch.autocast(target.device, BF16), tw.sm_budget(SMS):
            return function(**inputs, **options, backend=target.backend)

    return call


@with_torch_products
def test_autocast(target, watch):
    inputs = dense_inputs(target, dtype=FP32, addends=FP32)
    check(watch, autocast_in_a_budget(target, tw.matmul), formula, inputs)


@with_torch_products
def test_preact_out_beside_a_gradient(target, watch):
    inputs, preact, pieces = (
        dense_inputs(target),
        target.nans(16, 48, dtype=FP32),
        apart(target.nans(16, 48), 0, [7, 9]),
    )
    a, b = inputs["a"], inputs["b"]
    with watch.budget():
        target.matmul(a, b, activation="silu", preact_out=preact, sms=SMS)
        target.grouped_matmul(a, [b, b], activation="silu", preact_out=pieces, sms=SMS)
    assert torch.equal(preact, a.float() @ b.float())
    assert torch.equal(torch.cat(pieces), preact.to(BF16))


@with_torch_products
def test_an_operator_whose_out_is_an_operand(target, watch):
    a, b = target.randn(16, 48), target.randn(48, 48)
    expected, call = a @ b, Call(Operand(a), Operand(b), request=Request(SMS, backend=target.backend), out=a)
    with watch.budget():
        torch.ops.tilewright.matmul_out(*operators.encode(call))
    assert_near(a, expected.double(), 2e-2)


def check_grouped(watch, target, form, inputs, listed=(), indices=None, sizes=SIZES, wrap=None):
    a_dim, b_dim, result_dim = cut_dims(form)
    dims = {"a": a_dim, "b": b_dim, "bias": None, "c": result_dim}
    inputs = {name: apart(each, dims[name], sizes) if name in listed else each for name, each in inputs.items()}
    groups = {"sizes": sizes, "weight_indices": indices}
    if not listed:
        groups = {name: each and target.integers(each) for name, each in groups.items()}
    what = {"activation": "silu", "beta": 0.5}

    def exact(**given):
        given = {name: whole(each, dims[name]) for name, each in given.items()}
        result = loop(form, **given, sizes=sizes or [40] * 4, weight_indices=indices, **what)
        if ("b" if form == "columns" else "a") not in listed:
            return result
        return result.unbind() if result_dim is None else result.split(sizes, result_dim)

    def ours(**given):
        return tw.grouped_matmul(**given, **groups, **what, sms=SMS, backend=target.backend)

    check(watch, wrap(ours) if wrap else ours, exact, inputs, warm=bool(wrap))


@with_torch_products
@pytest.mark.parametrize("form", FORMS)
def test_grouped(target, watch, form):
    check_grouped(watch, target, form, inputs_for(target, form, BF16))


@with_torch_products
@pytest.mark.parametrize(("form", "sizes"), [("rows", SIZES), ("columns", SIZES), ("slabs", SIZES), ("slabs", None)])
def test_weight_indices(target, watch, form, sizes):
    inputs = inputs_for(target, form, BF16, weights=3)
    check_grouped(watch, target, form, inputs | {"bias": inputs["bias"].float()}, indices=[2, -1, 0, 2], sizes=sizes)


@with_torch_products
@pytest.mark.parametrize(
    ("form", "indices", "sizes"),
    [("rows", [3, 1, -1, 3], SIZES), ("depth", None, SIZES), ("columns", None, SIZES), ("slabs", [3, 1, 0, 3], None)],
    ids=FORMS,
)
def test_lists(target, watch, form, indices, sizes):
    inputs = inputs_for(target, form, BF16, extent=33 if sizes else 40)
    if form == "columns":
        del inputs["bias"]
    check_grouped(watch, target, form, inputs, list(inputs), indices, sizes)


@with_torch_products
def test_a_piece_of_the_result_that_is_not_used(target, watch):
    x, weights = target.grouped_operands("rows", 4, 33, 24, 40)
    pieces, grad = each_of(torch.Tensor.requires_grad_, apart(x, 0, SIZES)), target.randn(19, 24)
    with watch.budget():
        found = torch.autograd.grad(target.grouped_matmul(pieces, weights, sms=SMS)[2], pieces, grad)
    assert [bool(each.any()) for each in found] == [False, False, True, False]


def check_moe(watch, target, wrap=None):
    """In fp32 under autocast, with leading dimensions that cannot be flattened."""
    layer, grad = moe_layers.make_layer(target, 12, dtype=FP32, biased=True), target.randn(12, 32)
    layer = {name: each.to(BF16).float() if each.is_floating_point() else each for name, each in layer.items()}
    expected, wanted = moe_layers.reference(layer, "swiglu", grad)

    def scatter(matrix):
        return matrix.view(3, 4, -1).transpose(0, 1).contiguous().transpose(0, 1)

    # A compiled graph copies a gradient into the layout that it was traced with.
    grad = grad.view(3, 4, -1) if wrap else scatter(grad)
    layer |= {name: scatter(layer[name]) for name in ("x", "expert_ids", "expert_weights")}
    tracked, function = [layer[name].requires_grad_() for name in wanted], autocast_in_a_budget(target, tw.moe)
    wrapped = wrap(function) if wrap else function
    for watching in [contextlib.nullcontext()] * bool(wrap) + [watch.budget()]:
        with watching:
            result = wrapped(**layer)
            found = torch.autograd.grad(result, tracked, grad)
    for name, ours, exact in zip(("out", *wanted), (result, *found), (expected, *wanted.values()), strict=True):
        moe_layers.assert_close(name, ours.reshape(exact.shape), exact.double(), BF16)
    with torch.no_grad(), watch.budget():
        inferred = function(**layer)
    assert torch.equal(inferred, result)
    result += 1  # autograd would refuse this if it were a view made inside the layer


@with_torch_products
def test_moe(target, watch):
    check_moe(watch, target)


@with_torch_products
def test_moe_with_a_function_that_returns_another_dtype(target, watch):
    layer, hidden = moe_layers.make_layer(target), target.randn(33, 16, dtype=FP32).requires_grad_()
    grad = target.randn(11, 32)
    with watch.budget():
        result = tw.moe(**layer, activation=lambda _: hidden, sms=SMS, backend=target.backend)
        assert torch.autograd.grad(result, hidden, grad)[0].dtype == FP32


def compiled(function):
    return torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)


@with_torch_products
@pytest.mark.newest
def test_one_compiled_graph_serves_every_size_and_budget(target, watch):
    what = {"activation": "swiglu", "beta": 0.5}
    function = compiled(lambda **given: tw.matmul(**given, **what, backend=target.backend))
    for m, sms, stance in [(16, 3, "default"), (136, 2, "fail_on_recompile")]:
        inputs = dense_inputs(target, a=(3, m, 40), c=(m, 24), dtype=FP32)

        def call(sms=sms, **given):
            with torch.autocast(target.device, BF16), tw.sm_budget(sms):
                return function(**given)

        with torch.compiler.set_stance(stance):
            check(watch, call, lambda **given: formula(**given, **what), inputs, sms=sms, warm=True)


@with_torch_products
def test_compiled_lists(target, watch):
    inputs = inputs_for(target, "rows", BF16, extent=33)
    check_grouped(watch, target, "rows", inputs, ["a"], [3, 1, -1, 3], wrap=compiled)


@with_torch_products
def test_compiled_moe(target, watch):
    check_moe(watch, target, compiled)


@with_torch_products
def test_second_derivatives(target, watch):
    def penalty(function, inputs):
        result = torch.cat(members(function(**inputs)))
        grads = torch.autograd.grad(result.square().sum(), flat(inputs), create_graph=True)
        return torch.autograd.grad(sum(grad.square().sum() for grad in grads), flat(inputs))

    inputs = dense_inputs(target, dtype=FP32, addends=FP32)
    expected = penalty(lambda **given: formula(**given, activation="silu"), leaves(inputs, torch.float64))

    def grouped(a, b, **rest):
        return tw.grouped_matmul(a.split([7, 9]), [b, b], **rest)

    for function in (tw.matmul, grouped):
        found = penalty(autocast_in_a_budget(target, function, activation="silu"), inputs)
        for pair in zip(found, expected, strict=True):
            assert_near(*pair, 2e-2)


@with_torch_products
def test_transforms(target, watch):
    a, b = coarse(target, 3, 8).detach(), coarse(target, 8, 6).detach()

    def derivatives(function):
        def of(a):
            return function(a=a, b=b).float()

        per_row = torch.func.vmap(torch.func.grad(lambda row: of(row).sum()))
        with torch.no_grad():
            return per_row(a), torch.func.jacrev(of)(a), torch.autograd.functional.jacobian(of, a, vectorize=True)

    found = derivatives(autocast_in_a_budget(target, tw.matmul, activation="silu"))
    for ours, expected in zip(found, derivatives(lambda **given: formula(**given, activation="silu")), strict=True):
        assert_near(ours, expected.double(), 2e-2)
