"""From the form of a grouped call to the views that the kernels take, and to the problem that the planner takes."""

from __future__ import annotations

import dataclasses

import torch

from tilewright.lowering.grouped_forms import RAGGED_DIMENSIONS, GroupedForm, IndexLayout, Layout
from tilewright.lowering.host_words import HostWords, Part
from tilewright.lowering.operands import GroupSizes, Operands, describe_problem, halves
from tilewright.lowering.views import View
from tilewright.runtime.launch import Buffer, Pointer, Rows
from tilewright.spec.problem import Gated, Groups, Storage
from tilewright.spec.scaling import eight_bit_of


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
    bs = tuple(view.transpose() for view in views(Buffer.B, halves(gated)))
    biases, addends = views(Buffer.BIAS, gated), views(Buffer.C)
    outputs = (*views(Buffer.OUT), *views(Buffer.PREACT, halves(gated)))
    operands = (a, bs, biases, addends[0] if addends else None, outputs)

    (m, k), n = a_layout.shape, b_layout.shape[1]
    scalings = (form.scales[0].scaling, form.scales[1].scaling) if form.scales else None
    eight_bit = eight_bit_of(a_layout.dtype, b_layout.dtype, scalings, form.fast_accum)
    problem = describe_problem(m, n, k, *operands, form.scaled, form.activation, eight_bit)._replace(
        batch=1 if form.cut == "rows" else form.groups,
        tf32=form.tf32,
        groups=Groups(form.cut, form.groups, weights, form.bounds is not None, form.gather_repeats > 0),
    )
    if not problem.reads_operands:
        problem = problem._replace(a=Storage("row"), b=Storage("column"))
    sizes = _sizes(form, k if form.cut == "depth" else m, words)
    scales = (_scale_view(form, Buffer.SCALE_A, a.rows), _scale_view(form, Buffer.SCALE_B, n)) if form.scales else ()
    return Operands(problem, *operands, sizes=sizes, gather_repeats=form.gather_repeats, scales=scales)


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
    )


def _on_device(buffer: Buffer, layout: IndexLayout) -> Pointer:
    return Pointer(buffer, 0, layout.dtype, layout.dtype.itemsize)
