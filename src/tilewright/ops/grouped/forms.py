"""Which forms a call may have, and what shape a list stands for in each."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tilewright.lowering.grouped_call import Matrices
from tilewright.ops.grouped.arguments import Form, Grouping, Tensors, first, is_listed

CUT_DIMS: dict[Form, dict[str, int]] = {
    "rows": {"a": 0, "c": 0, "out": 0, "preact_out": 0},
    "depth": {"a": 1, "b": 0},
    "columns": {"b": 1, "c": 1, "out": 1, "preact_out": 1},
    "slabs": {},
}
"""The matrices that each form cuts, and along which dimension. The other arguments are stacks."""


def possible_forms(tensors: Tensors, grouping: Grouping) -> list[Form]:
    """The likeliest first. Lists whose members all have one shape may leave several, which give the same values."""
    forms: list[Form] = ["rows", "slabs", "depth", "columns"]
    for name, argument in zip(Tensors._fields, tensors, strict=True):
        # The rank of a tensor `c` says nothing, as it may broadcast.
        if argument is None or name == "bias" or (name == "c" and not is_listed(argument)):
            continue
        dims = _possible_cut_dims(name, argument)
        fitting = [form for form in forms if CUT_DIMS[form].get(name) in dims]
        if not fitting and name == "b":
            raise ValueError(
                f"a is {_describe(tensors.a)} and b is {_describe(tensors.b)}, which no grouped product pairs; "
                "let the groups differ in only one of M, K and N, and give both operands the same K"
            )
        if name == "b":
            clear = [form for form in fitting if _ambiguity(form, tensors, grouping) is None]
            if not clear:
                described = f"a is {_describe(tensors.a)} and b is {_describe(tensors.b)}"
                raise ValueError(f"{described}, but {_ambiguity(fitting[0], tensors, grouping)}")
            fitting = clear
        forms = fitting or forms  # an output that fits none is named with the shape that it should have
    if len(forms) > 1:
        return [form for form in forms if _depth(tensors.a, -1, form) == _depth(tensors.b, -2, form)] or forms
    return forms


def whole_shape(name: str, matrices: Matrices, form: Form) -> tuple[int, ...]:
    """The shape of a tensor, or of the stack or the matrix that a list stands for."""
    if isinstance(matrices, Tensor):
        return tuple(matrices.shape)
    dim = CUT_DIMS[form].get(name)
    shape = list(matrices[0].shape)
    fixed = [each for each in range(len(shape)) if each != dim]
    for index, member in enumerate(matrices):
        if member.shape != matrices[0].shape and any(member.shape[each] != shape[each] for each in fixed):
            what = "one shape" if dim is None else f"equally many {'rows' if dim else 'columns'}"
            raise ValueError(
                f"{name}[{index}] has shape {list(member.shape)} and {name}[0] has {shape}; give its members {what}"
            )
    if dim is None:
        return (len(matrices), *shape)
    shape[dim] = sum(member.shape[dim] for member in matrices)
    return tuple(shape)


def listed_pieces(tensors: Tensors, form: Form) -> list[tuple[str, list[int]]]:
    """The name of each list that stands for a matrix that is cut, with the sizes of its pieces."""
    cut = [(name, getattr(tensors, name), dim) for name, dim in CUT_DIMS[form].items()]
    return [(name, [piece.shape[dim] for piece in each]) for name, each, dim in cut if is_listed(each)]


def split(whole: Tensor, name: str, form: Form, pieces: Sequence[int] | None) -> list[Tensor]:
    """The list of views that stands for a tensor in the place of the named argument."""
    dim = CUT_DIMS[form].get(name)
    if dim is None:
        return list(whole.unbind())
    assert pieces is not None
    return list(whole.split_with_sizes(pieces, dim))


def _ambiguity(form: Form, tensors: Tensors, grouping: Grouping) -> str | None:
    """Why the call may not have this form. With groups of equal size, or just one, it would then read in two ways."""
    a_listed, b_listed = is_listed(tensors.a), is_listed(tensors.b)
    if form == "depth" and a_listed != b_listed:
        return "a list beside one matrix holds weights; to cut K, pass both a and b as lists, or neither"
    if form == "slabs" and a_listed and grouping.bounds is not None:
        return f"{grouping.bounds_name} can only repeat the sizes of a list's pieces; to mask slabs, stack a"
    if form == "columns" and b_listed:
        if tensors.bias is not None or grouping.weight_indices is not None:
            return "bias and weight_indices take a list b for the weights; to cut its columns, pass b as one matrix"
        if grouping.bounds is not None and not (grouping.cumulative or a_listed):
            return "sizes would count the rows of a's slabs; to cut the columns of b, pass their ends as offs"
        if grouping.bounds is None and not a_listed and tensors.out is None:
            return "equally wide pieces would be the weights of a's slabs; to cut columns, pass their ends as offs"
    return None


def _depth(operand: Any, dim: int, form: Form) -> int:
    """The K of a tensor, or of a list of equal matrices."""
    return first(operand).shape[dim] * (len(operand) if form == "depth" and is_listed(operand) else 1)


def _possible_cut_dims(name: str, argument: Any) -> tuple[int | None, ...]:
    """None stands for a stack."""
    if isinstance(argument, Tensor):
        return (None,) if argument.dim() == 3 else (0, 1)
    differing = _differing_dims(argument)
    if len(differing) > 1:
        raise ValueError(f"{name} is {_describe(argument)}; let the groups differ in only one of M, K and N")
    return tuple(differing) or (None, 0, 1)


def _differing_dims(matrices: Sequence[Tensor]) -> list[int]:
    shapes = [matrix.shape for matrix in matrices]
    return [dim for dim in (0, 1) if any(shape[dim] != shapes[0][dim] for shape in shapes)]


def _describe(matrices: Matrices) -> str:
    if isinstance(matrices, Tensor):
        return f"a tensor of shape {list(matrices.shape)}"
    differing = " and ".join(("rows", "columns")[dim] for dim in _differing_dims(matrices))
    return f"a list of matrices that differ in their {differing}" if differing else "a list of matrices of one shape"
