"""`flashinfer.triton.sm_constraint_gemm`, on `tw.matmul`."""

from __future__ import annotations

import torch
from torch import Tensor

from tilewright import matmul
from tilewright.compat.common import as_extension, check_operands
from tilewright.ops.checks import check_output, check_tensor
from tilewright.runtime.budgets import check_sms
from tilewright.spec.problem import INPUT_DTYPES

__all__ = ["gemm", "gemm_descriptor_persistent", "gemm_persistent"]


def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`gemm_persistent` on all SMs."""
    return gemm_persistent(a, b, c, alpha, beta, out_dtype)


def gemm_persistent(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    out_dtype: torch.dtype | None = None,
    num_sms: int | None = None,
) -> Tensor:
    """Store `alpha * (a @ b) + beta * c` in `c`, and return it. No gradient is recorded.

    Args:
        a: `[M, K]`.
        b: `[K, N]`.
        c: `[M, N]`. With `beta=0` it is not read. None counts as zeros, and the result is a new tensor.
        out_dtype: By default that of `c`, or else of `a`, and bf16 for FP8.
        num_sms: Use at most this many SMs. None, 0 or more than the card has means all.

    Raises:
        TypeError, ValueError: For a wrong argument, before anything is launched.
    """
    check_operands("a", a, "b", b)
    return _scale_and_add(a, b, c, alpha, beta, out_dtype, num_sms)


def gemm_descriptor_persistent(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    out_dtype: torch.dtype | None = None,
    num_sms: int | None = None,
    EPILOGUE_SUBTILE: bool = False,
) -> Tensor:
    """`gemm_persistent(a, b.T, ...)`, for a `b` of shape `[N, K]`. `EPILOGUE_SUBTILE` has no effect."""
    check_operands("a", a, "b", b)
    if a.shape[1] != b.shape[1]:
        raise ValueError(f"a has shape {list(a.shape)} and b has shape {list(b.shape)}; pass b as [N, {a.shape[1]}]")
    return _scale_and_add(a, b.mT, c, alpha, beta, out_dtype, num_sms)


def _scale_and_add(
    a: Tensor,
    b: Tensor,
    c: Tensor | None,
    alpha: float,
    beta: float,
    out_dtype: torch.dtype | None,
    num_sms: int | None,
) -> Tensor:
    if c is not None:  # `matmul` would call it `out`
        check_tensor("c", c, INPUT_DTYPES, a)
        check_output("c", c, (a.shape[0], b.shape[1]))
        if out_dtype not in (None, c.dtype):
            raise ValueError(f"out_dtype={out_dtype} contradicts c, which has dtype {c.dtype}; leave out_dtype unset")
    sms = check_sms("num_sms", num_sms)
    with as_extension(a):
        return matmul(a, b, c=c, alpha=alpha, beta=beta, out=c, out_dtype=out_dtype, sms=sms)
