"""Quantised weights on the torch backend, which dequantises a few of their lines at a time."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from tilewright.spec import four_bit
from tilewright.spec.problem import SCALE_BLOCK
from tilewright.spec.quantized import Quantized, assembled, tensors_of

ELEMENTS_AT_ONCE = 2**23
"""Dequantising has several fp32 temporaries of this size."""


def member(stack: Quantized, index: int) -> Quantized:
    """One matrix of a stack, as views."""

    def part(tensor: Tensor | None) -> Tensor | None:
        if tensor is None or tensor.dim() == 0:
            return tensor
        return tensor[index if len(tensor) > 1 else 0]

    return assembled([part(each) for each in tensors_of(stack)], stack.format, stack.transposed)


def pieces(b: Quantized, dtype: torch.dtype) -> Iterator[tuple[slice, slice, Tensor]]:
    """A matrix of K×N as `(rows, columns, dequantised piece)`. It is cut along one dimension only."""
    cuts_columns = b.format is None or b.transposed
    stored = b.mT if cuts_columns else b
    lines, length = stored.shape
    height = max(ELEMENTS_AT_ONCE // max(length, 1) // SCALE_BLOCK, 1) * SCALE_BLOCK
    for start in range(0, lines, height):
        span = slice(start, start + height)
        piece = _lines(stored, span).dequantize(dtype)
        yield (slice(None), span, piece.mT) if cuts_columns else (span, slice(None), piece)


def _lines(matrix: Quantized, span: slice) -> Quantized:
    """Some rows of a matrix that is not transposed, as views. They must begin on a block of scales."""
    values, scale, zero_point, global_scale, k_order = tensors_of(matrix)
    blocks = slice(span.start // SCALE_BLOCK, span.stop // SCALE_BLOCK)

    def part(tensor: Tensor | None) -> Tensor | None:
        if tensor is None or tensor.dim() < 2 or len(tensor) == 1:
            return tensor
        return tensor[span if len(tensor) == len(values) else blocks]

    global_scale = None if global_scale is None else four_bit.by_row(global_scale, 2)
    return assembled([values[span], *map(part, (scale, zero_point, global_scale)), k_order], matrix.format, False)
