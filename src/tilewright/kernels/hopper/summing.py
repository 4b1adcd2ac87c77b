"""A consumer's part in a unit with no mainloop: it sums the blocks that its courier brings, or passes them on."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from tilewright.kernels.epilogue import finish
from tilewright.kernels.hopper.buffers import as_runs, block_at, copy_layout
from tilewright.kernels.hopper.rings import advance, arrive_full, wait_empty
from tilewright.kernels.hopper.signals import distance_to
from tilewright.kernels.hopper.staging import stage_outputs
from tilewright.kernels.matrices import batch_offset, down
from tilewright.kernels.relays import OUTPUT, count_slices, output_row


@gluon.jit
def take_block(pipeline, state, LAYOUT: gl.constexpr):
    wait_empty(pipeline, state)
    return as_runs(pipeline.buffers[0].index(state.slot)).load(LAYOUT).to(gl.float32)


@gluon.jit
def sum_blocks(epilogue, comm, pipeline, state, unit, row, CONFIG: gl.constexpr):
    LAYOUT: gl.constexpr = copy_layout(
        CONFIG.slice_n, gl.num_warps(), 128 // pipeline.buffers[0].dtype.primitive_bitwidth
    )
    for index in range(count_slices(comm, unit, CONFIG)):
        total = take_block(pipeline, state, LAYOUT)
        for _ in range(1, unit.partials):
            fence_async_shared()  # the barrier does not wait for loads, and TMA would overtake them
            arrive_full(pipeline, state)
            state = advance(pipeline, state)
            total += take_block(pipeline, state, LAYOUT)
        if unit.partials == 0:
            total = gl.full(total.shape, float("nan"), gl.float32, LAYOUT)
        elif CONFIG.collective != "all_gather" and unit.slot == OUTPUT:
            col = gl.multiple_of(unit.col + index * CONFIG.slice_n, 32)
            block = block_at(unit, output_row(comm, row, CONFIG), col, CONFIG.consumer_m, CONFIG.slice_n, LAYOUT)
            total = finish((total,), epilogue, block, CONFIG)[0]
        stage_outputs((total,), pipeline, state, CONFIG)
        state = advance(pipeline, state)
    return state


@gluon.jit
def send_scales(gathered, comm, unit, row, CONFIG: gl.constexpr):
    """To where the peer's epilogue reads them. The courier's flag covers them, as it follows the consumer's last slot."""
    # With the row added first, no product with a stride can be hoisted, to take registers from the mainloop.
    rows = row + gl.arange(0, CONFIG.consumer_m, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    own, present = comm.own_scales, rows < unit.stop
    scales = gl.load(own.base + batch_offset(own, unit) + down(own, unit, rows - comm.rank * comm.shard), present)
    at_peer = gathered.base + distance_to(comm, unit.slot) // 4
    gl.store(at_peer + batch_offset(gathered, unit) + down(gathered, unit, rows), scales, present)


@gluon.jit
def forward_blocks(epilogue, comm, pipeline, state, unit, row, CONFIG: gl.constexpr):
    """Rows of 8 bits only pose as the output's dtype, so nothing may convert them."""
    if CONFIG.late_scales is not None and unit.col == 0:
        send_scales(epilogue.row_scales, comm, unit, row, CONFIG)
    for _ in range(count_slices(comm, unit, CONFIG)):
        wait_empty(pipeline, state)
        arrive_full(pipeline, state)
        state = advance(pipeline, state)
    return state
