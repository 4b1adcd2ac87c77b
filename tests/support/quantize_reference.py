"""What `tw.quantize` must give, worked out block by block in float64."""

import itertools

import pytest
import torch
from quantized import INT8
from targets import BF16, FP32

TINY = 2.0**-126
# Both kernel backends run the same kernels.
on_kernels_and_torch = pytest.mark.parametrize(
    "target", ["torch", "interpreter", pytest.param("triton", marks=pytest.mark.gpu)], indirect=True
)


def grid_of(dtype):
    """The finite values from zero up. An even position has an even last bit."""
    values = torch.arange(128, dtype=torch.uint8).view(dtype).double()
    return values[values.isfinite()]


def nearest(values, dtype):
    grid, sizes = grid_of(dtype), values.abs().contiguous()
    above = torch.searchsorted(grid, sizes).clamp(1, len(grid) - 1)
    excess = 2 * sizes - grid[above] - grid[above - 1]
    return grid[above - ((excess < 0) | ((excess == 0) & (above % 2 == 1))).long()].copysign(values)


def blocks_of(shape, scaling):
    """For each scale, in order, the index of its block."""
    if scaling == "tensor":
        return [...]
    sides = [*[1] * len(shape), *((1, shape[-1]) if scaling == "row" else scaling)][-len(shape) :]
    cuts = [[slice(at, at + side) for at in range(0, size, side)] for size, side in zip(shape, sides, strict=True)]
    return list(itertools.product(*cuts))


def reference(x, scaling, dtype):
    """Values and a vector of scales. A float64 product or quotient of fp32 values rounds to the fp32 one."""
    x, blocks = x.cpu().double(), blocks_of(x.shape, scaling)
    peaks = torch.stack([x[block].abs().max() for block in blocks])
    scales = (peaks / grid_of(dtype)[-1]).float().clamp(min=TINY).where(peaks.isfinite(), torch.nan)
    factors = torch.empty_like(x)
    for block, factor in zip(blocks, (1 / scales.double()).float().tolist(), strict=True):
        factors[block] = factor
    values = nearest((x * factors).float().double(), dtype)
    return values.where(factors.isfinite(), 0 if dtype == INT8 else torch.nan), scales


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


def bits(outputs):
    return outputs[0].view(torch.uint8).cpu(), outputs[1].view(torch.int32).cpu()


def uneven(target, *shape, dtype=BF16):
    """With magnitudes so far apart that blocks have scales of their own, and some values become subnormal."""
    return (target.randn(*shape, dtype=FP32) * target.randn(*shape, dtype=FP32).mul(2).exp()).to(dtype)
