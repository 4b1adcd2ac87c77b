"""The tensors that quantising fills."""

from __future__ import annotations

import torch
from torch import Tensor

from tilewright.spec.problem import SCALE_BLOCK, Scaling

SMALLEST_SCALE = torch.finfo(torch.float32).tiny


def new_outputs(x: Tensor, scaling: Scaling, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape, dtype=dtype), x.new_empty(_scale_shape(x.shape, scaling), dtype=torch.float32)


def _scale_shape(shape: tuple[int, ...], scaling: Scaling) -> tuple[int, ...]:
    if scaling == "tensor":
        return ()
    if scaling == "row":
        return (*shape[:-1], 1)
    whole = -1 if scaling == "1x128" else -2
    return (*shape[:whole], *((size + SCALE_BLOCK - 1) // SCALE_BLOCK for size in shape[whole:]))
