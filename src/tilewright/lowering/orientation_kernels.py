"""Quantising in both orientations on our kernels. The number of rows is not compiled in."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from tilewright.kernels.passes import orientations as kernels
from tilewright.kernels.passes.orientations import OrientationConfig, Routed, Source, Target
from tilewright.lowering import passes
from tilewright.lowering.launcher import BlockShape, Launcher, activation_arguments, hinted, scalars, vectors
from tilewright.lowering.moe_steps import ROW_DTYPE, Routing
from tilewright.lowering.orientations import Orientations, Strips, Weighting, count_blocks, most_strips
from tilewright.lowering.quantize import VECTOR, fitted, format_fields
from tilewright.runtime.placeholders import need_tensors
from tilewright.spec.problem import SCALE_BLOCK, Gated, ceil_div

PLAIN = BlockShape(SCALE_BLOCK, SCALE_BLOCK, 256, 128)
GRADIENT = BlockShape(SCALE_BLOCK, SCALE_BLOCK, 512)
GRADIENT_OF_PAIRS = BlockShape(SCALE_BLOCK, SCALE_BLOCK // 2, 512)
"""For interleaved gates and ups, whose gradients then fill one block."""
STRIPS = BlockShape(1, 1024, 256)
DOTS = BlockShape(1, 256, 256)

_NO_TARGET = Target(*[None] * len(Target._fields))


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
        self._launch(fitted(PLAIN, source), target, source, strips, square=square, gathers=gathers)

    def fill_gradient(
        self,
        target: Orientations,
        grad: Tensor,
        preact: Tensor,
        activation: str | Gated | None,
        strips: Strips | None = None,
        weighting: Weighting | None = None,
    ) -> None:
        """Quantise the gradient of `preact`, given that of its activation. Any ups must begin a block or interleave."""
        shape = GRADIENT_OF_PAIRS if isinstance(activation, Gated) and activation.interleaved else GRADIENT
        out, parts = weighting and weighting.grad_weights, ceil_div(grad.shape[1], shape.cols)
        dots = None if out is None else grad.new_empty(grad.shape[0], parts, dtype=torch.float32)
        self._launch(fitted(shape, grad), target, grad, strips, preact, activation, weighting, dots)
        if strips is not None and dots is not None:
            arguments = (out, dots, strips.routing.rows, grad.shape[0], parts)
            self.launcher.launch(kernels.sum_dots, ceil_div(grad.shape[0], DOTS.cols), DOTS, arguments)

    def differentiate(self, target: Tensor, grad: Tensor, preact: Tensor, activation: str | Gated) -> None:
        """The same gradient, not quantised."""
        need_tensors(target)  # its launch cannot be lowered
        passes.differentiate(self.launcher, target, grad, preact, activation)

    def _launch(
        self,
        shape: BlockShape,
        target: Orientations,
        source: Tensor,
        strips: Strips | None,
        preact: Tensor | None = None,
        activation: str | Gated | None = None,
        weighting: Weighting | None = None,
        dots: Tensor | None = None,
        square: bool = False,
        gathers: bool = False,
    ) -> None:
        if not (source.numel() and (target.values.numel() or target.transposed.numel() or weighting)):
            return
        *stack, height, width = source.shape
        count, down = math.prod(stack), count_blocks(height) if strips is None else strips.spans.shape[0]
        strides = vectors(source.select(0, 0) if stack else source)[1:]
        layout = Source(
            hinted(source.stride(0) if count > 1 else 0, 64), *strides, height, hinted(width, 32, VECTOR), down
        )
        routed = Routed(None, None, None, None, None, scalars(weighting and weighting.weights))
        if strips is not None:
            routed = routed._replace(spans=strips.spans, padded_ends=strips.ends, last_group=strips.ends.shape[0] - 1)
            if gathers or weighting:
                routed = routed._replace(slots=strips.routing.slots, top_k=strips.routing.rows.shape[1])
        weighted = _target_of(weighting.weighted, width) if weighting else _NO_TARGET
        outputs = (_target_of(target, width if preact is None else preact.shape[1]), vectors(preact), weighted, dots)
        units = count * down * ceil_div(width, shape.cols)
        gating, _, *activating = activation_arguments(activation)
        fields = (*activating, *format_fields(self.launcher.device, ROW_DTYPE), square, gathers)
        arguments = (source, layout, routed, *outputs, units, gating)
        self.launcher.launch(kernels.quantize_both_ways, units, shape, arguments, OrientationConfig, *fields)


def _target_of(target: Orientations, width: int) -> Target:
    (rows, row_scales), (columns, column_scales) = [
        (values.view(torch.uint8), scale) if values.numel() else (None, None)
        for values, scale in (target.rows, target.columns)
    ]
    lengths = hinted(width, 64, VECTOR), hinted(target.transposed.shape[-1], 64, VECTOR)
    return Target(rows, row_scales, columns, column_scales, *lengths)
