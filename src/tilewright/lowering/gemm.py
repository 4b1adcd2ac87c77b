"""What the hopper and triton backends both say about their kernel."""

from __future__ import annotations

from itertools import accumulate
from typing import Any, NamedTuple

import torch

from tilewright.kernels.arguments import Access, EpilogueConfig, GemmConfig, Matrix, Operand, Panel
from tilewright.lowering.operands import Operands
from tilewright.lowering.views import View
from tilewright.planning.tiles import block_scales, late_scales, output_width, pads_depth, promotes
from tilewright.spec.plan import Tile
from tilewright.spec.problem import Gated


class GemmKernel(NamedTuple):
    function: Any
    config: GemmConfig
    block_rows: int
    """The rows of A and of the output that move at a time."""
    in_memory_order: bool
    """It takes a transposed operand or output as its transpose even when it takes it by pointer."""
    options: dict[str, Any]
    own_arguments: tuple[Any, ...] = ()
    """Those that only this family takes."""


def epilogue_config(operands: Operands, tma: bool) -> EpilogueConfig:
    activation, gated = operands.problem.epilogue.activation, operands.problem.epilogue.gated
    groups = operands.problem.groups
    return EpilogueConfig(
        grouped=groups is not None,
        ragged_rows=groups is not None and groups.cut != "depth",
        ragged_depth=groups is not None and groups.cut == "depth",
        padded_depth=pads_depth(operands.problem),
        integers=operands.problem.dtype == torch.int8,
        exact=operands.problem.out_dtype == torch.int32,
        late_scales=late_scales(operands.problem),
        has_bias=bool(operands.biases),
        has_c=operands.c is not None,
        activation=activation.activation if isinstance(activation, Gated) else activation,
        gated=gated is not None,
        interleaved=gated is not None and gated.interleaved,
        outputs=tuple(access((view,), tma and view.storable) for view in operands.outputs),
    )


def common_config(operands: Operands, tile: Tile, widths: tuple[int, ...], slice_n: int, tma: bool) -> dict[str, Any]:
    """The fields of `GemmConfig`."""
    one_matrix = len(operands.bs) == 1
    starts = accumulate(widths, initial=0)
    return {
        **vars(epilogue_config(operands, tma)),
        "tile_m": tile.m,
        "tile_n": tile.n,
        "tile_k": tile.k,
        "out_n": output_width(operands.problem, tile.n),
        "slice_n": slice_n,
        "panels": tuple(Panel(width, start, start * one_matrix) for width, start in zip(widths, starts, strict=False)),
        "a": Access.GATHERED if operands.gather_repeats else access((operands.a,), tma and operands.a.aligned),
        "b": access(operands.bs, tma and all(view.aligned for view in operands.bs)),
        "promotes": promotes(operands.problem),
        "block_scales": block_scales(operands.problem, tile.n),
    }


def access(parts: tuple[View, ...], tma: bool) -> Access:
    order = Access.TRANSPOSED * parts[0].transposed
    if tma:
        return Access(order | Access.TMA | Access.WINDOWED * parts[0].windowed)
    words, gapless = all(part.whole_words for part in parts), all(part.alignment for part in parts)
    return Access(order | Access.WORDS * words | Access.GAPLESS * gapless)


def operand(view: View, reached: Access, block: tuple[int, int], in_memory_order: bool) -> Operand:
    """The view as a kernel's arguments, for blocks of this shape."""
    matrix = Matrix(*(view.in_memory_order() if in_memory_order or reached.tma else view).as_fields())
    if reached.tma:
        return Operand(view.as_tensor_map(*block), matrix if reached.windowed else None)
    return Operand(None, matrix)
