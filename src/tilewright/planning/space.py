"""The plans that the tuner times.

It begins with kernels and their likely schedules. Round the fastest of those it then varies one choice at a time, since
the product of all choices has tens of thousands of members.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from tilewright.planning import evidence, hopper, planner, portable
from tilewright.planning.coefficients import BUILT_IN, Model
from tilewright.planning.planner import Candidate
from tilewright.planning.tiles import KernelConfig
from tilewright.planning.work import count_tiles
from tilewright.spec.plan import SHARINGS, Grid, Plan, Request, shared_by
from tilewright.spec.problem import Device, Problem, ceil_div
from tilewright.spec.schedule_table import SCHEDULES

_FAMILIES = {"hopper": hopper, "triton": portable}
_MENU_KERNELS, _OTHER_KERNELS, _SCHEDULES_OF_A_KERNEL = 6, 10, 3
_HOPELESS = 1.5
"""A plan that is predicted to take this many times the best one's time is pruned."""
_BANDS = (1, 2, 4, 8, 16, 32)
_SPLITS = (2, 3, 4, 6, 8, 12, 16)
_GRID_SLICES = (1, 2, 4)


class Space(NamedTuple):
    """The tuner's search space for one call, whose problem is at its capacity and which has a family of kernels."""

    problem: Problem
    device: Device
    request: Request
    model: Model = BUILT_IN

    @property
    def admits_torch(self) -> bool:
        """Whether the same call with no backend named could be handed to torch."""
        return evidence.obstacle_to_torch(self.problem, self.device, self.request._replace(backend="auto")) is None

    def menu(self) -> list[Plan]:
        """All that the planner chooses among, its own choice first."""
        return self._plans(self._ranked(None))

    def openings(self, exhaustive: bool) -> list[Plan]:
        """The plans that the search begins with, the planner's choice first.

        Under `batch_invariant` they have only the planner's kernels, whose bits are known to agree.
        """
        usual = self._ranked(None)
        others = [] if self.request.batch_invariant else self._ranked(self._other_kernels(usual))
        if not exhaustive:
            # A thin plan's time is only a roofline, beside which all others would look hopeless.
            bound = _HOPELESS * next((each for each in usual if not each.thin), usual[0]).rank
            usual, others = _pruned(usual, _MENU_KERNELS, bound), _pruned(others, _OTHER_KERNELS, bound)
        return self._plans([*usual, *others])

    def variations(self, plan: Plan) -> list[Plan]:
        """The legal plans that differ from `plan` in one choice."""
        found = []
        for changes in (*self._other_schedules(plan), *self._other_details(plan)):
            if (
                self.request.schedule != "auto"
                and changes.get("schedule", self.request.schedule) != self.request.schedule
            ):
                continue
            with contextlib.suppress(ValueError):
                found.append(planner.adopted(*self[:3], replace(plan, **changes), self.model))
        return [other for other in dict.fromkeys(found) if other != plan]

    def _ranked(self, configs: Iterable[KernelConfig] | None) -> list[Candidate]:
        try:
            found = planner.candidates(*self, configs)
        except ValueError:
            if configs is None:
                raise
            return []
        return sorted((each for each in found if each.config), key=lambda each: each.rank)

    def _plans(self, candidates: Iterable[Candidate]) -> list[Plan]:
        return list(dict.fromkeys(planner.to_plan(each, self.problem) for each in candidates))

    def _other_kernels(self, usual: list[Candidate]) -> list[KernelConfig]:
        known = {each.config._replace(stages=0) for each in usual if each.config and not each.thin}
        backends = {each.backend for each in known if not (self.problem.coding and "b" in each.repack)}
        if not backends:  # a quantised weight that can only be expanded
            return []
        family = _FAMILIES[backends.pop()]
        configs = dict.fromkeys(family.wider_configs(self.problem, self.device))
        return [config for config in configs if config._replace(stages=0) not in known]

    def _other_schedules(self, plan: Plan) -> Iterator[dict[str, Any]]:
        assert plan.tile
        sms, (rows, cols) = planner.budget(self.device, self.request), count_tiles(self.problem, plan.tile)
        rows *= self.problem.batch
        tiles, uncut = rows * cols, {"splits": 1, "grid": None}
        # Fewer CTAs may end as soon, and leave the others more power and more of L2.
        counts = dict.fromkeys((sms, sms // 4 * 4, sms // 8 * 8, sms // 16 * 16, ceil_div(tiles, ceil_div(tiles, sms))))
        whole = [name for name, schedule in SCHEDULES.items() if not schedule.cuts]
        streamed = [name for name, schedule in SCHEDULES.items() if schedule.cuts == "shares"]
        for name, ctas in itertools.product(whole + streamed, counts):
            yield {**uncut, "schedule": name, "ctas": ctas}
        for splits, (name, schedule) in itertools.product(_SPLITS, SCHEDULES.items()):
            if schedule.cuts == "slices":
                yield {**uncut, "schedule": name, "ctas": sms, "splits": splits}
            elif schedule.cuts == "shares" and tiles * splits <= sms:
                yield {**uncut, "schedule": name, "ctas": tiles * splits}
        for slices in _GRID_SLICES:
            if slices == 1 or tiles * slices <= sms:
                grid = _evenest_grid(rows, cols, sms, slices)
                yield {"schedule": "grid", "grid": grid, "ctas": grid.ctas, "splits": slices}

    def _other_details(self, plan: Plan) -> Iterator[dict[str, Any]]:
        yield from ({"band": band} for band in _BANDS)
        yield from map(shared_by, SHARINGS)
        yield from ({"stages": plan.stages + change} for change in (-2, -1, 1, 2))
        if self.device.is_amd:
            for name, values in portable.AMD_OPTIONS.items():
                for value in values:
                    yield {"compiler_options": tuple(sorted((dict(plan.compiler_options) | {name: value}).items()))}


def _pruned(ranked: list[Candidate], kernels: int, bound: float) -> list[Candidate]:
    by_kernel: dict[KernelConfig | None, list[Candidate]] = {}
    for each in ranked:
        if each.rank <= bound:
            by_kernel.setdefault(each.config, []).append(each)
    return [each for found in list(by_kernel.values())[:kernels] for each in found[:_SCHEDULES_OF_A_KERNEL]]


def _evenest_grid(rows: int, cols: int, sms: int, slices: int) -> Grid:
    """The grid whose busiest CTA has the fewest tiles; of those, the squarest."""
    ctas = sms // slices
    grids = [Grid(m, min(ctas // m, cols), slices) for m in range(1, min(rows, ctas) + 1)]
    return min(grids, key=lambda grid: (ceil_div(rows, grid.m) * ceil_div(cols, grid.n), grid.m + grid.n))
