"""A consumer: the warpgroup that owns some rows of the CTA's tile, from their first K step to their staging."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.kernels.dependent_launch import pdl_wait
from tilewright.kernels.hopper.buffers import index_vectors
from tilewright.kernels.hopper.mainloop import multiply, skip_steps, zero_accumulators
from tilewright.kernels.hopper.rings import PipelineState, initial_state, receive_unit
from tilewright.kernels.hopper.staging import load_early, stage_partial, stage_tile
from tilewright.kernels.hopper.summing import forward_blocks, sum_blocks
from tilewright.kernels.partials import park, take_parked
from tilewright.kernels.schedules import exists, slot_behind
from tilewright.kernels.tiles import has_rows
from tilewright.kernels.tracing import now, record


@gluon.jit
def place_in_tile(acc, CONSUMER: gl.constexpr, PANEL: gl.constexpr, CONFIG: gl.constexpr):
    LAYOUT: gl.constexpr = acc.type.layout
    rows, cols = index_vectors(acc.shape[0], acc.shape[1], LAYOUT)
    if CONFIG.swapped:
        rows, cols = cols, rows
    return CONSUMER * CONFIG.consumer_m + rows, CONFIG.panels[PANEL].start + cols


@gluon.jit
def places_in_tile(accs, CONSUMER: gl.constexpr, CONFIG: gl.constexpr):
    places = ()
    for p in gl.static_range(len(accs)):
        places = places + (place_in_tile(accs[p], CONSUMER, p, CONFIG),)
    return places


@gluon.jit
def take_from(accs, partials, unit, back, CONSUMER: gl.constexpr, CONFIG: gl.constexpr):
    """From the same consumer of the CTA so many places back."""
    slot = slot_behind(unit, gl.program_id(0), back)
    return take_parked(
        accs, places_in_tile(accs, CONSUMER, CONFIG), partials, slot, slot * CONFIG.consumers + CONSUMER, CONFIG
    )


@gluon.jit
def run_unit(epilogue, partials, unit, pipelines, states, CONSUMER: gl.constexpr, CONFIG: gl.constexpr):
    operands, staging = pipelines
    state, staging_state = states
    row = unit.row + CONSUMER * CONFIG.consumer_m
    accs = zero_accumulators(operands, CONFIG)
    if (unit.resumes != 0) & (unit.partials > 0):
        accs = take_from(accs, partials, unit, 1, CONSUMER, CONFIG)
    early = load_early(accs, epilogue, unit, row, CONFIG)

    if not CONFIG.grouped or unit.begin < unit.end:
        accs, state = multiply(accs, operands, state, unit.end - unit.begin, CONSUMER, CONFIG)

    for back in range(gl.where(unit.resumes != 0, 0, unit.partials), 0, -1):
        accs = take_from(accs, partials, unit, back, CONSUMER, CONFIG)
    if unit.slot < 0:
        staging_state = stage_tile(accs, early, epilogue, staging, staging_state, unit, row, CONFIG)
    else:
        flag = unit.slot * CONFIG.consumers + CONSUMER
        park(accs, places_in_tile(accs, CONSUMER, CONFIG), partials, unit, flag, CONFIG)
    return state, staging_state


@gluon.jit
def run_collective_unit(epilogue, comm, unit, pipelines, states, CONSUMER: gl.constexpr, CONFIG: gl.constexpr):
    operands, staging = pipelines
    state, staging_state = states
    row = unit.row + CONSUMER * CONFIG.consumer_m
    BITS: gl.constexpr = operands.buffers[0].dtype.primitive_bitwidth
    if unit.begin < unit.end:
        accs = zero_accumulators(operands, CONFIG)
        early = load_early(accs, epilogue, unit, row, CONFIG)
        accs, state = multiply(accs, operands, state, unit.end - unit.begin, CONSUMER, CONFIG)
        if CONFIG.collective == "all_gather":
            staging_state = stage_tile(accs, early, epilogue, staging, staging_state, unit, row, CONFIG)
        else:
            staging_state = stage_partial(accs, early, staging, staging_state, CONFIG)
    elif CONFIG.collective == "all_gather" and BITS == 8 and unit.partials > 0:
        staging_state = forward_blocks(epilogue, comm, staging, staging_state, unit, row, CONFIG)
    else:
        staging_state = sum_blocks(epilogue, comm, staging, staging_state, unit, row, CONFIG)
    return state, staging_state


@gluon.jit
def run_consumer(epilogue, partials, comm, units, operands, staging, log, CONSUMER: gl.constexpr, CONFIG: gl.constexpr):
    started = now(log)
    state = initial_state()
    # A slot that brings a block is not free on the first lap: it must be waited for like any later one.
    staging_state = PipelineState(gl.to_tensor(0), gl.to_tensor(int(CONFIG.c.tma or CONFIG.collective is not None)))
    if CONFIG.collective is None:  # a collective's kernel never starts early
        pdl_wait(LAUNCH_DEPENDENTS=False)
    unit, unit_state = receive_unit(units, initial_state())
    while exists(unit):
        unit_started = now(log)
        if has_rows(unit, CONSUMER * CONFIG.consumer_m, CONFIG):
            pipelines, states = (operands, staging), (state, staging_state)
            if CONFIG.collective is None:
                state, staging_state = run_unit(epilogue, partials, unit, pipelines, states, CONSUMER, CONFIG)
            else:
                state, staging_state = run_collective_unit(epilogue, comm, unit, pipelines, states, CONSUMER, CONFIG)
        else:
            state = skip_steps(operands, state, unit.end - unit.begin, CONFIG)
        record(log, unit, unit_started)
        unit, unit_state = receive_unit(units, unit_state)
    record(log, unit, started)
