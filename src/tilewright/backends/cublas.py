"""Products as single calls of the vendor library, through torch. `planning/evidence.py` says which calls fit."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tilewright.scaling import Scales


def float_product(a: Tensor, b: Tensor, addend: Tensor | None, out: Tensor | None, alpha: float, beta: float) -> Tensor:
    """`alpha * (a @ b) + beta * addend`, rounded once. With an addend or an `alpha`, `b` holds one matrix."""
    are_matrices = a.dim() == 2 and b.dim() == 2
    if addend is None and alpha == 1:
        if are_matrices and (out is None or out.is_contiguous()):
            return torch.mm(a, b, out=out)
        product = torch.matmul(a, b)
        return product.contiguous() if out is None else out.copy_(product)
    if addend is None:
        addend, beta = a.new_empty(1), 0.0
    elif addend.dim() == 1:
        addend = addend.contiguous()  # or it is added in place, after the product has been rounded
    if are_matrices and out is None:
        return torch.addmm(addend, a, b, alpha=alpha, beta=beta)
    shape = _product_shape(a, b)
    left, right = _as_matrices(a, b)
    if addend.dim() > 1 or b.dim() == 1:
        addend = addend.expand(shape or (1,)).reshape(len(left), right.shape[1])
    result = out if out is not None and out.is_contiguous() else a.new_empty(shape)
    torch.addmm(addend, left, right, alpha=alpha, beta=beta, out=result.view(len(left), right.shape[1]))
    return result if out is None or out is result else out.copy_(result)


def eight_bit_product(a: Tensor, b: Tensor, scales: Scales, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """The dequantised product plus the bias, rounded once. Scales are by tensor or by row, and `b` holds one matrix."""
    left, right = _as_matrices(a, b)
    result = a.new_empty(_product_shape(a, b), dtype=dtype)
    matrix = result.view(len(left), right.shape[1])
    if scales.given:
        scale_a = scales.a if scales.a.numel() == 1 else scales.a.expand(*a.shape[:-1], 1).reshape(-1, 1)
        scale_b = scales.b.reshape(1, -1)
        if _fits_epilogue(a, b, scale_a, scale_b, bias, dtype):
            scale_a, scale_b, bias = _aligned(scale_a), _aligned(scale_b), _aligned(bias)
            torch._scaled_mm(left, right, scale_a, scale_b, bias, None, dtype, scales.fast_accum, out=matrix)
            return result
    if a.dtype == torch.int8:
        sums = torch._int_mm(left, right)
    else:
        one = a.new_ones(1, 1, dtype=torch.float32)
        sums = torch._scaled_mm(left, right, one, one, out_dtype=torch.float32, use_fast_accum=scales.fast_accum)
    if scales.given:
        sums = (sums * scale_a).mul_(scale_b)
    matrix.copy_(sums if bias is None else sums + bias.float())
    return result


def _fits_epilogue(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> bool:
    """Whether `torch._scaled_mm` applies these scales and this bias itself, on every card that has FP8."""
    if a.dtype == torch.int8 or not (bias is None or (bias.dtype == dtype and dtype.itemsize == 2)):
        return False
    if scale_a.numel() == 1 or scale_b.numel() == 1:
        return scale_a.numel() == scale_b.numel()
    return dtype == torch.bfloat16 and a.dtype == b.dtype == torch.float8_e4m3fn


def _aligned(vector: Tensor | None) -> Any:
    """The library's epilogue takes only contiguous vectors that start on 16 bytes."""
    if vector is None or (vector.is_contiguous() and vector.data_ptr() % 16 == 0):
        return vector
    return vector.new_empty(vector.shape).copy_(vector)


def _product_shape(a: Tensor, b: Tensor) -> tuple[int, ...]:
    batch = a.shape[:-2] if b.dim() <= 2 else torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return (*batch, *a.shape[-2:-1], *b.shape[-1:] * (b.dim() > 1))


def _as_matrices(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    depth = a.shape[-1]
    return a.reshape(-1, depth), b.reshape(depth, -1)
