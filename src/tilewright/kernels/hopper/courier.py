"""A courier: the storer of a fused collective. It also brings blocks into the staging pipeline, and stores to peers.

It offers each slot before the consumer may use it: with a block of what the unit sums, or else empty. The consumer hands every
slot back, the last of a slice with the result in it.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from tilewright.kernels.hopper.rings import advance, arrive_empty, initial_state, receive_unit, wait_full
from tilewright.kernels.hopper.signals import distance_to, fence_for_tma, raise_flag, stamp_of
from tilewright.kernels.hopper.storer import offer_block, write_slice
from tilewright.kernels.matrices import coordinates, window_on
from tilewright.kernels.relays import OUTPUT, count_slices, output_row, plane_read, plane_written
from tilewright.kernels.schedules import exists
from tilewright.kernels.tiles import has_rows
from tilewright.runtime.triton_versions import tma_store


@gluon.jit
def in_arena(arena, comm, unit, distance, plane, source, row, col):
    """An arena's plane has a matrix for each lead, with a shard's worth of rows for each source."""
    ITEM_BYTES: gl.constexpr = arena.dtype.primitive_bitwidth // 8
    shards = ((plane * comm.leads + unit.inner) * comm.ranks + source - unit.outer).to(gl.int64)
    return window_on(arena, distance // ITEM_BYTES + shards * comm.shard * arena.strides[2], row, unit.stop, col)


@gluon.jit
def offer(arena, own_rows, comm, pipeline, state, unit, row, item, CONFIG: gl.constexpr):
    if unit.partials == 0:
        arrive_empty(pipeline, state)
    else:
        col = unit.col + item // unit.partials * CONFIG.slice_n
        if CONFIG.collective == "all_gather":
            at = coordinates(own_rows, unit, row - comm.rank * comm.shard, col, CONFIG.a)
            offer_block(own_rows.descriptor, at, pipeline, state)
        else:
            source = gl.where(unit.partials == 1, unit.outer, item % unit.partials)
            offer_block(
                arena, in_arena(arena, comm, unit, 0, plane_read(unit, CONFIG), source, row, col), pipeline, state
            )


@gluon.jit
def deliver(output, arena, comm, buffer, unit, row, col, distance, CONFIG: gl.constexpr):
    if unit.slot == OUTPUT:
        write_slice(output, buffer, unit, output_row(comm, row, CONFIG), col, CONFIG.outputs[0])
    elif CONFIG.collective == "all_reduce" and unit.slot == comm.ranks:
        for step in range(comm.ranks):
            to_peer = distance_to(comm, (comm.rank + 1 + step) % comm.ranks)
            tma_store(
                arena, in_arena(arena, comm, unit, to_peer, plane_written(comm, unit), comm.rank, row, col), buffer
            )
    else:
        tma_store(arena, in_arena(arena, comm, unit, distance, 0, comm.rank, row, col), buffer)
    tma.store_wait(0)


@gluon.jit
def store_collective_unit(output, arena, own_rows, comm, pipeline, state, unit, row, CONFIG: gl.constexpr):
    blocks = gl.maximum(unit.partials, 1)
    items = count_slices(comm, unit, CONFIG) * blocks
    distance = distance_to(comm, gl.maximum(unit.slot, 0) % comm.ranks)
    fence_for_tma()  # the loader has seen the flags
    ahead = state
    for item in range(gl.minimum(items, CONFIG.staging_slots)):
        offer(arena, own_rows, comm, pipeline, ahead, unit, row, item, CONFIG)
        ahead = advance(pipeline, ahead)
    for item in range(items):
        wait_full(pipeline, state)
        if item % blocks == blocks - 1:
            col = unit.col + item // blocks * CONFIG.slice_n
            deliver(output, arena, comm, pipeline.buffers[0].index(state.slot), unit, row, col, distance, CONFIG)
        if item + CONFIG.staging_slots < items:
            offer(arena, own_rows, comm, pipeline, state, unit, row, item + CONFIG.staging_slots, CONFIG)
        state = advance(pipeline, state)
    return state


@gluon.jit
def run_peer_storer(output, arena, own_rows, comm, units, pipeline, CONSUMER: gl.constexpr, CONFIG: gl.constexpr):
    stamp = stamp_of(comm)
    state = initial_state()
    unit, unit_state = receive_unit(units, initial_state())
    while exists(unit):
        if has_rows(unit, CONSUMER * CONFIG.consumer_m, CONFIG):
            state = store_collective_unit(
                output, arena, own_rows, comm, pipeline, state, unit, unit.row + CONSUMER * CONFIG.consumer_m, CONFIG
            )
            if unit.slot != OUTPUT:
                raise_flag(comm, stamp, unit, CONSUMER, CONFIG)
        unit, unit_state = receive_unit(units, unit_state)
