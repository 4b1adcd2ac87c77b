"""`tw.moe` with its gates and ups as two weights, against the same layer with one."""

import pytest
import torch
from budget_watch import with_torch_products
from moe_layers import CPU, GPT_OSS, check, make_layer, run
from targets import BF16, FP32
from torch.utils.flop_counter import FlopCounterMode

import tilewright as tw
from tilewright.ops import pairs
from tilewright.planning import few_tokens

poisoned = pytest.mark.usefixtures("poisoned_memory")


def apart(whole):
    """Two allocations in the layout of the whole, through which its gradient flows."""
    return [half.clone() for half in whole.tensor_split(2, 1)]


def paired(gate_up, gate_up_bias=None, part=apart, **others):
    return tw.moe(gate_up=part(gate_up), gate_up_bias=None if gate_up_bias is None else apart(gate_up_bias), **others)


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@poisoned
@pytest.mark.parametrize("options", [{}, {"order": "column", "width": 13}], ids=["aligned", "turned and odd"])
def test_a_pair_is_read_in_place(layer_target, options, monkeypatch):
    monkeypatch.setattr(pairs, "join", None)
    layer = make_layer(layer_target, **options)
    out, _ = check(layer_target, layer, function=paired)
    assert_same(paired(**layer, backend=layer_target.backend), out)
    assert_same(tw.moe(**layer, backend=layer_target.backend), out)


def misaligned(whole):
    gate, up = apart(whole)
    return gate, torch.cat((up.new_zeros(1), up.flatten()))[1:].view(up.shape)


def in_two_layouts(whole):
    gate, up = apart(whole)
    return gate, up.mT.contiguous().mT


@poisoned
@pytest.mark.parametrize("part", [misaligned, in_two_layouts])
def test_the_two_may_lie_differently(layer_target, part):
    layer = make_layer(layer_target)
    expected = paired(**layer, backend=layer_target.backend)  # what it prepares must not serve the next call
    assert_same(paired(**layer, part=part, backend=layer_target.backend), expected)
    check(layer_target, layer, function=paired, part=part)


@poisoned
def test_biases(steps_target):
    check(steps_target, make_layer(steps_target, biased=True), "geglu", function=paired)


def test_few_tokens(steps_target):
    layer = make_layer(steps_target, 2, biased=True)
    with few_tokens.forced("few_tokens"):
        assert_same(paired(**layer, backend=steps_target.backend), tw.moe(**layer, backend=steps_target.backend))


@pytest.mark.parametrize("index", [0, 1])
def test_one_of_the_pair_may_be_frozen(index):
    layer = make_layer(CPU)
    expected = run(CPU, layer)[1]["gate_up"].chunk(2, 1)[index]
    pair = apart(layer["gate_up"])
    pair[index].requires_grad_()
    out = tw.moe(**layer | {"gate_up": pair})
    assert_same(torch.autograd.grad(out.sum(), pair[index])[0], expected)


@pytest.mark.parametrize("options", [{"precision": "fp8"}, {"activation": lambda rows: rows[:, :16] * rows[:, 16:]}])
def test_fp8_and_functions_join_the_pair(options):
    layer = make_layer(CPU, biased=True)
    assert_same(run(CPU, layer, function=paired, **options), run(CPU, layer, **options))


@with_torch_products
def test_a_budget_covers_both_passes(steps_target, watch):
    layer = make_layer(steps_target, biased=True)
    weights = {name: [each.requires_grad_() for each in apart(layer[name])] for name in ("gate_up", "gate_up_bias")}
    with watch.budget(3):
        out = tw.moe(**layer | weights, sms=3, backend=steps_target.backend)
        torch.autograd.grad(out, [*weights["gate_up"], *weights["gate_up_bias"]], out)


@pytest.mark.newest
def test_compiled():
    torch.compiler.reset()
    layer, compiled = make_layer(CPU, biased=True), torch.compile(paired, backend="aot_eager", fullgraph=True)
    assert_same(run(CPU, layer, function=compiled), run(CPU, layer, function=paired))
    assert_same(compiled(**layer), paired(**layer))


def test_autocast():
    layer = make_layer(CPU, dtype=FP32, biased=True)
    with torch.autocast("cpu", BF16):
        assert_same(paired(**layer), tw.moe(**layer))


def test_second_derivatives():
    def second(function):
        layer = make_layer(CPU, dtype=FP32)
        x, gate_up = layer["x"].requires_grad_(), layer["gate_up"].requires_grad_()
        (grad,) = torch.autograd.grad(function(**layer).square().sum(), x, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), gate_up)

    found = second(paired)
    torch.manual_seed(0)
    torch.testing.assert_close(found, second(tw.moe), rtol=1e-4, atol=1e-3)


def test_flops():
    def count(function):
        with FlopCounterMode(display=False) as counter:
            run(CPU, layer, function=function)
            function(**layer)
        return counter.get_total_flops()

    layer = make_layer(CPU)
    assert count(paired) == count(tw.moe) > 0


HALF = torch.ones(4, 16, 32, dtype=BF16)
BIAS = torch.ones(4, 16)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"gate_up": (HALF,) * 3}, ValueError, "gate_up has 3 members"),
        ({"gate_up": (HALF, 1.0)}, TypeError, r"gate_up\[1\] has type float"),
        ({"gate_up": (HALF, HALF[:, :8])}, ValueError, r"gate_up\[1\] has shape \[4, 8, 32\]"),
        ({"gate_up": (HALF, HALF.float())}, TypeError, r"gate_up\[1\] has"),
        ({"gate_up": (HALF[0], HALF[0])}, ValueError, r"gate_up\[0\] has shape \[16, 32\]"),
        ({"gate_up": (HALF[:, :8],) * 2}, ValueError, r"\[4, 8, 32\] and down .* the pair as \[4, 16, 32\]"),
        ({"gate_up": (HALF.mT,) * 2}, ValueError, r"gate_up\[0\] has shape \[4, 32, 16\] and x .* its .mT"),
        ({"gate_up": (tw.quantize(HALF, "row"),) * 2, "precision": "fp8"}, TypeError, "pass one tw.Quantized"),
        ({"gate_up_bias": BIAS}, TypeError, "gate_up is a pair and gate_up_bias is not"),
        ({"gate_up_bias": (BIAS, None)}, TypeError, r"gate_up_bias\[1\] has type NoneType"),
        ({"gate_up_bias": (BIAS, BIAS[:2])}, ValueError, r"gate_up_bias\[1\] has shape \[2, 16\]"),
        ({"activation": "relu"}, ValueError, "activation='relu' cannot take"),
        ({"activation": GPT_OSS}, ValueError, "not interleaved"),
    ],
)
def test_wrong_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        tw.moe(**make_layer(CPU) | {"gate_up": (HALF, HALF)} | changes)
