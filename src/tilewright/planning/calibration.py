"""Records of the cost model's constants, refitted for one card."""

from __future__ import annotations

from typing import Any

from tilewright.planning.coefficients import BUILT_IN, Model
from tilewright.planning.tuned import card_key
from tilewright.spec.problem import Device
from tilewright.storage.record import Record
from tilewright.storage.store import RecordKind

WIDEST_CHANGE = 100
"""A constant that is further than this factor from the built-in one is no fit's."""
_WIDEST_STORED = 10 * WIDEST_CHANGE
"""A record may come from a release whose built-in constants were others."""


def _parse(value: dict[str, Any]) -> Model:
    """A constant that the record lacks keeps its built-in value, and one that this release lacks is passed over."""
    parts = {}
    for name, built_in in BUILT_IN._asdict().items():
        given = dict(value["constants"][name])
        known = {field: usual for field, usual in built_in._asdict().items() if field in given}
        parts[name] = built_in._replace(**{field: _checked(field, given[field], known[field]) for field in known})
    return Model(**parts)


def _checked(field: str, given: Any, usual: Any) -> Any:
    if isinstance(usual, tuple):
        return tuple(_checked(field, *pair) for pair in zip(given, usual, strict=True))
    if not usual / _WIDEST_STORED <= given <= usual * _WIDEST_STORED:
        raise ValueError(f"its {field} of {given!r:.40} is out of range")
    return float(given)


def _describe(record: Record) -> tuple[str, str]:
    _parse(record.value)
    return "the cost model", f"fitted to {int(record.value['shapes'])} shapes"


CALIBRATIONS = RecordKind("calibration", _parse, _describe)


def model_for(device: Device) -> Model:
    return CALIBRATIONS.load({"card": card_key(device)}) or BUILT_IN


def save(device: Device, model: Model, shapes: int) -> bool:
    constants = {name: part._asdict() for name, part in model._asdict().items()}
    return CALIBRATIONS.save({"card": card_key(device)}, {"constants": constants, "shapes": shapes})
