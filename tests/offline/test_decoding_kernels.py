"""The kernels that read a quantised weight compile, do not spill, and decode in the registers that they multiply."""

import pytest

from offline.spills import beyond_spills
from tilewright.measure.workload import Workload
from tilewright.planning.devices import CATALOG
from tilewright.shapes import Shape

triton = pytest.importorskip("triton")
pytest.importorskip("cuda.bindings")

GPT_OSS = {"groups": 32, "bias": True, "activation": "swiglu", "interleaved": True, "limit": 7.0, "up_offset": 1.0}
GPTQ = {"b_dtype": "int4", "zero_point": True, "scale_dtype": "fp16", "act_order": True}
IN_PLACE = {
    "int4": Shape(0, 16, 6144, 4096, "bf16", b_dtype="int4"),
    "int4 in fp16, gated": Shape(0, 64, 6144, 4096, "fp16", b_dtype="int4", group_size=32, activation="swiglu"),
    "gptq": Shape(0, 16, 6144, 4096, "bf16", **GPTQ),
    "nvfp4": Shape(0, 32, 6144, 4096, "bf16", b_dtype="nvfp4"),
    "block FP8": Shape(0, 16, 6144, 4096, "bf16", b_dtype="e4m3", scale_b="128x128", activation="swiglu"),
    "gpt-oss": Shape(0, 4096, 5760, 2880, "bf16", b_dtype="mxfp4", preact=True, **GPT_OSS),
    "gpt-oss's gradient": Shape(0, 4096, 5760, 2880, "bf16", b_dtype="mxfp4", groups=32, pass_name="dgrad"),
}


def plan_of(shape, card="h100"):
    return Workload(shape).explain(CATALOG[card])


@pytest.mark.parametrize("backend", ["auto", "triton"])
@pytest.mark.parametrize("name", IN_PLACE)
def test_in_place(in_compiler_process, name, backend):
    plan = plan_of(IN_PLACE[name]._replace(backend=backend))
    assert (plan.backend == "hopper") == (backend == "auto" and "gradient" not in name) and "b" not in plan.repack
    assert in_compiler_process("offline.inspection:defects_of_plan", plan) == []


@pytest.mark.parametrize("name", [name for name in IN_PLACE if "gradient" not in name])
def test_no_value_is_decoded_over_one_that_is_being_multiplied(in_compiler_process, name):
    assert in_compiler_process("offline.inspection:operands_written_in_flight", plan_of(IN_PLACE[name])) == []


@pytest.mark.parametrize("name", ["int4", "nvfp4", "gpt-oss"])
def test_decoded_values_stay_in_registers(in_compiler_process, name):
    plan = plan_of(IN_PLACE[name]._replace(backend="triton"))
    assert in_compiler_process("offline.inspection:layouts_of_codes", plan) == ["linear"]


@pytest.mark.parametrize(("rows", "n"), [(1, 28672), (1, 4096), (16, 2048)])
@pytest.mark.parametrize("name", [name for name in IN_PLACE if "gpt-oss" not in name])
def test_beside_a_few_rows(in_compiler_process, name, rows, n):
    plan = plan_of(IN_PLACE[name]._replace(m=rows, n=n))
    # docs/architecture.md lists the spill.
    assert plan.thin and beyond_spills(in_compiler_process("offline.inspection:defects_of_plan", plan), 40) == []


@pytest.mark.parametrize("card", ["a100", "b200", "rtx5090", "mi300x"])
@pytest.mark.parametrize("name", ["block FP8", "gpt-oss"])
def test_on_other_cards(in_compiler_process, card, name):
    plan = plan_of(IN_PLACE[name]._replace(m=64, preact=False), card)
    defects = in_compiler_process("offline.inspection:defects_of_plan", plan)
    # docs/architecture.md lists the spill on later releases.
    assert "b" not in plan.repack and beyond_spills(defects, 0 if triton.__version__.startswith("3.6") else 160) == []


@pytest.mark.parametrize("sms", [None, 16])
@pytest.mark.parametrize("coding", [{"b_dtype": "mxfp4"}, GPTQ | {"pass_name": "dgrad"}], ids=["mxfp4", "gptq"])
def test_expanded_in_slabs_of_experts(in_compiler_process, coding, sms):
    plan = plan_of(Shape(0, 65536, 4096, 4096, "bf16", groups=16, backend="hopper", sms=sms, **coding))
    assert "in 2 slabs" in str(plan)
    assert in_compiler_process("offline.inspection:defects_of_preparing", plan, sms) == []
