"""Which tiles exist: from a tile's number to its place in the problem.

A dense problem's tiles follow from its shape. A grouped problem's are looked up in the table that `tabulate` wrote.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewright.kernels.division import quotient_and_rest

# The table's columns. Each has an entry for every group, one for the rows after the last group, and one for the total.
START = tl.constexpr(0)
STOP = tl.constexpr(1)
LIMIT = tl.constexpr(2)  # rows from STOP up to here are in no group
WEIGHT = tl.constexpr(3)
STEPS = tl.constexpr(4)
STEPS_BEFORE = tl.constexpr(5)
# Tiles are numbered kind by kind. Long ones come first, so that none is left to finish alone. Blank ones have no steps.
LONG_BEFORE = tl.constexpr(6)
ORDINARY_BEFORE = tl.constexpr(7)
BLANK_BEFORE = tl.constexpr(8)
COLUMNS = 9

COMMON_A = tl.constexpr(1)
COMMON_B = tl.constexpr(2)


class Unit(NamedTuple):
    """A tile, and a range of its K steps."""

    outer: Any
    """A batch index, or the group."""
    inner: Any
    """A batch index, or the group's weight; -1 for rows in no group."""
    row: Any
    col: Any
    """In the output's columns."""
    k: Any
    """Where step 0 begins."""
    stop: Any
    """Where the group ends, in the dimension that is ragged; or a dense `Tiling`'s height."""
    begin: Any
    end: Any
    slot: Any
    """Where to park the accumulators; -1 if this unit finishes the tile."""
    partials: Any
    """How many of the CTAs just before this one in its Stream-K column park a part of the tile for it."""
    stream_columns: Any
    resumes: Any
    """These two are as in the `Schedule`, if the unit is part of a Stream-K share; otherwise 0."""
    common: Any
    """The operands that it has in common with the other units of its cluster. Without one, it means nothing."""


@triton.jit
def search(ascending, count, value):
    """Binary search for the last index that holds at most `value`. The first one does."""
    found = (value * 0).to(tl.int32)
    while count > 1:
        probe = found + count // 2
        found = tl.where(tl.load(ascending + probe) <= value, probe, found)
        count -= count // 2
    return found


@triton.jit
def column(table, name):
    return table.base + name * table.pitch


@triton.jit
def look_up(table, name, group):
    return tl.load(column(table, name) + group)


@triton.jit
def walk_in_pairs(tile, height, reciprocal, cols, common):
    """A tile's row and column within a band, and its `common`, in the order that suits clusters.

    The walk takes two columns at a time. A pair is stacked to have B in common, or abreast for A.

    An odd last row or column pairs up the other way, so the band's height or width must be even. Fours go abreast, and
    need both even. With nothing in common the walk is the plain one, at any size.

        for B   0 2     for A   0 1 8
                1 3             2 3 9
                4 5             4 5 10
                                6 7 11
    """
    strip, _ = quotient_and_rest(tile >> 1, height, reciprocal)
    tile -= 2 * strip * height
    stacked_rows = tl.where(common == COMMON_B, height & -2, height)
    stacked_rows = tl.where((common & COMMON_A != 0) & (2 * strip + 1 < cols), 0, stacked_rows)
    is_stacked = tile < 2 * stacked_rows
    right = tl.where(is_stacked, (tile >= stacked_rows).to(tl.int32), tile & 1)
    row = tl.where(is_stacked, tile - right * stacked_rows, tile >> 1)
    pairs_common = tl.where(is_stacked, COMMON_B, COMMON_A)
    return row, 2 * strip + right, tl.where(common == COMMON_A | COMMON_B, common, pairs_common)


@triton.jit
def walk_in_bands(tiling, tile, rows, band):
    """A tile's row and column, and its `common`. Going down a band before moving right makes a wave share operands."""
    bands, tile = quotient_and_rest(tile, band * tiling.cols, tiling.reciprocals.band_tiles)
    height = tl.minimum(band, rows - bands * band)
    reciprocal = None
    if tiling.reciprocals.band is not None:
        reciprocal = tl.where(height == band, tiling.reciprocals.band, tiling.reciprocals.last_band)
    if tiling.common is None:
        col, row = quotient_and_rest(tile, height, reciprocal)
        common = 0
    else:
        row, col, common = walk_in_pairs(tile, height, reciprocal, tiling.cols, tiling.common)
    return bands * band + row, col, common


@triton.jit
def locate_in_batch(tiling, tile, tile_m, out_n):
    batch, tile = quotient_and_rest(tile, tiling.rows * tiling.cols, tiling.reciprocals.matrix_tiles)
    row, col, common = walk_in_bands(tiling, tile, tiling.rows, tiling.band)
    outer, inner = quotient_and_rest(batch, tiling.inner_batches, tiling.reciprocals.inner_batches)
    stop = 0 if tiling.height is None else tiling.height
    return Unit(outer, inner, row * tile_m, col * out_n, 0, stop, 0, tiling.steps, -1, 0, 0, 0, common)


@triton.jit
def find_group(table, tile):
    """The group that has a tile, the tile's number in it, and whether it is blank."""
    long = look_up(table, LONG_BEFORE, table.groups + 1)
    real = long + look_up(table, ORDINARY_BEFORE, table.groups + 1)
    blank = tile >= real
    before = column(table, tl.where(blank, BLANK_BEFORE, tl.where(tile < long, LONG_BEFORE, ORDINARY_BEFORE)))
    tile -= tl.where(blank, real, tl.where(tile < long, 0, long))
    group = search(before, table.groups + 1, tile)
    return group, tile - tl.load(before + group), blank


@triton.jit
def locate_in_groups(tiling, tile, tile_m, out_n, CONFIG: tl.constexpr):
    table = tiling.table
    group, tile, blank = find_group(table, tile)
    start = look_up(table, tl.where(blank, STOP, START), group)
    stop = look_up(table, tl.where(blank, LIMIT, STOP), group)
    steps = tl.where(blank, 0, look_up(table, STEPS, group))
    if CONFIG.ragged_depth:
        if CONFIG.padded_step:
            start = look_up(table, STEPS_BEFORE, group) * CONFIG.padded_step
            stop = tl.where(blank, 0, start + steps * CONFIG.padded_step)
        row, col, common = walk_in_bands(tiling, tile, tiling.rows, tiling.band)
        unit = Unit(group, group * 0, row * tile_m, col * out_n, start, stop, 0, steps, -1, 0, 0, 0, common)
    else:
        weight = tl.where(blank, -1, look_up(table, WEIGHT, group))
        rows = (stop - start - 1) // tile_m + 1
        # A thin last band would read all of the weight again for a few rows, so the bands are evened out.
        band = tl.cdiv(rows, tl.maximum((rows + tiling.band // 2) // tiling.band, 1))
        if tiling.common is not None:  # in an even band, every pair is stacked
            band = tl.where(tiling.common == COMMON_B, band + band % 2, band)
        row, col, common = walk_in_bands(tiling, tile, rows, band)
        unit = Unit(group, weight, start + row * tile_m, col * out_n, 0, stop, 0, steps, -1, 0, 0, 0, common)
    return unit


@triton.jit
def locate(tiling, tile, tile_m, out_n, CONFIG: tl.constexpr):
    """The unit that is the whole of the tile with this number."""
    if CONFIG.grouped:
        unit = locate_in_groups(tiling, tile, tile_m, out_n, CONFIG)
    else:
        unit = locate_in_batch(tiling, tile, tile_m, out_n)
    return unit


@triton.jit
def tile_at(tiling, stream_columns, position, CONFIG: tl.constexpr):
    """Which of a Stream-K column's tiles, laid end to end, holds this step; and the position of its first step."""
    if CONFIG.ragged_depth:
        table = tiling.table
        per_group = tiling.rows * tiling.cols // stream_columns
        group = search(column(table, STEPS_BEFORE), table.groups, (position // per_group).to(tl.int32))
        steps = look_up(table, STEPS, group)
        ahead = position - look_up(table, STEPS_BEFORE, group).to(tl.int64) * per_group
        tile = look_up(table, ORDINARY_BEFORE, group) // stream_columns + ahead // steps
        origin = position - ahead % steps
    else:
        tile, _ = quotient_and_rest(position, tiling.steps, tiling.reciprocals.steps, 64)
        origin = tile * tiling.steps
    return tile.to(tl.int32), origin


@triton.jit
def has_rows(unit, FIRST: tl.constexpr, CONFIG: tl.constexpr):
    """Whether the group, or the matrix, reaches down to this row of the tile."""
    return unit.stop - unit.row > FIRST if FIRST > 0 and not CONFIG.ragged_depth else True
