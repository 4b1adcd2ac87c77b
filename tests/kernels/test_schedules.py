"""Properties of the schedules: the planner's division of the work, and the device code that draws units from it."""

import itertools
import random
from collections import defaultdict
from types import SimpleNamespace

import pytest

from tilewright.planning.work import ctas_in_cluster, divide, multicast_shares, sharings_of

pytest.importorskip("triton")
pytest.importorskip("greenlet")


from dense_draws import UNIT_TILE, on_device, units_by_cta, walk

from tilewright.kernels import schedules
from tilewright.kernels.arguments import Tiling
from tilewright.kernels.tiles import locate as locate_tile
from tilewright.lowering import engine


def requests(schedule):
    """Tiles, steps, CTAs, splits and chiplets: all the smallest, then a seeded sample."""
    for tiles, steps, ctas in itertools.product(range(1, 8), range(1, 5), range(1, 7)):
        yield tiles, steps, ctas, 1 + (tiles + ctas) % 4, 1
    pick = random.Random(schedule)
    for _ in range(30):
        ctas = pick.choice([pick.randint(2, 24), pick.randint(2, 24), 132])
        yield pick.randint(1, 3 * ctas), pick.randint(1, 70), ctas, pick.randint(2, 6), pick.choice([1, 1, 3, 8])


@pytest.fixture(scope="module")
def runs():
    """For each schedule, its divisions of the work with the units that every CTA draws."""
    found = defaultdict(list)
    for schedule in ("data_parallel", "split_k", "stream_k"):
        for tiles, steps, ctas, splits, chiplets in requests(schedule):
            work = divide(schedule, tiles, steps, ctas, splits)
            found[schedule].append(SimpleNamespace(tiles=tiles, sms=ctas, work=work, ctas=units_by_cta(work, chiplets)))
    return found


each_schedule = pytest.mark.parametrize("schedule", ["data_parallel", "split_k", "stream_k"])


def pieces_by_tile(run):
    """Each tile's units in the order of K, with the CTAs that draw them."""
    pieces = defaultdict(list)
    for cta, units in enumerate(run.ctas):
        for unit in units:
            pieces[unit.col].append((cta, unit))
    return {tile: sorted(found, key=lambda piece: piece[1].begin) for tile, found in pieces.items()}


@each_schedule
def test_every_step_of_every_tile_is_done_once(runs, schedule):
    for run in runs[schedule]:
        done = {
            tile: [step for _, unit in pieces for step in range(unit.begin, unit.end)]
            for tile, pieces in pieces_by_tile(run).items()
        }
        assert done == {tile: list(range(run.work.steps)) for tile in range(run.tiles)}, run.work


@each_schedule
def test_no_unit_is_empty_and_no_cta_is_idle(runs, schedule):
    for run in runs[schedule]:
        assert 1 <= run.work.ctas <= run.sms, run.work
        assert all(run.ctas), run.work
        assert all(unit.begin < unit.end for units in run.ctas for unit in units), run.work


@pytest.mark.parametrize("schedule", ["data_parallel", "split_k"])
def test_dealt_units_are_even(runs, schedule):
    for run in runs[schedule]:
        counts = [len(units) for units in run.ctas]
        assert max(counts) - min(counts) <= 1, run.work
        slices = [unit.end - unit.begin for units in run.ctas for unit in units if unit.slot >= 0]
        assert max(slices, default=0) - min(slices, default=0) <= 1, run.work


def test_streamed_shares_differ_by_at_most_one_step(runs):
    for run in runs["stream_k"]:
        shares = [sum(unit.end - unit.begin for unit in units) for units in run.ctas]
        assert max(shares) - min(shares) <= 1, run.work


@pytest.mark.parametrize("schedule", ["data_parallel", "split_k"])
def test_slices_are_parked_where_the_reduce_kernel_looks_and_nobody_waits(runs, schedule):
    for run in runs[schedule]:
        work = run.work
        assert not any(unit.stream_columns for units in run.ctas for unit in units)
        for tile, pieces in pieces_by_tile(run).items():
            slots = [-1] if tile < work.whole else list(range(tile - work.whole, work.slots, work.shared))
            assert [(unit.slot, unit.partials) for _, unit in pieces] == [(slot, 0) for slot in slots], work


def test_each_parked_partial_has_one_taker_with_a_higher_id(runs):
    for run in runs["stream_k"]:
        for *heads, (taker, tail) in pieces_by_tile(run).values():
            assert tail.slot == -1, run.work
            awaited = [
                int(on_device(schedules.slot_behind, tail, taker, places)) for places in range(tail.partials, 0, -1)
            ]
            assert [(cta, unit.slot, unit.partials) for cta, unit in heads] == [(cta, cta, 0) for cta in awaited]
            assert all(0 <= slot < min(taker, run.work.slots) for slot in awaited), run.work


def test_a_cta_parks_once_and_before_it_waits(runs):
    for run in runs["stream_k"]:
        for units in run.ctas:
            events = ["wait" if unit.partials else "park" for unit in units if unit.partials or unit.slot >= 0]
            assert events in ([], ["park"], ["wait"], ["park", "wait"]), run.work


def test_hand_over_is_for_tiles_no_longer_than_a_share(runs):
    seen = set()
    for run in runs["stream_k"]:
        work = run.work
        if work.shared:
            hands_over = bool(engine.schedule_of(work).resumes)
            shares = [sum(unit.end - unit.begin for unit in units if unit.col >= work.whole) for units in run.ctas]
            assert hands_over == (work.steps <= min(shares)) == (not work.adds_partials), work
            assert hands_over or run.tiles < work.ctas, work
            if hands_over:
                assert all(len(pieces) <= 2 for pieces in pieces_by_tile(run).values()), work
            seen.add(hands_over)
    assert seen == {False, True}


def unit_of(tiling, tile):
    """A tile's unit, which is the same by reciprocals as by the divisions that groups and collectives make."""
    tilings = (tiling, engine.with_reciprocals(tiling, engine.schedule_of(divide("data_parallel", 1, 1, 1))))
    divided, multiplied = (on_device(locate_tile, each, tile, 1, 1, constants=[UNIT_TILE]) for each in tilings)
    assert [*map(int, divided)] == [*map(int, multiplied)]
    return multiplied


def locate(tiling, tile):
    rows, cols, band, inner = tiling
    return tuple(map(int, unit_of(Tiling(rows, cols, 1, band, inner, None), tile)[:4]))


@pytest.mark.parametrize(("outer", "inner"), [(1, 1), (2, 3)])
def test_locate_reaches_every_tile_once(outer, inner):
    for rows, cols in itertools.product(range(1, 8), (1, 2, 5)):
        places = list(itertools.product(range(outer), range(inner), range(rows), range(cols)))
        for band in range(1, rows + 1):
            tiling = (rows, cols, band, inner)
            assert sorted(locate(tiling, tile) for tile in range(len(places))) == places, tiling


@pytest.mark.parametrize("multicast", ["a", "b", "ab"])
def test_a_cluster_s_ctas_have_the_same_steps_of_tiles_side_by_side(multicast):
    pick, size, seen = random.Random(multicast), ctas_in_cluster(multicast), set()
    corners = {1: [(0, 0), (0, 1)], 2: [(0, 0), (1, 0)], 3: [(0, 0), (0, 1), (1, 0), (1, 1)]}
    for _ in range(250):
        batch, rows, cols, steps = pick.randint(1, 2), pick.randint(1, 6), pick.randint(1, 6), pick.randint(1, 5)
        schedule = pick.choice(["data_parallel", "split_k", "stream_k"])
        work = divide(schedule, batch * rows * cols, steps, pick.randint(1, 20), pick.randint(2, 3))
        if multicast not in sharings_of(work, rows, cols, 132):
            continue
        seen.add((bool(work.shared), bool(work.splits)))
        band = pick.randint(1, 3) * (2 if "b" in multicast or cols % 2 else 1)
        tiling, ctas = Tiling(rows, cols, steps, band, 1, None, engine._COMMON[multicast]), units_by_cta(work)
        tiles = [unit_of(tiling, tile) for tile in range(work.tiles)]
        places = [(int(tile.outer), int(tile.row), int(tile.col)) for tile in tiles]
        assert sorted(places) == list(itertools.product(range(batch), range(rows), range(cols)))
        for first in range(0, work.ctas, size):
            for units in zip(*ctas[first : first + size], strict=True):
                assert len({(unit.begin, unit.end) for unit in units}) == 1, work
                outer, row, col = places[units[0].col]
                (common,) = {int(tiles[unit.col].common) for unit in units}
                assert [places[unit.col] for unit in units] == [(outer, row + r, col + c) for r, c in corners[common]]
        shares = [sum(int(tile.common) & bit != 0 for tile in tiles) / len(tiles) for bit in (1, 2)]
        assert shares == pytest.approx(multicast_shares(multicast, rows, cols)), (rows, cols, band)
    assert seen >= {(False, False), (True, False)}


def test_locate_walks_down_a_band_before_it_moves_right():
    walk = [locate((3, 2, 2, 1), tile)[2:] for tile in range(6)]
    assert walk == [(0, 0), (1, 0), (0, 1), (1, 1), (2, 0), (2, 1)]


@pytest.mark.parametrize("chiplets", [1, 2, 6, 8])
def test_seats_are_a_permutation_that_keeps_a_chiplet_together(chiplets):
    for ctas in (*range(1, 34), 228, 303, 304):
        by_chiplet = sorted(range(ctas), key=lambda cta: cta % chiplets)
        positions = [int(on_device(schedules.remap_cta, cta, ctas, constants=[chiplets])) for cta in by_chiplet]
        assert positions == list(range(ctas))


# The limits: 2**30 tiles, and a K of 2**31 - 1 in steps of 16.
HUGE = [(2**30, 2**27), (2**30 - 1, 3), (263, 2**27 - 1), (5, 2**27), (2**20 + 7, 2**12 + 1)]


@pytest.mark.parametrize(("tiles", "steps"), HUGE)
@pytest.mark.parametrize("schedule", ["split_k", "stream_k"])
def test_products_past_32_bits_do_not_wrap(schedule, tiles, steps):
    work = divide(schedule, tiles, steps, 132, 26)
    assert work.shared
    skipped = work.whole // work.ctas
    assert skipped * work.ctas == work.whole
    units = [unit for cta in range(work.ctas) for unit in walk(work, cta, skipped=skipped)]
    pieces = [(unit.col * steps + unit.begin, unit.col * steps + unit.end) for unit in units]
    begins, ends = zip(*sorted(pieces), strict=True)
    assert (*begins, tiles * steps) == (work.whole * steps, *ends)


def test_locate_reaches_the_last_of_the_most_tiles():
    assert locate((2**15, 2**15, 11, 1), 2**30 - 1) == (0, 0, 2**15 - 1, 2**15 - 1)
    assert locate((2, 2, 2, 2**14), 2**30 - 1) == (2**14 - 1, 2**14 - 1, 1, 1)
