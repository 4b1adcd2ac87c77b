"""One record, and its form as JSON."""

from __future__ import annotations

import functools
import hashlib
import importlib
import json
import re
from datetime import datetime, timezone
from typing import Any, NamedTuple

import torch

FORMAT, VERSION = "tilewright-record", 1
MALFORMED = (ValueError, TypeError, KeyError, OverflowError, RecursionError)
"""What reading a record that is not ours may raise."""
KERNELS = "3+1cef3ce80b6e"
"""The kernels' generation: a count, then a digest of their code, which `test_kernel_generation.py` checks."""
_TIMED_WITH = ("torch", "triton", "kernels")


class Foreign(ValueError):
    """This process cannot read the record, but a later release or another user may."""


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
        if (version := found.get("version")) != VERSION:
            fault = Foreign if isinstance(version, int) and version > VERSION else ValueError
            raise fault(f"it has version {version!r:.20}, and this release reads up to {VERSION}")
        for name, form in zip(Record._fields, (str, dict, dict, dict, str), strict=True):
            if not isinstance(found.get(name), form):
                raise ValueError(f"its {name!r} is missing or malformed")
        return Record._make(found[name] for name in Record._fields)

    def to_json(self) -> dict[str, Any]:
        return {"format": FORMAT, "version": VERSION, **self._asdict()}

    @property
    def names(self) -> tuple[str, str]:
        return names_of(self.kind, self.key, self.versions)

    @property
    def staleness(self) -> str | None:
        """Why its timings and checks say nothing of the kernels that would run now; None if they do."""
        return staleness_of(self.versions)

    @property
    def time(self) -> float:
        """Its date as a timestamp. One that cannot be read counts as older than any."""
        try:
            return datetime.fromisoformat(self.date.replace("Z", "+00:00")).timestamp()
        except ValueError:
            return 0.0

    @property
    def is_of_later_release(self) -> bool:
        return any(_order(self.versions.get(name)) > _order(now) for name, now in versions().items())


def staleness_of(timed_with: dict[str, str]) -> str | None:
    for name, now in versions().items():
        then = str(timed_with.get(name, "none"))
        if minor_release(then) != minor_release(now):
            if name == "kernels":
                return "it was timed with the kernels of another release of tilewright"
            return f"it was timed with {name} {then:.40}, and this is {now}"
    return None


def minor_release(version: object) -> str:
    return ".".join(str(version).split(".")[:2])


def _order(version: object) -> list[int]:
    return [int(number) for number in re.findall("[0-9]{1,9}", minor_release(version).partition("+")[0])]


def names_of(kind: str, key: dict[str, Any], timed_with: dict[str, str] | None = None) -> tuple[str, str]:
    """A record's usual file name, and its spare one, for when the usual one is taken by a record of other releases."""
    timed_with = versions() if timed_with is None else timed_with
    releases = [minor_release(timed_with.get(name, "none")) for name in _TIMED_WITH]
    return _name(kind, key), _name(kind, [key, *releases])


def _name(kind: str, identity: object) -> str:
    return f"{kind}-{hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:32]}.json"


@functools.cache
def versions() -> dict[str, str]:
    """The versions of all that makes the kernels: torch, Triton and our own device code."""
    try:
        triton = importlib.import_module("triton").__version__
    except ImportError:
        triton = "none"
    return dict(zip(_TIMED_WITH, (str(torch.__version__), triton, KERNELS), strict=True))


def fault_of(error: BaseException) -> str:
    """One of `MALFORMED`, in words, and without any cure."""
    if isinstance(error, (json.JSONDecodeError, UnicodeError, RecursionError)):
        return "it is damaged"
    return f"it lacks {error}" if isinstance(error, KeyError) else str(error).partition(";")[0]
