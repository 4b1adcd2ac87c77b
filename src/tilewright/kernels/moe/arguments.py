"""What the host hands to these kernels."""

from dataclasses import dataclass
from typing import Any, NamedTuple


class Strided(NamedTuple):
    """A matrix, or none if `base` is None. Strides count elements; None is a stride of 1."""

    base: Any
    row_stride: Any
    col_stride: Any


class Choices(NamedTuple):
    """The router's choices. Slot `token * top_k + j` is a token's choice number j."""

    ids: Any
    top_k: Any
    slots: Any
    experts: Any


class Gating(NamedTuple):
    """The numbers of a `Gated`, as an epilogue holds them. Those that change nothing are None."""

    limit: Any
    gate_scale: Any
    up_offset: Any


@dataclass(frozen=True)
class BlockConfig:
    """A CTA works on this many rows and columns at a time."""

    rows: int
    cols: int
    awaits_previous: bool


@dataclass(frozen=True)
class TokenConfig(BlockConfig):
    choices: int
    """This many of a token's rows are in flight at once."""


@dataclass(frozen=True)
class ActivationConfig(BlockConfig):
    activation: str | None
    gated: bool
    interleaved: bool
    stages: int
