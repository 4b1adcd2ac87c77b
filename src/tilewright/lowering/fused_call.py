"""A checked product with a collective, in the terms that the fused kernel takes."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from tilewright.lowering.views import View
from tilewright.runtime.launch import Buffer, Pointer
from tilewright.spec.plan import Tile
from tilewright.spec.problem import TMA_ALIGNMENT, Exchange, Gated
from tilewright.spec.scaling import UNSCALED, Scales


class FusedCall(NamedTuple):
    """`a`, `c` and `out` are `[leads, rows, columns]`, with any strides.

    They have this rank's shard of the rows where the collective leaves it no more: `a` in an all-gather, and the
    others in a reduce-scatter.
    """

    exchange: Exchange
    a: Tensor
    b: Tensor
    bias: Tensor | None
    c: Tensor | None
    """Expanded; None if it is not read."""
    out: Tensor
    alpha: float
    beta: float
    activation: str | Gated | None
    """Resolved."""
    tile: Tile | None = None
    """The same on every rank. None leaves it to the cost model."""
    scales: Scales = UNSCALED
    """Expanded: `[leads, rows, 1]` for the rows of `a`, and `[1, N]`."""


def as_bytes(tensor: Tensor) -> Tensor:
    """An 8-bit tensor as int8, which every card and every group's backend can move. Any other as it is."""
    return tensor.view(torch.int8) if tensor.dtype.itemsize == 1 else tensor


def view_of(matrices: Tensor, buffer: Buffer) -> View:
    """The lead is the inner batch index."""
    (leads, rows, cols), (lead_stride, *strides) = matrices.shape, matrices.stride()
    base = Pointer(buffer, 0, matrices.dtype, math.gcd(TMA_ALIGNMENT, matrices.data_ptr()))
    return View(base, (1, leads), (0, lead_stride * (leads > 1)), rows, cols, strides[0], strides[1])
