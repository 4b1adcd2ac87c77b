"""What a sweep's rows come to. Only a few numbers are kept of each."""

from __future__ import annotations

import heapq
from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from tilewright.commands.sweep.results import Row

PERCENTILES = (1, 5, 25, 50, 75, 95, 99)
_MOST_FAILURES = 10


def _numbers() -> array[float]:
    return array("d")


@dataclass
class Ratios:
    values: array[float] = field(default_factory=_numbers)

    @property
    def geomean(self) -> float:
        return float(np.exp(np.log(self.values).mean()))

    @property
    def percentiles(self) -> list[float]:
        return np.percentile(self.values, PERCENTILES).tolist()

    def share_above(self, bound: float) -> float:
        return float((np.asarray(self.values) > bound).mean())


@dataclass
class Summary:
    """Of a sweep by the model alone, the times are the predicted ones."""

    rows: int = 0
    failed: int = 0
    failures: list[str] = field(default_factory=list)
    """The first few."""
    ours: Ratios = field(default_factory=Ratios)
    auto: Ratios = field(default_factory=Ratios)
    """Both are torch's time over theirs."""
    untuned: Ratios = field(default_factory=Ratios)
    """The time of our best timed plan over that of the untuned one."""
    accuracy: Ratios = field(default_factory=Ratios)
    """The untuned plan's predicted time over its measured one."""
    worst: list[tuple[float, Row]] = field(default_factory=list)
    intensities: array[float] = field(default_factory=_numbers)
    our_tflops: array[float] = field(default_factory=_numbers)
    torch_tflops: array[float] = field(default_factory=_numbers)
    """NaN where torch has no time."""


def times_of(row: Row) -> tuple[float, float | None]:
    """Ours and torch's: measured, or else predicted."""
    untuned = row.trials[0]
    return (untuned.predicted_us, row.torch_predicted_us) if untuned.us is None else (untuned.us, row.torch_us)


def summarise(rows: Iterable[Row], worst: int) -> Summary:
    summary = Summary()
    least: list[tuple[float, int, Row]] = []
    for row in rows:
        summary.rows += 1
        summary.failed += bool(row.failures)
        summary.failures += [f"{row.shape}: {each}" for each in row.failures][: _MOST_FAILURES - len(summary.failures)]
        if not row.trials:
            continue
        our_us, torch_us = times_of(row)
        summary.intensities.append(row.flops / row.bytes_moved)
        summary.our_tflops.append(row.flops / our_us / 1e6)
        summary.torch_tflops.append(row.flops / (torch_us or np.nan) / 1e6)
        if torch_us:
            summary.ours.values.append(torch_us / our_us)
            summary.auto.values.append(1.0 if row.auto_takes_torch else torch_us / our_us)
            heapq.heappush(least, (-torch_us / our_us, row.position, row))
            if len(least) > worst:
                heapq.heappop(least)
        if row.trials[0].us is not None:
            summary.accuracy.values.append(row.trials[0].predicted_us / our_us)
            if len(row.trials) > 1:
                summary.untuned.values.append(min(trial.us or our_us for trial in row.trials) / our_us)
    summary.worst = [(-ratio, row) for ratio, _, row in sorted(least, reverse=True)]
    return summary
