"""Outputs that TMA cannot address: the storer's threads shift each row to its own 16-byte boundaries."""

import pytest
import torch
from targets import BF16, FP32, on_hopper

from tilewright.spec.plan import Plan, Tile

TWO_CONSUMERS = Plan("hopper", Tile(128, 192, 64), "data_parallel", 2, warps=8, stages=4)
ONE_CONSUMER = Plan("hopper", Tile(64, 160, 64), "data_parallel", 2, warps=4, stages=4)


@on_hopper
@pytest.mark.parametrize(
    ("plan", "dtype", "gap"),
    [
        (TWO_CONSUMERS, BF16, 1),
        (TWO_CONSUMERS, BF16, 2),
        (ONE_CONSUMER, BF16, 1),
        (ONE_CONSUMER, BF16, 2),
        (ONE_CONSUMER, FP32, 1),
    ],
    ids=["elements", "words", "narrow elements", "narrow words", "fp32"],
)
def test_rows_of_every_alignment_are_written_whole_and_no_further(kernel_target, plan, dtype, gap):
    """The last tile ends just before a span does, at its end, and just past it."""
    for width in (62, 64, 66):
        m, n = 75, plan.tile.n + width
        buffer = kernel_target.nans(m + 2, n + (gap - n) % 8 + 8, dtype=dtype)
        out = buffer[1:-1, gap : gap + n]
        kernel_target.check(*kernel_target.operands(m, n, 64), out=out, schedule=plan)
        out.fill_(torch.nan)
        assert buffer.isnan().all()
