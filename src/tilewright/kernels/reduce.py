"""The second kernel of split-K: sum each tile's parked slices in order, and run the epilogue.

With no slices it is the whole of a product whose K is 0. The tile's shape is a run-time value, so one compiled
kernel serves every tile. Its work is counted in lines: `LINE` adjacent columns of one row of the output.
"""

import triton
import triton.language as tl

from tilewright.kernels.dependent_launch import pdl_wait
from tilewright.kernels.epilogue import finish, interleave, spread
from tilewright.kernels.matrices import block_of, extent, store_block
from tilewright.kernels.partials import slot_addresses
from tilewright.kernels.scales import dequantize, load_late_scales
from tilewright.kernels.schedules import read_schedule
from tilewright.kernels.tiles import locate

LINE = tl.constexpr(32)
LINES_AT_ONCE = tl.constexpr(128)
SLICES_AT_ONCE = tl.constexpr(4)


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
    if CONFIG.awaits_previous and CONFIG.grouped:
        pdl_wait()
    schedule = read_schedule(given_schedule, CONFIG)
    out_n = tile_n // 2 if CONFIG.gated else tile_n
    lines_per_tile = tile_m * (out_n // LINE)
    lines = schedule.shared.to(tl.int64) * lines_per_tile
    begin = lines * tl.program_id(0) // tl.num_programs(0)
    end = lines * (tl.program_id(0) + 1) // tl.num_programs(0)
    stride = schedule.shared * tile_m * tile_n

    for first in range(begin, end, LINES_AT_ONCE):
        ahead = tl.arange(0, LINES_AT_ONCE)[:, None]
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
        values = finish(dequantize(parts, load_late_scales(epilogue, block, CONFIG), CONFIG), epilogue, block, CONFIG)
        for index in tl.static_range(len(CONFIG.outputs)):
            if spread(CONFIG, index) == 1:
                store_block(outputs[index], block, values[index])
            else:
                pairs = block_of(tile, block.row, 2 * tile.col, rows, interleave(2 * cols, 2 * cols + 1))
                store_block(outputs[index], pairs, values[index])
