"""Quantising in torch's own operations, step for step as `kernels/scales.py` does it, and the tensors that it fills."""

from __future__ import annotations

import torch
import torch.nn.functional as F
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


def quantize(x: Tensor, scaling: Scaling, dtype: torch.dtype, in_powers_of_two: bool = False) -> tuple[Tensor, Tensor]:
    values, scale = new_outputs(x, scaling, dtype)
    if not x.numel():
        return values, scale.fill_(SMALLEST_SCALE)
    matrices = x.reshape(1, -1) if scaling == "tensor" else torch.atleast_2d(x)
    height, width = matrices.shape[-2:]
    rows = SCALE_BLOCK if scaling == "128x128" else 1
    cols = width if scaling in ("tensor", "row") else SCALE_BLOCK
    padded = F.pad(matrices.float(), (0, -width % cols, 0, -height % rows))
    blocks = padded.unflatten(-1, (-1, cols)).unflatten(-3, (-1, rows))

    scales = _scales_for(blocks.abs().amax((-3, -1), keepdim=True), dtype)
    if in_powers_of_two:
        rounded_up = (scales.view(torch.int32) + 0x7FFFFF) & 0x7F800000
        scales = rounded_up.view(torch.float32).where(scales.isfinite(), scales)
    scaled = blocks * scales.reciprocal()
    if dtype == torch.int8:
        scaled.round_()
    scaled.masked_fill_(scales.isnan(), 0 if dtype == torch.int8 else torch.nan)  # a product's NaN may have any sign
    values.view(matrices.shape).copy_(scaled.reshape(padded.shape)[..., :height, :width])
    return values, scale.copy_(scales.reshape(scale.shape))


def _scales_for(peaks: Tensor, dtype: torch.dtype) -> Tensor:
    largest = torch.iinfo(dtype).max if dtype == torch.int8 else torch.finfo(dtype).max
    # On a GPU, torch would multiply by the reciprocal of a Python number.
    scales = peaks.clamp(min=largest * SMALLEST_SCALE) / torch.full_like(peaks, largest)
    return scales.masked_fill_(~peaks.isfinite(), torch.nan)
