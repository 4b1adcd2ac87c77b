"""The units that each CTA draws: the host's counterpart of `kernels/schedules.py` and `kernels/prepare.py`."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tilewright.planning import grouped
from tilewright.planning.planner import config_of
from tilewright.planning.work import Work, at_capacity, count_tiles, divide_problem
from tilewright.spec.plan import Plan, Request
from tilewright.spec.problem import ceil_div
from tilewright.spec.schedule_table import definition_of


class HostUnit(NamedTuple):
    """A tile, by its number in the schedule, and a range of its K steps."""

    tile: int
    begin: int
    end: int
    parks: bool = False
    awaited: range = range(0)
    """The CTAs that park a part of the tile for this unit."""


class Deal(NamedTuple):
    """A schedule, once the sizes are known."""

    work: Work
    cols: int
    stretches: Sequence[tuple[int, int]]
    """Runs of so many tiles of so many steps, in the order of their numbers. Blank tiles come after all."""
    blank: int = 0
    sharers: int = 0
    stream_columns: int = 1
    resumes: bool = False

    @property
    def most_units(self) -> int:
        work = self.work
        return work.whole + work.shared * max(work.splits, 1) + self.blank + self.sharers


def deal_of(plan: Plan, request: Request, sizes: Sequence[int] = ()) -> Deal:
    """The schedule of a plan of ours from `explain`, with K above 0. `sizes` are those of groups of rows or K."""
    problem, tile = plan.problem, config_of(plan).tile
    assert problem
    rows, cols = count_tiles(problem, tile)
    if not problem.groups:
        return dense_deal(divide_problem(problem, tile, plan.schedule, plan.ctas, plan.splits, plan.grid), cols)
    if problem.groups.cut == "rows":
        real = sum(ceil_div(size, tile.m) for size in sizes) * cols
        stretches = [(real, ceil_div(problem.k, tile.k))]
        blank = ceil_div(problem.m - sum(sizes), tile.m) * cols
    else:
        assert problem.groups.cut == "depth"
        if definition_of(plan.schedule).cuts != "shares" and not plan.grid:
            long_depth = grouped.long_depth(problem, at_capacity(problem).k)
            sizes = sorted(sizes, key=lambda size: size <= long_depth)
        stretches = [(rows * cols, ceil_div(size, tile.k)) for size in sizes if size]
        real, blank = rows * cols * len(stretches), rows * cols * sizes.count(0)
    work = Work(plan.ctas, real, 0, 0, max((steps for _, steps in stretches), default=0), plan.grid)
    return _divided(Deal(work, cols, stretches, blank), plan, request)


def dense_deal(work: Work, cols: int) -> Deal:
    sharers = work.ctas if work.shared and not work.splits else 0
    return Deal(
        work, cols, [(work.tiles, work.steps)], 0, sharers, work.stream_columns, sharers > 0 and not work.adds_partials
    )


def _divided(deal: Deal, plan: Plan, request: Request) -> Deal:
    """Cut a grouped product's tiles as the device does."""
    assert plan.problem and plan.problem.groups and plan.device
    ctas, real, longest = deal.work.ctas, deal.work.tiles, deal.work.steps
    last_wave, cuts = real % ctas or ctas, definition_of(plan.schedule).cuts

    def sharing(shared: int, splits: int = 0) -> Deal:
        return deal._replace(work=deal.work._replace(whole=real - shared, shared=shared, splits=splits))

    if plan.grid and plan.splits > 1:
        return sharing(real, plan.splits)
    if cuts == "slices" and real and (slices := min(plan.splits, ctas // last_wave, longest)) > 1:
        return sharing(last_wave, slices)
    if cuts != "shares" or not real:
        return deal
    deep = plan.problem.groups.cut == "depth"
    streamed = real if deep else real - max(real // ctas - 1, 0) * ctas
    length = sum(tiles * steps for tiles, steps in deal.stretches) if deep else streamed * longest
    sharers = min(math.isqrt(length * streamed), ctas)
    resumes = longest <= length // sharers
    wasted = (ctas - last_wave) * longest // ctas
    pays = wasted >= grouped.hand_over_steps(plan.problem, plan.device, config_of(plan), ctas, request)
    if not pays or (request.batch_invariant and not resumes):
        return deal
    stream_columns = math.gcd(deal.stretches[0][0] if deep else streamed, sharers)
    return sharing(streamed)._replace(sharers=sharers, stream_columns=stream_columns, resumes=resumes)


def dealt_units(deal: Deal) -> list[HostUnit]:
    """The units that are dealt, in the order of their tickets: whole tiles, slices, blank tiles."""
    work, steps = deal.work, _steps_of_tiles(deal)
    units = [HostUnit(tile, 0, steps[tile]) for tile in range(work.whole)]
    for split, tile in itertools.product(range(work.splits), range(work.whole, work.tiles)):
        units.append(HostUnit(tile, split * steps[tile] // work.splits, (split + 1) * steps[tile] // work.splits, True))
    return units + [HostUnit(work.tiles + index, 0, 0) for index in range(deal.blank)]


def units_by_cta(deal: Deal, chiplets: int = 1) -> list[list[HostUnit]]:
    """Each CTA's units, in the order in which it runs them unless they are drawn by ticket."""
    ctas, dealt = deal.work.ctas, dealt_units(deal)
    found: list[list[HostUnit]] = [[] for _ in range(ctas)]
    for position, cta in enumerate(sorted(range(ctas), key=lambda cta: cta % chiplets)):
        found[cta] = [dealt[number] for number in _numbers_dealt(deal, position, len(dealt))]
    for cta, unit in _streamed_units(deal):
        found[cta].append(unit)
    return found


def _steps_of_tiles(deal: Deal) -> list[int]:
    return [steps for tiles, steps in deal.stretches for _ in range(tiles)]


def _numbers_dealt(deal: Deal, position: int, count: int) -> Iterator[int]:
    work, grid = deal.work, deal.work.grid
    if grid:
        top, left, split = position % grid.m, position // grid.m % grid.n, position // (grid.m * grid.n)
        for row, col in itertools.product(range(top, work.tiles // deal.cols, grid.m), range(left, deal.cols, grid.n)):
            yield split * work.shared + row * deal.cols + col
    yield from range(position + (count - deal.blank if grid else 0), count, work.ctas)


def _streamed_units(deal: Deal) -> Iterator[tuple[int, HostUnit]]:
    """Each Stream-K unit, with its CTA. A CTA walks its share backwards, and all columns are cut at the same places."""
    if not deal.sharers:
        return
    whole, stream_columns = deal.work.whole, deal.stream_columns
    origins = list(itertools.accumulate(_steps_of_tiles(deal)[whole::stream_columns], initial=0))
    bounds = [
        origins[-1] * stream_columns * place // deal.sharers for place in range(deal.sharers // stream_columns + 1)
    ]
    for cta in range(deal.sharers):
        place, stream_column = divmod(cta, stream_columns)
        begin, end = bounds[place : place + 2]
        while begin < end:
            in_column = bisect.bisect_left(origins, end) - 1
            origin, parks = origins[in_column], end < origins[in_column + 1]
            first_cta = (bisect.bisect_right(bounds, origin) - 1) * stream_columns + stream_column
            awaited = range(cta if parks else first_cta, cta, stream_columns)
            yield (
                cta,
                HostUnit(
                    whole + in_column * stream_columns + stream_column,
                    max(begin - origin, 0),
                    end - origin,
                    parks,
                    awaited,
                ),
            )
            end = origin
