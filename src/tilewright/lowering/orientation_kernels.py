"""Quantising in both orientations on our kernels. The number of rows is not compiled in."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from tilewright.kernels.passes import orientations as kernels
from tilewright.kernels.passes.orientations import OrientationConfig, Routed, Source, Target
from tilewright.lowering import passes
from tilewright.lowering.launcher import BlockShape, Launcher, hinted, vectors
from tilewright.lowering.moe_steps import ROW_DTYPE, Routing
from tilewright.lowering.orientations import Orientations, Strips, count_blocks, most_strips
from tilewright.lowering.quantize import VECTOR, fitted, format_fields
from tilewright.runtime.placeholders import need_tensors
from tilewright.runtime.triton_versions import TWO_QUANTIZING_CTAS_FIT
from tilewright.spec.problem import SCALE_BLOCK, Gated

BLOCK = BlockShape(SCALE_BLOCK, SCALE_BLOCK, 256, 128 if TWO_QUANTIZING_CTAS_FIT else None)
STRIPS = BlockShape(1, 1024, 256)


class KernelQuantizer(NamedTuple):
    launcher: Launcher

    def strips_of(self, routing: Routing) -> Strips:
        experts = routing.ends.shape[0]
        count = most_strips(routing.slots.shape[0], experts)
        strips = Strips(routing, routing.ends.new_empty(count, 2), routing.ends.new_empty(experts))
        self.launcher.launch(kernels.find_strips, 1, STRIPS, (strips.spans, strips.ends, routing.ends, experts, count))
        return strips

    def fill(
        self, target: Orientations, source: Tensor, square: bool, strips: Strips | None = None, gathers: bool = False
    ) -> None:
        """Quantise a matrix, a stack of weights, or the tokens of sorted rows. Dropped rows are left as they come."""
        if not (source.numel() and (target.values.numel() or target.transposed.numel())):
            return
        *stack, height, width = source.shape
        count, down = math.prod(stack), count_blocks(height) if strips is None else strips.spans.shape[0]
        strides = vectors(source.select(0, 0) if stack else source)[1:]
        layout = Source(
            hinted(source.stride(0) if count > 1 else 0, 64), *strides, height, hinted(width, 32, VECTOR), down
        )
        routed = Routed(None, None, None, None, None)
        if strips is not None:
            slots, top_k = (strips.routing.slots, strips.routing.rows.shape[1]) if gathers else (None, None)
            routed = Routed(strips.spans, strips.ends, strips.ends.shape[0] - 1, slots, top_k)
        units = count * down * count_blocks(width)
        arguments = (source, layout, routed, _target_of(target), units)
        config = (OrientationConfig, *format_fields(self.launcher.device, ROW_DTYPE), square)
        self.launcher.launch(kernels.quantize_both_ways, units, fitted(BLOCK, source), arguments, *config)

    def differentiate(self, target: Tensor, grad: Tensor, preact: Tensor, activation: str | Gated) -> None:
        """The gradient of `preact`, given that of its activation."""
        need_tensors(target)  # its launch cannot be lowered
        passes.differentiate(self.launcher, target, grad, preact, activation)


def _target_of(target: Orientations) -> Target:
    (rows, row_scales), (columns, column_scales) = [
        (values.view(torch.uint8), scale) if values.numel() else (None, None)
        for values, scale in (target.rows, target.columns)
    ]
    return Target(rows, row_scales, columns, column_scales, hinted(target.transposed.shape[-1], 64, VECTOR))
