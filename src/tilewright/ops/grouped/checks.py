"""The checks of a grouped call. Like those of `matmul`, they also run on meta and fake tensors and under Dynamo."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.ops import eight_bit
from tilewright.ops.checks import (
    ADDEND_DTYPES,
    OPERAND_DTYPES,
    Options,
    check_activation,
    check_exact,
    check_pair,
    check_request,
    check_same_dtype,
    check_tensor,
    result_dtype,
    result_dtypes,
)
from tilewright.ops.grouped.arguments import Form, Grouping, Tensors, first, is_listed
from tilewright.ops.grouped.bounds import check_indices
from tilewright.ops.grouped.forms import possible_forms
from tilewright.ops.grouped.shapes import Shapes, check_shapes
from tilewright.spec.plan import Request
from tilewright.spec.problem import INPUT_DTYPES, MAX_LISTED, Gated
from tilewright.spec.scaling import UNSCALED, Scales


class Checked(NamedTuple):
    """What follows from a valid call."""

    shapes: Shapes
    dtype: torch.dtype
    activation: str | Gated | None
    """Resolved."""
    request: Request


def check_lengths(tensors: Tensors) -> None:
    """This comes before anything that walks a list."""
    for name, argument in zip(Tensors._fields, tensors, strict=True):
        if isinstance(argument, (list, tuple)) and not 0 < len(argument) <= MAX_LISTED:
            raise ValueError(f"{name} is a list of {len(argument)}; pass 1 to {MAX_LISTED} members, or one tensor")


def check_grouped(
    tensors: Tensors,
    grouping: Grouping,
    alpha: float,
    beta: float,
    options: Options,
    form: Form | None = None,
    scales: Scales = UNSCALED,
) -> Checked:
    """Raise ValueError or TypeError for any call that is wrong whatever the addresses and the bounds' values are.

    A `form` that is known already is not worked out again, as lists of equal matrices may fit several.
    """
    _check_types(tensors, grouping, scales)
    a = first(tensors.a)
    activation = check_activation(options.activation)
    dtype = result_dtype(a, first(tensors.out), options.out_dtype, scales)
    check_exact(dtype, tensors.bias, tensors.c, tensors.preact_out, alpha, beta, activation)
    request = check_request(options, a.device)
    forms = possible_forms(tensors, grouping) if form is None else [form]
    shapes = _first_fit(tensors, grouping, forms, options.activation, scales)
    eight_bit.check_depth(a, shapes.a[-1], is_ragged=shapes.form == "depth")
    eight_bit.check_in_groups(scales, a.dtype, shapes.a, shapes.b, shapes.weights)
    return Checked(shapes, dtype, activation, request)


def _check_types(tensors: Tensors, grouping: Grouping, scales: Scales) -> None:
    a = first(tensors.a)
    _check_matrices("a", tensors.a, OPERAND_DTYPES, a)
    _check_matrices("b", tensors.b, OPERAND_DTYPES, a)
    check_pair(a, first(tensors.b), scales)
    dtypes = (ADDEND_DTYPES, ADDEND_DTYPES, result_dtypes(a, scales), INPUT_DTYPES)
    for name, argument, accepted in zip(Tensors._fields[2:], tensors[2:], dtypes, strict=True):
        if argument is not None:
            _check_matrices(name, argument, accepted, a)
    check_indices(grouping.bounds_name, grouping.bounds, a)
    check_indices("weight_indices", grouping.weight_indices, a)


def likeliest_form(tensors: Tensors, grouping: Grouping, options: Options) -> Form:
    """The form of a call whose scales are yet to be laid out for it."""
    check_lengths(tensors)
    _check_types(tensors, grouping, UNSCALED)
    check_activation(options.activation)
    return _first_fit(tensors, grouping, possible_forms(tensors, grouping), options.activation, UNSCALED).form


def _check_matrices(name: str, argument: Any, dtypes: tuple[torch.dtype, ...], a: Tensor) -> None:
    if not is_listed(argument):
        check_tensor(name, argument, dtypes, a)
        if name in ("a", "b") and argument.dim() not in (2, 3):
            raise ValueError(f"{name} has shape {list(argument.shape)}; pass a matrix, a stack of them or a list")
        return
    rank, noun = (1, "vectors") if name == "bias" else (2, "matrices")
    for index, member in enumerate(argument):
        label = f"{name}[{index}]"
        check_tensor(label, member, dtypes, a)
        check_same_dtype(label, member, f"{name}[0]", argument[0])
        if member.dim() != rank:
            raise ValueError(f"{label} has shape {list(member.shape)}; pass a list of {noun}")


def _first_fit(
    tensors: Tensors, grouping: Grouping, forms: list[Form], activation: str | Gated | None, scales: Scales
) -> Shapes:
    """One that the scales fit too, if there is one, as each form lays them out in its own way."""
    fitting = []
    if len(forms) > 1:
        for form in forms:
            try:
                shapes = check_shapes(tensors, grouping, form, activation)
                fitting.append(shapes)
                eight_bit.check_in_groups(scales, first(tensors.a).dtype, shapes.a, shapes.b, shapes.weights)
                return shapes
            except ValueError:
                continue
    # If none fits, this says why the likeliest does not.
    return fitting[0] if fitting else check_shapes(tensors, grouping, forms[0], activation)
