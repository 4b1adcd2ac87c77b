"""A plan: one way to run a problem, and the reasons for choosing it."""

from __future__ import annotations

import json
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple

from tilewright.problem import Device, Problem


class Tile(NamedTuple):
    """Rows of `a`, columns of `b`, and the depth of one K step."""

    m: int
    n: int
    k: int

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k}"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


_CHOICES = ("backend", "tile", "schedule", "ctas", "stages", "warps", "swapped", "splits", "band", "repack")


@dataclass(frozen=True)
class Plan:
    """How a product runs. `tw.explain` makes one, `str(plan)` gives the reasons, and `schedule=plan` pins it."""

    backend: str
    tile: Tile | None
    """None when torch runs the product."""
    schedule: str
    ctas: int
    _: KW_ONLY
    predicted_us: float = field(default=0.0, compare=False)
    source: str = field(default="model", compare=False)
    stages: int = 0
    warps: int = 0
    """The warps that multiply."""
    swapped: bool = False
    """The tensor cores compute the transposed tile, so that a few rows of `a` are not padded to 64."""
    splits: int = 1
    band: int = 1
    """Tiles are walked in bands of this many tile rows."""
    repack: tuple[str, ...] = ()
    """The operands, of `a` and `b`, that are first copied to aligned scratch memory."""
    problem: Problem | None = field(default=None, compare=False, repr=False)
    device: Device | None = field(default=None, compare=False, repr=False)
    _form: Any = field(default=None, compare=False, repr=False)
    """A grouped call's form, which selects a kernel by more than the problem tells: lists and indices."""
    reasons: tuple[str, ...] = field(default=(), compare=False, repr=False)
    runners_up: tuple[Plan, ...] = field(default=(), compare=False, repr=False)
    _text: str = field(init=False, compare=False, repr=False)
    """The choices as one string, which an operator's schema can carry and Dynamo can read."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "_text", json.dumps([getattr(self, name) for name in _CHOICES]))

    @staticmethod
    def _from_text(text: str) -> Plan:
        choices = dict(zip(_CHOICES, json.loads(text), strict=True))
        choices.update(tile=choices["tile"] and Tile(*choices["tile"]), repack=tuple(choices["repack"]))
        return Plan(**choices)

    @property
    def summary(self) -> str:
        """The choices on one line."""
        if self.tile is None:
            return self.backend
        schedule = f"{self.schedule} ×{self.splits}" if self.splits > 1 else self.schedule
        ctas = counted(self.ctas, "CTA")
        repack = f", repack {' and '.join(self.repack)}" if self.repack else ""
        gather = ", gather a" if self.problem and self.problem.groups and self.problem.groups.gathered else ""
        return f"{self.backend} {self.tile}{' swapped' * self.swapped} {schedule} on {ctas}{repack}{gather}"

    def __str__(self) -> str:
        lines = [f"{self.problem} on {self.device.name}"] if self.problem and self.device else []
        lines.append(f"plan: {self.summary}; predicted {self.predicted_us:.1f} us ({self.source})")
        lines += [f"  - {reason}" for reason in self.reasons]
        if self.runners_up:
            lines.append("runners-up:")
            lines += [f"  {other.predicted_us:9.1f} us  {other.summary}" for other in self.runners_up]
        return "\n".join(lines)


class Request(NamedTuple):
    """What the caller asked of the planner."""

    sms: int | None = None
    schedule: str | Plan = "auto"
    batch_invariant: bool = False
    backend: str = "auto"

    @property
    def named_backend(self) -> str:
        return self.schedule.backend if isinstance(self.schedule, Plan) else self.backend
