"""`tw.moe` on FP8 experts, against a float64 layer that quantises where it does."""

from dataclasses import replace

import pytest
import torch
from budget_watch import with_torch_products
from moe_fp8_reference import expected_of
from moe_layers import CPU, GPT_OSS, assert_close, make_fp8_layer, make_layer
from quantize_reference import assert_same, bits, on_kernels_and_torch, uneven
from quantized import E4M3, E5M2
from targets import BF16, FP16, FP32

import tilewright as tw
from tilewright.ops import grouped_programs, requests
from tilewright.ops.moe.halves import steps_for
from tilewright.planning.devices import CATALOG
from tilewright.planning.fusion import plan_that_quantizes
from tilewright.runtime import cache
from tilewright.spec.plan import Request, Tile
from tilewright.spec.problem import EightBit, EpilogueTypes, Groups, Problem

poisoned = pytest.mark.usefixtures("poisoned_memory")


def squared_relu(preact):
    return preact.relu().square()


def check(target, layer, activation="swiglu", **options):
    out = tw.moe(**layer, activation=activation, backend=target.backend, **options)
    assert out.dtype == layer["x"].dtype and out.is_contiguous()
    # FP8 tensor cores keep fewer bits than fp16 has, so the bound is that of bf16 for every dtype.
    assert_close("out", out.cpu(), expected_of(layer, activation), BF16)
    return out


@poisoned
def test_the_layer(layer_target):
    check(layer_target, make_fp8_layer(layer_target))


@poisoned
@pytest.mark.parametrize(
    ("activation", "options"), [("swiglu", {"width": 256}), ("gelu", {"width": 272, "gated": False, "biased": True})]
)
def test_the_first_product_may_quantise_its_result_to_the_same_bits(layer_target, activation, options, monkeypatch):
    def widest(call, request):
        plan = grouped_programs.plan_for(call, 1.0, *requests.settle_on(call.a.device, request))
        plan = replace(plan, tile=Tile(128, 256, 128), warps=8, stages=3, swapped=False, schedule="stream_k", ctas=3)
        fused.append(plan)
        return plan

    if layer_target.backend != "hopper":
        pytest.skip("only the Hopper kernel quantises")
    layer, fused = make_fp8_layer(layer_target, 90, 272, **options), []
    monkeypatch.setattr(grouped_programs, "plan_that_quantizes", lambda call, request: None)
    expected = tw.moe(**layer, activation=activation, backend="hopper", batch_invariant=True)
    monkeypatch.setattr(grouped_programs, "plan_that_quantizes", widest)
    cache.forget()
    assert torch.equal(check(layer_target, layer, activation, batch_invariant=True), expected)
    assert fused


def test_many_rows_are_quantised_by_their_product_and_few_by_a_pass():
    def fuses(rows):
        eight_bit, groups = EightBit(E4M3, ("1x128", "128x128")), Groups("rows", 128, 128)
        problem = Problem(rows, 1536, 2048, dtype=E4M3, epilogue=EpilogueTypes(activation=tw.Gated()), groups=groups)
        return plan_that_quantizes(problem._replace(eight_bit=eight_bit), CATALOG["h100"], Request()) is not None

    assert fuses(65536) and not fuses(64)


@poisoned
def test_a_function_sees_zeros_in_dropped_rows(layer_target):
    def activation(preact):
        seen.append(preact)
        return squared_relu(preact)

    seen = []
    check(layer_target, make_fp8_layer(layer_target, gated=False), activation)
    assert not seen[0][-1].any()


@pytest.mark.parametrize(
    ("activation", "options"),
    [
        (GPT_OSS, {"biased": True, "order": "column", "spread": 4}),
        ("gelu", {"gated": False, "dtype": FP16, "fp8": E5M2}),
        (None, {"gated": False, "dtype": FP32, "size": 24, "width": 8}),
        (squared_relu, {"gated": False, "biased": True}),
    ],
    ids=["gpt-oss", "fp16 and e5m2", "fp32 in one block", "function"],
)
def test_activations_biases_and_dtypes(activation, options):
    check(CPU, make_fp8_layer(CPU, **options), activation)


@poisoned
@on_kernels_and_torch
def test_a_tokens_values_and_scales_reach_all_its_rows(target):
    steps = steps_for(torch.empty(0, device=target.device), Request(3, backend=target.backend))
    x, ids = uneven(target, 37, 160)[:, :144], torch.randint(-1, 4, (37, 10), device=target.device)
    routing = steps.sort(ids, 4)
    rows = int((ids >= 0).sum())
    values, scale = steps.gather_quantized(x, routing)
    expected = tw.quantize(x[routing.slots[:rows] // 10], (1, 128), backend="torch")
    assert_same(bits((values[:rows], scale[:rows])), bits(expected))


def test_a_token_that_is_not_finite_spoils_only_itself(layer_target):
    layer = make_fp8_layer(layer_target)
    layer["x"][:2, 130] = torch.inf
    layer["expert_ids"][1] = -1
    out = tw.moe(**layer, backend=layer_target.backend)
    assert out[0].isnan().all() and not out[1].any()
    assert_close("out", out[2:].cpu(), expected_of(layer, "swiglu")[2:], BF16)


def test_batch_invariance(layer_target):
    layer, options = make_fp8_layer(layer_target, 19), {"batch_invariant": True, "backend": layer_target.backend}
    alone = {name: layer[name][5] for name in ("x", "expert_ids", "expert_weights")}
    assert torch.equal(tw.moe(**layer | alone, **options), tw.moe(**layer, sms=3, **options)[5])


@poisoned
def test_empty_dimensions(steps_target):
    for sizes in ({"tokens": 0}, {"size": 0}, {"width": 0}):
        layer = make_fp8_layer(steps_target, **sizes)
        out = tw.moe(**layer, backend=steps_target.backend)
        assert out.shape == layer["x"].shape and not out.any()


@with_torch_products
def test_a_budget_holds_for_every_step_and_for_bf16_scales(target, watch):
    layer = make_fp8_layer(target)
    narrow = {name: layer[name].to(BF16) for name in ("gate_up_scale", "down_scale")}
    with watch.budget(3):
        out = tw.moe(**layer | narrow, sms=3, backend=target.backend)
    assert_close("out", out.cpu(), expected_of(layer, "swiglu"), BF16)


def test_autocast_leaves_the_scales_alone():
    layer = make_fp8_layer(CPU)
    layer["down_scale"] *= 1.003
    with torch.autocast("cpu", BF16):
        out = tw.moe(**layer | {"x": layer["x"].float()})
    assert_same(out, tw.moe(**layer))


@pytest.mark.parametrize("activation", ["relu", squared_relu], ids=["fused", "function"])
@pytest.mark.newest
def test_one_compiled_graph_serves_every_number_of_tokens(activation):
    torch.compiler.reset()
    compiled = torch.compile(tw.moe, backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens, stance in ((7, "default"), (12, "fail_on_recompile")):
        layer = make_fp8_layer(CPU, tokens, gated=False, biased=True)
        layer.update({name: layer[name][None] for name in ("x", "expert_ids", "expert_weights")})
        layer["down_scale"] = layer["down_scale"].to(BF16)
        with torch.compiler.set_stance(stance):
            assert_same(compiled(**layer, activation=activation), tw.moe(**layer, activation=activation))


@pytest.mark.gpu
def test_a_graph_follows_new_tokens_and_routing(gpu_target):
    layer, graph = make_fp8_layer(gpu_target), torch.cuda.CUDAGraph()
    tw.moe(**layer, backend=gpu_target.backend)
    with torch.cuda.graph(graph):
        out = tw.moe(**layer, backend=gpu_target.backend)
    for name, tensor in make_fp8_layer(gpu_target).items():
        layer[name].copy_(tensor)
    graph.replay()
    assert_same(out, check(gpu_target, layer))


@pytest.mark.parametrize("name", ["x", "expert_weights", "gate_up", "down_scale", "down_bias"])
def test_a_gradient_is_refused(name):
    layer = make_fp8_layer(CPU, biased=True)
    layer[name].requires_grad_()
    with pytest.raises(ValueError, match=rf"^{name} has requires_grad=True.*torch\.no_grad"):
        tw.moe(**layer)
    with torch.no_grad():
        assert not tw.moe(**layer).requires_grad


def test_a_gradient_for_a_functions_parameter_is_refused():
    with pytest.raises(ValueError, match=r"^activation\(\.\.\.\) has requires_grad=True"):
        tw.moe(**make_fp8_layer(CPU, gated=False), activation=torch.nn.PReLU(dtype=BF16))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"down_scale": None}, TypeError, r"down_scale=None; pass tw.Quantized.* \[3, 2, 2\]"),
        ({"down_scale": 1.0}, TypeError, "down_scale has type float; pass a torch.Tensor"),
        ({"down_scale": torch.ones(3, 2, 2).byte()}, TypeError, "down_scale has dtype uint8; use one of"),
        ({"gate_up_scale": torch.ones(3, 2, 3)}, ValueError, r"has shape \[3, 2, 3\].*pass shape \[3, 3, 2\]"),
        ({"down": torch.ones(3, 144, 136).to(BF16)}, TypeError, "down has bfloat16; pass both in FP8"),
        ({"down": torch.ones(3, 144, 136).char()}, TypeError, "down has dtype int8; use one of"),
        (make_layer(CPU, 7, 2), TypeError, "gate_up_scale dequantises FP8, and gate_up has dtype bfloat16; leave it"),
    ],
)
def test_wrong_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        tw.moe(**make_fp8_layer(CPU) | changes)
