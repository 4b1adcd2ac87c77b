"""Fit the cost model's constants to timings, by damped Gauss-Newton steps on their logarithms.

The model only does arithmetic on its constants. So with an array in each, one pass prices many models: all the
neighbours for a Jacobian, or all the steps worth trying.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tilewright.commands.sweep.samples import Sample
from tilewright.planning.coefficients import BUILT_IN, Model
from tilewright.planning.tuned import WIDEST_CHANGE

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


def fit(samples: Sequence[Sample], after_step: Callable[[], None] = lambda: None) -> Model:
    """Constants on which no timing bears keep their built-in values."""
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


def _errors(samples: Sequence[Sample], shifts: np.ndarray) -> np.ndarray:
    """A row for each timing, and a column for each column of `shifts`. Plans near the fastest weigh the most."""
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
