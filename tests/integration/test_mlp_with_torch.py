"""`tw.mlp` under autograd's other modes, autocast, `torch.compile`, `torch.export` and `torch.func`."""

import pytest
import torch
from budget_watch import on_one_backend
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
from targets import BF16, FP32
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import tilewright as tw
from tilewright.ops.registration import encode_activation, encode_request
from tilewright.spec.plan import Request

pytestmark = pytest.mark.newest


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@either_form
def test_autocast_casts_all_but_the_addend(pair):
    layer = make_layer(CPU, pair=pair, dtype=FP32)
    layer["c"].normal_()
    with torch.autocast("cpu", BF16):
        found = run(mlp, layer)
    expected = run(mlp, {name: each if name == "c" else each.to(BF16) for name, each in layer.items()})
    assert_same(found, {name: each if name == "out" else each.float() for name, each in expected.items()})


@pytest.mark.parametrize(
    ("target", "activation", "pair"),
    [
        ("interpreter", GPT_OSS, False),
        ("interpreter", "swiglu", True),
        ("torch", "swiglu", True),
        ("torch", gated_relu, False),
        pytest.param("hopper", "swiglu", True, marks=pytest.mark.gpu),
    ],
    ids=["interleaved", "pair", "torch", "function", "hopper"],
    indirect=["target"],
)
def test_one_graph_serves_every_number_of_tokens(passes_target, activation, pair):
    compiled = torch.compile(mlp, backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens in (7, 12):
        layer, options = (
            make_layer(passes_target, (2, tokens), pair=pair),
            {"activation": activation, "backend": passes_target.backend},
        )
        with torch.compiler.set_stance("default" if tokens == 7 else "fail_on_recompile"):
            assert_same(run(compiled, layer, **options), run(mlp, layer, **options))


@on_one_backend
def test_inductor(passes_target):
    layer, compiled = (
        make_layer(passes_target, pair=True, full=False, order="column"),
        torch.compile(mlp, fullgraph=True),
    )
    assert_same(compiled(**layer, backend=passes_target.backend), mlp(**layer, backend=passes_target.backend))
    check(passes_target, layer, function=compiled)


class Model(torch.nn.Module):
    def forward(self, layer):
        return mlp(**layer)


@pytest.mark.parametrize(("pair", "strict"), [(False, True), (True, False)])
def test_a_program_that_was_exported_without_gradients_can_be_trained(pair, strict):
    layer = make_layer(CPU, pair=pair)
    tokens = torch.export.Dim("tokens")
    shapes = {name: {0: tokens} if name in ("x", "c") else None for name in layer}
    program = torch.export.export(Model(), (layer,), dynamic_shapes=(shapes,), strict=strict).module()
    layer = make_layer(CPU, (5,), pair=pair)
    assert_same(run(lambda **given: program(given), layer), run(mlp, layer))


@on_one_backend
def test_the_operators_agree_with_their_fakes(passes_target):
    x, down, gate, up, down_bias, c, gate_bias, up_bias = make_layer(passes_target, (2, 3), pair=True).values()
    settings = (*encode_activation(GPT_OSS), *encode_request(Request(backend=passes_target.backend)))
    operators = torch.ops.tilewright
    for operator, arguments in (
        (operators.mlp, (x, gate, up, down, gate_bias, up_bias, down_bias, c, True)),
        (operators.mlp, (x[0, 0], torch.cat([gate, up]), None, down, None, None, None, None, False)),
    ):
        torch.library.opcheck(operator, (*arguments, *settings), test_utils=("test_schema", "test_faketensor"))


def test_compiled_autograd_passes_from_one_layer_to_the_next():
    x, weight = (torch.randn(8, 8, requires_grad=True) for _ in range(2))

    def gradients():
        hidden = tw.mlp(tw.linear(x, weight, precision="fp8"), weight, weight, activation="gelu")
        return torch.autograd.grad(tw.linear(hidden, weight).sum(), (x, weight))

    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        found = gradients()
    assert_close(found, gradients())


def test_meta_tensors():
    found = run(mlp, {name: each.to("meta") for name, each in make_layer(CPU).items()})
    assert found["out"].shape == (11, 40) and all(each.is_meta for each in found.values())


@either_form
@pytest.mark.parametrize(("wanted", "shapes"), [(("x", "down"), [(11, 48)]), (("c", "down_bias"), [])])
def test_the_hidden_rows_are_not_kept(pair, wanted, shapes):
    layer, saved = make_layer(CPU, pair=pair), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        mlp(**layer | {name: layer[name].requires_grad_() for name in wanted})
    assert [each.shape for each in saved if all(each is not given for given in layer.values())] == shapes


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing(use_reentrant):
    layer = {name: each.requires_grad_() for name, each in make_layer(CPU).items()}
    out = checkpoint(
        lambda *given: mlp(**dict(zip(layer, given, strict=True))), *layer.values(), use_reentrant=use_reentrant
    )
    out.backward(layer["c"])
    assert_same(
        [each.grad for each in layer.values()], torch.autograd.grad(mlp(**layer), [*layer.values()], layer["c"])
    )


@on_passes
def test_backward_twice_after_the_result_was_changed_in_place(passes_target):
    layer = {name: each.requires_grad_() for name, each in make_layer(passes_target, (2, 3)).items()}
    loss = mlp(**layer, backend=passes_target.backend).mul_(2).sum()
    assert_same(*(torch.autograd.grad(loss, list(layer.values()), retain_graph=True) for _ in range(2)))


@on_passes
@either_form
def test_second_derivatives(passes_target, pair):
    layer = {
        name: each.requires_grad_() for name, each in make_layer(passes_target, (2, 3), pair=pair, dtype=FP32).items()
    }

    def second(result):
        grads = torch.autograd.grad(result.square().mean(), list(layer.values()), create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in grads), list(layer.values()))

    assert_close(second(mlp(**layer, backend=passes_target.backend)), second(formula(**layer)))


@on_passes
@either_form
def test_batched_gradients(passes_target, pair):
    layer = {
        name: each.requires_grad_() for name, each in make_layer(passes_target, (2, 3), pair=pair, dtype=FP32).items()
    }
    grads, leaves = passes_target.randn(2, 2, 3, 40, dtype=FP32), list(layer.values())
    results = mlp(**layer, backend=passes_target.backend), formula(**layer)
    assert_close(*(torch.autograd.grad(each, leaves, grads, is_grads_batched=True) for each in results))


@either_form
def test_torch_func(pair):
    layer = make_layer(CPU, (3, 2), pair=pair, dtype=FP32)
    x, c = layer.pop("x"), layer.pop("c")[0]

    def transformed(function):
        by_sample = torch.func.vmap(
            torch.func.grad(lambda rest, x: function(x=x, c=c, **rest).square().sum()), (None, 0)
        )
        slope = torch.func.grad(lambda x: function(x=x, **layer).square().sum())
        return by_sample(layer, x), torch.func.jacrev(slope)(x[0, 0])

    assert_close(transformed(mlp), transformed(formula))


def test_forward_mode_raises():
    layer = make_layer(CPU)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        mlp(**layer | {"x": forward_ad.make_dual(layer["x"], layer["x"])})


@on_passes
@either_form
@pytest.mark.parametrize("wanted", [None, ["x"], ["down"], ()], ids=["all", "x", "down", "none"])
def test_flops_are_those_of_torchs_layers(passes_target, pair, wanted):
    layer = make_layer(passes_target, (2, 3), pair=pair)
    with FlopCounterMode(display=False) as ours:
        found = run(mlp, layer, wanted, backend=passes_target.backend)
    with FlopCounterMode(display=False) as torchs:
        run(formula, layer, wanted)
    assert ours.get_total_flops() == torchs.get_total_flops() > 0
    assert_all_near(found, layer)
