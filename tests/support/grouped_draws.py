"""Run the device code that tabulates groups and draws their units."""

import dataclasses
import itertools
import random
from types import SimpleNamespace

import torch
import triton
import triton.language as tl
from simulator.launcher import run_launch

import tilewright as tw
from tilewright.kernels.schedules import draw, exists, first_turn, read_schedule
from tilewright.kernels.tiles import Unit
from tilewright.lowering.engine import lower
from tilewright.lowering.grouped_operands import HostWords, describe_grouped
from tilewright.runtime.launch import Buffer, Constant, Launch, Pointer
from tilewright.spec.plan import Request, Tile

TILE = Tile(64, 64, 64)
FIELDS = tl.constexpr(len(Unit._fields))
MOST_UNITS = tl.constexpr(512)
SCHEDULES = ["data_parallel", "dynamic", "split_k", "stream_k"]


@triton.jit
def record_units(log, tiling, given_schedule, scheduler, CONFIG: tl.constexpr):
    cta, ctas = tl.program_id(0), tl.num_programs(0)
    schedule = read_schedule(given_schedule, CONFIG)
    log += cta * (MOST_UNITS * FIELDS)
    unit, turn = draw(schedule, tiling, scheduler, first_turn(schedule, tiling, cta, ctas, 1), cta, ctas, CONFIG)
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
