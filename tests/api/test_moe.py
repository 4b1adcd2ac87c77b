"""`tw.moe` and its gradients, against a loop over the experts in float64."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from moe_layers import DIFFERENTIABLE, GPT_OSS, check, make_layer, run
from targets import BF16, FP16, FP32, short_name

import tilewright as tw
from tilewright.ops import grouped_programs
from tilewright.runtime import cache
from tilewright.storage import store

pytestmark = pytest.mark.usefixtures("poisoned_memory")

ACTIVATIONS = {
    "geglu": "geglu",
    "geglu_tanh": "geglu_tanh",
    "reglu-clamped": tw.Gated("relu", limit=1.0, gate_scale=-2.0),
    "relu": "relu",
    "gelu": "gelu",
    "gelu_tanh": "gelu_tanh",
    "silu": "silu",
    "none": None,
}


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=short_name)
def test_dtypes(layer_target, dtype):
    check(layer_target, make_layer(layer_target, dtype=dtype))


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(steps_target, name):
    activation = ACTIVATIONS[name]
    check(steps_target, make_layer(steps_target, dtype=FP32, gated="glu" in name), activation)


def test_gpt_oss(layer_target):
    layer = make_layer(layer_target, biased=True, order="column", spread=4)
    _, grads = check(layer_target, layer, GPT_OSS)
    assert [grads[name].stride() for name in ("gate_up", "down")] == [
        layer[name].stride() for name in ("gate_up", "down")
    ]


def test_a_function_and_its_parameters(steps_target):
    layer = make_layer(steps_target)
    layer["expert_ids"][0] = -1
    scale = torch.tensor(0.5, device=steps_target.device, requires_grad=True)

    def activation(preact):
        gate, up = preact.to(torch.promote_types(preact.dtype, FP32)).chunk(2, -1)
        return F.softplus(gate) * (up + 1) * scale.to(gate.dtype)

    check(steps_target, layer, activation)
    assert scale.grad.isfinite()


def test_odd_sizes_and_any_strides(layer_target):
    layer = make_layer(layer_target, tokens=7, size=21, width=13, biased=True, weights_dtype=torch.float64)
    for name in ("x", "expert_ids", "expert_weights", "gate_up_bias", "down_bias"):
        layer[name] = layer[name].T.repeat_interleave(2, 1).T[1::2]
    layer["expert_ids"] = layer["expert_ids"].int()
    layer["down_bias"] = layer["down_bias"].float()
    check(layer_target, layer, grad=layer_target.randn(7, 21, order="column"))


def test_an_expanded_gradient(steps_target):
    layer = make_layer(steps_target, weights_dtype=BF16)
    check(steps_target, layer, grad=steps_target.randn(1, 1).expand_as(layer["x"]))


def test_dropped_slots_contribute_nothing(layer_target):
    layer = make_layer(layer_target, biased=True, order="column")
    ids, grad = layer["expert_ids"], layer_target.randn(*layer["x"].shape)
    ids[0], ids[1, 0], ids[2, 1], ids[3, 0] = -1, len(layer["down"]), 2**32 + 1, -(2**40)
    layer["expert_weights"][(ids < 0) | (ids >= len(layer["down"]))] = torch.nan
    layer["x"][0] = grad[0] = torch.nan
    check(layer_target, layer, GPT_OSS, grad=grad)


@pytest.mark.parametrize("expert", [2, -1], ids=["one-expert", "all-dropped"])
def test_every_slot_has_the_same_id(layer_target, expert):
    layer = make_layer(layer_target)
    layer["expert_ids"].fill_(expert)
    check(layer_target, layer)


@pytest.mark.parametrize("empty", ["tokens", "top_k", "size", "width"])
def test_empty(layer_target, empty):
    check(layer_target, make_layer(layer_target, biased=True, order="column", **{empty: 0}), GPT_OSS)


@pytest.mark.parametrize("shape", [(), (2, 3)], ids=short_name)
def test_leading_dimensions(steps_target, shape):
    layer = make_layer(steps_target, tokens=torch.Size(shape).numel())
    flat = tw.moe(**layer, backend=steps_target.backend)
    layer.update({name: layer[name].view(*shape, -1) for name in ("x", "expert_ids", "expert_weights")})
    assert torch.equal(tw.moe(**layer, backend=steps_target.backend), flat.view(*shape, -1))


@pytest.mark.parametrize("wanted", DIFFERENTIABLE)
def test_one_gradient_alone(steps_target, wanted):
    check(steps_target, make_layer(steps_target, biased=True, order="column"), GPT_OSS, wanted=[wanted])


def test_inference_gives_the_bits_of_training(layer_target):
    layer, options = make_layer(layer_target), {"batch_invariant": True}
    assert torch.equal(
        tw.moe(**layer, backend=layer_target.backend, **options), run(layer_target, layer, wanted=["x"], **options)[0]
    )


def test_batch_invariant(layer_target):
    layer = make_layer(layer_target)
    layer["x"], grad = layer_target.randn(*layer["x"].shape), layer_target.randn(*layer["x"].shape)
    per_token = ["x", "expert_weights"]
    few = layer | {name: layer[name][3:5] for name in (*per_token, "expert_ids")}
    out, grads = run(layer_target, layer, grad=grad, wanted=per_token, batch_invariant=True)
    few_out, few_grads = run(layer_target, few, grad=grad[3:5], wanted=per_token, batch_invariant=True, sms=2)
    assert torch.equal(out[3:5], few_out)
    assert all(torch.equal(grads[name][3:5], few_grads[name]) for name in per_token)


@pytest.mark.parametrize(("activation", "order"), [("swiglu", "row"), (tw.Gated(interleaved=True), "column")])
def test_a_fused_gather_gives_the_bits_of_a_copy(layer_target, monkeypatch, activation, order):
    if layer_target.backend != "hopper":
        pytest.skip("only the Hopper kernel gathers")
    layer = make_layer(layer_target, 90, 3, size=136, width=136, order=order)
    layer["expert_ids"][::7, 1] = -1
    grad, found = layer_target.randn(90, 136), []
    for gathers in (True, False):
        monkeypatch.setattr(grouped_programs, "gains_by_gathering", lambda *arguments, verdict=gathers: verdict)
        store.plan_afresh()
        found.append(check(layer_target, layer, activation, grad=grad, batch_invariant=True))
    torch.testing.assert_close(*found, rtol=0, atol=0)


def test_pairs_of_ctas_gather_their_own_tokens(layer_target, monkeypatch):
    if layer_target.backend != "hopper":
        pytest.skip("only the Hopper kernel gathers")
    from tilewright.lowering import engine

    lower = engine.lower
    layer, paired = make_layer(layer_target, 300, 3, size=72, width=256), []

    def lower_in_pairs(operands, plan, device, request):
        if operands.gather_repeats and operands.problem.groups.cut == "rows":
            plan = dataclasses.replace(plan, schedule="dynamic", ctas=4, multicast="b")
            paired.append(plan)
        return lower(operands, plan, device, request)

    monkeypatch.setattr(grouped_programs, "gains_by_gathering", lambda *arguments: True)
    monkeypatch.setattr(engine, "lower", lower_in_pairs)
    cache.forget()
    check(layer_target, layer, "swiglu")
    cache.forget()
    assert paired
