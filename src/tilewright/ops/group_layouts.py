"""Which dimension a grouped call's groups share out, and whether its shapes agree with that."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from tilewright.ops.checks import are_concrete, check_addend, check_output, check_paired_columns
from tilewright.ops.group_bounds import count_of, counts_of, host_values, is_on_device
from tilewright.spec.activations import resolve
from tilewright.spec.call import Grouping, GroupLayout, Matrices, Tensors, first, is_listed
from tilewright.spec.problem import MAX_DIMENSION, MAX_GROUPS, Gated
from tilewright.spec.quantized import Quantized

CUT_DIMS: dict[GroupLayout, dict[str, int]] = {
    "rows": {"a": 0, "c": 0, "out": 0, "preact_out": 0},
    "depth": {"a": 1, "b": 0},
    "columns": {"b": 1, "c": 1, "out": 1, "preact_out": 1},
    "slabs": {},
}
"""The matrices that each layout cuts, and along which dimension. The other arguments are stacks."""


def possible_layouts(tensors: Tensors, grouping: Grouping) -> list[GroupLayout]:
    """The likeliest first. Lists whose members all have one shape may leave several, which give the same values."""
    layouts: list[GroupLayout] = ["rows", "slabs", "depth", "columns"]
    for name, argument in zip(Tensors._fields, tensors, strict=True):
        # The rank of a tensor `c` says nothing, as it may broadcast.
        if argument is None or name == "bias" or (name == "c" and not is_listed(argument)):
            continue
        dims = _possible_cut_dims(name, argument)
        fitting = [layout for layout in layouts if CUT_DIMS[layout].get(name) in dims]
        if not fitting and name == "b":
            raise ValueError(
                f"a is {_describe(tensors.a)} and b is {_describe(tensors.b)}, which no grouped product pairs; "
                "let the groups differ in only one of M, K and N, and give both operands the same K"
            )
        if name == "b":
            clear = [layout for layout in fitting if _ambiguity(layout, tensors, grouping) is None]
            if not clear:
                described = f"a is {_describe(tensors.a)} and b is {_describe(tensors.b)}"
                raise ValueError(f"{described}, but {_ambiguity(fitting[0], tensors, grouping)}")
            fitting = clear
        layouts = fitting or layouts  # an output that fits none is named with the shape that it should have
    if len(layouts) > 1:
        return [
            layout for layout in layouts if _depth(tensors.a, -1, layout) == _depth(tensors.b, -2, layout)
        ] or layouts
    return layouts


def whole_shape(name: str, matrices: Matrices, layout: GroupLayout) -> tuple[int, ...]:
    """The shape of a tensor, or of the stack or the matrix that a list stands for."""
    if isinstance(matrices, (Tensor, Quantized)):
        return tuple(matrices.shape)
    dim = CUT_DIMS[layout].get(name)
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


def listed_pieces(tensors: Tensors, layout: GroupLayout) -> list[tuple[str, list[int]]]:
    """The name of each list that stands for a matrix that is cut, with the sizes of its pieces."""
    cut = [(name, getattr(tensors, name), dim) for name, dim in CUT_DIMS[layout].items()]
    return [(name, [piece.shape[dim] for piece in each]) for name, each, dim in cut if is_listed(each)]


def split(whole: Tensor, name: str, layout: GroupLayout, pieces: Sequence[int] | None) -> list[Tensor]:
    """The list of views that stands for a tensor in the place of the named argument."""
    dim = CUT_DIMS[layout].get(name)
    if dim is None:
        return list(whole.unbind())
    assert pieces is not None
    return list(whole.split_with_sizes(pieces, dim))


def _ambiguity(layout: GroupLayout, tensors: Tensors, grouping: Grouping) -> str | None:
    """Why the call may not have this layout. With groups of equal size, or just one, it would then read in two ways."""
    a_listed, b_listed = is_listed(tensors.a), is_listed(tensors.b)
    if layout == "depth" and a_listed != b_listed:
        return "a list beside one matrix holds weights; to cut K, pass both a and b as lists, or neither"
    if layout == "slabs" and a_listed and grouping.bounds is not None:
        return f"{grouping.bounds_name} can only repeat the sizes of a list's pieces; to mask slabs, stack a"
    if layout == "columns" and b_listed:
        if tensors.bias is not None or grouping.weight_indices is not None:
            return "bias and weight_indices take a list b for the weights; to cut its columns, pass b as one matrix"
        if grouping.bounds is not None and not (grouping.cumulative or a_listed):
            return "sizes would count the rows of a's slabs; to cut the columns of b, pass their ends as offs"
        if grouping.bounds is None and not a_listed and tensors.out is None:
            return "equally wide pieces would be the weights of a's slabs; to cut columns, pass their ends as offs"
    return None


def _depth(operand: Any, dim: int, layout: GroupLayout) -> int:
    """The K of a tensor, or of a list of equal matrices."""
    return first(operand).shape[dim] * (len(operand) if layout == "depth" and is_listed(operand) else 1)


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


class GroupShapes(NamedTuple):
    """What follows from the shapes of a valid grouped call."""

    layout: GroupLayout
    result: tuple[int, ...]
    """As one tensor, even where the caller sees a list."""
    preact: tuple[int, ...]
    weights: int
    """The rows of a bias."""
    extent: int
    """What the bounds must stay within."""
    pieces: list[int] | None
    """The groups' sizes, if a list gives them."""
    a: tuple[int, ...]
    b: tuple[int, ...]


def check_shapes(
    tensors: Tensors, grouping: Grouping, layout: GroupLayout, activation: str | Gated | None
) -> GroupShapes:
    a, b = whole_shape("a", tensors.a, layout), whole_shape("b", tensors.b, layout)
    pieces = _check_pieces(tensors, grouping, layout)
    m, k, n = a[-2], a[-1], b[-1]
    if k != b[-2]:
        raise ValueError(f"a has shape {list(a)} and b has shape {list(b)}; make their K sizes, {k} and {b[-2]}, equal")
    groups = _count_groups(grouping, layout, pieces, a, b)
    weights = groups if layout == "depth" else a[0] if layout == "columns" else b[0]
    _check_weights(grouping, layout, groups, weights)
    if are_concrete((*a, *b), (groups,)):
        _check_limits(a, b, max(groups, weights))

    preact: tuple[int, ...] = (m, n) if layout in ("rows", "columns") else (groups, m, n)
    result = preact
    if isinstance(resolve(activation), Gated):
        if layout == "columns":
            raise ValueError(
                f"activation={activation!r} pairs columns, but here the groups cut the columns of b; "
                "multiply b.mT by a.mT, so that they cut rows"
            )
        check_paired_columns(activation, b, n)
        result = (*preact[:-1], n // 2)
    if tensors.bias is not None:
        _check_bias(whole_shape("bias", tensors.bias, layout), layout, weights, m, n)
    if isinstance(tensors.c, Tensor):
        check_addend(tensors.c, result)
    elif tensors.c is not None:
        _check_whole("c", tensors.c, layout, result)
    for name, output, shape in (("out", tensors.out, result), ("preact_out", tensors.preact_out, preact)):
        if output is not None:
            _check_outputs(name, output, layout, shape)
    extent = k if layout == "depth" else n if layout == "columns" else m
    return GroupShapes(layout, result, preact, weights, extent, pieces, a, b)


def _check_pieces(tensors: Tensors, grouping: Grouping, layout: GroupLayout) -> list[int] | None:
    listed = listed_pieces(tensors, layout)
    if not listed:
        return None
    name, pieces = listed[0]
    if is_on_device(grouping.bounds):
        raise ValueError(
            f"{grouping.bounds_name} lies on the device, but the pieces of {name} fix the groups' sizes on the host; "
            f"leave {grouping.bounds_name} unset, or pass {name} as one tensor"
        )
    values = host_values(grouping.bounds)
    if values is not None:
        listed.append((grouping.bounds_name, counts_of(values, grouping.cumulative)))
    for other_name, sizes in listed[1:]:
        if len(sizes) != len(pieces):
            raise ValueError(f"{other_name} has {len(sizes)} groups and {name} has {len(pieces)}; make them equal")
        for group, (size, piece) in enumerate(zip(sizes, pieces, strict=True)):
            if size != piece:
                raise ValueError(
                    f"{other_name} gives group {group} a size of {size}, and {name} gives it {piece}; make them equal"
                )
    return pieces


def _count_groups(
    grouping: Grouping, layout: GroupLayout, pieces: Sequence[int] | None, a: Sequence[int], b: Sequence[int]
) -> int:
    if layout != "slabs":
        if pieces is not None:
            return len(pieces)
        if grouping.bounds is None:
            raise ValueError(
                f"a has shape {list(a)} and b has shape {list(b)}, but nothing says where the groups lie; "
                "pass offs or sizes"
            )
        return count_of(grouping.bounds)
    if grouping.cumulative:
        raise ValueError(
            f"offs has no dimension to cut, as a has shape {list(a)} and b has shape {list(b)}; "
            "leave it unset, or pass sizes to count the rows of each slab"
        )
    if grouping.bounds is not None and count_of(grouping.bounds) != a[0]:
        raise ValueError(f"sizes has {count_of(grouping.bounds)} entries and a has {a[0]} slabs; make them equal")
    return a[0]


def _check_weights(grouping: Grouping, layout: GroupLayout, groups: int, weights: int) -> None:
    if grouping.weight_indices is None:
        if weights != groups:
            raise ValueError(
                f"{'a' if layout == 'columns' else 'b'} holds {weights} weights for {groups} groups; "
                "pass one for each group, or choose among them with weight_indices"
            )
    elif layout == "depth":
        raise ValueError("weight_indices has no weights to choose from when the groups cut K; leave it unset")
    elif count_of(grouping.weight_indices) != groups:
        raise ValueError(
            f"weight_indices has {count_of(grouping.weight_indices)} entries for {groups} groups; pass one for each"
        )


def _check_limits(a: Sequence[int], b: Sequence[int], groups: int) -> None:
    if groups > MAX_GROUPS:
        raise ValueError(f"there are {groups} groups or weights; split the call, so that it has at most {MAX_GROUPS}")
    if max(*a, *b) > MAX_DIMENSION:
        raise ValueError(
            f"a has shape {list(a)} and b has shape {list(b)}; split the call, so that each dimension is below 2**31"
        )


def _check_bias(bias: tuple[int, ...], layout: GroupLayout, weights: int, m: int, n: int) -> None:
    if layout == "columns":
        if bias != (weights, m):
            raise ValueError(
                f"bias has shape {list(bias)}, but here the groups cut the columns of b and the weights are in a; "
                f"pass shape [{weights}, {m}], with a value for each row of each weight, or pass the addend as c"
            )
    elif bias != ((n,) if len(bias) == 1 else (weights, n)):
        raise ValueError(
            f"bias has shape {list(bias)}; pass shape [{n}] or [{weights}, {n}], or pass any other addend as c"
        )


def _check_whole(name: str, matrices: Matrices, layout: GroupLayout, shape: tuple[int, ...]) -> None:
    whole = whole_shape(name, matrices, layout)
    if whole != shape:
        raise ValueError(f"the matrices of {name} make up shape {list(whole)}; pass ones that make up {list(shape)}")


def _check_outputs(name: str, output: Matrices, layout: GroupLayout, shape: tuple[int, ...]) -> None:
    if isinstance(output, Tensor):
        check_output(name, output, shape)
        return
    _check_whole(name, output, layout, shape)
    for index, member in enumerate(output):
        check_output(f"{name}[{index}]", member, tuple(member.shape))
