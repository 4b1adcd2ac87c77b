"""The tiles of the portable kernel, and which of them a card can hold."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from tilewright.plan import Tile
from tilewright.planning.tiles import (
    Shape,
    loaded_by_threads,
    output_sizes,
    output_width,
    panel_widths,
    unaligned_operands,
)
from tilewright.problem import Device, Problem

# Rows, columns, bytes of K in a step, and warps. Each may be compiled with and without partial tiles.
_TILES = ((128, 256, 128, 8), (128, 128, 128, 8), (64, 128, 128, 4), (64, 64, 128, 4), (16, 64, 256, 4))
_FMA_TILES = ((128, 128, 64, 8), (64, 64, 64, 4), (16, 64, 128, 4))
# The instruction, and with it the order of the sum, may change with the tile. So batch invariance keeps to one.
_INVARIANT_TILE = 1
_MOST_STAGES = 4
_THREAD_LOADED_ROWS = 64


class Resources(NamedTuple):
    panels: tuple[int, ...]
    slice_n: int


def has_tma(device: Device) -> bool:
    return device.capability >= 90


def shapes(problem: Problem, device: Device, batch_invariant: bool) -> Iterator[Shape]:
    """The kernels that the planner chooses among."""
    size = problem.dtype.itemsize
    menu = _FMA_TILES if size == 4 and not problem.tf32 else _TILES
    unaligned = unaligned_operands(problem)
    for m, n, k_bytes, warps in [menu[_INVARIANT_TILE]] if batch_invariant else menu:
        for repack in (unaligned, ()) if unaligned and m <= _THREAD_LOADED_ROWS else (unaligned,):
            for stages in range(_MOST_STAGES, 1, -1):
                tile = Tile(m, n, k_bytes // size)
                shape = Shape("triton", tile, warps, stages, repack=repack, whole_tiles_only=m * n // (32 * warps) > 64)
                if isinstance(resources(problem, device, shape, batch_invariant), Resources):
                    yield shape
                    break


def resources(problem: Problem, device: Device, shape: Shape, batch_invariant: bool) -> Resources | str:
    """What the kernel needs, or why it cannot be built."""
    tile, size = shape.tile, problem.dtype.itemsize
    panels = panel_widths(problem, tile.n)
    if panels is None:
        return f"its width, {tile.n}, cannot be made of panels for this activation"
    if shape.swapped or shape.warps not in (4, 8) or shape.stages < 1 or {tile.m, tile.k} - {16, 32, 64, 128, 256}:
        return "it needs 4 or 8 warps, no swapping, and rows and a step that are powers of two from 16 to 256"
    needs_pointers = not (has_tma(device) and problem.out.aligned) or loaded_by_threads(problem, shape)
    if tile.m * tile.n // (32 * shape.warps) > (64 if needs_pointers else 128):
        return "its accumulators do not fit in the registers"
    slice_n = min(64, output_width(problem, tile.n), *panels)
    # The compiler decides what it keeps in shared memory; this is an upper bound, which the offline tests check.
    epilogue_bytes = tile.m * slice_n * (2 * sum(output_sizes(problem)) if has_tma(device) else 0)
    if shape.stages * (tile.m + tile.n) * tile.k * size + epilogue_bytes + 1024 > device.shared_bytes:
        return f"its {shape.stages} stages do not fit in shared memory"
    return Resources(panels, slice_n)
