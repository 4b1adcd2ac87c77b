"""The arguments of the expert layer's kernels."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from tilewright.kernels.passes.arguments import BlockConfig, QuantizeConfig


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
