"""The tuner's ranking of one problem's candidates, and rankings as JSON and as CSV. Both are shape files too."""

from __future__ import annotations

import json
import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tilewright.measure.results import AFTER_TORCH, BACK_TO_BACK, Measurement, rounded, without_lead_in
from tilewright.shapes import Shape
from tilewright.shapes.files import columns_of, table_of
from tilewright.storage.files import FileKind

_LEAST_NOISE = 0.01
"""Runs of one kernel differ by about this share, however well the rounds of one run agree."""
_STANDARD_ERRORS = 2
_MEDIAN_ERROR_PER_DEVIATION = 1.253 * 1.483
"""Of normal samples: the standard error of their median, over their median absolute deviation and √(1/n)."""
FORMAT, VERSION = "tilewright-tuning", 1
_COLUMNS = (
    *("rank", "us", "error_us", "tflops", "speedup", "within_noise", "untuned", "predicted_us", "description", "plan"),
    *("torch", "torch_us", "failure", "version"),
)
_LATER_COLUMNS = ("method", "lead_in_us")
"""A file from 0.2 lacks them."""
_HEADER = rf"[\w,]+,{','.join(_COLUMNS)}(,{','.join(_LATER_COLUMNS)})?\r?\n"
JSON_FILE = FileKind.of_json("the rankings of `tune` as JSON", FORMAT, VERSION)
CSV_FILE = FileKind.starting_with("the rankings of `tune` as CSV", _HEADER.encode())


class Time(NamedTuple):
    """A median time, its standard error, and the part of it that is the lead-in's."""

    us: float
    error_us: float = 0.0
    lead_in_us: float = 0.0

    @staticmethod
    def of(samples_us: Sequence[float], lead_in_us: float = 0.0) -> Time:
        median = statistics.median(samples_us)
        deviation = statistics.median(abs(sample - median) for sample in samples_us)
        return Time(median, _MEDIAN_ERROR_PER_DEVIATION * deviation / math.sqrt(len(samples_us)), lead_in_us)

    @property
    def alone_us(self) -> float:
        return without_lead_in(self.us, self.lead_in_us)

    def is_within_noise_of(self, other: Time) -> bool:
        noise = max(_STANDARD_ERRORS * math.hypot(self.error_us, other.error_us), _LEAST_NOISE * other.us)
        return abs(self.us - other.us) <= noise


class Failure(NamedTuple):
    name: str
    reason: str


class Ranking(NamedTuple):
    """What tuning one problem found, whether it is a dense, a grouped or a collective one."""

    shape: Shape
    flops: int
    entries: tuple[Measurement, ...]
    """The candidates that passed their checks, the fastest first."""
    baseline: str
    """What torch ran."""
    baseline_time: Time | None
    tried: int
    failures: tuple[Failure, ...] = ()
    notes: tuple[str, ...] = ()
    saved: bool = False
    """Whether later processes will find its record."""

    @property
    def lead_in_us(self) -> float:
        """0 for a collective and on a CPU, where calls are timed eagerly with nothing between them."""
        timed = self.entries[0] if self.entries else self.baseline_time
        return timed.lead_in_us if timed else 0.0

    @property
    def method(self) -> str | None:
        is_timed = self.entries or self.baseline_time
        return AFTER_TORCH if self.lead_in_us else BACK_TO_BACK if is_timed else None

    def reported(self, top: int) -> dict[int, Measurement]:
        """The entries to show, by rank: the top ones, the untuned plan, and after a winning torch the best of ours."""
        top = max(top, 2) if self.entries and self.entries[0].choice == {"backend": "torch"} else top
        return {rank: entry for rank, entry in enumerate(self.entries, 1) if rank <= top or entry.is_untuned}

    def tflops(self, entry: Measurement) -> float:
        return self.flops / entry.alone_us / 1e6

    def speedup(self, entry: Measurement) -> float | None:
        return None if self.baseline_time is None else self.baseline_time.us / entry.us

    def is_tied(self, entry: Measurement) -> bool:
        """Whether an entry that did not win is as fast as the winner, as far as the timings can tell."""
        best = self.entries[0]
        return entry is not best and Time(entry.us, entry.error_us).is_within_noise_of(Time(best.us, best.error_us))


def as_json(rankings: Sequence[Ranking], top: int, environment: dict[str, Any]) -> str:
    shapes = [
        {
            **ranking.shape.fields(),
            **_about_race(ranking),
            "ranked": list(_ranked(ranking, top)),
            "tried": ranking.tried,
            "failures": [{"description": name, "failure": reason} for name, reason in ranking.failures],
            "notes": list(ranking.notes),
            "saved": ranking.saved,
        }
        for ranking in rankings
    ]
    document = {"format": FORMAT, "version": VERSION, "environment": environment, "shapes": shapes}
    return json.dumps(document, indent=1) + "\n"


def as_csv(rankings: Sequence[Ranking], top: int) -> str:
    """A row for each ranked plan, and one for each failure."""
    rows = []
    for ranking in rankings:
        common = ranking.shape.fields() | _about_race(ranking) | {"version": VERSION}
        rows += [common | entry | {"plan": json.dumps(entry["plan"])} for entry in _ranked(ranking, top)]
        rows += [common | {"description": name, "failure": reason} for name, reason in ranking.failures]
    return table_of(rows, [*columns_of(ranking.shape for ranking in rankings), *_COLUMNS, *_LATER_COLUMNS])


def _about_race(ranking: Ranking) -> dict[str, Any]:
    torch = {"torch": ranking.baseline, "torch_us": rounded(ranking.baseline_time and ranking.baseline_time.us)}
    return torch | {"method": ranking.method, "lead_in_us": rounded(ranking.lead_in_us)}


def _ranked(ranking: Ranking, top: int) -> Iterator[dict[str, Any]]:
    for rank, entry in ranking.reported(top).items():
        yield {
            "rank": rank,
            "us": rounded(entry.us),
            "error_us": rounded(entry.error_us),
            "tflops": rounded(ranking.tflops(entry)),
            "speedup": rounded(ranking.speedup(entry)),
            "within_noise": ranking.is_tied(entry),
            "untuned": entry.is_untuned,
            "predicted_us": rounded(entry.predicted_us),
            "description": entry.plan,
            "plan": entry.choice,
        }
