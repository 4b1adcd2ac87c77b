"""A plan: one way to run a problem, and the reasons for choosing it."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, astuple, dataclass, field
from numbers import Integral
from typing import Any, NamedTuple

from tilewright.spec.problem import MAX_DIMENSION, Device, Problem
from tilewright.spec.schedule_table import SCHEDULES


class Tile(NamedTuple):
    """Rows of `a`, columns of `b`, and the depth of one K step."""

    m: int
    n: int
    k: int

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k}"


@dataclass(frozen=True)
class Grid:
    """A schedule that lays `m` CTAs along the rows of the output, `n` along its columns and `k` along K.

    A CTA takes every `m`-th row of tiles, counted through all groups or batches, and every `n`-th column. `k` above 1
    cuts each tile into slices, which a second kernel sums. No kernel of the call has more than `m * n * k` CTAs.
    """

    m: int
    n: int
    k: int = 1

    def __post_init__(self) -> None:
        for name, count in (("m", self.m), ("n", self.n), ("k", self.k)):
            if isinstance(count, bool) or not isinstance(count, (int, Integral)):
                raise TypeError(f"Grid: {name}={count!r} is not an integer; pass a count of CTAs")
            if count < 1:
                raise ValueError(f"Grid: {name}={count} is not positive; pass a count of CTAs, 1 or more")
            if type(count) is not int:
                object.__setattr__(self, name, int(count))

    def __repr__(self) -> str:
        return f"Grid({self.m}, {self.n}, {self.k})"

    @property
    def ctas(self) -> int:
        return self.m * self.n * self.k


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


IN_ORDER = "in_order"
SHARINGS = (None, IN_ORDER, "a", "b", "ab")
"""The ways in which CTAs share their loads: by chance, by their order, or by multicast."""


def shared_by(sharing: str | None) -> dict[str, Any]:
    """One of the `SHARINGS`, as a plan's fields."""
    return {"multicast": None if sharing == IN_ORDER else sharing, "in_order": sharing == IN_ORDER}


_KERNEL = ("backend", "tile", "warps", "swapped", "ping_pong", "thin")
_CHOICES = (
    "backend",
    "tile",
    "schedule",
    "ctas",
    "stages",
    "warps",
    "swapped",
    "splits",
    "band",
    "repack",
    "ping_pong",
    "thin",
)
_SWITCHES = ("swapped", "ping_pong", "thin", "in_order")
_COUNTS = ("ctas", "stages", "warps", "splits", "band")


def _is_count(value: object) -> bool:
    return type(value) is int and 0 <= value <= MAX_DIMENSION


def _is_three_counts(value: object) -> bool:
    return isinstance(value, (list, tuple)) and len(value) == 3 and all(map(_is_count, value))


_VALIDATORS: dict[str, Callable[[Any], bool]] = {
    "backend": lambda value: value in ("hopper", "triton"),
    "tile": _is_three_counts,
    "schedule": lambda value: value in (*SCHEDULES, "grid"),
    **dict.fromkeys(_COUNTS, _is_count),
    **dict.fromkeys(_SWITCHES, lambda value: isinstance(value, bool)),
    "repack": lambda value: isinstance(value, (list, tuple)) and all(name in ("a", "b") for name in value),
    "multicast": lambda value: value in (None, "a", "b", "ab"),
    "grid": lambda value: value is None or _is_three_counts(value),
    "compiler_options": lambda value: isinstance(value, Mapping) and all(map(_is_count, value.values())),
}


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
    """`model`, or `tuned` for a plan that was timed."""
    measured_us: float | None = field(default=None, compare=False)
    stages: int = 0
    warps: int = 0
    """The warps that multiply."""
    swapped: bool = False
    """The tensor cores compute the transposed tile, so that a few rows of `a` are not padded to 64."""
    ping_pong: bool = False
    """Two warpgroups take whole tiles in turn, so that one's epilogue runs behind the other's products."""
    thin: bool = False
    """The kernel for vectors and other thin products runs, in place of the backend's own."""
    splits: int = 1
    band: int = 1
    """Tiles are walked in bands of this many tile rows: the raster group, or `GROUP_M`."""
    repack: tuple[str, ...] = ()
    """The operands, of `a` and `b`, that are first copied to aligned scratch memory."""
    multicast: str | None = None
    """What a cluster of CTAs loads once for two of them: `a` or `b` in a pair, or `ab` in a square of four. An odd last
    row or column of tiles has the other operand in common."""
    in_order: bool = False
    """The kernel waits for an idle card, where CTAs with neighbouring tiles land on neighbouring SMs. `multicast`
    overrides it."""
    grid: Grid | None = None
    """Under the schedule `grid`, the CTAs along each dimension."""
    compiler_options: tuple[tuple[str, int], ...] = ()
    """On AMD: `waves_per_eu`, `kpack` and `matrix_instr_nonkdim`, where they are not left to Triton."""
    problem: Problem | None = field(default=None, compare=False, repr=False)
    device: Device | None = field(default=None, compare=False, repr=False)
    _form: Any = field(default=None, compare=False, repr=False)
    """A grouped call's form, which selects a kernel by more than the problem tells: lists and indices."""
    reasons: tuple[str, ...] = field(default=(), compare=False, repr=False)
    runners_up: tuple[Plan, ...] = field(default=(), compare=False, repr=False)
    _text: str = field(init=False, compare=False, repr=False)
    """The choices as one string, which an operator's schema can carry and Dynamo can read."""

    def __post_init__(self) -> None:
        if not _VALIDATORS["multicast"](self.multicast):
            raise ValueError(f"Plan: multicast={self.multicast!r:.200} is not known; pass 'a', 'b', 'ab' or None")
        # A cluster's CTAs are neighbours anyway.
        object.__setattr__(self, "in_order", bool(self.in_order) and not self.multicast)
        choices = [getattr(self, name) for name in _CHOICES]
        choices += astuple(self.grid) if self.grid else ()
        choices += [dict(self.compiler_options)] if self.compiler_options else ()
        choices += [self._sharing] if self._sharing else ()
        object.__setattr__(self, "_text", json.dumps(choices))

    @staticmethod
    def _from_text(text: str) -> Plan:
        values = json.loads(text)
        sharing = values.pop() if isinstance(values[-1], str) else None
        options = tuple(values.pop().items()) if isinstance(values[-1], dict) else ()
        choices, grid = dict(zip(_CHOICES, values, strict=False)), values[len(_CHOICES) :]
        choices.update(tile=choices["tile"] and Tile(*choices["tile"]), repack=tuple(choices["repack"]))
        return Plan(**choices, **shared_by(sharing), grid=Grid(*grid) if grid else None, compiler_options=options)

    def to_dict(self) -> dict[str, Any]:
        """The choices as JSON's types, as records and the tuner's reports hold them."""
        if self.tile is None:
            return {"backend": self.backend}
        choices = {name: getattr(self, name) for name in _CHOICES}
        choices.update(tile=list(self.tile), repack=list(self.repack), grid=self.grid and list(astuple(self.grid)))
        choices.update(**shared_by(self._sharing), compiler_options=dict(self.compiler_options))
        return {name: value for name, value in choices.items() if value or name in _COUNTS}

    @staticmethod
    def from_dict(choices: Mapping[str, Any]) -> Plan:
        """The plan that `to_dict` gave. Whether it suits a call is checked when that call pins it."""
        if not isinstance(choices, Mapping):
            raise TypeError(f"choices={choices!r:.200} is not a dict; pass what Plan.to_dict gave")
        if choices.get("backend") == "torch":
            return Plan("torch", None, "auto", 0)
        unset: dict[str, Any] = {"repack": [], "multicast": None, "grid": None, "compiler_options": {}}
        given = {**dict.fromkeys(_SWITCHES, False), **unset, **choices}
        if wrong := [name for name, accepts in _VALIDATORS.items() if name not in given or not accepts(given[name])]:
            raise ValueError(f"no plan has {wrong[0]}={given.get(wrong[0])!r:.200}; pass what Plan.to_dict gave")
        if unknown := [name for name in given if name not in _VALIDATORS]:
            raise ValueError(f"no plan of this release has {unknown[0]!r:.200}; upgrade tilewright")
        given.update(
            tile=Tile(*given["tile"]), repack=tuple(given["repack"]), grid=given["grid"] and Grid(*given["grid"])
        )
        given.update(compiler_options=tuple(sorted(given["compiler_options"].items())))
        return Plan(**given)

    @property
    def _kernel(self) -> tuple[Any, ...]:
        """The choices that tell kernels apart, but for the stages and the repacking."""
        return tuple(getattr(self, name) for name in _KERNEL)

    @property
    def _sharing(self) -> str | None:
        return self.multicast or (IN_ORDER if self.in_order else None)

    @property
    def summary(self) -> str:
        """The main choices on one line."""
        if self.tile is None:
            return self.backend
        schedule = f"{self.schedule} ×{self.splits}" if self.splits > 1 else self.schedule
        if self.grid:
            schedule = f"grid {self.grid.m}×{self.grid.n}×{self.grid.k}"
        ctas = counted(self.ctas, "CTA")
        repack = f", repack {' and '.join(self.repack)}" if self.repack else ""
        gather = ", gather a" if self.problem and self.problem.groups and self.problem.groups.gathered else ""
        sharing = f", multicast {self.multicast}" if self.multicast else ", in order" * self.in_order
        family = "thin" if self.thin else self.backend
        kernel = f"{family} {self.tile}{' swapped' * self.swapped}{' ping-pong' * self.ping_pong}"
        return f"{kernel} {schedule} on {ctas}{repack}{gather}{sharing}"

    @property
    def description(self) -> str:
        """All the choices on one line."""
        if self.tile is None:
            return self.summary
        options = "".join(f", {name} {value}" for name, value in self.compiler_options)
        return f"{self.summary}, {self.warps} warps, {self.stages} stages, band {self.band}{options}"

    def __str__(self) -> str:
        lines = [f"{self.problem} on {self.device.name}"] if self.problem and self.device else []
        measured = "" if self.measured_us is None else f"measured {self.measured_us:.1f} us, "
        lines.append(f"plan: {self.summary}; {measured}predicted {self.predicted_us:.1f} us ({self.source})")
        lines += [f"  - {reason}" for reason in self.reasons]
        if self.runners_up:
            lines.append("runners-up:")
            lines += [f"  {other.predicted_us:9.1f} us  {other.summary}" for other in self.runners_up]
        return "\n".join(lines)


Scheduling = str | Grid | Plan
"""What `schedule=` takes."""


class Request(NamedTuple):
    """What the caller asked of the planner."""

    sms: int | None = None
    schedule: Scheduling = "auto"
    batch_invariant: bool = False
    backend: str = "auto"

    @property
    def named_backend(self) -> str:
        return self.schedule.backend if isinstance(self.schedule, Plan) else self.backend

    @property
    def grid(self) -> Grid | None:
        return grid_of(self.schedule)


def grid_of(schedule: Scheduling) -> Grid | None:
    return schedule.grid if isinstance(schedule, Plan) else schedule if isinstance(schedule, Grid) else None
