"""A sweep's timings as the cost model sees them."""

from __future__ import annotations

import random
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from tilewright.commands.sweep.results import Row
from tilewright.measure.workload import Workload
from tilewright.planning import cost, evidence, planner
from tilewright.planning.coefficients import Model
from tilewright.planning.planner import Candidate
from tilewright.planning.work import Work, at_capacity
from tilewright.spec.problem import Device, Problem
from tilewright.spec.schedule_table import definition_of

_ONE_IN = 5


class Sample(NamedTuple):
    """One shape."""

    problem: Problem
    device: Device
    sms: int
    candidates: list[Candidate]
    times_us: list[float]
    torch_us: float | None
    """None unless torch runs the product in one call, which is all that its model describes."""

    @property
    def is_held_out(self) -> bool:
        """By its sizes alone, so that its other layouts and dtypes are on the same side."""
        return zlib.crc32(f"{self.problem.m}x{self.problem.n}x{self.problem.k}".encode()) % _ONE_IN == 0

    def predictions(self, model: Model) -> list[Any]:
        """The model's constants may be arrays, and then so are these."""
        return [self._predict(candidate, model) for candidate in self.candidates]

    def torch_prediction(self, model: Model) -> Any:
        return cost.predict_torch(self.problem, self.device, model.torch)

    def _predict(self, candidate: Candidate, model: Model) -> Any:
        shape, work = candidate.shape, candidate.work
        assert shape and isinstance(work, Work)
        return cost.predict(self.problem, self.device, shape, work, self.sms, model.of(shape.backend, self.problem))


def samples_of(rows: Iterable[Row], device: Device) -> Iterator[Sample]:
    """Of the dense products for which several plans were timed that the planner might choose.

    A product that was swept twice counts once. 8-bit ones are left out: they share the constants of 16-bit ones,
    and would pull those towards their own mainloops.
    """
    seen: set[int] = set()
    for row in rows:
        if row.shape.groups or row.shape.is_eight_bit or row.shape.schedule != "auto" or len(row.trials) < 2:
            continue
        product, timed = Workload(row.shape), []
        try:
            problem, request = at_capacity(product.problem_on(device)), product.request_on(device)
            for plan, _, us in row.trials:
                is_usual = not (plan.grid or definition_of(plan.schedule).by_ticket)
                if us and is_usual and planner.is_on_menu(problem, device, request, plan):
                    timed.append((planner.pinned(problem, device, request, plan), us))
        except ValueError:  # a plan that this release cannot run
            continue
        if len(timed) > 1 and (identity := hash((problem, request))) not in seen:
            seen.add(identity)
            torch_us = row.torch_us if evidence.fits_library(problem, device) else None
            candidates, times = map(list, zip(*timed, strict=True))
            yield Sample(problem, device, planner.budget(device, request), candidates, times, torch_us)


def drawn_evenly(samples: Iterable[Sample], most: int) -> list[Sample]:
    kept: list[Sample] = []
    generator = random.Random(0)
    for seen, sample in enumerate(samples):
        if seen < most:
            kept.append(sample)
        elif (place := generator.randrange(seen + 1)) < most:
            kept[place] = sample
    return kept
