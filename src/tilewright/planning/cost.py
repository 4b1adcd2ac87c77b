"""The cost model: microseconds for a plan, from the problem and the card alone.

A kernel is as slow as the slowest of its resources: the busiest SM, L2, DRAM and the storers. Resources that are
nearly level slow each other, so the maximum is a smooth one. Starting, finishing and partial tiles come on top.
"""

from __future__ import annotations

from tilewright.planning import coefficients
from tilewright.planning.coefficients import Coefficients
from tilewright.planning.tiles import Shape, loaded_by_threads, output_sizes, output_width, repacked_bytes
from tilewright.planning.work import Work
from tilewright.problem import Device, Problem, Storage, ceil_div

_AREA = 128 * 256
_REFERENCE_TFLOPS_PER_SM = 800 / 132
_FMA_SLOWDOWN = 20
_ACTIVATION_PER_AREA = {None: 0.0, "relu": 0.2, "silu": 2.0, "gelu": 2.5, "gelu_tanh": 2.5}


def predict(problem: Problem, device: Device, shape: Shape, work: Work, using: Coefficients | None = None) -> float:
    costs = using or (coefficients.HOPPER if shape.backend == "hopper" else coefficients.PORTABLE)
    tile, size = shape.tile, problem.dtype.itemsize
    area = tile.m * tile.n / _AREA
    steps, tiles = _busiest_cta(work)

    # The bytes of one step. Rows past the end of A are never read.
    a_bytes = min(tile.m, problem.m) * tile.k * size * _line_cost(costs, problem.a, "a" in shape.repack)
    b_bytes = tile.n * tile.k * size * _line_cost(costs, problem.b, "b" in shape.repack)
    l2 = (work.whole + work.shared) * work.steps * (a_bytes + b_bytes) / 1e6 * costs.l2_per_mb * 132 / device.sms
    read, written = _traffic(problem)
    dram = (read + costs.dram_writes * written) * costs.dram / device.bandwidth_gb_s / 1e3
    # Up to half of the SMs, CTAs spread evenly over the chip. Beyond that some of its clusters fill first.
    if 2 * work.ctas > device.sms:
        l2 *= (device.sms / work.ctas) ** costs.uneven_l2
        dram *= (device.sms / work.ctas) ** costs.uneven_dram

    stored = area * output_width(problem, tile.n) / tile.n * sum(output_sizes(problem)) / 2
    finishing = costs.tile + area * (costs.tile_per_area + _activation_cost(problem))
    sm = steps * _step_time(problem, device, shape, work, costs, a_bytes + b_bytes) + tiles * finishing
    drain = stored * costs.drain_per_area
    storers = 0.0
    if not problem.out.aligned:
        storers = tiles * stored * costs.thread_store_per_area
        sm += tiles * stored * costs.thread_stall_per_area

    start = costs.launch + costs.crowding * (2 * work.ctas > device.sms)
    extras = _partials_time(work, area, costs) + _scatter_time(device, work, costs, a_bytes + b_bytes, read)
    extras += _repack_time(problem, device, shape, costs)
    return start + _smooth_max(sm, l2, dram, storers) + drain + extras


def predict_torch(problem: Problem, device: Device) -> float:
    """A roofline. The vendor library comes near it on aligned matrices, and falls to old kernels on others."""
    read, written = _traffic(problem)
    flops = 2 * problem.batch * problem.m * problem.n * problem.k * _slowdown(problem)
    multiply, dram = flops / device.tflops / 1e6, (read + written) / device.bandwidth_gb_s / 1e3
    aligned = problem.a.aligned and problem.b.aligned and problem.out.aligned
    return 3.5 + _smooth_max(multiply, dram) * (1 if aligned or problem.dtype.itemsize == 4 else 4.5)


def _smooth_max(*times: float) -> float:
    return sum([time**6 for time in times]) ** (1 / 6)


def _slowdown(problem: Problem) -> int:
    return 1 if problem.dtype.itemsize == 2 else 2 if problem.tf32 else _FMA_SLOWDOWN


def _traffic(problem: Problem) -> tuple[int, int]:
    """The least bytes read and written."""
    m, out_n, addend = problem.batch * problem.m, output_width(problem, problem.n), problem.epilogue.addend
    read = (m + problem.batch * problem.n) * problem.k * problem.dtype.itemsize
    return read + (m * out_n * addend.itemsize if addend else 0), m * out_n * sum(output_sizes(problem))


def _busiest_cta(work: Work) -> tuple[int, int]:
    """Its K steps, and the tiles that it finishes."""
    tiles = ceil_div(work.whole, work.ctas)
    steps = tiles * work.steps
    if work.splits:
        return steps + ceil_div(work.shared * work.splits, work.ctas) * ceil_div(work.steps, work.splits), tiles
    return steps + ceil_div(work.shared * work.steps, work.ctas), tiles + ceil_div(work.shared, work.ctas)


def _line_cost(costs: Coefficients, storage: Storage, repacked: bool) -> float:
    if repacked or not storage.aligned or storage.pitch_alignment == 128:
        return 1.0
    return costs.split_lines[storage.pitch_alignment // 32]


def _activation_cost(problem: Problem) -> float:
    activation = problem.epilogue.activation
    if activation is None or isinstance(activation, str):
        return _ACTIVATION_PER_AREA[activation]
    return _ACTIVATION_PER_AREA[activation.activation] / 2


def _step_time(problem: Problem, device: Device, shape: Shape, work: Work, costs: Coefficients, fed: float) -> float:
    (m, n, k), size = shape.tile, problem.dtype.itemsize
    rate = device.tflops / device.sms * 1e6
    multiply = 2 * m * n * k * _slowdown(problem) / rate * costs.multiply
    # Each instruction reads 64 rows of one operand and a panel of the other; and TMA writes both once.
    rows_read = n + m * n / 64 if shape.swapped else m * n.bit_count() + m * n / 64
    shared = (rows_read + m + n) * k * size / 1e3 * costs.shared_per_kb
    feed = fed / 1e3 * costs.feed_per_kb
    if loaded_by_threads(problem, shape):
        feed = costs.thread_step + fed / 1e3 * costs.thread_feed_per_kb
    # On a card with faster or slower tensor cores, the paths that feed them are taken to be so too.
    supply = _smooth_max(shared, feed) * _REFERENCE_TFLOPS_PER_SM * 1e6 / rate
    return _smooth_max(multiply, supply, costs.step) * (1 + costs.throttle * work.ctas / device.sms)


def _partials_time(work: Work, area: float, costs: Coefficients) -> float:
    if not work.shared:
        return 0.0
    if not work.adds_partials:
        return costs.hand_over + costs.hand_over_per_area * area
    traffic = work.slots * area * _AREA * 4 / 1e6 * costs.partials_per_mb
    if work.splits:
        parking = ceil_div(work.slots, work.ctas) * area * costs.park_per_area
        return parking + traffic + costs.reduce + costs.reduce_per_slice * work.splits
    # A tile has as many parts as shares fit in it; where they do not fit evenly, up to one more.
    added = work.ctas // work.shared - 1 if work.ctas % work.shared == 0 else work.ctas / work.shared
    return area * costs.park_per_area + traffic + added * (costs.add + costs.add_per_area * area)


def _scatter_time(device: Device, work: Work, costs: Coefficients, step_bytes: float, operand_bytes: int) -> float:
    """Heads keep step with heads and tails with tails. Whatever lies between is alone with its lane in L2."""
    if work.splits or work.shared in (0, work.lanes):
        return 0.0
    tiles_between = work.shared - work.ctas if not work.adds_partials else work.shared * (1 - work.shared / work.ctas)
    missed = operand_bytes / (operand_bytes + device.l2_bytes)
    return (
        tiles_between
        * work.steps
        * step_bytes
        * missed
        / work.lanes**0.5
        * costs.scattered
        / device.bandwidth_gb_s
        / 1e3
    )


def _repack_time(problem: Problem, device: Device, shape: Shape, costs: Coefficients) -> float:
    if not shape.repack:
        return 0.0
    return costs.pack + 2 * repacked_bytes(problem, shape) * costs.pack_dram / device.bandwidth_gb_s / 1e3
