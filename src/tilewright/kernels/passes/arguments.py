"""The arguments of the auxiliary kernels."""

from dataclasses import dataclass
from typing import Any, NamedTuple


class Strided(NamedTuple):
    """A matrix, or none if `base` is None. Strides count elements; None is a stride of 1."""

    base: Any
    row_stride: Any
    col_stride: Any

    @property
    def device(self):
        return self.base.device


class Blocks(NamedTuple):
    """How many blocks there are in all, along the inner batch dimension, down a matrix and across it."""

    total: Any
    inner: Any
    down: Any
    across: Any


class Stack(NamedTuple):
    """Matrices of one shape, which begin `stride` elements apart."""

    first: Strided
    stride: Any
    height: Any
    width: Any


class Gating(NamedTuple):
    """The numbers of a `Gated`, as an epilogue holds them. Those that change nothing are None."""

    limit: Any
    gate_scale: Any
    up_offset: Any


@dataclass(frozen=True)
class BlockConfig:
    """The rows and columns that a CTA works on at a time, and whether it must call `pdl_wait`."""

    rows: int
    cols: int
    awaits_previous: bool


@dataclass(frozen=True)
class ActivationConfig(BlockConfig):
    activation: str | None
    gated: bool
    interleaved: bool


@dataclass(frozen=True)
class QuantizeConfig(BlockConfig):
    dtype: Any
    """Triton's name for the 8-bit type. Kernels store its bytes, since older cards have no pointers to FP8."""
    converts: bool
    """The card rounds fp32 to FP8 in one step."""
