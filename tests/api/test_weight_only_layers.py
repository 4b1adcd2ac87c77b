"""Gradients through frozen quantised weights, and the layers and compiled programs that take such weights."""

import io
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from coded_weights import KINDS, MAIN_KINDS, coded
from moe_layers import CPU
from targets import BF16, launched_plans
from torch.utils.flop_counter import FlopCounterMode

import tilewright as tw
from tilewright.planning import few_tokens
from tilewright.planning.devices import CATALOG
from tilewright.spec.problem import Coding

INTERLEAVED = tw.Gated(interleaved=True, gate_scale=1.702, up_offset=1.0)
"""gpt-oss's gate without its limit, at which a rounding would switch a whole gradient on or off."""


def assert_like_dequantized(function, arguments, backend="auto", runner=None):
    """The result and all gradients are near those of torch in fp32, on the dequantised weights."""

    def widened(each):
        if isinstance(each, tw.Quantized):
            return each.dequantize(BF16).float()
        return each.detach().float().requires_grad_(each.requires_grad) if each.is_floating_point() else each

    wide, results = [widened(each) for each in arguments], []
    for run, given, name in ((runner or function, arguments, backend), (function, wide, "torch")):
        result = run(*given, backend=name)
        trained = [each for each in given if getattr(each, "requires_grad", False)]
        grad = torch.randn(result.shape, generator=torch.Generator().manual_seed(0)).to(BF16).to(result)
        results.append([result, *(torch.autograd.grad(result, trained, grad) if trained else ())])
    for found, expected in zip(*results, strict=True):
        assert found.shape == expected.shape and (found.float() - expected).norm() <= 0.012 * expected.norm()


def trained(target, *shape):
    return target.randn(*shape).requires_grad_()


def gated_linear(x, weight, bias, c, **options):
    return tw.linear(x, weight, bias, activation="swiglu", c=c, alpha=0.5, **options)


def grouped(x, weights, bias, offs, **options):
    return tw.grouped_matmul(x, weights.mT, offs, bias=bias, **options)


def mlp(x, gate_up, down, bias, **options):
    return tw.mlp(x, gate_up, down, gate_up_bias=bias, c=x, **options)


def moe(x, gate_up, down, ids, weights, first_bias, down_bias, activation=INTERLEAVED, **options):
    biases = {"gate_up_bias": first_bias, "down_bias": down_bias}
    return tw.moe(x, gate_up, down, ids, weights, activation=activation, **biases, **options)


def arguments_of(function, target=CPU, kind="mxfp4"):
    def weight(*shape):
        return coded(kind, *shape, device=target.device)

    if function is gated_linear:
        return trained(target, 2, 5, 128), weight(48, 128), trained(target, 48), trained(target, 24)
    if function is grouped:
        return trained(target, 12, 64), weight(3, 48, 64), trained(target, 3, 48), target.integers([4, 4, 11])
    if function is mlp:
        return trained(target, 7, 64), weight(256, 64), weight(64, 128), trained(target, 256)
    weights, ids = torch.randn(2, 4, 4, device=target.device).softmax(-1).topk(2)  # the last id is no expert's
    experts = weight(3, 128, 64), weight(3, 64, 64)
    return (
        trained(target, 2, 4, 64),
        *experts,
        ids,
        weights.requires_grad_(),
        trained(target, 3, 128),
        trained(target, 3, 64),
    )


LAYERS = [gated_linear, grouped, mlp, moe]


@pytest.mark.parametrize("function", LAYERS)
def test_gradients_flow_to_all_but_the_weights(layer_target, function):
    assert_like_dequantized(function, arguments_of(function, layer_target), layer_target.backend)


@pytest.mark.parametrize("function", LAYERS)
def test_tokens_that_lie_by_columns_get_their_gradient(function):
    x, *others = arguments_of(function, CPU)
    assert_like_dequantized(function, [x.detach().mT.contiguous().mT.requires_grad_(), *others])


@pytest.mark.parametrize("target", ["torch", "interpreter"], indirect=True)
@pytest.mark.parametrize("kind", KINDS[1:])
def test_experts_of_every_format_are_trained_through(target, kind):
    assert_like_dequantized(moe, arguments_of(moe, target, kind), target.backend)


@pytest.mark.parametrize("kind", MAIN_KINDS)
@pytest.mark.parametrize("sms", [None, 3])
def test_a_repeated_layer_reads_each_call_s_experts(layer_target, kind, sms):
    for _ in range(2):
        arguments = [each.detach() if torch.is_tensor(each) else each for each in arguments_of(moe, layer_target, kind)]
        with tw.sm_budget(sms):
            found = moe(*arguments, backend=layer_target.backend)
        assert_like_dequantized(moe, arguments, runner=lambda *_, found=found, **__: found)


@pytest.mark.parametrize("target", ["simulator", pytest.param("triton", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize("kind", ["mxfp4", "nvfp4", "int4-zeros", "int4-order", "e4m3-blocks"])
def test_a_few_tokens_by_matrix_vector_products(target, kind):
    """Partial blocks, a choice that is dropped, and a count of choices that is no power of two."""
    activation = INTERLEAVED if kind == "mxfp4" else "swiglu"
    experts = coded(kind, 3, 64, 160, device=target.device), coded(kind, 3, 160, 32, device=target.device)
    routing = target.integers([[2, 3, 0]]), target.randn(1, 3)
    arguments = (target.randn(1, 160), *experts, *routing, target.randn(3, 64), target.randn(3, 160))
    with few_tokens.forced("few_tokens"), launched_plans() as plans:
        found = moe(*arguments, activation, backend=target.backend)
    assert bool(plans) == (kind == "int4-order")  # only the grouped path reads that one
    assert_like_dequantized(lambda *given, backend: moe(*given, activation), arguments, runner=lambda *_, **__: found)


@pytest.mark.parametrize(
    ("experts", "top_k", "hidden", "width", "expected"),
    [(128, 8, 2048, 768, [1, 2, 4, 8]), (256, 8, 7168, 256, [1, 2, 4, 8]), (32, 4, 2880, 2880, [1, 2, 4])],
    ids=["Qwen3", "DeepSeek-V3", "gpt-oss"],
)
def test_that_path_is_taken_where_it_was_timed_faster(experts, top_k, hidden, width, expected):
    card, coding = CATALOG["h200"], Coding("mxfp4", torch.uint8, (1, 32))
    stacks = [few_tokens.Stack(coding, (experts, *shape)) for shape in ((2 * width, hidden), (hidden, width))]
    rest = (top_k, stacks, BF16, card, card.sms, False)
    assert [tokens for tokens in (1, 2, 4, 8) if few_tokens.decodes_for_few_tokens(tokens, *rest)] == expected


@pytest.mark.parametrize("activation", [None, F.mish], ids=["none", "function"])
def test_activations_that_are_not_fused(activation):
    x, _, down, ids, weights, _, bias = arguments_of(moe)
    arguments = (x, coded("int4", 3, 64, 64), down, ids, weights, trained(CPU, 3, 64), bias)
    assert_like_dequantized(lambda *given, backend: moe(*given, activation), arguments)


@pytest.mark.parametrize("function", LAYERS)
def test_the_backward_pass_keeps_no_copy_of_a_weight(function):
    arguments, saved = arguments_of(function), []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        function(*arguments)
    weights = [each for each in arguments if isinstance(each, tw.Quantized)]
    assert {each.values.data_ptr() for each in weights} <= {each.data_ptr() for each in saved}
    smallest = min(each.shape.numel() for each in weights)
    assert all(each.numel() < smallest for each in saved if each.is_floating_point())


@pytest.mark.newest
@pytest.mark.parametrize("kind", ["mxfp4", "int4-order", "e4m3-blocks"])
@pytest.mark.parametrize("function", LAYERS)
def test_compiled(function, kind):
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    assert_like_dequantized(function, arguments_of(function, kind=kind), runner=compiled)


@pytest.mark.newest
def test_compiled_code_makes_one_and_takes_any_count_of_rows():
    def layer(x, weight):
        values, scale = tw.quantize(weight, "int4")
        return tw.linear(x, tw.Quantized(values, scale, "int4")), tw.quantize(weight, "nvfp4").mT

    compiled, weight = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager"), CPU.randn(8, 256)
    for x in (CPU.randn(3, 256), CPU.randn(70, 256)):
        (found, made), (expected, meant) = compiled(x, weight), layer(x, weight)
        assert torch.equal(found, expected) and torch.equal(made.dequantize(), meant.dequantize())


@pytest.mark.newest
@pytest.mark.parametrize("function", [gated_linear, moe])
def test_a_program_that_was_exported_without_gradients_can_be_trained(function):
    class Layer(torch.nn.Module):
        def forward(self, *arguments):
            return function(*arguments)

    arguments, file = arguments_of(function, kind="int4-zeros"), io.BytesIO()
    examples = tuple(each.detach() if torch.is_tensor(each) else each for each in arguments)
    torch.export.save(torch.export.export(Layer(), examples), file)
    program = torch.export.load(file).module()
    assert_like_dequantized(function, arguments, runner=lambda *given, backend: program(*given))


@pytest.mark.parametrize("function", LAYERS)
def test_autocast_casts_the_tokens(function):
    x, *others = arguments_of(function)
    wide = x.detach().float().requires_grad_()
    with torch.autocast("cpu", BF16):
        found = function(wide, *others)
    assert torch.equal(found, function(x, *others))
    assert torch.autograd.grad(found.sum(), wide)[0].dtype == torch.float32


def test_second_derivatives_and_transforms_of_a_linear_layer():
    x, weight = trained(CPU, 3, 64), coded("mxfp4", 8, 64)

    def slope(x, weight, backend):
        return torch.autograd.grad(tw.linear(x, weight, activation="silu").sum(), x, create_graph=True)[0]

    assert_like_dequantized(slope, (x, weight))
    by_row = torch.func.vmap(torch.func.grad(lambda row: tw.linear(row, weight, activation="silu").sum()))(x.detach())
    torch.testing.assert_close(by_row, slope(x, weight, "auto"))


@pytest.mark.parametrize("function", LAYERS)
def test_flops_are_those_of_a_frozen_16_bit_weight(function):
    quantized, counts = arguments_of(function), []
    for arguments in (
        quantized,
        [each.dequantize(BF16) if isinstance(each, tw.Quantized) else each for each in quantized],
    ):
        with FlopCounterMode(display=False) as counter:
            function(*arguments).sum().backward()
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


def test_wrong_layers_are_refused_with_the_cure():
    x, gate_up, down, *rest = arguments_of(moe, kind="int4")
    thawed = replace(down, scale=down.scale.clone().requires_grad_())
    for arguments, options, message in (
        ((x, gate_up, down.dequantize(BF16)), {}, "down has type Tensor, and gate_up is a tw.Quantized"),
        ((x.float(), gate_up, down), {}, "x has dtype float32, and gate_up is a tw.Quantized"),
        ((x, gate_up.mT, down), {}, r"gate_up has shape \[3, 64, 128\]"),
        ((x, gate_up, thawed), {}, r"down\.scale has requires_grad=True"),
        ((x, gate_up, down), {"down_scale": down.scale}, "leave down_scale unset"),
        ((x, gate_up, down), {"precision": "fp8"}, "gate_up is in int4"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            moe(*arguments, *rest, **options)
    with pytest.raises(NotImplementedError, match="no second derivative through quantised experts"):
        torch.autograd.grad(moe(x, gate_up, down, *rest).sum(), x, create_graph=True)[0].sum().backward()
    with pytest.raises(ValueError, match=r"down has shape \[3, 64, 64\]; pass a matrix"):
        tw.mlp(x, coded("int4", 128, 64), down)
