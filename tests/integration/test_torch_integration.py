"""Autocast, modes, subclasses, tracers and vmap all see a product as they would see one of torch's own."""

import pytest
import torch
import torch.nn.functional as F
from targets import BF16, FP16, FP32, short_name
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import tilewright as tw
from tilewright.measure.accuracy import assert_accurate
from tilewright.ops import operators
from tilewright.spec.call import Call, Epilogue, Operand

pytestmark = pytest.mark.newest


def layer(dtype=FP32):
    return torch.randn(5, 8, dtype=dtype), torch.randn(6, 8, dtype=dtype), torch.randn(6, dtype=dtype)


def test_a_plain_call_skips_the_dispatcher(monkeypatch):
    monkeypatch.delattr(operators, "run")
    x, weight, bias = layer()
    assert_accurate(tw.linear(x, weight, bias), x, weight.mT, bias=bias)
    for context in (torch.no_grad, torch.inference_mode):
        with context():
            result = tw.linear(x, torch.nn.Parameter(weight), torch.nn.Parameter(bias), out=torch.empty(5, 6))
        assert not result.requires_grad
        assert_accurate(result, x, weight.mT, bias=bias)


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=short_name)
def test_autocast_casts_as_for_linear(dtype):
    x, weight, bias = (tensor.requires_grad_() for tensor in layer())
    with torch.autocast("cpu", dtype=dtype):
        result, expected = tw.linear(x.bfloat16(), weight, bias), F.linear(x.bfloat16(), weight, bias)
    assert result.dtype == expected.dtype
    assert_accurate(result, x.bfloat16().to(dtype), weight.mT.to(dtype), bias=bias.to(dtype))
    grads = [torch.autograd.grad(y.sum(), (x, weight, bias)) for y in (result, expected)]
    torch.testing.assert_close(*grads, rtol=2e-2, atol=2e-2)


def test_autocast_does_not_round_an_fp32_result_or_its_addend():
    x, weight, _ = layer()
    c = torch.randn(5, 6)
    with torch.autocast("cpu"):
        result = tw.linear(x, weight, c=c, out_dtype=FP32)
    assert_accurate(result, x.bfloat16(), weight.mT.bfloat16(), c=c)


def test_autocast_leaves_a_call_with_out_alone():
    x, weight, _ = layer()
    with torch.autocast("cpu"):
        result = tw.linear(x, weight, out=torch.empty(5, 6))
    assert_accurate(result, x, weight.mT)


def test_linear_takes_a_vector_as_torch_does():
    x, weight, _ = layer()
    torch.testing.assert_close(tw.linear(x, weight[0]), F.linear(x, weight[0]))


@pytest.mark.parametrize("name", ["a", "b", "bias", "c", "out", "preact_out"])
@pytest.mark.parametrize("with_out", [False, True])
def test_lazily_negated_views(name, with_out):
    shapes = {"a": (5, 8), "b": (8, 6), "bias": (6,), "c": (5, 6), "preact_out": (5, 6)}
    if with_out:
        shapes["out"] = (5, 6)
    call = {key: torch.randn(shape) for key, shape in shapes.items()}
    call[name] = torch.randn(shapes.get(name, (5, 6)), dtype=torch.complex64).conj().imag
    assert call[name].is_neg()
    assert_accurate(tw.matmul(**call), call["a"], call["b"], bias=call["bias"], c=call["c"])
    assert_accurate(call["preact_out"], call["a"], call["b"], bias=call["bias"])


def test_a_negated_view_reaches_a_kernel_with_its_sign(kernel_target):
    a, b = kernel_target.operands(136, 144, 200)
    assert_accurate(kernel_target.matmul(torch._neg_view(a), b), -a, b)


def test_meta_tensors():
    a, b = torch.empty(9, 5, 8, device="meta")[2:], torch.empty(8, 6, device="meta")
    result = tw.matmul(a, b, activation="swiglu", out_dtype=FP16)
    assert (result.shape, result.dtype, result.is_meta) == ((7, 5, 3), FP16, True)
    assert tw.matmul(a, b, activation="swiglu", out=result) is result


def test_fake_cuda_tensors_need_no_gpu():
    with FakeTensorMode():
        result = tw.matmul(torch.empty(5, 8, device="cuda"), torch.empty(8, 6, device="cuda"), backend="hopper")
    assert (result.shape, result.device.type) == ((5, 6), "cuda")


class FunctionLog(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        return func(*args, **(kwargs or {}))


class DispatchLog(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("mode", [FunctionLog, DispatchLog])
def test_modes_see_one_operator(mode):
    x, weight, bias = layer()
    log = mode()
    log.seen = []
    with log:
        result = tw.linear(x, weight, bias)
    assert log.seen.count(torch.ops.tilewright.matmul.default) == 1
    assert_accurate(result, x, weight.mT, bias=bias)


def test_a_subclass_is_kept():
    class Tagged(torch.Tensor):
        pass

    x, weight, _ = layer()
    result = tw.linear(x.as_subclass(Tagged), weight)
    assert type(result) is Tagged
    assert_accurate(result.as_subclass(torch.Tensor), x, weight.mT)


class GatedLayer(torch.nn.Module):
    def forward(self, x, weight, bias):
        return tw.linear(x, weight, bias, activation="swiglu")


TRACERS = {
    "jit": lambda inputs: torch.jit.trace(GatedLayer(), inputs),
    "make_fx": lambda inputs: make_fx(GatedLayer(), tracing_mode="symbolic")(*inputs),
    "export": lambda inputs: torch.export.export(
        GatedLayer(), inputs, dynamic_shapes=({0: torch.export.Dim("rows")}, None, None)
    ).module(),
}


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:`torch.jit")
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_traced_graph_runs_on_other_tensors(tracer):
    if tracer == "jit" and not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no torch.jit.trace")
    graph = TRACERS[tracer](layer())
    _, weight, bias = layer()
    x = torch.randn(11, 8)
    assert_accurate(graph(x, weight, bias), x, weight.mT, bias=bias, activation="swiglu")


@pytest.mark.parametrize(
    "dims", [(0, None, None, None), (None, 1, None, None), (1, 0, None, 1), (0, None, 0, None), (None, None, None, 0)]
)
def test_vmap(dims):
    def product(a, b, bias, c):
        return tw.matmul(a, b, bias=bias, c=c, activation="relu")

    shapes = [(5, 8), (2, 8, 6), (6,), (6,)]
    samples = [[torch.randn(shape) for shape in shapes] for _ in range(3)]
    columns = zip(zip(*samples, strict=True), dims, strict=True)
    mapped = torch.func.vmap(product, dims)(*(ts[0] if dim is None else torch.stack(ts, dim) for ts, dim in columns))
    for index, result in enumerate(mapped):
        a, b, bias, c = (samples[0 if dim is None else index][place] for place, dim in enumerate(dims))
        assert_accurate(result, a, b, bias=bias, c=c, activation="relu")


def test_functionalize():
    def accumulate(a, b, total):
        return tw.matmul(a, b, c=total, out=total)

    a, b, total = torch.randn(5, 8), torch.randn(8, 6), torch.ones(5, 6)
    torch.func.functionalize(accumulate)(a, b, total)
    assert_accurate(total, a, b, c=torch.ones(5, 6))


@pytest.mark.parametrize(
    ("activation", "preact_dtype"),
    [(None, None), ("gelu", FP32), (tw.Gated(interleaved=True, limit=2.0), None)],
    ids=str,
)
def test_opcheck(activation, preact_dtype):
    columns = 3 if isinstance(activation, tw.Gated) else 6
    a, b, bias, c = (torch.randn(shape, requires_grad=True) for shape in [(2, 5, 8), (8, 6), (6,), (5, columns)])
    call = Call(Operand(a), Operand(b), Epilogue(bias, activation, c, 0.5, 2.0))
    inputs, _, *settings = operators.encode(call)
    torch.library.opcheck(torch.ops.tilewright.matmul.default, (inputs, preact_dtype, *settings))
    call = call.with_outputs(torch.zeros(2, 5, columns), preact_dtype and torch.zeros(2, 5, 6))
    inputs, *rest = operators.encode(call)
    torch.library.opcheck(torch.ops.tilewright.matmul_out.default, ([each.detach() for each in inputs], *rest))
