"""Products of 16-bit tokens and a quantised weight, against those of the dequantised one."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from coded_weights import E4M3, E5M2, KINDS, MAIN_KINDS, coded, plan_that
from targets import BF16, FP16, FP32, launched_plans, short_name

import tilewright as tw
from tilewright.lowering import torch_weights
from tilewright.lowering.views import View
from tilewright.measure.accuracy import assert_accurate
from tilewright.measure.grouped_accuracy import assert_grouped_accurate
from tilewright.planning import decoding, planner, portable
from tilewright.spec.problem import Device

_ON_CPU = [("torch", None), ("interpreter", "in place"), ("interpreter", "expanded"), ("simulator", "expanded")]
_ON_GPU = [pytest.param(*case, marks=pytest.mark.gpu) for case in (("triton", "in place"), ("hopper", "expanded"))]
in_every_way = pytest.mark.parametrize(("target", "way"), _ON_CPU + _ON_GPU, indirect=["target"])
in_both_ways = pytest.mark.parametrize(("target", "way"), _ON_CPU[:3] + _ON_GPU, indirect=["target"])
on_cpu_in_both_ways = pytest.mark.parametrize(("target", "way"), _ON_CPU[:3], indirect=["target"])
ALWAYS_EXPANDS = {"backend": "hopper", "batch_invariant": True}
GPT_OSS_GATE = tw.Gated(interleaved=True, limit=7.0, gate_scale=1.702, up_offset=1.0)


def run(target, way, a, b, **options):
    """The product, dense or grouped, in the given way."""
    if way is not None:
        options["schedule"] = plan_that(way, a, b, backend=target.backend, **options)
    with launched_plans() as plans:
        result = (tw.grouped_matmul if b.dim() == 3 else tw.matmul)(a, b, backend=target.backend, **options)
    assert way is None or [("b" in plan.repack) for plan in plans] == [way == "expanded"]
    return result


def check(target, way, a, b, **options):
    others = ("out", "preact_out", "schedule", "sms", "batch_invariant")
    formula = {name: each for name, each in options.items() if name not in others}
    if "c" in formula:
        formula["c"] = formula["c"].clone()
    result, judge = run(target, way, a, b, **options), assert_grouped_accurate if b.dim() == 3 else assert_accurate
    judge(result, a, b.dequantize(a.dtype), **formula)
    if "preact_out" in options:
        linear = {name: each for name, each in formula.items() if name not in ("activation", "c")}
        judge(options["preact_out"], a, b.dequantize(a.dtype), **linear)
    return result


@pytest.fixture
def little_scratch(monkeypatch):
    """Room for 256 columns of one small matrix, so that small products take several slabs."""
    monkeypatch.setattr(decoding, "MOST_EXPANDED_BYTES", 256 * 128 * 2)
    monkeypatch.setattr(torch_weights, "ELEMENTS_AT_ONCE", 1)
    planner._cheapest.cache_clear()
    yield
    planner._cheapest.cache_clear()


@in_both_ways
@pytest.mark.parametrize("kind", KINDS)
def test_every_format_with_partial_tiles_and_steps(target, way, kind):
    check(target, way, target.randn(5, 320), coded(kind, 136, 320, device=target.device).mT)


@in_both_ways
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "int4-order"])
def test_every_format_across_its_lines(target, way, kind):
    check(target, way, target.randn(5, 136), coded(kind, 136, 320, device=target.device))


@pytest.mark.parametrize("batch_invariant", [False, True])
@pytest.mark.parametrize("lines", [1, 2, 136])
def test_a_scale_for_each_element_of_a_line(target, lines, batch_invariant):
    """With one line of scales, that is a weight which is stored as K×N and scaled by output channel."""
    if batch_invariant and target.backend == "torch":
        pytest.skip("torch is not batch-invariant")
    weight = tw.Quantized(torch.randn(136, 320).to(E4M3), torch.rand(lines, 320) + 0.5).to(target.device)
    for b in (weight.mT, weight):
        check(target, None, target.randn(5, b.shape[0]), b, batch_invariant=batch_invariant)


@pytest.mark.parametrize("k", [320, 328])
@pytest.mark.parametrize("rows", [1, 40])
def test_what_lies_past_a_line_s_end_is_not_scaled(target, rows, k):
    """There the code is 0, which stands for -8. Times this scale that is infinite, though every value is finite."""
    words, scale = torch.full((512, k // 8), 0x79797979, dtype=torch.int32), torch.full((512, 1), 9000, dtype=FP16)
    weight, a = tw.Quantized(words, scale, "int4").to(target.device), target.randn(rows, k, dtype=FP16) / 256
    for backend in {target.backend, "auto"}:
        assert_accurate(tw.matmul(a, weight.mT, backend=backend), a, weight.mT.dequantize(FP16))


def every_code_and_scale(kind, dtype):
    """256 lines that each hold every code, under all 256 scales of a byte or as many that span the dtype."""
    counts = torch.arange(256, dtype=torch.uint8)
    codes, by_line = counts.expand(256, 256).contiguous(), counts[:, None]
    if kind == "mxfp4":
        return tw.Quantized(codes[:, ::17].contiguous(), by_line.contiguous(), kind)
    if kind == "nvfp4":
        return tw.Quantized(
            codes[:, ::17].contiguous(), by_line.repeat(1, 2).view(E4M3), kind, global_scale=torch.tensor(0.37)
        )
    floats = (by_line.int() * 257 - 2**15).short().view(dtype)
    if kind == "int4":
        return tw.Quantized(codes[:, ::17].contiguous().view(torch.int32), floats, kind, zero_point=by_line % 16)
    return tw.Quantized(
        codes.view({"e4m3": E4M3, "e5m2": E5M2, "int8": torch.int8}[kind]).reshape(256, 256), floats.float()
    )


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=short_name)
@pytest.mark.parametrize("kind", ["mxfp4", "nvfp4", "int4", "e4m3", "e5m2", "int8"])
def test_every_code_and_scale_decodes_to_the_bits_of_dequantize(kernel_target, kind, dtype):
    """The expansion is read where it lies, as a product would hide a NaN's place and a zero's sign."""
    if kernel_target.backend == "hopper":
        pytest.skip("the expansion is the same kernel on both backends")
    from tilewright.lowering.coded import with_weight_apart
    from tilewright.lowering.decoding import expansion
    from tilewright.lowering.operands import DenseCall, describe
    from tilewright.runtime.devices import device_of
    from tilewright.runtime.launch import Buffer, Pointer, Recipe
    from tilewright.runtime.program import Program

    weight = every_code_and_scale(kind, dtype).to(kernel_target.device)
    x, found = (
        kernel_target.randn(1, weight.shape[1], dtype=dtype),
        kernel_target.nans(256, max(weight.shape[1], 64), dtype=dtype),
    )
    operands, card = (
        describe(DenseCall(x, weight.mT, None, None, None, None, False, None, (1, 256), dtype)),
        device_of(x.device),
    )
    _, launches = expansion(
        operands, *decoding.slabs_of(operands.problem), Pointer(Buffer.OUT, 0, dtype, 16), card, card.sms
    )
    Program(Recipe(launches, 0, (), False), card, x.device)(
        with_weight_apart((x, weight, None, None, found)), 1, (1.0, 1.0)
    )

    found, expected = found[:, : weight.shape[1]], weight.dequantize(dtype)
    assert torch.equal(found.isnan(), expected.isnan())
    assert torch.equal(*[each.masked_fill(expected.isnan(), 0).view(torch.int16) for each in (found, expected)])


@in_every_way
@pytest.mark.parametrize("activation", ["swiglu", GPT_OSS_GATE], ids=["halves", "interleaved"])
def test_a_whole_epilogue(target, way, activation):
    options = {"bias": target.randn(272), "c": target.randn(70, 136), "preact_out": target.nans(70, 272), "alpha": 0.5}
    weight = coded("mxfp4", 272, 96, device=target.device)
    check(target, way, target.randn(70, 96), weight.mT, activation=activation, **options)


@pytest.mark.parametrize("target", ["interpreter"], indirect=True)
@pytest.mark.parametrize("kind", ["mxfp4", "e4m3-blocks"])
@pytest.mark.parametrize("form", ["plain", "halves", "interleaved", "turned"])
def test_descriptors_bring_the_same_bytes(target, monkeypatch, kind, form):
    """Only Hopper has them, and the simulator cannot decode. So the interpreter stands in, and stores by pointer."""
    from tilewright.lowering import engine

    monkeypatch.setattr(portable, "has_tma", lambda device: True)
    monkeypatch.setattr(View, "storable", False)
    activation, weights = {"halves": "swiglu", "interleaved": GPT_OSS_GATE}.get(form), coded(kind, 3, 272, 288)
    b = weights if form == "turned" else weights.mT
    with mock.patch.object(engine, "codes_by_tma", wraps=engine.codes_by_tma) as describing:
        check(target, "in place", target.randn(12, b.shape[1]), b, sizes=[3, 0, 9], activation=activation)
    assert describing.called


@pytest.mark.parametrize("target", ["interpreter"], indirect=True)
def test_tiles_that_are_not_swapped_as_on_amd(target, monkeypatch):
    monkeypatch.setattr(Device, "is_amd", True)
    weight = coded("int4", 64, 128)
    check(target, "in place", target.randn(5, 128), weight.mT, activation="swiglu")
    check(target, "in place", target.randn(5, 64), weight)


@pytest.mark.parametrize("schedule", ["split_k", "stream_k", "dynamic", tw.Grid(1, 2, 2)], ids=str)
@pytest.mark.parametrize("target", ["interpreter", pytest.param("triton", marks=pytest.mark.gpu)], indirect=True)
def test_every_schedule_decodes_in_place(target, schedule):
    a, b = target.randn(5, 1344), coded("int4", 272, 1344, device=target.device).mT
    plan = plan_that("in place", a, b, backend="triton", schedule=schedule, sms=4, activation="swiglu")
    assert plan.schedule == (schedule if isinstance(schedule, str) else "grid")
    check(target, "in place", a, b, schedule=schedule, sms=4, activation="swiglu")


@in_every_way
@pytest.mark.parametrize("is_turned", [False, True])
def test_groups_of_rows(target, way, is_turned):
    weights = coded("mxfp4", 3, 160, 96, device=target.device)
    b = weights if is_turned else weights.mT
    options = {"sizes": target.integers([3, 0, 20, 9]), "weight_indices": target.integers([2, 1, 0, 7])}
    check(target, way, target.randn(40, b.shape[1]), b, bias=target.randn(3, b.shape[2]), **options)


@on_cpu_in_both_ways
@pytest.mark.parametrize("kind", ["nvfp4", "int4-zeros", "e4m3-blocks", "e5m2-tensor"])
def test_each_member_of_a_stack_has_its_own_scales(target, way, kind):
    check(target, way, target.randn(3, 9, 64), coded(kind, 3, 144, 64).mT, sizes=[9, 2, 5], activation="swiglu")


@pytest.mark.parametrize("shape", [(), (3,), (3, 1, 1), (3, 16, 1)], ids=short_name)
def test_a_global_scale_for_all_each_matrix_or_each_row(layer_target, shape):
    weights = replace(coded("nvfp4", 3, 16, 32), global_scale=torch.rand(shape) / 100).to(layer_target.device)
    check(layer_target, None, layer_target.randn(6, 32), weights.mT, sizes=[1, 2, 3])


@pytest.mark.parametrize(("target", "way"), [_ON_CPU[0], *_ON_CPU[2:], _ON_GPU[1]], indirect=["target"])
class TestInSlabs:
    @pytest.mark.parametrize("activation", [None, "swiglu", GPT_OSS_GATE], ids=["plain", "halves", "interleaved"])
    @pytest.mark.parametrize("kind", ["nvfp4", "e4m3-blocks"])
    def test_columns(self, target, way, little_scratch, kind, activation):
        width, weight = 600 // (2 if activation else 1), coded(kind, 600, 128, device=target.device)
        out = target.randn(7, 608)[:, :width]
        options = {"bias": target.randn(600), "c": out, "out": out, "preact_out": target.nans(7, 600)}
        plan = tw.explain(target.randn(7, 128), weight.mT, device="h100", **ALWAYS_EXPANDS)
        assert "in 3 slabs" in str(plan)
        check(target, way, target.randn(7, 128), weight.mT, activation=activation, **options)

    @pytest.mark.parametrize("kind", ["int4-zeros", "int4-order"])
    def test_columns_that_share_lines(self, target, way, little_scratch, kind):
        check(target, way, target.randn(7, 100), coded(kind, 100, 544, device=target.device), activation="swiglu")

    def test_experts_and_spare_rows(self, target, way, little_scratch):
        weights, out = coded("int4-order", 3, 272, 64, device=target.device), target.randn(30, 272)
        options = {"sizes": target.integers([3, 8, 4, 9]), "weight_indices": target.integers([2, -1, 0, 2])}
        check(
            target,
            way,
            target.randn(30, 64),
            weights.mT,
            bias=target.randn(3, 272),
            c=out,
            out=out,
            beta=0.5,
            **options,
        )


def test_expanded_weights_keep_to_their_memory():
    pytest.importorskip("triton")
    from recipes import example_recipe

    x = torch.empty(65536, 7168, dtype=BF16, device="meta")
    for shape, options in (((131072, 7168), {}), ((256, 4096, 7168), {"offs": x.new_empty(256, dtype=torch.int32)})):
        plan = tw.explain(x, tw.quantize(x.new_empty(shape), "mxfp4").mT, device="h100", **ALWAYS_EXPANDS, **options)
        assert 200 * 2**20 < example_recipe(plan).scratch_bytes <= (256 + 32) * 2**20


@on_cpu_in_both_ways
def test_odd_tokens_and_weights_with_gaps(target, way):
    values, scale = coded("int8-row", 40, 2 * 51)
    check(target, way, target.randn(2, 51, 3).mT, tw.Quantized(values[:, ::2], scale.double()).mT)
    whole = coded("int4-row", 40, 112)
    check(target, way, target.randn(97)[1:], replace(whole, values=whole.values[:, 1:13]).mT)
    check(target, way and "expanded", target.randn(73)[1:], replace(whole, values=whole.values[:, 1:10]).mT)


@pytest.mark.parametrize("shape", [(0, 16, 32), (3, 0, 32), (3, 16, 0)], ids=short_name)
def test_empty_products(layer_target, shape):
    m, n, k = shape
    weight, bias = coded("mxfp4", n, k, device=layer_target.device), layer_target.randn(n)
    found = tw.linear(layer_target.randn(m, k), weight, bias, backend=layer_target.backend)
    assert torch.equal(found, bias.expand(m, n))


@pytest.mark.parametrize("kind", ["int4", "int4-order"])
def test_one_plan_serves_other_row_counts_and_tensors(layer_target, kind):
    with launched_plans() as plans:
        for rows in (3, 14):
            x, weight = layer_target.randn(rows, 128), coded(kind, 24, 128, device=layer_target.device)
            assert_accurate(tw.linear(x, weight, backend=layer_target.backend), x, weight.dequantize(BF16).mT)
    assert len(plans) == 1


def test_batch_invariant_rows(layer_target):
    x, weight = layer_target.randn(150, 320), coded("int4", 40, 320, device=layer_target.device)
    options = {"backend": layer_target.backend, "batch_invariant": True}
    assert torch.equal(tw.linear(x, weight, **options)[:2], tw.linear(x[:2], weight, sms=2, **options))


@pytest.mark.parametrize("kind", [*MAIN_KINDS, "e4m3-blocks"])
def test_auto_decodes_in_place_for_few_rows_and_expands_for_many(kind):
    weight = coded(kind, 1, 4096).to("meta")
    weight = replace(
        weight,
        values=weight.values.expand(8192, *weight.values.shape[1:]).contiguous(),
        scale=weight.scale.expand(64 if kind[0] == "e" else 8192, -1),
    )
    few, many = (
        tw.explain(torch.empty(rows, 4096, dtype=BF16, device="meta"), weight.mT, device="h100") for rows in (8, 8192)
    )
    assert (few.backend, few.repack) == ("hopper", ()) and "decodes the" in str(few)
    assert (many.backend, many.repack) == ("hopper", ("b",)) and "is expanded" in str(many)


X, WEIGHT = torch.ones(4, 64, dtype=BF16), coded("int4", 8, 64)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tw.linear(X.to(FP32), WEIGHT), r"a has dtype float32.*pass a in bf16 or fp16"),
        (lambda: tw.linear(X[:, :32], WEIGHT), "make their K sizes, 32 and 64, equal"),
        (lambda: tw.linear(X, WEIGHT.to("meta")), r"b\.values is on meta"),
        (lambda: tw.linear(X, coded("int4", 2, 8, 64)), "use tw.grouped_matmul for a stack"),
        (lambda: tw.linear(X, WEIGHT, scale_b=torch.ones(1)), "leave scale_b unset"),
        (lambda: tw.linear(X, WEIGHT, scale_a=torch.ones(1)), "dequantise 8-bit operands"),
        (lambda: tw.linear(X, WEIGHT, precision="fp8"), "is in int4, which serves only as the weight"),
        (lambda: tw.linear(tw.quantize(X, "row"), WEIGHT), "beside bf16 or fp16 tokens"),
        (lambda: tw.matmul(WEIGHT, X.mT), "a is in int4"),
        (lambda: tw.grouped_matmul(X, WEIGHT.mT, sizes=[64]), r"pass a stack of \[G, K, N\]"),
        (lambda: tw.grouped_matmul([X], coded("int4", 1, 8, 64).mT), "a is a list"),
        (lambda: tw.linear(X, replace(WEIGHT, scale=WEIGHT.scale.clone().requires_grad_())), "is frozen; detach it"),
        (lambda: tw.linear(X[:1], WEIGHT, out=WEIGHT.scale.mT), r"b\.scale"),
        (lambda: tw.linear(X, replace(WEIGHT, scale=0.5)), r"b\.scale has type float"),
        (lambda: tw.linear(X, replace(WEIGHT, format="INT4")), r"b\.format='INT4' is unknown; use one of"),
        (lambda: tw.linear(X, replace(WEIGHT, scale=WEIGHT.scale[:, 0])), r"b\.scale has shape \[8\].* \[..., N, 1\]"),
    ],
)
def test_a_wrong_call_is_refused_with_the_cure(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
