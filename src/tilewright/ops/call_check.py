"""`check`: the one check of a dense or grouped `Call`.

It reads metadata only, so it also runs on meta and fake tensors and under Dynamo.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.ops import eight_bit, weight_only
from tilewright.ops.checks import (
    ADDEND_DTYPES,
    OPERAND_DTYPES,
    are_concrete,
    check_activation,
    check_addend,
    check_output,
    check_paired_columns,
    check_request,
    check_same_dtype,
    check_tensor,
)
from tilewright.ops.group_bounds import check_indices
from tilewright.ops.group_layouts import GroupShapes, check_shapes, possible_layouts
from tilewright.spec.call import Call, GroupLayout, Tensors, first, is_listed
from tilewright.spec.plan import Request
from tilewright.spec.problem import FP8_DTYPES, INPUT_DTYPES, MAX_DIMENSION, MAX_LISTED, Gated
from tilewright.spec.scaling import Scales


class Checked(NamedTuple):
    """What follows from a valid call."""

    shape: tuple[int, ...]
    """Of the result as one tensor, even where the caller sees a list."""
    dtype: torch.dtype
    preact_shape: tuple[int, ...]
    activation: str | Gated | None
    """A plain name or a `Gated`, never a name such as `swiglu`."""
    request: Request
    groups: GroupShapes | None = None


def check(call: Call) -> Checked:
    """Raise ValueError or TypeError for a call that is wrong whatever its addresses and its bounds' values are."""
    if weight_only.is_weight_only(call.a.values, call.b.values):
        call = weight_only.as_ordinary(call)
    _check_types(call)
    call = call.oriented()
    a, scales = first(call.a.values), call.scales
    activation = check_activation(call.epilogue.activation)
    dtype = result_dtype(a, first(call.out), call.epilogue.dtype, scales)
    if dtype == torch.int32:
        _refuse_epilogue(call)
    request = check_request(call.request, a.device)
    if call.grouping is None:
        shape, preact_shape = _check_dense_shapes(call, isinstance(activation, Gated))
        return Checked(shape, dtype, preact_shape, activation, request)
    groups = _first_fit(call)
    eight_bit.check_depth(a, groups.a[-1], is_ragged=groups.layout == "depth")
    eight_bit.check_in_groups(scales, a.dtype, groups.a, groups.b, groups.weights)
    return Checked(groups.result, dtype, groups.preact, activation, request, groups)


def likeliest_layout(call: Call) -> GroupLayout:
    """The layout of a grouped call whose scales are yet to be laid out for it."""
    _check_types(call)
    check_activation(call.epilogue.activation)
    return _first_fit(call).layout


def check_lengths(tensors: Tensors) -> None:
    """Refuse lists that are empty or too long. This comes before anything that walks one."""
    for name, argument in zip(Tensors._fields, tensors, strict=True):
        if isinstance(argument, (list, tuple)) and not 0 < len(argument) <= MAX_LISTED:
            raise ValueError(f"{name} is a list of {len(argument)}; pass 1 to {MAX_LISTED} members, or one tensor")


def check_pair(a: Tensor, b: Tensor, scales: Scales) -> None:
    """The operands' dtypes and their scales go together."""
    if not (a.dtype in FP8_DTYPES and b.dtype in FP8_DTYPES):  # tensor cores mix the two kinds of FP8
        check_same_dtype("a", a, "b", b)
    eight_bit.check_given(scales, a)


def result_dtype(a: Tensor, out: Tensor | None, out_dtype: torch.dtype | None, scales: Scales) -> torch.dtype:
    dtypes = _result_dtypes(a, scales)
    if out_dtype is None:
        return out.dtype if out is not None else a.dtype if a.dtype in dtypes else dtypes[0]
    if not isinstance(out_dtype, torch.dtype) or out_dtype not in dtypes:
        raise TypeError(f"out_dtype={out_dtype!r} is not supported; use one of {', '.join(map(str, dtypes))}")
    if out is not None and out.dtype != out_dtype:
        raise ValueError(f"out_dtype={out_dtype} contradicts out, which has dtype {out.dtype}; leave out_dtype unset")
    return out_dtype


def _result_dtypes(a: Tensor, scales: Scales) -> tuple[torch.dtype, ...]:
    """The dtypes that a result may have. For 8-bit operands, the first is the default."""
    return (torch.int32, *INPUT_DTYPES) if a.dtype == torch.int8 and not scales.given else INPUT_DTYPES


def _check_types(call: Call) -> None:
    tensors, grouping = call.matrices, call.grouping
    check_each: Any = check_tensor if grouping is None else _check_matrices
    if grouping is not None:
        check_lengths(tensors)
    a = tensors.a if grouping is None else first(tensors.a)
    check_each("a", tensors.a, OPERAND_DTYPES, a)
    check_each("b", tensors.b, OPERAND_DTYPES, a)
    check_pair(a, first(tensors.b), call.scales)
    dtypes = (ADDEND_DTYPES, ADDEND_DTYPES, _result_dtypes(a, call.scales), INPUT_DTYPES)
    for name, argument, accepted in zip(Tensors._fields[2:], tensors[2:], dtypes, strict=True):
        if argument is not None:
            check_each(name, argument, accepted, a)
    if grouping is not None:
        check_indices(grouping.bounds_name, grouping.bounds, a)
        check_indices("weight_indices", grouping.weight_indices, a)
        if not grouping.zero_spare and tensors.out is None:
            raise ValueError(
                "zero_spare=False would leave the spare rows of a new result uninitialised; "
                "pass out, or leave zero_spare unset"
            )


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


def _refuse_epilogue(call: Call) -> None:
    """An int32 result is the bare sum."""
    bias, activation, c, alpha, beta, _ = call.epilogue
    addend, factor = None if beta == 0 else c, None if alpha == 1 else alpha
    given = {"bias": bias, "c": addend, "preact_out": call.preact_out, "alpha": factor, "activation": activation}
    for name, value in given.items():
        if value is not None:
            raise ValueError(f"{name} cannot apply to int32 sums; pass a float out_dtype, such as torch.float32")


def _first_fit(call: Call) -> GroupShapes:
    """The shapes under the likeliest layout that fits, and that the scales fit too if there is one."""
    tensors, grouping, activation = call.matrices, call.grouping, call.epilogue.activation
    assert grouping is not None
    layouts = possible_layouts(tensors, grouping) if grouping.layout is None else [grouping.layout]
    fitting = []
    if len(layouts) > 1:
        for layout in layouts:
            try:
                shapes = check_shapes(tensors, grouping, layout, activation)
                fitting.append(shapes)
                eight_bit.check_in_groups(call.scales, first(tensors.a).dtype, shapes.a, shapes.b, shapes.weights)
                return shapes
            except ValueError:
                continue
    # If none fits, this says why the likeliest does not.
    return fitting[0] if fitting else check_shapes(tensors, grouping, layouts[0], activation)


def _check_dense_shapes(call: Call, is_gated: bool) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shapes of the result and of the pre-activation."""
    a, b, bias, c, out, preact_out = call.matrices
    shape = preact_shape = _product_shape(a.shape, b.shape)
    eight_bit.check_depth(a, a.shape[-1])
    eight_bit.check_dense(call.scales, a.dtype, a.shape, b.shape)
    n = b.shape[-1] if b.dim() > 1 else 1
    if is_gated:
        check_paired_columns(call.epilogue.activation, b.shape, n)
        shape = (*preact_shape[:-1], n // 2)
    if bias is not None and (bias.dim() != 1 or bias.shape[0] != n):
        raise ValueError(f"bias has shape {list(bias.shape)}; pass shape [{n}], or pass any other addend as c")
    if c is not None:
        check_addend(c, shape)
    if out is not None:
        check_output("out", out, shape)
    if preact_out is not None:
        check_output("preact_out", preact_out, preact_shape)
    return shape, preact_shape


def _product_shape(a: Sequence[int], b: Sequence[int]) -> tuple[int, ...]:
    for name, shape in (("a", a), ("b", b)):
        if len(shape) == 0:
            raise ValueError(f"{name} has shape []; pass a vector, a matrix or a batch of matrices")
    depth = b[-2] if len(b) > 1 else b[0]
    if a[-1] != depth:
        raise ValueError(
            f"a has shape {list(a)} and b has shape {list(b)}; make their K sizes, {a[-1]} and {depth}, equal"
        )
    batch = _broadcast_batch(a, b)
    rows, columns = tuple(a[-2:-1]), tuple(b[-1:]) if len(b) > 1 else ()
    if are_concrete(a, b):
        _check_limits(a, b, batch, rows)
    return (*batch, *rows, *columns)


def _broadcast_batch(a: Sequence[int], b: Sequence[int]) -> tuple[int, ...]:
    left, right = tuple(a[:-2]), tuple(b[:-2])
    if not left or not right:
        return left or right
    rank = max(len(left), len(right))
    batch = []
    for x, y in zip((1,) * (rank - len(left)) + left, (1,) * (rank - len(right)) + right, strict=True):
        if x != 1 and y != 1 and x != y:
            raise ValueError(
                f"a has shape {list(a)} and b has shape {list(b)}, whose batch sizes {x} and {y} do not broadcast; "
                "make them equal, or one of them 1"
            )
        batch.append(y if x == 1 else x)
    return tuple(batch)


def _check_limits(a: Sequence[int], b: Sequence[int], batch: tuple[int, ...], rows: tuple[int, ...]) -> None:
    # A batch that shares one `b` runs as one tall matrix.
    folded_rows = math.prod(batch + rows) if math.prod(b[:-2]) == 1 else 0
    largest = max(*a, *b, math.prod(batch), folded_rows)
    if largest > MAX_DIMENSION:
        raise ValueError(
            f"a has shape {list(a)} and b has shape {list(b)}, which needs a count of {largest}; split the call, "
            "so that each dimension, the number of matrices and the rows that share one b stay below 2**31"
        )
