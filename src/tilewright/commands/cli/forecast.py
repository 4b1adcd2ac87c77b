"""`tilewright explain --plot`: draw when the cost model expects each CTA to run each of its units."""

from __future__ import annotations

import heapq
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tilewright.commands.cli.arguments import CommandError
from tilewright.planning import coefficients, cost
from tilewright.planning.planner import budget, config_of
from tilewright.planning.tiles import KernelConfig
from tilewright.planning.walk import Deal, HostUnit, deal_of, dealt_units, units_by_cta
from tilewright.planning.work import at_capacity
from tilewright.runtime.timeline import Bar, draw_timeline
from tilewright.spec.plan import Plan, Request
from tilewright.spec.problem import ceil_div
from tilewright.spec.schedule_table import definition_of

MOST_UNITS = 200_000
_TIME_LABEL = "predicted µs; a gap is the launch, or a wait"


class Picture(NamedTuple):
    bars: list[Bar]
    heading: str
    caveats: list[str]

    def draw(self, path: Path) -> None:
        title = "\n".join([self.heading, *self.caveats])
        draw_timeline(self.bars, path, title=title, row_label="CTA", time_label=_TIME_LABEL)
        for caveat in self.caveats:
            print(caveat, file=sys.stderr)


def picture_of(plan: Plan, plan_on: Callable[[str], Plan], request: Request, sizes: Sequence[int]) -> Picture:
    """The picture of a plan, or of our best if torch runs it. `plan_on` plans the same call for another backend."""
    assert plan.device
    if plan.tile is None and not plan.device.is_gpu:
        raise CommandError("--plot has no schedule to draw, as torch serves the CPU; name a card, as in --device h100")
    drawn = _best_of_ours(plan) or _best_of_ours(plan_on("auto")) or plan_on("triton")
    deal = deal_of(drawn, request, sizes)
    if deal.most_units > MOST_UNITS:
        raise CommandError(
            f"--plot draws up to {MOST_UNITS:,} units, and this schedule has about {deal.most_units:,}; "
            "pass a smaller shape, --batch or --groups, or drop --plot"
        )
    bars = forecast(drawn, request, deal)
    heading = (
        f"{drawn.problem} on {plan.device.name}\n"
        f"A prediction, not a measurement: {drawn.summary}, {max(bar.end for bar in bars):.1f} µs"
    )
    caveats = []
    if drawn is not plan:
        caveats.append("torch runs this product. The picture is of the best plan of ours, which does not run.")
    if sizes:
        caveats.append(f"The picture is for sample group sizes: log-normal, from {min(sizes)} to {max(sizes)} rows.")
    return Picture(bars, heading, caveats)


def _best_of_ours(plan: Plan) -> Plan | None:
    return next((each for each in (plan, *plan.runners_up) if each.tile), None)


class _Prices(NamedTuple):
    config: KernelConfig
    costs: coefficients.Coefficients
    step: float
    finish: float

    def mainloop(self, unit: HostUnit) -> float:
        return (unit.end - unit.begin) * self.step


def forecast(plan: Plan, request: Request, deal: Deal) -> list[Bar]:
    """Predict when each CTA runs each of its units, in µs. The kernels before and after the product share its rows.

    The model prices memory only for the whole card. So where the SMs alone would end before the plan's predicted time,
    all units are stretched alike to end then.
    """
    assert plan.problem and plan.device
    problem, device, config, work = at_capacity(plan.problem), plan.device, config_of(plan), deal.work
    costs = coefficients.BUILT_IN.of(config.backend, problem)
    dynamic, ctas = definition_of(plan.schedule).by_ticket, range(work.ctas)
    ticket = coefficients.GROUPED.ticket if dynamic and problem.groups else 0
    step, finish = cost.step_time(problem, device, config, work.ctas, costs), cost.finish_time(problem, config, costs)
    finish = cost.exposed_finish(config, work.steps * step, ceil_div(work.tiles, work.ctas), finish)
    prices = _Prices(config, costs, step, finish + ticket)
    product = list(_by_ticket(deal, prices) if dynamic else _in_turn(deal, prices, device.chiplets))

    prepared = cost.repack_time(problem, device, config, budget(device, request), costs)
    jobs = ["repack"] * bool(plan.repack) + ["table" if problem.groups else "counter"] * bool(problem.groups or dynamic)
    if jobs and not plan.repack:
        prepared = coefficients.GROUPED.tabulate
    preparing = ctas if plan.repack else ctas[: len(jobs)]
    before = [Bar(cta, 0, prepared, f"{' and '.join(jobs)} kernel") for cta in preparing]

    reducing = cost.partials_time(work, config, costs) if work.splits else 0
    start, length = prepared + costs.launch, max(bar.end for bar in product)
    stretch = max((plan.predicted_us - start - reducing) / length, 1)
    product = [Bar(cta, start + begin * stretch, start + end * stretch, kind) for cta, begin, end, kind in product]
    multiplied = start + length * stretch
    after = [Bar(cta, multiplied, multiplied + reducing, "reduce kernel") for cta in ctas if reducing]
    return before + product + after


def _uncut(unit: HostUnit) -> str:
    return "whole tile" if unit.end else "blank tile"


def _by_ticket(deal: Deal, prices: _Prices) -> Iterator[Bar]:
    """The bars of a dynamic schedule, in which whichever CTA is free first draws the next unit."""
    free = [(0.0, cta) for cta in range(deal.work.ctas)]
    for unit in dealt_units(deal):
        start, cta = free[0]
        end = start + prices.mainloop(unit) + (0 if unit.parks else prices.finish)
        heapq.heapreplace(free, (end, cta))
        yield Bar(cta, start, end, "slice of K" if unit.parks else _uncut(unit))


def _in_turn(deal: Deal, prices: _Prices, chiplets: int) -> Iterator[Bar]:
    """The bars of a static schedule. A CTA waits only for lower ones, so one pass finds every time."""
    parked_at: dict[int, float] = {}
    for cta, units in enumerate(units_by_cta(deal, chiplets)):
        now = 0.0
        for unit in units:
            for series, length, waits in _phases(unit, deal, prices):
                start = max(now, *(parked_at[other] for other in unit.awaited)) if waits else now
                now = start + length
                yield Bar(cta, start, now, series)
            if unit.parks:
                parked_at[cta] = now


def _phases(unit: HostUnit, deal: Deal, prices: _Prices) -> list[tuple[str, float, bool]]:
    """The series and the length of each of a unit's bars, and whether it must wait for the parked parts."""
    mainloop, finish = prices.mainloop(unit), prices.finish
    if not (unit.parks or unit.awaited):
        return [(_uncut(unit), mainloop + finish, False)]
    if deal.work.splits:
        return [("slice of K", mainloop, False)]
    if deal.resumes:
        half = cost.hand_over_time(prices.config, prices.costs) / 2
        if unit.parks:
            return [("head that is parked", mainloop + half, False)]
        return [("tail that resumes", half + mainloop + finish, True)]
    parking = cost.add_time(prices.config, 0, prices.costs)
    if unit.parks:
        return [("part that is parked", mainloop + parking, False)]
    adding = cost.add_time(prices.config, len(unit.awaited), prices.costs) - parking
    return [("tail", mainloop, False), ("adding the parked parts", adding + finish, True)]
