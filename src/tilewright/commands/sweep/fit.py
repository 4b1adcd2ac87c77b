"""Fit the cost model's constants to timings, by damped Gauss-Newton steps on their logarithms.

The model only does arithmetic on its constants. So with an array in each, one pass prices many models: all the
neighbours for a Jacobian, or all the steps worth trying.
"""

from __future__ import annotations

import itertools
import math
import random
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tilewright.commands.sweep.results import SweepRow
from tilewright.commands.sweep.summary import Ratios
from tilewright.measure.workload import Workload
from tilewright.planning import cost, evidence, planner
from tilewright.planning.coefficients import BUILT_IN, Model
from tilewright.planning.planner import Candidate
from tilewright.planning.tuned import WIDEST_CHANGE
from tilewright.planning.work import Work, at_capacity
from tilewright.spec.problem import Device, Problem
from tilewright.spec.schedule_table import definition_of

_ONE_IN = 5
MOST_STEPS = 20
_NUDGE = 1e-4
_DAMPINGS = 10.0 ** np.arange(-3, 3.5, 0.5)
_PRIOR = 0.05
"""Changing a constant by a factor of e costs as much as one timing that is off by this share."""
_OUTLIER = 0.08
"""Errors beyond this share count in proportion, and not squared."""
_COMMON_ERROR = 0.5
"""The weight of an error that all of a shape's plans share. It cannot change which of them is chosen."""
_SETTLED = 1e-3
_NOISE = 0.002


class TimedShape(NamedTuple):
    """One shape's timings, as the cost model sees them."""

    problem: Problem
    device: Device
    sms: int
    candidates: list[Candidate]
    times_us: list[float]
    torch_us: float | None
    """None unless torch runs the product in one call, which is all that its model describes."""
    lead_in_us: float
    """It is in every time, and the model prices the call alone. So each prediction has it added."""

    @property
    def is_held_out(self) -> bool:
        """Whether it is kept from the fit. Only the sizes decide, so its other layouts and dtypes are too."""
        return zlib.crc32(f"{self.problem.m}x{self.problem.n}x{self.problem.k}".encode()) % _ONE_IN == 0

    def predictions(self, model: Model) -> list[Any]:
        """Each candidate's predicted time. If the model's constants are arrays, so are these."""
        return [self._predict(candidate, model) + self.lead_in_us for candidate in self.candidates]

    def torch_prediction(self, model: Model) -> Any:
        return cost.predict_torch(self.problem, self.device, model.torch) + self.lead_in_us

    def _predict(self, candidate: Candidate, model: Model) -> Any:
        config, work = candidate.config, candidate.work
        assert config and isinstance(work, Work)
        return cost.predict(self.problem, self.device, config, work, self.sms, model.of(config.backend, self.problem))


def samples_of(rows: Iterable[SweepRow], device: Device) -> Iterator[TimedShape]:
    """The dense products for which several plans were timed that the planner might choose.

    A product that was swept twice counts once. 8-bit ones are left out: they share the constants of 16-bit ones,
    and would pull those towards their own mainloops.
    """
    seen: set[int] = set()
    for row in rows:
        if (
            row.shape.groups
            or row.shape.is_eight_bit
            or row.shape.is_weight_only
            or row.shape.schedule != "auto"
            or len(row.trials) < 2
        ):
            continue
        product, timed = Workload(row.shape), []
        try:
            problem, request = at_capacity(product.problem_on(device)), product.request_on(device)
            for trial in row.trials:
                plan, us = trial.chosen_plan, trial.us
                is_usual = not (plan.grid or definition_of(plan.schedule).by_ticket)
                if us and is_usual and planner.is_on_menu(problem, device, request, plan):
                    timed.append((planner.pinned(problem, device, request, plan), us))
        except ValueError:  # a plan that this release cannot run
            continue
        if len(timed) > 1 and (identity := hash((problem, request))) not in seen:
            seen.add(identity)
            torch_us = row.baseline.us if evidence.fits_library(problem, device) else None
            candidates, times = map(list, zip(*timed, strict=True))
            sms = planner.budget(device, request)
            yield TimedShape(problem, device, sms, candidates, times, torch_us, row.lead_in_us)


def drawn_evenly(samples: Iterable[TimedShape], most: int) -> list[TimedShape]:
    """A uniform draw of at most `most`, by reservoir sampling."""
    kept: list[TimedShape] = []
    generator = random.Random(0)
    for seen, sample in enumerate(samples):
        if seen < most:
            kept.append(sample)
        elif (place := generator.randrange(seen + 1)) < most:
            kept[place] = sample
    return kept


def fit(samples: Sequence[TimedShape], after_step: Callable[[], None] = lambda: None) -> Model:
    """The model that best explains the timings. Constants on which none bears keep their built-in values."""
    count = len(_flat(BUILT_IN))
    shifts, bound = np.zeros(count), math.log(WIDEST_CHANGE) * 0.99
    for _ in range(MOST_STEPS):
        errors = _errors(samples, shifts[:, None] + _NUDGE * np.eye(count, count + 1, 1))
        here, slopes = errors[:, 0], (errors[:, 1:] - errors[:, :1]) / _NUDGE
        weighted = slopes.T * (_OUTLIER / np.maximum(abs(here), _OUTLIER))
        curvature, gradient = weighted @ slopes + _PRIOR**2 * np.eye(count), weighted @ here + _PRIOR**2 * shifts
        steps = [np.linalg.solve(curvature + damping * np.eye(count), -gradient) for damping in _DAMPINGS]
        tried = np.clip(shifts[:, None] + np.stack([np.zeros(count), *steps], axis=1), -bound, bound)
        losses = _loss(_errors(samples, tried), tried)
        shifts = tried[:, losses.argmin()]
        after_step()
        if losses[0] - losses.min() <= _SETTLED * losses[0]:
            break
    return _shaped(iter((_flat(BUILT_IN) * np.exp(shifts)).tolist()), BUILT_IN)


def _errors(samples: Sequence[TimedShape], shifts: np.ndarray) -> np.ndarray:
    """Log errors, with a row for each timing and a column for each of `shifts`. Fast plans weigh the most."""
    model = _shaped(iter(_flat(BUILT_IN)[:, None] * np.exp(shifts)), BUILT_IN)
    rows = []
    for sample in samples:
        times = np.array(sample.times_us)[:, None]
        errors, weights = np.log(np.array(sample.predictions(model)) / times), times.min() / times
        common = (errors * weights).sum(0) / weights.sum()
        rows.append(weights * (errors - (1 - _COMMON_ERROR) * common))
        if sample.torch_us:
            rows.append(np.log(sample.torch_prediction(model) / sample.torch_us)[None])
    return np.concatenate(rows)


def _loss(errors: np.ndarray, shifts: np.ndarray) -> np.ndarray:
    size = np.nan_to_num(abs(errors), nan=np.inf)
    huber = np.where(size < _OUTLIER, size**2, _OUTLIER * (2 * size - _OUTLIER))
    return huber.sum(0) + _PRIOR**2 * (shifts**2).sum(0)


def _flat(tree: Any) -> np.ndarray:
    return np.array(list(itertools.chain(*map(_flat, tree))) if isinstance(tree, tuple) else [tree], dtype=float)


def _shaped(values: Iterator[Any], like: Any) -> Any:
    if not isinstance(like, tuple):
        return next(values)
    return getattr(like, "_make", tuple)([_shaped(values, part) for part in like])


class Verdict(NamedTuple):
    """How well a cost model chooses among plans that were timed."""

    choice: Ratios
    """The time of the fastest plan over that of the chosen one."""
    error: float
    """The median share by which a prediction is off."""

    def improves_on(self, other: Verdict) -> bool:
        """Whether this model chooses no worse than the other, and chooses or predicts better."""
        gain = self.choice.geomean - other.choice.geomean
        return gain > -_NOISE and max(gain, other.error - self.error) > _NOISE


def judge(samples: Iterable[TimedShape], model: Model) -> Verdict:
    choice, errors = Ratios(), []
    for sample in samples:
        predictions, times = np.array(sample.predictions(model)), np.array(sample.times_us)
        choice.values.append(times.min() / times[predictions.argmin()])
        errors += abs(predictions / times - 1).tolist()
    return Verdict(choice, float(np.median(errors)))
