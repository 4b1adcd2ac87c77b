"""A team: the warpgroup that owns some rows of the CTA's tile, from their first K step to their staging."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.kernels.dependent_launch import await_previous_kernel
from tilewright.kernels.hopper.buffers import numbers
from tilewright.kernels.hopper.mainloop import multiply, zero_accumulators
from tilewright.kernels.hopper.rings import Cursor, first_slot, receive_unit
from tilewright.kernels.hopper.staging import load_early_biases, stage_tile
from tilewright.kernels.partials import fetch, park, raise_flag, take_flag
from tilewright.kernels.schedules import hands_over, slot_behind, streams


@gluon.jit
def place_in_tile(acc, TEAM: gl.constexpr, PANEL: gl.constexpr, CONFIG: gl.constexpr):
    LAYOUT: gl.constexpr = acc.type.layout
    rows, cols = numbers(acc.shape[0], acc.shape[1], LAYOUT)
    if CONFIG.swapped:
        rows, cols = cols, rows
    return TEAM * CONFIG.team_m + rows, CONFIG.panels[PANEL].start + cols


@gluon.jit
def park_all(accs, partials, slot, TEAM: gl.constexpr, CONFIG: gl.constexpr):
    for p in gl.static_range(len(accs)):
        rows, cols = place_in_tile(accs[p], TEAM, p, CONFIG)
        park(accs[p], partials, slot, rows, cols, CONFIG)


@gluon.jit
def take_parked(accs, partials, slot, ADD: gl.constexpr, TEAM: gl.constexpr, CONFIG: gl.constexpr):
    """Wait for the same team of another CTA, then add its accumulators to these, or take them in their place."""
    take_flag(partials, slot * CONFIG.teams + TEAM)
    taken = ()
    for p in gl.static_range(len(accs)):
        rows, cols = place_in_tile(accs[p], TEAM, p, CONFIG)
        parked = fetch(partials, slot, rows, cols, CONFIG)
        taken = taken + (accs[p] + parked if ADD else parked,)
    return taken


@gluon.jit
def run_team(epilogue, schedule, partials, units, operands, staging, TEAM: gl.constexpr, CONFIG: gl.constexpr):
    cta = gl.program_id(0)
    resumes = hands_over(schedule, gl.num_programs(0))
    cursor = first_slot()
    # A slot that brings `c` is not free on the first lap: it must be waited for like any later one.
    staging_cursor = Cursor(gl.to_tensor(0), gl.to_tensor(int(CONFIG.stages_c)))
    await_previous_kernel()
    unit, unit_cursor = receive_unit(units, first_slot())
    while unit.begin < unit.end:
        row = unit.row + TEAM * CONFIG.team_m
        accs = zero_accumulators(operands, CONFIG)
        biases = load_early_biases(accs, epilogue, unit, row, CONFIG)
        if resumes & (unit.partials > 0):
            accs = take_parked(accs, partials, slot_behind(schedule, cta, 1), False, TEAM, CONFIG)

        accs, cursor = multiply(accs, operands, cursor, unit.end - unit.begin, TEAM, CONFIG)

        for places in range(gl.where(resumes, 0, unit.partials), 0, -1):
            accs = take_parked(accs, partials, slot_behind(schedule, cta, places), True, TEAM, CONFIG)
        if unit.slot < 0:
            staging_cursor = stage_tile(accs, biases, epilogue, staging, staging_cursor, unit, row, CONFIG)
        else:
            park_all(accs, partials, unit.slot, TEAM, CONFIG)
            if streams(schedule):
                raise_flag(partials, unit.slot * CONFIG.teams + TEAM)
        unit, unit_cursor = receive_unit(units, unit_cursor)
