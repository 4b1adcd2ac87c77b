"""The kernels that only the tuner tries, and how it compiles them."""

from dataclasses import replace

import pytest
import torch

import tilewright as tw
from tilewright.measure.workload import Workload
from tilewright.planning import hopper
from tilewright.planning.devices import CATALOG
from tilewright.planning.planner import config_of
from tilewright.shapes import Shape
from tilewright.spec.plan import Plan, Tile

triton = pytest.importorskip("triton")
pytest.importorskip("cuda.bindings")


def test_consumers_of_128_rows_compile_cleanly(in_compiler_process):
    usual = Workload(Shape(0, 1024, 2048, 1024, backend="hopper")).explain(CATALOG["h100"])
    plan = replace(usual, tile=Tile(256, 128, 64), warps=8, stages=3, ping_pong=False)
    assert not in_compiler_process("offline.inspection:defects_of_plan", plan)


def test_amds_options_reach_the_compiler_and_a_warm_cache_starts_no_worker(in_compiler_process, tmp_path):
    assert in_compiler_process("offline.ahead:compile_twice", str(tmp_path)) == ([1, 0], (2, 16, 2))


def test_a_kernel_that_kills_the_compiler_fails_all_its_plans(in_compiler_process, tmp_path):
    failures = in_compiler_process("offline.ahead:failures_when_the_compiler_dies", str(tmp_path))
    assert failures == ["it does not compile: it crashed (Aborted)"] * 2


@pytest.mark.parametrize(
    ("tile", "groups", "activation"),
    [(Tile(128, 192, 64), (), "gelu"), (Tile(128, 128, 64), (8,), "swiglu")],
    ids=["dense", "grouped"],
)
def test_ping_pong_compiles_cleanly_with_its_panels_merged(in_compiler_process, tile, groups, activation):
    a, b = (torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in ((4096, 512), (*groups, 2048, 512)))
    offs = torch.empty(groups, dtype=torch.int32, device="meta") if groups else None
    pinned = Plan("hopper", tile, "data_parallel", 132, warps=8, stages=5, ping_pong=True)
    plan = tw.explain(a, b.mT, offs=offs, activation=activation, device="h100", schedule=pinned)
    assert hopper.merged_panels(plan.problem, config_of(plan))
    # Newer Tritons put two values on the stack at the kernel's entry. docs/architecture.md lists the spill.
    known = {"hopper_gemm: spills 8 bytes"} if groups and not triton.__version__.startswith("3.6") else set()
    assert set(in_compiler_process("offline.inspection:defects_of_plan", plan)) <= known
