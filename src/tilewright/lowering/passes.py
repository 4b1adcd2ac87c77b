"""The passes round a product, on kernels that keep to a budget: fills, copies, sums and an activation's gradient."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.kernels.arguments import Matrix, Sizes
from tilewright.kernels.passes import blocks
from tilewright.kernels.passes.arguments import Blocks
from tilewright.kernels.passes.blocks import differentiate_blocks, find_owners, find_starts
from tilewright.lowering.launcher import BlockShape, Launcher, activation_arguments, hinted, vectors
from tilewright.lowering.views import View
from tilewright.runtime.launch import Pointer
from tilewright.spec.activations import hidden_width
from tilewright.spec.problem import MAX_DIMENSION, TMA_ALIGNMENT, Gated, ceil_div

BLOCK = BlockShape(128, 128, 512)
NARROW_BLOCK = BlockShape(64, 64, 512)
"""Where the accesses are not 16-byte vectors of 8 or 4 elements, and so take more registers."""
CHUNK_ROWS = 1024
"""A long sum is cut into chunks, which CTAs share out. A further launch sums the chunks' totals."""
MOST_MATRICES = 32
"""A sum of so few terms would leave most rows of a block idle, so it takes a whole block of each."""


class _Axis(NamedTuple):
    size: int
    strides: tuple[int, int]
    """In the target and in the source."""


_UNIT = _Axis(1, (0, 0))


def fill(launcher: Launcher, target: Tensor, value: float) -> None:
    if target.numel():
        *batch, rows, cols = _arrange(target.shape, target.stride(), target.stride())
        for matrices, _, counts, shape in _cut(target, target, batch, rows, cols):
            launcher.launch(blocks.fill_blocks, counts.total, shape, (matrices, counts, float(value)))


def copy(launcher: Launcher, target: Tensor, source: Tensor, scale: float = 1.0) -> None:
    """The shapes are equal."""
    if source.dtype == torch.float8_e8m0fnu:  # Triton has no such type
        source = source.view(torch.uint8)
    if target.numel():
        *batch, rows, cols = _arrange(target.shape, target.stride(), source.stride())
        for *operands, counts, shape in _cut(target, source, batch, rows, cols):
            arguments = (*operands, counts, None if scale == 1 else float(scale))
            launcher.launch(blocks.copy_blocks, counts.total, shape, arguments)


def sum_into(launcher: Launcher, target: Tensor, source: Tensor, scale: float) -> None:
    """Sum along each dimension in which the target has size 1, the longest first."""
    if not source.numel():
        return fill(launcher, target, 0.0)
    if source.shape == target.shape:
        return copy(launcher, target, source, scale)
    source = _merge_summed(source, target.shape)
    while source is not target:
        dim = max((dim for dim, size in enumerate(target.shape) if size == 1), key=source.shape.__getitem__)
        shape = (*source.shape[:dim], ceil_div(source.shape[dim], CHUNK_ROWS), *source.shape[dim + 1 :])
        partial = target if shape == target.shape else source.new_empty(shape, dtype=torch.float32)
        _sum_along(launcher, partial, source, dim, float(scale) if partial is target else 1.0)
        source = partial


def _merge_summed(source: Tensor, kept: Sequence[int]) -> Tensor:
    """Neighbouring dimensions take one launch. The last stays apart, to give the blocks their columns."""
    for dim in range(source.dim() - 2):
        size = source.shape[dim] * source.shape[dim + 1]
        adjoin = source.stride(dim) == source.shape[dim + 1] * source.stride(dim + 1)
        if kept[dim] == kept[dim + 1] == 1 and adjoin and size <= MAX_DIMENSION:
            source = source.flatten(dim, dim + 1).unsqueeze(dim)
    return source


def _sum_along(launcher: Launcher, target: Tensor, source: Tensor, dim: int, scale: float) -> None:
    summed = _Axis(source.shape[dim], (target.stride(dim), source.stride(dim)))
    kept = (*source.shape[:dim], 1, *source.shape[dim + 1 :])
    *loops, outer, inner, rows, cols = _arrange(kept, target.stride(), source.stride())
    if summed.size <= min(MOST_MATRICES, rows.size):
        batch = [*loops, outer, _Axis(1, (0, summed.strides[1])), inner]
        for *operands, counts, shape in _cut(target, source, batch, rows, cols):
            launcher.launch(blocks.sum_matrices, counts.total, shape, (*operands, counts, summed.size, scale))
    else:
        for *operands, counts, shape in _cut(target, source, [*loops, outer, inner, rows], summed, cols, CHUNK_ROWS):
            launcher.launch(blocks.sum_rows, counts.total, shape, (*operands, counts, hinted(CHUNK_ROWS), scale))


@functools.lru_cache(maxsize=1024)
def _arrange(shape: Sequence[int], target: Sequence[int], source: Sequence[int]) -> tuple[_Axis, ...]:
    """At least two batch dimensions, the longest last, then rows, then the columns along which the target runs."""
    axes = [_Axis(size, (first, second)) for size, first, second in zip(shape, target, source, strict=True) if size > 1]
    *others, cols = sorted(axes, key=lambda axis: axis.strides, reverse=True) or [_UNIT]
    merged: list[_Axis] = []
    for axis in others:
        span = tuple(axis.size * stride for stride in axis.strides)
        if merged and merged[-1].strides == span and merged[-1].size * axis.size <= MAX_DIMENSION:
            axis = _Axis(merged.pop().size * axis.size, axis.strides)
        merged.append(axis)
    # Rows along which the source runs let a block transpose.
    merged.sort(key=lambda axis: (axis.strides[1] == 1, axis.size))
    return (*[_UNIT] * (3 - len(merged)), *merged, cols)


def _cut(
    target: Tensor, source: Tensor, batch: Sequence[_Axis], rows: _Axis, cols: _Axis, chunk_rows: int = 1
) -> Iterator[tuple[Matrix, Matrix, Blocks, BlockShape]]:
    """The target, the source, the blocks and their shape, for each launch. A kernel walks two batch dimensions.

    A row of the target stands for `chunk_rows` of the source's.
    """
    *loops, outer, inner = batch
    heights = ceil_div(rows.size, chunk_rows), rows.size
    for indices in itertools.product(*(range(loop.size) for loop in loops)):
        operands, wide = [], True
        for side, tensor in enumerate((target, source)):
            if offset := sum(index * loop.strides[side] for index, loop in zip(indices, loops, strict=True)):
                tensor = tensor.as_strided((1,), (1,), tensor.storage_offset() + offset)
            strides = (outer.strides[side], inner.strides[side]), rows.strides[side], cols.strides[side]
            alignment = math.gcd(TMA_ALIGNMENT, tensor.data_ptr())
            fields, vectorised = _fields(tensor.dtype, alignment, heights[side], cols.size, *strides)
            operands.append(Matrix(tensor, *fields))
            wide &= vectorised
        shape = BLOCK if wide else NARROW_BLOCK
        down = heights[0] if chunk_rows > 1 else ceil_div(rows.size, shape.rows)
        across = ceil_div(cols.size, shape.cols)
        counts = Blocks(outer.size * inner.size * down * across, inner.size, down, across)
        yield operands[0], operands[1], counts, shape


@functools.lru_cache(maxsize=1024)
def _fields(
    dtype: torch.dtype, alignment: int, rows: int, cols: int, batch: tuple[int, int], row_stride: int, col_stride: int
) -> tuple[tuple[Any, ...], bool]:
    """Those of a `Matrix` after its base, and whether it moves in the vectors that `BLOCK` needs."""
    view = View(Pointer(0, 0, dtype, alignment), (1, 1), batch, rows, cols, row_stride, col_stride)
    length = view.in_memory_order().cols * dtype.itemsize
    return view.as_fields()[1:], view.alignment == TMA_ALIGNMENT and length % TMA_ALIGNMENT == 0 and dtype.itemsize < 8


ACTIVATION_BLOCK = BlockShape(32, 256, 512)
SUMMING_BLOCK = BlockShape(16, 256, 256)
"""Two of these fit on an SM, so that one loads while the other adds up its warps' sums."""
SUMMING_GATED_BLOCK = BlockShape(8, 256, 256)
SUMMED_ROWS = 128
"""The rows that a CTA sums as it differentiates them, which are a whole number of blocks."""


def differentiate(
    launcher: Launcher,
    target: Tensor | None,
    grad: Tensor | None,
    preact: Tensor,
    activation: str | Gated,
    hidden: Tensor | None = None,
    total: Tensor | None = None,
) -> None:
    """From an activation's gradient to its argument's, in `target`. All are matrices, and None is not wanted.

    The same pass writes the activation to `hidden`, and sums the target's rows for `total`.
    """
    matrices = [preact, grad, target, hidden]
    if not isinstance(activation, Gated) and total is None and preact.stride(1) != 1:
        preact, *_ = matrices = [each if each is None else each.mT for each in matrices]  # type: ignore[assignment]
    rows, width = preact.shape[0], hidden_width(preact.shape[1], activation)
    summing = SUMMING_GATED_BLOCK if isinstance(activation, Gated) else SUMMING_BLOCK
    shape = (ACTIVATION_BLOCK if total is None else summing).fitted(width, preact)
    chunk_rows = shape.rows if total is None else SUMMED_ROWS
    chunks = ceil_div(rows, chunk_rows)
    sums = None if total is None else preact.new_empty((chunks, preact.shape[1]), dtype=torch.float32)
    gating, *config = activation_arguments(activation)
    arguments = (*map(vectors, (*matrices, sums)), rows, hinted(width), hinted(chunk_rows), gating)
    launcher.launch(differentiate_blocks, chunks * ceil_div(width, shape.cols), shape, arguments, *config)
    if total is not None and sums is not None:
        sum_into(launcher, total, sums, 1.0)


STARTS = BlockShape(1, 1024, 256)
OWNERS = BlockShape(1, 2048, 512)


def owners_of_rows(
    launcher: Launcher, like: Tensor, weights: int, bounds: Tensor | None, cumulative: bool, indices: Tensor | None
) -> Tensor:
    """A column with an int32 for each row of `like`, a matrix or slabs. A row in no group has -1."""
    rows, starts = math.prod(like.shape[:-1]), None
    bounds_stride, indices_stride = (0 if each is None else each.stride(0) for each in (bounds, indices))
    sizes = Sizes(bounds, bounds_stride, int(cumulative), like.shape[-2], indices, indices_stride, weights)
    groups = weights if indices is None else len(indices)
    if like.dim() == 2:
        starts = like.new_empty(groups + 1, dtype=torch.int32)
        launcher.launch(find_starts, 1, STARTS, (starts, sizes, groups))
    owners = like.new_empty((rows, 1), dtype=torch.int32)
    launcher.launch(find_owners, ceil_div(rows, OWNERS.cols), OWNERS, (owners, starts, sizes, groups, rows))
    return owners
