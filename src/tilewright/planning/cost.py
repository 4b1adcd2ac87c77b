"""The cost model: microseconds for a plan, from the problem and the card alone.

A kernel is as slow as the slowest of its resources: the busiest SM, its port, L2, DRAM and the storers. Resources
that are nearly level slow each other, so the maximum is smooth. Starting, finishing and partial tiles come on top.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from tilewright.planning import coefficients, hopper
from tilewright.planning.coefficients import Coefficients, TorchCoefficients
from tilewright.planning.tiles import (
    KernelConfig,
    addend_size,
    copies_words,
    element_bytes,
    is_full_fp32,
    loaded_by_threads,
    output_sizes,
    output_width,
    planes,
    promotes,
    repacked_bytes,
    straddling_operands,
)
from tilewright.planning.work import Work, multicast_shares
from tilewright.spec.activation_table import ACTIVATIONS
from tilewright.spec.plan import IN_ORDER
from tilewright.spec.problem import CACHE_LINE, SCALE_BLOCK, Device, Problem, Storage, ceil_div
from tilewright.spec.schedule_table import dealing_ctas

_AREA = 128 * 256
REFERENCE_SMS = 132
_REFERENCE_TFLOPS_PER_SM = 800 / REFERENCE_SMS
_FMA_SLOWDOWN, _PLANES_SLOWDOWN, _PLANES_IN_REGISTERS_SLOWDOWN = 20, 6, 12
"""Over bf16. The last is an estimate."""
_SHARPNESS = 6
_BACKWARD_US_PER_KB = {False: 0.044, True: 0.05}
"""What a backward epilogue adds for the bytes that it moves, by whether it is ping-pong. Timed on an H200."""
_WEIGHTED_SLOWDOWN = 2.4
"""For an expert layer's, which also has routing weights."""
_WIDEST_SLICE = 64
_NEIGHBOURS = 4
"""The tiles of a row, or of a column, among which reads can merge."""
_DRIFTING_WAVES = 3
"""After so many, CTAs have drifted further out of step, and only a cluster keeps their reads together."""
_SATURATING_SHARE = 0.9
"""With one CTA on each, it takes this share of the SMs to copy at the card's bandwidth."""


class Rates(NamedTuple):
    """What a kernel costs, whatever the sizes."""

    a_row: float
    b_row: float
    step: float
    """The time of a K step, with the rest of the card idle."""
    a_port: float
    b_port: float
    """The time that a step's rows take in the SM's port, if they lie off L2's lines."""
    finish: float
    thread_store: float
    fixed: float
    drain: float
    """What the last tiles' stores take in L2, when every SM has one."""
    fills_a: bool
    """TMA fills the rows past A's edge with zeros."""


def rates_of(problem: Problem, device: Device, config: KernelConfig, costs: Coefficients) -> Rates:
    (m, n, k), area = config.tile, _stored_area(problem, config)

    def port(name: str, storage: Storage, rows: int) -> float:
        per_kb = {16: costs.straddling_per_kb, 32: costs.quarter_line_per_kb}.get(
            _pitch(storage, name in config.repack)
        )
        return 0.0 if per_kb is None else rows * k * problem.dtype.itemsize / 1e3 * per_kb

    return Rates(
        *row_costs(problem, config, costs),
        step_time(problem, device, config, 0, costs),
        port("a", problem.a, m),
        port("b", problem.b, n),
        finish_time(problem, config, costs),
        thread_store_time(problem, config, costs),
        costs.launch + area * costs.drain_per_area,
        area * costs.drain_l2_per_area,
        not hopper.trims_edge(problem, config),
    )


class Pricing:
    """The prices of one problem's plans within a budget. What they have in common is worked out once."""

    def __init__(self, problem: Problem, device: Device, sms: int, costs: Coefficients) -> None:
        self._problem, self._device, self._sms, self._costs = problem, device, sms, costs
        self._read, written = _traffic(problem)
        self._dram = (self._read + costs.dram_writes * written) * costs.dram / device.bandwidth_gb_s / 1e3
        self._l2_per_byte = costs.l2_per_mb / 1e6 * REFERENCE_SMS / device.sms
        self._l2_stores = written / 1e6 * _store_cost(problem.out, costs)
        self._has_whole_lines = _pitch(problem.a, False) == _pitch(problem.b, False) == CACHE_LINE
        self._repacks: dict[tuple[str, ...], float] = {}

    def times(self, config: KernelConfig, rates: Rates, work: Work, sharings: Sequence[str | None]) -> list[float]:
        """The predicted time for each way to share the loads."""
        problem, device, costs = self._problem, self._device, self._costs
        steps, tiles = _busiest_cta(problem, config, work)
        total_steps, is_crowded = work.tiles * work.steps, 2 * work.ctas > device.sms
        a_bytes, b_bytes, filled = self._loads(config, rates)
        products = steps * rates.step * (1 + costs.throttle * work.ctas / device.sms)
        sm = sm_time(config, products, tiles, rates.finish)
        l2_per_byte, dram = total_steps * self._l2_per_byte * (costs.even_start if work.splits else 1), self._dram
        if is_crowded:
            # Up to half of the SMs, CTAs spread evenly over the chip. Beyond that, some parts of it fill first.
            unevenness = device.sms * steps / total_steps
            l2_per_byte, dram = l2_per_byte * unevenness**costs.uneven_l2, dram * unevenness**costs.uneven_dram
        streamed = self._read * steps / total_steps / 1e3 * costs.stream_per_kb
        others = smooth_max(sm, dram, streamed, tiles * rates.thread_store, filled * costs.fill_per_mb)
        l2_besides = filled * costs.fill_l2_per_mb + self._l2_stores
        port_steps = steps * (1 + costs.straddling_pair * is_crowded)
        in_order = costs.in_order + costs.in_order_after_pack * bool(config.repack)
        fixed = (
            rates.fixed
            + rates.drain * min(work.tiles, work.ctas) / device.sms
            + partials_time(work, config, costs)
            + _scatter_time(device, work, costs, a_bytes + b_bytes, self._read)
            + self._repack_time(config)
        )
        rows, cols, found = -(-problem.m // config.tile.m), -(-problem.n // config.tile.n), []
        for sharing in sharings:
            if sharing is None or sharing == IN_ORDER:
                start, port = in_order if sharing else costs.early, rates.a_port + rates.b_port
                a_share, b_share = self._unmerged(config, work, in_order=bool(sharing))
            else:
                start, (casts_a, casts_b) = costs.early + costs.cluster, multicast_shares(sharing, rows, cols)
                spared_port, spared_l2 = 1 - costs.multicast_port, 1 - costs.multicast_l2
                port = rates.a_port * (1 - spared_port * casts_a) + rates.b_port * (1 - spared_port * casts_b)
                a_share, b_share = 1 - spared_l2 * casts_a, 1 - spared_l2 * casts_b
            l2 = (a_bytes * a_share + b_bytes * b_share) * l2_per_byte + l2_besides
            found.append(problem.repeats * (fixed + start + smooth_max(others, l2, port * port_steps)))
        return found

    def floor(self, config: KernelConfig, rates: Rates, work: Work) -> float:
        """A lower bound on the `times`, from the SMs and DRAM alone."""
        costs, (steps, tiles), used = (
            self._costs,
            _busiest_cta(self._problem, config, work),
            work.ctas / self._device.sms,
        )
        sm = sm_time(config, steps * rates.step * (1 + costs.throttle * used), tiles, rates.finish)
        start = min(costs.early, costs.in_order) + self._repack_time(config)
        drain = rates.drain * min(work.tiles / self._device.sms, used)
        fixed = rates.fixed + start + drain + partials_time(work, config, costs)
        return self._problem.repeats * (fixed + smooth_max(sm, self._dram))

    def floors(self, config: KernelConfig, rates: Rates, least_partials: float) -> tuple[float, float]:
        """This kernel's least time with whole tiles, and with shared ones. They spare the planner most pricing."""
        problem, costs, sms, (m, n, k) = self._problem, self._costs, self._sms, config.tile
        tiles, steps = problem.batch * -(-problem.m // m) * -(-problem.n // n), -(-problem.k // k)
        a_bytes, b_bytes, filled = self._loads(config, rates)
        l2 = tiles * steps * (a_bytes + b_bytes) * self._l2_per_byte * self._least_unmerged
        l2 += filled * costs.fill_l2_per_mb + self._l2_stores
        memory = l2**_SHARPNESS + self._dram**_SHARPNESS + (filled * costs.fill_per_mb) ** _SHARPNESS
        throttle, step_port = costs.throttle / self._device.sms, (rates.a_port + rates.b_port)
        step_port *= min(costs.multicast_port, 1)

        def at_least(sm_steps: float, ctas: int, finished: int) -> float:
            sm = sm_time(config, sm_steps * rates.step * (1 + throttle * ctas), finished, rates.finish)
            port, storers = sm_steps * step_port, finished * rates.thread_store
            return (memory + sm**_SHARPNESS + port**_SHARPNESS + storers**_SHARPNESS) ** (1 / _SHARPNESS)

        waves = -(-tiles // sms)
        ctas = min(tiles, dealing_ctas(tiles, sms, sms == self._device.sms, config.backend, config.swapped))
        start = min(costs.early, costs.in_order)
        whole = at_least(waves * steps, ctas, waves) + rates.drain * ctas / self._device.sms + start
        shared = at_least(tiles * steps / sms, sms, waves - 1) + least_partials
        fixed = rates.fixed + self._repack_time(config)
        return problem.repeats * (fixed + whole), problem.repeats * (fixed + shared)

    @functools.cached_property
    def _least_unmerged(self) -> float:
        costs = self._costs
        merging = max(costs.merging * max(costs.merging_after_pack, 1), costs.merging_in_order)
        merging *= max(costs.merging_out_of_step, 1) ** 2 * max(costs.merging_split_lines, 1) * max(costs.merging_a, 1)
        return min(costs.even_start, 1) * min(costs.multicast_l2, 1 / (1 + merging * (1 - 1 / _NEIGHBOURS)))

    def _unmerged(self, config: KernelConfig, work: Work, in_order: bool) -> tuple[float, float]:
        """The shares of A's and of B's reads that reach L2. Those of one line by neighbouring SMs merge on the way."""
        problem, costs = self._problem, self._costs
        merging = (
            costs.merging_in_order if in_order else costs.merging * costs.merging_after_pack ** bool(config.repack)
        )
        if work.tiles > work.ctas or not (work.splits or work.shared in (0, work.stream_columns)):
            merging = merging * costs.merging_out_of_step ** (2 if work.tiles > _DRIFTING_WAVES * work.ctas else 1)
        if not (self._has_whole_lines or len(config.repack) == 2):
            merging = merging * costs.merging_split_lines
        rows, cols = min(-(-problem.m // config.tile.m), _NEIGHBOURS), min(-(-problem.n // config.tile.n), _NEIGHBOURS)
        return 1 / (1 + merging * costs.merging_a * (1 - 1 / cols)), 1 / (1 + merging * (1 - 1 / rows))

    def _loads(self, config: KernelConfig, rates: Rates) -> tuple[float, float, float]:
        """The bytes of A and of B in one step, and the megabytes of zeros that TMA fills in for all rows past the edge.

        Those cost more than loads, as all CTAs queue for them.
        """
        (m, n, k, batch, dtype), (tile_m, tile_n, _) = self._problem[:5], config.tile
        rows = -m % tile_m * rates.fills_a * -(-n // tile_n) + -n % tile_n * -(-m // tile_m)
        return min(tile_m, m) * rates.a_row, min(tile_n, n) * rates.b_row, batch * rows * k * dtype.itemsize / 1e6

    def _repack_time(self, config: KernelConfig) -> float:
        if config.repack not in self._repacks:
            self._repacks[config.repack] = repack_time(self._problem, self._device, config, self._sms, self._costs)
        return self._repacks[config.repack]


def predict(problem: Problem, device: Device, config: KernelConfig, work: Work, sms: int, costs: Coefficients) -> float:
    rates = rates_of(problem, device, config, costs)
    return Pricing(problem, device, sms, costs).times(config, rates, work, (work.sharing,))[0]


def ticket_time(problem: Problem) -> float:
    """The time that tickets add: a kernel to zero the counter, and the first draw, which nothing hides."""
    return problem.repeats * (coefficients.GROUPED.tabulate + coefficients.GROUPED.ticket)


def predict_torch(problem: Problem, device: Device, costs: TorchCoefficients) -> float:
    """torch's time by a roofline, which the vendor library comes near on aligned matrices."""
    read, written = _traffic(problem)
    flops = 2 * problem.batch * problem.m * problem.n * problem.k * _slowdown(problem)
    multiply = flops / device.tflops / 1e6 * (1 + costs.straddling * bool(straddling_operands(problem)))
    dram = (read + costs.dram_writes * written) / device.bandwidth_gb_s / 1e3
    ideal = problem.repeats * smooth_max(multiply * costs.multiply, dram * costs.dram)
    ramp = costs.ramp * ideal / (ideal + costs.ramp_time)
    return costs.launch + smooth_max(ideal + ramp, costs.depth * math.sqrt(problem.k))


def smooth_max(*times: float) -> float:
    return sum([time**_SHARPNESS for time in times]) ** (1 / _SHARPNESS)


def _slowdown(problem: Problem) -> float:
    return _FMA_SLOWDOWN if is_full_fp32(problem) else problem.dtype.itemsize / 2


def _traffic(problem: Problem) -> tuple[int, int]:
    """The least bytes read and written."""
    m, out_n = problem.batch * problem.m, output_width(problem, problem.n)
    read = (m + problem.batch * problem.n) * problem.k * problem.dtype.itemsize
    return read + m * out_n * addend_size(problem), m * out_n * sum(output_sizes(problem))


def _busiest_cta(problem: Problem, config: KernelConfig, work: Work) -> tuple[int, int]:
    """The busiest CTA's K steps, and the tiles that it finishes."""
    if work.grid:
        cols = ceil_div(problem.n, config.tile.n)
        tiles = ceil_div(work.tiles // cols, work.grid.m) * ceil_div(cols, work.grid.n)
        return tiles * ceil_div(work.steps, work.grid.k), tiles
    tiles = ceil_div(work.whole, work.ctas)
    steps = tiles * work.steps
    if work.splits:
        return steps + ceil_div(work.shared * work.splits, work.ctas) * ceil_div(work.steps, work.splits), tiles
    return steps + ceil_div(work.shared * work.steps, work.ctas), tiles + ceil_div(work.shared, work.ctas)


def _area(config: KernelConfig) -> float:
    return config.tile.m * config.tile.n / _AREA


def _stored_area(problem: Problem, config: KernelConfig) -> float:
    """The area of what a tile stores, counted in 16-bit elements."""
    return _area(config) * output_width(problem, config.tile.n) / config.tile.n * sum(output_sizes(problem)) / 2


def finish_time(problem: Problem, config: KernelConfig, costs: Coefficients) -> float:
    slices = config.tile.n // math.gcd(config.tile.n, _WIDEST_SLICE if config.warps <= 8 else _WIDEST_SLICE // 2)
    if problem.epilogue.backward:
        moved_kb = config.tile.m * config.tile.n * (sum(output_sizes(problem)) + addend_size(problem)) / 1024
        slowdown = _WEIGHTED_SLOWDOWN if problem.epilogue.backward.row_weights else 1
        return costs.tile + moved_kb * _BACKWARD_US_PER_KB[config.ping_pong] * slowdown
    return costs.tile + slices * costs.slice + _area(config) * (costs.tile_per_area + _activation_cost(problem))


def sm_time(config: KernelConfig, products: float, tiles: float, finish: float) -> float:
    """An SM's time for these products and the epilogues of so many tiles."""
    if not config.ping_pong:
        return products + tiles * finish
    # A consumer has every other tile, and takes twice as long to finish one alone. Nothing hides the last.
    return smooth_max(products, products / 2 + tiles * finish) + 2 * finish


def exposed_finish(config: KernelConfig, mainloop: float, waves: float, finish: float) -> float:
    """What each tile's epilogue adds to an SM's time, if that has so many tiles with such a mainloop."""
    tiles = max(waves, 1)
    return sm_time(config, tiles * mainloop, tiles, finish) / tiles - mainloop


def thread_store_time(problem: Problem, config: KernelConfig, costs: Coefficients) -> float:
    per_area = costs.thread_store_per_area * (1 + costs.thread_store_teams * (config.warps > 4))
    return 0.0 if problem.out.aligned else _stored_area(problem, config) * per_area


def row_costs(problem: Problem, config: KernelConfig, costs: Coefficients) -> tuple[float, float]:
    """What a row of A, and one of B, cost to load in one step, in bytes of an aligned one."""
    row_bytes = config.tile.k * element_bytes(problem, config.backend)
    return (
        row_bytes * _line_cost(costs, problem.a, "a" in config.repack),
        row_bytes * _line_cost(costs, problem.b, "b" in config.repack),
    )


def _pitch(storage: Storage, repacked: bool) -> int:
    """The bytes, up to a line's, to which TMA finds the rows aligned."""
    return CACHE_LINE if repacked or not storage.aligned else storage.pitch_alignment


def _line_cost(costs: Coefficients, storage: Storage, repacked: bool) -> float:
    pitch = _pitch(storage, repacked)
    return 1.0 if pitch == CACHE_LINE else costs.split_lines[pitch // 32]


def _store_cost(out: Storage, costs: Coefficients) -> float:
    """The time in L2 for a megabyte of output, beyond that for whole lines."""
    if not out.aligned:
        return costs.thread_store_l2_per_mb
    return 0.0 if out.pitch_alignment == CACHE_LINE else costs.split_store_l2_per_mb[out.pitch_alignment // 32]


def _activation_cost(problem: Problem) -> float:
    activation = problem.epilogue.activation
    if activation is None:
        return 0.0
    return ACTIVATIONS[activation].cost if isinstance(activation, str) else ACTIVATIONS[activation.activation].cost / 2


def step_time(problem: Problem, device: Device, config: KernelConfig, ctas: int, costs: Coefficients) -> float:
    """The time of one K step of one CTA."""
    (m, n, k), (a_row, b_row) = config.tile, row_costs(problem, config, costs)
    load = m * a_row + n * b_row
    speed = device.tflops / device.sms / _REFERENCE_TFLOPS_PER_SM
    slowdown = _slowdown(problem)
    if planes(problem, device) > 1:
        slowdown = _PLANES_SLOWDOWN if config.backend == "hopper" else _PLANES_IN_REGISTERS_SLOWDOWN
    multiply = 2 * m * n * k * slowdown / _REFERENCE_TFLOPS_PER_SM / 1e6 * costs.multiply
    panels = 1 if hopper.merged_panels(problem, config) else n.bit_count()
    multiply = multiply * (1 + costs.second_panel * (panels > 1))
    if (
        promotes(problem) or planes(problem, device) > 1
    ) and config.row_blocks == 1:  # a second consumer would multiply meanwhile
        multiply = multiply + costs.promotion * ceil_div(n, SCALE_BLOCK)
    # Each instruction reads 64 rows of one operand and a panel of the other; and TMA writes both once.
    rows_read = n + m * n / 64 if config.swapped else m * panels + m * n / 64
    rows_read *= 2 if planes(problem, device) > 1 else 1  # each plane is in two products, on average
    shared = (rows_read + m + n) * k * element_bytes(problem, config.backend) / 1e3 * costs.shared_per_kb
    if copies_words(problem, config):
        rows = sum({"a": m, "b": n}[name] for name in loaded_by_threads(problem, config))
        feed = rows * k * problem.dtype.itemsize / 1e3 * costs.copy_per_kb
    elif loaded_by_threads(problem, config):
        feed = costs.thread_step + load / 1e3 * costs.thread_feed_per_kb
    else:
        feed = load / 1e3 * costs.feed_per_kb
    # On a card with faster or slower tensor cores, the paths that feed them are taken to be so too.
    scale = (1 + costs.throttle * ctas / device.sms) / speed
    return scale * smooth_max(multiply, shared, feed, costs.step)


def partials_time(work: Work, config: KernelConfig, costs: Coefficients) -> float:
    if not work.shared:
        return 0.0
    if not work.adds_partials:
        return hand_over_time(config, costs)
    if work.splits:
        megabytes = work.slots * _area(config) * _AREA * 4 / 1e6
        late = costs.reduce_late * (config.warps > 4)
        return costs.reduce + late + costs.reduce_per_slice * work.splits + costs.reduce_per_mb * megabytes
    # A tile has as many parts as shares fit in it; where they do not fit evenly, up to one more.
    if work.ctas % work.shared == 0:
        return add_time(config, work.ctas // work.shared - 1, costs)
    return add_time(config, work.ctas / work.shared, costs) + costs.spanning


def least_partials_time(config: KernelConfig, costs: Coefficients) -> float:
    reduced = costs.reduce + costs.reduce_late * (config.warps > 4) + 2 * costs.reduce_per_slice
    return min(hand_over_time(config, costs), add_time(config, 1, costs), reduced)


def hand_over_time(config: KernelConfig, costs: Coefficients) -> float:
    return costs.hand_over + costs.hand_over_per_area * _area(config) + _lone_consumer_time(config, costs)


def add_time(config: KernelConfig, added: float, costs: Coefficients) -> float:
    area = _area(config)
    return (
        area * costs.park_per_area
        + math.ceil(added / hopper.parts_at_once(config)) * costs.add
        + added * costs.add_per_area * area
        + _lone_consumer_time(config, costs)
    )


def _lone_consumer_time(config: KernelConfig, costs: Coefficients) -> float:
    return costs.lone_team_per_area * _area(config) * (config.warps == 4)


def _scatter_time(device: Device, work: Work, costs: Coefficients, step_bytes: float, read: int) -> float:
    """The time that Stream-K loses to reads that are out of step.

    Heads keep step with heads and tails with tails. What lies between shares its reads only across Stream-K columns.
    """
    if work.splits or work.shared in (0, work.stream_columns):
        return 0.0
    between = work.shared * (1 - work.shared / work.ctas) if work.adds_partials else work.shared - work.ctas
    return scatter_time(device, costs, between * work.steps * step_bytes, read, work.stream_columns)


def scatter_time(device: Device, costs: Coefficients, scattered: float, read: float, stream_columns: int) -> float:
    """The time lost to so many bytes of loads that are out of step, in operands of `read` bytes."""
    missed = scattered * read / (read + device.l2_bytes) / stream_columns**0.5
    return missed * costs.scattered / device.bandwidth_gb_s / 1e3


def repack_time(problem: Problem, device: Device, config: KernelConfig, sms: int, costs: Coefficients) -> float:
    if not config.repack:
        return 0.0
    gb_s = device.bandwidth_gb_s * min(sms / (_SATURATING_SHARE * device.sms), 1)
    return costs.pack + 2 * repacked_bytes(problem, config) * costs.pack_dram / gb_s / 1e3
