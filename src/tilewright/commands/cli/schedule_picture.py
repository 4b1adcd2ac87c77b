"""`tilewright explain --plot`: which plan is drawn, and what the picture says about itself."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from tilewright.commands.cli.arguments import CommandError
from tilewright.commands.cli.forecast import forecast
from tilewright.planning.walk import deal_of
from tilewright.runtime.timeline import Bar, draw_timeline
from tilewright.spec.plan import Plan, Request

MOST_UNITS = 200_000
_TIME_LABEL = "predicted µs; a gap is the launch, or a wait"


class Picture(NamedTuple):
    bars: list[Bar]
    heading: str
    caveats: list[str]

    def draw(self, path: Path) -> None:
        title = "\n".join([self.heading, *self.caveats])
        draw_timeline(self.bars, path, title=title, lane_label="CTA", time_label=_TIME_LABEL)
        for caveat in self.caveats:
            print(caveat, file=sys.stderr)


def picture_of(plan: Plan, plan_on: Callable[[str], Plan], request: Request, sizes: Sequence[int]) -> Picture:
    """`plan_on` plans the same call for another backend."""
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
