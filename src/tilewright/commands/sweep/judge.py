"""How well a cost model chooses among plans that were timed."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from tilewright.commands.sweep.samples import Sample
from tilewright.commands.sweep.summary import Ratios
from tilewright.planning.coefficients import Model

_NOISE = 0.002


class Verdict(NamedTuple):
    choice: Ratios
    """The time of the fastest plan over that of the chosen one."""
    error: float
    """The median share by which a prediction is off."""

    def improves_on(self, other: Verdict) -> bool:
        """It chooses no worse, and it chooses or predicts better."""
        gain = self.choice.geomean - other.choice.geomean
        return gain > -_NOISE and max(gain, other.error - self.error) > _NOISE


def judge(samples: Iterable[Sample], model: Model) -> Verdict:
    choice, errors = Ratios(), []
    for sample in samples:
        predictions, times = np.array(sample.predictions(model)), np.array(sample.times_us)
        choice.values.append(times.min() / times[predictions.argmin()])
        errors += abs(predictions / times - 1).tolist()
    return Verdict(choice, float(np.median(errors)))
