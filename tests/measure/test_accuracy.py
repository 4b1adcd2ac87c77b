"""The reference and the error bound, on which every other test relies."""

import math

import pytest
import torch
from targets import BF16, FP16, FP32, short_name

import tilewright as tw
from tilewright.measure import accuracy
from tilewright.measure.accuracy import assert_accurate, worst_deviation
from tilewright.spec.activations import activate, resolve

DEFINITIONS = {
    "relu": lambda x: max(x, 0),
    "gelu": lambda x: x * (1 + math.erf(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + math.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "silu": lambda x: x / (1 + math.exp(-x)),
}
VALUES = [3.0, -0.5, 0.25, -3.0, 1.0, 2.5]


def activated(activation):
    return activate(torch.tensor(VALUES, dtype=torch.float64), resolve(activation)).tolist()


@pytest.mark.parametrize("name", DEFINITIONS)
def test_activations_follow_their_definitions(name):
    assert activated(name) == pytest.approx([DEFINITIONS[name](x) for x in VALUES], rel=1e-12)


@pytest.mark.parametrize(("name", "base"), [("swiglu", "silu"), ("geglu", "gelu"), ("geglu_tanh", "gelu_tanh")])
def test_named_gates_come_first(name, base):
    expected = [DEFINITIONS[base](gate) * up for gate, up in zip(VALUES[:3], VALUES[3:], strict=True)]
    assert activated(name) == pytest.approx(expected, rel=1e-12)


def test_gated_follows_its_definition():
    expected = [
        DEFINITIONS["silu"](1.7 * min(gate, 2)) / 1.7 * (max(-2, min(up, 2)) + 1)
        for gate, up in zip(VALUES[::2], VALUES[1::2], strict=True)
    ]
    assert activated(tw.Gated(interleaved=True, limit=2, gate_scale=1.7, up_offset=1)) == pytest.approx(expected)


def operands(dtype):
    return torch.randn(2, 24, 256).to(dtype), torch.randn(256, 40).to(dtype)


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=short_name)
@pytest.mark.parametrize("activation", [None, "gelu", "swiglu"])
def test_the_rounded_truth_passes_and_a_dropped_term_fails(dtype, activation):
    a, b = operands(dtype)
    exact = activate(a.double() @ b.double(), resolve(activation))
    assert_accurate(exact.to(dtype), a, b, activation=activation)
    short = activate(a[..., 1:].double() @ b[1:].double(), resolve(activation))
    with pytest.raises(AssertionError, match="times the allowed error"):
        assert_accurate(short.to(dtype), a, b, activation=activation)


def test_rounding_twice_fails():
    a, b = operands(BF16)
    bias = torch.randn(40).to(BF16)
    with pytest.raises(AssertionError):
        assert_accurate((a.double() @ b.double()).to(BF16) + bias, a, b, bias=bias)


def test_tf32_passes_only_where_it_is_allowed():
    a, b = operands(FP32)
    truncated = [(operand.view(torch.int32) & -(2**13)).view(FP32) for operand in (a, b)]
    result = truncated[0] @ truncated[1]
    assert_accurate(result, a, b, tf32=True)
    with pytest.raises(AssertionError):
        assert_accurate(result, a, b)


@pytest.mark.parametrize("wrong", [math.nan, math.inf, 1e3])
@pytest.mark.parametrize("activation", [None, tw.Gated(interleaved=True)], ids=["plain", "gated"])
def test_the_worst_element_is_found_in_any_block(monkeypatch, activation, wrong):
    monkeypatch.setattr(accuracy, "_BLOCK_ELEMENTS", 2 * 256 * 7)
    a, b = operands(FP32)
    bias, c = torch.randn(40), torch.randn(24, 1)
    result = activate(2 * (a @ b) + bias, activation) - c
    formula = {"bias": bias, "activation": activation, "c": c, "alpha": 2, "beta": -1}
    assert_accurate(result, a, b, **formula)
    result[1, 23, 15] = wrong
    worst = worst_deviation(result, a, b, **formula)
    assert worst.ratio > 1
    assert worst.position == (1, 23, 15)


def test_nan_fails_even_where_the_reference_has_it():
    nan = torch.full((1, 1), math.nan)
    with pytest.raises(AssertionError):
        assert_accurate(nan, nan, nan)


@pytest.mark.parametrize(("value", "wrong"), [(300.0, -math.inf), (3e-4, 0.0)], ids=["overflow", "subnormal"])
def test_the_ends_of_the_range(value, wrong):
    a = torch.full((1, 1), value, dtype=FP16)
    assert_accurate((a.double() @ a.double()).to(FP16), a, a)
    with pytest.raises(AssertionError):
        assert_accurate(torch.full_like(a, wrong), a, a)


def test_a_wrong_shape_fails():
    a, b = operands(FP32)
    with pytest.raises(AssertionError, match="shape"):
        assert_accurate((a @ b).flatten(0, 1), a, b)
