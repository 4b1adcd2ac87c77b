"""The runs of `tilewright bench` that the page shows, read back from a results file."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, NamedTuple

from tilewright.commands.bench.environment import Environment
from tilewright.commands.bench.projection import Projection
from tilewright.commands.bench.results import FORMAT, FORMAT_VERSION, Figure, Row, SuiteResult, Timing
from tilewright.commands.bench.runner import for_card
from tilewright.commands.bench.suites import SUITES, Suite, Survey, random_suite
from tilewright.storage.files import open_text

RANDOM, ALIGNED_RANDOM, PORTABLE = "random --seed 1", "random --multiple-of 8", "large --backend triton"
_SHOWN: dict[str, tuple[Suite, str]] = {
    **{name: (suite, "hopper") for name, suite in SUITES.items() if name not in ("random", "demo")},
    RANDOM: (random_suite(seed=1), "hopper"),
    ALIGNED_RANDOM: (random_suite(multiple_of=8), "hopper"),
    PORTABLE: (SUITES["large"], "triton"),
}
"""The suite and the backend, by the words that follow `tilewright bench`."""


class Run(NamedTuple):
    command: str
    environment: Environment
    result: SuiteResult


def read_runs(path: Path, pass_over: Callable[[str], None]) -> Iterator[Run]:
    """A run is known by its cases and backend, so that one with other options never replaces its figures."""
    with open_text(path) as file:
        document = json.load(file)
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError("it holds no results")
    if document["version"] != FORMAT_VERSION:
        raise ValueError(f"it has version {document['version']!r:.20}, and this release reads up to {FORMAT_VERSION}")
    environment = Environment(**_fields_of(Environment, document["environment"]))
    for found in document["suites"]:
        if not found["complete"] or found["errors"] or any(row["errors"] for row in found["rows"]):
            pass_over(f"suite {found['name']!r} failed or was cut short")
            continue
        for command, (suite, backend) in _SHOWN.items():
            cases = _cases(for_card(suite, environment.sms))
            if (suite.name, backend) == (found["name"], document["backend"]) and _ran(cases, found["rows"]):
                yield Run(command, environment, _result(found, cases))
                break
        else:
            pass_over(f"suite {found['name']!r} is not on the page with these cases and this backend")


def _cases(suite: Suite) -> Sequence[Any]:
    return () if isinstance(suite, Survey) else suite.cases


def _ran(cases: Sequence[Any], rows: Sequence[Any]) -> bool:
    """An older file may lack some of a case's fields."""
    stored = json.loads(json.dumps([asdict(case) for case in cases]))
    return len(rows) == len(cases) and all(case | row["case"] == case for case, row in zip(stored, rows, strict=True))


def _result(found: Any, cases: Sequence[Any]) -> SuiteResult:
    rows = [
        Row(case, {name: _timing(each) for name, each in row["timings"].items()})
        for case, row in zip(cases, found["rows"], strict=True)
    ]
    figures = [Figure(each["name"], each["value"], each["unit"]) for each in found["figures"]]
    projections = [_projection(each) for each in found.get("projections", ())]
    return SuiteResult(found["name"], found["description"], rows, figures, projections=projections)


def _timing(found: Any) -> Timing:
    timing = Timing(**_fields_of(Timing, found))
    for us in (timing.us, timing.sustained_us or timing.us):
        if type(us) not in (int, float) or not 0 < us < math.inf:
            raise ValueError(f"its time of {us!r:.20} is not a positive number")
    return timing


def _projection(found: Any) -> Projection:
    by_rate = {int(rate): us for rate, us in found["projected_us"].items()}
    return Projection(**_fields_of(Projection, found | {"projected_us": by_rate}))


def _fields_of(kind: Any, found: Any) -> dict[str, Any]:
    """A later release may add keys."""
    return {field.name: found[field.name] for field in fields(kind) if field.name in found}
