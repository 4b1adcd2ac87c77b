"""What a benchmark run found, and the JSON that stores it."""

from __future__ import annotations

import json
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from tilewright.commands.bench.candidates import Role
from tilewright.commands.bench.cases import AnyCase
from tilewright.commands.bench.environment import Environment
from tilewright.commands.bench.models.cases import ModelCase
from tilewright.commands.bench.projection import Projection
from tilewright.storage.files import FileKind

FORMAT = "tilewright-bench"
FORMAT_VERSION = 1
"""Raised when a key is removed or changes meaning. Adding a key does not raise it."""
RESULTS_FILE = FileKind.of_json("the results of `bench`", FORMAT, FORMAT_VERSION)
ALL_PARTS = "all budgets"
"""The summary of every contender whose role is `part`."""


@dataclass(frozen=True)
class Timing:
    role: Role
    us: float
    plan: str | None = None
    predicted_us: float | None = None
    peak_bytes: int | None = None
    """The most memory that a call allocates at once, its results included."""
    weight_gb_s: float | None = None
    """The size of the weights in use, over the call's time."""
    sms: int | None = None
    """The `sms` that our call was given."""
    products: dict[str, str] | None = None
    """In a whole model, the plan of each distinct product that was switched to tilewright."""
    sustained_us: float | None = None
    """Over seconds of calls back to back, where `us` is of short bursts."""


@dataclass
class Row:
    """One case. A contender that failed has an error and no timing."""

    case: AnyCase | ModelCase
    timings: dict[str, Timing] = field(default_factory=dict)
    errors: list[str] = field(default_factory=list)
    eager: bool = False
    """No graph was used, since the baseline or ours could not be captured."""

    @property
    def ratios(self) -> dict[str, float]:
        """Above 1, tilewright is the faster. Keyed by every contender that is not a baseline.

        A part's is its speed for each SM over that of ours.
        """
        baseline_us = min((each.us for each in self.timings.values() if each.role == "baseline"), default=None)
        ours = self.timings.get("ours")
        ratios = {}
        for name, timing in self.timings.items():
            if timing.role in ("ours", "extra") and baseline_us is not None:
                ratios[name] = baseline_us / timing.us
            elif timing.role == "reference" and ours is not None:
                ratios[name] = timing.us / ours.us
            elif timing.role == "part" and timing.sms and ours is not None and ours.sms:
                ratios[name] = (ours.us * ours.sms) / (timing.us * timing.sms)
        return ratios

    @property
    def sustained(self) -> Row:
        """The same race by its sustained times, if it has any."""
        timings = {
            name: Timing(each.role, each.sustained_us, sms=each.sms)
            for name, each in self.timings.items()
            if each.sustained_us
        }
        return Row(self.case, timings)


class Figure(NamedTuple):
    """A measurement that is not a race between kernels."""

    name: str
    value: float
    unit: str
    detail: str = ""


class Summary(NamedTuple):
    geomean: float
    worst: float
    worst_case: str
    cases: int

    @staticmethod
    def of(values: Sequence[tuple[float, str]]) -> Summary:
        """Each value comes with the name of its case, and the least is the worst."""
        return Summary(statistics.geometric_mean(value for value, _ in values), *min(values), len(values))


def summarise(rows: Sequence[Row]) -> dict[str, Summary]:
    columns: dict[str, list[tuple[float, str]]] = {}
    parts = []
    for row in rows:
        for name, ratio in row.ratios.items():
            columns.setdefault(name, []).append((ratio, str(row.case)))
            if row.timings[name].role == "part":
                parts.append((ratio, f"{row.case} on {name}"))
    if parts:
        columns[ALL_PARTS] = parts
    return {name: Summary.of(column) for name, column in columns.items()}


def families(rows: Sequence[Row]) -> dict[str, list[Row]]:
    names = dict.fromkeys(row.case.family for row in rows if row.case.family)
    return {name: [row for row in rows if row.case.family == name] for name in names}


@dataclass
class SuiteResult:
    name: str
    description: str
    rows: list[Row] = field(default_factory=list)
    figures: list[Figure] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    """Failures that belong to no row."""
    complete: bool = False
    family_descriptions: dict[str, str] = field(default_factory=dict)
    """If there are any, the families measure different things, and a summary of them all means little."""
    projections: list[Projection] = field(default_factory=list)

    @property
    def failures(self) -> list[str]:
        return [f"{row.case}: {error}" for row in self.rows for error in row.errors] + self.errors

    @property
    def summaries(self) -> dict[str, Summary]:
        return summarise(self.rows)


@dataclass
class Report:
    environment: Environment
    backend: str
    suites: list[SuiteResult] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return all(suite.complete and not suite.failures for suite in self.suites)

    @property
    def is_complete(self) -> bool:
        """Whether every suite ran to its end, and every case has a time."""
        return all(suite.complete and all(row.timings for row in suite.rows) for suite in self.suites)

    def as_json(self) -> str:
        document = {
            "format": FORMAT,
            "version": FORMAT_VERSION,
            "environment": asdict(self.environment),
            "backend": self.backend,
            "suites": [_suite_json(suite) for suite in self.suites],
        }
        return json.dumps(document, indent=1) + "\n"


def _suite_json(suite: SuiteResult) -> dict[str, Any]:
    return asdict(suite) | {
        "rows": [_row_json(row) for row in suite.rows],
        "figures": [figure._asdict() for figure in suite.figures],
        "summary": _summary_json(suite.rows),
        "sustained_summary": _summary_json([row.sustained for row in suite.rows]),
        "family_summaries": {family: _summary_json(rows) for family, rows in families(suite.rows).items()},
    }


def _row_json(row: Row) -> dict[str, Any]:
    ratios = {"ratios": row.ratios, "sustained_ratios": row.sustained.ratios}
    return asdict(row) | {"label": str(row.case), "family": row.case.family} | ratios


def _summary_json(rows: Sequence[Row]) -> dict[str, Any]:
    return {name: summary._asdict() for name, summary in summarise(rows).items()}
