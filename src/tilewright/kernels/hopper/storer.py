"""A storer: writes its consumer's finished slices from the staging pipeline to global memory."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from tilewright.kernels.dependent_launch import pdl_wait
from tilewright.kernels.epilogue import spread
from tilewright.kernels.hopper.buffers import as_runs
from tilewright.kernels.hopper.rings import advance, arrive_empty, initial_state, receive_unit, wait_full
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
def offer_block(descriptor, at, pipeline, state):
    """Hand a slot to the consumer with a block in it: the bytes of the load signal `empty`."""
    empty = pipeline.empty.index(state.slot)
    fence_async_shared()
    partition_barrier()
    mbarrier.expect(empty, descriptor.block_type.nbytes)
    tma_load(descriptor, at, empty, pipeline.buffers[0].index(state.slot))


@gluon.jit
def offer_c(c, pipeline, state, unit, row, col, CONFIG: gl.constexpr):
    offer_block(c.descriptor, coordinates(c, unit, row, col, CONFIG.c), pipeline, state)


@gluon.constexpr_function
def writes_whole_rows(config):
    """Threads write the outputs along their rows, and the pipeline holds a whole tile, each slice in its own slot."""
    along_rows = all(output.gapless and not output.transposed for output in config.outputs)
    return along_rows and config.staging_slots * config.slice_n == config.out_n


@gluon.jit
def store_whole_rows(outputs, pipeline, state, unit, row, CONFIG: gl.constexpr):
    SLOTS: gl.constexpr = CONFIG.staging_slots
    ahead = state
    for _ in gl.static_range(SLOTS):
        wait_full(pipeline, ahead)
        ahead = advance(pipeline, ahead)
    for index in gl.static_range(len(CONFIG.outputs)):
        slices = ()
        for slot in gl.static_range(SLOTS):
            slices = slices + (as_runs(pipeline.buffers[index].index(slot)),)
        write_runs(outputs[index].matrix, slices, unit, row, unit.col * spread(CONFIG, index), CONFIG.outputs[index])
    for _ in gl.static_range(0 if CONFIG.c.tma else SLOTS):
        arrive_empty(pipeline, state)
        state = advance(pipeline, state)
    return ahead


@gluon.jit
def store_slices(outputs, c, pipeline, state, unit, row, CONFIG: gl.constexpr):
    PIPELINE_N: gl.constexpr = CONFIG.staging_slots * CONFIG.slice_n
    for offset in range(0, CONFIG.out_n, CONFIG.slice_n):
        wait_full(pipeline, state)
        for index in gl.static_range(len(CONFIG.outputs)):
            buffer = pipeline.buffers[index].index(state.slot)
            col = (unit.col + offset) * spread(CONFIG, index)
            write_slice(outputs[index], buffer, unit, row, col, CONFIG.outputs[index])
        tma.store_wait(0)
        if not CONFIG.c.tma:
            arrive_empty(pipeline, state)
        elif offset + PIPELINE_N < CONFIG.out_n:
            offer_c(c, pipeline, state, unit, row, unit.col + offset + PIPELINE_N, CONFIG)
        state = advance(pipeline, state)
    return state


@gluon.jit
def store_tile(outputs, c, pipeline, state, unit, row, CONFIG: gl.constexpr):
    PIPELINE_N: gl.constexpr = CONFIG.staging_slots * CONFIG.slice_n
    if CONFIG.c.tma:
        ahead = state
        for offset in range(0, PIPELINE_N, CONFIG.slice_n):  # every slot, while the consumer multiplies
            offer_c(c, pipeline, ahead, unit, row, unit.col + offset, CONFIG)
            ahead = advance(pipeline, ahead)
    if writes_whole_rows(CONFIG):
        state = store_whole_rows(outputs, pipeline, state, unit, row, CONFIG)
    else:
        state = store_slices(outputs, c, pipeline, state, unit, row, CONFIG)
    return state


@gluon.jit
def run_storer(outputs, c, units, pipeline, CONSUMER: gl.constexpr, CONFIG: gl.constexpr):
    pdl_wait(LAUNCH_DEPENDENTS=False)
    state = initial_state()
    unit, unit_state = receive_unit(units, initial_state())
    while exists(unit):
        if (unit.slot < 0) & has_rows(unit, CONSUMER * CONFIG.consumer_m, CONFIG):
            state = store_tile(outputs, c, pipeline, state, unit, unit.row + CONSUMER * CONFIG.consumer_m, CONFIG)
        unit, unit_state = receive_unit(units, unit_state)
