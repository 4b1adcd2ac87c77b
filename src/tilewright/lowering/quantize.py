"""Quantising on our kernels, to the same bits as on torch. The number of rows is not compiled in."""

from __future__ import annotations

import math
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from tilewright.kernels.passes import quantize as kernels
from tilewright.kernels.passes.arguments import QuantizeConfig, Stack, Strided
from tilewright.lowering import passes
from tilewright.lowering.launcher import BlockShape, Launcher, hinted, next_power_of_two, vectors
from tilewright.lowering.torch_quantize import SMALLEST_SCALE, new_outputs
from tilewright.lowering.views import lie_end_to_end
from tilewright.spec.problem import SCALE_BLOCK, TMA_ALIGNMENT, Device, Scaling, ceil_div

# A thread takes 64 elements, as finding a tile costs as many instructions as quantising 50.
TILE = BlockShape(64, SCALE_BLOCK, 128)
"""For blocks of 1×128, and wherever columns are what is contiguous."""
SQUARE = BlockShape(SCALE_BLOCK, SCALE_BLOCK, 256)
RUN = BlockShape(1, 8192, 128)
"""For long contiguous runs. A tile of whole rows has at least as many elements, and as many to a thread."""
LONGEST_HELD_ROW = 16384
SWEEP = BlockShape(1, 8192, 256)
"""For a whole tensor's scale. With no maximum to wait for, ptxas keeps only four of a thread's loads in flight."""
PEAKS = kernels.MOST_PEAKS.value
"""The CTAs of both kernels that scale a whole tensor. All should be resident at once, to sweep memory together."""
VECTOR = 16
"""A thread's adjacent elements, which fill one store and share the work on their scale."""

_MOST_THREADS = 1024
_TRITON_DTYPES = {torch.float8_e4m3fn: tl.float8e4nv, torch.float8_e5m2: tl.float8e5, torch.int8: tl.int8}


def quantize(launcher: Launcher, x: Tensor, scaling: Scaling, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    values, scale = new_outputs(x, scaling, dtype)
    if not x.numel():
        passes.fill(launcher, scale, SMALLEST_SCALE)
        return values, scale
    x = _with_three_dimensions(launcher, x, scaling)
    source, outputs = stack_of(x), (values.view(torch.uint8), scale)
    config = (QuantizeConfig, *format_fields(launcher.device, dtype))
    kernel, shape = _choose(scaling, x)
    shape = fitted(shape, x)
    across = 1 if kernel is kernels.quantize_strips else ceil_div(x.shape[2], shape.cols)
    units = x.shape[0] * ceil_div(x.shape[1], shape.rows) * across
    if scaling == "tensor":
        parts = min(units, PEAKS)
        shares = (x.new_empty(parts, dtype=torch.int32), parts, source, units)
        launcher.launch(kernels.find_peaks, parts, shape, shares)
        launcher.launch(kernel, parts, shape, (*outputs, *shares), *config)
    else:
        launcher.launch(kernel, units, shape, (*outputs, source, units), *config)
    return values, scale


def format_fields(device: Device, dtype: torch.dtype) -> tuple[Any, bool]:
    """Those that a `QuantizeConfig` adds. For sm_89, Triton truncates to fp16 on the way to FP8."""
    return _TRITON_DTYPES[dtype], device.capability >= 90


def fitted(shape: BlockShape, x: Tensor) -> BlockShape:
    """With more threads where each element needs more registers: to be transposed, or for an address of its own."""
    by_columns = _runs_down_columns(x)
    runs = x.mT if by_columns else x
    divisor = math.gcd(x.shape[-1], runs.shape[-1], *runs.stride()[:-1])
    in_vectors = runs.stride(-1) == 1 and divisor % 8 == 0 and x.data_ptr() % TMA_ALIGNMENT == 0
    factor = 4 if not in_vectors else 2 if by_columns else 1
    return shape if factor == 1 else BlockShape(shape.rows, shape.cols, min(shape.threads * factor, _MOST_THREADS))


def _runs_down_columns(x: Tensor) -> bool:
    return x.stride(-2) == 1 and x.stride(-1) != 1


def _with_three_dimensions(launcher: Launcher, x: Tensor, scaling: Scaling) -> Tensor:
    """In the shape that lets a tile read the longest runs."""
    if x.is_contiguous():
        if scaling == "tensor":
            return x.view(1, 1, -1)
        if scaling == "1x128" and x.shape[-1] % SCALE_BLOCK == 0:
            return x.view(1, -1, SCALE_BLOCK)
    height = x.shape[-2] if x.dim() > 1 else 1
    if scaling != "128x128" and lie_end_to_end(x, range(x.dim() - 1)):
        return x.view(1, -1, x.shape[-1])
    if lie_end_to_end(x, range(x.dim() - 2)):
        return x.view(-1, height, x.shape[-1])
    contiguous = x.new_empty(x.shape)
    passes.copy(launcher, contiguous, x)
    return _with_three_dimensions(launcher, contiguous, scaling)


def stack_of(x: Tensor) -> Stack:
    count, height, width = x.shape
    stride, columns = hinted(x.stride(0) if count > 1 else 0, 64), hinted(width, 64, VECTOR)
    if _runs_down_columns(x):
        return Stack(Strided(x, None, hinted(x.stride(2), 64)), stride, hinted(height, 64), columns)
    return Stack(vectors(x.select(0, 0)), stride, height, columns)


def _choose(scaling: Scaling, x: Tensor) -> tuple[Any, BlockShape]:
    if scaling == "128x128":
        return kernels.quantize_tiles, SQUARE
    if scaling == "1x128":
        return kernels.quantize_lines, TILE
    by_columns, width = _runs_down_columns(x), x.shape[2]
    if scaling == "tensor":
        return kernels.quantize_by_peaks, TILE if by_columns or width < SWEEP.cols else SWEEP
    if by_columns or width > LONGEST_HELD_ROW:
        return kernels.quantize_strips, TILE if by_columns else RUN
    cols = max(next_power_of_two(width), SCALE_BLOCK)
    return kernels.quantize_lines, BlockShape(max(RUN.cols // cols, 1), cols, RUN.threads * max(cols // RUN.cols, 1))
