"""Price a grouped product. Its sizes are on the device, so the price is for loads that are typical of its total."""

from __future__ import annotations

import math
from typing import NamedTuple

from tilewright.planning import cost
from tilewright.planning.coefficients import BUILT_IN, GROUPED, Coefficients
from tilewright.planning.tiles import KernelConfig, addend_size, output_sizes, output_width
from tilewright.planning.work import fit_grid
from tilewright.spec.plan import Grid, Request, Tile
from tilewright.spec.problem import Device, Groups, Problem, ceil_div
from tilewright.spec.schedule_table import SCHEDULES, Occasion, ScheduleDefinition, definition_of

_LONG_OVER_MEAN = 2
_MANY_WAVES = 8
_SHORT_GROUP = 8
_CROWDED = 16
"""The second load that is priced has all the work in one group in this many."""


class Division(NamedTuple):
    """What a grouped product's plan settles of its schedule. The device works out the rest."""

    schedule: str
    ctas: int
    splits: int
    tiles: int
    """The most tiles that there can be, blank ones included."""
    grid: Grid | None = None
    sharing: str | None = None
    """None, or `b` for clusters of two."""

    @property
    def can_pair(self) -> bool:
        """Whether CTAs may form clusters of two. Not if the device may cut tiles, as neighbours' steps would differ."""
        return not (self.grid or self.definition.cuts or self.ctas % 2)

    @property
    def definition(self) -> ScheduleDefinition:
        return definition_of(self.schedule)

    @property
    def slots(self) -> int:
        if self.grid:
            return self.tiles * self.splits if self.splits > 1 else 0
        return self.ctas if self.definition.cuts else 0

    @property
    def adds_partials(self) -> bool:
        """Whether it always adds partial sums. Stream-K is told on the device whether it may."""
        return self.definition.cuts == "slices" or self.splits > 1


class Load(NamedTuple):
    """An assumed load: so many groups have work, and this many rows or this much K each, on average."""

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


def division(
    problem: Problem, tile: Tile, schedule: str, ctas: int, splits: int = 1, grid: Grid | None = None
) -> Division:
    """The division for a schedule, with no more CTAs than could ever have work."""
    tiles, cols, steps = _most_tiles(problem, tile), ceil_div(problem.n, tile.n), ceil_div(problem.k, tile.k)
    if grid:
        grid = fit_grid(grid, tiles // cols, cols, steps)
        return Division(schedule, grid.ctas, grid.k, tiles, grid)
    cuts = SCHEDULES[schedule].cuts
    return Division(schedule, min(ctas, tiles * (steps if cuts else 1)), splits if cuts == "slices" else 1, tiles)


def divisions(problem: Problem, device: Device, config: KernelConfig, sms: int, request: Request) -> list[Division]:
    tile, is_named = config.tile, request.schedule != "auto"
    tiles, steps = _most_tiles(problem, tile), ceil_div(problem.k, tile.k)
    occasion = Occasion(tiles, steps, sms, sms == device.sms, config.backend, config.swapped, is_named)
    found = dict.fromkeys(
        division(problem, tile, name, ctas, splits)
        for name, schedule in SCHEDULES.items()
        if request.schedule in ("auto", name) and not (schedule.cuts and config.whole_tiles_only)
        for ctas, splits in schedule.grouped_variants(occasion)
        if 0 < ctas <= sms
    )
    may_add = not (request.batch_invariant or problem.epilogue.backward)  # the reduce kernel has no backward epilogue
    return [each for each in found if may_add or not each.adds_partials]


def typical_loads(problem: Problem) -> tuple[Load, Load]:
    """The two loads that are priced: the work spread over all groups, and crowded into a few."""
    groups = _groups(problem)
    if groups.cut == "slabs":
        full = Load(groups.number, problem.m)
        return (Load(groups.number, problem.m / 2), full) if groups.ragged else (full, full)
    total = problem.m if groups.cut == "rows" else problem.k
    spread = max(min(groups.number, total), 1)
    crowded = ceil_div(spread, _CROWDED)
    return Load(spread, total / spread), Load(crowded, total / crowded)


def count_tiles(problem: Problem, tile: Tile, load: Load) -> tuple[float, float]:
    """The tiles that have steps, and their mean steps."""
    cols = ceil_div(problem.n, tile.n)
    if _groups(problem).cut == "depth":
        return load.groups * ceil_div(problem.m, tile.m) * cols, _blocks(problem, load.size, tile.k)
    return load.groups * _blocks(problem, load.size, tile.m) * cols, ceil_div(problem.k, tile.k)


def predict(
    problem: Problem,
    device: Device,
    config: KernelConfig,
    chosen: Division,
    load: Load,
    may_add: bool,
    sms: int,
    costs: Coefficients,
) -> float:
    tile = config.tile
    tiles, steps = count_tiles(problem, tile, load)
    a_row, b_row = _row_costs(problem, config, chosen, load, costs)
    loaded = tiles * steps * (min(tile.m, problem.m) * a_row + min(tile.n, problem.n) * b_row)
    read, written = _traffic(problem, load)

    sm, partials = _busiest_cta(problem, device, config, chosen, load, may_add, costs)
    deep, waves = _groups(problem).cut == "depth", tiles / chosen.ctas
    if partials and (deep or waves < 1):
        # Under `depth` all tiles are shared, and Stream-K columns divide a group's. Otherwise their number is luck.
        stream_columns = math.gcd(round(tiles / load.groups), chosen.ctas) if deep else 2
        rereads = (1 if deep else 1 - waves) * max(loaded - read, 0) * GROUPED.scattered
        partials += cost.scatter_time(device, costs, rereads, read, stream_columns)
    l2 = loaded / 1e6 * costs.l2_per_mb * cost.REFERENCE_SMS / device.sms
    filled = _filled_bytes(problem, config, load) / 1e6 * GROUPED.fill
    l2 += filled * costs.fill_l2_per_mb
    dram = (read + costs.dram_writes * written) * costs.dram / device.bandwidth_gb_s / 1e3
    if not chosen.definition.by_ticket:
        dram *= 1 + GROUPED.uneven_dram * min(waves / _MANY_WAVES, 1)
    storers = math.ceil(waves) * cost.thread_store_time(problem, config, costs)
    start = costs.launch + (0 if config.repack else GROUPED.tabulate)
    start += cost.repack_time(problem, device, config, sms, costs)
    return start + cost.smooth_max(sm, l2, dram, storers, filled * costs.fill_per_mb) + partials


def long_depth(problem: Problem, extent: int) -> int:
    """The K above which a group's tiles are dealt first."""
    return _LONG_OVER_MEAN * extent // max(_groups(problem).number, 1)


def hand_over_steps(problem: Problem, device: Device, config: KernelConfig, ctas: int, request: Request) -> int:
    """The idle steps for each CTA below which the device declines Stream-K."""
    if definition_of(request.schedule).cuts == "shares" or _groups(problem).cut == "depth":
        return 0
    costs = BUILT_IN.of(config.backend, problem)  # a plan must launch the same, however the card is calibrated
    step = cost.step_time(problem, device, config, ctas, costs)
    return round(cost.hand_over_time(config, costs) * GROUPED.partials / step)


def _row_costs(
    problem: Problem, config: KernelConfig, chosen: Division, load: Load, costs: Coefficients
) -> tuple[float, float]:
    a_row, b_row = cost.row_costs(problem, config, costs)
    if not chosen.sharing:
        return a_row, b_row
    # Half of all ragged groups have an odd last row of tiles, which has A in common instead.
    rows, spared = _blocks(problem, load.size, config.tile.m), 1 - costs.multicast_l2
    left_over = 1 / (2 * rows - 1) if _groups(problem).ragged else rows % 2 / rows
    return a_row * (1 - spared * left_over), b_row * (1 - spared * (1 - left_over))


def _filled_bytes(problem: Problem, config: KernelConfig, load: Load) -> float:
    """The zeros that TMA fills in where groups are short, so that many of their tiles pass the end of A.

    A narrow B, such as LoRA's, adds more. Longer groups have few, which the other coefficients include.
    """
    tile, groups = config.tile, _groups(problem)
    if groups.cut != "rows" or config.backend != "hopper" or problem.m > _SHORT_GROUP * groups.number:
        return 0.0
    last_rows = min(problem.m, tile.m)
    of_a = last_rows / min(load.size, tile.m) * (tile.m - last_rows / 2) * ceil_div(problem.n, tile.n)
    of_b = max(tile.n - problem.n, 0) * load.groups * _blocks(problem, load.size, tile.m)
    return (of_a + of_b) * problem.k * problem.dtype.itemsize


def _busiest_cta(
    problem: Problem,
    device: Device,
    config: KernelConfig,
    chosen: Division,
    load: Load,
    may_add: bool,
    costs: Coefficients,
) -> tuple[float, float]:
    """The busiest CTA's time for products and epilogues, and its time for partial tiles."""
    tile, deep = config.tile, _groups(problem).cut == "depth"
    tiles, steps = count_tiles(problem, tile, load)
    longest = min(steps * GROUPED.longest, ceil_div(problem.k, tile.k)) if deep else steps
    step = cost.step_time(problem, device, config, chosen.ctas, costs)
    if not deep and config.backend == "hopper" and config.row_blocks > 1:
        lone_consumers = 2 - _blocks(problem, load.size, tile.m // 2) / _blocks(problem, load.size, tile.m)
        step *= 1 - lone_consumers * (1 - GROUPED.lone_consumer)
    finish = cost.exposed_finish(config, steps * step, tiles / chosen.ctas, cost.finish_time(problem, config, costs))
    finish += GROUPED.ticket if chosen.definition.by_ticket else 0
    finish += GROUPED.pair * bool(chosen.sharing)
    if chosen.grid:
        cols = ceil_div(problem.n, tile.n)
        rounds = math.ceil(tiles / cols / chosen.grid.m) * ceil_div(cols, chosen.grid.n)
        return rounds * (steps / chosen.grid.k * step + finish), 0.0
    waves, each = tiles / chosen.ctas, steps * step + finish
    most_drift = 0 if chosen.definition.by_ticket else GROUPED.drift * (deep or min(steps / GROUPED.drift_steps, 1))
    drift = 1 + most_drift * waves / (waves + GROUPED.drift_waves)

    sharers = min(chosen.ctas, tiles * math.sqrt(steps))
    parts = longest * sharers / (tiles * steps)
    if chosen.slots and (may_add or parts <= 1):
        partials = GROUPED.partials * (
            cost.hand_over_time(config, costs) if parts <= 1 else cost.add_time(config, parts, costs)
        )
        if deep or parts > 1:
            finished = math.ceil(waves) * (2 if deep else 1)  # a share of short tiles has more of them
            return (tiles * steps * step / sharers + finished * finish) * drift, partials
        # The device takes the cheaper of a hand-over and the idle part of the last wave, which may be any.
        idle = min(partials / each, 1)
        return max((waves + GROUPED.tail * idle * (2 - idle)) * each * drift, each), 0.0
    # Unequal tiles that are dealt in turn add up unequally.
    luck = GROUPED.luck * math.sqrt(waves) if deep and not chosen.definition.by_ticket else 0
    return max((waves + GROUPED.tail + luck) * each * drift, longest * step + finish), 0.0


def _groups(problem: Problem) -> Groups:
    assert problem.groups
    return problem.groups


def _blocks(problem: Problem, size: float, block: int) -> float:
    """The blocks that a group of about this size needs: at least one, and otherwise half a block more than it fills."""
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
    outputs = problem.batch * problem.m * output_width(problem, problem.n)
    return read * problem.dtype.itemsize + outputs * addend_size(problem), outputs * sum(output_sizes(problem))
