"""A checked grouped product, in the terms that every backend takes."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from tilewright.spec.call import Indices, Matrices
from tilewright.spec.problem import Cut, Gated
from tilewright.spec.scaling import UNSCALED, Scales


class Gather(NamedTuple):
    """Row r of the left operand is row `slots[r] // repeats` of `a`. Kernels trust these numbers."""

    slots: Tensor
    """Contiguous int32."""
    repeats: int


class GroupedCall(NamedTuple):
    """G groups and W weights. Ragged columns are ragged rows, transposed.

        cut      a          b          c, out, preact_out    bounds
        rows     [M, K]     [W, K, N]  [M, N]                cut M
        slabs    [G, M, K]  [W, K, N]  [G, M, N]             count each slab's rows; None if all count
        depth    [M, K]     [K, N]     [G, M, N]             cut K

    A list that stands for a matrix that is cut holds all of it, and `bounds` are then Python integers that match.
    """

    cut: Cut
    a: Matrices
    b: Matrices
    bias: Matrices | None
    """[W, N], where W is G under `depth`. A shared bias is expanded."""
    c: Matrices | None
    """Expanded to the result's shape; None if it is not read."""
    out: Matrices
    preact_out: Matrices | None
    bounds: Indices | None
    cumulative: bool
    """`bounds` holds ends, not counts."""
    weight_indices: Indices | None
    """Any values of 64 bits, also on the host. Never under `depth`."""
    activation: str | Gated | None
    """Resolved."""
    gather: Gather | None = None
    """Only for a call that `dispatch.gains_by_gathering` accepts."""
    scales: Scales = UNSCALED
    """Arranged: a matrix, or a stack like its operand. Under `depth` a stack has a member for each group."""
    out_scale: Tensor | None = None
    """Contiguous, with a row for each of `out`, which is then FP8: the bf16 result, quantised in blocks of 1×128.
    Only under a plan from `dispatch.plan_that_quantizes`."""

    @property
    def matrices(self) -> tuple[Matrices | None, ...]:
        """In the order of `Buffer`."""
        return self.a, self.b, self.bias, self.c, self.out, self.preact_out


def clamped_sizes(bounds: Indices, cumulative: bool, extent: int, are_slabs: bool) -> list[int]:
    """The groups' sizes, with bad bounds clamped as the kernels clamp them. Reading a GPU tensor syncs."""
    sizes, end = [], 0
    for bound in bounds.tolist() if isinstance(bounds, Tensor) else bounds:
        sizes.append(min(max(bound - end if cumulative else bound, 0), extent - end))
        end += 0 if are_slabs else sizes[-1]
    return sizes
