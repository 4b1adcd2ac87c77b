"""What every operation gives the soak.

A *kind* fixes all that is compiled in. A *setup* adds sizes, a budget, a schedule and memory. A *call* adds data.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Protocol

import torch
from torch import Tensor

from tilewright.commands.soak.arena import Arena
from tilewright.commands.soak.draws import Draw, Site

Results = Mapping[str, Tensor]


class Setup(Protocol):
    """Its `str` describes the call."""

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


def short_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
