"""What a benchmark run found, and the JSON that stores it."""

from __future__ import annotations

import json
import math
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple

from tilewright.commands.bench.cases import AnyCase
from tilewright.commands.bench.environment import Environment
from tilewright.commands.bench.models.cases import ModelCase
from tilewright.commands.bench.projection import Projection
from tilewright.measure.results import BACK_TO_BACK, Measurement, method_from_json
from tilewright.storage.files import FileKind, open_text

FORMAT = "tilewright-bench"
FORMAT_VERSION = 1
"""Raised when a key is removed or changes meaning. Adding a key does not raise it."""
RESULTS_FILE = FileKind.of_json("the results of `bench`", FORMAT, FORMAT_VERSION)
_TIMING_KEYS = ("role", "us", "plan", "predicted_us", "peak_bytes", "weight_gb_s", "sms", "products", "sustained_us")
ALL_PARTS = "all budgets"
"""The summary of every candidate whose role is `part`."""
OVER_PEER = {"ours over peer": "ours", "auto over peer": "auto"}
"""The ratios to the fastest peer, each with the candidate that it is of."""
GEMM, COLLECTIVE, LATENCY, PAIR = "gemm", "collective", "latency", "pair"
AUTO, PIPELINED, FUSED_WAY, NO_LINK, TORCH_FUSED = "ours", "pipelined", "fused", "fused without link", "torch fused"


@dataclass
class Row:
    """The race of one case. A candidate that failed has an error and no timing."""

    case: AnyCase | ModelCase
    timings: dict[str, Measurement] = field(default_factory=dict)
    errors: list[str] = field(default_factory=list)
    eager: bool = False
    """No graph was used, since the baseline or ours could not be captured."""
    floor_us: float | None = None
    """For a whole layer, the least time that the card's memory and tensor cores allow."""

    @property
    def ratios(self) -> dict[str, float]:
        """The speedup of each candidate that is not a baseline. Above 1, tilewright is the faster.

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
                ratios[name] = (ours.alone_us * ours.sms) / (timing.alone_us * timing.sms)
        if peer := self.fastest_peer:
            timed = {ratio: self.timings[name] for ratio, name in OVER_PEER.items() if name in self.timings}
            ratios |= {ratio: self.timings[peer].us / timing.us for ratio, timing in timed.items()}
        return ratios

    @property
    def fastest_peer(self) -> str | None:
        peers = {name: each.us for name, each in self.timings.items() if each.role == "peer"}
        return min(peers, key=peers.__getitem__, default=None)

    @property
    def by_library(self) -> dict[str, Measurement]:
        """Each peer's fastest way. Its ways have names such as `DeepGEMM` and `DeepGEMM+PDL`."""
        slowest_first = sorted(self.timings.items(), key=lambda item: -item[1].us)
        return {name.partition("+")[0]: each for name, each in slowest_first if each.role == "peer"}

    @property
    def share_of_floor(self) -> float | None:
        return self.floor_us / self.timings["ours"].alone_us if self.floor_us and "ours" in self.timings else None

    def peak_over(self, name: str) -> float | None:
        """Our peak memory over that of the named candidate."""
        ours, theirs = (each in self.timings and self.timings[each].peak_bytes for each in ("ours", name))
        return ours / theirs if ours and theirs else None

    @property
    def cost(self) -> float | None:
        """Our time over the fastest baseline's."""
        return 1 / self.ratios["ours"] if "ours" in self.ratios else None

    @property
    def tflops(self) -> float | None:
        ours = self.timings.get("ours")
        return None if ours is None or isinstance(self.case, ModelCase) else self.case.flops / ours.alone_us / 1e6

    @property
    def gb_s(self) -> float | None:
        """The bytes that must move, over our call's own time."""
        ours = self.timings.get("ours")
        return None if ours is None or isinstance(self.case, ModelCase) else self.case.bytes_moved / ours.alone_us / 1e3

    @property
    def lead_in_us(self) -> float:
        return max((each.lead_in_us for each in self.timings.values()), default=0.0)

    @property
    def sustained(self) -> Row:
        """The same race by its sustained times, if it has any."""
        timings = {
            name: Measurement(each.role, each.sustained_us, sms=each.sms, lead_in_us=each.lead_in_us)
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
    """One ratio over a suite's cases."""

    geomean: float
    worst: float
    worst_case: str
    cases: int

    @staticmethod
    def of(values: Sequence[tuple[float, str]]) -> Summary:
        """Sum up values, each of which comes with the name of its case. The least is the worst."""
        return Summary(statistics.geometric_mean(value for value, _ in values), *min(values), len(values))


def summarise(rows: Sequence[Row]) -> dict[str, Summary]:
    columns: dict[str, list[tuple[float, str]]] = {}
    parts = []
    for row in rows:
        for name, ratio in row.ratios.items():
            columns.setdefault(name, []).append((ratio, str(row.case)))
            if name in row.timings and row.timings[name].role == "part":
                parts.append((ratio, f"{row.case} on {name}"))
    if parts:
        columns[ALL_PARTS] = parts
    return {name: Summary.of(column) for name, column in columns.items()}


def fastest_peers(rows: Sequence[Row]) -> str:
    """The peers that were the fastest in some row."""
    return " or ".join(sorted({row.fastest_peer for row in rows if row.fastest_peer}))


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
    method: str | None = None
    """One of `METHODS`; None for a suite that times whole models or the host."""

    @property
    def failures(self) -> list[str]:
        return [f"{row.case}: {error}" for row in self.rows for error in row.errors] + self.errors

    @property
    def summaries(self) -> dict[str, Summary]:
        return summarise(self.rows)


@dataclass
class Report:
    """All that one run of `tilewright bench` found."""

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
    timings = {name: {key: getattr(each, key) for key in _TIMING_KEYS} for name, each in row.timings.items()}
    ratios = {"ratios": row.ratios, "sustained_ratios": row.sustained.ratios, "fastest_peer": row.fastest_peer}
    about = {"label": str(row.case), "family": row.case.family, "lead_in_us": row.lead_in_us}
    return asdict(row) | about | {"timings": timings} | ratios


def _summary_json(rows: Sequence[Row]) -> dict[str, Any]:
    return {name: summary._asdict() for name, summary in summarise(rows).items()}


@dataclass
class NodeRow(Row):
    """The race of one case of the suite `collective`, which all ranks run."""

    eager: bool = True
    obstacles: dict[str, str] = field(default_factory=dict)
    """Why a candidate cannot run, which is no error."""
    link_gb_s: float | None = None
    """What each rank sends in the collective alone, over its time."""
    hidden_share: float | None = None
    kept: str | None = None
    """The route that `tune`'s rule picks from these times."""
    limit: str | None = None


@dataclass
class NodeResult(SuiteResult):
    method: str | None = BACK_TO_BACK
    """No fused kernel starts early, and the host's time for a lead-in would count in these eager calls."""
    ranks: int = 1
    group_backend: str = ""
    caveat: str | None = None


def read_report(path: Path) -> tuple[Environment, str, list[Any]]:
    """A results file's environment, backend, and suites as JSON. Raises one of `MALFORMED`, or OSError."""
    with open_text(path) as file:
        document = json.load(file)
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError("it holds no results")
    if document["version"] != FORMAT_VERSION:
        raise ValueError(f"it has version {document['version']!r:.20}, and this release reads up to {FORMAT_VERSION}")
    return Environment(**fields_of(Environment, document["environment"])), document["backend"], document["suites"]


def suite_from_json(found: Any, cases: Sequence[Any]) -> SuiteResult:
    """A stored suite, whose rows the caller knows to be of these cases."""
    rows = [
        Row(
            case,
            {name: _timing(each, row.get("lead_in_us", 0.0)) for name, each in row["timings"].items()},
            floor_us=row.get("floor_us"),
        )
        for case, row in zip(cases, found["rows"], strict=True)
    ]
    figures = [Figure(each["name"], each["value"], each["unit"]) for each in found["figures"]]
    projections = [_projection(each) for each in found.get("projections", ())]
    method = method_from_json(found) if any(not isinstance(case, ModelCase) for case in cases) else None
    return SuiteResult(found["name"], found["description"], rows, figures, projections=projections, method=method)


def _timing(found: Any, lead_in_us: float) -> Measurement:
    timing = Measurement(**fields_of(Measurement, found | {"lead_in_us": lead_in_us}))
    for us in (timing.us, timing.sustained_us or timing.us, lead_in_us or timing.us):
        if type(us) not in (int, float) or not 0 < us < math.inf:
            raise ValueError(f"its time of {us!r:.20} is not a positive number")
    return timing


def _projection(found: Any) -> Projection:
    by_rate = {int(rate): us for rate, us in found["projected_us"].items()}
    return Projection(**fields_of(Projection, found | {"projected_us": by_rate}))


def fields_of(kind: Any, found: Any) -> dict[str, Any]:
    """The stored values of a dataclass's fields, without any keys that a later release has added."""
    return {field.name: found[field.name] for field in fields(kind) if field.name in found}
