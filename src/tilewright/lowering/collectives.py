"""From a fused collective to its one launch: the Hopper kernel, with peers for a destination."""

from __future__ import annotations

import dataclasses
import zlib

import torch

from tilewright.kernels.arguments import (
    HASH_BITS,
    Access,
    CollectiveArguments,
    HopperConfig,
    LocalWord,
    Matrix,
    Scheduler,
    Tiling,
)
from tilewright.lowering.arena import Arena
from tilewright.lowering.engine import product_launch
from tilewright.lowering.fused_call import FusedCall, view_of
from tilewright.lowering.gemm import epilogue_scales, hopper_kernel
from tilewright.lowering.operands import Operands, column_parts, describe_problem, weight_parts
from tilewright.lowering.views import View
from tilewright.planning.collectives import CollectiveLayout, collective_layout
from tilewright.planning.planner import config_of
from tilewright.runtime.launch import Buffer, Pointer, Recipe
from tilewright.spec.problem import TMA_ALIGNMENT, Device, Exchange, Gated, ceil_div

_TICKETS = Pointer(Buffer.LOCAL_STATE, 8 * LocalWord.TICKETS, torch.int32, 4)


def lower(call: FusedCall, arena: Arena, device: Device, sms: int) -> Recipe:
    """The launch of a fused collective on this rank.

    TMA must be able to address `a`, `b` and `out`, and the first and the last must be row-major.

    The rows of `a` may be padded. In an all-gather they fill whole elements of `out`.
    """
    exchange, cut = call.exchange, collective_layout(call.exchange, device, call.tile)
    chosen, gathers = config_of(cut.plan), exchange.collective == "all_gather"
    data = Pointer(Buffer.ARENA, arena.room.data_offset, exchange.out_dtype, TMA_ALIGNMENT)
    arena_view = View(data, (1, 1), (0, 0), exchange.ranks * exchange.shard, cut.pitch, cut.pitch, 1)
    operands, own_rows = _operands(call, arena_view, cut)
    own_scales = None
    if exchange.gathers_scales:
        own_scales = epilogue_scales(operands)[0]
        operands = operands._replace(scales=(_gathered_scales(exchange, arena_view, cut), operands.scales[1]))

    kernel = hopper_kernel(operands, chosen, False, device, False)
    config = kernel.config
    assert isinstance(config, HopperConfig)
    # The staging pipeline is the collective's, so `c` is read by pointer.
    config = dataclasses.replace(
        config,
        collective=exchange.collective,
        ragged_rows=True,
        c=Access(0),
        early_bias=config.early_bias and gathers,
        can_cluster=False,
        warms_up=False,
    )
    block = (config.consumer_m, config.slice_n)
    maps = (arena_view._replace(windowed=True).as_tensor_map(*block), own_rows and own_rows.as_tensor_map(*block))
    comm = _collective_arguments(exchange, cut, arena, own_scales)
    kernel = kernel._replace(config=config, own_arguments=(*[None] * 5, *maps, comm))

    tile = chosen.tile
    counts = (ceil_div(exchange.shard, tile.m), ceil_div(exchange.n, tile.n), ceil_div(exchange.k, tile.k))
    tiling = Tiling(*counts, cut.plan.band, exchange.leads, None)
    ctas = min(sms, (exchange.ranks + 1) * cut.tiles)
    launch = product_launch(operands, kernel, ctas, tiling, None, None, Scheduler(_TICKETS, None, None))
    return Recipe([launch], 0, (), dependent=False)


def _operands(call: FusedCall, arena_view: View, cut: CollectiveLayout) -> tuple[Operands, View | None]:
    """What the product reads and writes; and in an all-gather, this rank's rows of A."""
    exchange = call.exchange
    gated = call.activation if isinstance(call.activation, Gated) else None
    # A descriptor cannot be empty, even if it is never used.
    unused = arena_view._replace(rows=1)
    a, own_rows = view_of(call.a[..., : exchange.k], Buffer.A) if call.a.numel() else unused, None
    if exchange.collective == "all_gather":
        lead_stride = exchange.ranks * exchange.shard * arena_view.row_stride
        gathered = arena_view._replace(batch=(1, exchange.leads), batch_strides=(0, lead_stride))
        a, own_rows = _recast(gathered, exchange.dtype, exchange.k), _recast(a, exchange.out_dtype, cut.width)
    out = view_of(call.out, Buffer.OUT) if call.out.numel() else unused
    if exchange.collective != "reduce_scatter":
        out = out._replace(ragged="rows", windowed=True)
    bs = weight_parts(view_of(call.b.mT[None], Buffer.B), gated)
    biases = () if call.bias is None else column_parts(view_of(call.bias[None, None], Buffer.BIAS), gated)
    views = (a, bs, biases, None if call.c is None else view_of(call.c, Buffer.C), (out,))
    m, n, k = exchange.rows, exchange.n, exchange.k
    problem = describe_problem(m, n, k, *views, call.alpha != 1, call.activation, eight_bit=exchange.eight_bit)
    scale_views: tuple[View, ...] = ()
    if call.scales.given:
        scale_views = (view_of(call.scales.a, Buffer.SCALE_A), view_of(call.scales.b.mT[None], Buffer.SCALE_B))
    return Operands(problem, *views, scales=scale_views), own_rows


def _recast(rows: View, dtype: torch.dtype, cols: int) -> View:
    """The same bytes in another dtype. All that travels passes through the staging pipeline, which has the output's."""
    lead_stride, row_stride = (
        stride * rows.base.dtype.itemsize // dtype.itemsize for stride in (rows.batch_strides[1], rows.row_stride)
    )
    return View(
        dataclasses.replace(rows.base, dtype=dtype), rows.batch, (0, lead_stride), rows.rows, cols, row_stride, 1
    )


def _gathered_scales(exchange: Exchange, arena_view: View, cut: CollectiveLayout) -> View:
    base = Pointer(Buffer.ARENA, arena_view.base.offset + cut.scales_offset, torch.float32, TMA_ALIGNMENT)
    return View(base, (1, exchange.leads), (0, arena_view.rows), exchange.rows, 1, 1, 1)


def _collective_arguments(
    exchange: Exchange, cut: CollectiveLayout, arena: Arena, own_scales: Matrix | None
) -> CollectiveArguments:
    signature = zlib.crc32(repr((exchange, cut.plan.tile, cut[1:], arena.room)).encode()) % 2**HASH_BITS
    signals, local_state, report = (
        Pointer(buffer, 0, torch.int64, 8) for buffer in (Buffer.ARENA, Buffer.LOCAL_STATE, Buffer.REPORT)
    )
    geometry = (exchange.ranks, exchange.leads, exchange.rows, exchange.shard, cut.width, cut.piece_width)
    return CollectiveArguments(
        arena.rank, *geometry, cut.stage_tiles, signature, signals, local_state, report, own_scales
    )
