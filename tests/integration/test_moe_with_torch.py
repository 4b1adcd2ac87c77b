"""`tw.moe` under autograd's other modes, autocast, `torch.compile` and `torch.func`."""

import pytest
import torch
import torch.nn.functional as F
from moe_layers import CPU, GPT_OSS, check, make_layer, run
from processes import run_python
from targets import BF16, FP32
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import tilewright as tw
from tilewright.ops.moe import definitions
from tilewright.spec.plan import Request

pytestmark = pytest.mark.newest


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def squared_relu(preact):
    return preact.relu().square()


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def test_autocast_casts_all_but_the_routing_weights():
    layer = make_layer(CPU, dtype=FP32, biased=True)
    cast = {name: each if name.startswith("expert") else each.to(BF16) for name, each in layer.items()}
    with torch.autocast("cpu", BF16):
        out, grads = run(CPU, layer)
    expected, expected_grads = run(CPU, cast)
    assert_same((out, grads), (expected, {name: grad.float() for name, grad in expected_grads.items()}))


@pytest.mark.parametrize("activation", [GPT_OSS, squared_relu], ids=["fused", "function"])
def test_one_graph_serves_every_number_of_tokens(activation):
    compiled = torch.compile(tw.moe, backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens in (7, 12, 9):
        layer = make_layer(CPU, tokens, gated=activation is GPT_OSS, biased=True, order="column")
        layer.update({name: layer[name][None] for name in ("x", "expert_ids", "expert_weights")})
        with torch.compiler.set_stance("default" if tokens == 7 else "fail_on_recompile"):
            assert_same(run(CPU, layer, activation, function=compiled), run(CPU, layer, activation))


def test_inductor():
    layer, compiled = make_layer(CPU, order="column"), torch.compile(tw.moe, fullgraph=True)
    assert_same(compiled(**layer), tw.moe(**layer))
    assert_same(run(CPU, layer, function=compiled), run(CPU, layer))


def test_the_operators_agree_with_their_fakes():
    layer = make_layer(CPU, biased=True, order="column")
    x, gate_up, down, ids, weights, gate_up_bias, down_bias = layer.values()
    settings, operators = definitions.encode_settings(GPT_OSS, Request()), torch.ops.tilewright
    shared = (*operators.moe_sort(ids, 4, *settings), *settings)
    preact, hidden = operators.moe_up(x, gate_up, gate_up_bias, None, True, *shared)
    for operator, arguments in (
        (operators.moe_infer, (*layer.values(), None, *settings)),
        (operators.moe_sort, (ids, 4, *settings)),
        (operators.moe_up, (x, gate_up, gate_up_bias, None, False, *shared)),
        (operators.moe_down, (preact, down, down_bias, weights, hidden, *shared)),
        (operators.moe_up_backward, (preact, x, gate_up, gate_up_bias, None, [True, True, False, False], *shared)),
        (operators.moe_down_backward, (x, preact, down, down_bias, weights, [False, True, True, True], *shared)),
    ):
        torch.library.opcheck(operator, arguments, test_utils=("test_schema", "test_faketensor"))


def test_meta_tensors():
    out = tw.moe(**{name: tensor.to("meta") for name, tensor in make_layer(CPU).items()})
    assert out.is_meta and out.shape == (11, 32)


@pytest.mark.parametrize(("wanted", "width"), [("gate_up", 32), ("down", 16)])
def test_one_matrix_of_rows_is_kept_for_backward(wanted, width):
    layer, saved = make_layer(CPU), []
    layer[wanted].requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        tw.moe(**layer)
    own = [each for each in saved if each.is_floating_point() and all(each is not given for given in layer.values())]
    assert [each.shape for each in own] == [(33, width)]


def test_checkpointing():
    check(CPU, make_layer(CPU), function=lambda **arguments: checkpoint(tw.moe, use_reentrant=False, **arguments))


def test_backward_twice():
    layer = make_layer(CPU)
    loss = tw.moe(**layer | {"x": layer["x"].requires_grad_()}).sum()
    assert_same(*(torch.autograd.grad(loss, layer["x"], retain_graph=True) for _ in range(2)))


def test_func_grad():
    layer = make_layer(CPU)
    grad = torch.func.grad(lambda x: tw.moe(**layer | {"x": x}).sum())(layer["x"])
    assert_same(grad, run(CPU, layer, wanted=["x"])[1]["x"])


@pytest.mark.parametrize("activation", ["swiglu", lambda rows: F.silu(rows.chunk(2, -1)[0]) * rows.chunk(2, -1)[1]])
def test_second_derivatives(activation):
    layer = make_layer(CPU, dtype=torch.float32, biased=True)
    ids = layer.pop("expert_ids")
    ids[0, 0] = -1
    leaves = [each.requires_grad_() for each in layer.values()]

    def by_torch(x, gate_up, down, expert_weights, gate_up_bias, down_bias):
        gate, up = (torch.einsum("th,tknh->tkn", x, gate_up[ids]) + gate_up_bias[ids]).chunk(2, -1)
        rows = torch.einsum("tki,tkhi->tkh", F.silu(gate) * up, down[ids]) + down_bias[ids]
        return (rows * (expert_weights * (ids >= 0))[..., None]).sum(1)

    def second(result):
        grads = torch.autograd.grad(result.square().mean(), leaves, create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in grads), leaves)

    found = second(tw.moe(**layer, expert_ids=ids, activation=activation))
    for ours, expected in zip(found, second(by_torch(**layer)), strict=True):
        assert (ours - expected).norm() <= 1e-4 * expected.norm()


def test_a_second_derivative_under_torch_func_raises():
    layer = make_layer(CPU)
    slope = torch.func.grad(lambda x: tw.moe(**layer | {"x": x}).sum())
    with pytest.raises(NotImplementedError, match=r"no second derivative under torch\.func"):
        torch.func.grad(lambda x: slope(x).sum())(layer["x"])


def test_forward_mode_raises():
    layer = make_layer(CPU)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        tw.moe(**layer | {"x": forward_ad.make_dual(layer["x"], layer["x"])})


def test_the_layer_needs_no_triton():
    printed = run_python(
        "import sys\n"
        "sys.modules['triton'] = sys.modules['cuda'] = None\n"
        "import torch, tilewright as tw\n"
        "x, stack, ids = torch.ones(2, 3, requires_grad=True), torch.ones(1, 3, 3), torch.zeros(2, 1).int()\n"
        "tw.moe(x, stack, stack, ids, torch.ones(2, 1), activation='relu').sum().backward()\n"
        "print(x.grad.sum().item())"
    )
    assert printed == ["54.0"]
