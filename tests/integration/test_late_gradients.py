"""A program that was traced where no gradient was needed, and is then trained."""

import pytest
import torch
from moe_layers import CPU, GPT_OSS, make_layer
from targets import FP32
from torch import nn

import tilewright as tw

pytestmark = pytest.mark.newest


class Block(nn.Module):
    def __init__(self, function, **tensors):
        super().__init__()
        self.function, self.weights = function, nn.ParameterDict({k: nn.Parameter(v) for k, v in tensors.items()})

    def forward(self, x):
        return self.function(x, **self.weights)


def exported_without_gradients(block, x):
    with torch.no_grad():
        return torch.export.export(block, (x,)).module()


def exported_frozen(block, x):
    return torch.export.export(block.requires_grad_(False), (x,)).module().requires_grad_()


def gradients_of(block, x):
    x = x.detach().requires_grad_()
    weights = [weight for _, weight in sorted(block.named_parameters())]
    return torch.autograd.grad(block(x).square().sum(), [x, *weights])


def expert_block(activation):
    layer = make_layer(CPU, dtype=FP32, biased=True, gated=activation != "gelu")
    x, ids = layer.pop("x"), layer.pop("expert_ids")
    ids[0, 0] = -1
    return Block(lambda x, **weights: tw.moe(x, expert_ids=ids, activation=activation, **weights), **layer), x


def dense_block():
    weights = {"weight": torch.randn(6, 8), "bias": torch.randn(6)}
    return Block(lambda x, **weights: tw.linear(x, activation="swiglu", **weights), **weights), torch.randn(5, 8)


def grouped_block():
    weights = {"b": torch.randn(2, 8, 6), "bias": torch.randn(2, 6)}
    block = Block(lambda x, **weights: tw.grouped_matmul(x, sizes=[2, 3], activation="gelu", **weights), **weights)
    return block, torch.randn(5, 8)


@pytest.mark.parametrize("trace", [exported_without_gradients, exported_frozen])
@pytest.mark.parametrize(
    "make",
    [dense_block, grouped_block, *(lambda each=each: expert_block(each) for each in ("swiglu", "gelu", GPT_OSS))],
)
def test_it_gets_the_block_s_own_gradients(make, trace):
    block, x = make()
    expected = gradients_of(block, x)
    torch.testing.assert_close(gradients_of(trace(block, x), x), expected, rtol=1e-4, atol=1e-4)


def eight_bit(x, bias):
    return tw.linear(tw.quantize(x, "row"), tw.quantize(torch.ones(6, 8), "row"), bias, out_dtype=FP32)


def into_out(x, bias):
    return tw.linear(x, torch.ones(6, 8), bias, out=torch.empty(5, 6))


def grouped_into_out(x, bias):
    return tw.grouped_matmul(x, torch.ones(1, 8, 6), sizes=[5], bias=bias, out=torch.empty(5, 6))


@pytest.mark.parametrize("function", [eight_bit, into_out, grouped_into_out])
def test_an_operation_with_no_gradient_still_runs_and_raises_in_the_backward_pass(function):
    block, x = Block(lambda x, bias: function(x, bias) + bias, bias=torch.randn(6)), torch.randn(5, 8)
    result = exported_without_gradients(block, x)(x)
    with torch.no_grad():
        assert torch.equal(result, block(x))
    with pytest.raises(NotImplementedError, match="has no gradient, and was traced where none was needed"):
        result.sum().backward()
