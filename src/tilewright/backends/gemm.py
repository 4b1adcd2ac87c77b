"""What the hopper and triton backends both say about their kernel."""

from __future__ import annotations

from itertools import accumulate
from typing import Any, NamedTuple

from tilewright.backends.operands import Operands
from tilewright.backends.views import View
from tilewright.kernels.arguments import Access, EpilogueConfig, GemmConfig, Panel
from tilewright.plan import Tile
from tilewright.planning.tiles import output_width
from tilewright.problem import Gated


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
    return EpilogueConfig(
        has_bias=bool(operands.biases),
        has_c=operands.c is not None,
        activation=activation.activation if isinstance(activation, Gated) else activation,
        gated=gated is not None,
        interleaved=gated is not None and gated.interleaved,
        outputs=tuple(_access(view, tma and view.storable) for view in operands.outputs),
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
        "a": _access(operands.a, tma and operands.a.aligned),
        "b": _access(operands.bs[0], tma and all(view.aligned for view in operands.bs)),
    }


def _access(view: View, tma: bool) -> Access:
    return Access(Access.TMA * tma | Access.TRANSPOSED * view.transposed)
