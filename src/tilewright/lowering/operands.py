"""From a call's tensors to the views that the kernels take, and to the problem that the planner takes."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from tilewright.lowering.coded import CodedWeight, as_expanded, describe_weight
from tilewright.lowering.views import View
from tilewright.planning.work import row_capacity
from tilewright.runtime.launch import Buffer, Loop, Pointer, Rows
from tilewright.spec.problem import TMA_ALIGNMENT, Backward, EightBit, EpilogueTypes, Gated, Problem, Storage
from tilewright.spec.quantized import Quantized
from tilewright.spec.scaling import UNSCALED, Scales, eight_bit_of, scaling_of

_BUFFERS = 9  # from A to SCALE_B, and the scratch


class GroupSizes(NamedTuple):
    """Where a grouped call's sizes and weight indices lie, and whether rows in no group are written."""

    bounds: Pointer | None
    bounds_stride: int
    cumulative: bool
    extent: int
    """Of the dimension that is ragged."""
    weight_indices: Pointer | None
    indices_stride: int
    zero_spare: bool
    window: tuple[int, int] | None = None
    """The first weight and the count of those that `bs` holds, if not all. Other weights' groups are left alone."""


class Operands(NamedTuple):
    """B is seen as N×K. Under a gated activation, whatever has N columns may be seen as two parts: gates and ups."""

    problem: Problem
    a: View
    bs: tuple[View, ...]
    biases: tuple[View, ...]
    c: View | None
    outputs: tuple[View, ...]
    """The result, then the parts of the pre-activation if it is wanted."""
    loops: tuple[Loop, ...] = ()
    sizes: GroupSizes | None = None
    gather_repeats: int = 0
    scales: tuple[View, ...] = ()
    """Of A and of B. Each has its operand's rows, whatever shares a scale, and a column for each block of K."""
    sources: tuple[View, ...] = ()
    """If the product is of planes: `a` and `bs` as the caller gave them."""
    coded: CodedWeight | None = None
    """If B is quantised and A is not. No memory then lies behind `bs`."""

    def with_weight(self, coded: CodedWeight | None) -> Operands:
        if coded is None or not self.problem.reads_operands:
            return self
        return self._replace(problem=self.problem._replace(coding=coded.coding), coded=coded)


class DenseCall(NamedTuple):
    """A checked call. `c` is None if it is not read, and `out` is None if the result is yet to be allocated."""

    a: Tensor
    b: Tensor
    bias: Tensor | None
    c: Tensor | None
    out: Tensor | None
    preact_out: Tensor | None
    scaled: bool
    activation: str | Gated | None
    shape: tuple[int, ...]
    dtype: torch.dtype
    tf32: bool = False
    scales: Scales = UNSCALED
    """Arranged."""
    backward: Backward | None = None
    ups: Tensor | None = None
    """The ups of a gated activation, with the shape and strides of `b`, which is then a matrix of only the gates."""


class _Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]
    """For each `Buffer` of a dense call."""


def describe(call: DenseCall, elastic: bool = False) -> Operands:
    """With `elastic`, the views serve any row count of the same capacity."""
    if isinstance(call.b, Quantized):
        coded = describe_weight(call.b)
        return describe(call._replace(b=as_expanded(call.b, coded.coding, call.a.dtype)), elastic).with_weight(coded)
    k, n = call.a.shape[-1], call.b.shape[-1] if call.b.dim() > 1 else 1
    scales = call.scales if k else UNSCALED
    *batch, rows, cols = _axes(call, scales)
    batch = [axis for axis in batch if axis.size != 1]
    scalings = None
    if scales.given:
        scalings = scaling_of(scales.a.shape, rows.size), scaling_of(scales.b.mT.shape, n)
    if not (scalings and scalings[0] == "128x128"):  # its blocks restart at each matrix
        batch, rows = _fold_into_rows(batch, rows)
    *looped, outer, inner = _two_largest_last(_merge(batch))
    m = Rows(row_capacity(rows.size)) if elastic else rows.size
    tensors = (*call[:6], scales.a, scales.b, None)
    sizes = [tensor.dtype.itemsize if tensor is not None else call.dtype.itemsize for tensor in tensors]
    loops = tuple(Loop(axis.size, tuple(map(math.prod, zip(axis.strides, sizes, strict=True)))) for axis in looped)

    def view(buffer: Buffer, height: int, width: int, row_stride: int, col_stride: int) -> View:
        tensor = tensors[buffer]
        address = 0 if tensor is None else tensor.data_ptr()
        alignment = math.gcd(TMA_ALIGNMENT, address, *(loop.strides[buffer] for loop in loops))
        base = Pointer(buffer, 0, call.dtype if tensor is None else tensor.dtype, alignment)
        batch_strides = (outer.strides[buffer], inner.strides[buffer])
        return View(base, (outer.size, inner.size), batch_strides, height, width, row_stride, col_stride)

    def output_view(buffer: Buffer, width: int) -> View:
        return view(buffer, m, width, rows.strides[buffer], cols.strides[buffer])

    gated = call.activation if isinstance(call.activation, Gated) else None
    a = view(Buffer.A, m, k, rows.strides[Buffer.A], call.a.stride(-1))
    b = view(Buffer.B, n, k, cols.strides[Buffer.B], call.b.stride(-min(call.b.dim(), 2)))
    bs = weight_parts(b, gated) if call.ups is None else pair_of(b, math.gcd(TMA_ALIGNMENT, call.ups.data_ptr()))
    n = sum(part.rows for part in bs)
    biases = () if call.bias is None else column_parts(view(Buffer.BIAS, 1, n, 0, call.bias.stride(0)), gated)
    parts, preact_gating = (call.backward.parts, call.backward.gated) if call.backward else (1, gated)
    c = None if call.c is None else output_view(Buffer.C, cols.size * parts)
    preact = None if call.preact_out is None else output_view(Buffer.PREACT, n * parts)
    preacts = column_parts(preact, halves(preact_gating)) if preact else ()
    outputs = (output_view(Buffer.OUT, cols.size), *preacts)

    scale_views: tuple[View, ...] = ()
    if scales.given:
        scale_views = (
            view(Buffer.SCALE_A, m, scales.a.shape[-1], rows.strides[Buffer.SCALE_A], scales.a.stride(-1)),
            view(Buffer.SCALE_B, n, scales.b.shape[-2], cols.strides[Buffer.SCALE_B], scales.b.stride(-2)),
        )

    eight_bit = eight_bit_of(call.a.dtype, call.b.dtype, scalings, scales.fast_accum)
    epilogue = (call.scaled, call.activation, call.backward)
    problem = describe_problem(rows.size, n, k, a, bs, biases, c, outputs, *epilogue, eight_bit)
    problem = problem._replace(
        batch=outer.size * inner.size, tf32=call.tf32, repeats=math.prod(loop.size for loop in loops)
    )
    return Operands(problem, a, bs, biases, c, outputs, loops, scales=scale_views)


def with_columns(operands: Operands, first: int, count: int) -> Operands:
    """The part of a product that has some of its columns. Under a gate, it has half of so many gates and ups."""

    def narrowed(view: View) -> View:
        ratio = operands.problem.n // view.cols  # a view has a column for each of the product's, or for each pair
        return view.columns(first // ratio, count // ratio)

    return operands._replace(
        problem=operands.problem._replace(n=count),
        bs=tuple(narrowed(each.transpose()).transpose() for each in operands.bs),
        biases=tuple(map(narrowed, operands.biases)),
        c=operands.c and narrowed(operands.c),
        outputs=tuple(map(narrowed, operands.outputs)),
    )


def with_rows(operands: Operands, first: int, count: int) -> Operands:
    """The part of a dense product without scales that has some of its rows."""

    def shortened(view: View) -> View:
        return view.transpose().columns(first, count).transpose()

    return operands._replace(
        problem=operands.problem._replace(m=count),
        a=shortened(operands.a),
        c=operands.c and shortened(operands.c),
        outputs=tuple(map(shortened, operands.outputs)),
    )


def describe_problem(
    m: int,
    n: int,
    k: int,
    a: View,
    bs: tuple[View, ...],
    biases: tuple[View, ...],
    c: View | None,
    outputs: tuple[View, ...],
    scaled: bool,
    activation: str | Gated | None,
    backward: Backward | None = None,
    eight_bit: EightBit | None = None,
) -> Problem:
    out, *preacts = outputs
    bias, addend, preact = (views[0].base.dtype if views else None for views in (biases, [c] if c else [], preacts))
    return Problem(
        m,
        n,
        k,
        dtype=a.base.dtype,
        out_dtype=out.base.dtype,
        a=_storage((a,), a.transposed, a.multipliable),
        b=_storage(bs, not bs[0].transposed, all(part.multipliable for part in bs)),
        out=_storage(outputs, out.transposed, all(each.storable for each in outputs)),
        epilogue=EpilogueTypes(scaled, bias, activation, addend, preact, backward),
        eight_bit=eight_bit,
    )


def _storage(views: tuple[View, ...], by_column: bool, aligned: bool) -> Storage:
    whole_words = not aligned and all(view.whole_words for view in views)
    return Storage("column" if by_column else "row", aligned, views[0].pitch_alignment, whole_words)


def halves(gated: Gated | None) -> Gated | None:
    """Interleaved weights and pre-activations are moved as they lie, and parted in registers."""
    return None if gated and gated.interleaved else gated


def _axes(call: DenseCall, scales: Scales) -> list[_Axis]:
    """The result's batch dimensions, rows and columns, with a vector operand's missing dimension put back."""
    rank = len(call.shape)
    contiguous = [math.prod(call.shape[axis + 1 :]) for axis in range(rank)]
    columns = [
        list(call.shape),
        _broadcast_strides(call.c, rank),
        contiguous if call.out is None else list(call.out.stride()),
        [0] * rank if call.preact_out is None else list(call.preact_out.stride()),
    ]
    for values, missing in zip(columns, (1, 0, 0, 0), strict=True):
        if call.b.dim() == 1:
            values.append(missing)
        if call.a.dim() == 1:
            values.insert(-1, missing)
    shape, c, out, preact = columns
    a, scale_a = ([*_broadcast_strides(each, len(shape))[:-1], 0] for each in (call.a, scales.a))
    b = [*_broadcast_strides(call.b, len(shape))[:-2], 0, call.b.stride(-1) if call.b.dim() > 1 else 0]
    scale_b = _broadcast_strides(scales.b, len(shape))
    scale_b[-2] = 0
    zeros = [0] * len(shape)
    strides = zip(a, b, zeros, c, out, preact, scale_a, scale_b, zeros, strict=True)
    return [_Axis(size, each) for size, each in zip(shape, strides, strict=True)]


def _broadcast_strides(tensor: Tensor | None, rank: int) -> list[int]:
    if tensor is None:
        return [0] * rank
    strides = [0 if size == 1 else stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    return [0] * (rank - len(strides)) + strides


def _continues(outer: _Axis, inner: _Axis) -> bool:
    return outer.strides == tuple(inner.size * stride for stride in inner.strides)


def _fold_into_rows(batch: list[_Axis], rows: _Axis) -> tuple[list[_Axis], _Axis]:
    """Matrices of A that lie end to end and share one B are one tall matrix."""
    kept: list[_Axis] = []
    for axis in reversed(batch):
        if rows.size == 1 and not (axis.strides[Buffer.B] or axis.strides[Buffer.SCALE_B]):
            rows = axis
        elif _continues(axis, rows) and axis.size * rows.size < 2**31:
            rows = _Axis(axis.size * rows.size, rows.strides)
        else:
            kept.insert(0, axis)
    return kept, rows


def _merge(batch: list[_Axis]) -> list[_Axis]:
    merged: list[_Axis] = []
    for axis in batch:
        if merged and _continues(merged[-1], axis):
            axis = _Axis(merged.pop().size * axis.size, axis.strides)
        merged.append(axis)
    return merged


def _two_largest_last(batch: list[_Axis]) -> list[_Axis]:
    absent = _Axis(1, (0,) * _BUFFERS)
    return [absent] * (2 - len(batch)) + (sorted(batch, key=lambda axis: axis.size) if len(batch) > 2 else batch)


def weight_parts(b: View, gated: Gated | None) -> tuple[View, ...]:
    if not halves(gated):
        return (b,)
    gates = b._replace(rows=b.rows // 2)
    return gates, gates.shifted(gates.rows * b.row_stride)


def pair_of(gates: View, ups_alignment: int) -> tuple[View, View]:
    """The parts of a weight whose ups are a tensor of their own, which lies as the gates do."""
    return gates, gates._replace(base=Pointer(Buffer.UPS, 0, gates.base.dtype, ups_alignment))


def column_parts(view: View, gated: Gated | None) -> tuple[View, ...]:
    if gated is None:
        return (view,)
    half = view.cols // 2
    gates = view._replace(cols=half, col_stride=view.col_stride * (2 if gated.interleaved else 1))
    return gates, gates.shifted(view.col_stride * (1 if gated.interleaved else half))
