"""One problem of a shape file."""

from __future__ import annotations

from typing import NamedTuple

from tilewright.problem import GATED_ACTIVATIONS, Collective


class Shape(NamedTuple):
    """An M×K matrix times a K×N one. None is what the file leaves open."""

    line: int
    m: int
    n: int
    k: int
    dtype: str | None = None
    layout: str | None = None
    batch: int = 1
    bias: bool = False
    activation: str | None = None
    groups: int | None = None
    pass_name: str | None = None
    world_size: int | None = None
    """With one, M×N×K is the product that each rank computes."""
    collective: Collective | None = None

    @property
    def is_collective(self) -> bool:
        return self.world_size is not None or self.collective is not None

    @property
    def conflict(self) -> str | None:
        """Why these fields cannot go together, and the cure; None if they can."""
        if self.activation in GATED_ACTIVATIONS:
            name, width = ("n", self.n) if self.pass_name in (None, "forward") else ("k", self.k)
            if width % 2:
                return f"{name} {width} is odd, and activation {self.activation!r} halves it; make it even"
        if self.groups is None:
            if self.pass_name not in (None, "forward"):
                return f"pass {self.pass_name!r} is for a grouped product; add groups, or drop it"
        elif self.batch != 1:
            return f"batch {self.batch} cannot be combined with groups; drop one of them"
        elif self.layout not in (None, "row-col"):
            return f"layout {self.layout!r} cannot be combined with groups; drop it, as pass sets the layout"
        elif self.is_collective:
            return f"groups {self.groups} cannot be combined with a collective; drop one of them"
        return None
