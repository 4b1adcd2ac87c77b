"""A kernel launch, described with the addresses left open.

An argument is one of the classes here, an `int` (32 bits), a `float`, None, or a tuple of arguments. Only a
`Constant`, a None and the stated hints are compiled in; every other value may change with no new compilation.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

WINDOW_BITS = 30
"""A windowed descriptor's two outer coordinates are digits of a byte offset, of this many bits above the lowest 4."""


class Buffer(enum.IntEnum):
    """The tensors of a call, in the order in which a program receives them."""

    A = 0
    B = 1
    BIAS = 2
    C = 3
    OUT = 4
    PREACT = 5
    SCALE_A = 6
    SCALE_B = 7
    BOUNDS = 8
    WEIGHT_INDICES = 9
    GATHER = 10
    OUT_SCALE = 11
    ROW_WEIGHTS = 12
    DOTS = 13
    UPS = 14
    HOST_WORDS = 15
    """What a grouped call knew only on the host, after its upload."""
    ARENA = 16
    LOCAL_STATE = 17
    REPORT = 18
    """A fused collective's, as in its `Arena`."""
    SCRATCH = -1
    ADJUSTMENT = SCALE_A
    K_ORDER = UPS
    """A quantised weight's zero points or global scales, and its order of K. Such a call leaves those buffers free."""


LOG, LAUNCH_NUMBER = -3, -2
"""Where a traced launch finds these among its addresses."""


class Factor(enum.Enum):
    """A float that each call gives."""

    ALPHA = 0
    BETA = 1


class Rows(int):
    """The length that each call gives: M, or K where groups share that out. As a number it is the most allowed."""


@dataclass(frozen=True)
class EdgeRows:
    """What some rows leave over after whole blocks. It is 0 from a launcher that cannot trim a box to them."""

    rows: int
    block: int

    def of_call(self, rows: int) -> int:
        return (rows if isinstance(self.rows, Rows) else self.rows) % self.block


@dataclass(frozen=True)
class Constant:
    value: Any


@dataclass(frozen=True)
class Integer:
    value: int
    bits: int = 32
    multiple_of: int = 1


@dataclass(frozen=True)
class Word:
    """A 64-bit integer that each call gives, at this place among its addresses."""

    index: int


@dataclass(frozen=True)
class Pointer:
    buffer: int
    offset: int
    """In bytes."""
    dtype: torch.dtype
    alignment: int


@dataclass(frozen=True)
class TensorMap:
    """A TMA descriptor. Dimensions run from the outermost in, and strides count elements."""

    base: Pointer
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    block: tuple[int, ...]
    edge: EdgeRows | None = None
    """Its box has only these rows. It is not used if there are none."""


class TensorList(tuple[torch.Tensor, ...]):
    """Matrices at separate addresses, as one buffer. Kernels reach them by their distances from one that has memory."""

    def data_ptr(self) -> int:
        return next((member.data_ptr() for member in self if member.numel()), 0)


class Launch(NamedTuple):
    kernel: Any
    ctas: int
    arguments: tuple[Any, ...]
    options: dict[str, Any]
    """For Triton's compiler."""
    cluster: int = 1
    """Its CTAs. The kernel must also be right without clusters, as Triton's launcher makes none."""
    in_order: bool = False
    """It never starts early, so that its CTAs fill an idle card in order."""


class Loop(NamedTuple):
    """A batch dimension beyond the two that the kernels walk themselves."""

    size: int
    strides: tuple[int, ...]
    """In bytes, for each buffer."""


class Recipe(NamedTuple):
    """All the launches of a call."""

    launches: Sequence[Launch]
    scratch_bytes: int
    loops: Sequence[Loop]
    dependent: bool
    """Each kernel may start before the one ahead of it has ended."""


BoundLaunch = Callable[[Sequence[int], int, tuple[float, float], int], None]
"""Launches, given each buffer's address, the rows, the factors and the stream."""
NO_FACTORS = (1.0, 1.0)


def leaves(argument: Any, path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], Any]]:
    """Every argument that is not a tuple, with its path of indices."""
    if isinstance(argument, tuple):
        for index, part in enumerate(argument):
            yield from leaves(part, (*path, index))
    else:
        yield path, argument


def map_leaves(function: Callable[[Any], Any], argument: Any) -> Any:
    """The same tuples, named ones included, with `function` applied to what they hold."""
    if not isinstance(argument, tuple):
        return function(argument)
    parts = [map_leaves(function, part) for part in argument]
    return argument._make(parts) if hasattr(argument, "_make") else tuple(parts)
