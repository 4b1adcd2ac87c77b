"""The dense layer's argument checks. They read metadata only, so they also run on fake tensors and under Dynamo."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor

from tilewright.ops import weight_only
from tilewright.ops.bypass import is_tracked
from tilewright.ops.checks import (
    ADDEND_DTYPES,
    are_concrete,
    check_activation,
    check_addend,
    check_same_dtype,
    check_tensor,
    is_function,
)
from tilewright.ops.fp8.checks import check_frozen, check_precision_name
from tilewright.ops.mlp.library import Layer
from tilewright.ops.pairs import check_pair
from tilewright.ops.quantized_operands import check_eight_bit
from tilewright.spec.problem import FP8_DTYPES, INPUT_DTYPES, MAX_DIMENSION, Gated
from tilewright.spec.quantized import Quantized


def check_layer(layer: Layer, activation: Any, precision: Any) -> str | Gated | None:
    """Returns the activation that is fused, resolved; None for a function."""
    x, gate, up, down, gate_bias, _, down_bias, c = layer
    is_fused = not is_function(activation)
    fused = check_activation(activation) if is_fused else None
    check_precision_name(precision)
    check_tensor("x", x, INPUT_DTYPES, x, "x")
    if x.dim() == 0:
        raise ValueError("x has shape []; pass tokens of shape [..., H]")
    if up is not None:
        check_pair((gate, up), (gate_bias, layer.up_bias), x, activation, fused)
    index = "" if up is None else "[0]"
    _check_weight(f"gate_up{index}", gate, x, precision)
    _check_weight("down", down, x, precision)
    if gate.shape[1] != x.shape[-1]:
        raise ValueError(
            f"gate_up{index} has shape {list(gate.shape)} and x has shape {list(x.shape)}; pass a weight with "
            f"{x.shape[-1]} columns, as torch.nn.Linear keeps it, or its .mT if it is stored the other way round"
        )
    _check_bias(f"gate_up_bias{index}", gate_bias, gate, x)
    _check_bias("down_bias", down_bias, down, x)
    if precision is not None:
        _check_frozen_weights(layer)
    if is_fused:
        _check_widths(layer, activation, 2 if isinstance(fused, Gated) else 1)
    if c is not None:
        check_tensor("c", c, ADDEND_DTYPES, x, "x")
        check_addend(c, (*x.shape[:-1], down.shape[0]))
    sizes = (*x.shape, *down.shape, layer.preact_width)
    if are_concrete(sizes, ()) and max(*sizes, math.prod(x.shape[:-1])) > MAX_DIMENSION:
        raise ValueError(
            f"x has shape {list(x.shape)} and down has shape {list(down.shape)}; split the call, so that the number "
            "of tokens and each dimension stay below 2**31"
        )
    return fused


def _check_weight(name: str, weight: Any, x: Tensor, precision: str | None) -> None:
    if isinstance(weight, Quantized) and precision is None:
        weight_only.check_weight(name, weight, x, "x")
        weight_only.check_frozen(name, weight)
    elif isinstance(weight, Quantized):
        check_eight_bit(name, weight)
        weight = weight.values
        check_tensor(f"{name}.values", weight, FP8_DTYPES, x, "x")
    else:
        check_tensor(name, weight, INPUT_DTYPES, x, "x")
        if precision is None:
            check_same_dtype("x", x, name, weight)
    if weight.dim() != 2:
        raise ValueError(f"{name} has shape {list(weight.shape)}; pass a matrix, or use tw.moe for a stack of experts")


def _check_widths(layer: Layer, activation: Any, parts: int) -> None:
    rows, shape = layer.preact_width, layer.down.shape
    if rows != shape[1] * parts:
        turned = ", or pass down.mT if it is stored as [I, N]" if rows == shape[0] * parts else ""
        raise ValueError(
            f"gate_up has {rows} rows in all and down has shape {list(shape)}; with activation={activation!r}, pass "
            f"{'twice ' * (parts - 1)}as many rows as down has columns{turned}"
        )


def _check_frozen_weights(layer: Layer) -> None:
    """`linear` would find the same, but under its own names, and for `down` only after the first product."""
    if isinstance(layer.gate, Quantized):
        check_frozen("gate_up", layer.gate.values, layer.gate.scale, "x" if is_tracked(layer.x) else None)
    if isinstance(layer.down, Quantized):
        earlier = zip(("x", "gate_up", "gate_up", "gate_up_bias", "gate_up_bias"), layer.before_activation, strict=True)
        trained = [name for name, each in earlier if isinstance(each, Tensor) and is_tracked(each)]
        check_frozen("down", layer.down.values, layer.down.scale, trained[0] if trained else None)


def _check_bias(name: str, bias: Tensor | None, weight: Tensor, x: Tensor) -> None:
    if bias is not None:
        check_tensor(name, bias, ADDEND_DTYPES, x, "x")
        if bias.dim() != 1 or bias.shape[0] != weight.shape[0]:
            raise ValueError(f"{name} has shape {list(bias.shape)}; pass shape [{weight.shape[0]}]")
