"""A schedule is one entry in the table: a toy one is accepted, planned, explained, tuned, soaked and computed."""

import dataclasses
import itertools

import pytest
import torch

import tilewright as tw
from tilewright.commands.cli.arguments import parse_schedule
from tilewright.commands.soak.products import _schedule_sets
from tilewright.planning.space import Space
from tilewright.planning.work import divide
from tilewright.shapes.fields import from_fields
from tilewright.spec.plan import Request
from tilewright.spec.schedule_table import SCHEDULES, Parts, ScheduleDefinition

HALVES = ScheduleDefinition(
    "{tiles} are halved, and the halves drawn by ticket",
    "the last wave's tiles are halved",
    cuts="slices",
    by_ticket=True,
    clusters=True,  # which tickets must overrule
    divide=lambda tiles, steps, ctas, splits: Parts(min(ctas, 2 * tiles), tiles, 2) if steps > 1 else None,
    grouped_variants=lambda occasion: [(occasion.sms, 2)] if occasion.is_named else [],
)


@pytest.fixture(autouse=True)
def _with_halves(monkeypatch):
    monkeypatch.setitem(SCHEDULES, "halves", HALVES)


def planned(**options):
    a = torch.empty(512, 512, dtype=torch.bfloat16, device="meta")
    return tw.explain(a, a.T, device="h100", **options)


def test_a_new_entry_is_known_everywhere():
    plan = planned(schedule="halves")
    assert (plan.schedule, plan.splits, plan.multicast) == ("halves", 2, None)
    assert "tiles are halved, and the halves drawn by ticket; a second kernel sums them" in str(plan)
    assert planned(schedule=tw.Plan.from_dict(plan.to_dict())) == plan
    assert planned(schedule=dataclasses.replace(plan, multicast="b")).multicast is None
    with pytest.raises(ValueError, match="schedule='halves' adds partial sums"):
        planned(schedule="halves", batch_invariant=True)

    assert parse_schedule("halves") == "halves"
    assert from_fields({"m": 8, "n": 8, "k": 8, "schedule": "halves"}).schedule == "halves"
    variations = Space(plan.problem, plan.device, Request()).variations(planned(schedule="data_parallel"))
    assert "halves" in {each.schedule for each in variations}
    assert all("halves" in itertools.chain(*_schedule_sets(is_grouped)) for is_grouped in (False, True))


def test_a_new_entry_runs_a_dense_product(kernel_target):
    a, b = kernel_target.operands(72, 64, 256)
    plan = tw.explain(a, b, backend=kernel_target.backend, schedule="halves", sms=3)
    plan = dataclasses.replace(plan, tile=plan.tile._make((64, 64, 64)), warps=4, stages=3, swapped=False)
    with tw.trace() as trace:
        kernel_target.check(a, b, schedule=plan)
    (product,) = [kernel for kernel in trace.kernels if kernel.name.endswith("_gemm")]
    assert sorted((unit.steps.start, unit.steps.stop) for unit in product.units) == [(0, 2), (0, 2), (2, 4), (2, 4)]


def test_a_new_entry_runs_a_grouped_product(kernel_target):
    a, b = kernel_target.grouped_operands("rows", 2, 24, 64, 256)
    options = {"sizes": kernel_target.integers([20, 4]), "schedule": "halves"}
    assert "the last wave's tiles are halved" in tw.explain(a, b, backend=kernel_target.backend, **options).reasons
    kernel_target.check_grouped(a, b, **options)


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_plan_s_counts_give_its_division_again(name):
    for tiles, steps, ctas, splits in itertools.product(range(1, 12), range(1, 5), range(1, 9), range(1, 4)):
        work = divide(name, tiles, steps, ctas, splits)
        assert divide(name, tiles, steps, work.ctas, max(work.splits, 1)) == work


@pytest.mark.parametrize("name", SCHEDULES)
def test_an_entry_agrees_with_itself(name):
    entry = SCHEDULES[name]
    assert (entry.cuts is None) == (entry.divide is None)
    assert not (entry.by_ticket and (entry.clusters or entry.cuts == "shares"))
    for tiles, steps, ctas in itertools.product(range(1, 12), range(1, 5), range(1, 9)):
        work = divide(name, tiles, steps, ctas, 3)
        assert not work.shared or entry.cuts == ("slices" if work.splits else "shares")
        assert work.ctas <= ctas
        assert work.splits <= steps
