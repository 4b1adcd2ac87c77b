"""Express a grouped call as operators, for whatever records it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from tilewright.ops import eight_bit, requests
from tilewright.ops.as_operators import can_write_in_place, check_derivatives, second_dtype
from tilewright.ops.bypass import needs_dispatcher
from tilewright.ops.checks import Options
from tilewright.ops.grouped import calls, library
from tilewright.ops.grouped.aliasing import check_grouped_aliasing
from tilewright.ops.grouped.arguments import Grouping, Tensors, first, flatten, is_listed, members
from tilewright.ops.grouped.checks import Checked, check_grouped
from tilewright.ops.grouped.forms import split
from tilewright.ops.grouped.shapes import Shapes
from tilewright.ops.passes.choice import Passes, passes_for
from tilewright.spec.scaling import Scales


def run(
    tensors: Tensors, grouping: Grouping, alpha: float, beta: float, options: Options, scales: Scales
) -> tuple[Checked, Any]:
    """The counterpart of `calls.check` and `calls.run` that autograd and the dispatcher see."""
    a, b, bias, c, out, preact_out = tensors
    watched = needs_dispatcher(*flatten(tensors)[0], *grouping.tensors, *scales[:2], ignore_autograd=True)
    # Checking here keeps the errors ours: a schema or a fake kernel would turn them into RuntimeErrors.
    checked = (check_grouped if watched else calls.check)(tensors, grouping, alpha, beta, options, None, scales)
    shapes = checked.shapes
    _refuse_transforms()
    named = [(name, tensor) for name, each in zip(Tensors._fields, tensors, strict=True) for tensor in members(each)]
    has_8_bits = first(a).dtype.itemsize == 1
    if has_8_bits:
        eight_bit.refuse_derivatives([*named, ("scale_a", scales.a), ("scale_b", scales.b)])
    differentiable = check_derivatives(named, has_out=out is not None)
    # The backward products lack the list. And bounds that a trace cannot read may repeat any dimension of two lists.
    if shapes.pieces is not None and (grouping.bounds is None or (is_listed(a) and is_listed(b))):
        grouping = Grouping(shapes.pieces, False, grouping.weight_indices)
    options = Options(checked.activation, checked.dtype, *requests.to_record(checked.request))

    outputs = [*members(out), *members(preact_out)]
    if has_8_bits or (outputs and not differentiable and can_write_in_place(*outputs)):
        if out is None:
            out = first(a).new_empty(shapes.result, dtype=checked.dtype)
        library.write(Tensors(a, b, bias, c, out, preact_out), grouping, shapes.form, alpha, beta, options, scales)
        return checked, out

    if outputs and not watched:
        check_grouped_aliasing(Tensors(a, b, bias, None if beta == 0 else c, out, preact_out))
    preact_dtype = second_dtype(first(a), first(preact_out), checked.activation, checked.dtype, differentiable)
    result, preact = library.apply(Tensors(a, b, bias, c), grouping, shapes.form, preact_dtype, alpha, beta, options)
    if preact_out is not None:
        _copy(passes_for(result, options), preact, preact_out, shapes)
    if out is not None:
        _copy(passes_for(result, options), result, out, shapes)
    return checked, result if out is None else out


def _refuse_transforms() -> None:
    if forward_ad._current_level >= 0:
        raise NotImplementedError("grouped_matmul has no forward-mode derivative; use backward or torch.autograd.grad")
    if not torch.compiler.is_dynamo_compiling() and torch._C._are_functorch_transforms_active():
        raise NotImplementedError(
            "grouped_matmul does not run under torch.func's transforms; "
            "use torch.autograd.grad for gradients, and more groups in place of vmap"
        )


def _copy(passes: Passes, whole: Tensor, target: Any, shapes: Shapes) -> None:
    parts = [whole] if isinstance(target, Tensor) else split(whole, "out", shapes.form, shapes.pieces)
    for member, part in zip(members(target), parts, strict=True):
        passes.copy_into(member, part)
