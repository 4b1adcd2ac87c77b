"""From the form of a grouped call to the views that the kernels take, and to the problem that the planner takes.

What only the host knows, such as sizes in Python integers and where the matrices of a list lie, is uploaded in one
vector. Each value's place in it is settled once for each form, and the vector is filled on each call.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch

from tilewright.lowering.grouped_call import RAGGED_DIMENSIONS, GroupedCall, GroupedForm, IndexLayout, Layout
from tilewright.lowering.operands import GroupSizes, Operands, describe_problem, halves, pair_of
from tilewright.lowering.views import Members, View
from tilewright.runtime.launch import Buffer, Pointer, Rows, TensorList
from tilewright.spec.problem import Gated, Groups, Storage
from tilewright.spec.scaling import eight_bit_of

_WORD_BYTES = 8


class Part(NamedTuple):
    """Some columns of a matrix: all, or its gates, or its ups."""

    first: int
    step: int
    cols: int


class HostWords:
    def __init__(self) -> None:
        self.count = 0
        self._writers: list[Callable[[GroupedCall], Sequence[int]]] = []
        self._starts: Pointer | None = None

    def values(self, call: GroupedCall) -> list[int]:
        return [value for writer in self._writers for value in writer(call)]

    def starts(self, groups: int) -> Pointer:
        """Where each group begins, then where the last one ends."""
        self._starts = self._starts or self._add(groups + 1, _starts)
        return self._starts

    def counts(self, groups: int) -> Pointer:
        return self._add(groups, lambda call: _on_host(call.bounds))

    def weight_indices(self, groups: int) -> Pointer:
        return self._add(groups, lambda call: _on_host(call.weight_indices))

    def members(self, buffer: Buffer, layout: Layout, ragged: int | None, part: Part, grain: int) -> Members:
        """Distances count `grain` elements, and lead to where index 0 of a ragged matrix would lie."""
        size = layout.dtype.itemsize

        def members_of(call: GroupedCall) -> Any:
            return call.matrices[buffer]

        def strides_of(call: GroupedCall) -> list[tuple[int, ...]]:
            if layout.regular:
                return [layout.strides] * layout.number
            return [(0, *member.stride())[-2:] for member in members_of(call)]

        def distances(call: GroupedCall) -> list[int]:
            members = members_of(call)
            anchor = TensorList(members).data_ptr()
            starts = [0] * layout.number if ragged is None else _starts(call)
            return [
                ((member.data_ptr() - anchor) // size - start * strides[ragged or 0] + part.first * strides[1]) // grain
                for member, start, strides in zip(members, starts, strides_of(call), strict=False)
            ]

        found = self._add(layout.number, distances)
        starts = None if ragged is None else self.starts(layout.number)
        if layout.regular:
            return Members(found, None, None, starts)
        row_strides = self._add(layout.number, lambda call: [strides[0] for strides in strides_of(call)])
        col_strides = self._add(layout.number, lambda call: [strides[1] * part.step for strides in strides_of(call)])
        return Members(found, row_strides, col_strides, starts)

    def _add(self, count: int, writer: Callable[[GroupedCall], Sequence[int]]) -> Pointer:
        pointer = Pointer(Buffer.HOST_WORDS, self.count * _WORD_BYTES, torch.int64, _WORD_BYTES)
        self.count += count
        self._writers.append(writer)
        return pointer


def _starts(call: GroupedCall) -> list[int]:
    bounds = _on_host(call.bounds)
    return [0, *(bounds if call.cumulative else accumulate(bounds))]


def _on_host(indices: Any) -> Sequence[int]:
    assert isinstance(indices, Sequence)
    return indices


def describe_grouped(form: GroupedForm, words: HostWords) -> Operands:
    """Views are indexed by the group, and then by its weight. `words` learns what each call must upload."""
    a_layout, b_layout = form.layouts[:2]
    assert a_layout and b_layout
    gated = form.activation if isinstance(form.activation, Gated) else None
    weights = 1 if form.cut == "depth" else b_layout.number

    def views(buffer: Buffer, gating: Gated | None = None) -> tuple[View, ...]:
        layout = form.layouts[buffer]
        if layout is None:
            return ()
        return tuple(_view(form, buffer, layout, part, words) for part in _parts(layout.shape[1], gating))

    (a,) = views(Buffer.A)
    bs = tuple(view.transpose() for view in views(Buffer.B, None if form.ups_alignment else halves(gated)))
    if form.ups_alignment:
        bs = pair_of(bs[0], form.ups_alignment)
    if form.padded_depth:
        a, b = (view._replace(cols=form.padded_depth, ragged=None, windowed=False) for view in (a, *bs))
        bs = (b,)
    biases, addends = views(Buffer.BIAS, gated), views(Buffer.C)
    outputs = (*views(Buffer.OUT), *views(Buffer.PREACT, halves(form.backward.gated if form.backward else gated)))
    operands = (a, bs, biases, addends[0] if addends else None, outputs)

    (m, k), n = a_layout.shape, sum(view.rows for view in bs)
    scalings = (form.scales[0].scaling, form.scales[1].scaling) if form.scales else None
    eight_bit = eight_bit_of(a_layout.dtype, b_layout.dtype, scalings, form.fast_accum)
    problem = describe_problem(m, n, k, *operands, form.scaled, form.activation, form.backward, eight_bit)._replace(
        batch=1 if form.cut == "rows" else form.groups,
        tf32=form.tf32,
        groups=Groups(form.cut, form.groups, weights, form.bounds is not None, form.gather_repeats > 0),
    )
    if not problem.reads_operands:
        problem = problem._replace(a=Storage("row"), b=Storage("column"))
    sizes = _sizes(form, k if form.cut == "depth" else m, words)
    scales = (_scale_view(form, Buffer.SCALE_A, a.rows), _scale_view(form, Buffer.SCALE_B, n)) if form.scales else ()
    found = Operands(problem, *operands, sizes=sizes, gather_repeats=form.gather_repeats, scales=scales)
    return found.with_weight(form.coded)


def _scale_view(form: GroupedForm, buffer: Buffer, lines: int) -> View:
    _, blocks, (stack_stride, *strides), alignment = form.scales[buffer - Buffer.SCALE_A]
    by_weight = buffer == Buffer.SCALE_B and form.cut != "depth"
    batch_strides = (0, stack_stride) if by_weight else (stack_stride, 0)
    return View(
        Pointer(buffer, 0, torch.float32, alignment), (1, 1), batch_strides, lines, blocks, strides[0], strides[1]
    )


def _parts(cols: int, gated: Gated | None) -> tuple[Part, ...]:
    if gated is None:
        return (Part(0, 1, cols),)
    half = cols // 2
    return (Part(0, 2, half), Part(1, 2, half)) if gated.interleaved else (Part(0, 1, half), Part(half, 1, half))


def _view(form: GroupedForm, buffer: Buffer, layout: Layout, part: Part, words: HostWords) -> View:
    dimension = RAGGED_DIMENSIONS[form.cut][buffer]
    by_weight = buffer in (Buffer.B, Buffer.BIAS) and form.cut != "depth"
    written = buffer in (Buffer.OUT, Buffer.PREACT)
    # The spare rows of a slab begin anywhere.
    masked = (written or buffer == Buffer.C) and form.cut == "slabs" and form.bounds is not None
    ragged = masked or dimension is not None
    rows = Rows(layout.shape[0]) if dimension == 0 else layout.shape[0]
    cols = Rows(part.cols) if dimension == 1 else part.cols
    view = View(
        Pointer(buffer, 0, layout.dtype, layout.alignment),
        (1, layout.number) if by_weight else (layout.number, 1),
        (0, layout.stack_stride) if by_weight else (layout.stack_stride, 0),
        rows,
        cols,
        layout.strides[0],
        layout.strides[1] * part.step,
        "rows" if dimension == 0 or masked else "cols" if dimension == 1 else None,
        # Reading on into the next group's rows is harmless, as those results are dropped. Reading on along K is not.
        layout.listed or (ragged and (written or form.cut == "depth")),
    )
    if layout.regular:
        view, part = view.shifted(part.first * layout.strides[1]), part._replace(first=0)
    if not layout.listed:
        return view
    grain = max(view.alignment // layout.dtype.itemsize, 1) if layout.regular else 1
    members = words.members(buffer, layout, dimension, part, grain)
    return view._replace(batch_strides=(0, grain) if by_weight else (grain, 0), members=members)


def _sizes(form: GroupedForm, extent: int, words: HostWords) -> GroupSizes:
    bounds = weight_indices = None
    cumulative = form.cumulative
    if form.bounds and not form.bounds.on_host:
        bounds = _on_device(Buffer.BOUNDS, form.bounds)
    elif form.bounds and form.cut == "slabs":
        bounds = words.counts(form.groups)
    elif form.bounds:
        starts = words.starts(form.groups)
        bounds, cumulative = dataclasses.replace(starts, offset=starts.offset + starts.dtype.itemsize), True
    if (indices := form.weight_indices) is not None:
        weight_indices = (
            words.weight_indices(form.groups) if indices.on_host else _on_device(Buffer.WEIGHT_INDICES, indices)
        )
    return GroupSizes(
        bounds,
        form.bounds.stride if form.bounds else 0,
        cumulative,
        extent if form.cut == "slabs" else Rows(extent),
        weight_indices,
        indices.stride if indices else 0,
        form.zero_spare,
    )


def _on_device(buffer: Buffer, layout: IndexLayout) -> Pointer:
    return Pointer(buffer, 0, layout.dtype, layout.dtype.itemsize)
