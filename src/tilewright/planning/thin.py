"""The thin kernel's tile and schedule. They follow from the shape by rule, and are not priced against each other."""

from __future__ import annotations

from tilewright.planning import few_rows
from tilewright.planning.tiles import KernelConfig
from tilewright.planning.work import Work, count_tiles, divide_problem
from tilewright.spec.plan import Tile
from tilewright.spec.problem import TMA_ALIGNMENT, Device, Problem, ceil_div

# Rows, columns, the K of a step in 16 bits, warps and stages. Beside a vector, a stage is a load in flight.
TILES = {
    "dot": (1, 1, 8192, 8, 4),
    "dot by element": (1, 1, 2048, 8, 8),
    "vector": (8, 1, 1024, 4, 4),
    "vector by element": (8, 1, 256, 4, 8),
    "few terms": (64, 64, 16, 4, 1),
    "few terms and columns": (128, 32, 16, 4, 1),
    "16 a side": (16, 16, 16, 1, 1),
    "32 a side": (32, 32, 32, 2, 1),
    "few columns": (64, 8, 64, 4, 1),
    "few rows": (16, 64, 64, 4, 1),
    "few rows and columns": (16, 8, 256, 4, 3),
}
_SHORTEST_STEP = 16
_CTAS_PER_SM = 64
"""More than are resident, so that the hardware evens out the load."""
_BUSY_CTAS_PER_SM = 4
"""So many have enough loads in flight to keep DRAM busy."""
_STEPS_OF_A_SUM = 6
"""Split-K must spare each CTA this many steps to pay for its second kernel."""


def can_run(problem: Problem) -> bool:
    return not (problem.groups or problem.eight_bit or problem.epilogue.gated or 0 in problem[:4])


def is_for_vectors(tile: Tile) -> bool:
    return 1 in tile[:2]


def most_ctas(device: Device, sms: int) -> int:
    """Only a limit on CTAs keeps a kernel to a budget."""
    return sms * _CTAS_PER_SM if sms == device.sms else sms


def config_for(problem: Problem, device: Device, backend: str) -> KernelConfig:
    if problem.coding:
        return few_rows.config_for(problem, device, backend)
    return config_from(problem, backend, *TILES[_tile_name(problem, device)])


def config_from(problem: Problem, backend: str, m: int, n: int, k: int, warps: int, stages: int) -> KernelConfig:
    """A row of `TILES`, fitted to the dtype and to the side on which the vector stands."""
    if problem.dtype.itemsize == 4:
        k = max(k // 2, _SHORTEST_STEP)
        stages //= 2 if n == 1 and not _has_wide_loads(problem) else 1
    return KernelConfig(backend, Tile(n, m, k) if n == 1 < problem.n else Tile(m, n, k), warps, stages, band=1)


def _has_wide_loads(problem: Problem) -> bool:
    a, b = problem.a, problem.b
    is_along_k = (a.order, b.order) == ("row", "column")
    return is_along_k and a.aligned and b.aligned and problem.k * problem.dtype.itemsize % TMA_ALIGNMENT == 0


def _tile_name(problem: Problem, device: Device) -> str:
    m, n, k, batch = problem[:4]
    runs_along_k = (m == 1 or problem.a.order == "row") and (n == 1 or problem.b.order == "column")
    loads = "" if _has_wide_loads(problem) else " by element"
    # With a shorter K, most lanes beside a vector would idle, so it counts as a matrix.
    if 1 in (m, n) and runs_along_k and 2 * k >= TILES["vector" + loads][2]:
        return ("dot" if m == n else "vector") + loads
    if max(m, n, k) <= 16:
        return "16 a side"
    if max(m, n) <= 64 and k <= 64 and n > 8:
        return "32 a side"
    if k <= _SHORTEST_STEP:
        return "few terms" if n > 32 else "few terms and columns"
    if n > 8:
        return "few rows"
    fills_card = batch * ceil_div(m, 64) >= _BUSY_CTAS_PER_SM * device.sms
    return "few columns" if k <= 128 or (m > 16 and (fills_card or not runs_along_k)) else "few rows and columns"


def divide(problem: Problem, device: Device, tile: Tile) -> Work:
    """Whole tiles, or slices of them where they are too few to fill the card."""
    (rows, cols), steps = count_tiles(problem, tile), ceil_div(problem.k, tile.k)
    splits = max(min(_BUSY_CTAS_PER_SM * device.sms // (problem.batch * rows * cols), steps), 1)
    pays = steps - ceil_div(steps, splits) >= _STEPS_OF_A_SUM and not problem.coding
    return divide_problem(problem, tile, "split_k", most_ctas(device, device.sms), splits if pays else 1)


def fault_of(problem: Problem, config: KernelConfig, schedule: str, batch_invariant: bool) -> str | None:
    """Why a pinned plan cannot run on the thin kernel; None if it can."""
    (m, n, k), warps, stages = config.tile, config.warps, config.stages
    if not (problem.coding or can_run(problem)) or batch_invariant:
        return "the thin kernel takes no groups, 8-bit operands, gated activation or batch_invariant=True"
    if schedule != "data_parallel" and (schedule != "split_k" or problem.coding):
        return "the thin kernel's schedules are data_parallel and split_k, and only the first for a quantised weight"
    if config != KernelConfig(config.backend, config.tile, warps, stages, band=1):
        return "the thin kernel has no swapping, ping-pong, repacking, band or compiler options"
    if problem.coding:
        return few_rows.fault_of(problem, config)
    if any(count.bit_count() != 1 for count in (m, n, k, warps)) or warps > 8 or not 0 < stages <= 32:
        return "the thin kernel needs powers of two for its tile and its warps, at most 8 warps and 1 to 32 stages"
    if not is_for_vectors(config.tile):
        is_small = m * n <= 2**11 * warps and (m + n) * k * stages <= 2**15
        return None if is_small and min(m, 2 * n, k) >= 16 else "a thin tile must be small, but at least 16x8x16"
    if (problem.n if n == 1 else problem.m) > 1:
        return "its tile is for a product with a vector on that side"
    return None if k % stages == 0 and m * n * k <= 2**12 * warps else "its stages must divide a small tile's step"
