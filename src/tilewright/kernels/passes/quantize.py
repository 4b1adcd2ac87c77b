"""The kernels that quantise a `Stack` to contiguous 8-bit values and their scales, tile by tile."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewright.kernels.matrices import offsets, widen
from tilewright.kernels.passes.blocks import locate
from tilewright.kernels.pdl import pdl_wait
from tilewright.kernels.scales import magnitudes, quantized_bytes, scale_for

MOST_PEAKS = tl.constexpr(512)


class Tile(NamedTuple):
    """A matrix of the stack, and a corner in it. All have 64 bits."""

    matrix: Any
    row: Any
    col: Any


@triton.jit
def tile_in(strip, col, source, CONFIG: tl.constexpr):
    """The tile at this column of a strip, which is a row of tiles."""
    down = tl.cdiv(source.height, CONFIG.rows)
    return Tile(strip // down, strip % down * CONFIG.rows, col)


@triton.jit
def tile_at(unit, source, CONFIG: tl.constexpr):
    across = tl.cdiv(source.width, CONFIG.cols)
    return tile_in(unit // across, unit % across * CONFIG.cols, source, CONFIG)


@triton.jit
def span(start, stop, LENGTH: tl.constexpr):
    """Distances from a tile's corner, and which of them exist. Comparing in 64 bits would cost twice as much."""
    distances = tl.arange(0, LENGTH)
    return distances, distances < tl.minimum(stop - start, LENGTH).to(tl.int32)


@triton.jit
def elements_of(tile, source, CONFIG: tl.constexpr):
    rows, has_row = span(tile.row, source.height, CONFIG.rows)
    cols, has_col = span(tile.col, source.width, CONFIG.cols)
    return rows[:, None], cols[None, :], has_row[:, None] & has_col[None, :]


@triton.jit
def load_tile(source, tile, CONFIG: tl.constexpr, LAST_USE: tl.constexpr = False):
    rows, cols, mask = elements_of(tile, source, CONFIG)
    matrix = source.first
    corner = locate(matrix, tile.row, tile.col) + tile.matrix * source.stride
    pointers = corner + offsets(rows, matrix.row_stride) + offsets(cols, matrix.col_stride)
    return widen(tl.load(pointers, mask, other=0.0, eviction_policy="evict_first" if LAST_USE else ""))


@triton.jit
def store_tile(target, source, tile, values, scale, CONFIG: tl.constexpr):
    rows, cols, mask = elements_of(tile, source, CONFIG)
    corner = target + (tile.matrix * source.height + tile.row) * source.width + tile.col
    stored = quantized_bytes(values, scale, CONFIG.dtype, CONFIG.converts)
    tl.store(corner + offsets(rows, source.width) + cols, stored, mask)


@triton.jit
def store_row_scales(scales, per_row, source, tile, scale, CONFIG: tl.constexpr):
    rows, exists = span(tile.row, source.height, CONFIG.rows)
    first = scales + (tile.matrix * source.height + tile.row) * per_row + tile.col // CONFIG.cols
    tl.store(first + rows * per_row, scale, exists)


@triton.jit
def quantize_lines(target, scales, source, units, CONFIG: tl.constexpr):
    """Quantise with a scale for each row of each tile."""
    if CONFIG.awaits_previous:
        pdl_wait()
    for unit in range(tl.program_id(0), units, tl.num_programs(0)):
        tile = tile_at(unit, source, CONFIG)
        values = load_tile(source, tile, CONFIG)
        scale = scale_for(tl.max(magnitudes(values), 1), CONFIG.dtype)
        store_tile(target, source, tile, values, scale[:, None], CONFIG)
        store_row_scales(scales, tl.cdiv(source.width, CONFIG.cols), source, tile, scale, CONFIG)


@triton.jit
def quantize_tiles(target, scales, source, units, CONFIG: tl.constexpr):
    """Quantise with a scale for each tile."""
    if CONFIG.awaits_previous:
        pdl_wait()
    for unit in range(tl.program_id(0), units, tl.num_programs(0)):
        tile = tile_at(unit, source, CONFIG)
        values = load_tile(source, tile, CONFIG)
        scale = scale_for(tl.max(magnitudes(values)), CONFIG.dtype)
        store_tile(target, source, tile, values, scale, CONFIG)
        tl.store(scales + unit, scale)


@triton.jit
def quantize_strips(target, scales, source, strips, CONFIG: tl.constexpr):
    """Quantise with a scale for each whole row. A strip is read again backwards, from what L2 still holds."""
    if CONFIG.awaits_previous:
        pdl_wait()
    across = tl.cdiv(source.width, CONFIG.cols)
    for strip in range(tl.program_id(0), strips, tl.num_programs(0)):
        head = tile_in(strip, 0, source, CONFIG)
        peaks = tl.full([CONFIG.rows, CONFIG.cols], 0, tl.int32)
        for step in range(across):
            tile = Tile(head.matrix, head.row, tl.cast(step, tl.int64) * CONFIG.cols)
            peaks = tl.maximum(peaks, magnitudes(load_tile(source, tile, CONFIG)))
        scale = scale_for(tl.max(peaks, 1), CONFIG.dtype)
        store_row_scales(scales, 1, source, head, scale, CONFIG)
        for step in range(across):
            tile = Tile(head.matrix, head.row, (across - 1 - step) * CONFIG.cols)
            store_tile(target, source, tile, load_tile(source, tile, CONFIG, LAST_USE=True), scale[:, None], CONFIG)


@triton.jit
def find_peaks(peaks, parts, source, units, CONFIG: tl.constexpr):
    """The greatest magnitude in each of `parts` shares of the tiles, which are dealt round."""
    if CONFIG.awaits_previous:
        pdl_wait()
    for part in range(tl.program_id(0), parts, tl.num_programs(0)):
        peak = tl.cast(0, tl.int32)
        for unit in range(part, units, parts):
            peak = tl.maximum(peak, tl.max(magnitudes(load_tile(source, tile_at(unit, source, CONFIG), CONFIG))))
        tl.store(peaks + part, peak)


@triton.jit
def quantize_by_peaks(target, scales, peaks, parts, source, units, CONFIG: tl.constexpr):
    """Quantise with one scale. Tiles are walked backwards, as L2 still holds those that `find_peaks` read last."""
    if CONFIG.awaits_previous:
        pdl_wait()
    slots = tl.arange(0, MOST_PEAKS)
    scale = scale_for(tl.max(tl.load(peaks + slots, slots < parts, other=0)), CONFIG.dtype)
    tl.store(scales, scale, tl.program_id(0) == 0)
    for unit in range(tl.program_id(0), units, tl.num_programs(0)):
        tile = tile_at(units - 1 - unit, source, CONFIG)
        store_tile(target, source, tile, load_tile(source, tile, CONFIG, LAST_USE=True), scale, CONFIG)
