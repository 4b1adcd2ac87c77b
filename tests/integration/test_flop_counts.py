"""`FlopCounterMode` counts our operations as it counts the same work in torch's."""

import subprocess
import sys

import pytest
import torch
from moe_layers import CPU, make_layer
from targets import FORMS, FP32
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import tilewright as tw

pytestmark = pytest.mark.newest


def flops_of(function):
    with FlopCounterMode(display=False) as counter:
        function()
    return counter.get_total_flops()


@pytest.mark.parametrize("training", [False, True])
def test_a_converted_model_counts_as_the_original(training):
    model, x = nn.Sequential(nn.Linear(8, 24), nn.GELU(), nn.Linear(24, 5, bias=False)), torch.randn(3, 7, 8)

    def step():
        with torch.set_grad_enabled(training):
            loss = model(x).sum()
        return training and loss.backward()

    expected = flops_of(step)
    tw.nn.convert(model, sms=2)
    assert flops_of(step) == expected > 0


@pytest.mark.parametrize(("a", "b"), [((5, 8), (8, 6)), ((2, 1, 5, 8), (3, 8, 6)), ((8,), (8, 6)), ((5, 8), (8,))])
def test_dense_products(a, b):
    a, b = torch.randn(a), torch.randn(b)
    out = a @ b
    assert flops_of(lambda: tw.matmul(a, b)) == flops_of(lambda: tw.matmul(a, b, out=out)) == 2 * 8 * out.numel()
    assert flops_of(lambda: tw.matmul(a.to(torch.int8), b.to(torch.int8))) == 2 * 8 * out.numel()


@pytest.mark.parametrize("form", FORMS)
def test_only_what_lies_in_a_group_counts(form):
    a, b = CPU.grouped_operands(form, 3, 16, 16, 16, FP32)
    sizes = torch.tensor([5, 0, 7])
    assert flops_of(lambda: tw.grouped_matmul(a, b, sizes=sizes)) == 2 * 12 * 16 * 16
    assert flops_of(lambda: tw.grouped_matmul(a.to(torch.int8), b.to(torch.int8), sizes=sizes)) == 2 * 12 * 16 * 16
    a.requires_grad_(), b.requires_grad_()
    assert flops_of(lambda: tw.grouped_matmul(a, b, sizes=sizes).sum().backward()) == 3 * 2 * 12 * 16 * 16


def test_lists_and_weight_indices():
    xs, weights = [torch.randn(rows, 8) for rows in (5, 0, 7)], torch.randn(3, 8, 6)
    assert flops_of(lambda: tw.grouped_matmul(xs, weights)) == 2 * 12 * 8 * 6
    assert flops_of(lambda: tw.grouped_matmul(xs, weights, weight_indices=[2, 0, -1])) == 2 * 5 * 8 * 6


@pytest.mark.parametrize("activation", ["swiglu", lambda rows: rows[:, :128]])
def test_the_expert_layer(activation):
    layer = make_layer(CPU, 11, 3, 4, 32, 128)
    layer["expert_ids"][0] = 4
    forward = 2 * 30 * 3 * 32 * 128
    assert flops_of(lambda: tw.moe(**layer, activation=activation)) == forward
    experts = {name: tw.quantize(layer[name], (128, 128)) for name in ("gate_up", "down")}
    assert flops_of(lambda: tw.moe(**layer | experts, activation=activation, precision="fp8")) == forward
    for name in ("x", "gate_up", "down"):
        layer[name].requires_grad_()
    assert flops_of(lambda: tw.moe(**layer, activation=activation).sum().backward()) == 3 * forward


def test_the_counter_may_be_imported_after_tilewright():
    code = (
        "import sys, torch, tilewright as tw\n"
        "assert 'torch.utils.flop_counter' not in sys.modules\n"
        "from torch.utils.flop_counter import FlopCounterMode\n"
        "with FlopCounterMode(display=False) as counter:\n"
        "    tw.matmul(torch.ones(2, 3), torch.ones(3, 4))\n"
        "print(counter.get_total_flops())"
    )
    root = tw.__path__[0].removesuffix("tilewright")
    assert subprocess.run([sys.executable, "-c", code], cwd=root, capture_output=True, text=True).stdout == "48\n"
