"""Find the weight that each row of a grouped product met."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from tilewright.kernels.arguments import Sizes
from tilewright.kernels.passes.blocks import find_owners, find_starts
from tilewright.lowering.passes.launcher import Launcher, Shape
from tilewright.spec.problem import ceil_div

STARTS = Shape(1, 1024, 256)
OWNERS = Shape(1, 2048, 512)


def owners_of_rows(
    launcher: Launcher, like: Tensor, weights: int, bounds: Tensor | None, cumulative: bool, indices: Tensor | None
) -> Tensor:
    """A column with an int32 for each row of `like`, a matrix or slabs. A row in no group has -1."""
    rows, starts = math.prod(like.shape[:-1]), None
    bounds_stride, indices_stride = (0 if each is None else each.stride(0) for each in (bounds, indices))
    sizes = Sizes(bounds, bounds_stride, int(cumulative), like.shape[-2], indices, indices_stride, weights)
    groups = weights if indices is None else len(indices)
    if like.dim() == 2:
        starts = like.new_empty(groups + 1, dtype=torch.int32)
        launcher.launch(find_starts, 1, STARTS, (starts, sizes, groups))
    owners = like.new_empty((rows, 1), dtype=torch.int32)
    launcher.launch(find_owners, ceil_div(rows, OWNERS.cols), OWNERS, (owners, starts, sizes, groups, rows))
    return owners
