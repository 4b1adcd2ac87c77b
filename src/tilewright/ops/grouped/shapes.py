"""Check that the shapes of a grouped call agree under one form."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from tilewright.lowering.grouped_call import Matrices
from tilewright.ops.checks import are_concrete, check_addend, check_output, check_paired_columns
from tilewright.ops.grouped.arguments import Form, Grouping, Tensors
from tilewright.ops.grouped.bounds import count_of, counts_of, host_values, is_on_device
from tilewright.ops.grouped.forms import listed_pieces, whole_shape
from tilewright.spec.activations import resolve
from tilewright.spec.problem import MAX_DIMENSION, MAX_GROUPS, Gated


class Shapes(NamedTuple):
    form: Form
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


def check_shapes(tensors: Tensors, grouping: Grouping, form: Form, activation: str | Gated | None) -> Shapes:
    a, b = whole_shape("a", tensors.a, form), whole_shape("b", tensors.b, form)
    pieces = _check_pieces(tensors, grouping, form)
    m, k, n = a[-2], a[-1], b[-1]
    if k != b[-2]:
        raise ValueError(f"a has shape {list(a)} and b has shape {list(b)}; make their K sizes, {k} and {b[-2]}, equal")
    groups = _count_groups(grouping, form, pieces, a, b)
    weights = groups if form == "depth" else a[0] if form == "columns" else b[0]
    _check_weights(grouping, form, groups, weights)
    if are_concrete((*a, *b), (groups,)):
        _check_limits(a, b, max(groups, weights))

    preact: tuple[int, ...] = (m, n) if form in ("rows", "columns") else (groups, m, n)
    result = preact
    if isinstance(resolve(activation), Gated):
        if form == "columns":
            raise ValueError(
                f"activation={activation!r} pairs columns, but here the groups cut the columns of b; "
                "multiply b.mT by a.mT, so that they cut rows"
            )
        check_paired_columns(activation, b, n)
        result = (*preact[:-1], n // 2)
    if tensors.bias is not None:
        _check_bias(whole_shape("bias", tensors.bias, form), form, weights, m, n)
    if isinstance(tensors.c, Tensor):
        check_addend(tensors.c, result)
    elif tensors.c is not None:
        _check_whole("c", tensors.c, form, result)
    for name, output, shape in (("out", tensors.out, result), ("preact_out", tensors.preact_out, preact)):
        if output is not None:
            _check_outputs(name, output, form, shape)
    extent = k if form == "depth" else n if form == "columns" else m
    return Shapes(form, result, preact, weights, extent, pieces, a, b)


def _check_pieces(tensors: Tensors, grouping: Grouping, form: Form) -> list[int] | None:
    listed = listed_pieces(tensors, form)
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
    grouping: Grouping, form: Form, pieces: Sequence[int] | None, a: Sequence[int], b: Sequence[int]
) -> int:
    if form != "slabs":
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


def _check_weights(grouping: Grouping, form: Form, groups: int, weights: int) -> None:
    if grouping.weight_indices is None:
        if weights != groups:
            raise ValueError(
                f"{'a' if form == 'columns' else 'b'} holds {weights} weights for {groups} groups; "
                "pass one for each group, or choose among them with weight_indices"
            )
    elif form == "depth":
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


def _check_bias(bias: tuple[int, ...], form: Form, weights: int, m: int, n: int) -> None:
    if form == "columns":
        if bias != (weights, m):
            raise ValueError(
                f"bias has shape {list(bias)}, but here the groups cut the columns of b and the weights are in a; "
                f"pass shape [{weights}, {m}], with a value for each row of each weight, or pass the addend as c"
            )
    elif bias != ((n,) if len(bias) == 1 else (weights, n)):
        raise ValueError(
            f"bias has shape {list(bias)}; pass shape [{n}] or [{weights}, {n}], or pass any other addend as c"
        )


def _check_whole(name: str, matrices: Matrices, form: Form, shape: tuple[int, ...]) -> None:
    whole = whole_shape(name, matrices, form)
    if whole != shape:
        raise ValueError(f"the matrices of {name} make up shape {list(whole)}; pass ones that make up {list(shape)}")


def _check_outputs(name: str, output: Matrices, form: Form, shape: tuple[int, ...]) -> None:
    if isinstance(output, Tensor):
        check_output(name, output, shape)
        return
    _check_whole(name, output, form, shape)
    for index, member in enumerate(output):
        check_output(f"{name}[{index}]", member, tuple(member.shape))
