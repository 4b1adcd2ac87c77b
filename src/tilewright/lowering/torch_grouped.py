"""Grouped products in torch's own operations, one group at a time."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.lowering import torch_backend, torch_weights
from tilewright.lowering.grouped_call import GroupedCall, Indices, Matrices, clamped_sizes
from tilewright.spec.problem import SCALE_BLOCK, ceil_div
from tilewright.spec.quantized import Quantized
from tilewright.spec.scaling import Scales, by_line, check_blocks_suffice, of_group


def run(call: GroupedCall, alpha: float, beta: float, batch_invariant: bool) -> None:
    """Fill the call's outputs. Bounds and weight indices that lie on a GPU are read on the host, which syncs."""

    def multiply(
        scales: Scales, a: Tensor, weight: Tensor, bias: Tensor | None, c: Tensor | None, out: Tensor, preact: Any
    ) -> None:
        if out.numel() > 0:
            how = (call.activation, batch_invariant, tuple(out.shape), out.dtype, scales)
            torch_backend.run(a, weight, bias, c, out, preact, alpha, beta, *how)

    results = (call.c, call.out, call.preact_out)
    if call.cut == "depth":
        first_block, scales = 0, call.scales
        spans = _spans(call, _extent(call.a, 1))
        if scales.given:
            check_blocks_suffice(scales, [span.stop - span.start for span in spans])
        for group, span in enumerate(spans):
            a, depth = call.a[:, span] if isinstance(call.a, Tensor) else call.a[group], span.stop - span.start
            if scales.given:
                left, right = (of_group(each, group, first_block, depth) for each in (call.scales.a, call.scales.b.mT))
                scales = Scales(left, right.mT)
            multiply(scales, a, _piece(call.b, group, span), *(_member(each, group) for each in (call.bias, *results)))
            first_block += ceil_div(depth, SCALE_BLOCK)
        return

    spans = _spans(call, _extent(call.a, 0)) if call.cut == "rows" else _slab_spans(call)
    weights = range(len(spans)) if call.weight_indices is None else _on_host(call.weight_indices)
    part_of = _piece if call.cut == "rows" else _slab_rows
    for group, (span, weight) in enumerate(zip(spans, weights, strict=True)):
        a, *parts = (part_of(each, group, span) for each in (call.a, *results))
        if 0 <= weight < (call.b.shape[0] if isinstance(call.b, Quantized) else len(call.b)):
            b = _member(call.b, weight) if call.ups is None else torch.cat((call.b[weight].mT, call.ups[weight].mT)).mT
            multiply(_scales_of_rows(call, group, span, weight), a, b, _member(call.bias, weight), *parts)
        elif call.zero_spare:
            _fill_ungrouped(beta, *parts)
        if call.zero_spare and call.cut == "slabs":
            _fill_ungrouped(beta, *(_slab_rows(each, group, slice(span.stop, None)) for each in results))
    if call.zero_spare and call.cut == "rows" and all(each is None or isinstance(each, Tensor) for each in results):
        spare = slice(spans[-1].stop if spans else 0, None)
        _fill_ungrouped(beta, *(_piece(each, 0, spare) for each in results))


def _scales_of_rows(call: GroupedCall, group: int, rows: slice, weight: int) -> Scales:
    if not call.scales.given:
        return call.scales
    a, b = call.scales[:2]
    lines = _extent(call.a, 0) if call.cut == "rows" else len(call.a[0])
    return Scales(
        by_line(a.expand(len(call.a), -1, -1)[group] if a.dim() == 3 else a, lines)[rows],
        b.expand(len(call.b), -1, -1)[weight],
    )


def _on_host(indices: Indices) -> Sequence[int]:
    return indices.tolist() if isinstance(indices, Tensor) else indices


def _extent(matrices: Matrices, dim: int) -> int:
    return matrices.shape[dim] if isinstance(matrices, Tensor) else sum(piece.shape[dim] for piece in matrices)


def _spans(call: GroupedCall, extent: int) -> list[slice]:
    """Each group's share of the dimension that is cut."""
    assert call.bounds is not None
    ends = itertools.accumulate(clamped_sizes(call.bounds, call.cumulative, extent, are_slabs=False), initial=0)
    return [slice(start, end) for start, end in itertools.pairwise(ends)]


def _slab_spans(call: GroupedCall) -> list[slice]:
    counts = [len(slab) for slab in call.a] if call.bounds is None else _on_host(call.bounds)
    return [slice(min(max(count, 0), len(slab))) for count, slab in zip(counts, call.a, strict=True)]


def _member(stack: Matrices | Quantized | None, index: int) -> Any:
    if isinstance(stack, Quantized):
        return torch_weights.member(stack, index)
    return None if stack is None else stack[index]


def _piece(matrices: Matrices | None, group: int, rows: slice) -> Any:
    return matrices[rows] if isinstance(matrices, Tensor) else _member(matrices, group)


def _slab_rows(stack: Matrices | None, group: int, rows: slice) -> Any:
    return None if stack is None else stack[group][rows]


def _fill_ungrouped(beta: float, c: Tensor | None, out: Tensor, preact_out: Tensor | None) -> None:
    if preact_out is not None:
        preact_out.zero_()
    if c is None:
        out.zero_()
    else:
        out.copy_(c.float() * float(beta))
