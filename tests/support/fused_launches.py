"""The launch of a fused collective on an H100 that is not there, with a tile of the test's choosing."""

from types import SimpleNamespace
from unittest import mock

import torch

from tilewright.lowering import collectives
from tilewright.lowering.arena import Room
from tilewright.lowering.fused_call import FusedCall
from tilewright.planning import planner
from tilewright.planning.collectives import collective_layout, obstacle
from tilewright.planning.devices import CATALOG
from tilewright.spec.activations import resolve
from tilewright.spec.scaling import UNSCALED, Scales

H100 = CATALOG["h100"]


def cut_with(tile, exchange, device=H100):
    """It bypasses the cache, where other tests would find it."""
    assert obstacle(exchange, device) is None
    listed = planner.candidates

    def with_that_tile(*problem, **options):
        return [each for each in listed(*problem, **options) if each.config and each.config.tile[:2] == tile]

    with mock.patch.object(planner, "candidates", with_that_tile):
        return collective_layout.__wrapped__(exchange, device)


def launch_of(exchange, cut, rank=0, device=H100, *, bias=False, activation=None, c=False, alpha=1.0, order="column"):
    collective, _, leads, rows, _, n, k, dtype, out_dtype, gated, eight_bit = exchange

    def meta(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype, device="meta")

    own = exchange.rows_of(rank)
    a = meta(leads, own if collective == "all_gather" else rows, k)
    b = meta(n, k).T if order == "column" else meta(k, n)
    scales, addend_dtype = UNSCALED, dtype
    if eight_bit:
        b, addend_dtype = b.to(eight_bit.b_dtype), out_dtype
        if eight_bit.scalings:
            scales = Scales(meta(*a.shape[:2], 1, dtype=torch.float32), meta(1, n, dtype=torch.float32))
    shape = (leads, own if collective == "reduce_scatter" else rows, n // 2 if gated else n)
    addends = (meta(n, dtype=addend_dtype) if bias else None, meta(*shape, dtype=addend_dtype) if c else None)
    out = meta(*shape, dtype=out_dtype)
    call = FusedCall(exchange, a, b, *addends, out, alpha, 1.0, resolve(activation), None, scales)
    arena = SimpleNamespace(rank=rank, room=Room(cut.flags, cut.data_bytes))
    with mock.patch.object(collectives, "collective_layout", return_value=cut):
        (launch,) = collectives.lower(call, arena, device, device.sms).launches
    return launch
