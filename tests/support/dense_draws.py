"""Run the device code that draws a dense product's units."""

from types import SimpleNamespace

import triton.language as tl
from simulator.source import simulated
from simulator.tensors import to_tensor

from tilewright.kernels import schedules
from tilewright.kernels.arguments import Scheduler, Tiling
from tilewright.lowering import engine
from tilewright.runtime.launch import Integer

UNIT_TILE = SimpleNamespace(tile_m=1, out_n=1, grouped=False, ragged_depth=False)


def in_registers(argument):
    if isinstance(argument, tuple):
        return argument._make(map(in_registers, argument))
    if isinstance(argument, Integer):
        return to_tensor(argument.value).to(tl.int64)
    return to_tensor(argument) if isinstance(argument, int) else argument


def on_device(function, *numbers, constants=()):
    """Call device code with int32 arguments. A product that wraps raises."""
    return simulated(function)(*map(in_registers, numbers), *constants)


def walk(work, cta, chiplets=1, skipped=0):
    """A CTA's units, after so many rounds of the deal. The tiles lie in one row, so `col` is a tile's number."""
    schedule, tiling = engine.schedule_of(work), Tiling(1, work.tiles, work.steps, 1, 1, None)
    tiling = engine.with_reciprocals(tiling, schedule)
    turn = on_device(schedules.first_turn, schedule, tiling, cta, work.ctas, constants=[chiplets])
    turn = turn._replace(number=turn.number + skipped * work.ctas)
    scheduler = Scheduler(None, work.grid.m, work.grid.n) if work.grid else Scheduler(None, None, None)
    while True:
        unit, turn = on_device(schedules.draw, schedule, tiling, scheduler, turn, cta, work.ctas, constants=[UNIT_TILE])
        if not on_device(schedules.exists, unit):
            return
        yield unit._make(map(int, unit))


def units_by_cta(work, chiplets=1):
    return [list(walk(work, cta, chiplets)) for cta in range(work.ctas)]
