"""The tuner's rankings as JSON and as CSV. Both are shape files too."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import Any

from tilewright.shapes.files import columns_of, table_of
from tilewright.storage.files import FileKind
from tilewright.tuning.ranking import Ranking

FORMAT, VERSION = "tilewright-tuning", 1
_COLUMNS = (
    *("rank", "us", "error_us", "tflops", "speedup", "within_noise", "untuned", "predicted_us", "description", "plan"),
    *("torch", "torch_us", "failure", "version"),
)
JSON_FILE = FileKind.of_json("the rankings of `tune` as JSON", FORMAT, VERSION)
CSV_FILE = FileKind.starting_with("the rankings of `tune` as CSV", rf"[\w,]+,{','.join(_COLUMNS)}\r?\n".encode())


def as_json(rankings: Sequence[Ranking], top: int, environment: dict[str, Any]) -> str:
    shapes = [
        {
            **ranking.shape.fields(),
            **_about_torch(ranking),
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
        common = ranking.shape.fields() | _about_torch(ranking) | {"version": VERSION}
        rows += [common | entry | {"plan": json.dumps(entry["plan"])} for entry in _ranked(ranking, top)]
        rows += [common | {"description": name, "failure": reason} for name, reason in ranking.failures]
    return table_of(rows, [*columns_of(ranking.shape for ranking in rankings), *_COLUMNS])


def _about_torch(ranking: Ranking) -> dict[str, Any]:
    return {"torch": ranking.baseline, "torch_us": _rounded(ranking.baseline_time and ranking.baseline_time.us)}


def _ranked(ranking: Ranking, top: int) -> Iterator[dict[str, Any]]:
    for rank, entry in ranking.reported(top).items():
        yield {
            "rank": rank,
            "us": _rounded(entry.time.us),
            "error_us": _rounded(entry.time.error_us),
            "tflops": _rounded(ranking.tflops(entry)),
            "speedup": _rounded(ranking.speedup(entry)),
            "within_noise": ranking.is_tied(entry),
            "untuned": entry.is_untuned,
            "predicted_us": _rounded(entry.predicted_us),
            "description": entry.name,
            "plan": entry.choice,
        }


def _rounded(value: float | None) -> float | None:
    return None if value is None else float(f"{value:.5g}")
