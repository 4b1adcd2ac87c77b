"""Price a grouped product. Its sizes are on the device, so the price is for loads that are typical of its total."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from tilewright.plan import Request, Tile
from tilewright.planning import cost
from tilewright.planning.tiles import Shape, output_sizes, output_width
from tilewright.problem import Device, Groups, Problem, ceil_div

_CROWDED = 16
"""The second load that is priced has all the work in one group in this many."""
_LARGEST_OVER_MEAN = 4
_TABULATE_US = 2.5
_TICKET_US = 0.3
_HALF_TILE_COST = 0.65


class Division(NamedTuple):
    """What the plan settles. The device works out the rest."""

    schedule: str
    ctas: int
    splits: int
    tiles: int
    """The most that there can be, blank ones included."""

    @property
    def slots(self) -> int:
        return self.ctas if self.schedule in ("split_k", "stream_k") else 0

    @property
    def adds_partials(self) -> bool:
        """Stream-K is told on the device whether it may."""
        return self.schedule == "split_k"


class Load(NamedTuple):
    """So many groups have work, and this many rows or this much K each, on average."""

    groups: int
    size: float


def _most_tiles(problem: Problem, tile: Tile) -> int:
    groups = _groups(problem)
    rows = ceil_div(problem.m, tile.m)
    if groups.cut == "rows":
        rows = min(rows + groups.number, problem.m)
    elif groups.cut == "slabs" and groups.ragged:
        rows += 1
    return problem.batch * rows * ceil_div(problem.n, tile.n)


def division(problem: Problem, tile: Tile, schedule: str, ctas: int, splits: int = 1) -> Division:
    """With no more CTAs than could ever have work."""
    parts = ceil_div(problem.k, tile.k) if schedule in ("split_k", "stream_k") else 1
    tiles = _most_tiles(problem, tile)
    return Division(schedule, min(ctas, tiles * parts), splits if schedule == "split_k" else 1, tiles)


def divisions(problem: Problem, shape: Shape, sms: int, request: Request) -> Iterator[Division]:
    tile = shape.tile
    if request.schedule in ("auto", "data_parallel", "dynamic"):
        one_wave = _most_tiles(problem, tile) <= sms
        dealt = request.schedule if request.schedule != "auto" else "data_parallel" if one_wave else "dynamic"
        yield division(problem, tile, str(dealt), sms)
    if request.schedule in ("auto", "stream_k") and not shape.whole_tiles_only:
        # A round count of CTAs makes more lanes.
        yield from dict.fromkeys(division(problem, tile, "stream_k", ctas) for ctas in (sms, sms // 16 * 16) if ctas)
    if request.schedule == "split_k" and not shape.whole_tiles_only:
        yield division(problem, tile, "split_k", sms, max(math.isqrt(ceil_div(problem.k, tile.k)), 2))


def typical_loads(problem: Problem) -> tuple[Load, Load]:
    """The work spread over all groups, and crowded into a few."""
    groups = _groups(problem)
    if groups.cut == "slabs":
        full = Load(groups.number, problem.m)
        return (Load(groups.number, problem.m / 2), full) if groups.ragged else (full, full)
    total = problem.m if groups.cut == "rows" else problem.k
    spread = min(groups.number, total)
    crowded = ceil_div(spread, _CROWDED)
    return Load(spread, total / spread), Load(crowded, total / crowded)


def count_tiles(problem: Problem, tile: Tile, load: Load) -> tuple[float, float]:
    """The tiles that have steps, and their mean steps."""
    cols = ceil_div(problem.n, tile.n)
    if _groups(problem).cut == "depth":
        return load.groups * ceil_div(problem.m, tile.m) * cols, _blocks(problem, load.size, tile.k)
    return load.groups * _blocks(problem, load.size, tile.m) * cols, ceil_div(problem.k, tile.k)


def predict(problem: Problem, device: Device, shape: Shape, chosen: Division, load: Load, may_add: bool) -> float:
    groups, tile, costs = _groups(problem), shape.tile, cost.coefficients_of(shape)
    deep = groups.cut == "depth"
    tiles, steps = count_tiles(problem, tile, load)
    longest = min(steps * _LARGEST_OVER_MEAN, ceil_div(problem.k, tile.k)) if deep else steps
    a_row, b_row = cost.row_costs(problem, shape)
    step_bytes = min(tile.m, problem.m) * a_row + min(tile.n, problem.n) * b_row
    step = cost.step_time(problem, device, shape, chosen.ctas)
    if groups.cut != "depth" and shape.backend == "hopper" and shape.warps > 4:
        halves = _blocks(problem, load.size, tile.m // 2) / _blocks(problem, load.size, tile.m)
        step *= 1 - (2 - halves) * (1 - _HALF_TILE_COST)
    finish = cost.finish_time(problem, shape) + _TICKET_US * (chosen.schedule == "dynamic")
    read, written = _traffic(problem, load)

    extra = 0.0
    ctas = min(chosen.ctas, tiles * math.sqrt(steps))
    if chosen.schedule in ("stream_k", "split_k") and (may_add or longest <= tiles * steps / ctas):
        sm = tiles * steps * step / ctas + math.ceil(tiles / ctas) * finish
        parts = longest * ctas / (tiles * steps)
        extra = cost.hand_over_time(shape) if parts <= 1 else cost.add_time(shape, parts)
        # Under `depth` every tile is shared, and lanes divide a group's tiles. Otherwise their number is luck.
        shared = tiles if deep else min(tiles, ctas) / 2
        lanes = math.gcd(round(tiles / load.groups), chosen.ctas) if deep else 2
        rereads = max(shared * steps * step_bytes - read * shared / tiles, 0)
        extra += cost.scatter_time(device, costs, rereads, read, lanes)
    else:
        waves = tiles / chosen.ctas
        sm = max((waves + 0.5) * (steps * step + finish), longest * step + finish)

    l2 = tiles * steps * step_bytes / 1e6 * costs.l2_per_mb * cost.REFERENCE_SMS / device.sms
    dram = (read + costs.dram_writes * written) * costs.dram / device.bandwidth_gb_s / 1e3
    storers = math.ceil(tiles / chosen.ctas) * cost.thread_store_time(problem, shape)
    fixed = _TABULATE_US + costs.launch + cost.repack_time(problem, device, shape)
    return fixed + cost.smooth_max(sm, l2, dram, storers) + extra


def _groups(problem: Problem) -> Groups:
    assert problem.groups
    return problem.groups


def _blocks(problem: Problem, size: float, block: int) -> float:
    """That a group of about this size needs: at least one, and otherwise half a block more than it fills."""
    if not _groups(problem).ragged:
        return math.ceil(size / block)
    return 0.5 + math.hypot(0.5, size / block)


def _traffic(problem: Problem, load: Load) -> tuple[float, float]:
    """The least bytes read and written."""
    groups, total = _groups(problem), load.groups * load.size
    if groups.cut == "depth":
        read = total * (problem.m + problem.n)
    else:
        read = (total + min(load.groups, groups.weights) * problem.n) * problem.k
    outputs, addend = problem.batch * problem.m * output_width(problem, problem.n), problem.epilogue.addend
    added = outputs * addend.itemsize if addend else 0
    return read * problem.dtype.itemsize + added, outputs * sum(output_sizes(problem))
