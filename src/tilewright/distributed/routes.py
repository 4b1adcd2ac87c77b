"""The ways in which a call can run, and their forms as a code and as JSON."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

from tilewright.spec.plan import Tile

_MOST_CHUNKS, _MOST_SPARE_SMS = 63, 255
_FUSED_CODES = (_MOST_CHUNKS + 1) * (_MOST_SPARE_SMS + 1)
"""The first of them. A tile's sides follow as three digits."""
_SIDE_UNIT, _SIDE_BASE = 32, 16


class Route(NamedTuple):
    kind: Literal["whole", "pipelined", "fused"]
    chunks: int = 1
    spare_sms: int = 0
    """The SMs that the products leave to the collectives beside them."""
    tile: Tile | None = None
    """The fused kernel's, or None for the cost model's choice."""

    @property
    def is_fused(self) -> bool:
        return self.kind == "fused"

    @property
    def code(self) -> int:
        """The whole route as one number, which fits a post's payload."""
        if not self.is_fused:
            return self.spare_sms * (_MOST_CHUNKS + 1) + self.chunks
        return _FUSED_CODES + sum(side // _SIDE_UNIT * _SIDE_BASE**digit for digit, side in enumerate(self.tile or ()))

    @staticmethod
    def of_code(code: int) -> Route:
        if code < _FUSED_CODES:
            spare_sms, chunks = divmod(code, _MOST_CHUNKS + 1)
            return WHOLE if chunks == 1 else pipelined(chunks, spare_sms)
        sides = [(code - _FUSED_CODES) // _SIDE_BASE**digit % _SIDE_BASE * _SIDE_UNIT for digit in range(3)]
        return fused_with(Tile(*sides)) if any(sides) else FUSED

    def to_json(self) -> dict[str, Any]:
        if self.kind == "pipelined":
            return {"kind": self.kind, "chunks": self.chunks, "spare_sms": self.spare_sms}
        return {"kind": self.kind} | ({"tile": list(self.tile)} if self.tile else {})

    @staticmethod
    def from_json(found: Any) -> Route:
        """Read a stored route. Raises ValueError for what `to_json` cannot have given."""
        match found:
            case {"kind": "whole", **rest} if not rest:
                return WHOLE
            case {"kind": "pipelined", "chunks": int(chunks), "spare_sms": int(spare_sms), **rest} if not rest:
                return pipelined(chunks, spare_sms)
            case {"kind": "fused", "tile": [int(m), int(n), int(k)], **rest} if not rest:
                return fused_with(Tile(m, n, k))
        raise ValueError(f"its route, {found!r:.200}, is not one that this release knows")

    def __str__(self) -> str:
        if self.kind != "pipelined":
            return self.kind + (f" with {self.tile} tiles" if self.tile else "")
        return f"pipelined in {self.chunks} chunks" + (f", {self.spare_sms} SMs left free" if self.spare_sms else "")


WHOLE, FUSED = Route("whole"), Route("fused")


def pipelined(chunks: int, spare_sms: int = 0) -> Route:
    if not 1 < chunks <= _MOST_CHUNKS:
        raise ValueError(f"chunks={chunks} cannot be pipelined; pass a count from 2 to {_MOST_CHUNKS}")
    if not 0 <= spare_sms <= _MOST_SPARE_SMS:
        raise ValueError(f"spare_sms={spare_sms} cannot be left free; pass a count from 0 to {_MOST_SPARE_SMS}")
    return Route("pipelined", chunks, spare_sms)


def fused_with(tile: Tile) -> Route:
    sides = range(_SIDE_UNIT, _SIDE_UNIT * _SIDE_BASE, _SIDE_UNIT)
    if not all(side in sides for side in tile):
        raise ValueError(f"tile={tile} cannot be fused; pass sides that are multiples of {sides[0]} up to {sides[-1]}")
    return Route("fused", tile=tile)


class Choice(NamedTuple):
    """The routes of `method="auto"` and of `method="unfused"`."""

    best: Route
    unfused: Route
