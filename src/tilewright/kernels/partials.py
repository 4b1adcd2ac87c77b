"""Partial tiles: parking accumulators in scratch memory, Stream-K's fix-up, and split-K's reduce kernel.

Flags lie in the same uninitialised scratch. One is raised when it equals a random token, and its one reader lowers it
again, so the token never outlives a launch. So nothing is zeroed, and no call shares state with another.
"""

import triton
import triton.language as tl

from tilewright.kernels.epilogue import finish, interleave, spread
from tilewright.kernels.matrices import block_of, extent, store_block
from tilewright.kernels.pdl import pdl_wait
from tilewright.kernels.planes import settle
from tilewright.kernels.scales import dequantize, load_late_scales
from tilewright.kernels.schedules import read_schedule
from tilewright.kernels.tiles import locate

LINE = tl.constexpr(32)
LINES_AT_ONCE = tl.constexpr(128)
SLICES_AT_ONCE = tl.constexpr(4)


@triton.jit
def slot_addresses(slots, slot, rows, cols, tile_m, tile_n):
    """The addresses of a parked tile's elements.

    A slot holds strips of 8 columns, so that a warp's piece of a WGMMA accumulator is 256 adjacent bytes.
    """
    return slots + slot * (tile_m * tile_n) + ((cols // 8) * (tile_m * 8) + rows * 8 + cols % 8)


@triton.jit
def park(accs, places, partials, unit, flag, CONFIG: tl.constexpr):
    """Store accumulators in the unit's slot, and under Stream-K raise its flag.

    `places` has the row and column numbers, in the tile, of each accumulator.
    """
    for p in tl.static_range(len(accs)):
        pointers = slot_addresses(partials.slots, unit.slot, places[p][0], places[p][1], CONFIG.tile_m, CONFIG.tile_n)
        tl.store(pointers, accs[p], cache_modifier=".cg")
    if unit.stream_columns > 0:  # the reduce kernel needs no flag
        tl.debug_barrier()  # one thread raises it, for the stores of all
        tl.atomic_xchg(partials.flags + flag, partials.token, sem="release", scope="gpu")


@triton.jit
def await_flag(partials, flag):
    """Wait for a flag, and lower it."""
    lowered = partials.token * 0
    while tl.atomic_cas(partials.flags + flag, partials.token, lowered, sem="acquire", scope="gpu") != partials.token:
        pass


@triton.jit
def await_flags(partials, flags, wanted):
    """Wait for the `wanted` ones among a vector of flags, and lower them. One trip to L2 polls them all."""
    pending = tl.where(wanted, partials.token, 0)  # the others swap 0 for 0
    waits = partials.token != 0
    while waits:
        found = tl.atomic_cas(partials.flags + flags, pending, pending * 0, sem="acquire", scope="gpu")
        pending = tl.where(found == pending, 0, pending)
        waits = tl.max((pending != 0).to(tl.int32), 0) != 0


@triton.jit
def add_parked(accs, places, partials, slot, wanted, CONFIG: tl.constexpr):
    """Add a slot's accumulators to these, if `wanted` is None or true.

    To resume them, add them to zeros. Were they only loaded, ptxas would have the mainloop wait for all loads.
    """
    taken = ()
    for p in tl.static_range(len(accs)):
        pointers = slot_addresses(partials.slots, slot, places[p][0], places[p][1], CONFIG.tile_m, CONFIG.tile_n)
        taken = taken + (accs[p] + tl.load(pointers, wanted, None if wanted is None else 0, cache_modifier=".cg"),)
    return taken


@triton.jit
def sum_slices(pointers, mask, splits, stride):
    total = tl.zeros(pointers.shape, pointers.dtype.element_ty)
    for first in range(0, splits, SLICES_AT_ONCE):
        for ahead in tl.static_range(SLICES_AT_ONCE):
            split = first + ahead
            total += tl.load(pointers + split * stride, mask & (split < splits), other=0, cache_modifier=".cg")
    return total


@triton.jit
def reduce_splits(outputs, epilogue, tiling, given_schedule, slots, tile_m, tile_n, CONFIG: tl.constexpr):
    """The second kernel of split-K: sum each tile's parked slices in order, and run the epilogue.

    With no slices it is the whole of a product whose K is 0. The tile's shape is a run-time value, so one compiled
    kernel serves every tile. Its work is counted in lines: `LINE` adjacent columns of one row of the output.
    """
    if CONFIG.awaits_previous and CONFIG.grouped:
        pdl_wait()
    schedule = read_schedule(given_schedule, CONFIG)
    out_n = tile_n // 2 if CONFIG.gated else tile_n
    lines_per_tile = tile_m * (out_n // LINE)
    lines = schedule.shared.to(tl.int64) * lines_per_tile
    begin = lines * tl.program_id(0) // tl.num_programs(0)
    end = lines * (tl.program_id(0) + 1) // tl.num_programs(0)
    stride = schedule.shared * tile_m * tile_n
    # Settling both gates and ups needs more registers than a full pass leaves.
    AT_ONCE: tl.constexpr = LINES_AT_ONCE // 4 if CONFIG.gated and CONFIG.settles else LINES_AT_ONCE

    for first in range(begin, end, AT_ONCE):
        ahead = tl.arange(0, AT_ONCE)[:, None]
        line = (first % lines_per_tile).to(tl.int32) + ahead
        slot = (first // lines_per_tile).to(tl.int32) + line // lines_per_tile
        rows = line % tile_m
        cols = line % lines_per_tile // tile_m * LINE + tl.arange(0, LINE)[None, :]
        tile = locate(tiling, schedule.whole + tl.minimum(slot, schedule.shared - 1), tile_m, out_n, CONFIG)
        # A line of another CTA is moved below the matrix, where every access is masked.
        bottom = extent(outputs[0].rows, tile)
        mine = (ahead < end - first) & (rows < bottom - tile.row)
        block = block_of(tile, tl.where(mine, tile.row, bottom), tile.col, rows, cols)
        if CONFIG.awaits_previous:
            pdl_wait()  # here, so that the first pass's arithmetic overlaps the product

        parts = ()
        for part in tl.static_range(2 if CONFIG.gated else 1):
            part_cols = 2 * cols + part if CONFIG.interleaved else cols + part * out_n
            pointers = slot_addresses(slots, slot, rows, part_cols, tile_m, tile_n)
            parts = parts + (sum_slices(pointers, mine, schedule.splits, stride),)
        if CONFIG.settles:
            parts = settle(parts, epilogue.sources, block, CONFIG)
        values = finish(dequantize(parts, load_late_scales(epilogue, block, CONFIG), CONFIG), epilogue, block, CONFIG)
        for index in tl.static_range(len(CONFIG.outputs)):
            if spread(CONFIG, index) == 1:
                store_block(outputs[index], block, values[index])
            else:
                pairs = block_of(tile, block.row, 2 * tile.col, rows, interleave(2 * cols, 2 * cols + 1))
                store_block(outputs[index], pairs, values[index])
