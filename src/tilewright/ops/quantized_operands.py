"""Take a call's `Quantized` operands apart into values and scales, and refuse bare scales that read in two ways."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tilewright.ops import requests
from tilewright.ops.checks import Options
from tilewright.ops.passes.choice import passes_for
from tilewright.spec.problem import SCALE_BLOCK, ceil_div
from tilewright.spec.quantized import Quantized, check_quantized
from tilewright.spec.scaling import matrix_shapes


def take_apart(a: Any, b: Any, scale_a: Any, scale_b: Any, options: Options) -> tuple[Tensor, Tensor, Any, Any]:
    """`a`, `b`, `scale_a` and `scale_b`, with no `Quantized` among them."""
    if isinstance(a, Quantized):
        a, scale_a = values_and_scale("a", a, -1, ("scale_a", scale_a), options)
    if isinstance(b, Quantized):
        b, scale_b = values_and_scale("b", b, -2, ("scale_b", scale_b), options)
    return a, b, scale_a, scale_b


def values_and_scale(
    name: str, operand: Quantized, k_dim: int, keyword: tuple[str, object], options: Options
) -> tuple[Tensor, Tensor]:
    """The values, and the scales in fp32. `keyword` is the call's own argument for them, with its value."""
    if keyword[1] is not None:
        raise ValueError(f"{keyword[0]} is given, and {name} is a tw.Quantized with its own; leave {keyword[0]} unset")
    check_quantized(name, operand)
    values, scale = operand
    if scale.numel() != 1:
        k_dim = max(k_dim, -values.dim())
        if scale.shape[k_dim] > 1 and scale.shape[k_dim] == values.shape[k_dim]:
            raise ValueError(
                f"{name} has a scale for each element along K, with values of shape {list(values.shape)} and scales of "
                f"{list(scale.shape)}; quantise the matrix whose last dimension is K, and turn the result with .mT"
            )
    return values, in_fp32(scale, options)


def in_fp32(scale: Tensor, options: Options) -> Tensor:
    """The cast keeps to the budget in the call's `options`, which are not yet checked."""
    if scale.dtype == torch.float32 or scale.is_meta:
        return scale.float()
    return passes_for(scale, requests.unchecked(options)).cast(scale, torch.float32)


def refuse_turnable_scale(weight: Any, scale: Any) -> None:
    """For `linear`, whose bare `scale_b` lies as `weight.mT` does, while a weight's own scales lie as it does."""
    if not (isinstance(weight, Tensor) and isinstance(scale, Tensor) and weight.dim() > 1 and scale.dim() > 1):
        return
    rows, cols = scale.shape[-2:]
    shapes = list(matrix_shapes(weight.shape[-2], weight.shape[-1]).values())[
        1 : 2 if weight.dtype == torch.int8 else 4
    ]
    if rows * cols > 1 and (rows, cols) in shapes and (cols, rows) in shapes and weight.dtype.itemsize == 1:
        raise ValueError(
            f"scale_b has shape {list(scale.shape)}, which fits both a weight of shape {list(weight.shape)} and its "
            "transpose, with different meanings; pass the weight as tw.Quantized(weight, scale), where scale lies as "
            "the weight does, as tw.quantize and checkpoints give it"
        )


def refuse_joinable_scale(gate_up: Tensor) -> None:
    """For bare block scales of gates and then ups, which may run on across both or restart at the ups."""
    width = gate_up.shape[1] // 2
    if width % SCALE_BLOCK and ceil_div(2 * width, SCALE_BLOCK) == 2 * ceil_div(width, SCALE_BLOCK):
        raise ValueError(
            f"gate_up_scale reads in two ways, as 128 does not divide I = {width}: its blocks may run on from the "
            "gates into the ups, or restart there. Pass precision='fp8' and gate_up as tw.Quantized(gate_up, scale), "
            "whose blocks run on. For separate gate and up matrices, first give each row its own scales, with "
            f"torch.cat([each.repeat_interleave(128, 1)[:, :{width}] for each in (gate_scale, up_scale)], 1)"
        )
