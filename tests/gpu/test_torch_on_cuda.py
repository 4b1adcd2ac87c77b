"""Autocast, the compiler, opcheck and the torch backend, on CUDA tensors."""

import pytest
import torch
from targets import BF16, FP16, FP32, Target, short_name

import tilewright as tw
from tilewright.accuracy import assert_accurate
from tilewright.ops import library
from tilewright.ops.checks import Options

pytestmark = pytest.mark.gpu

M, N, K = 136, 144, 200
TORCH = Target("torch", "cuda")


def test_autocast(gpu_target):
    x, weight, bias = (gpu_target.randn(*shape, dtype=FP32).requires_grad_() for shape in [(M, K), (N, K), (N,)])
    with torch.autocast("cuda", dtype=BF16):
        result = tw.linear(x, weight, bias, backend=gpu_target.backend)
    assert result.dtype == BF16
    assert_accurate(result, x.to(BF16), weight.mT.to(BF16), bias=bias.to(BF16))
    grad = torch.randn_like(result)
    result.backward(grad)
    assert weight.grad.dtype == FP32
    assert_accurate(weight.grad.to(BF16), grad.mT, x.to(BF16))


def test_inductor():
    def layer(x, weight, total):
        tw.linear(x.detach(), weight.detach(), c=total, out=total, schedule="stream_k")
        return tw.linear(x, weight, schedule="stream_k")

    torch.compiler.reset()
    function = torch.compile(layer, fullgraph=True, dynamic=True, options={"compile_threads": 1})
    for m in (M, M + 16):
        x, weight = TORCH.randn(m, K).requires_grad_(), TORCH.randn(N, K).requires_grad_()
        before, grad = TORCH.randn(m, N), TORCH.randn(m, N)
        total = before.clone()
        result = function(x, weight, total)
        result.backward(grad)
        assert_accurate(result, x, weight.mT)
        assert_accurate(total, x, weight.mT, c=before)
        assert_accurate(x.grad, grad, weight)
        assert_accurate(weight.grad, grad.mT, x)


def test_opcheck(gpu_target):
    a, b = gpu_target.operands(M, N, K)
    bias = gpu_target.randn(N)
    settings = library.encode(1.0, 1.0, Options("gelu", backend=gpu_target.backend))
    outputs = gpu_target.randn(M, N), gpu_target.randn(M, N)
    torch.library.opcheck(library.matmul_out, (a, b, bias, None, *outputs, *settings))
    torch.library.opcheck(library.matmul, (a.requires_grad_(), b.requires_grad_(), bias, None, BF16, *settings))


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=short_name)
@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((24, 40), (40, 16)),
        ((3, 24, 40), (40, 16)),
        ((24, 40), (3, 40, 16)),
        ((2, 1, 23, 39), (3, 39, 14)),
        ((40,), (40, 16)),
        ((24, 0), (0, 16)),
    ],
    ids=short_name,
)
def test_the_torch_backend(a_shape, b_shape, dtype):
    a, b = TORCH.randn(*a_shape, dtype=dtype), TORCH.randn(*b_shape, dtype=dtype, order="column")
    shape = TORCH.check(a, b).shape
    TORCH.check(a, b, out=TORCH.nans(*shape, dtype=dtype))
    TORCH.check(a, b, out=TORCH.nans(*shape, 2, dtype=dtype)[..., 0])
    TORCH.check(a, b, out_dtype=FP32)
    options = {"bias": TORCH.randn(shape[-1]), "c": TORCH.randn(shape[-1] // 2), "preact_out": TORCH.nans(*shape)}
    with torch.autocast("cuda"):
        out = TORCH.nans(*shape[:-1], shape[-1] // 2, dtype=FP32)
        TORCH.check(a, b, activation="swiglu", alpha=0.5, out=out, **options)
