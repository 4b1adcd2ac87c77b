"""A courier: the storer of a fused collective. It also brings blocks into the staging ring, and stores to peers.

It offers each slot before the team may use it: with a block of what the unit sums, or else empty. The team hands every
slot back, the last of a slice with the result in it.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from tilewright.kernels.hopper.rings import first_slot, mark_empty, next_slot, receive_unit, wait_full
from tilewright.kernels.hopper.signals import announce, distance_to, fence_for_tma, stamp_of
from tilewright.kernels.hopper.storer import offer_block, write_slice
from tilewright.kernels.matrices import coordinates, window_on
from tilewright.kernels.relays import OUTPUT, count_slices, output_row, plane_read, plane_written
from tilewright.kernels.schedules import exists
from tilewright.kernels.tiles import has_rows
from tilewright.runtime.triton_versions import tma_store


@gluon.jit
def in_arena(wire, relay, unit, distance, plane, source, row, col):
    """An arena's plane has a matrix for each lead, with a shard's worth of rows for each source."""
    ITEM_BYTES: gl.constexpr = wire.dtype.primitive_bitwidth // 8
    shards = ((plane * relay.leads + unit.inner) * relay.ranks + source - unit.outer).to(gl.int64)
    return window_on(wire, distance // ITEM_BYTES + shards * relay.shard * wire.strides[2], row, unit.stop, col)


@gluon.jit
def offer(wire, own_rows, relay, ring, cursor, unit, row, item, CONFIG: gl.constexpr):
    if unit.partials == 0:
        mark_empty(ring, cursor)
    else:
        col = unit.col + item // unit.partials * CONFIG.slice_n
        if CONFIG.collective == "all_gather":
            at = coordinates(own_rows, unit, row - relay.rank * relay.shard, col, CONFIG.a)
            offer_block(own_rows.descriptor, at, ring, cursor)
        else:
            source = gl.where(unit.partials == 1, unit.outer, item % unit.partials)
            offer_block(wire, in_arena(wire, relay, unit, 0, plane_read(unit, CONFIG), source, row, col), ring, cursor)


@gluon.jit
def deliver(output, wire, relay, buffer, unit, row, col, distance, CONFIG: gl.constexpr):
    if unit.slot == OUTPUT:
        write_slice(output, buffer, unit, output_row(relay, row, CONFIG), col, CONFIG.outputs[0])
    elif CONFIG.collective == "all_reduce" and unit.slot == relay.ranks:
        for step in range(relay.ranks):
            to_peer = distance_to(relay, (relay.rank + 1 + step) % relay.ranks)
            tma_store(
                wire, in_arena(wire, relay, unit, to_peer, plane_written(relay, unit), relay.rank, row, col), buffer
            )
    else:
        tma_store(wire, in_arena(wire, relay, unit, distance, 0, relay.rank, row, col), buffer)
    tma.store_wait(0)


@gluon.jit
def serve(output, wire, own_rows, relay, ring, cursor, unit, row, CONFIG: gl.constexpr):
    blocks = gl.maximum(unit.partials, 1)
    items = count_slices(relay, unit, CONFIG) * blocks
    distance = distance_to(relay, gl.maximum(unit.slot, 0) % relay.ranks)
    fence_for_tma()  # the loader has seen the flags
    ahead = cursor
    for item in range(gl.minimum(items, CONFIG.staging_slots)):
        offer(wire, own_rows, relay, ring, ahead, unit, row, item, CONFIG)
        ahead = next_slot(ring, ahead)
    for item in range(items):
        wait_full(ring, cursor)
        if item % blocks == blocks - 1:
            col = unit.col + item // blocks * CONFIG.slice_n
            deliver(output, wire, relay, ring.buffers[0].index(cursor.slot), unit, row, col, distance, CONFIG)
        if item + CONFIG.staging_slots < items:
            offer(wire, own_rows, relay, ring, cursor, unit, row, item + CONFIG.staging_slots, CONFIG)
        cursor = next_slot(ring, cursor)
    return cursor


@gluon.jit
def run_courier(output, wire, own_rows, relay, units, ring, TEAM: gl.constexpr, CONFIG: gl.constexpr):
    stamp = stamp_of(relay)
    cursor = first_slot()
    unit, unit_cursor = receive_unit(units, first_slot())
    while exists(unit):
        if has_rows(unit, TEAM * CONFIG.team_m, CONFIG):
            cursor = serve(output, wire, own_rows, relay, ring, cursor, unit, unit.row + TEAM * CONFIG.team_m, CONFIG)
            if unit.slot != OUTPUT:
                announce(relay, stamp, unit, TEAM, CONFIG)
        unit, unit_cursor = receive_unit(units, unit_cursor)
