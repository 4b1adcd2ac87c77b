"""What tuning one problem found, whether it is a dense, a grouped or a collective one."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

from tilewright.shapes import Shape

_LEAST_NOISE = 0.01
"""Runs of one kernel differ by about this share, however well the rounds of one run agree."""
_STANDARD_ERRORS = 2
_MEDIAN_ERROR_PER_DEVIATION = 1.253 * 1.483
"""Of normal samples: the standard error of their median, over their median absolute deviation and √(1/n)."""


class Time(NamedTuple):
    us: float
    error_us: float = 0.0

    @staticmethod
    def of(samples_us: Sequence[float]) -> Time:
        median = statistics.median(samples_us)
        deviation = statistics.median(abs(sample - median) for sample in samples_us)
        return Time(median, _MEDIAN_ERROR_PER_DEVIATION * deviation / math.sqrt(len(samples_us)))

    def is_within_noise_of(self, other: Time) -> bool:
        noise = max(_STANDARD_ERRORS * math.hypot(self.error_us, other.error_us), _LEAST_NOISE * other.us)
        return abs(self.us - other.us) <= noise


class Entry(NamedTuple):
    """A candidate that passed its check."""

    name: str
    choice: dict[str, Any]
    """As JSON: `Plan.to_dict()`, or a collective's route."""
    time: Time
    predicted_us: float | None = None
    is_untuned: bool = False
    """It is what runs with no record."""


class Failure(NamedTuple):
    name: str
    reason: str


class Ranking(NamedTuple):
    shape: Shape
    flops: int
    entries: tuple[Entry, ...]
    """The fastest first."""
    baseline: str
    """What torch ran."""
    baseline_time: Time | None
    tried: int
    failures: tuple[Failure, ...] = ()
    notes: tuple[str, ...] = ()
    saved: bool = False
    """Later processes will find its record."""

    def reported(self, top: int) -> dict[int, Entry]:
        """By rank. Beside the top there is always the untuned plan, and after a winning torch the best of ours."""
        top = max(top, 2) if self.entries and self.entries[0].choice == {"backend": "torch"} else top
        return {rank: entry for rank, entry in enumerate(self.entries, 1) if rank <= top or entry.is_untuned}

    def tflops(self, entry: Entry) -> float:
        return self.flops / entry.time.us / 1e6

    def speedup(self, entry: Entry) -> float | None:
        return None if self.baseline_time is None else self.baseline_time.us / entry.time.us

    def is_tied(self, entry: Entry) -> bool:
        """It is not the winner, but as good as far as the timings can tell."""
        return entry is not self.entries[0] and entry.time.is_within_noise_of(self.entries[0].time)
