"""The schedules that a caller lays out, or leaves to tickets."""

import dataclasses
import itertools

import numpy as np
import pytest
import torch
from targets import FORMS, dimensions

import tilewright as tw
from tilewright.spec.problem import ceil_div

SIZES = [70, 0, 3, 130]


def meta(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


def planned(m, n, k, **options):
    return tw.explain(meta(m, k), meta(n, k).T, device="h100", **options)


def product_of(trace):
    (product,) = [kernel for kernel in trace.kernels if kernel.name.endswith("_gemm")]
    return product


def on_small_tiles(target, a, b, **options):
    plan = tw.explain(a, b, backend=target.backend, **options)
    return dataclasses.replace(plan, tile=plan.tile._make((64, 64, 64)), warps=4, stages=3, swapped=False)


@pytest.mark.parametrize("counts", [(2, 3, 1), (3, 1, 2), (1, 1, 3)], ids=str)
def test_each_cta_keeps_to_its_rows_columns_and_slice(kernel_target, counts):
    grid, (a, b) = tw.Grid(*counts), kernel_target.operands(300, 200, 328)
    plan = dataclasses.replace(on_small_tiles(kernel_target, a, b, schedule=grid), grid=grid, ctas=grid.ctas)
    with tw.trace() as trace:
        kernel_target.check(a, b, schedule=plan)
    assert product_of(trace).ctas == grid.ctas
    assert max(kernel.ctas for kernel in trace.kernels) == grid.ctas
    seen = {
        (unit.cta, unit.corner[0] // 64 % grid.m, unit.corner[1] // 64 % grid.n, unit.steps.start * grid.k // 6)
        for unit in product_of(trace).units
    }
    places = itertools.product(range(grid.k), range(grid.n), range(grid.m))
    assert seen == {(cta, *place[::-1]) for cta, place in enumerate(places)}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("counts", [(3, 2, 1), (2, 1, 3)], ids=str)
def test_a_grid_runs_every_grouped_form(kernel_target, poisoned_memory, form, counts):
    a, b = kernel_target.grouped_operands(form, 4, *dimensions(form, 232, 72, 264))
    kernel_target.check_grouped(a, b, sizes=kernel_target.integers(SIZES), schedule=tw.Grid(*counts))


def test_a_grid_spans_the_rows_of_all_groups(kernel_target):
    a, b = kernel_target.grouped_operands("rows", 4, 203, 64, 64)
    options = {"sizes": kernel_target.integers(SIZES), "schedule": tw.Grid(2, 1)}
    options["schedule"] = on_small_tiles(kernel_target, a, b, **options)
    with tw.trace() as trace:
        kernel_target.check_grouped(a, b, **options)
    rows = sorted((unit.corner[0], unit.cta) for unit in product_of(trace).units)
    assert rows == [(0, 0), (64, 1), (70, 0), (73, 1), (137, 0), (201, 1)]


@pytest.mark.parametrize(("m", "n", "k"), [(1, 8, 72), (9, 40, 0), (0, 8, 8), (33, 47, 301)])
def test_a_grid_larger_than_the_product_is_cut_down(kernel_target, m, n, k):
    kernel_target.check(*kernel_target.operands(m, n, k), schedule=tw.Grid(2, 2, 2))


def test_whole_tiles_keep_their_bits_however_they_are_dealt(kernel_target):
    a, b = kernel_target.randn(2, 150, 264), kernel_target.randn(2, 264, 136, order="column")
    expected = kernel_target.check(a, b, schedule="data_parallel", batch_invariant=True)
    for schedule, sms in (("dynamic", None), ("dynamic", 3), (tw.Grid(3, 2), None)):
        assert torch.equal(kernel_target.matmul(a, b, schedule=schedule, sms=sms, batch_invariant=True), expected)


def test_tickets_leave_nothing_to_ctas_that_start_late():
    simulator = pytest.importorskip("simulator")
    a, b = torch.randn(300, 64).bfloat16(), torch.randn(64, 264).bfloat16()
    with simulator.simulated_hopper(resident=2), tw.trace() as trace:
        tw.matmul(a, b, schedule="dynamic", backend="hopper")
    assert product_of(trace).ctas > 2
    assert {unit.cta for unit in product_of(trace).units} <= {0, 1}


@pytest.mark.parametrize("backend", ["hopper", "triton"])
@pytest.mark.parametrize("counts", [(1, 1, 1), (4, 8, 1), (12, 11, 1), (33, 2, 2), (1, 1, 16)], ids=str)
def test_the_plan_has_the_grid_that_was_asked_for(backend, counts):
    plan = planned(4096, 4096, 4096, schedule=tw.Grid(*counts), backend=backend)
    assert (plan.schedule, plan.grid, plan.ctas, plan.splits) == ("grid", tw.Grid(*counts), np.prod(counts), counts[2])
    assert ceil_div(4096, plan.tile.m) >= counts[0]
    assert planned(4096, 4096, 4096, schedule=plan) == plan == tw.Plan._from_text(plan._text)


def test_dynamic_is_planned_only_when_asked_for():
    assert planned(4096, 4096, 4096, schedule="dynamic").schedule == "dynamic"
    plan = planned(4096, 4096, 4096, backend="hopper")
    assert "dynamic" not in [each.schedule for each in (plan, *plan.runners_up)]


@pytest.mark.parametrize(
    ("counts", "error", "message"),
    [
        ((0, 1, 1), ValueError, "m=0 is not positive"),
        ((1, -2, 1), ValueError, "n=-2 is not positive"),
        ((1, 1, 1.5), TypeError, "k=1.5 is not an integer"),
        ((True, 1), TypeError, "m=True is not an integer"),
    ],
)
def test_a_grid_takes_positive_integers(counts, error, message):
    with pytest.raises(error, match=message):
        tw.Grid(*counts)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"schedule": tw.Grid(4, 4, 2), "sms": 31}, r"Grid\(4, 4, 2\) has 32 CTAs, and the call may use 31 SMs"),
        ({"schedule": tw.Grid(19, 7)}, "has 133 CTAs, and the call may use 132 SMs"),
        ({"schedule": tw.Grid(1, 1, 2), "batch_invariant": True}, "adds partial sums"),
        ({"schedule": tw.Grid(1, 1), "backend": "torch"}, "cannot run schedule=Grid"),
        ({"schedule": tw.Grid(1, 1, 64)}, "would park over 2 GiB"),
    ],
)
def test_a_grid_that_cannot_run_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        planned(4096, 4096, 4096, **options)


def test_a_grid_must_fit_an_enclosing_budget_even_when_it_is_pinned():
    a, plan = torch.ones(4, 4), planned(512, 512, 512, schedule=tw.Grid(2, 2))
    tw.matmul(a, a, schedule=tw.Grid(4, 4))
    with tw.sm_budget(3), pytest.raises(ValueError, match="has 16 CTAs, and the call may use 3 SMs"):
        tw.matmul(a, a, schedule=tw.Grid(4, 4))
    with tw.sm_budget(3), pytest.raises(ValueError, match="has 4 CTAs, and the call may use 3 SMs"):
        planned(512, 512, 512, schedule=plan)
