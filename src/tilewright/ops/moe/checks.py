"""The layer's argument checks. They read metadata only, so they also run on fake tensors and under Dynamo."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tilewright.ops.checks import ADDEND_DTYPES, are_concrete, check_same_dtype, check_tensor
from tilewright.ops.eight_bit import check_weight_scale
from tilewright.ops.fp8.checks import check_precision_name
from tilewright.ops.pairs import check_pair
from tilewright.ops.weight_only import SCALE_DTYPES, check_weight
from tilewright.spec.problem import (
    FP8_DTYPES,
    INPUT_DTYPES,
    MAX_DIMENSION,
    MAX_GROUPS,
    SCALE_BLOCK,
    Gated,
    ceil_div,
    dtype_name,
)
from tilewright.spec.quantized import Quantized

_ID_DTYPES = (torch.int32, torch.int64)
_WEIGHT_DTYPES = (*INPUT_DTYPES, *FP8_DTYPES)


def check_layer(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    quantizes_weights: bool,
) -> None:
    check_tokens(x, expert_ids, expert_weights)
    _check_weight("gate_up", gate_up, "[E, 2I, H]", x)
    _check_weight("down", down, "[E, H, I]", x)
    if (gate_up.dtype in FP8_DTYPES) != (down.dtype in FP8_DTYPES):
        raise TypeError(
            f"gate_up has dtype {dtype_name(gate_up.dtype)} and down has {dtype_name(down.dtype)}; pass both in FP8, "
            "as from tw.quantize(weight, (128, 128)), or both in the dtype of x"
        )
    if not (quantizes_weights or gate_up.dtype in FP8_DTYPES):
        check_same_dtype("x", x, "gate_up", gate_up)
        check_same_dtype("x", x, "down", down)

    experts, width, size = gate_up.shape
    if size != x.shape[-1]:
        raise ValueError(
            f"gate_up has shape {list(gate_up.shape)} and x has shape {list(x.shape)}; pass gate_up as [E, 2I, H] with "
            f"H = {x.shape[-1]}, or as gate_up.mT if it is stored as [E, H, 2I]"
        )
    if down.shape[0] != experts or down.shape[1] != size:
        raise ValueError(
            f"down has shape {list(down.shape)}; pass shape [{experts}, {size}, I], or down.mT if it is stored as "
            "[E, I, H]"
        )
    if not 0 < experts <= MAX_GROUPS:
        raise ValueError(f"gate_up has shape {list(gate_up.shape)}; pass from 1 to {MAX_GROUPS} experts")
    for name, bias, columns in (("gate_up_bias", gate_up_bias, width), ("down_bias", down_bias, size)):
        if bias is not None:
            _check_tensor(name, bias, ADDEND_DTYPES, x)
            if tuple(bias.shape) != (experts, columns):
                raise ValueError(f"{name} has shape {list(bias.shape)}; pass shape [{experts}, {columns}]")
    sizes = (expert_ids.numel(), width, size, down.shape[2])
    if are_concrete(sizes, ()) and max(sizes) > MAX_DIMENSION:
        raise ValueError(
            f"expert_ids has shape {list(expert_ids.shape)} and gate_up has shape {list(gate_up.shape)}; split the "
            "call, so that the number of ids and each dimension stay below 2**31"
        )


def checked_as_one(
    weights: tuple[Any, Any], biases: tuple[Any, Any], x: Tensor, down: Any, activation: Any, fused: str | Gated | None
) -> tuple[Tensor, Tensor | None]:
    """Check a pair. Returns stand-ins for its joined weight and bias, for the other checks.

    Its sizes are checked here, as those would report the shape of a stand-in, which the caller never passed.
    """
    _check_tensor("x", x, INPUT_DTYPES, x)
    check_pair(weights, biases, x, activation, fused)
    if weights[0].dim() != 3:
        raise ValueError(f"gate_up[0] has shape {list(weights[0].shape)}; pass shape [E, I, H]")
    experts, width, size = weights[0].shape
    if x.dim() > 0 and size != x.shape[-1]:
        raise ValueError(
            f"gate_up[0] has shape {list(weights[0].shape)} and x has shape {list(x.shape)}; pass each of the pair as "
            f"[E, I, H] with H = {x.shape[-1]}, or as its .mT if it is stored as [E, H, I]"
        )
    if fused is not None and isinstance(down, Tensor) and down.shape[:-1] == (experts, size) and down.shape[2] != width:
        raise ValueError(
            f"gate_up[0] has shape {list(weights[0].shape)} and down has shape {list(down.shape)}; pass each of the "
            f"pair as [{experts}, {down.shape[2]}, {size}]"
        )
    if biases[0] is not None and biases[0].shape != (experts, width):
        raise ValueError(f"gate_up_bias[0] has shape {list(biases[0].shape)}; pass shape [{experts}, {width}]")
    bias = None if biases[0] is None else biases[0].new_empty(()).expand(experts, 2 * width)
    return weights[0].new_empty(()).expand(experts, 2 * width, size), bias


def has_wide_weights(precision: object, gate_up: object, down: object) -> bool:
    """Whether `precision`, which is given, must quantise the experts too."""
    check_precision_name(precision)
    return all(isinstance(weight, Tensor) and weight.dtype in INPUT_DTYPES for weight in (gate_up, down))


def check_quantized_experts(x: Tensor, gate_up: Any, down: Any) -> None:
    """For tokens that stay in 16 bits. The shapes are left to `check_layer`."""
    _check_tensor("x", x, INPUT_DTYPES, x)
    for name, weight, other in (("gate_up", gate_up, "down"), ("down", down, "gate_up")):
        if not isinstance(weight, Quantized):
            raise TypeError(
                f"{name} has type {type(weight).__name__}, and {other} is a tw.Quantized; pass both as such, or pass "
                f"{other}.dequantize(x.dtype)"
            )
        check_weight(name, weight, x, "x")


def refuse_bare_scales(gate_up_scale: object, down_scale: object) -> None:
    for name, scale in (("gate_up_scale", gate_up_scale), ("down_scale", down_scale)):
        if scale is not None:
            raise ValueError(f"{name} is given, and the experts are tw.Quantized with their own; leave {name} unset")


def check_scale(name: str, weight: Tensor, scale: Tensor | None, is_bare: bool, x: Tensor) -> None:
    """An FP8 weight has scales, and no other has. Bare ones are of 128×128 blocks."""
    if weight.dtype not in FP8_DTYPES:
        if scale is not None:
            raise TypeError(
                f"{name}_scale dequantises FP8, and {name} has dtype {dtype_name(weight.dtype)}; leave it unset, or "
                f"pass tw.quantize({name}, (128, 128)) with precision='fp8'"
            )
        return
    shape = (weight.shape[0], ceil_div(weight.shape[1], SCALE_BLOCK), ceil_div(weight.shape[2], SCALE_BLOCK))
    if scale is None:
        raise TypeError(
            f"{name} has dtype {dtype_name(weight.dtype)}, and {name}_scale=None; pass tw.Quantized({name}, scale) "
            f"with precision='fp8', where the scales of 128×128 blocks have shape {list(shape)}"
        )
    _check_tensor(f"{name}_scale", scale, SCALE_DTYPES, x)
    if is_bare and tuple(scale.shape) != shape:
        raise ValueError(
            f"{name}_scale has shape {list(scale.shape)} and {name} has shape {list(weight.shape)}; pass shape "
            f"{list(shape)}, with a scale for each 128×128 block"
        )
    check_weight_scale(f"{name}.scale", scale.shape, weight.shape)


def check_widths(gate_up: Tensor, down: Tensor, activation: str | Gated | None) -> None:
    """The activation leaves as many columns as `down` takes."""
    gated = isinstance(activation, Gated)
    width = down.shape[2] * (2 if gated else 1)
    if gate_up.shape[1] != width:
        raise ValueError(
            f"gate_up has shape {list(gate_up.shape)} and down has shape {list(down.shape)}; with "
            f"{'a gated' if gated else 'an ungated'} activation, pass gate_up as "
            f"[{gate_up.shape[0]}, {width}, {gate_up.shape[2]}]"
        )


def _check_tensor(name: str, tensor: object, dtypes: tuple[torch.dtype, ...], x: Tensor) -> None:
    check_tensor(name, tensor, dtypes, x, "x")


def _check_weight(name: str, weight: Tensor, shape: str, x: Tensor) -> None:
    _check_tensor(name, weight, _WEIGHT_DTYPES, x)
    if weight.dim() != 3:
        raise ValueError(f"{name} has shape {list(weight.shape)}; pass a matrix for each expert, as {shape}")


def check_tokens(x: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> None:
    _check_tensor("x", x, INPUT_DTYPES, x)
    _check_tensor("expert_ids", expert_ids, _ID_DTYPES, x)
    _check_tensor("expert_weights", expert_weights, ADDEND_DTYPES, x)
    if x.dim() == 0:
        raise ValueError("x has shape []; pass tokens of shape [..., H]")
    if expert_ids.dim() != x.dim() or expert_ids.shape[:-1] != x.shape[:-1]:
        raise ValueError(
            f"expert_ids has shape {list(expert_ids.shape)} and x has shape {list(x.shape)}; pass k ids for each "
            "token, in the shape of x with k for its last size"
        )
    if expert_weights.shape != expert_ids.shape:
        raise ValueError(
            f"expert_weights has shape {list(expert_weights.shape)}; pass that of expert_ids, {list(expert_ids.shape)}"
        )
