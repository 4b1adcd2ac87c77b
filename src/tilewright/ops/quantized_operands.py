"""Take a call's `Quantized` operands apart into values and scales, and refuse bare scales that read in two ways."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tilewright.ops import requests
from tilewright.ops.auxiliary import Passes, passes_for
from tilewright.ops.call_check import likeliest_layout
from tilewright.ops.group_layouts import CUT_DIMS
from tilewright.spec.call import Call, GroupLayout, Operand, is_listed
from tilewright.spec.plan import Request
from tilewright.spec.problem import SCALE_BLOCK, ceil_div
from tilewright.spec.quantized import Quantized, check_quantized
from tilewright.spec.scaling import matrix_shapes


def take_apart(a: Any, b: Any, scale_a: Any, scale_b: Any, request: Request) -> tuple[Tensor, Tensor, Any, Any]:
    """`a`, `b`, `scale_a` and `scale_b`, with no `Quantized` among them."""
    if isinstance(a, Quantized):
        a, scale_a = values_and_scale("a", a, -1, ("scale_a", scale_a), request)
    if isinstance(b, Quantized):
        b, scale_b = values_and_scale("b", b, -2, ("scale_b", scale_b), request)
    return a, b, scale_a, scale_b


def values_and_scale(
    name: str, operand: Quantized, k_dim: int, keyword: tuple[str, object], request: Request
) -> tuple[Tensor, Tensor]:
    """The values, and the scales in fp32. `keyword` is the call's own argument for them, with its value."""
    if keyword[1] is not None:
        raise ValueError(f"{keyword[0]} is given, and {name} is a tw.Quantized with its own; leave {keyword[0]} unset")
    check_eight_bit(name, operand)
    values, scale = operand
    if scale.numel() != 1:
        k_dim = max(k_dim, -values.dim())
        if scale.shape[k_dim] > 1 and scale.shape[k_dim] == values.shape[k_dim]:
            raise ValueError(
                f"{name} has a scale for each element along K, with values of shape {list(values.shape)} and scales of "
                f"{list(scale.shape)}; quantise the matrix whose last dimension is K, and turn the result with .mT"
            )
    return values, in_fp32(scale, request)


def check_eight_bit(name: str, operand: Quantized) -> None:
    check_quantized(name, operand)
    if operand.format is not None:
        raise TypeError(
            f"{name} is in {operand.format}, which serves only as the weight of tw.linear, tw.matmul, "
            "tw.grouped_matmul, tw.mlp or tw.moe, beside bf16 or fp16 tokens and with no precision; call it so, or "
            f"pass {name}.dequantize(dtype)"
        )


def in_fp32(scale: Tensor, request: Request) -> Tensor:
    """The cast keeps to the budget in the call's `request`, which is not yet checked."""
    if scale.dtype == torch.float32 or scale.is_meta:
        return scale.float()
    return passes_for(scale, requests.unchecked(request)).cast(scale, torch.float32)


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


def holds_quantized(operand: Any) -> bool:
    return isinstance(operand, Quantized) or _is_quantized_list(operand)


def without_quantized(call: Call) -> Call:
    """The same call, with the values and the scales of each `Quantized` in its operand's place."""
    (given_a, scale_a, _), (given_b, scale_b, _), request = call.a, call.b, call.request
    a, b, scale_a, scale_b = take_apart(given_a, given_b, scale_a, scale_b, request)
    if call.grouping is None:
        return Call(Operand(a, scale_a), Operand(b, scale_b, call.b.transposed), *call[2:])
    if isinstance(a, Tensor) and isinstance(b, Tensor) and a.dim() == b.dim() == 2:
        _refuse_blocks("a", given_a, -1)
        _refuse_blocks("b", given_b, -2)
    a, scales_a = _members_apart("a", a, -1, scale_a, request)
    b, scales_b = _members_apart("b", b, -2, scale_b, request)
    if scales_a or scales_b:
        layout = likeliest_layout(Call(Operand(a), Operand(b), *call[2:]))
        passes = passes_for((scales_a or scales_b)[0], requests.unchecked(request))
        if scales_a:
            scale_a = _joined(passes, scales_a, [each.shape for each in a], _cut_of(layout, "a"))
        if scales_b:
            turned = [each.mT for each in scales_b]
            scale_b = _joined(passes, turned, [each.mT.shape for each in b], _cut_of(layout, "b")).mT
    return Call(Operand(a, scale_a), Operand(b, scale_b), *call[2:])


def _is_quantized_list(operand: Any) -> bool:
    return is_listed(operand) and len(operand) > 0 and isinstance(operand[0], Quantized)


def _refuse_blocks(name: str, operand: Any, k_dim: int) -> None:
    if isinstance(operand, Quantized) and operand.scale.numel() != 1 and operand.scale.shape[k_dim] != 1:
        raise ValueError(
            f"{name} has scales in blocks of K, which would run across the groups that cut K; quantise each group by "
            f"itself, and pass lists of tw.Quantized, or the joined scales as scale_{name}"
        )


def _members_apart(name: str, operand: Any, k_dim: int, given: Any, request: Request) -> tuple[Any, list[Tensor]]:
    if not _is_quantized_list(operand):
        return operand, []
    values, scales = [], []
    for index, member in enumerate(operand):
        if not isinstance(member, Quantized):
            raise TypeError(f"{name}[{index}] has type {type(member).__name__}; pass a tw.Quantized, as {name}[0] is")
        matrix, scale = values_and_scale(f"{name}[{index}]", member, k_dim, (f"scale_{name}", given), request)
        values.append(matrix)
        scales.append(scale.reshape(1, 1) if scale.numel() == 1 else scale)
    return values, scales


def _cut_of(layout: GroupLayout, name: str) -> int | None:
    """The dimension that a list cuts, with the operand seen as lines along K; None for a stack."""
    dim = CUT_DIMS[layout].get(name)
    return dim if dim is None or name == "a" else 1 - dim


def _joined(passes: Passes, scales: list[Tensor], shapes: list[Any], cut: int | None) -> Tensor:
    """The members' scales as the one tensor that a grouped product takes. All are seen as lines along K.

    Scales of different kinds, and those of pieces whose lines are joined, are spread to one for each line.
    """
    # Scales for 128 lines are blocks too, and blocks of K are never stacked.
    has_blocks = any(
        each.shape[1] > 1 or (cut == 1 and 1 < len(each) < shape[0]) for each, shape in zip(scales, shapes, strict=True)
    )
    joins = cut == 0 or (cut == 1 and has_blocks)
    keeps_rows = cut != 0 and all(each.shape[0] == scales[0].shape[0] for each in scales)
    keeps_rows = keeps_rows and (scales[0].shape[0] > 1 or not has_blocks)
    sizes = [
        (each.shape[0] if keeps_rows else lines, ceil_div(depth, SCALE_BLOCK) if has_blocks else 1)
        for each, (lines, depth) in zip(scales, shapes, strict=True)
    ]
    if joins and cut is not None:
        lengths = [size[cut] for size in sizes]
        whole = scales[0].new_empty((sum(lengths), sizes[0][1]) if cut == 0 else (sizes[0][0], sum(lengths)))
        parts = whole.split(lengths, cut)
    else:
        whole = scales[0].new_empty(len(scales), *sizes[0])
        parts = whole.unbind()
    for part, scale in zip(parts, scales, strict=True):
        _spread(passes, part, scale)
    return whole


def _spread(passes: Passes, target: Tensor, scale: Tensor) -> None:
    if not target.numel():
        return
    if not scale.numel():  # of an empty group, whose scales are ignored
        scale = passes.full(target, (1, 1), target.dtype, 1.0)
    if scale.shape[0] in (1, target.shape[0]):
        passes.copy_into(target, scale.expand(target.shape))
        return
    whole = target.shape[0] // SCALE_BLOCK
    blocks, rest = target[: whole * SCALE_BLOCK].unflatten(0, (whole, SCALE_BLOCK)), target[whole * SCALE_BLOCK :]
    passes.copy_into(blocks, scale[:whole, None].expand(blocks.shape))
    passes.copy_into(rest, scale[-1:].expand(rest.shape))
