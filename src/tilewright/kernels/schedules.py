"""Which CTA takes which unit of work. Both kernel families run this code.

The first `whole` tiles are dealt to the CTAs, one unit each: in turn, by their place on a grid, or to whichever CTA
draws the next ticket. The `shared` tiles after them are cut along K in one of two ways:

- Split-K cuts each into `splits` slices, dealt in the same way. All are parked, and the reduce kernel sums them.
- Stream-K lays their steps end to end and gives each CTA an equal share. A share may begin in the tail of one tile
  and end in the head of another. The CTA walks it backwards: so it parks the head before it waits for anything,
  and all heads, like all tails, read the same slice of K at the same time. A CTA waits only for lower-numbered ones.
  Tiles and CTAs are first dealt into `stream_columns`, and each such column is shared out by itself. All are cut at the
  same places, so adjacent CTAs work on adjacent tiles at the same depth, and L2 serves them one copy of what they read.

The `blank` tiles come last, and are dealt too. Only a grouped problem has units with no steps.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewright.kernels.arguments import Schedule
from tilewright.kernels.division import quotient_and_rest
from tilewright.kernels.tiles import Unit, locate, tile_at

SCHEDULE_FIELDS = tl.constexpr(len(Schedule._fields))
TICKET_WORDS = tl.constexpr(128)
"""The words for tickets: the counter, then a mailbox for each pair of up to 254 CTAs. No Hopper has over 144 SMs."""


class Turn(NamedTuple):
    """One CTA's progress through the schedule."""

    number: Any
    """The number of its next dealt unit."""
    share_begin: Any
    share_end: Any
    """What is left of its share, as a range of its Stream-K column's steps."""


@triton.jit
def read_schedule(schedule, CONFIG: tl.constexpr):
    """The `Schedule`. A grouped problem's depends on its sizes, so the argument points to where `tabulate` left it."""
    if CONFIG.grouped:
        fields = ()
        for index in tl.static_range(SCHEDULE_FIELDS - 1):
            fields = fields + (tl.load(schedule + index).to(tl.int32),)
        fields = fields + (tl.load(schedule + (SCHEDULE_FIELDS - 1)),)
        found = Schedule(*fields)  # type: ignore[call-arg]
    else:
        found = schedule
    return found


@triton.jit
def remap_cta(cta, ctas, CHIPLETS: tl.constexpr):
    """A CTA's position in the order in which tiles are dealt.

    CTAs go round the chiplets, and those on one chiplet should be neighbours.
    """
    if CHIPLETS > 1:
        chiplet = cta % CHIPLETS
        cta = chiplet * (ctas // CHIPLETS) + tl.minimum(chiplet, ctas % CHIPLETS) + cta // CHIPLETS
    return cta


@triton.jit
def slot_behind(unit, cta, places):
    """The slot in which the CTA so many places back in the Stream-K column parks."""
    return cta - places * unit.stream_columns


@triton.jit
def place_of(schedule, tiling, cta):
    """A CTA's place in its Stream-K column, and that column."""
    return quotient_and_rest(cta, schedule.stream_columns, tiling.reciprocals.stream_columns)


@triton.jit
def part_of(length, number, parts, reciprocal):
    """Where the part with this number begins, in 64 bits, if a length is cut into nearly equal parts."""
    begin, _ = quotient_and_rest(tl.cast(length, tl.int64) * number, parts, reciprocal, 64)
    return begin


@triton.jit
def first_turn(schedule, tiling, cta, ctas, CHIPLETS: tl.constexpr):
    share_begin = tl.cast(0, tl.int64)
    share_end = share_begin
    if cta < schedule.sharers:
        place, _ = place_of(schedule, tiling, cta)
        share_begin = part_of(schedule.length, place, schedule.sharers, tiling.reciprocals.sharers)
        share_end = part_of(schedule.length, place + 1, schedule.sharers, tiling.reciprocals.sharers)
    return Turn(remap_cta(cta, ctas, CHIPLETS), share_begin, share_end)


@triton.jit
def cut(tile, begin, end, slot, partials, stream_columns, resumes):
    """A tile's unit for the steps from `begin` to `end`."""
    place = (tile.outer, tile.inner, tile.row, tile.col, tile.k, tile.stop)
    return Unit(*place, begin, end, slot, partials, stream_columns, resumes, tile.common)


@triton.jit
def dealt_unit(schedule, tiling, number, CONFIG: tl.constexpr):
    """The unit with this number, among the whole tiles, the split-K slices and the blank tiles."""
    slices = schedule.shared * schedule.splits
    slot = number - schedule.whole
    split = 0
    if slot >= slices:
        number += schedule.shared - slices
        slot = -1
    elif slot >= 0:
        split, number = quotient_and_rest(slot, schedule.shared, tiling.reciprocals.shared)
        number += schedule.whole
    tile = locate(tiling, number, CONFIG.tile_m, CONFIG.out_n, CONFIG)
    begin = 0
    end = tile.end
    if slot >= 0:
        begin = part_of(tile.end, split, schedule.splits, tiling.reciprocals.splits).to(tl.int32)
        end = part_of(tile.end, split + 1, schedule.splits, tiling.reciprocals.splits).to(tl.int32)
    return cut(tile, begin, end, tl.maximum(slot, -1), 0, 0, 0)


@triton.jit
def streamed_unit(schedule, tiling, turn, cta, CONFIG: tl.constexpr):
    """The CTA's next Stream-K unit: the last piece of what is left of its share."""
    in_column, origin = tile_at(tiling, schedule.stream_columns, turn.share_end - 1, CONFIG)
    # A division in 64 bits takes many registers, so it comes before the tile holds its own.
    first_place, _ = quotient_and_rest(
        (origin + 1) * schedule.sharers - 1, schedule.length, tiling.reciprocals.length, 64
    )
    place, column = place_of(schedule, tiling, cta)
    number = schedule.whole + in_column * schedule.stream_columns + column
    tile = locate(tiling, number, CONFIG.tile_m, CONFIG.out_n, CONFIG)
    begin = tl.maximum(turn.share_begin - origin, 0).to(tl.int32)
    end = (turn.share_end - origin).to(tl.int32)
    finishes = end == tile.end
    partials = tl.where(finishes, place - first_place.to(tl.int32), 0)
    return cut(tile, begin, end, tl.where(finishes, -1, cta), partials, schedule.stream_columns, schedule.resumes)


@triton.jit
def no_unit():
    return Unit(0, 0, 0, 0, 0, 0, 0, -1, 0, 0, 0, 0, 0)


@triton.jit
def exists(unit):
    return unit.end >= 0


@triton.jit
def number_on_grid(schedule, tiling, scheduler, number, ctas):
    """What a CTA is dealt in place of `number`: the tiles of its rows and columns, then blank ones in turn.

    A grid walks in bands of one row, and cuts every tile or none.
    """
    place, earlier = number % ctas, number // ctas
    top, left = place % scheduler.grid_rows, place // scheduler.grid_rows % scheduler.grid_cols
    split = place // (scheduler.grid_rows * scheduler.grid_cols)
    own_rows = tl.cdiv((schedule.whole + schedule.shared) // tiling.cols - top, scheduler.grid_rows)
    own_cols = tl.cdiv(tiling.cols - left, scheduler.grid_cols)
    if earlier < own_rows * own_cols:
        row, col = top + earlier // own_cols * scheduler.grid_rows, left + earlier % own_cols * scheduler.grid_cols
        dealt = split * schedule.shared + row * tiling.cols + col
    else:
        dealt = schedule.whole + schedule.shared * schedule.splits + (number - own_rows * own_cols * ctas)
    return dealt


@triton.jit
def draw_ticket(tickets, cta, in_pair):
    """Take the next unit's number from the counter.

    The first CTA of a pair draws for both, and posts the second's ticket. That is odd, so 0 is an empty mailbox.
    """
    mailbox, empty = tickets + 1 + cta // 2, cta * 0
    if not in_pair:
        number = tl.atomic_add(tickets, 1, sem="relaxed")
    elif cta % 2 == 0:
        number = tl.atomic_add(tickets, 2, sem="relaxed")
        while tl.atomic_cas(mailbox, empty, number + 1, sem="relaxed") != 0:
            pass
    else:
        number = empty
        while number == 0:
            number = tl.atomic_xchg(mailbox, 0, sem="relaxed")
    return number


@triton.jit
def draw(schedule, tiling, scheduler, turn, cta, ctas, CONFIG: tl.constexpr, in_pair=False):
    """The CTA's next unit, which `exists` unless it is done; and its turn after that."""
    number, share_end = turn.number, turn.share_end
    if scheduler.tickets is not None:
        if schedule.dynamic != 0:
            number = draw_ticket(scheduler.tickets, cta, in_pair)
    dealt = number if scheduler.grid_rows is None else number_on_grid(schedule, tiling, scheduler, number, ctas)
    if dealt < schedule.whole + schedule.shared * schedule.splits + schedule.blank:
        unit = dealt_unit(schedule, tiling, dealt, CONFIG)
        number += ctas
    elif scheduler.grid_rows is None and turn.share_begin < share_end:
        unit = streamed_unit(schedule, tiling, turn, cta, CONFIG)
        share_end -= unit.end - unit.begin
    else:
        unit = no_unit()
    return unit, Turn(number, turn.share_begin, share_end)
