"""A storer: writes its team's finished slices from the staging ring to global memory."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from tilewright.kernels.dependent_launch import await_previous_kernel
from tilewright.kernels.epilogue import spread
from tilewright.kernels.hopper.buffers import as_runs
from tilewright.kernels.hopper.rings import first_slot, mark_empty, next_slot, receive_unit, wait_full
from tilewright.kernels.hopper.threads import write_runs
from tilewright.kernels.matrices import coordinates
from tilewright.kernels.schedules import exists
from tilewright.kernels.tiles import has_rows
from tilewright.runtime.triton_versions import partition_barrier, tma_load, tma_store


@gluon.jit
def write_slice(output, buffer, unit, row, col, ACCESS: gl.constexpr):
    if ACCESS.tma:
        tma_store(output.descriptor, coordinates(output, unit, row, col, ACCESS), buffer)
    elif ACCESS.transposed:
        write_runs(output.matrix, (as_runs(buffer),), unit, col, row, ACCESS)
    else:
        write_runs(output.matrix, (as_runs(buffer),), unit, row, col, ACCESS)


@gluon.jit
def offer_block(descriptor, at, ring, cursor):
    """Hand a slot to the team with a block in it: the bytes of the load signal `empty`."""
    empty = ring.empty.index(cursor.slot)
    fence_async_shared()
    partition_barrier()
    mbarrier.expect(empty, descriptor.block_type.nbytes)
    tma_load(descriptor, at, empty, ring.buffers[0].index(cursor.slot))


@gluon.jit
def offer_c(c, ring, cursor, unit, row, col, CONFIG: gl.constexpr):
    offer_block(c.descriptor, coordinates(c, unit, row, col, CONFIG.c), ring, cursor)


@gluon.constexpr_function
def writes_whole_rows(config):
    """Threads write the outputs along their rows, and the ring holds a whole tile, each slice in its own slot."""
    along_rows = all(output.gapless and not output.transposed for output in config.outputs)
    return along_rows and config.staging_slots * config.slice_n == config.out_n


@gluon.jit
def store_whole_rows(outputs, ring, cursor, unit, row, CONFIG: gl.constexpr):
    SLOTS: gl.constexpr = CONFIG.staging_slots
    ahead = cursor
    for _ in gl.static_range(SLOTS):
        wait_full(ring, ahead)
        ahead = next_slot(ring, ahead)
    for index in gl.static_range(len(CONFIG.outputs)):
        slices = ()
        for slot in gl.static_range(SLOTS):
            slices = slices + (as_runs(ring.buffers[index].index(slot)),)
        write_runs(outputs[index].matrix, slices, unit, row, unit.col * spread(CONFIG, index), CONFIG.outputs[index])
    for _ in gl.static_range(0 if CONFIG.c.tma else SLOTS):
        mark_empty(ring, cursor)
        cursor = next_slot(ring, cursor)
    return ahead


@gluon.jit
def store_slices(outputs, c, ring, cursor, unit, row, CONFIG: gl.constexpr):
    RING_N: gl.constexpr = CONFIG.staging_slots * CONFIG.slice_n
    for offset in range(0, CONFIG.out_n, CONFIG.slice_n):
        wait_full(ring, cursor)
        for index in gl.static_range(len(CONFIG.outputs)):
            buffer = ring.buffers[index].index(cursor.slot)
            col = (unit.col + offset) * spread(CONFIG, index)
            write_slice(outputs[index], buffer, unit, row, col, CONFIG.outputs[index])
        tma.store_wait(0)
        if not CONFIG.c.tma:
            mark_empty(ring, cursor)
        elif offset + RING_N < CONFIG.out_n:
            offer_c(c, ring, cursor, unit, row, unit.col + offset + RING_N, CONFIG)
        cursor = next_slot(ring, cursor)
    return cursor


@gluon.jit
def store_tile(outputs, c, ring, cursor, unit, row, CONFIG: gl.constexpr):
    RING_N: gl.constexpr = CONFIG.staging_slots * CONFIG.slice_n
    if CONFIG.c.tma:
        ahead = cursor
        for offset in range(0, RING_N, CONFIG.slice_n):  # every slot, while the team multiplies
            offer_c(c, ring, ahead, unit, row, unit.col + offset, CONFIG)
            ahead = next_slot(ring, ahead)
    if writes_whole_rows(CONFIG):
        cursor = store_whole_rows(outputs, ring, cursor, unit, row, CONFIG)
    else:
        cursor = store_slices(outputs, c, ring, cursor, unit, row, CONFIG)
    return cursor


@gluon.jit
def run_storer(outputs, c, units, ring, TEAM: gl.constexpr, CONFIG: gl.constexpr):
    await_previous_kernel(ADMITS_NEXT=False)
    cursor = first_slot()
    unit, unit_cursor = receive_unit(units, first_slot())
    while exists(unit):
        if (unit.slot < 0) & has_rows(unit, TEAM * CONFIG.team_m, CONFIG):
            cursor = store_tile(outputs, c, ring, cursor, unit, unit.row + TEAM * CONFIG.team_m, CONFIG)
        unit, unit_cursor = receive_unit(units, unit_cursor)
