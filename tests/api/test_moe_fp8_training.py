"""`tw.moe` with `precision="fp8"` on experts that are trained, against float64 products that quantise where it does."""

import pytest
import torch
from budget_watch import with_torch_products
from fp8_training import SQUARES, assert_follows, backward_products, by_columns, forward_product, requantized
from moe_layers import CPU, DIFFERENTIABLE, GPT_OSS, activate, make_layer, run
from quantize_reference import assert_same, on_kernels_and_torch
from targets import BF16, FP16, FP32
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import tilewright as tw
from tilewright.ops.moe.definitions import encode_settings
from tilewright.spec.plan import Request

poisoned = pytest.mark.usefixtures("poisoned_memory")


def make(target, tokens=20, size=144, width=128, **options):
    """Expert 1 has no rows, and one choice is dropped."""
    layer = make_layer(target, tokens, 2, 3, size, width, **options)
    layer["expert_ids"][-1:, 0] = 3
    return layer


def train(target, layer, activation="swiglu", **options):
    return run(target, layer, activation, precision="fp8", **options)


def reference(layer, activation, grad):
    layer = {name: each.cpu() for name, each in layer.items()}
    x, dtype = layer["x"], layer["x"].dtype
    found = {name: torch.zeros_like(layer[name], dtype=torch.float64) for name in DIFFERENTIABLE if name in layer}
    found["out"] = torch.zeros_like(found["x"])
    for expert, (gate_up, down) in enumerate(zip(layer["gate_up"], layer["down"], strict=True)):
        tokens, choices = torch.where(layer["expert_ids"] == expert)
        if not len(tokens):
            continue
        first_bias, second_bias = (
            layer[name][expert].double() if name in layer else 0 for name in ("gate_up_bias", "down_bias")
        )
        weights, grads = layer["expert_weights"][tokens, choices, None].double(), grad[tokens]
        preact = forward_product(x[tokens], gate_up) + first_bias
        hidden = activate(preact.to(dtype) if callable(activation) else preact, activation).to(dtype)
        found["out"].index_add_(0, tokens, weights * (forward_product(hidden, down) + second_bias))

        preact = preact.to(dtype).double().requires_grad_()
        hidden = activate(preact, activation)
        product = (requantized(grads) @ requantized(down, SQUARES)).to(dtype).double()
        found["expert_weights"][tokens, choices] = (product * hidden).sum(1).detach() + (grads * second_bias).sum(1)
        weighted = (weights * hidden).to(dtype)
        found["down"][expert] = by_columns(grads).dequantize().double() @ by_columns(weighted).dequantize().double().T
        grad_preact = torch.autograd.grad(hidden, preact, weights * product)[0].to(dtype)
        grad_rows, found["gate_up"][expert] = backward_products(grad_preact, x[tokens], gate_up)
        found["x"].index_add_(0, tokens, grad_rows)
        if "down_bias" in layer:
            found["gate_up_bias"][expert], found["down_bias"][expert] = (
                grad_preact.double().sum(0),
                weights.T @ grads.double(),
            )
    return found


def check(target, layer, activation="swiglu", **options):
    grad = target.randn(*layer["x"].shape, dtype=layer["x"].dtype)
    out, grads = train(target, layer, activation, grad=grad, **options)
    expected = reference(layer, activation, grad.cpu())
    assert out.dtype == layer["x"].dtype and out.is_contiguous()
    for name, got in {"out": out, **grads}.items():
        assert_follows(name, got, expected[name])
        assert not got.cpu()[expected[name].eq(0).all(-1)].any(), f"{name}: a row that nothing reaches is not zero"
    assert all(each.dtype == layer[name].dtype for name, each in grads.items())
    return out, grads


@poisoned
def test_all_six_products(layer_target):
    """Expert 0 has more rows than one block of the weights' gradients holds."""
    layer = make(layer_target, 110)
    assert (layer["expert_ids"] == 0).sum() > 128
    check(layer_target, layer)


@on_kernels_and_torch
@poisoned
@pytest.mark.parametrize(
    ("activation", "options"),
    [
        (GPT_OSS, {"biased": True, "order": "column", "width": 72}),
        (GPT_OSS, {"width": 72}),
        ("geglu", {"width": 27, "size": 35}),
        ("relu", {"gated": False, "dtype": FP16}),
        (None, {"gated": False, "width": 16}),
        # Scales leave a sum that should cancel a little off zero, so the kink lies elsewhere.
        (lambda rows: rows.masked_fill(rows < 0.01, 0), {"gated": False, "biased": True, "width": 16}),
    ],
    ids=["gpt-oss", "interleaved", "odd", "fp16", "no activation", "function"],
)
def test_activations_and_layouts(steps_target, activation, options):
    layer = make(steps_target, **options)
    _, grads = check(steps_target, layer, activation)
    assert all(grads[name].stride() == layer[name].stride() for name in ("gate_up", "down"))


@on_kernels_and_torch
@poisoned
@pytest.mark.parametrize("wanted", ["x", "gate_up", "down", "expert_weights"])
def test_each_gradient_alone(steps_target, wanted):
    check(steps_target, make(steps_target, size=16), wanted=[wanted])


def test_the_result_is_that_of_experts_that_were_quantised_before():
    layer = make(CPU, biased=True)
    frozen = layer | {name: tw.quantize(layer[name], SQUARES) for name in ("gate_up", "down")}
    assert_same(tw.moe(**layer, precision="fp8"), tw.moe(**frozen, precision="fp8"))
    assert_same(train(CPU, layer)[0], tw.moe(**frozen, precision="fp8"))


@on_kernels_and_torch
@poisoned
def test_a_dropped_token_may_be_nan(steps_target):
    layer = make(steps_target, size=16)
    layer["expert_ids"][3], grad = -1, steps_target.randn(20, 16)
    expected = train(steps_target, layer, grad=grad)
    layer["x"][3] = layer["expert_weights"][3] = grad[3] = torch.nan
    assert_same(train(steps_target, layer, grad=grad), expected)


@poisoned
@pytest.mark.parametrize("sizes", [(0, 2, 3, 16, 16), (4, 0, 3, 16, 16), (4, 2, 3, 0, 16), (4, 2, 3, 16, 0)], ids=str)
def test_empty_dimensions(layer_target, sizes):
    layer = make_layer(layer_target, *sizes)
    assert_same(train(layer_target, layer), run(layer_target, layer))


def test_leading_dimensions():
    layer = make(CPU)
    out, grads = train(CPU, layer)
    by_token = ("x", "expert_ids", "expert_weights")
    shaped = train(CPU, layer | {name: layer[name].unflatten(0, (4, 5)) for name in by_token})
    grads |= {name: grads[name].unflatten(0, (4, 5)) for name in ("x", "expert_weights")}
    assert_same(shaped, (out.unflatten(0, (4, 5)), grads))


def test_autocast_quantises_the_weights_from_their_own_values():
    layer = make(CPU, dtype=FP32)
    with torch.autocast("cpu", BF16):
        out, grads = train(CPU, layer)
    assert_same(out, train(CPU, layer | {"x": layer["x"].to(BF16)})[0])
    assert out.dtype == BF16 and not torch.equal(grads["down"], grads["down"].to(BF16).float())


def test_batch_invariance(layer_target):
    layer, options = make(layer_target, 9, size=16), {"batch_invariant": True, "wanted": ["x", "expert_weights"]}
    out, grads = train(layer_target, layer, sms=3, **options)
    alone = layer | {name: layer[name][5:6] for name in ("x", "expert_ids", "expert_weights")}
    assert_same(train(layer_target, alone, **options), (out[5:6], {name: each[5:6] for name, each in grads.items()}))


@with_torch_products
@pytest.mark.parametrize("biased", [False, True])
def test_a_budget_holds_in_both_passes(steps_target, watch, biased):
    layer, grad = make(steps_target, size=16, biased=biased), steps_target.randn(20, 16)
    with watch.budget(3):
        train(steps_target, layer, grad=grad, sms=3)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing(use_reentrant):
    layer = make(CPU)
    out, grads = train(CPU, layer)
    leaves = {name: layer[name].requires_grad_() for name in grads}
    again = checkpoint(lambda *tensors: tw.moe(*tensors, precision="fp8"), *layer.values(), use_reentrant=use_reentrant)
    again.sum().backward()
    assert_same((again, {name: each.grad for name, each in leaves.items()}), (out, grads))


@pytest.mark.newest
@pytest.mark.parametrize("activation", ["swiglu", lambda rows: rows[:, 128:].relu()], ids=["fused", "function"])
def test_one_compiled_graph_serves_every_number_of_tokens(activation):
    torch.compiler.reset()
    compiled = torch.compile(tw.moe, backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens, stance in ((20, "default"), (70, "fail_on_recompile")):
        layer = make(CPU, tokens, biased=True, order="column")
        with torch.compiler.set_stance(stance):
            assert_same(train(CPU, layer, activation, function=compiled), train(CPU, layer, activation))


@pytest.mark.newest
@pytest.mark.parametrize("order", ["row", "column"])
def test_the_operators_agree_with_their_fakes(order):
    x, gate_up, down, ids, weights, gate_up_bias, down_bias = make(CPU, biased=True, order=order).values()
    layer, operators = (x, gate_up, gate_up_bias, down, down_bias, weights), torch.ops.tilewright
    settings = encode_settings(tw.Gated(), Request())
    shared = (*operators.moe_sort(ids, 3, *settings), *settings)
    out, *kept = operators.moe_in_fp8(*layer, [True] * 3, *shared)
    for operator, arguments in (
        (operators.moe_in_fp8, (*layer, [True] * 3, *shared)),
        (operators.moe_in_fp8, (*layer, [False] * 3, *shared)),
        (operators.moe_in_fp8_backward, (out, *layer, *kept, [True] * 6, *shared)),
    ):
        torch.library.opcheck(operator, arguments, test_utils="test_faketensor")


def test_flops_are_those_of_the_16_bit_layer():
    def count(function):
        with FlopCounterMode(display=False) as counter:
            function(CPU, layer)
        return counter.get_total_flops()

    layer = make(CPU)
    assert count(train) == count(run) > 0


def test_other_derivatives_are_refused():
    layer = make(CPU)
    x = layer.pop("x").requires_grad_()
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.autograd.grad(tw.moe(x, **layer, precision="fp8").sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match=r"no transform of torch\.func"):
        torch.func.grad(lambda x: tw.moe(x, **layer, precision="fp8").sum())(x)


@pytest.mark.gpu
def test_a_graph_of_both_passes_follows_new_routing_and_weights(gpu_target):
    layer, graph = make_layer(gpu_target, 700, 4, 16, 512, 256), torch.cuda.CUDAGraph()
    grad = gpu_target.randn(700, 512)
    check(gpu_target, layer)
    with torch.cuda.graph(graph):
        captured = train(gpu_target, layer, grad=grad)
    layer["expert_ids"].random_(17)
    layer["down"].normal_()
    graph.replay()
    assert_same(captured, train(gpu_target, layer, grad=grad))
