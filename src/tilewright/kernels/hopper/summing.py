"""A team's part in a unit with no mainloop: it sums the blocks that its courier brings, in their order."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.kernels.epilogue import finish
from tilewright.kernels.hopper.buffers import as_runs, block_at, copy_layout
from tilewright.kernels.hopper.rings import mark_full, next_slot, wait_empty
from tilewright.kernels.hopper.staging import hand_over
from tilewright.kernels.relays import OUTPUT, count_slices, output_row


@gluon.jit
def take_block(ring, cursor, LAYOUT: gl.constexpr):
    wait_empty(ring, cursor)
    return as_runs(ring.buffers[0].index(cursor.slot)).load(LAYOUT).to(gl.float32)


@gluon.jit
def sum_blocks(epilogue, relay, ring, cursor, unit, row, CONFIG: gl.constexpr):
    LAYOUT: gl.constexpr = copy_layout(CONFIG.slice_n, gl.num_warps(), 128 // ring.buffers[0].dtype.primitive_bitwidth)
    for index in range(count_slices(relay, unit, CONFIG)):
        total = take_block(ring, cursor, LAYOUT)
        for _ in range(1, unit.partials):
            mark_full(ring, cursor)
            cursor = next_slot(ring, cursor)
            total += take_block(ring, cursor, LAYOUT)
        if unit.partials == 0:
            total = gl.full(total.shape, float("nan"), gl.float32, LAYOUT)
        elif CONFIG.collective != "all_gather" and unit.slot == OUTPUT:
            col = gl.multiple_of(unit.col + index * CONFIG.slice_n, 32)
            block = block_at(unit, output_row(relay, row, CONFIG), col, CONFIG.team_m, CONFIG.slice_n, LAYOUT)
            total = finish((total,), epilogue, block, CONFIG)[0]
        hand_over((total,), ring, cursor, CONFIG)
        cursor = next_slot(ring, cursor)
    return cursor
