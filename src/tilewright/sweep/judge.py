"""How well a cost model chooses among plans that were timed."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from tilewright.planning import planner
from tilewright.planning.coefficients import Model
from tilewright.sweep.samples import Sample
from tilewright.sweep.summary import Ratios

_NOISE = 0.002


class Verdict(NamedTuple):
    choice: Ratios
    """The time of the fastest plan over that of the chosen one."""
    auto: Ratios
    """torch's time over that of what `auto` takes, where it may take torch."""
    error: float
    """The median share by which a prediction is off."""

    def improves_on(self, other: Verdict) -> bool:
        """It chooses no worse, and it chooses among ours or predicts better. `auto` also gains by a lucky bias."""
        pairs = [(self.choice, other.choice), (self.auto, other.auto)]
        gains = [mine.geomean - theirs.geomean for mine, theirs in pairs if mine.values]
        return min(gains) > -_NOISE and max(gains[0], other.error - self.error) > _NOISE


def judge(samples: Iterable[Sample], model: Model) -> Verdict:
    choice, auto, errors = Ratios(), Ratios(), []
    for sample in samples:
        predictions, times = np.array(sample.predictions(model)), np.array(sample.times_us)
        chosen_us = times[predictions.argmin()]
        choice.values.append(times.min() / chosen_us)
        errors += abs(predictions / times - 1).tolist()
        if sample.torch_us:
            takes_torch = planner.prefers_torch(sample.torch_prediction(model), predictions.min())
            auto.values.append(1.0 if takes_torch else sample.torch_us / chosen_us)
    return Verdict(choice, auto, float(np.median(errors)))
