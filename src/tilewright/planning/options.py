"""The ways to lay a product on the card that are worth pricing: schedules, sharing of loads, and the band."""

from __future__ import annotations

import math
from collections.abc import Iterator

from tilewright.planning import hopper
from tilewright.planning.grouped import Division
from tilewright.planning.tiles import KernelConfig, unreadable_operands
from tilewright.planning.work import Work, count_tiles, divide, sharings_of
from tilewright.spec.plan import IN_ORDER, Request, Tile
from tilewright.spec.problem import Device, Problem, ceil_div
from tilewright.spec.schedule_table import SCHEDULES, Occasion, dealing_ctas, definition_of

_NEIGHBOURING_SMS = 16
"""The SMs of one GPC."""


def budget(device: Device, request: Request) -> int:
    grid = request.grid
    return min(request.sms or device.sms, grid.ctas if grid else device.sms, device.sms)


def dense_divisions(
    problem: Problem, device: Device, config: KernelConfig, request: Request
) -> Iterator[tuple[str, Work]]:
    """Each schedule's ways to divide a dense product that are worth pricing, that with whole tiles first."""
    tile, sms, named = config.tile, budget(device, request), request.schedule
    assert isinstance(named, str)
    rows, cols = count_tiles(problem, tile)
    tiles, steps = problem.batch * rows * cols, ceil_div(problem.k, tile.k)
    if named == "auto" or SCHEDULES[named].cuts:
        ctas = dealing_ctas(tiles, sms, sms == device.sms, config.backend, config.swapped)
        yield "data_parallel", divide("data_parallel", tiles, steps, ctas)
    occasion = Occasion(tiles, steps, sms, sms == device.sms, config.backend, config.swapped, named != "auto")
    seen = set()
    for name, schedule in SCHEDULES.items():
        # The planner's floors know only one way to deal whole tiles, and no tickets.
        if not (name == named or (named == "auto" and schedule.cuts and not schedule.by_ticket)):
            continue
        for ctas, splits in schedule.variants(occasion):
            if 0 < ctas <= sms and (work := divide(name, tiles, steps, ctas, splits)) not in seen:
                seen.add(work)
                may_cut = not config.whole_tiles_only and not (request.batch_invariant and work.adds_partials)
                may_cut &= not (work.splits and problem.epilogue.backward)  # the reduce kernel has no such epilogue
                if not schedule.cuts or (work.shared and may_cut):
                    yield name, work


def sharings_for(
    problem: Problem, device: Device, request: Request, config: KernelConfig, schedule: str, work: Work | Division
) -> tuple[str | None, ...]:
    if not _may_cluster(problem, device, request, config):
        return (None,)
    if isinstance(work, Division):
        has_whole_pairs = count_tiles(problem, config.tile)[1] % 2 == 0
        wants_any_free_sm = definition_of(request.schedule).by_ticket
        return (None, "b") if work.can_pair and has_whole_pairs and not wants_any_free_sm else (None,)
    definition = definition_of(schedule)
    if definition.by_ticket or not definition.clusters:  # a dense kernel's CTAs draw their tickets alone
        return (None,)
    return sharings_of(work, *count_tiles(problem, config.tile), device.sms_in_fours)


def _may_cluster(problem: Problem, device: Device, request: Request, config: KernelConfig) -> bool:
    """Whether the launch may have clusters.

    Part of a card may not hold whole ones, and no kernel starts early there.
    """
    is_whole_card = (request.sms or device.sms) >= device.sms
    return is_whole_card and hopper.can_cluster(problem, config)


def is_outdone(problem: Problem, device: Device, request: Request, config: KernelConfig) -> bool:
    """Whether another kernel of the menu does as well or better, which the model is too coarse to see."""
    is_worse = _copies_needlessly(problem, config) or _ends_unevenly(problem, device, config)
    is_usual = request.schedule == "auto" and not problem.groups
    return is_worse and is_usual and _may_cluster(problem, device, request, config)


def _copies_needlessly(problem: Problem, config: KernelConfig) -> bool:
    """Whether it repacks an aligned operand.

    Multicast mostly relieves a straddling operand as much as a copy, which would be one more kernel to compile.
    """
    return bool(config.repack) and not unreadable_operands(problem, config.backend)


def _ends_unevenly(problem: Problem, device: Device, config: KernelConfig) -> bool:
    """Whether a wide swapped tile takes over one wave, so that its long last wave leaves DRAM idle."""
    has_narrower = config.swapped and config.tile.n > 64 and problem.dtype.itemsize == 2 and not problem.epilogue.gated
    return has_narrower and problem.m <= config.tile.m and problem.n > device.sms * config.tile.n


def band_for(problem: Problem, tile: Tile, work: Work | Division) -> int:
    """The band in which one wave covers a square of the output, and so reads the least; evened out over the rows.

    A single wave reads DRAM once in any order. What counts then is how much neighbouring SMs have in common.
    """
    rows, _ = count_tiles(problem, tile)
    sharing = work.sharing if isinstance(work, Work) and work.tiles <= work.ctas else None
    if sharing in ("b", "ab"):
        return 2
    square = max(math.sqrt((_NEIGHBOURING_SMS if sharing == IN_ORDER else work.ctas) * tile.n / tile.m), 1)
    if problem.groups and problem.groups.cut != "depth":  # the device evens it out for each group
        return round(square)
    return max(ceil_div(rows, max(round(rows / square), 1)), 1)
