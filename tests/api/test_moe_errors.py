"""A wrong call of `tw.moe` names its argument, and runs nothing."""

from unittest import mock

import pytest
import torch
from moe_layers import CPU, make_layer
from targets import BF16, FP16

import tilewright as tw
from tilewright.lowering.moe_steps import TorchSteps


def empty(*shape, dtype=BF16, device="cpu"):
    return torch.empty(shape, dtype=dtype, device=device)


MANY_TOKENS = {
    "x": empty(1, 32).expand(2**30, 32),
    "expert_ids": empty(1, 2, dtype=torch.int32).expand(2**30, 2),
    "expert_weights": empty(1, 2).expand(2**30, 2),
}
HALF_IN_FP8 = {
    "gate_up": empty(4, 32, 32, dtype=torch.float32),
    "down": tw.quantize(torch.ones(4, 32, 16), (128, 128)),
    "precision": "fp8",
}
WRONG = [
    ({"x": [1.0]}, TypeError, "x has type list"),
    ({"x": empty()}, ValueError, r"x has shape \[\]"),
    ({"x": empty(11, 32, dtype=torch.float64)}, TypeError, "x has dtype float64"),
    ({"x": torch.zeros(11, 32).to_sparse()}, TypeError, "x has layout torch.sparse_coo"),
    ({"gate_up": empty(4, 32, 32, dtype=FP16)}, TypeError, "x has dtype bfloat16 and gate_up has float16"),
    (HALF_IN_FP8, TypeError, "gate_up has dtype float32 and down has float8_e4m3fn; pass both in FP8"),
    ({"gate_up": empty(32, 32)}, ValueError, r"gate_up has shape \[32, 32\]; pass a matrix for each expert"),
    ({"gate_up": empty(4, 32, 31)}, ValueError, r"H = 32, or as gate_up.mT"),
    ({"gate_up": empty(4, 33, 32)}, ValueError, r"a gated activation, pass gate_up as \[4, 32, 32\]"),
    ({"activation": "relu"}, ValueError, r"an ungated activation, pass gate_up as \[4, 16, 32\]"),
    ({"down": empty(4, 16, 32)}, ValueError, r"down has shape \[4, 16, 32\]; pass shape \[4, 32, I\]"),
    ({"down": empty(4, 32, 16, device="meta")}, ValueError, "down is on meta and x is on cpu"),
    ({"gate_up": empty(0, 32, 32), "down": empty(0, 32, 16)}, ValueError, "from 1 to 65536 experts"),
    ({"expert_ids": empty(11, 3)}, TypeError, "expert_ids has dtype bfloat16; use one of int32, int64"),
    ({"expert_ids": empty(11, dtype=torch.int64)}, ValueError, r"expert_ids has shape \[11\]"),
    ({"expert_weights": empty(11, 2)}, ValueError, r"expert_weights has shape \[11, 2\]; pass .* \[11, 3\]"),
    ({"gate_up_bias": empty(32)}, ValueError, r"gate_up_bias has shape \[32\]; pass shape \[4, 32\]"),
    ({"down_bias": empty(4, 16)}, ValueError, r"down_bias has shape \[4, 16\]; pass shape \[4, 32\]"),
    (MANY_TOKENS, ValueError, r"below 2\*\*31"),
    ({"activation": "swish"}, ValueError, "activation='swish' is unknown"),
    ({"activation": torch.nn.SiLU}, TypeError, r"activation=SiLU is a class; pass an instance"),
    ({"sms": -1}, ValueError, "sms=-1 is negative"),
    ({"backend": "cuda"}, ValueError, "backend='cuda' is unknown"),
    ({"backend": "hopper"}, ValueError, "backend='hopper'"),
]


@pytest.mark.parametrize("training", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize(("changes", "error", "message"), WRONG)
def test_wrong_argument(changes, error, message, training):
    layer = make_layer(CPU)
    layer["down"].requires_grad_(training)
    with mock.patch.object(TorchSteps, "sort", side_effect=AssertionError), pytest.raises(error, match=message):
        tw.moe(**layer | changes)


def test_a_function_that_returns_the_wrong_width():
    with pytest.raises(ValueError, match=r"activation turned shape \[33, 32\] into \[33, 32\].*\[33, 16\]"):
        tw.moe(**make_layer(CPU), activation=torch.tanh)
