"""The kernels of fp32 on Hopper compile, and keep the order of sums that their accuracy rests on."""

import pytest
import torch
from targets import FP32

import tilewright as tw
from offline.spills import beyond_spills
from tilewright.planning import choice
from tilewright.planning.devices import CATALOG
from tilewright.spec.plan import Request
from tilewright.spec.problem import EpilogueTypes, Problem, Storage

pytest.importorskip("triton")
pytest.importorskip("greenlet")
pytest.importorskip("cuda.bindings")

import triton
from simulator.menus import menu, with_config

PLAIN = Problem(1024, 2048, 1024, dtype=FP32, out_dtype=FP32)
ODD = {"a": Storage("column", aligned=False), "b": Storage("row", aligned=False), "out": Storage("row", aligned=False)}
on_both = pytest.mark.parametrize("backend", ["hopper", "triton"])


def widest_plan(problem, backend, schedule):
    plan = choice.explain(problem, CATALOG["h100"], Request(backend=backend))
    config = menu(backend, problem, plan.device)[0]
    return with_config(plan, config, schedule=schedule, ctas=7, splits=2 if schedule == "split_k" else 1)


@on_both
def test_turned_and_odd_with_a_gate(in_compiler_process, backend):
    problem = PLAIN._replace(m=1025, n=2050, k=1023, epilogue=EpilogueTypes(bias=FP32, activation=tw.Gated()), **ODD)
    defects = in_compiler_process("offline.inspection:defects_of_plan", widest_plan(problem, backend, "split_k"))
    # docs/architecture.md lists the products' spills on later releases.
    assert beyond_spills(defects, 0 if triton.__version__.startswith("3.6") else 80) == []
    assert not any(defect.startswith("reduce_splits") for defect in defects)


@on_both
def test_a_step_is_six_products_that_start_afresh(in_compiler_process, backend):
    plan = widest_plan(PLAIN, backend, "stream_k")
    assert in_compiler_process("offline.inspection:defects_of_plan", plan) == []
    consumers = 2 if backend == "hopper" else 1  # each has code of its own
    found = in_compiler_process("offline.inspection:wgmmas_accumulate", plan)
    assert found == [False, *[True] * 11] * consumers


@pytest.mark.parametrize(
    ("backend", "form"), [("hopper", "rows"), ("hopper", "depth"), ("triton", "depth"), ("hopper", "tf32 depth")]
)
def test_groups(in_compiler_process, backend, form, request):
    if "tf32" in form:
        request.getfixturevalue("tf32")
    x, offs = torch.empty(8192, 1024, device="meta"), torch.empty(8, dtype=torch.int32, device="meta")
    operands = (x, x.new_empty(8, 2048, 1024).mT) if form == "rows" else (x.T, x.new_empty(8192, 2048))
    plan = tw.explain(*operands, offs=offs, device="h100", backend=backend)
    assert in_compiler_process("offline.inspection:defects_of_plan", plan) == []
