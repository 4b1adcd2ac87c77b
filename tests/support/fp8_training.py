"""FP8 training's products in float64, on operands that are quantised as the manual says."""

import torch
import torch.nn.functional as F
from targets import BF16

import tilewright as tw

ROWS, SQUARES = (1, 128), (128, 128)


def requantized(matrix, scaling=ROWS):
    return tw.quantize(matrix.detach().cpu(), scaling, backend="torch").dequantize(torch.float64)


def by_columns(matrix):
    """The transpose in whole blocks, with the scales of `tw.quantize` rounded up to powers of two."""
    padded = F.pad(matrix.detach().cpu().T, (0, -len(matrix) % 128))
    scale = tw.quantize(padded, ROWS).scale.double().log2().ceil().exp2().float()
    values = (padded / scale.repeat_interleave(128, 1)).to(torch.float8_e4m3fn)
    return tw.Quantized(values.contiguous(), scale)


def forward_product(x, weight):
    return requantized(x) @ requantized(weight, SQUARES).T


def backward_products(grad, x, weight):
    """The gradients of `x` and of the weight."""
    return requantized(grad) @ requantized(weight, SQUARES), by_columns(grad).dequantize().double() @ by_columns(
        x
    ).dequantize().double().T


def assert_follows(name, got, expected):
    """Within a few roundings to bf16, and so far closer than FP8 is to exact: that differs by 2 to 4%.

    A value that is rounded to 16 bits in another way may cross to the next FP8 value, so the bound is on the norm.
    """
    assert got.shape == expected.shape, name
    error = (got.detach().cpu().double() - expected).norm()
    assert error <= 1.5 * torch.finfo(BF16).eps * expected.norm(), f"{name}: {error / expected.norm():.4f}"
