"""Multiplying by the host's reciprocal gives the quotient of every count that fits."""

import random

import pytest
import torch

pytest.importorskip("triton")
pytest.importorskip("greenlet")

import triton
import triton.language as tl
from dense_draws import on_device

from tilewright.kernels.division import quotient_and_rest, reciprocal_of
from tilewright.runtime.launch import Integer


def cases(bits):
    """Counts and divisors. A reciprocal errs most at the largest counts, and shows it on multiples of the divisor."""
    draw, most = random.Random(bits), 2 ** (bits - 1) - 1
    powers = [2**power + offset for power in range(1, bits - 1) for offset in (-1, 0, 1)]
    for divisor in (*powers, most, *(draw.randint(1, 2 ** draw.randint(1, bits - 2)) for _ in range(100))):
        last = most // divisor * divisor
        yield from (
            (count, divisor) for count in (0, divisor - 1, divisor, last - 1, last, most, draw.randint(0, most))
        )


@pytest.mark.parametrize("bits", [32, 64])
def test_on_the_simulator(bits):
    for count, divisor in cases(bits):
        numbers = (count, divisor) if bits == 32 else (Integer(count, 64), Integer(divisor, 64))
        found = on_device(quotient_and_rest, *numbers, Integer(reciprocal_of(divisor), 64), constants=[bits])
        assert tuple(map(int, found)) == divmod(count, divisor)


@triton.jit
def divide_all(counts, divisors, reciprocals, quotients, length, BITS: tl.constexpr):
    at = tl.minimum(tl.arange(0, 4096), length - 1)
    quotient, _ = quotient_and_rest(tl.load(counts + at), tl.load(divisors + at), tl.load(reciprocals + at), BITS)
    tl.store(quotients + at, quotient)


@pytest.mark.newest
@pytest.mark.parametrize("kernel_target", ["interpreter", pytest.param("triton", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_in_triton(kernel_target, dtype):
    counts, divisors = kernel_target.integers([*zip(*cases(8 * dtype.itemsize), strict=True)], dtype)
    reciprocals = kernel_target.integers([reciprocal_of(each) for each in divisors.tolist()], torch.int64)
    quotients = torch.full_like(counts, -1)
    divide_all[(1,)](counts, divisors, reciprocals, quotients, len(counts), 8 * dtype.itemsize)
    assert torch.equal(quotients, counts // divisors)
