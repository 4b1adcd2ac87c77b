"""`tw.Quantized`, in every operation that takes scales, and the bare scales that are refused."""

import copy
import io
import pickle

import pytest
import torch
from moe_layers import CPU
from targets import BF16, FP32, short_name

import tilewright as tw

E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
SCALINGS = ["tensor", "row", (1, 128), (128, 128)]


def uneven(target, *shape):
    """Rows, columns and blocks differ in size, so that a scale in the wrong place shows."""
    *_, rows, cols = shape
    sizes = torch.logspace(-1, 0, rows)[:, None] * torch.logspace(0, -1, cols) ** 0.5
    return (torch.randn(shape) * sizes * 2.0 ** torch.randint(-2, 3, (*shape[:-2], 1, 1))).to(target.device, BF16)


def assert_near(found, expected, share=0.006):
    """bf16 rounds to 0.002 in the mean, and FP8 tensor cores keep about 14 bits."""
    assert found.shape == expected.shape
    assert (found.double() - expected).norm() <= share * expected.norm()


def meant(operand):
    return operand.dequantize(torch.float64)


@pytest.mark.parametrize("scaling", SCALINGS, ids=short_name)
def test_it_stands_for_the_matrix_either_way_round(scaling):
    x = torch.randn(2, 200, 300) * torch.logspace(-1, 0, 300)
    q = tw.quantize(x, scaling)
    values, scale = q
    assert isinstance(q, tw.Quantized) and (q.shape, q.mT.shape) == (x.shape, x.mT.shape)
    assert q[0] is values is q.values and q[1] is scale is q.scale
    assert (q.dequantize() - x).norm() < 0.04 * x.norm()
    assert torch.equal(q.mT.dequantize(), q.dequantize().mT)
    assert q.dequantize(BF16).dtype == BF16 and q.to("meta").scale.is_meta


@pytest.mark.newest
def test_it_can_be_saved_and_copied():
    q, file = tw.quantize(torch.randn(130, 260), (128, 128)), io.BytesIO()
    torch.save({"weight": q}, file)
    for restored in (torch.load(io.BytesIO(file.getvalue()), weights_only=True)["weight"], copy.deepcopy(q)):
        assert type(restored) is tw.Quantized and torch.equal(restored.dequantize(), q.dequantize())
    assert pickle.dumps(tw.Quantized, 0).startswith(b"ctilewright\nQuantized\n")


@pytest.mark.parametrize(("shape", "scaling"), [((256, 256), (128, 128)), ((4, 512), "row"), ((2, 256), (1, 128))])
def test_a_weight_s_scales_cannot_be_turned(target, shape, scaling):
    x, weight = tw.quantize(uneven(target, 8, shape[1]), (1, 128)), tw.quantize(uneven(target, *shape), scaling)
    assert_near(tw.linear(x, weight, backend=target.backend), meant(x) @ meant(weight).mT)
    for bare in (weight.scale, weight.scale.mT):
        with pytest.raises(ValueError, match=r"scale_b has shape .* fits both .* tw\.Quantized\(weight, scale\)"):
            tw.linear(x.values, weight.values, scale_a=x.scale, scale_b=bare)


@pytest.mark.parametrize("scaling", SCALINGS, ids=short_name)
def test_bare_scales_that_read_in_one_way_give_the_same_bits(scaling):
    x, weight = tw.quantize(torch.randn(5, 384), "row"), tw.quantize(torch.randn(256, 384), scaling)
    bare = tw.linear(x.values, weight.values, scale_a=x.scale, scale_b=weight.mT.scale)
    assert torch.equal(tw.linear(x, weight), bare) and torch.equal(tw.matmul(x, weight.mT), bare)
    assert torch.equal(tw.linear(x.values, weight, scale_a=x.scale), bare)
    plan = tw.explain(x.to("meta"), weight.to("meta").mT, device="h100")
    assert plan.problem.eight_bit.scalings[1] == (scaling if isinstance(scaling, str) else short_name(scaling))


@pytest.mark.parametrize("dtype", [BF16, torch.float64, E8M0], ids=short_name)
@pytest.mark.parametrize("sms", [None, 2])
def test_scales_may_have_any_float_dtype(layer_target, dtype, sms):
    target = layer_target
    x, (values, _) = tw.quantize(uneven(target, 8, 384), (1, 128)), tw.quantize(uneven(target, 256, 384), (128, 128))
    scale = 2.0 ** torch.randint(-12, -6, (2, 3), device=target.device)
    options = {"backend": target.backend, "sms": sms}
    expected = tw.linear(x, tw.Quantized(values, scale), **options)
    assert torch.equal(tw.linear(x, tw.Quantized(values, scale.to(dtype)), **options), expected)


def test_a_budget_s_cast_reads_every_e8m0_code(kernel_target):
    from tilewright.ops.auxiliary import KernelPasses

    if kernel_target.backend == "hopper":
        pytest.skip("casts are the same kernel on both backends")
    codes = torch.arange(256, dtype=torch.uint8, device=kernel_target.device).view(E8M0)
    torch.testing.assert_close(KernelPasses(2).cast(codes, FP32), codes.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("scaling", SCALINGS, ids=short_name)
def test_a_stack_of_weights(target, scaling):
    x, weights = tw.quantize(uneven(target, 20, 256), (1, 128)), tw.quantize(uneven(target, 2, 256, 256), scaling)
    found = tw.grouped_matmul(x, weights.mT, sizes=[7, 13], backend=target.backend)
    assert_near(
        found, torch.cat([rows @ w.mT for rows, w in zip(meant(x).split([7, 13]), meant(weights), strict=True)])
    )


@pytest.mark.parametrize("scalings", [*[(each,) * 3 for each in SCALINGS], SCALINGS[1:], SCALINGS[::-1][1:]], ids=str)
@pytest.mark.parametrize("differing", ["m", "k", None])
def test_lists_bring_each_member_s_scales(scalings, differing, target=CPU):
    sizes = [{"m": 130, "n": 144, "k": 160} | ({differing: size} if differing else {}) for size in (144, 16, 272)]
    xs, weights = (
        [tw.quantize(uneven(target, each[side], each["k"]), how) for each, how in zip(sizes, scalings, strict=True)]
        for side in "mn"
    )
    found = tw.grouped_matmul(xs, [weight.mT for weight in weights], backend=target.backend)
    for result, x, weight in zip(found, xs, weights, strict=True):
        assert_near(result, meant(x) @ meant(weight).mT)


@pytest.mark.parametrize("differing", ["m", "k"])
def test_lists_on_our_kernels_under_a_budget(layer_target, differing):
    with tw.sm_budget(4):
        test_lists_bring_each_member_s_scales(SCALINGS[1:], differing, layer_target)


def test_blocks_that_would_run_across_groups_of_k_are_refused():
    a, b = tw.quantize(torch.randn(16, 256), (1, 128)), tw.quantize(torch.randn(32, 256), "row").mT
    with pytest.raises(ValueError, match=r"a has scales in blocks of K.*lists of tw\.Quantized"):
        tw.grouped_matmul(a, b, torch.tensor([100, 256]))
    a = tw.quantize(a.dequantize(), "row")
    found = tw.grouped_matmul(a, b, torch.tensor([100, 256]))
    assert_near(found[1], meant(a)[:, 100:] @ meant(b)[100:])


@pytest.mark.newest
def test_compiled_code_takes_it_makes_it_and_returns_it():
    def layer(x, weight, experts):
        hidden = tw.quantize(tw.linear(tw.quantize(x, (1, 128)), weight), "row")
        return hidden, tw.grouped_matmul(hidden, experts.mT, sizes=[3, 5])

    given = (
        torch.randn(8, 256),
        tw.quantize(torch.randn(256, 256), (128, 128)),
        tw.quantize(torch.randn(2, 16, 256), "row"),
    )
    hidden, found = torch.compile(layer, fullgraph=True, backend="aot_eager")(*given)
    assert type(hidden) is tw.Quantized and torch.equal(found, layer(*given)[1])


@pytest.mark.newest
def test_an_exported_program_takes_it():
    class Layer(torch.nn.Module):
        def forward(self, x, weight):
            return tw.linear(tw.quantize(x, "row"), weight)

    given, file = (torch.randn(8, 256), tw.quantize(torch.randn(256, 256), (128, 128))), io.BytesIO()
    torch.export.save(torch.export.export(Layer(), given), file)
    assert torch.equal(torch.export.load(file).module()(*given), Layer()(*given))


VALUES = torch.ones(256, 384).to(E4M3)


@pytest.mark.parametrize(
    ("weight", "options", "message"),
    [
        (tw.Quantized(VALUES, torch.ones(3, 2)), {}, r"weight.scale has shape \[3, 2\].*lie as the values do"),
        (tw.Quantized(VALUES, torch.ones(256)), {}, r"weight.scale has shape \[256\].*as many dimensions"),
        (tw.Quantized(VALUES, torch.ones(1, 384)), {}, "a scale for each element along K"),
        (tw.Quantized(VALUES, 0.5), {}, "weight.scale has type float"),
        (tw.Quantized(VALUES, torch.ones(2, 3, dtype=torch.uint8)), {}, "view exponents as torch.float8_e8m0fnu"),
        (tw.Quantized(VALUES.float(), torch.ones(2, 3)), {}, "weight.values has dtype float32"),
        (tw.Quantized(VALUES, torch.ones(2, 3)), {"scale_b": torch.ones(3, 2)}, "leave scale_b unset"),
    ],
)
def test_a_wrong_one_is_refused_with_the_cure(weight, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tw.linear(tw.quantize(torch.randn(4, 384), "row"), weight, **options)


# The expert layer


def expert_layer(target, width, scaling=(128, 128)):
    weights, ids = torch.randn(9, 3, device=target.device).softmax(-1).topk(2)
    gate, up, down = (uneven(target, 3, *shape) * 0.2 for shape in ((width, 256), (width, 256), (256, width)))
    return uneven(target, 9, 256), gate, up * 4, tw.quantize(down, scaling), ids, weights


def dequantized_layer(x, gate_up, down, *routing):
    return tw.moe(x.float(), gate_up.dequantize(), down.dequantize(), *routing, backend="torch").double()


@pytest.mark.parametrize("scaling", SCALINGS, ids=short_name)
def test_fp8_experts_take_any_scaling(layer_target, scaling):
    x, gate, up, down, *routing = expert_layer(layer_target, 224, scaling)
    gate_up = tw.quantize(torch.cat([gate, up], 1), scaling)
    for _ in range(3):  # a small call is replayed
        found = tw.moe(x, gate_up, down, *routing, precision="fp8", backend=layer_target.backend)
        assert_near(found, dequantized_layer(x, gate_up, down, *routing), 0.07)


def test_the_scales_of_separate_gates_and_ups_are_refused_bare_and_right_by_the_cure(layer_target):
    x, *halves, down, ids, weights = expert_layer(layer_target, 224)
    values, scales = zip(*(tw.quantize(half, (128, 128)) for half in halves), strict=True)
    with pytest.raises(ValueError, match=r"gate_up_scale reads in two ways.*I = 224.*tw\.Quantized"):
        tw.moe(x, torch.cat(values, 1), down[0], ids, weights, gate_up_scale=torch.cat(scales, 1), down_scale=down[1])

    by_row = torch.cat([each.repeat_interleave(128, 1)[:, :224] for each in scales], 1)
    gate_up = tw.Quantized(torch.cat(values, 1), by_row)
    found = tw.moe(x, gate_up, down, ids, weights, precision="fp8", backend=layer_target.backend)
    expected = tw.moe(x.float(), torch.cat(halves, 1).float(), down.dequantize(), ids, weights, backend="torch")
    assert_near(found, expected.double(), 0.09)


@pytest.mark.parametrize("sms", [None, 2])
def test_experts_scales_in_e8m0_give_the_bits_of_fp32_ones(layer_target, sms):
    x, gate, up, down, *routing = expert_layer(layer_target, 128)
    gate_up = tw.quantize(torch.cat([gate, up], 1), (128, 128))
    first, second = (each.scale.to(E8M0) for each in (gate_up, down))
    options = {"backend": layer_target.backend, "sms": sms}
    bare = (x, gate_up.values, down.values, *routing)
    expected = tw.moe(*bare, gate_up_scale=first.float(), down_scale=second.float(), **options)
    assert torch.equal(tw.moe(*bare, gate_up_scale=first, down_scale=second, **options), expected)
    experts = tw.Quantized(gate_up.values, first), tw.Quantized(down.values, second)
    assert torch.equal(tw.moe(x, *experts, *routing, precision="fp8", **options), expected)


@pytest.mark.newest
def test_precision_and_the_experts_go_together():
    x, gate, up, down, *routing = expert_layer(CPU, 128)
    gate_up = torch.cat([gate, up], 1)
    experts = tw.quantize(gate_up, (128, 128)), down
    with pytest.raises(TypeError, match="gate_up has dtype bfloat16 and down has float8_e4m3fn; pass both"):
        tw.moe(x, gate_up, down, *routing, precision="fp8")
    with pytest.raises(ValueError, match="precision='fp4' is unknown"):
        tw.moe(x, *experts, *routing, precision="fp4")
    compiled = torch.compile(tw.moe, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(x, *experts, *routing, precision="fp8"), tw.moe(x, *experts, *routing, precision="fp8"))


@pytest.mark.parametrize("scaling", SCALINGS, ids=short_name)
@pytest.mark.parametrize("depths", [(128, 100), (0, 300, 40), (64, 0)], ids=short_name)
def test_groups_of_k_may_be_short_or_empty(scaling, depths):
    xs, weights = ([tw.quantize(torch.randn(lines, depth), scaling) for depth in depths] for lines in (16, 256))
    found = tw.grouped_matmul(xs, [weight.mT for weight in weights])
    for result, x, weight in zip(found, xs, weights, strict=True):
        assert_near(result, meant(x) @ meant(weight).mT)
