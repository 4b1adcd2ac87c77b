"""Gradients, against torch's autograd on the same formula in float64."""

from unittest import mock

import pytest
import torch
from gradient_reference import assert_near, coarse, formula
from targets import BF16, FP32, Target, short_name, under_schedules
from torch.autograd import forward_ad

import tilewright as tw
from tilewright.lowering import torch_backend
from tilewright.measure.accuracy import assert_accurate
from tilewright.ops import eager
from tilewright.spec.activation_table import ACTIVATION_NAMES
from tilewright.spec.activations import resolve

CPU = Target("torch", "cpu")
CLAMPED = tw.Gated(interleaved=True, limit=1.25, gate_scale=1.702, up_offset=1.0)
ACTIVATIONS = [None, *ACTIVATION_NAMES, CLAMPED, tw.Gated("relu", limit=1.25, gate_scale=-0.5)]


def check_gradients(target, tensors, how=None, **what):
    """`tensors` are `a`, `b`, `bias` and `c`, or the first of them."""
    a, b, *addends = tensors
    result = target.matmul(a, b, **dict(zip(("bias", "c"), addends, strict=False)), **what, **(how or {}))
    doubles = [tensor.detach().double().requires_grad_(tensor.requires_grad) for tensor in tensors]
    grad = torch.randn_like(result)
    inputs = [tensor for tensor in tensors if tensor.requires_grad]
    actual = torch.autograd.grad(result, inputs, grad)
    expected = torch.autograd.grad(formula(*doubles, **what), [x for x in doubles if x.requires_grad], grad.double())
    for tensor, found, wanted in zip(inputs, actual, expected, strict=True):
        assert found.dtype == tensor.dtype
        assert_near(found, wanted, 1e-5 if a.dtype == result.dtype == FP32 else 2e-2)


def layer(target, activation=None, dtype=FP32):
    columns = 24 if isinstance(resolve(activation), tw.Gated) else 48
    b = coarse(target, 40, 48, dtype=dtype, order="column")
    return [
        coarse(target, 16, 40, dtype=dtype),
        b,
        coarse(target, 48, dtype=dtype),
        coarse(target, 16, columns, dtype=dtype),
    ]


@pytest.mark.parametrize("activation", [None, "gelu_tanh", "swiglu"])
@under_schedules("auto", "stream_k")
def test_a_layer_on_every_backend(target, activation, schedule):
    how = {"schedule": schedule, "sms": 3}
    check_gradients(target, layer(target, activation, BF16), how, activation=activation, alpha=0.5, beta=-2.0)


def test_plain_gradients_are_as_accurate_as_any_product(target):
    a, b = (operand.requires_grad_() for operand in target.operands(136, 144, 200))
    grad = target.randn(136, 144)
    target.matmul(a, b).backward(grad)
    assert_accurate(a.grad, grad, b.mT)
    assert_accurate(b.grad, a.mT, grad)


def test_the_expanded_gradient_of_a_sum(target):
    a, b = (operand.requires_grad_() for operand in target.operands(16, 48, 40))
    target.matmul(a, b).sum().backward()
    assert_accurate(a.grad, a.new_ones(16, 48), b.mT)
    assert_accurate(b.grad, a.mT, a.new_ones(16, 48))


@pytest.mark.usefixtures("poisoned_memory")
def test_no_rows_give_a_zero_weight_gradient(target):
    a, b = (operand.requires_grad_() for operand in target.operands(0, 48, 40))
    target.matmul(a, b).backward(target.randn(0, 48))
    assert torch.equal(b.grad, torch.zeros_like(b))


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
@pytest.mark.parametrize(
    ("dtype", "out_dtype"), [(FP32, FP32), (BF16, BF16), (BF16, FP32), (FP32, BF16)], ids=short_name
)
def test_activations(activation, dtype, out_dtype):
    check_gradients(
        CPU, layer(CPU, activation, dtype), {"out_dtype": out_dtype}, activation=activation, alpha=2, beta=0.3
    )


@pytest.mark.parametrize("batch_invariant", [False, True])
@pytest.mark.parametrize("activation", [None, "silu"])
@pytest.mark.parametrize(
    ("a_shape", "b_shape", "c_shape"),
    [
        ((3, 4, 5), (5, 6), (4, 1)),
        ((4, 5), (3, 5, 6), (3, 1, 6)),
        ((3, 4, 5), (3, 5, 6), (3, 4, 6)),
        ((2, 1, 4, 5), (3, 5, 6), (6,)),
        ((2, 3, 4, 5), (2, 1, 5, 6), ()),
        ((1, 3, 1, 4, 5), (2, 1, 1, 5, 6), (1, 1)),
        ((5,), (5, 6), (6,)),
        ((5,), (3, 5, 6), (3, 1)),
        ((3, 4, 5), (5,), (4,)),
        ((5,), (5,), ()),
        ((0, 4, 5), (5, 6), (6,)),
        ((4, 0), (0, 6), (4, 6)),
    ],
    ids=short_name,
)
def test_broadcasting(a_shape, b_shape, c_shape, activation, batch_invariant):
    n = b_shape[-1] if len(b_shape) > 1 else 1
    tensors = [CPU.randn(*shape, dtype=FP32).requires_grad_() for shape in (a_shape, b_shape, (n,), c_shape)]
    check_gradients(CPU, tensors, {"batch_invariant": batch_invariant}, activation=activation, alpha=0.5)


@pytest.mark.parametrize("activation", [None, "swiglu"])
@pytest.mark.parametrize("index", range(4), ids=["a", "b", "bias", "c"])
def test_one_input_needs_a_gradient(index, activation):
    tensors = [tensor.requires_grad_(place == index) for place, tensor in enumerate(layer(CPU, activation))]
    check_gradients(CPU, tensors, activation=activation)


def test_addends_of_other_dtypes():
    a, b, _, _ = layer(CPU, dtype=BF16)
    check_gradients(CPU, [a, b, coarse(CPU, 48), coarse(CPU, 16, 1, dtype=torch.float64)], activation="gelu")


def test_an_unread_c_has_a_zero_gradient():
    a, b, _, c = layer(CPU)
    tw.matmul(a, b, c=c, beta=0).backward(torch.full_like(c, torch.inf))
    assert torch.equal(c.grad, torch.zeros_like(c))


@pytest.mark.parametrize("dtype", [FP32, BF16], ids=short_name)
@pytest.mark.parametrize("activation", [None, "swiglu"])
def test_preact_out_beside_gradients(activation, dtype):
    tensors = [CPU.randn(*tensor.shape, dtype=FP32).requires_grad_() for tensor in layer(CPU, activation)]
    preact_out = CPU.nans(16, 48, dtype=dtype)
    check_gradients(CPU, tensors, {"preact_out": preact_out}, activation=activation, alpha=0.125)
    assert not preact_out.requires_grad
    assert_accurate(preact_out, *tensors[:2], bias=tensors[2], alpha=0.125)


def test_preact_out_may_be_reused_before_the_backward_pass():
    a, b, _, _ = layer(CPU)
    preact_out = CPU.nans(16, 48, dtype=FP32)
    result = tw.matmul(a, b, activation="gelu", preact_out=preact_out)
    preact_out.zero_()
    expected = torch.autograd.grad(formula(a, b, activation="gelu").sum(), a)
    torch.testing.assert_close(torch.autograd.grad(result.sum(), a), expected)


def test_the_result_may_be_changed_in_place():
    a, b, _, _ = layer(CPU)
    expected = torch.autograd.grad((a @ b).relu_().sum(), (a, b))
    torch.testing.assert_close(torch.autograd.grad(tw.matmul(a, b).relu_().sum(), (a, b)), expected)


@pytest.fixture
def products(monkeypatch):
    """The operands and options of every product that runs."""
    calls, seen, prepare = [], [], eager.prepare

    def record(call):
        if not any(call is each for each in seen):  # a call that may be repeated is looked up twice
            seen.append(call)
            calls.append((call.a.values, call.b.values, call.request))
        return prepare(call)

    monkeypatch.setattr(eager, "prepare", record)
    return calls


@pytest.mark.parametrize("order", ["row", "column"])
def test_the_weight_gradient_has_the_weights_layout_and_nothing_is_copied(order, products):
    x, weight = coarse(CPU, 2, 8, 40), coarse(CPU, 48, 40, order=order)
    grad = torch.randn(2, 8, 48)
    _, grad_weight = torch.autograd.grad(tw.linear(x, weight), (x, weight), grad)
    assert grad_weight.stride() == weight.stride()
    assert len(products) == 3
    assert {operand.data_ptr() for a, b, _ in products for operand in (a, b)} == {
        t.data_ptr() for t in (x, weight, grad)
    }


def test_a_frozen_weight_does_not_keep_the_input_alive():
    x, weight = coarse(CPU, 16, 40), torch.randn(48, 40)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.data_ptr()), lambda _: weight):
        tw.linear(x, weight)
    assert saved == [weight.data_ptr()]


def test_backward_products_keep_the_options(kernel_target, products):
    a, b = (operand.requires_grad_() for operand in kernel_target.operands(16, 48, 40))
    kernel_target.matmul(a, b, sms=3, schedule="stream_k", batch_invariant=True).backward(kernel_target.randn(16, 48))
    kept = [(options.sms, options.schedule, options.batch_invariant, options.backend) for *_, options in products]
    assert kept == [(3, "stream_k", True, kernel_target.backend)] * 3


def test_a_pinned_plan_passes_on_only_its_backend(target, products):
    a, b = (operand.requires_grad_() for operand in target.operands(16, 48, 40))
    plan = tw.explain(a, b, backend=target.backend)
    tw.matmul(a, b, schedule=plan).backward(target.randn(16, 48))
    kept = [(options.schedule, options.backend) for *_, options in products]
    assert kept == [(plan, "auto"), ("auto", target.backend), ("auto", target.backend)]


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_second_derivatives(activation):
    def gradient_of_a_penalty(function, tensors):
        a, b, bias, c = tensors
        result = function(a, b, bias=bias, c=c, activation=activation, alpha=0.5, beta=2.0)
        grads = torch.autograd.grad(result.square().sum(), tensors, create_graph=True)
        return torch.autograd.grad(sum(grad.square().sum() for grad in grads), tensors)

    tensors = layer(CPU, activation)
    expected = gradient_of_a_penalty(formula, [tensor.detach().double().requires_grad_() for tensor in tensors])
    for found, wanted in zip(gradient_of_a_penalty(tw.matmul, tensors), expected, strict=True):
        assert_near(found, wanted, 1e-5)


@pytest.mark.newest
def test_a_value_at_the_limit_keeps_its_gradient_and_its_second_derivative():
    """With gate and up both at the limit of 2, the result is `relu(gate) * up`."""
    b = torch.tensor([[2.0, 2.0]], requires_grad=True)
    result = tw.matmul(torch.ones(1, 1), b, activation=tw.Gated("relu", limit=2.0))
    (grad,) = torch.autograd.grad(result.sum(), b, create_graph=True)
    assert grad.tolist() == [[2, 2]] and torch.autograd.grad(grad.sum(), b)[0].tolist() == [[1, 1]]


def test_a_symbolic_zero_gradient():
    a, b, _, _ = layer(CPU)
    tw.matmul(a, b).sgn().sum().backward()
    assert torch.equal(b.grad, torch.zeros_like(b))


def test_per_sample_gradients():
    x, weight, bias, _ = (tensor.detach() for tensor in layer(CPU))

    def per_sample(function):
        def loss(weight, row):
            return function(row, weight, bias=bias, activation="swiglu").square().sum()

        return torch.func.vmap(torch.func.grad(loss), (None, 0))(weight, x)

    torch.testing.assert_close(per_sample(tw.matmul), per_sample(formula))


def test_backward_through_vmap():
    x, weight, _, _ = layer(CPU)
    result = torch.func.vmap(lambda row: tw.matmul(row, weight.detach(), activation="gelu"))(x)
    expected = formula(x, weight, activation="gelu")
    torch.testing.assert_close(torch.autograd.grad(result.sum(), x), torch.autograd.grad(expected.sum(), x))


def test_jacobians():
    a, b = torch.randn(3, 4), torch.randn(4, 6)
    expected = torch.func.jacrev(lambda a: formula(a, b, activation="silu"))(a)
    torch.testing.assert_close(torch.func.jacrev(lambda a: tw.matmul(a, b, activation="silu"))(a), expected)
    jacobian = torch.autograd.functional.jacobian(lambda a: tw.matmul(a, b, activation="silu"), a)
    torch.testing.assert_close(jacobian, expected)


@pytest.mark.parametrize("with_out", [False, True])
def test_forward_mode_is_refused(with_out):
    a, b = torch.randn(3, 4), torch.randn(4, 6)
    out = torch.empty(3, 6) if with_out else None
    with forward_ad.dual_level():
        assert_accurate(tw.matmul(a, b, out=out), a, b)
        with pytest.raises(NotImplementedError, match="forward-mode"):
            tw.matmul(forward_ad.make_dual(a, torch.ones_like(a)), b, out=out)
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(lambda a: tw.matmul(a, b, out=out), (a,), (a,))


@pytest.mark.parametrize("name", ["a", "b", "bias", "c", "out"])
def test_out_is_refused_when_a_gradient_is_needed(name):
    shapes = {"a": (3, 4), "b": (4, 6), "bias": (6,), "c": (3, 6), "out": (3, 6)}
    tensors = {key: torch.randn(shape, requires_grad=key == name) for key, shape in shapes.items()}
    with pytest.raises(ValueError, match=f"out cannot be used .* {name} has requires_grad"):
        tw.matmul(**tensors)
    with torch.no_grad():
        CPU.check(**tensors)


def test_preact_out_cannot_need_a_gradient():
    with pytest.raises(ValueError, match="preact_out has requires_grad"):
        tw.matmul(torch.randn(3, 4), torch.randn(4, 6), preact_out=torch.empty(3, 6, requires_grad=True))


@pytest.mark.parametrize("name", ["out", "preact_out"])
def test_autograd_notices_an_overwritten_tensor(target, name):
    buffer = target.randn(136, 144)
    loss = (buffer * target.randn(136, 144).requires_grad_()).sum()
    options = (
        {"out": buffer} if name == "out" else {"preact_out": buffer, "activation": "gelu", "bias": target.randn(144)}
    )
    target.matmul(*target.operands(136, 144, 200), **options)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_batch_gets_its_gradient_from_the_weight_as_one_matrix():
    x, weight = torch.randn(4, 6, 16, requires_grad=True), torch.randn(24, 16)
    y = tw.linear(x, weight)
    with mock.patch.object(torch_backend, "run", wraps=torch_backend.run) as run:
        y.sum().backward()
    assert [call.args[1].shape for call in run.call_args_list] == [weight.shape]
    torch.testing.assert_close(x.grad, weight.sum(0).expand_as(x))


def test_a_vectorised_jacobian_of_a_batch():
    x, weight = torch.randn(2, 3, 4), torch.randn(5, 4)
    ours, theirs = (
        torch.autograd.functional.jacobian(lambda x, linear=linear: linear(x, weight), x, vectorize=True)
        for linear in (tw.linear, torch.nn.functional.linear)
    )
    torch.testing.assert_close(ours, theirs)
