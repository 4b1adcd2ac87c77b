"""A team: the warpgroup that owns some rows of the CTA's tile, from their first K step to their staging."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.kernels.dependent_launch import await_previous_kernel
from tilewright.kernels.hopper.buffers import numbers
from tilewright.kernels.hopper.mainloop import multiply, pass_steps, zero_accumulators
from tilewright.kernels.hopper.rings import Cursor, first_slot, receive_unit
from tilewright.kernels.hopper.staging import load_early, stage_partial, stage_tile
from tilewright.kernels.hopper.summing import forward_blocks, sum_blocks
from tilewright.kernels.partials import park, take_parked
from tilewright.kernels.schedules import exists, slot_behind
from tilewright.kernels.tiles import has_rows
from tilewright.kernels.tracing import now, record


@gluon.jit
def place_in_tile(acc, TEAM: gl.constexpr, PANEL: gl.constexpr, CONFIG: gl.constexpr):
    LAYOUT: gl.constexpr = acc.type.layout
    rows, cols = numbers(acc.shape[0], acc.shape[1], LAYOUT)
    if CONFIG.swapped:
        rows, cols = cols, rows
    return TEAM * CONFIG.team_m + rows, CONFIG.panels[PANEL].start + cols


@gluon.jit
def places_in_tile(accs, TEAM: gl.constexpr, CONFIG: gl.constexpr):
    places = ()
    for p in gl.static_range(len(accs)):
        places = places + (place_in_tile(accs[p], TEAM, p, CONFIG),)
    return places


@gluon.jit
def take_from(accs, partials, unit, back, TEAM: gl.constexpr, CONFIG: gl.constexpr):
    """From the same team of the CTA so many places back."""
    slot = slot_behind(unit, gl.program_id(0), back)
    return take_parked(accs, places_in_tile(accs, TEAM, CONFIG), partials, slot, slot * CONFIG.teams + TEAM, CONFIG)


@gluon.jit
def run_unit(epilogue, partials, unit, rings, cursors, TEAM: gl.constexpr, CONFIG: gl.constexpr):
    operands, staging = rings
    cursor, staging_cursor = cursors
    row = unit.row + TEAM * CONFIG.team_m
    accs = zero_accumulators(operands, CONFIG)
    if (unit.resumes != 0) & (unit.partials > 0):
        accs = take_from(accs, partials, unit, 1, TEAM, CONFIG)
    early = load_early(accs, epilogue, unit, row, CONFIG)

    if not CONFIG.grouped or unit.begin < unit.end:
        accs, cursor = multiply(accs, operands, cursor, unit.end - unit.begin, TEAM, CONFIG)

    for back in range(gl.where(unit.resumes != 0, 0, unit.partials), 0, -1):
        accs = take_from(accs, partials, unit, back, TEAM, CONFIG)
    if unit.slot < 0:
        staging_cursor = stage_tile(accs, early, epilogue, staging, staging_cursor, unit, row, CONFIG)
    else:
        flag = unit.slot * CONFIG.teams + TEAM
        park(accs, places_in_tile(accs, TEAM, CONFIG), partials, unit, flag, CONFIG)
    return cursor, staging_cursor


@gluon.jit
def run_relayed_unit(epilogue, relay, unit, rings, cursors, TEAM: gl.constexpr, CONFIG: gl.constexpr):
    operands, staging = rings
    cursor, staging_cursor = cursors
    row = unit.row + TEAM * CONFIG.team_m
    BITS: gl.constexpr = operands.buffers[0].dtype.primitive_bitwidth
    if unit.begin < unit.end:
        accs = zero_accumulators(operands, CONFIG)
        early = load_early(accs, epilogue, unit, row, CONFIG)
        accs, cursor = multiply(accs, operands, cursor, unit.end - unit.begin, TEAM, CONFIG)
        if CONFIG.collective == "all_gather":
            staging_cursor = stage_tile(accs, early, epilogue, staging, staging_cursor, unit, row, CONFIG)
        else:
            staging_cursor = stage_partial(accs, early, staging, staging_cursor, CONFIG)
    elif CONFIG.collective == "all_gather" and BITS == 8 and unit.partials > 0:
        staging_cursor = forward_blocks(epilogue, relay, staging, staging_cursor, unit, row, CONFIG)
    else:
        staging_cursor = sum_blocks(epilogue, relay, staging, staging_cursor, unit, row, CONFIG)
    return cursor, staging_cursor


@gluon.jit
def run_team(epilogue, partials, relay, units, operands, staging, log, TEAM: gl.constexpr, CONFIG: gl.constexpr):
    started = now(log)
    cursor = first_slot()
    # A slot that brings a block is not free on the first lap: it must be waited for like any later one.
    staging_cursor = Cursor(gl.to_tensor(0), gl.to_tensor(int(CONFIG.c.tma or CONFIG.collective is not None)))
    if CONFIG.collective is None:  # a collective's kernel never starts early
        await_previous_kernel(ADMITS_NEXT=False)
    unit, unit_cursor = receive_unit(units, first_slot())
    while exists(unit):
        unit_started = now(log)
        if has_rows(unit, TEAM * CONFIG.team_m, CONFIG):
            rings, cursors = (operands, staging), (cursor, staging_cursor)
            if CONFIG.collective is None:
                cursor, staging_cursor = run_unit(epilogue, partials, unit, rings, cursors, TEAM, CONFIG)
            else:
                cursor, staging_cursor = run_relayed_unit(epilogue, relay, unit, rings, cursors, TEAM, CONFIG)
        else:
            cursor = pass_steps(operands, cursor, unit.end - unit.begin, CONFIG)
        record(log, unit, unit_started)
        unit, unit_cursor = receive_unit(units, unit_cursor)
    record(log, unit, started)
