"""Which CTA takes which unit of work, in closed form. Both kernel families run this code.

A unit is a tile and a range of its K steps, and is never empty. The first `whole` tiles are dealt round the CTAs,
one unit each. The `shared` tiles after them are cut along K in one of two ways:

- Split-K cuts each into `splits` slices, dealt in the same way. All are parked, and the reduce kernel sums them.
- Stream-K lays their steps end to end and gives each CTA an equal share. A share may begin in the tail of one tile
  and end in the head of another. The CTA walks it backwards: so it parks the head before it waits for anything,
  and all heads, like all tails, read the same slice of K at the same time. A CTA waits only for lower-numbered ones.
  Tiles and CTAs are first dealt into `lanes`, and each lane is shared out by itself. All lanes are cut at the same
  places, so adjacent CTAs work on adjacent tiles at the same depth, and L2 serves them one copy of what they share.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl


class Unit(NamedTuple):
    outer: Any
    inner: Any
    row: Any
    col: Any
    """In the output's columns."""
    begin: Any
    end: Any
    slot: Any
    """Where to park the accumulators; -1 if this unit finishes the tile."""
    partials: Any
    """How many of the CTAs just before this one in its lane park a part of the tile for it."""


@triton.jit
def locate(tiling, tile):
    """A tile's batch indices, tile row and tile column. The walk goes in bands, so that a wave shares operands."""
    per_batch = tiling.rows * tiling.cols
    batch = tile // per_batch
    tile = tile % per_batch
    per_band = tiling.band * tiling.cols
    top = tile // per_band * tiling.band
    height = tl.minimum(tiling.band, tiling.rows - top)
    tile = tile % per_band
    return batch // tiling.inner_batches, batch % tiling.inner_batches, top + tile % height, tile // height


@triton.jit
def seat(cta, ctas, CHIPLETS: tl.constexpr):
    """A CTA's place in the deal. CTAs go round the chiplets, and those on one chiplet should be neighbours."""
    if CHIPLETS > 1:
        chiplet = cta % CHIPLETS
        cta = chiplet * (ctas // CHIPLETS) + tl.minimum(chiplet, ctas % CHIPLETS) + cta // CHIPLETS
    return cta


@triton.jit
def streams(schedule):
    return (schedule.shared > 0) & (schedule.splits == 0)


@triton.jit
def hands_over(schedule, ctas):
    """No tile is longer than a share, so a tail can resume its head's accumulators and keep the order of the sum."""
    return schedule.shared >= ctas


@triton.jit
def slot_behind(schedule, cta, places):
    """Where the CTA so many places back in the lane parks."""
    return cta - places * schedule.lanes


@triton.jit
def count_dealt(schedule, place, ctas):
    return (schedule.whole + schedule.shared * schedule.splits - place + ctas - 1) // ctas


@triton.jit
def share(schedule, cta, ctas):
    """A CTA's range of its lane's steps."""
    total = schedule.shared.to(tl.int64) * schedule.steps
    place = cta // schedule.lanes
    return total * place // ctas, total * (place + 1) // ctas


@triton.jit
def count_units(schedule, cta, ctas, CHIPLETS: tl.constexpr):
    count = count_dealt(schedule, seat(cta, ctas, CHIPLETS), ctas)
    if streams(schedule):
        begin, end = share(schedule, cta, ctas)
        count += ((end - 1) // schedule.steps - begin // schedule.steps + 1).to(tl.int32)
    return count


@triton.jit
def dealt_piece(schedule, number):
    tile = number
    begin = 0
    end = schedule.steps
    slot = -1
    if number >= schedule.whole:
        slot = number - schedule.whole
        tile = schedule.whole + slot % schedule.shared
        split = (slot // schedule.shared).to(tl.int64)
        begin = (split * schedule.steps // schedule.splits).to(tl.int32)
        end = ((split + 1) * schedule.steps // schedule.splits).to(tl.int32)
    return tile, begin, end, slot


@triton.jit
def streamed_piece(schedule, cta, ctas, index):
    share_begin, share_end = share(schedule, cta, ctas)
    tile = (share_end - 1) // schedule.steps - index
    origin = tile * schedule.steps
    begin = tl.maximum(share_begin - origin, 0).to(tl.int32)
    end = tl.minimum(share_end - origin, schedule.steps).to(tl.int32)
    finishes = end == schedule.steps
    first_place = (((origin + 1) * ctas - 1) // (schedule.shared.to(tl.int64) * schedule.steps)).to(tl.int32)
    slot = tl.where(finishes, -1, cta)
    partials = tl.where(finishes, cta // schedule.lanes - first_place, 0)
    return schedule.whole + tile.to(tl.int32) * schedule.lanes + cta % schedule.lanes, begin, end, slot, partials


@triton.jit
def unit_of(tiling, tile, begin, end, slot, partials, CONFIG: tl.constexpr):
    outer, inner, row, col = locate(tiling, tile)
    return Unit(outer, inner, row * CONFIG.tile_m, col * CONFIG.out_n, begin, end, slot, partials)


@triton.jit
def draw(schedule, tiling, cta, ctas, index, CHIPLETS: tl.constexpr, CONFIG: tl.constexpr):
    """The CTA's unit number `index`, of `count_units`."""
    place = seat(cta, ctas, CHIPLETS)
    dealt = count_dealt(schedule, place, ctas)
    if index < dealt:
        tile, begin, end, slot = dealt_piece(schedule, place + index * ctas)
        partials = 0
    else:
        tile, begin, end, slot, partials = streamed_piece(schedule, cta, ctas, index - dealt)
    return unit_of(tiling, tile, begin, end, slot, partials, CONFIG)
