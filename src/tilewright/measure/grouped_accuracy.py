"""The accuracy promise for grouped products: each group is held to the bound of a dense one.

This shares no code with `grouped_matmul`, so that it can judge it.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.measure.accuracy import assert_accurate
from tilewright.spec.problem import Gated

_Matrices = Tensor | Sequence[Tensor]
_CUT_DIMS = {"rows": (0, None, 0), "depth": (1, 0, None), "columns": (None, 1, 1), "slabs": (None, None, None)}
"""Of `a`, `b` and the result; None for a stack."""


class _Part(NamedTuple):
    """A region of the result, and the dense product that belongs there. Without `a`, it lies in no group."""

    label: str
    region: Any
    a: Tensor | None = None
    b: Tensor | None = None
    weight: int = 0


@torch.no_grad()
def assert_grouped_accurate(
    result: _Matrices,
    a: _Matrices,
    b: _Matrices,
    offs: Any = None,
    *,
    sizes: Any = None,
    weight_indices: Any = None,
    bias: _Matrices | None = None,
    activation: str | Gated | None = None,
    c: _Matrices | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    tf32: bool | None = None,
) -> None:
    """Raise AssertionError unless every element of `result` is as near to float64's as `tw.grouped_matmul` promises.

    The arguments are those of `tw.grouped_matmul`; if `c` was also `out`, pass a copy made before the call. Bad bounds
    are clamped. Pass 8-bit operands that have scales dequantised, as `assert_accurate` describes.
    """
    offs, sizes, weight_indices = (_integers(each) for each in (offs, sizes, weight_indices))
    bias = None if bias is None else _joined(bias, None)
    form = _form(result, a, b, bias, c, offs, sizes, weight_indices is not None)
    a_dim, b_dim, result_dim = _CUT_DIMS[form]
    for matrices, dim in ((a, a_dim), (b, b_dim), (result, result_dim), (c, result_dim)):
        if dim is not None and isinstance(matrices, (list, tuple)):
            offs, sizes = None, [piece.shape[dim] for piece in matrices]
    a, b, result = _joined(a, a_dim), _joined(b, b_dim), _joined(result, result_dim)
    c = None if c is None or beta == 0 else _joined(c, result_dim).expand_as(result)
    if form == "columns":
        form, a, b, result, c = "rows", b.mT, a.mT, result.mT, None if c is None else c.mT

    spans = _slab_spans(a, sizes) if form == "slabs" else _spans(offs, sizes, a.shape[1 if form == "depth" else 0])
    leading = [a.shape[-2]] if form == "rows" else [len(spans), a.shape[-2]]
    if list(result.shape[:-1]) != leading:
        raise AssertionError(f"the result has shape {list(result.shape)}, which does not start with {leading}")
    for part in _parts(form, a, b, spans, range(len(spans)) if weight_indices is None else weight_indices):
        found = result[part.region]
        formula: dict[str, Any] = {"c": None if c is None else c[part.region], "beta": beta, "tf32": tf32}
        try:
            if part.a is None or part.b is None:
                assert_accurate(found, a.new_empty(len(found), 0), a.new_empty(0, found.shape[1]), **formula)
            else:
                shift = bias if bias is None or bias.dim() == 1 else bias[part.weight]
                assert_accurate(found, part.a, part.b, bias=shift, activation=activation, alpha=alpha, **formula)
        except AssertionError as error:
            raise AssertionError(f"{part.label}: {error}") from None


def _form(
    result: Any,
    a: Any,
    b: Any,
    bias: Tensor | None,
    c: Any,
    offs: list[int] | None,
    sizes: list[int] | None,
    has_indices: bool,
) -> str:
    """Lists of equal matrices may fit several forms, and then any that gives the same numbers will do."""
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return {(2, 3): "rows", (2, 2): "depth", (3, 2): "columns", (3, 3): "slabs"}[a.dim(), b.dim()]
    rows, a_depths, b_depths, columns = (_lengths(operand, dim) for operand in (a, b) for dim in (-2, -1))
    if bias is not None and bias.shape[-1] != columns[0]:
        return "columns"
    if _is_matrix(a) or _is_matrix(b):
        all_alike = all(len(set(each)) == 1 for each in (rows, columns, _lengths(result, -2), _lengths(result, -1)))
        cuts_k = all_alike and not _is_matrix(result) and not has_indices and sum(a_depths) == sum(b_depths)
        return "depth" if cuts_k else "rows" if _is_matrix(a) else "columns"
    for form, lengths in (("rows", rows), ("depth", a_depths), ("columns", columns)):
        if len(set(lengths)) > 1:
            return form
    if _is_matrix(result):
        return "rows" if not isinstance(a, Tensor) and len(result) == sum(rows) else "columns"
    if isinstance(a, Tensor):
        return "slabs" if offs is None else "columns"
    if _is_matrix(c) and len(c) > max(rows[0], 1):
        return "rows"
    if offs is not None:
        return "rows" if offs[0] == rows[0] else "depth" if offs[0] == a_depths[0] else "columns"
    return "depth" if not isinstance(b, Tensor) and sizes == a_depths == b_depths else "slabs"


def _is_matrix(matrices: object) -> bool:
    return isinstance(matrices, Tensor) and matrices.dim() == 2


def _lengths(matrices: _Matrices, dim: int) -> list[int]:
    return [matrices.shape[dim]] if isinstance(matrices, Tensor) else [matrix.shape[dim] for matrix in matrices]


def _joined(matrices: _Matrices, dim: int | None) -> Tensor:
    if isinstance(matrices, Tensor):
        return matrices
    return torch.stack(list(matrices)) if dim is None else torch.cat(list(matrices), dim)


def _integers(values: Any) -> Any:
    return values.tolist() if hasattr(values, "tolist") else None if values is None else list(values)


def _spans(offs: list[int] | None, sizes: Any, extent: int) -> list[slice]:
    if offs is None:
        offs = list(itertools.accumulate(max(size, 0) for size in sizes))
    ends = [min(end, extent) for end in itertools.accumulate(offs, max, initial=0)]
    return [slice(start, end) for start, end in itertools.pairwise(ends)]


def _slab_spans(a: Tensor, sizes: list[int] | None) -> list[slice]:
    slabs, rows, _ = a.shape
    return [slice(0, min(max(size, 0), rows)) for size in ([rows] * slabs if sizes is None else sizes)]


def _parts(form: str, a: Tensor, b: Tensor, spans: list[slice], weights: Sequence[int]) -> Iterator[_Part]:
    for group, (span, weight) in enumerate(zip(spans, weights, strict=True)):
        label, region = f"group {group}", span if form == "rows" else (group, span)
        if form == "depth":
            yield _Part(label, group, a[:, span], b[span], group)
        elif 0 <= weight < len(b):
            yield _Part(label, region, a[region], b[weight], weight)
        else:
            yield _Part(f"{label}, which has no weight", region)
        if form == "slabs":
            yield _Part(f"the rows past {label}", (group, slice(span.stop, None)))
    if form == "rows":
        yield _Part("the rows past the last group", slice(spans[-1].stop if spans else 0, None))
