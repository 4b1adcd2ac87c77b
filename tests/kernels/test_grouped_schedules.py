"""Properties of the schedules across groups: the real table kernel and the real draw, in the simulator."""

import dataclasses
import itertools
import random
from collections import Counter, defaultdict
from types import SimpleNamespace

import pytest
import torch

import tilewright as tw
from tilewright.spec.plan import Request, Tile

pytest.importorskip("triton")
pytest.importorskip("greenlet")

import triton
import triton.language as tl
from simulator.launcher import run_launch

from tilewright.kernels.schedules import draw, exists, first_turn, read_schedule
from tilewright.kernels.tiles import Unit
from tilewright.lowering.engine import lower
from tilewright.lowering.grouped_operands import describe_grouped
from tilewright.lowering.host_words import HostWords
from tilewright.runtime.launch import Buffer, Constant, Launch, Pointer

TILE = Tile(64, 64, 64)
FIELDS = tl.constexpr(len(Unit._fields))
MOST_UNITS = tl.constexpr(512)
SCHEDULES = ["data_parallel", "dynamic", "split_k", "stream_k"]


@triton.jit
def record_units(log, tiling, given_schedule, scheduler, CONFIG: tl.constexpr):
    cta, ctas = tl.program_id(0), tl.num_programs(0)
    schedule = read_schedule(given_schedule, CONFIG)
    log += cta * (MOST_UNITS * FIELDS)
    unit, turn = draw(schedule, tiling, scheduler, first_turn(schedule, cta, ctas, 1), cta, ctas, CONFIG)
    while exists(unit):
        for index in tl.static_range(FIELDS):
            tl.store(log + index, unit[index])
        log += FIELDS
        unit, turn = draw(schedule, tiling, scheduler, turn, cta, ctas, CONFIG)


def walk(cut, sizes, spare, other, n, schedule, ctas, batch_invariant=False, named=True):
    """Each CTA's units. `other` is K under ragged rows, and M under a ragged K."""
    total, bounds = sum(sizes) + spare, torch.tensor(sizes, dtype=torch.int32)
    shapes = ((total, other), (len(sizes), other, n)) if cut == "rows" else ((total, other), (total, n))
    a, b = (torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in shapes)
    plan = tw.explain(a if cut == "rows" else a.T, b, sizes=bounds.to("meta"), device="h100")
    choices = {"tile": TILE, "warps": 4, "stages": 3, "swapped": False, "band": 3}
    plan = dataclasses.replace(plan, **choices, schedule=schedule, ctas=ctas, splits=3)
    request = Request(None, schedule if named else "auto", batch_invariant)
    recipe = lower(describe_grouped(plan._form, HostWords()), plan, plan.device, request)
    prepare, product = recipe.launches[:2]
    job = prepare.arguments[1]

    log = torch.full((ctas, MOST_UNITS.value, FIELDS.value), -1, dtype=torch.int32)
    scratch = torch.full((recipe.scratch_bytes,), 255, dtype=torch.uint8)
    tensors = {Buffer.OUT: log, Buffer.BOUNDS: bounds, Buffer.SCRATCH: scratch}
    arguments = (
        Pointer(Buffer.OUT, 0, torch.int32, 4),
        job.tiling,
        job.schedule,
        product.arguments[product.kernel.arg_names.index("scheduler")],
        product.arguments[-1],
    )
    assert isinstance(arguments[-1], Constant)
    for launch in (prepare, Launch(record_units, ctas, arguments, {"num_warps": 1})):
        run_launch(launch, tensors, rows=total)
    units = [[Unit(*fields) for fields in rows[rows[:, Unit._fields.index("end")] >= 0].tolist()] for rows in log]
    return SimpleNamespace(cut=cut, sizes=sizes, spare=spare, other=other, n=n, ctas=units)


def loads(seed):
    yield from (([0], 5), ([0, 0, 0], 70), ([1], 0), ([0, 700, 0], 0), ([1] * 9, 1), ([64, 128, 65, 63], 0))
    pick = random.Random(seed)
    for _ in range(9):
        sizes = [pick.choice([0, 1, pick.randint(2, 200), pick.randint(2, 900)]) for _ in range(pick.randint(1, 7))]
        yield sizes, pick.choice([1, pick.randint(1, 200)])


@pytest.fixture(scope="module", params=itertools.product(["rows", "depth"], SCHEDULES), ids="-".join)
def runs(request):
    cut, schedule = request.param
    pick = random.Random(cut + schedule)
    return [
        walk(cut, *load, pick.choice([8, 136, 256]), pick.choice([8, 72, 256]), schedule, pick.randint(1, 12))
        for load in loads(cut + schedule)
    ]


def expected_steps(run):
    """For each tile: its group, row, column, first K and stop; and its steps."""
    ends = list(itertools.accumulate(run.sizes))
    spans = list(enumerate(zip([0, *ends], ends, strict=False)))
    cols = range(0, run.n, TILE.n)
    if run.cut == "depth":
        return {
            (group, row, col, start if stop > start else stop, stop): -(-(stop - start) // TILE.k)
            for group, (start, stop) in spans
            for row, col in itertools.product(range(0, run.other, TILE.m), cols)
        }
    return {
        (group, row, col, 0, stop): -(-run.other // TILE.k) * (group < len(ends))
        for group, (start, stop) in [*spans, (len(ends), (ends[-1], ends[-1] + run.spare))]
        for row, col in itertools.product(range(start, stop, TILE.m), cols)
    }


def pieces_by_tile(run):
    pieces = defaultdict(list)
    for cta, units in enumerate(run.ctas):
        for unit in units:
            pieces[unit.outer, unit.row, unit.col, unit.k, unit.stop].append((cta, unit))
    return {tile: sorted(found, key=lambda piece: (piece[1].begin, piece[1].end)) for tile, found in pieces.items()}


def steps_of(units):
    return sum(unit.end - unit.begin for unit in units)


def test_every_step_of_every_tile_is_done_once(runs):
    for run in runs:
        done = {
            tile: [step for _, unit in pieces for step in range(unit.begin, unit.end)]
            for tile, pieces in pieces_by_tile(run).items()
        }
        assert done == {tile: list(range(steps)) for tile, steps in expected_steps(run).items()}, run.sizes


def test_a_tile_is_finished_once_by_a_cta_that_waits_for_all_its_parts_or_not_at_all(runs):
    for run in runs:
        for *heads, (taker, tail) in pieces_by_tile(run).values():
            if tail.slot < 0:
                assert tail.partials == len(heads), run.sizes
                assert all(unit.slot == cta < taker and not unit.partials for cta, unit in heads), run.sizes
                assert len({later - cta for cta, later in itertools.pairwise([c for c, _ in heads] + [taker])}) <= 1
            else:  # the reduce kernel finishes it
                assert all(unit.slot >= 0 for _, unit in heads), run.sizes
        slots = Counter(unit.slot for units in run.ctas for unit in units if unit.slot >= 0)
        assert all(count == 1 and slot < len(run.ctas) for slot, count in slots.items()), run.sizes


def test_a_cta_parks_before_it_waits(runs):
    for run in runs:
        for units in run.ctas:
            events = ["wait" if unit.partials else "park" for unit in units if unit.partials or unit.slot >= 0]
            assert events in ([], ["park"], ["wait"], ["park", "wait"]), run.sizes


def test_stream_k_balances_a_ragged_k_by_steps():
    run = walk("depth", [7000, 1000, 0, 1000, 90, 1000], 0, 128, 128, "stream_k", 11)
    shares = [steps_of(units) for units in run.ctas]
    assert max(shares) - min(shares) <= 1


def test_stream_k_spreads_few_tiles_of_rows_over_all_ctas():
    run = walk("rows", [3, 0, 60], 500, 8192, 64, "stream_k", 12)
    assert {steps_of(units) for units in run.ctas} == {21, 22}


@pytest.mark.parametrize(("tiles", "cuts"), [(25, True), (35, False), (36, False), (3, True), (11, False)])
def test_the_device_declines_to_stream_where_that_would_save_too_little(tiles, cuts):
    run = walk("rows", [64] * tiles, 0, 4096, 64, "stream_k", 12, named=False)
    assert any(unit.partials for units in run.ctas for unit in units) == cuts


def test_long_tiles_are_dealt_first_and_blank_ones_last():
    (units,) = walk("depth", [0, 100, 60, 3000, 100], 0, 64, 64, "dynamic", 1).ctas
    assert [unit.outer for unit in units] == [3, 1, 2, 4, 0]


@pytest.mark.parametrize(("sizes", "cuts"), [([9000, 10, 10], False), ([640] * 13, True)])
def test_batch_invariance_cuts_only_tiles_that_can_be_handed_over(sizes, cuts):
    run = walk("depth", sizes, 0, 64, 64, "stream_k", 5, batch_invariant=True)
    assert max(len(pieces) for pieces in pieces_by_tile(run).values()) == 1 + cuts


@pytest.mark.parametrize("groups", [62, 63, 254, 255, 1022, 1023, 4200])
def test_the_table_spans_the_blocks_in_which_it_is_written(groups):
    sizes = [70 * (group % 61 == 0 or group == groups - 1) for group in range(groups)]
    run = walk("rows", sizes, 3, 8, 8, "dynamic", 2)
    assert pieces_by_tile(run).keys() == expected_steps(run).keys()
