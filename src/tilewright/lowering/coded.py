"""A quantised weight beside 16-bit tokens, as the views that kernels decode it from.

To the rest of a call's description, the weight is the 16-bit matrix that it would be expanded to.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.lowering.views import View
from tilewright.runtime.launch import Buffer, Pointer
from tilewright.spec.problem import BYTE_FORMATS, CACHE_LINE, SCALE_BLOCK, TMA_ALIGNMENT, Coding, round_up
from tilewright.spec.quantized import Quantized, tensors_of


class CodedWeight(NamedTuple):
    """Each view has the weight's stored lines as its rows, and a stack's members along the inner batch dimension."""

    coding: Coding
    values: View
    """Its elements are bytes."""
    scales: View
    adjustments: View | None = None
    """The zero points, or the global scales."""
    k_order: View | None = None


def with_weight_apart(buffers: Sequence[Any]) -> list[Any]:
    """A program's buffers, from those in which `B` is a whole `Quantized`."""
    found = [*buffers, *[None] * (Buffer.K_ORDER + 1 - len(buffers))]
    found[Buffer.B], found[Buffer.SCALE_B], zero_point, global_scale, found[Buffer.K_ORDER] = tensors_of(
        found[Buffer.B]
    )
    found[Buffer.ADJUSTMENT] = global_scale if zero_point is None else zero_point
    return found


def describe_weight(b: Quantized) -> CodedWeight:
    """`b` is checked, and is the operand of `[..., K, N]`."""
    if b.format is not None:
        return _four_bit(b)
    stored = b.mT
    is_turned = _view(Buffer.B, stored.values, *stored.shape[-2:], *stored.values.stride()[-2:]).transposed
    values, scale = b if is_turned else stored
    counts, strides = ((1, 1), (0, 0)) if scale.numel() == 1 else (scale.shape[-2:], scale.stride()[-2:])
    sizes = zip(counts, values.shape[-2:], strict=True)
    lines, cols = (0 if count == 1 else 1 if count == size else SCALE_BLOCK for count, size in sizes)
    return CodedWeight(
        Coding(BYTE_FORMATS[values.dtype], scale.dtype, (lines, cols), turned=is_turned),
        _view(Buffer.B, values, *values.shape[-2:], *values.stride()[-2:], stack=b.dim() - 2),
        _view(Buffer.SCALE_B, scale, *counts, *strides, stack=b.dim() - 2),
    )


def _four_bit(b: Quantized) -> CodedWeight:
    assert b.format
    stack, (lines, groups), depth = b.dim() - 2, b.scale.shape[-2:], b.shape[-2 if b.transposed else -1]
    values, size = (
        _view(Buffer.B, b.values, lines, depth // 2, b.values.stride(stack), 1, stack),
        b.values.dtype.itemsize,
    )
    values = values._replace(
        base=Pointer(Buffer.B, 0, torch.uint8, values.base.alignment),
        batch_strides=(0, values.batch_strides[1] * size),
        row_stride=values.row_stride * size,
    )

    def by_group(buffer: Buffer, tensor: Any) -> Any:
        return None if tensor is None else _view(buffer, tensor, lines, groups, *tensor.stride()[-2:], stack=stack)

    adjustments, k_order = by_group(Buffer.ADJUSTMENT, b.zero_point), None
    if (each := b.global_scale) is not None:
        has_lines = each.numel() > 1 and each.dim() > stack and each.shape[stack] > 1
        adjustments = _view(Buffer.ADJUSTMENT, each, lines, 1, each.stride(stack) if has_lines else 0, 1, stack)
    if b.k_order is not None:
        k_order = _view(Buffer.K_ORDER, b.k_order, 1, depth, 0, b.k_order.stride(-1), stack)
    group = depth // groups if groups > 1 or (groups and b.format != "int4") else 0
    coding = Coding(b.format, b.scale.dtype, (1, group), adjustments is not None, k_order is not None, not b.transposed)
    return CodedWeight(coding, values, by_group(Buffer.SCALE_B, b.scale), adjustments, k_order)


def _view(buffer: Buffer, tensor: Tensor, rows: int, cols: int, down: int, across: int, stack: int = 0) -> View:
    """`stack` is 1 if the weight is a stack. A tensor that all its members share has a stride of 0 there."""
    dtype = torch.uint8 if tensor.dtype.itemsize == 1 else tensor.dtype
    base = Pointer(buffer, 0, dtype, math.gcd(TMA_ALIGNMENT, tensor.data_ptr()))
    stack_stride = tensor.stride(0) if stack and tensor.numel() > 1 and tensor.shape[0] > 1 else 0
    return View(
        base,
        (1, tensor.shape[0] if stack_stride else 1),
        (0, stack_stride),
        rows,
        cols,
        down * (rows > 1),
        across if cols > 1 else 1,
    )


def expanded_pitch(cols: int, dtype: torch.dtype) -> int:
    """The distance between the lines of an expanded weight, which begin on cache lines."""
    return round_up(max(cols, 1), CACHE_LINE // dtype.itemsize)


def as_expanded(b: Quantized, coding: Coding, dtype: torch.dtype) -> Tensor:
    """A meta tensor that lies as all of `b` would, once expanded."""
    *stack, k, n = b.shape
    lines, cols = (k, n) if coding.turned else (n, k)
    stored = torch.empty(*stack, lines, expanded_pitch(cols, dtype), dtype=dtype, device="meta")[..., :cols]
    return stored if coding.turned else stored.mT
