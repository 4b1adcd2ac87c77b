"""How the soak draws its calls, and what every operation gives it.

A *kind* fixes all that is compiled in. A *setup* adds sizes, a budget, a schedule and memory. A *call* adds data.
"""

from __future__ import annotations

import math
import random
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from tilewright.commands.soak.arena import Arena
from tilewright.spec.problem import Device, round_up

T = TypeVar("T", bound=Hashable)

ALIGNED, EVEN, ODD = 16, 2, 1
"""A length's grain: the power of two that divides it, up to 16. Where memory runs along it, that is compiled in."""


class Limits(NamedTuple):
    """Bounds that keep a call, with its float64 reference, to a few milliseconds."""

    elements: int
    """The most in a result, or in an operand."""
    depth: int
    products_per_sm: int


_ON_GPU, _ON_CPU = Limits(2**23, 8192, 2**25), Limits(2**12, 320, 2**18)


class Site(NamedTuple):
    """The machine that calls are drawn for."""

    place: torch.device
    card: Device
    backends: tuple[str, ...]
    """The first takes most of the calls."""

    @property
    def limits(self) -> Limits:
        return _ON_GPU if self.place.type == "cuda" else _ON_CPU


class Draw(random.Random):
    """A random source. The same `key` gives the same draws, in any process."""

    def __init__(self, *key: object) -> None:
        super().__init__(repr(key))
        self._decks: dict[Sequence[Any], list[Any]] = {}

    def maybe(self, chance: float = 0.5) -> bool:
        return self.random() < chance

    def deal(self, choices: tuple[T, ...]) -> T:
        """Choose without replacement, so that every choice comes up however few are drawn."""
        if not self._decks.get(choices):
            self._decks[choices] = self.sample(choices, len(choices))
        card: T = self._decks[choices].pop()
        return card

    def scale(self, least: float, most: float) -> float:
        """A log-uniform number: each order of magnitude is as likely as the next."""
        return math.exp(self.uniform(math.log(least), math.log(max(least, most))))

    def backend(self, site: Site) -> str:
        return self.deal((*site.backends[:1] * 3, *site.backends))

    def budget(self, site: Site) -> int | None:
        return None if self.maybe(0.4) else round(self.scale(1, site.card.sms))

    def shares(self, total: int, groups: int, most_used: int) -> list[int]:
        """Uneven sizes, some of them zero, that sum to `total`."""
        used = self.sample(range(groups), self.randint(1, min(groups, most_used)))
        ends = [*sorted(self.randint(0, total) for _ in used[1:]), total]
        sizes = [0] * groups
        for group, start, end in zip(used, [0, *ends], ends, strict=False):
            sizes[group] = end - start
        return sizes


def with_grain(length: float, grain: int) -> int:
    """The next length with this grain. It is never 1, which would leave a matrix with no order."""
    whole = max(math.ceil(length), 2)
    return round_up(whole, grain) if grain == ALIGNED else round_up(whole + grain, 2 * grain) - grain


Results = Mapping[str, Tensor]


class Setup(Protocol):
    """An operation with its sizes and memory. Its `str` describes the call."""

    arena: Arena

    def fill(self, draw: Draw, generator: torch.Generator) -> None:
        """Give the inputs new values, in place, so that a graph sees them."""

    def run(self) -> Results:
        """Make the call, and do nothing that a graph could not capture."""

    def check(self, results: Results) -> None:
        """Raise AssertionError unless they are right for the inputs in `arena.before`."""


class Kind(Protocol):
    @property
    def family(self) -> str:
        """Its name in the summary."""

    @property
    def backend(self) -> str: ...

    @property
    def variations(self) -> int | None:
        """How many different setups it may have, if each may select kernels of its own."""

    def set_up(self, draw: Draw, site: Site) -> Setup: ...
