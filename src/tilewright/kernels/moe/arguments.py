"""The arguments of the expert layer's kernels."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from tilewright.kernels.arguments import CodingConfig
from tilewright.kernels.passes.arguments import ActivationConfig, BlockConfig, QuantizeConfig


class Choices(NamedTuple):
    """The router's choices. Slot `token * top_k + j` is a token's choice number j."""

    ids: Any
    top_k: Any
    slots: Any
    experts: Any


@dataclass(frozen=True)
class TokenConfig(BlockConfig):
    choices: int
    """This many of a token's rows are in flight at once."""


@dataclass(frozen=True)
class QuantizedTokenConfig(TokenConfig, QuantizeConfig):
    pass


class PerExpert(NamedTuple):
    """A matrix for each expert: weights, their scales, or a bias as one column. Strides count elements, None being 1.

    A projection's row r is row `(first + r * step) >> shift` here, where the step is 2 for interleaved gates and ups.
    """

    base: Any
    expert_stride: Any
    row_stride: Any
    col_stride: Any
    first: Any
    shift: Any


class Projection(NamedTuple):
    """The gates, the ups or `down`, as `PerExpert`s. The `base` of an absent scale or bias is None."""

    weight: Any
    scale: Any
    bias: Any


@dataclass(frozen=True)
class ProjectionConfig(ActivationConfig):
    """For weights of `height` by `depth`, which are read in blocks of `rows` by `cols`."""

    height: int
    depth: int
    top_k: int
    row_distance: int | None
    """The elements from one row of a block to the next, if that never varies. The rows then share one address."""
    scale_rows: int
    """The rows of scales that a block of FP8 has: 1, or one for each of its own."""
    blocks: int
    """This many are in flight at once: steps along the depth in the first kernel, and choices in the second."""
    converts: bool
    """As in a `QuantizeConfig`."""
    has_ptx: bool


@dataclass(frozen=True)
class DecodingConfig(ActivationConfig):
    """For quantised weights of `height` by `depth`. A CTA takes whole `rows`. The rest is as in a `FewRowsConfig`."""

    height: int
    depth: int
    top_k: int
    fold: int
    team: int
    runs: int
    coding: CodingConfig
