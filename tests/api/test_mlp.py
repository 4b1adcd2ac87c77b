"""`tw.mlp`: its results and gradients on every backend, its budget, its repeats and its errors."""

import pytest
import torch
from budget_watch import SMS, with_torch_products
from dense_layers import (
    CPU,
    assert_all_near,
    assert_same,
    check,
    either_form,
    formula,
    gated_relu,
    make_layer,
    mlp,
    on_passes,
    run,
)
from moe_layers import GPT_OSS
from targets import BF16, FP16, FP32, launched_plans, short_name

import tilewright as tw
from tilewright.ops import eager, programs, requests
from tilewright.planning.devices import CATALOG


def squared_relu(preact):
    return preact.float().relu().square() if preact.dtype == BF16 else preact.relu().square()


@either_form
def test_each_backend(layer_target, pair, poisoned_memory):
    layer = make_layer(layer_target, (2, 9), pair=pair)
    trained = check(layer_target, layer)
    assert_same(check(layer_target, layer, wanted=())["out"], trained["out"])


@on_passes
@pytest.mark.parametrize(
    ("activation", "options"),
    [
        ("gelu_tanh", {"gated": False}),
        ("relu", {"gated": False, "full": False, "dtype": FP16}),
        ("geglu", {"dtype": FP32, "order": "column"}),
        (GPT_OSS, {}),
        (tw.Gated(limit=1.0, up_offset=1.0), {"pair": True, "order": "column"}),
        ("swiglu", {"pair": True, "full": False, "sizes": (13, 7, 5)}),
        (None, {"gated": False}),
        (squared_relu, {"gated": False}),
        (gated_relu, {"pair": True}),
    ],
    ids=["gelu", "relu", "geglu", "interleaved", "clamped pair", "odd pair", "none", "function", "function of pair"],
)
def test_activations_dtypes_and_layouts(passes_target, activation, options):
    layer = make_layer(passes_target, **options)
    found = check(passes_target, layer, activation)
    assert all(found[name].stride() == each.stride() for name, each in layer.items())


@on_passes
@either_form
@pytest.mark.parametrize("lead", [(), (1,), (2, 1, 3), (0,), (2, 0)], ids=short_name)
def test_leading_shapes(passes_target, lead, pair):
    layer = make_layer(passes_target, lead, pair=pair)
    check(passes_target, layer)
    check(passes_target, layer, wanted=())


@on_passes
@either_form
@pytest.mark.parametrize("sizes", [(0, 8, 8), (8, 0, 8), (8, 8, 0)], ids=short_name)
def test_an_empty_dimension(passes_target, sizes, pair):
    check(passes_target, make_layer(passes_target, pair=pair, sizes=sizes))


@on_passes
@either_form
def test_strides_and_broadcast_addends(passes_target, pair):
    layer = make_layer(passes_target, (4, 3), pair=pair)
    layer |= {"x": layer["x"].transpose(0, 1).repeat(1, 1, 2)[..., 1::2], "c": layer["c"][:3, :1].float()}
    check(passes_target, layer | {name: each.double() for name, each in layer.items() if name.endswith("bias")})


@on_passes
def test_each_gradient_alone_is_the_same(passes_target):
    layer = make_layer(passes_target, pair=True)
    together = check(passes_target, layer)
    for name in layer:
        assert_same(check(passes_target, layer, wanted=[name])[name], together[name])


def test_a_pair_may_be_a_list_of_parameters():
    x, down, gate, up = make_layer(CPU, pair=True, full=False).values()
    assert_same(tw.mlp(x, torch.nn.ParameterList([gate, up]), down), tw.mlp(x, [gate, up], down))


@either_form
def test_batch_invariance(layer_target, pair):
    layer = make_layer(layer_target, (19,), pair=pair)
    layer["x"].normal_()

    def rows(count, sms):
        x = layer["x"][:count].requires_grad_()
        given = layer | {"x": x, "c": layer["c"][:count]}
        out = mlp(**given, batch_invariant=True, sms=sms, backend=layer_target.backend)
        return out[0], torch.autograd.grad(out, x, layer["c"][:count])[0][0]

    assert_same(rows(19, None), rows(1, 2))


@with_torch_products
@either_form
@pytest.mark.parametrize("wanted", [None, ["down"], ()], ids=["all", "down", "none"])
def test_a_budget_covers_both_passes(target, watch, pair, wanted):
    layer = make_layer(target, (4, 3), pair=pair, dtype=FP32)
    layer["x"] = layer["x"].transpose(0, 1).contiguous().transpose(0, 1)
    leaves = [layer[name].requires_grad_() for name in (layer if wanted is None else wanted)]
    grad = target.randn(3, 4, 40).transpose(0, 1)
    with watch.budget():
        with tw.sm_budget(SMS), torch.autocast(target.device, BF16):
            out = mlp(**layer, backend=target.backend)
        assert not leaves or len(torch.autograd.grad(out, leaves, grad)) == len(leaves)


@with_torch_products
def test_a_budget_round_the_backward_pass_alone(target, watch):
    layer = make_layer(target, (200,))
    out = mlp(**{name: each.requires_grad_() for name, each in layer.items()}, backend=target.backend)
    with watch.budget(1), tw.sm_budget(1):
        torch.autograd.grad(out, list(layer.values()), out)


def in_fp8(x, down, gate_up, gate_up_bias, down_bias, c, **options):
    hidden = tw.linear(x, gate_up, gate_up_bias, activation="swiglu", precision="fp8", **options)
    return tw.linear(hidden, down, down_bias, c=c, precision="fp8", **options)


@on_passes
def test_fp8_training_is_that_of_two_linear_layers(passes_target):
    pair, backend = make_layer(passes_target, (2, 5), pair=True, sizes=(32, 16, 48)), passes_target.backend
    pair |= {name: pair[name].float() for name in ("gate", "up", "down")}

    def joined(tensors):
        rest = {name: each for name, each in tensors.items() if not name.startswith(("gate", "up"))}
        first = {f"gate_up{end}": torch.cat([tensors[f"gate{end}"], tensors[f"up{end}"]]) for end in ("", "_bias")}
        return rest | first

    expected = run(in_fp8, joined(pair), backend=backend)
    assert_same(run(mlp, joined(pair), precision="fp8", backend=backend), expected)
    assert_same(joined(run(mlp, pair, precision="fp8", backend=backend)), expected)


@on_passes
@pytest.mark.parametrize("lead", [(), (2, 5)], ids=short_name)
def test_frozen_weights_in_fp8(passes_target, lead):
    layer = make_layer(passes_target, lead, sizes=(32, 16, 48))
    weights = {name: tw.quantize(layer.pop(name), (128, 128)) for name in ("gate_up", "down")}
    found = run(mlp, layer, **weights, precision="fp8", backend=passes_target.backend)
    exact = {name: each.dequantize(torch.float64) for name, each in weights.items()}
    for name, expected in run(formula, layer, None, torch.float64, **exact).items():
        assert (found[name] - expected).norm() < 0.08 * expected.norm(), name


@with_torch_products
def test_a_budget_covers_a_pair_in_fp8(target, watch):
    layer = {name: each.requires_grad_() for name, each in make_layer(target, pair=True, sizes=(32, 16, 48)).items()}
    with watch.budget():
        out = mlp(**layer, precision="fp8", sms=SMS, backend=target.backend)
        torch.autograd.grad(out, list(layer.values()), out)


def test_auto_leaves_the_plain_products_to_torch(monkeypatch):
    planned = []
    monkeypatch.setattr(requests, "device_of", lambda place: CATALOG["h100"])
    monkeypatch.setattr(programs, "program_for", lambda operands, plan, *rest: planned.append(plan.backend))
    run(mlp, make_layer(CPU, (256,), full=False, sizes=(128, 192, 320)))
    assert planned[0] == "hopper" and planned[-3:] == ["torch"] * 3


@pytest.mark.parametrize("options", [{}, {"order": "column", "sizes": (35, 13, 8)}], ids=["aligned", "turned and odd"])
def test_one_product_gates_a_pair(kernel_target, options, poisoned_memory):
    layer = make_layer(kernel_target, pair=True, full=False, **options)
    with launched_plans() as plans:
        inferred = check(kernel_target, layer, wanted=())
    assert len(plans) == 2
    assert_same(check(kernel_target, layer)["out"], inferred["out"])
    up = layer["up"].new_empty(layer["up"].numel() + 1)[1:].as_strided(layer["up"].shape, layer["up"].stride())
    check(kernel_target, layer | {"up": up.copy_(layer["up"])}, wanted=())


@either_form
def test_a_repeat_skips_the_checks_and_reads_its_own_tensors(layer_target, pair, monkeypatch):
    first, second = (make_layer(layer_target, (2, 1), pair=pair) for _ in range(2))
    expected = mlp(**second, backend=layer_target.backend)
    mlp(**first, backend=layer_target.backend)
    monkeypatch.setattr(eager, "prepare", None)
    assert_same(mlp(**second, backend=layer_target.backend), expected)


def test_a_repeat_serves_no_other_call():
    layer = make_layer(CPU, pair=True, dtype=FP32)
    for changed in ({}, {"c": layer["c"][0]}, {"up": layer["up"].mT.contiguous().mT}, {"x": -layer["x"]}):
        for activation in ("swiglu", "geglu"):
            assert_all_near({"out": mlp(**layer | changed, activation=activation)}, layer | changed, activation)
    assert all(mlp(**layer | {name: each.detach().requires_grad_()}).requires_grad for name, each in layer.items())
    with torch.autocast("cpu", BF16):
        assert mlp(**layer).dtype == BF16
    mlp(**layer, sms=1)
    with pytest.raises(TypeError, match="sms=True"):
        mlp(**layer, sms=True)


def test_a_pair_in_fp8_is_joined_under_autocast_to_another_dtype():
    x, down, gate, up = make_layer(CPU, pair=True, full=False, dtype=FP16).values()
    whole = torch.cat((gate, up))
    with torch.autocast("cpu", BF16):
        assert_same(tw.mlp(x, (gate, up), down, precision="fp8"), tw.mlp(x, whole, down, precision="fp8"))


def ones(*shape, **options):
    return torch.ones(shape, **options)


def frozen(name, scale, **others):
    values = ones(*{"gate_up": (12, 8), "down": (8, 6)}[name]).to(torch.float8_e4m3fn)
    return {name: tw.Quantized(values, scale), "precision": "fp8", **others}


@pytest.mark.parametrize(
    ("changed", "error", "words"),
    [
        ({"x": [1.0]}, TypeError, "x has type list"),
        ({"x": ones()}, ValueError, r"x has shape \[\]"),
        ({"x": ones(3, 8, dtype=torch.float64)}, TypeError, "x has dtype"),
        ({"x": ones(3, 9)}, ValueError, "pass a weight with 9 columns"),
        ({"x": ones(1, 8).expand(2**31, 8)}, ValueError, r"below 2\*\*31"),
        ({"gate_up": ones(12, 8, dtype=BF16)}, TypeError, "x has dtype float32 and gate_up has bfloat16"),
        ({"gate_up": ones(1, 12, 8)}, ValueError, r"gate_up has shape \[1, 12, 8\]; pass a matrix"),
        ({"gate_up": ones(13, 8)}, ValueError, "gate_up has 13 rows in all .* twice as many"),
        ({"gate_up": (ones(6, 8),) * 3}, ValueError, "gate_up has 3 members"),
        ({"gate_up": (ones(12, 8), None)}, TypeError, r"gate_up\[1\] is None"),
        ({"gate_up": (ones(6, 8), ones(5, 8))}, ValueError, r"gate_up\[1\] has shape \[5, 8\]"),
        ({"gate_up": (ones(6, 8),) * 2, "gate_up_bias": ones(12)}, TypeError, "gate_up_bias is not"),
        ({"gate_up": (ones(6, 8),) * 2, "gate_up_bias": (ones(6), ones(5))}, ValueError, r"bias\[1\] has shape"),
        ({"gate_up": (ones(6, 8),) * 2, "gate_up_bias": (ones(6), ones(6).half())}, TypeError, "convert one"),
        ({"gate_up": (ones(6, 8),) * 2, "gate_up_bias": (None, ones(6))}, TypeError, r"bias\[0\] has type NoneType"),
        ({"gate_up": (tw.quantize(ones(6, 8), "row"),) * 2, "precision": "fp8"}, TypeError, "pass one tw.Quantized"),
        ({"gate_up": (ones(3, 8),) * 2, "activation": "gelu"}, ValueError, "activation='gelu' cannot take"),
        ({"gate_up": (ones(6, 8),) * 2, "activation": GPT_OSS}, ValueError, "not interleaved"),
        ({"gate_up_bias": (ones(6), ones(6))}, TypeError, "gate_up_bias is a pair"),
        ({"gate_up_bias": ones(6)}, ValueError, r"gate_up_bias has shape \[6\]; pass shape \[12\]"),
        ({"down": ones(8, 6, device="meta")}, ValueError, "down is on meta"),
        (frozen("down", ones(1, 1, requires_grad=True)), ValueError, "down or its scale has requires_grad"),
        (frozen("down", ones(8, 1), gate_up=ones(12, 8, requires_grad=True)), ValueError, "gate_up has .* and down"),
        (frozen("gate_up", ones(12, 1), x=ones(3, 8, requires_grad=True)), ValueError, "x has .* and gate_up"),
        ({"down": ones(6, 8)}, ValueError, r"down has shape \[6, 8\].*pass down.mT"),
        ({"down": None}, TypeError, "down has type NoneType"),
        ({"down_bias": ones(1, 8)}, ValueError, r"down_bias has shape \[1, 8\]"),
        ({"c": ones(2, 8)}, ValueError, r"c has shape \[2, 8\]"),
        ({"c": 1.0}, TypeError, "c has type float"),
        ({"activation": "gelu"}, ValueError, "activation='gelu', pass as many rows"),
        ({"activation": "tanh"}, ValueError, "activation='tanh' is unknown"),
        ({"activation": tw.Gated}, TypeError, "activation="),
        ({"activation": torch.nn.SiLU}, TypeError, r"is a class; pass an instance, such as SiLU\(\)"),
        ({"activation": ["relu"]}, TypeError, "activation="),
        ({"sms": -1}, ValueError, "sms=-1"),
        ({"batch_invariant": 1}, TypeError, "batch_invariant=1"),
        ({"backend": "cuda"}, ValueError, "backend='cuda' is unknown"),
    ],
)
def test_a_wrong_argument_is_named_before_any_launch(changed, error, words):
    with launched_plans() as plans, pytest.raises(error, match=words):
        tw.mlp(**{"x": ones(3, 8), "gate_up": ones(12, 8), "down": ones(8, 6)} | changed)
    assert plans == []


@pytest.mark.parametrize(
    ("function", "error", "words"),
    [(torch.relu, ValueError, r"return shape \[3, 6\]"), (torch.Tensor.tolist, TypeError, "the result of activation")],
)
def test_a_wrong_result_of_a_function_is_named(function, error, words):
    with pytest.raises(error, match=words):
        tw.mlp(ones(3, 8), ones(12, 8), ones(8, 6), activation=function)
