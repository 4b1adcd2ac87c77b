"""Shape files, workloads, records, the command line and the `four-bit` suite know quantised weights."""

from dataclasses import replace

import pytest
import torch
from targets import BF16

import tilewright as tw
from tilewright.commands.bench import four_bit
from tilewright.commands.bench.cases import ShapeCase
from tilewright.measure.baselines import baseline_for
from tilewright.measure.workload import Workload
from tilewright.planning import tuned
from tilewright.planning.devices import CATALOG
from tilewright.planning.space import Space
from tilewright.planning.work import at_capacity
from tilewright.shapes.fields import from_fields
from tilewright.shapes.shape import shape_of
from tilewright.spec.plan import Request

H100, SIZES = CATALOG["h100"], {"m": 32, "n": 256, "k": 384, "dtype": "bf16"}
FIELDS = [
    {"b_dtype": "mxfp4", "bias": True, "activation": "swiglu"},
    {"b_dtype": "nvfp4", "groups": 3, "pass": "forward"},
    {"b_dtype": "int4", "layout": "row-row"},
    {"b_dtype": "int4", "group_size": 32, "zero_point": True, "act_order": True, "scale_dtype": "fp16"},
    {"b_dtype": "int4", "group_size": 384, "dtype": "fp16"},
    {"b_dtype": "e4m3", "scale_b": "128x128", "groups": 3, "pass": "dgrad"},
    {"b_dtype": "int8", "scale_b": "row", "scale_dtype": "bf16"},
]


@pytest.mark.parametrize("fields", FIELDS, ids=str)
def test_a_shape_is_that_of_its_own_call_which_torch_and_we_compute(fields):
    workload = Workload(from_fields(SIZES | fields))
    assert shape_of(workload.problem_on(H100), Request()).fields() == SIZES | fields
    tensors = workload.operands("cpu")
    workload.verify(workload.run, tensors)
    assert 0.3 < tensors.out.float().std() < 2 and workload.bytes_moved < Workload(from_fields(SIZES)).bytes_moved * 3
    workload.verify_baseline(baseline_for(workload, tensors).run, tensors)
    with pytest.raises(AssertionError):
        workload.verify(lambda each: each.out.zero_(), tensors)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"b_dtype": "mxfp4", "k": 48}, "packed along 48 elements, in groups of 32"),
        ({"b_dtype": "int4", "n": 192, "layout": "row-row"}, "packed along 192 elements.*another group_size"),
        ({"b_dtype": "int4", "group_size": 96}, "use 32, 64, 128 or all 384"),
        ({"b_dtype": "nvfp4", "zero_point": True}, "zero_point cannot be combined with b_dtype 'nvfp4'"),
        ({"b_dtype": "int4", "scale_b": "row"}, "scale_b cannot be combined"),
        ({"b_dtype": "e4m3"}, "give its scale_b"),
        ({"b_dtype": "int4", "dtype": "fp32"}, "b_dtype 'int4' differs from dtype 'fp32'.*use dtype bf16 or fp16"),
        ({"b_dtype": "int4", "groups": 2, "pass": "wgrad"}, "a quantised weight is frozen"),
        ({"act_order": True}, "act_order is for a quantised weight"),
    ],
)
def test_a_wrong_shape_is_refused_with_the_cure(fields, message):
    with pytest.raises(ValueError, match=message):
        from_fields(SIZES | fields)


def test_recorded_shapes_name_the_format(tmp_path):
    x, weight = torch.randn(8, 128, dtype=BF16, requires_grad=True), tw.quantize(torch.randn(64, 128), "mxfp4")
    with tw.record_shapes(tmp_path / "shapes.csv"):
        tw.linear(x, weight).sum().backward()
    from tilewright.shapes import read_shapes

    found = [(each.b_dtype, each.layout, each.k) for each in read_shapes(tmp_path / "shapes.csv")]
    assert found == [("mxfp4", None, 128), ("mxfp4", "row-row", 64)]


@pytest.mark.parametrize("groups", [None, 8])
def test_the_tuner_tries_both_ways_and_a_record_holds_either(records_folder, groups):
    workload = Workload(
        from_fields({"m": 512 * (groups or 1), "n": 4096, "k": 4096, "b_dtype": "int4", "groups": groups})
    )
    problem = workload.problem_on(H100)
    space = Space(at_capacity(problem), H100, Request())
    by_repack = {plan.repack: plan for plan in space.openings(exhaustive=True)[::-1]}
    assert by_repack.keys() == {(), ("b",)}
    for plan in by_repack.values():
        assert {(each.backend, each.repack) for each in space.variations(plan)} == {(plan.backend, plan.repack)}
        tuned.save(problem, H100, Request(), [replace(plan, measured_us=1.0)])
        found = workload.explain(H100)
        assert found == plan and found.source == "tuned"
    assert Workload(workload.shape._replace(backend="hopper")).explain(H100).source == "model"


def test_tune_times_a_quantised_weight(records_folder, kernel_target):
    if kernel_target.backend != "triton":
        pytest.skip("one backend's kernels show it")
    x, weight = kernel_target.randn(8, 128), tw.quantize(kernel_target.randn(64, 128), "int4")
    best, *_ = tw.tune(x, weight.mT, backend="triton", schedule="data_parallel")
    assert best.measured_us > 0 and tw.explain(x, weight.mT, backend="triton", schedule="data_parallel") == best


def test_every_product_of_the_suite_has_a_plan():
    for case in four_bit.FOUR_BIT:
        baseline, ours = four_bit.against_16_bits(case, "hopper")
        assert (baseline.role, ours.options) == ("baseline", {"backend": "auto"}) and case.family in four_bit.FAMILIES
        if isinstance(case, ShapeCase):
            assert ours.plan("h100").problem.coding.turned == (case.family == four_bit.GRADIENT)
            assert case.flops == baseline.case.flops and case.bytes_moved < baseline.case.bytes_moved


@pytest.mark.parametrize(("name", "backward"), [("mxfp4", True), ("int4", False), ("nvfp4", False)])
def test_the_suite_s_layers_pass_their_check_and_wrong_ones_fail(name, backward, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    case = four_bit.FourBitMoeCase(9, experts=3, top_k=2, hidden=128, intermediate=128, format=name, backward=backward)
    candidates = four_bit.against_16_bits(case, "torch")
    for each in candidates:
        each.check(each.case.operands("cpu"))
    assert 0.25 < case.bytes_moved / case.in_16_bits.bytes_moved < 0.31
    with pytest.raises(AssertionError, match="the result"):
        case.verify_other(lambda given: (-candidates[1](given)[0], candidates[1](given)[1]), case.operands("cpu"))
