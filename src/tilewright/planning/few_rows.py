"""The tiles for a quantised weight beside a few rows, or a few tokens' experts. They follow from the shape by rule."""

from __future__ import annotations

from tilewright.planning.decoding import obstacle_in_place
from tilewright.planning.tiles import KernelConfig
from tilewright.spec.plan import Tile
from tilewright.spec.problem import RUN_BYTES, Coding, Device, Problem, ceil_div

MOST_ROWS = 16
LINES = 16
"""Those of one `mma.sync`, and so the least for a panel."""
_FEWEST_COLUMNS = 512
"""No CTAs share a line, so a narrower weight would leave most SMs idle."""
_MOST_RUNS = 4
MODE = 0
REGISTERS = 128
"""A thread's. With no limit, ptxas saves registers by waiting for each load in turn."""


def can_decode(coding: Coding) -> bool:
    """Whether the mainloop reads this weight, given tokens in the order of its columns."""
    return coding.aligned and not coding.turned and coding.block[1] != 1


def run_length(coding: Coding) -> int:
    """The columns that a warp loads at once."""
    return RUN_BYTES * 8 // coding.bits


def can_run(problem: Problem) -> bool:
    assert problem.coding
    has_rows = problem.coding.ordered or (problem.a.order == "row" and problem.a.aligned)
    is_plain = not (problem.groups or problem.epilogue.backward or 0 in problem[:4])
    return is_plain and has_rows and can_decode(problem.coding) and obstacle_in_place(problem) is None


def suits(problem: Problem) -> bool:
    return can_run(problem) and problem.m <= MOST_ROWS and problem.batch * problem.n >= _FEWEST_COLUMNS


def runs_in_flight(depth: int, coding: Coding, team: int, most: int = _MOST_RUNS) -> int:
    """For each warp of a team that shares out a line. The steps are even, as the last one decodes in full."""
    runs = ceil_div(depth, team * run_length(coding))
    return ceil_div(runs, ceil_div(runs, most))


def config_for(problem: Problem, device: Device, backend: str) -> KernelConfig:
    assert problem.coding
    is_wide = problem.epilogue.gated or problem.batch * problem.n >= 4 * 2 * LINES * device.sms
    warps = 4 if is_wide else 8
    runs = runs_in_flight(problem.k, problem.coding, warps)
    tile = Tile(8 if problem.m <= 8 else 16, LINES * (2 if is_wide else 1), warps * runs * run_length(problem.coding))
    return KernelConfig(backend, tile, warps, runs, band=1)


def fault_of(problem: Problem, config: KernelConfig) -> str | None:
    """Why a pinned thin kernel cannot decode this weight; None if it can."""
    assert problem.coding
    (m, n, k), panels = config.tile, 2 if problem.epilogue.gated else 1
    if not can_run(problem):
        return "the thin kernel decodes only one weight, whose lines are aligned and run along K, for aligned rows"
    if m not in (8, 16) or n not in (LINES * panels, 2 * LINES * panels) or config.warps not in (2, 4, 8, 16):
        return "a thin tile that decodes has 8 or 16 rows, panels of 16 or 32 columns, and 2, 4, 8 or 16 warps"
    if config.stages > 2 * _MOST_RUNS or k != config.warps * config.stages * run_length(problem.coding):
        return f"its step must be {RUN_BYTES} bytes of a line for each warp and stage, of which there are at most 8"
    return None
