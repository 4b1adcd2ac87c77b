"""The host's walk of a schedule gives the units that the device code draws, CTA by CTA and in order."""

import dataclasses
import itertools
import random

import pytest

pytest.importorskip("triton")
pytest.importorskip("greenlet")

import dense_draws as dense_device
import grouped_draws as grouped_device

from tilewright.kernels.arguments import Tiling
from tilewright.lowering.engine import lower
from tilewright.planning.walk import HostUnit, deal_of, dealt_units, dense_deal, units_by_cta
from tilewright.planning.work import divide, lay_grid, ragged_capacity
from tilewright.spec.plan import Grid


def on_host(unit, tile, cta):
    awaited = range(cta - unit.partials * unit.stream_columns, cta, unit.stream_columns or 1)
    return HostUnit(tile, unit.begin, unit.end, unit.slot >= 0, awaited)


def assert_same_dense_walk(work, cols, chiplets):
    drawn = [
        [on_host(unit, unit.row * cols + unit.col, cta) for unit in units]
        for cta, units in enumerate(dense_device.units_by_cta(work, chiplets))
    ]
    deal = dense_deal(work, cols)
    assert units_by_cta(deal, chiplets) == drawn, work
    assert sum(map(len, drawn)) <= deal.most_units


@pytest.mark.parametrize("schedule", ["data_parallel", "split_k", "stream_k"])
def test_dense_schedules(schedule):
    pick = random.Random(schedule)
    for _ in range(40 if schedule == "stream_k" else 10):
        ctas = pick.randint(1, 12)
        work = divide(schedule, pick.randint(1, 3 * ctas), pick.randint(1, 20), ctas, pick.randint(2, 5))
        assert_same_dense_walk(work, work.tiles, pick.choice([1, 3, 8]))


def test_dense_grids(monkeypatch):
    pick = random.Random(0)
    for _ in range(12):
        rows, cols, steps = (pick.randint(1, 6) for _ in range(3))
        tiling = Tiling(rows, cols, steps, 1, 1, None)
        monkeypatch.setattr(dense_device, "Tiling", lambda *_, tiling=tiling: tiling)
        grid = Grid(*(pick.randint(1, 3) for _ in range(3)))
        assert_same_dense_walk(lay_grid(grid, rows, cols, steps), cols, pick.choice([1, 3]))


@pytest.fixture
def both_walks(monkeypatch):
    """Gives the host's deal for a grouped product, and the units that the device draws."""

    def run(cut, sizes, spare, other, n, schedule, ctas, grid=None, **how):
        deals = []

        def lower_and_deal(operands, plan, device, request):
            # In bands of one row, the order of the tiles in a group is that of their corners.
            plan = dataclasses.replace(plan, band=1, grid=grid, splits=grid.k if grid else plan.splits)
            deals.append(deal_of(plan, request, sizes))
            return lower(operands, plan, device, request)

        monkeypatch.setattr(grouped_device, "lower", lower_and_deal)
        found = grouped_device.walk(cut, sizes, spare, other, n, schedule, ctas, **how)
        steps = grouped_device.expected_steps(found)
        long_first = cut == "depth" and schedule not in ("stream_k", "grid")
        long = {
            group
            for group, size in enumerate(sizes)
            if long_first and size > 2 * ragged_capacity(sum(sizes) + spare) // len(sizes)
        }
        tiles = sorted(steps, key=lambda tile: (not steps[tile], tile[0] not in long, tile))
        return deals[0], [
            [on_host(unit, tiles.index((unit.outer, unit.row, unit.col, unit.k, unit.stop)), cta) for unit in units]
            for cta, units in enumerate(found.ctas)
        ]

    return run


@pytest.mark.parametrize("cut", ["rows", "depth"])
@pytest.mark.parametrize("schedule", [*grouped_device.SCHEDULES, "grid"])
def test_grouped_schedules(both_walks, cut, schedule):
    pick = random.Random(cut + schedule)
    loads = [([0, 0], 70), ([0, 100, 60, 700, 1], 3), *itertools.islice(grouped_device.loads(cut + schedule), 6, None)]
    for sizes, spare in loads[: None if schedule == "stream_k" else 4]:
        other, n = pick.choice([72, 136] if cut == "depth" else [136, 520]), pick.choice([72, 136])
        grid = Grid(pick.randint(1, 2), pick.randint(1, 2), pick.randint(1, 2)) if schedule == "grid" else None
        ctas = grid.ctas if grid else pick.randint(2, 12)
        deal, drawn = both_walks(cut, sizes, spare, other, n, schedule, ctas, grid)
        if schedule == "dynamic":  # which CTA gets a ticket is a matter of timing
            assert dealt_units(deal) == sorted(itertools.chain(*drawn)), sizes
            assert all(units == sorted(units) for units in drawn), sizes
        else:
            assert units_by_cta(deal) == drawn, sizes


@pytest.mark.parametrize(
    ("cut", "sizes", "other", "schedule", "how", "cuts"),
    [
        ("rows", [64] * 13, 4096, "stream_k", {"named": False}, True),
        ("rows", [64] * 11, 4096, "stream_k", {"named": False}, False),
        ("rows", [3, 60], 520, "stream_k", {}, True),
        ("rows", [64] * 14, 520, "split_k", {}, True),
        ("depth", [900, 70, 0, 10], 64, "split_k", {}, True),
        ("depth", [9000, 10, 10], 64, "stream_k", {"batch_invariant": True}, False),
        ("depth", [640] * 13, 64, "stream_k", {"batch_invariant": True}, True),
    ],
)
def test_the_host_cuts_groups_where_the_device_does(both_walks, cut, sizes, other, schedule, how, cuts):
    deal, drawn = both_walks(cut, sizes, 0, other, 64, schedule, 12, **how)
    assert units_by_cta(deal) == drawn
    assert bool(deal.work.shared) == cuts
