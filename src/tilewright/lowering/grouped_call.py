"""A checked grouped product as the backends take it, and its form: all that its launches depend on.

A form leaves out addresses, sizes and the exact total.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.lowering.coded import CodedWeight, as_expanded, describe_weight
from tilewright.planning.work import ragged_capacity
from tilewright.runtime.launch import Buffer
from tilewright.spec.call import Indices, Matrices, first, is_listed
from tilewright.spec.problem import TMA_ALIGNMENT, Backward, Cut, Gated, Scaling
from tilewright.spec.quantized import Quantized
from tilewright.spec.scaling import UNSCALED, Scales, scaling_of


class Gather(NamedTuple):
    """Row r of the left operand, or under `depth` its column, is number `slots[r] // repeats` of `a`.

    Kernels trust these numbers.
    """

    slots: Tensor
    """Contiguous int32."""
    repeats: int


class RowBackward(NamedTuple):
    """A backward epilogue in which row r has the weight `weights[slots[r]]`. All three tensors are contiguous."""

    activation: str | Gated | None
    slots: Tensor
    """Those of any `Gather`."""
    weights: Tensor
    dots: Tensor
    """Output, in fp32: `[ceil(N / BACKWARD_SLICE), M]`, whose columns add up to the weights' gradients."""


class GroupedCall(NamedTuple):
    """G groups and W weights. Ragged columns are ragged rows, transposed.

        cut      a          b          c, out, preact_out    bounds
        rows     [M, K]     [W, K, N]  [M, N]                cut M
        slabs    [G, M, K]  [W, K, N]  [G, M, N]             count each slab's rows; None if all count
        depth    [M, K]     [K, N]     [G, M, N]             cut K

    A list that stands for a matrix that is cut holds all of it, and `bounds` are then Python integers that match.
    Beside a 16-bit `a`, a stack of weights may be a `Quantized`.
    """

    cut: Cut
    a: Matrices
    b: Matrices
    bias: Matrices | None
    """[W, N], where W is G under `depth`. A shared bias is expanded."""
    c: Matrices | None
    """Expanded to the result's shape; None if it is not read."""
    out: Matrices
    preact_out: Matrices | None
    bounds: Indices | None
    cumulative: bool
    """`bounds` holds ends, not counts."""
    weight_indices: Indices | None
    """Any values of 64 bits, also on the host. Never under `depth`."""
    activation: str | Gated | None
    """Resolved."""
    gather: Gather | None = None
    """Only for a call that `grouped_programs.gains_by_gathering` accepts."""
    scales: Scales = UNSCALED
    """Arranged: a matrix, or a stack like its operand. Under `depth` a stack has a member for each group."""
    out_scale: Tensor | None = None
    """Contiguous, with a row for each of `out`, which is then FP8: the bf16 result, quantised in blocks of 1×128.
    Only under a plan from `grouped_programs.plan_that_quantizes`."""
    zero_spare: bool = True
    backward: RowBackward | None = None
    """Only for a call that `grouped_programs.gains_by_differentiating` accepts."""
    is_padded: bool = False
    """Zeros fill each FP8 group of K to whole blocks, as they would in a copy, so the operands are read in place."""
    ups: Tensor | None = None
    """The ups of a gated activation, with the shape and strides of `b`, which then holds only the gates."""

    @property
    def matrices(self) -> tuple[Matrices | None, ...]:
        """In the order of `Buffer`."""
        return self.a, self.b, self.bias, self.c, self.out, self.preact_out


def clamped_sizes(bounds: Indices, cumulative: bool, extent: int, are_slabs: bool) -> list[int]:
    """The groups' sizes, with bad bounds clamped as the kernels clamp them. Reading a GPU tensor syncs."""
    sizes, end = [], 0
    for bound in bounds.tolist() if isinstance(bounds, Tensor) else bounds:
        sizes.append(min(max(bound - end if cumulative else bound, 0), extent - end))
        end += 0 if are_slabs else sizes[-1]
    return sizes


class Layout(NamedTuple):
    """A stack of matrices. A single matrix is a stack of one, and a vector is a matrix of one row."""

    number: int
    shape: tuple[int, int]
    """Of the pieces of a ragged matrix together."""
    stack_stride: int
    strides: tuple[int, int]
    dtype: torch.dtype
    alignment: int
    listed: bool = False
    regular: bool = True
    """All members of the list have these strides."""


class IndexLayout(NamedTuple):
    dtype: torch.dtype
    stride: int
    on_host: bool


class ScaleLayout(NamedTuple):
    """Seen as lines along K."""

    scaling: Scaling
    blocks: int
    strides: tuple[int, ...]
    """Between members of the stack, lines and blocks; 0 where there is only one."""
    alignment: int


class GroupedForm(NamedTuple):
    cut: Cut
    groups: int
    layouts: tuple[Layout | None, ...]
    """For each `Buffer` from A to PREACT."""
    bounds: IndexLayout | None
    cumulative: bool
    weight_indices: IndexLayout | None
    activation: str | Gated | None
    scaled: bool
    tf32: bool
    gather_repeats: int
    """0 if there is no gather."""
    scales: tuple[ScaleLayout, ...] = ()
    fast_accum: bool = False
    zero_spare: bool = True
    backward: Backward | None = None
    padded_depth: int = 0
    """The exact K, if the call is padded."""
    ups_alignment: int = 0
    """0 if `b` holds any ups."""
    coded: CodedWeight | None = None


# The dimension that is ragged in a, b, bias, c, out and preact_out.
RAGGED_DIMENSIONS = {"rows": (0, None, None, 0, 0, 0), "slabs": (None,) * 6, "depth": (1, 0, None, None, None, None)}


def form_of(call: GroupedCall, scaled: bool, tf32: bool) -> tuple[GroupedForm, int]:
    """The form, and the exact length of the dimension that the groups share out."""
    if isinstance(call.b, Quantized):
        coded = describe_weight(call.b)
        form, length = form_of(call._replace(b=as_expanded(call.b, coded.coding, first(call.a).dtype)), scaled, tf32)
        return form._replace(coded=coded), length
    dimensions = RAGGED_DIMENSIONS[call.cut]
    layouts: list[Layout | None] = [None] * len(dimensions)
    shapes, length, capacity = [], 0, 0
    for buffer, matrices in enumerate(call.matrices):
        if matrices is None:
            continue
        dimension = dimensions[buffer]
        number, shape, *others = _layout_fields(matrices, dimension, buffer == Buffer.BIAS)
        shapes.append(shape)
        if dimension is not None:
            if buffer == Buffer.A:  # the other ragged matrices are as long
                length = call.gather.slots.shape[0] if call.gather else shape[dimension]
                capacity = ragged_capacity(length)
            shape = (shape[0], capacity) if dimension else (capacity, shape[1])
        layouts[buffer] = Layout(number, shape, *others)
    counted: Any = call.out if call.bounds is None else call.bounds
    groups = len(counted) if is_listed(counted) else counted.shape[0]
    bounds, indices = _index_layout(call.bounds), _index_layout(call.weight_indices)
    options = (call.activation, scaled, tf32, call.gather.repeats if call.gather else 0)
    (m, k), (_, n), scales = shapes[Buffer.A], shapes[Buffer.B], call.scales
    scale_layouts = (_scale_layout(scales.a, m), _scale_layout(scales.b.mT, n)) if scales.given and k else ()
    backward = call.backward and Backward(call.backward.activation, call.backward.weights.dtype)
    ups_alignment = 0 if call.ups is None else math.gcd(TMA_ALIGNMENT, call.ups.data_ptr())
    rest = (*options, scale_layouts, scales.fast_accum, call.zero_spare, backward, k * call.is_padded, ups_alignment)
    return GroupedForm(call.cut, groups, tuple(layouts), bounds, call.cumulative, indices, *rest), length


def _scale_layout(scale: Tensor, lines: int) -> ScaleLayout:
    strides = [0, *[stride * (size > 1) for size, stride in zip(scale.shape, scale.stride(), strict=True)]][-3:]
    return ScaleLayout(
        scaling_of(scale.shape, lines), scale.shape[-1], tuple(strides), math.gcd(TMA_ALIGNMENT, scale.data_ptr())
    )


def _index_layout(indices: Any) -> IndexLayout | None:
    if is_listed(indices):
        return IndexLayout(torch.int64, 1, on_host=True)
    return None if indices is None else IndexLayout(indices.dtype, indices.stride()[0], on_host=False)


def _layout_fields(matrices: Any, ragged: int | None, is_bias: bool) -> tuple[Any, ...]:
    """Those of a `Layout`, which is dear to make twice, with the exact shape."""
    if is_listed(matrices):
        return _list_layout(matrices, ragged)
    shape, strides = matrices.shape, matrices.stride()
    rest = matrices.dtype, math.gcd(TMA_ALIGNMENT, matrices.data_ptr())
    if is_bias:
        return shape[0], (1, shape[1]), strides[0], (0, strides[1]), *rest
    number, stack_stride = (shape[0], strides[0] * (shape[0] > 1)) if len(shape) == 3 else (1, 0)
    return number, (shape[-2], shape[-1]), stack_stride, strides[-2:], *rest


def _list_layout(members: Sequence[Tensor], ragged: int | None) -> Layout:
    shape = [1, *members[0].shape][-2:]
    if ragged is not None:
        shape[ragged] = sum([member.shape[ragged] for member in members])
    filled = [member for member in members if member.numel()]
    # The stride of a dimension of length 1 says nothing.
    found: tuple[list[int], list[int]] = ([], [])
    for sizes, strides in dict.fromkeys([(member.shape, member.stride()) for member in filled]):
        for seen, size, stride in zip(found[::-1], sizes[::-1], strides[::-1], strict=False):
            if size > 1 and stride not in seen:
                seen.append(stride)
    rows, cols = found
    strides = (rows[0] if rows else shape[1], cols[0] if cols else 1)
    alignment = math.gcd(TMA_ALIGNMENT, *[member.data_ptr() for member in filled])
    regular = len(rows) < 2 and len(cols) < 2
    if not regular:  # only their order counts, so that other sizes have the same form
        strides = (2, 1) if strides[0] >= strides[1] else (1, 2)
    return Layout(len(members), (shape[0], shape[1]), 0, strides, members[0].dtype, alignment, True, regular)
