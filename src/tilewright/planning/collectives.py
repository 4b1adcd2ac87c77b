"""How a fused collective is cut up. It follows from the exchange, the card and the tile alone, so all ranks agree."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch

from tilewright.planning import hopper, planner
from tilewright.spec.plan import Plan, Request, Tile
from tilewright.spec.problem import (
    MAX_DIMENSION,
    MAX_RANKS,
    Device,
    EpilogueTypes,
    Exchange,
    Gated,
    Problem,
    ceil_div,
    round_up,
)

_NARROWEST_TILE = min(entry.cols for entry in hopper.FOR_COLLECTIVES)
_MOST_TILES = 2**24
_LINE_BYTES = 128
_SPREADERS = 32
"""The pieces of a shard of A. So many CTAs fill a link, and the others go on multiplying."""
_NARROWEST_SPREAD = 512
_WAVES_IN_A_ROUND = 2
"""With fewer, an all-reduce's sums would be drawn before the sends that they wait for have ended."""


class CollectiveLayout(NamedTuple):
    """A fused collective's plan, and how its data and flags lie in the arena."""

    plan: Plan
    width: int
    """The width, in the output's elements, of the matrix that travels: A in an all-gather, and otherwise the
    product."""
    pitch: int
    piece_width: int
    stage_tiles: int
    tiles: int
    """The tiles in one shard."""
    flags: int
    scales_offset: int
    """In the arena's data, where an all-gather keeps a scale for each row."""
    data_bytes: int


def obstacle(exchange: Exchange, device: Device) -> str | None:
    """Why the kernel cannot run this; None if it can."""
    if not device.is_hopper:
        return f"it needs sm_90 GPUs such as the H100, not {device.name}"
    if not 2 <= exchange.ranks <= MAX_RANKS:
        return f"it needs 2 to {MAX_RANKS} ranks, not {exchange.ranks}"
    if exchange.dtype.itemsize > 2:
        return "it needs bf16 or fp16 operands, or 8-bit ones"
    if not (exchange.leads and exchange.rows and exchange.n and exchange.k):
        return "the product is empty"
    if exchange.collective != "all_gather" and exchange.gated:
        return "it cannot apply a gated activation after the sum"
    if exchange.collective == "all_gather" and not exchange.eight_bit and exchange.out_dtype != exchange.dtype:
        return "an all-gather's result must have the dtype of its 16-bit operands"
    tiles = exchange.ranks * exchange.leads * ceil_div(exchange.shard, 64) * ceil_div(exchange.n, _NARROWEST_TILE)
    if tiles > _MOST_TILES or max(exchange.ranks * exchange.shard, exchange.n, exchange.k) > MAX_DIMENSION // 2:
        return "the product has more than 2**24 tiles, or a dimension of 2**30 or more"
    return None


def usable_tiles(exchange: Exchange, device: Device) -> list[Tile]:
    """The tiles that the kernel can use, the cost model's best first."""
    return list(dict.fromkeys(plan.tile for plan in _plans(exchange, device) if plan.tile))


@functools.lru_cache(maxsize=1024)
def collective_layout(exchange: Exchange, device: Device, tile: Tile | None = None) -> CollectiveLayout:
    """The layout for this tile, or for the cost model's best."""
    plan = next((plan for plan in _plans(exchange, device) if tile in (None, plan.tile)), None)
    if plan is None:
        raise ValueError(f"the kernel has no tile {tile}, only {', '.join(map(str, usable_tiles(exchange, device)))}")
    assert plan.tile
    blocks = exchange.leads * ceil_div(exchange.shard, plan.tile.m)
    tiles = blocks * ceil_div(exchange.n, plan.tile.n)
    width, piece_width, stage_tiles, planes = exchange.n, plan.tile.n, tiles, 1
    size = exchange.out_dtype.itemsize
    if exchange.collective == "all_gather":
        # A product's loader polls the flags of all the pieces across it at once.
        width, across = (
            ceil_div(exchange.k * exchange.dtype.itemsize, size),
            min(ceil_div(_SPREADERS, blocks), MAX_RANKS),
        )
        piece_width = max(round_up(ceil_div(width, across), 64), _NARROWEST_SPREAD)
    elif exchange.collective == "all_reduce":
        rounds = ceil_div(tiles * exchange.ranks, _WAVES_IN_A_ROUND * device.sms)
        stage_tiles, planes = ceil_div(tiles, rounds), 2
    pitch, consumers = round_up(width, _LINE_BYTES // size), plan.warps // 4
    flags = planes * exchange.ranks * blocks * ceil_div(width, piece_width) * consumers
    rows = exchange.leads * exchange.ranks * exchange.shard
    scales_offset = planes * rows * pitch * size
    data_bytes = scales_offset + rows * torch.float32.itemsize * exchange.gathers_scales
    return CollectiveLayout(plan, width, pitch, piece_width, stage_tiles, tiles, flags, scales_offset, data_bytes)


def _plans(exchange: Exchange, device: Device) -> list[Plan]:
    """The plans for the shards as a batch, best first.

    They are for the whole card and aligned operands, as ranks may differ in both.
    """
    epilogue = EpilogueTypes(activation=Gated() if exchange.gated else None)
    sizes = (exchange.shard, exchange.n, exchange.k, exchange.ranks * exchange.leads)
    problem = Problem(*sizes, exchange.dtype, exchange.out_dtype, epilogue=epilogue, eight_bit=exchange.eight_bit)
    configs = hopper.collective_configs(problem, device)
    found = planner.candidates(problem, device, Request(schedule="dynamic", backend="hopper"), configs=configs)
    return [planner.to_plan(each, problem) for each in sorted(found, key=lambda each: each.rank)]
