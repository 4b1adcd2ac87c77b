"""The expert layer's two launches for a few tokens. Its layout is compiled in, but not the number of tokens."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor

from tilewright.kernels.moe.arguments import PerExpert, Projection, ProjectionConfig
from tilewright.kernels.moe.few_tokens import project_down, project_up
from tilewright.lowering.launcher import Launcher, activation_arguments, hinted, next_power_of_two, scalars, vectors
from tilewright.lowering.moe_steps import ROW_DTYPE
from tilewright.lowering.quantize import format_fields
from tilewright.planning.few_tokens import has_vector_rows
from tilewright.runtime import direct
from tilewright.runtime.launch import Constant, Integer
from tilewright.spec.call import members
from tilewright.spec.problem import SCALE_BLOCK, Gated, ceil_div


class Tiling(NamedTuple):
    """A CTA's block of weights, and the most blocks that it has in flight: steps along H, or choices."""

    rows: int
    cols: int
    blocks: int
    threads: int
    registers: int
    """A thread's. With no limit, ptxas either waits for each load in turn or leaves room for few CTAs."""


# By the bytes of a weight. FP8's take more rows, which share the work of quantising a vector. fp32's were not timed.
UP = {1: Tiling(4, 1024, 2, 128, 168), 2: Tiling(2, 1024, 7, 128, 168), 4: Tiling(2, 512, 7, 128, 168)}
"""Of the gates, and as much again of the ups."""
DOWN = {1: Tiling(8, 512, 8, 256, 128), 2: Tiling(2, 1024, 8, 128, 128), 4: Tiling(2, 512, 8, 128, 128)}
"""With fewer choices, a block is so much wider."""
BUDGET_THREADS = 256
"""Under a budget an SM has one CTA. It takes so many threads, and more rows to match."""

Parts = Tensor | tuple[Tensor, Tensor]
"""One tensor for all of a product's rows, or one for its gates and one for its ups."""

_ABSENT = PerExpert(None, None, None, None, None, None)
_MOST_REGISTERS = 255
_SCALAR_NARROWING = 8
"""A thread that loads by the element needs an address for each, so its block is narrower."""


class Experts(NamedTuple):
    """One of the layer's two products. Each member may be a pair by itself, unless gates and ups are interleaved."""

    weight: Parts
    scale: Parts | None
    """For FP8, in fp32. It lies as `weight` does, as in a `tw.Quantized`."""
    bias: Parts | None


def run(
    launcher: Launcher,
    out: Tensor,
    x: Tensor,
    gate_up: Experts,
    down: Experts,
    expert_ids: Tensor,
    expert_weights: Tensor,
    activation: str | Gated | None,
) -> None:
    """Fill the contiguous `out`. `x` and the routing are matrices with a row for each token. No dimension is empty."""
    second, matrices = _projection(down, 0, x.shape[1], None), members(down.weight)[0]
    (tokens, top_k), (experts, size, width) = expert_ids.shape, matrices.shape
    hidden, ids = x.new_empty(tokens * top_k, width), scalars(expert_ids)

    halves = [_projection(gate_up, half, width, activation) for half in (0, 1)]
    tiling = _fitted(UP[halves[0].weight.base.dtype.itemsize], launcher, halves, size)
    steps = ceil_div(size, tiling.cols)
    tiling = tiling._replace(blocks=ceil_div(steps, ceil_div(steps, tiling.blocks)))
    gating, _, *activating = activation_arguments(activation)
    arguments = (hidden, vectors(x), ids, *halves, experts, gating)
    fields = (*activating, width, size, top_k, *_sharing(halves, tiling, width, activating[2]))
    _launch(launcher, project_up, tokens * top_k * ceil_div(width, tiling.rows), tiling, arguments, fields)

    tiling = DOWN[second.weight.base.dtype.itemsize]
    choices = min(next_power_of_two(top_k), tiling.blocks)
    tiling = tiling._replace(cols=tiling.cols * tiling.blocks // choices, blocks=choices)
    if down.scale is not None and (width > tiling.cols or top_k > choices):
        # In a loop the whole block would spill, and two smaller CTAs overlap each other's waits.
        tiling = tiling._replace(cols=tiling.cols // 2, threads=128, registers=168)
    tiling = _fitted(tiling, launcher, [second], width)
    arguments = (out, hidden, ids, scalars(expert_weights), second, experts)
    fields = (None, False, False, size, width, top_k, *_sharing([second], tiling, size, False))
    _launch(launcher, project_down, tokens * ceil_div(size, tiling.rows), tiling, arguments, fields)


def _launch(
    launcher: Launcher, kernel: Any, units: int, tiling: Tiling, arguments: tuple[Any, ...], fields: tuple[Any, ...]
) -> None:
    """With no budget there is a CTA for each unit and no idle one, which would hold back the next kernel's start."""
    device, unlimited = launcher.device, launcher.sms == launcher.device.sms
    fields = (*fields, tiling.blocks, format_fields(device, ROW_DTYPE)[1], device.capability > 0)
    config = ProjectionConfig(tiling.rows, tiling.cols, device.has_dependent_launch, *fields)
    # No other kernel must give these bits, so products may contract with their sums.
    options = {"enable_fp_fusion": True} | ({"maxnreg": tiling.registers} if device.capability else {})
    ctas = units if unlimited else min(units, launcher.sms)
    arguments = (*arguments, None if unlimited else units, Constant(config))
    direct.launch(kernel, ctas, tiling.threads, arguments, device.has_dependent_launch and unlimited, **options)


def _fitted(tiling: Tiling, launcher: Launcher, projections: list[Projection], depth: int) -> Tiling:
    if launcher.sms < launcher.device.sms:
        rows = tiling.rows * BUDGET_THREADS // tiling.threads
        tiling = tiling._replace(rows=rows, threads=BUDGET_THREADS, registers=_MOST_REGISTERS)
    if any(each.scale.base is not None and each.scale.shift is None for each in projections):
        tiling = tiling._replace(rows=tiling.rows // 2)  # each row has scales of its own, which take registers
    if not all(has_vector_rows(each.weight.base) for each in projections):
        tiling = tiling._replace(cols=tiling.cols // _SCALAR_NARROWING, registers=_MOST_REGISTERS)
    return tiling._replace(cols=max(min(tiling.cols, next_power_of_two(depth)), SCALE_BLOCK))


def _projection(experts: Experts, half: int, height: int, activation: str | Gated | None) -> Projection:
    """The gates, or the ups if `half` is 1, which have `height` rows. With no gate, either is the whole."""
    weight, first = _part(experts.weight, half, height, activation)
    expert_stride, row_stride, col_stride = weight.stride()
    strides = (hinted(expert_stride, 64), hinted(row_stride, 64), None if col_stride == 1 else col_stride)
    projection = Projection(PerExpert(weight, *strides, first, None), _ABSENT, _ABSENT)
    if experts.scale is not None:
        scale, first = _part(experts.scale, half, height, activation)
        lines = 2 * height if isinstance(activation, Gated) and not isinstance(experts.scale, tuple) else height
        spread = [0 if length == 1 else stride for length, stride in zip(scale.shape, scale.stride(), strict=True)]
        shift = None if scale.shape[1] == lines else Integer(SCALE_BLOCK.bit_length() - 1)
        projection = projection._replace(scale=PerExpert(scale, spread[0], spread[1], spread[2], first, shift))
    return projection._replace(bias=bias_of(experts.bias, half, height, activation))


def bias_of(bias: Parts | None, half: int, height: int, activation: str | Gated | None) -> PerExpert:
    if bias is None:
        return _ABSENT
    own, first = _part(bias, half, height, activation)
    return PerExpert(own, own.stride(0), own.stride(1), None, first, None)


def _part(parts: Parts, half: int, height: int, activation: str | Gated | None) -> tuple[Tensor, Integer]:
    """The tensor that holds this half, and the row at which that begins."""
    if isinstance(parts, tuple):
        return parts[half], Integer(0)
    return parts, Integer(half * (1 if activation.interleaved else height) if isinstance(activation, Gated) else 0)


def _sharing(projections: list[Projection], tiling: Tiling, height: int, interleaved: bool) -> tuple[int | None, int]:
    """A config's `row_distance` and `scale_rows`: whether a block's rows share an address, and their scales."""
    pitch, *others = {each.weight.row_stride.value for each in projections}
    distance = None if others or height % tiling.rows else pitch * (2 if interleaved else 1)
    scales = [each.scale for each in projections]
    within_blocks = all(each.shift and (interleaved or each.first.value % tiling.rows == 0) for each in scales)
    return distance, 1 if within_blocks else tiling.rows
