"""A quantised weight beside 16-bit tokens, as the views that kernels decode it from.

To the rest of a call's description, the weight is the 16-bit matrix that it would be expanded to.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.lowering.views import View
from tilewright.runtime.launch import Buffer, Pointer
from tilewright.spec.problem import BYTE_FORMATS, CACHE_LINE, SCALE_BLOCK, TMA_ALIGNMENT, Coding, round_up
from tilewright.spec.quantized import Quantized, tensors_of

_SHORTEST_GROUP = 32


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
    found: list[Any] = [*buffers, *[None] * (Buffer.K_ORDER + 1 - len(buffers))]
    found[Buffer.B], found[Buffer.SCALE_B], zero_point, global_scale, found[Buffer.K_ORDER] = tensors_of(
        found[Buffer.B]
    )
    found[Buffer.ADJUSTMENT] = global_scale if zero_point is None else zero_point
    return found


def describe_weight(b: Quantized) -> CodedWeight:
    """`b` is checked, and is the operand of `[..., K, N]`."""
    weight = _eight_bit(b) if b.format is None else _four_bit(b, b.format)
    aligned = weight.values.aligned and not weight.values.transposed
    return weight._replace(coding=weight.coding._replace(aligned=aligned))


def _eight_bit(b: Quantized) -> CodedWeight:
    """Its lines are those along which memory runs."""
    stack = b.dim() - 2
    is_turned = _view(Buffer.B, b.values.mT, stack).transposed
    values, scale = b if is_turned else b.mT
    scales = _view(Buffer.SCALE_B, scale, stack, *(((1, 1), (0, 0)) if scale.numel() == 1 else ()))
    sizes = zip((scales.rows, scales.cols), values.shape[-2:], strict=True)
    lines, cols = (0 if count == 1 else 1 if count == size else SCALE_BLOCK for count, size in sizes)
    coding = Coding(BYTE_FORMATS[values.dtype], scale.dtype, (lines, cols), turned=is_turned)
    return CodedWeight(coding, _view(Buffer.B, values, stack), scales)


def _four_bit(b: Quantized, name: str) -> CodedWeight:
    stack, (lines, groups), length = b.dim() - 2, b.scale.shape[-2:], b.shape[-2 if b.transposed else -1]
    size = b.values.dtype.itemsize
    words = _view(Buffer.B, b.values, stack, (lines, length // 2), (b.values.stride(stack) * size, 1))
    in_bytes = dataclasses.replace(words.base, dtype=torch.uint8)
    values = words._replace(base=in_bytes, batch_strides=(0, words.batch_strides[1] * size))

    group = 0 if groups == 0 or (groups == 1 and name == "int4") else length // groups
    repeated: tuple[Any, ...] = ()
    if groups and not group and (common := math.gcd(length, SCALE_BLOCK)) >= _SHORTEST_GROUP:
        # A line's one scale is read as that of many groups, so that it ends with the line. The codes past that end are
        # 0, which is not the value 0, and times the scale they could overflow.
        group, repeated = common, (lines, length // common)

    def by_group(buffer: Buffer, tensor: Tensor) -> View:
        return _view(buffer, tensor, stack, repeated, (tensor.stride(-2), 0) if repeated else ())

    adjustments = k_order = None
    if b.zero_point is not None:
        adjustments = by_group(Buffer.ADJUSTMENT, b.zero_point)
    if (each := b.global_scale) is not None:
        has_lines = each.numel() > 1 and each.dim() > stack and each.shape[stack] > 1
        adjustments = _view(Buffer.ADJUSTMENT, each, stack, (lines, 1), (each.stride(stack) if has_lines else 0, 1))
    if b.k_order is not None:
        k_order = _view(Buffer.K_ORDER, b.k_order, stack, (1, length), (0, b.k_order.stride(-1)))
    coding = Coding(name, b.scale.dtype, (1, group), adjustments is not None, k_order is not None, not b.transposed)
    return CodedWeight(
        coding._replace(repeated=bool(repeated)), values, by_group(Buffer.SCALE_B, b.scale), adjustments, k_order
    )


def _view(buffer: Buffer, tensor: Tensor, stack: int, shape: Sequence[int] = (), strides: Sequence[int] = ()) -> View:
    """By default, of the tensor's last two dimensions. `stack` is 1 for a stack, whose members may share the tensor."""
    (rows, cols), (down, across) = shape or tensor.shape[-2:], strides or tensor.stride()[-2:]
    dtype = torch.uint8 if tensor.dtype.itemsize == 1 else tensor.dtype
    base = Pointer(buffer, 0, dtype, math.gcd(TMA_ALIGNMENT, tensor.data_ptr()))
    members = tensor.shape[0] if stack and tensor.numel() > 1 and tensor.stride(0) else 1
    batch_strides = (0, tensor.stride(0) if members > 1 else 0)
    return View(base, (1, members), batch_strides, rows, cols, down * (rows > 1), across if cols > 1 else 1)


def expanded_pitch(cols: int, dtype: torch.dtype) -> int:
    """The distance between the lines of an expanded weight, which begin on cache lines."""
    return round_up(max(cols, 1), CACHE_LINE // dtype.itemsize)


def as_expanded(b: Quantized, coding: Coding, dtype: torch.dtype) -> Tensor:
    """A meta tensor that lies as all of `b` would, once expanded."""
    *stack, k, n = b.shape
    lines, cols = (k, n) if coding.turned else (n, k)
    stored = torch.empty(*stack, lines, expanded_pitch(cols, dtype), dtype=dtype, device="meta")[..., :cols]
    return stored if coding.turned else stored.mT
