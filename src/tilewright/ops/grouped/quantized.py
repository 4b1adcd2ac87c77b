"""Take the `Quantized` operands of a grouped call apart, and join the scales of a list of them."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from tilewright.ops.checks import Options
from tilewright.ops.grouped.arguments import Form, Grouping, Tensors, is_listed
from tilewright.ops.grouped.checks import likeliest_form
from tilewright.ops.grouped.forms import CUT_DIMS
from tilewright.ops.passes.choice import Passes, passes_for
from tilewright.ops.quantized_operands import take_apart, values_and_scale
from tilewright.ops.requests import unchecked
from tilewright.spec.problem import SCALE_BLOCK, ceil_div
from tilewright.spec.quantized import Quantized


def holds_quantized(operand: Any) -> bool:
    return isinstance(operand, Quantized) or _is_quantized_list(operand)


def take_apart_in_groups(
    tensors: Tensors, grouping: Grouping, scale_a: Any, scale_b: Any, options: Options
) -> tuple[Tensors, Any, Any]:
    """The tensors, `scale_a` and `scale_b`, with no `Quantized` among them."""
    a, b, scale_a, scale_b = take_apart(tensors.a, tensors.b, scale_a, scale_b, options)
    if isinstance(a, Tensor) and isinstance(b, Tensor) and a.dim() == b.dim() == 2:
        _refuse_blocks("a", tensors.a, -1)
        _refuse_blocks("b", tensors.b, -2)
    a, scales_a = _members_apart("a", a, -1, scale_a, options)
    b, scales_b = _members_apart("b", b, -2, scale_b, options)
    tensors = Tensors(a, b, *tensors[2:])
    if scales_a or scales_b:
        form = likeliest_form(tensors, grouping, options)
        passes = passes_for((scales_a or scales_b)[0], unchecked(options))
        if scales_a:
            scale_a = _joined(passes, scales_a, [each.shape for each in a], _cut_of(form, "a"))
        if scales_b:
            turned = [each.mT for each in scales_b]
            scale_b = _joined(passes, turned, [each.mT.shape for each in b], _cut_of(form, "b")).mT
    return tensors, scale_a, scale_b


def _is_quantized_list(operand: Any) -> bool:
    return is_listed(operand) and len(operand) > 0 and isinstance(operand[0], Quantized)


def _refuse_blocks(name: str, operand: Any, k_dim: int) -> None:
    if isinstance(operand, Quantized) and operand.scale.numel() != 1 and operand.scale.shape[k_dim] != 1:
        raise ValueError(
            f"{name} has scales in blocks of K, which would run across the groups that cut K; quantise each group by "
            f"itself, and pass lists of tw.Quantized, or the joined scales as scale_{name}"
        )


def _members_apart(name: str, operand: Any, k_dim: int, given: Any, options: Options) -> tuple[Any, list[Tensor]]:
    if not _is_quantized_list(operand):
        return operand, []
    values, scales = [], []
    for index, member in enumerate(operand):
        if not isinstance(member, Quantized):
            raise TypeError(f"{name}[{index}] has type {type(member).__name__}; pass a tw.Quantized, as {name}[0] is")
        matrix, scale = values_and_scale(f"{name}[{index}]", member, k_dim, (f"scale_{name}", given), options)
        values.append(matrix)
        scales.append(scale.reshape(1, 1) if scale.numel() == 1 else scale)
    return values, scales


def _cut_of(form: Form, name: str) -> int | None:
    """The dimension that a list cuts, with the operand seen as lines along K; None for a stack."""
    dim = CUT_DIMS[form].get(name)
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
