"""Products whose sums are exact in fp32, so that a result must have the very bits of one rounding."""

import math

import torch
from targets import BF16, FP32

import tilewright as tw


def integer_operands(a_shape, b_shape, dtype, device="cpu"):
    """Operands and a bias whose sums are all exact in fp32, but not in 16 bits. The halves of K mostly cancel.

    The error bound grows with K until it admits anything, so tests ask for the very bits of one rounding.
    """
    depth = a_shape[-1]
    top = min(127, max(1, math.isqrt(2**22 // depth)))
    a, b = (torch.randint(top + 1, shape, device=device).to(dtype) for shape in (a_shape, b_shape))
    a[..., depth // 2 :] *= -1
    b /= 256  # for the range of fp16
    first_row = (a.double() @ b.double()).flatten()[: b_shape[-1] if len(b_shape) > 1 else 1]
    return a, b, -first_row.to(dtype)


def assert_rounded_once(result, a, b, bias=None, alpha=1.0):
    exact = alpha * (a.double() @ b.double()) + (0 if bias is None else bias.double().squeeze(0))
    assert torch.equal(result, exact.to(result.dtype))


def check_each_epilogue(target, a, b, bias):
    for options in ({}, {"alpha": 0.75}, {"bias": bias}, {"bias": bias.float(), "alpha": 0.75}):
        result = target.check(a, b, **options)
        assert_rounded_once(result, a, b, **options)
        assert not result._is_view()
        out = target.nans(*result.shape, 2, dtype=a.dtype)[..., 0]
        assert torch.equal(target.matmul(a, b, out=out, **options), result)
        assert_rounded_once(target.matmul(a, b, out_dtype=FP32, **options), a, b, **options)


def check_gradients(a_shape, b_shape, device, backend):
    """Entries of 0 to 3 keep the sums exact along M and N too."""
    a, b = (torch.randint(4, shape, device=device).to(BF16).requires_grad_() for shape in (a_shape, b_shape))
    result = tw.matmul(a, b, backend=backend)
    grad = torch.randint_like(result, 4)
    result.mul_(1).backward(grad)  # its owner may write to it
    assert_rounded_once(a.grad, grad, b.detach().mT)
    assert_rounded_once(b.grad, a.detach().mT, grad)
