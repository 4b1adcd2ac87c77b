"""The gradient of each group's bias."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

import tilewright as tw

_ALIGNED_WIDTH = 8
"""One column of ones would do, but TMA could not address it."""


def column_sums(
    grads: Tensor | Sequence[Tensor], sizes: list[int] | Tensor, dtype: torch.dtype, sms: int | None = None
) -> list[Tensor]:
    """Sum each group's rows, by a product with ones: one launch for all groups, whose sizes may stay on the GPU."""
    if isinstance(grads, Tensor):
        like, ones = grads, grads.new_ones(len(grads), _ALIGNED_WIDTH).mT
    else:
        like, ones = grads[0], grads[0].new_ones(sum(sizes), _ALIGNED_WIDTH).mT.split(list(sizes), 1)
    sums = like.new_empty(len(sizes), _ALIGNED_WIDTH, like.shape[1], dtype=dtype)
    tw.grouped_matmul(ones, grads, sizes=sizes, out=sums, sms=sms)
    return list(sums[:, 0].contiguous())
