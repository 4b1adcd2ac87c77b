"""The inputs and the comparison that the layer's tests share can tell right from wrong."""

import pytest
import torch
from moe_layers import CPU, check, make_layer
from targets import BF16, FP32

import tilewright as tw


def test_the_inputs_reach_both_sides_of_each_kink_and_the_kink_itself():
    layer = make_layer(CPU, biased=True, order="column", spread=4)
    preact = layer["x"].double() @ layer["gate_up"].double().mT + layer["gate_up_bias"].double()[:, None]
    assert torch.equal(preact, preact.to(BF16).double())
    assert {-8.0, -7.0, 0.0, 7.0, 8.0} <= set(preact.flatten().tolist())


def test_a_slightly_wrong_activation_is_noticed():
    def wrong(**arguments):
        return tw.moe(**arguments | {"activation": "geglu_tanh"})

    with pytest.raises(AssertionError, match="units"):
        check(CPU, make_layer(CPU, dtype=FP32), "geglu", function=wrong)
