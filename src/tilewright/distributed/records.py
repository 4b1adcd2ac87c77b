"""Records of tuned routes. Only a group's rank 0 reads or writes them."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Mapping
from typing import Any

import torch

from tilewright.distributed.routes import WHOLE, Choice, Route
from tilewright.distributed.subjects import Subject
from tilewright.planning import tuned
from tilewright.shapes.fields import from_fields
from tilewright.spec.plan import counted
from tilewright.storage import store
from tilewright.storage.record import MALFORMED, Record
from tilewright.storage.store import RecordKind, RecordWarning

_UNTUNED = Choice(WHOLE, WHOLE)
_MOST_SUBJECTS = 4096
_has_saved = False
"""If so there is a record, even if the folder has refused it."""


def _parse(value: dict[str, Any]) -> Choice:
    choice = Choice._make(Route.from_json(value[name]["route"]) for name in Choice._fields)
    if choice.unfused.is_fused:
        raise ValueError("its unfused route is fused")
    return choice


def _describe(record: Record) -> tuple[str, str]:
    group = record.key["group"]
    members = f"{group['backend']} on {counted(group['hosts'], 'host')}, devices {group['devices']}"
    return (
        f"{from_fields(record.key['shape'])} ({members})",
        f"{_parse(record.value).best}: {float(record.value['best']['us']):.1f} us",
    )


ROUTES = RecordKind("route", _parse, _describe)


class GroupRecords:
    """Rank 0's view of the records of one group. It looks for each once, until this process changes any."""

    def __init__(self) -> None:
        self.topologies: dict[torch.device, dict[str, Any]] = {}
        """By this rank's device. A group is surveyed only once there is a record that might be its own."""
        self._found: dict[Subject, Choice] = {}
        self._generation, self._may_exist = -1, False

    def may_exist(self) -> bool:
        if self._generation != store.generation:
            self._generation, self._found = store.generation, {}
            self._may_exist = _has_saved or _folder_has_any()
        return self._may_exist

    def find(self, subject: Subject) -> Choice:
        """Its group has been surveyed."""
        choice = self._found.get(subject)
        if choice is None:
            if len(self._found) >= _MOST_SUBJECTS:
                self._found.clear()
            choice = self._found[subject] = ROUTES.load(self._key_of(subject)) or _UNTUNED
        return choice

    def stop_fusing(self, subject: Subject, obstacle: str) -> None:
        """Or every such call would try again. The stored record stays."""
        best, unfused = self.find(subject)
        if best.is_fused:
            self._found[subject] = Choice(unfused, unfused)
            text = f"{subject.shape()} was tuned to run {best}, which cannot run: {obstacle}"
            warnings.warn(f"{text}; this group runs it {unfused} until it is tuned again", RecordWarning, 2)

    def save(self, subject: Subject, choice: Choice, us: Mapping[Route, float], tried_fused: bool) -> bool:
        """Whether later processes will find it."""
        global _has_saved
        if subject.is_empty:
            return False
        key, _has_saved = self._key_of(subject), True
        value = {
            name: {"route": route.to_json(), "us": round(us[route], 1)} for name, route in choice._asdict().items()
        }
        if not tried_fused:  # so this tuning says nothing against an earlier one that did
            with contextlib.suppress(*MALFORMED):
                earlier = store.read(ROUTES.path(key))
                if not earlier.staleness and _parse(earlier.value).best.is_fused:
                    value["best"] = earlier.value["best"]
        return ROUTES.save(key, value)

    def _key_of(self, subject: Subject) -> dict[str, Any]:
        return {
            "card": tuned.card_key(subject.device),
            "shape": subject.shape().fields(),
            "group": self.topologies[subject.place],
        }


def _folder_has_any() -> bool:
    try:
        return any(store.folder().glob(f"{ROUTES.name}-*.json"))
    except OSError:
        return False
