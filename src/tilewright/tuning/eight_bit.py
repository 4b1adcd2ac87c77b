"""Random 8-bit operands and their scales. An operand is seen here as lines along K."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from tilewright.spec.problem import SCALE_BLOCK, Scaling, ceil_div
from tilewright.spec.scaling import Scales, dequantized, matrix_shapes, of_group

_PEAK_SIGMAS = 4.0
"""About the greatest of the normal values that share a scale."""
_DENSEST_EXACT_DEPTH = 2**16
"""Tensor cores keep 13 bits of an FP8 sum. That is 16 standard deviations of so many products of -2 to 2."""


def fill(values: Tensor, generator: torch.Generator | None, exact: bool, has_scale: bool) -> float:
    """With quantised normal values, as power and so speed depend on the bits; or with small integers if `exact`.

    Returns about their standard deviation.
    """
    is_integer = values.dtype == torch.int8
    largest = 127 if is_integer else torch.finfo(values.dtype).max
    spread = largest / _PEAK_SIGMAS if (has_scale or is_integer) and not exact else 1.0
    if generator is not None:
        drawn = torch.empty(values.shape, dtype=torch.float16, device=values.device)
        if exact:
            drawn.random_(-2, 3, generator=generator)
            if (density := (_DENSEST_EXACT_DEPTH / values.shape[-1]) ** 0.5) < 1:
                drawn *= torch.empty_like(drawn).bernoulli_(density, generator=generator)
        else:
            drawn.normal_(std=spread, generator=generator).clamp_(-largest, largest)
        values.copy_(drawn.round_() if is_integer else drawn)
    return spread


def scale_for(
    values: Tensor, scaling: Scaling, mean: float, restarts: int, generator: torch.Generator | None
) -> Tensor:
    """Scales that all differ, with the strides that `torch._scaled_mm` demands. Blocks restart so often along K."""
    lines, blocks = matrix_shapes(*values.shape[-2:])[scaling]
    blocks += restarts if scaling in ("1x128", "128x128") else 0
    stack = () if scaling == "tensor" else values.shape[:-2]
    if scaling == "1x128":
        scale = torch.empty(*stack, blocks, lines, dtype=torch.float32, device=values.device).mT
    else:
        scale = torch.empty(*stack, lines, blocks, dtype=torch.float32, device=values.device)
    return scale if generator is None else scale.uniform_(0.5 * mean, 1.5 * mean, generator=generator)


def dequantized_in_groups(a: Tensor, b: Tensor, scales: Scales, depths: Sequence[int] | None) -> tuple[Tensor, Tensor]:
    """As `dequantized`, where groups of these `depths`, if any, share out K."""
    if depths is None or not scales.given:
        return dequantized(a, b, scales)
    left, right = (torch.zeros_like(each, dtype=torch.float64) for each in (a, b))
    start = block = 0
    for group, depth in enumerate(depths):
        span = slice(start, start + depth)
        own = Scales(of_group(scales.a, group, block, depth), of_group(scales.b.mT, group, block, depth).mT)
        left[:, span], right[span] = dequantized(a[:, span], b[span], own)
        start, block = span.stop, block + ceil_div(depth, SCALE_BLOCK)
    return left, right
