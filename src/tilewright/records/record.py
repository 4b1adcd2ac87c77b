"""One record, and its form as JSON."""

from __future__ import annotations

import functools
import hashlib
import importlib
import json
from datetime import datetime, timezone
from typing import Any, NamedTuple

import torch

FORMAT, VERSION = "tilewright-record", 1
MALFORMED = (ValueError, TypeError, KeyError, OverflowError, RecursionError)
"""What reading a record that is not ours may raise."""


class Record(NamedTuple):
    kind: str
    key: dict[str, Any]
    value: dict[str, Any]
    versions: dict[str, str]
    date: str

    @staticmethod
    def new(kind: str, key: dict[str, Any], value: dict[str, Any]) -> Record:
        return Record(kind, key, value, versions(), datetime.now(timezone.utc).isoformat(timespec="seconds"))

    @staticmethod
    def from_json(found: Any) -> Record:
        if not isinstance(found, dict) or found.get("format") != FORMAT:
            raise ValueError("it is not a record of tilewright's")
        if found.get("version") != VERSION:
            raise ValueError(f"it has version {found.get('version')!r:.20}, and this release reads up to {VERSION}")
        for name, form in zip(Record._fields, (str, dict, dict, dict, str), strict=True):
            if not isinstance(found.get(name), form):
                raise ValueError(f"its {name!r} is missing or malformed")
        return Record._make(found[name] for name in Record._fields)

    def to_json(self) -> dict[str, Any]:
        return {"format": FORMAT, "version": VERSION, **self._asdict()}

    @property
    def name(self) -> str:
        return name_of(self.kind, self.key)

    @property
    def staleness(self) -> str | None:
        """Why its timings and checks say nothing of the kernels that would run now; None if they do."""
        return staleness_of(self.versions)


def staleness_of(timed_with: dict[str, str]) -> str | None:
    for package, now in versions().items():
        then = str(timed_with.get(package, "none"))
        if minor_release(then) != minor_release(now):
            return f"it was timed with {package} {then:.40}, and this is {now}"
    return None


def minor_release(version: object) -> str:
    return ".".join(str(version).split(".")[:2])


def name_of(kind: str, key: dict[str, Any]) -> str:
    return f"{kind}-{hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:32]}.json"


@functools.cache
def versions() -> dict[str, str]:
    """Of the packages that make the kernels."""
    try:
        triton = importlib.import_module("triton").__version__
    except ImportError:
        triton = "none"
    return {"torch": str(torch.__version__), "triton": triton}


def fault_of(error: BaseException) -> str:
    """One of `MALFORMED`, in words, and without any cure."""
    if isinstance(error, (json.JSONDecodeError, UnicodeError, RecursionError)):
        return "it is damaged"
    return f"it lacks {error}" if isinstance(error, KeyError) else str(error).partition(";")[0]
