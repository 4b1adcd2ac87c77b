"""The operands of FP8 training, each in the two orientations that its products need, and how torch makes them.

A linear layer has three products, and each sums over another dimension. Tensor cores read FP8 only along that
dimension, and scales change only in blocks of it. So each matrix is quantised twice, both times from its own values.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.lowering import torch_quantize
from tilewright.lowering.moe_steps import ROW_DTYPE, Routing
from tilewright.spec.problem import SCALE_BLOCK, Scaling
from tilewright.spec.quantized import Quantized

Wanted = tuple[bool, bool]
"""Whether the rows, and whether the columns, are wanted."""


class Orientations(NamedTuple):
    """A matrix `[..., M, N]` in FP8. The tensors of an orientation that is not wanted are empty."""

    values: Tensor
    scale: Tensor
    transposed: Tensor
    """`[..., N, M]`. Unless the matrix is a weight, zeros pad M, or each group of it, to whole blocks."""
    transposed_scale: Tensor
    """Unless the matrix is a weight, these are rounded up to powers of two."""

    @property
    def rows(self) -> Quantized:
        return Quantized(self.values, self.scale)

    @property
    def columns(self) -> Quantized:
        return Quantized(self.transposed, self.transposed_scale)


class Strips(NamedTuple):
    """Sorted rows, cut into strips of 128 so that each expert begins one. There may be strips to spare."""

    routing: Routing
    spans: Tensor
    """`[strips, 2]`: each one's first row, and where its expert's rows end."""
    ends: Tensor
    """`[E]`: where each expert ends in a transposed copy, which is a multiple of 128."""


def count_blocks(length: Any) -> Any:
    """`ceil_div` in a form that symbolic sizes simplify."""
    return (length + SCALE_BLOCK - 1) // SCALE_BLOCK


def most_strips(rows: int, experts: int) -> int:
    return (rows + (SCALE_BLOCK - 1) * min(experts, rows)) // SCALE_BLOCK


def new_orientations(
    like: Tensor, shape: tuple[int, ...], wanted: Wanted, square: bool = False, strips: Strips | None = None
) -> Orientations:
    """For a matrix of this shape. With `square` it may be a stack, and has a scale for each 128×128 block."""
    *stack, height, width = shape
    down, across = count_blocks(height) if strips is None else strips.spans.shape[0], count_blocks(width)

    def new(is_wanted: bool, rows: int, cols: int, dtype: torch.dtype) -> Tensor:
        return like.new_empty((*stack, rows, cols) if is_wanted else (0, 0), dtype=dtype)

    return Orientations(
        new(wanted[0], height, width, ROW_DTYPE),
        new(wanted[0], down if square else height, across, torch.float32),
        new(wanted[1], width, height if square else down * SCALE_BLOCK, ROW_DTYPE),
        # A step of a product reads one block's scales for adjacent columns.
        new(wanted[1], down, across if square else width, torch.float32).mT,
    )


class TorchQuantizer:
    """The counterpart of `KernelQuantizer`, with the same bits."""

    def strips_of(self, routing: Routing) -> Strips:
        ends = F.pad(routing.ends, (1, 0))
        padded = F.pad((count_blocks(ends.diff()) * SCALE_BLOCK).cumsum(0, dtype=torch.int32), (1, 0))
        count = most_strips(len(routing.slots), len(routing.ends))
        starts = torch.arange(count, device=ends.device, dtype=torch.int32) * SCALE_BLOCK
        owners = torch.searchsorted(padded[1:], starts, right=True)
        spans = starts - (padded - ends)[owners], F.pad(routing.ends, (0, 1))[owners]
        return Strips(routing, torch.stack(spans, 1), padded[1:])

    def fill(
        self, target: Orientations, source: Tensor, square: bool, strips: Strips | None = None, gathers: bool = False
    ) -> None:
        if strips is not None and gathers:
            source = source.index_select(0, strips.routing.slots // max(strips.routing.rows.shape[1], 1))
        scaling: Scaling = "128x128" if square else "1x128"
        if target.values.numel():
            _quantize_into(target.rows, source, scaling)
        if not target.transposed.numel():
            return
        if strips is not None:
            rows = strips.spans[:, :1] + torch.arange(SCALE_BLOCK, device=source.device)
            is_padding = (rows >= strips.spans[:, 1:]).view(-1, 1)
            source = source[rows.view(-1).clamp(max=len(source) - 1)].masked_fill_(is_padding, 0)
        elif not square:
            source = F.pad(source, (0, 0, 0, -len(source) % SCALE_BLOCK))
        _quantize_into(target.columns, source.mT, scaling, in_powers_of_two=not square)


def _quantize_into(target: Quantized, source: Tensor, scaling: Scaling, in_powers_of_two: bool = False) -> None:
    results = torch_quantize.quantize(source, scaling, ROW_DTYPE, in_powers_of_two)
    for tensor, result in zip(target, results, strict=True):
        tensor.copy_(result)
