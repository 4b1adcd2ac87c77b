"""How a schedule divides a problem's tiles. The kernels work out each CTA's units from these few numbers."""

from __future__ import annotations

import math
from typing import NamedTuple

from tilewright.spec.plan import IN_ORDER, Grid, Tile
from tilewright.spec.problem import Problem, ceil_div, round_up
from tilewright.spec.schedule_table import SCHEDULES


class Work(NamedTuple):
    """How a dense product's tiles are divided among the CTAs."""

    ctas: int
    whole: int
    """Tiles that one CTA computes whole."""
    shared: int
    """Tiles that are cut along K."""
    splits: int
    """Slices of each shared tile under split-K; 0 under Stream-K."""
    steps: int
    """K steps in a tile."""
    grid: Grid | None = None
    """If the CTAs are laid along the dimensions, and not dealt the tiles in turn."""
    sharing: str | None = None
    """One of the `SHARINGS`."""

    @property
    def tiles(self) -> int:
        return self.whole + self.shared

    @property
    def stream_columns(self) -> int:
        """The most Stream-K columns into which both the shared tiles and the CTAs divide evenly."""
        return math.gcd(self.shared, self.ctas)

    @property
    def slots(self) -> int:
        """Tiles of scratch memory for parked accumulators."""
        return self.shared * self.splits or (self.ctas if self.shared else 0)

    @property
    def adds_partials(self) -> bool:
        """Whether partial sums are added. If not, each element is summed in data-parallel's order, and has its bits."""
        return self.shared > 0 and (self.splits > 0 or self.shared < self.ctas)


def row_capacity(m: int) -> int:
    """M rounded up. One plan, and one set of launch arguments, serves every M that rounds to the same."""
    return m if m <= 1 else min(m + -m % (16 if m <= 64 else 64), 2**31 - 1)  # every call asks, so no `round_up`


def ragged_capacity(length: int) -> int:
    """`row_capacity` for the dimension that groups share out. The device counts the tiles, so it can be coarse."""
    return min(round_up(length, max(2 ** length.bit_length() // 16, 16)), 2**31 - 1)


def at_capacity(problem: Problem) -> Problem:
    """The problem with its sizes rounded up, which is planned in its place."""
    cut = problem.groups and problem.groups.cut
    if cut == "rows":
        return problem._replace(m=ragged_capacity(problem.m), k=max(problem.k, 1))
    if cut:
        return problem._replace(k=max(ragged_capacity(problem.k) if cut == "depth" else problem.k, 1))
    return problem._replace(m=row_capacity(problem.m))


def count_tiles(problem: Problem, tile: Tile) -> tuple[int, int]:
    """Tile rows and tile columns of one matrix."""
    rows = problem.m if problem.groups else row_capacity(problem.m)
    return ceil_div(rows, tile.m), ceil_div(problem.n, tile.n)


def divide(schedule: str, tiles: int, steps: int, ctas: int, splits: int = 1) -> Work:
    """Use at most `ctas` CTAs and `splits` slices, and fewer where a unit would otherwise be empty."""
    cut = SCHEDULES[schedule].divide
    if parts := cut and cut(tiles, steps, ctas, splits):
        return Work(parts.ctas, tiles - parts.shared, parts.shared, parts.splits, steps)
    return Work(min(ctas, tiles), tiles, 0, 0, steps)


def ctas_in_cluster(multicast: str | None) -> int:
    return 2 ** len(multicast or "")


def sharings_of(work: Work, rows: int, cols: int, sms_in_fours: int) -> tuple[str | None, ...]:
    """The ways to share loads that can run. A cluster's CTAs must always have the same steps, of adjacent tiles."""
    if work.grid or work.ctas % 2:
        return None, IN_ORDER
    pairs = rows * cols % 2 == 0
    fours = rows % 2 == cols % 2 == work.ctas % 4 == 0 and work.ctas <= sms_in_fours
    return None, IN_ORDER, *("a",) * (pairs and cols > 1), *("b",) * (pairs and rows > 1), *("ab",) * fours


def multicast_shares(multicast: str, rows: int, cols: int) -> tuple[float, float]:
    """The shares of the tiles that have A in common, and B. An odd last row or column pairs up the other way."""
    if multicast == "ab":
        return 1, 1
    left_over = cols % 2 / cols if multicast == "a" else rows % 2 / rows
    return (1 - left_over, left_over) if multicast == "a" else (left_over, 1 - left_over)


def fit_grid(grid: Grid, rows: int, cols: int, steps: int) -> Grid:
    """The grid with no more CTAs along a dimension than it has tiles or steps."""
    return Grid(min(grid.m, rows), min(grid.n, cols), min(grid.k, steps))


def lay_grid(grid: Grid, rows: int, cols: int, steps: int) -> Work:
    grid, tiles = fit_grid(grid, rows, cols, steps), rows * cols
    return Work(grid.ctas, 0, tiles, grid.k, steps, grid) if grid.k > 1 else Work(grid.ctas, tiles, 0, 0, steps, grid)


def divide_problem(
    problem: Problem, tile: Tile, schedule: str, ctas: int, splits: int = 1, grid: Grid | None = None
) -> Work:
    (rows, cols), steps = count_tiles(problem, tile), ceil_div(problem.k, tile.k)
    if grid:
        return lay_grid(grid, problem.batch * rows, cols, steps)
    return divide(schedule, problem.batch * rows * cols, steps, ctas, splits)
