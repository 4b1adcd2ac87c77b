"""Where the copies of unaligned operands go, and which CTAs make them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from tilewright.kernels.arguments import Matrix, PackJob
from tilewright.kernels.pack import BLOCK_ROWS, BLOCK_VECTORS, VECTOR_BYTES, VECTORS_AT_ONCE
from tilewright.lowering.scratch import Scratch
from tilewright.lowering.views import View
from tilewright.runtime.launch import Integer
from tilewright.spec.problem import CACHE_LINE, MAX_DIMENSION, SCALE_BLOCK, TMA_ALIGNMENT, ceil_div, round_up


class Copies(NamedTuple):
    jobs: tuple[PackJob, ...]
    transposes: tuple[bool, ...]
    ctas: int


def place_copy(view: View, scratch: Scratch, padded_groups: int | None) -> View:
    """Where the copy of `view` goes. Long runs start on cache lines, which TMA reads fastest."""
    if padded_groups is not None:
        depth = (view.cols // SCALE_BLOCK + min(padded_groups, view.cols) + 1) * SCALE_BLOCK
        return View(scratch.reserve(view.rows * depth, view.base.dtype), (1, 1), (0, 0), view.rows, depth, depth, 1)
    transposed = _runs_down(view)
    runs, size = view.transpose() if transposed else view, view.base.dtype.itemsize
    run_bytes = runs.cols * size
    pitch = round_up(run_bytes, CACHE_LINE if run_bytes > CACHE_LINE else TMA_ALIGNMENT) // size
    outer, inner = (1, 1) if view.ragged else view.distinct_batch
    area = runs.rows * pitch
    batch_strides = (inner * area if outer > 1 else 0, area if inner > 1 else 0)
    strides = (1, pitch) if transposed else (pitch, 1)
    base = scratch.reserve(outer * inner * area, view.base.dtype)
    return View(base, view.batch, batch_strides, view.rows, view.cols, *strides, view.ragged, view.ragged == "cols")


def share_out(pairs: Sequence[tuple[View, View]], ctas: int) -> Copies:
    """Copy each source to its target, on a share of the CTAs that follows its size."""
    pairs = [
        (source.transpose(), target.transpose()) if _runs_down(source) else (source, target) for source, target in pairs
    ]
    transposes = tuple(source.transposed for source, _ in pairs)
    sizes = [_vectors(target, in_blocks) for (_, target), in_blocks in zip(pairs, transposes, strict=True)]
    # Each copy may round its CTAs up by one.
    stretch = round_up(ceil_div(sum(sizes), max(ctas - len(pairs) + 1, 1)), VECTORS_AT_ONCE.value)
    ends = list(accumulate((ceil_div(size, stretch) for size in sizes), initial=0))
    jobs = tuple(_job(*pair, min(first, ctas - 1), stretch) for pair, first in zip(pairs, ends, strict=False))
    return Copies(jobs, transposes, min(ends[-1], ctas))


def padding_job(source: View, target: View) -> PackJob:
    return PackJob(Matrix(*source.as_fields()), target.base, _pitch(target), None, None, None, None, None)


def _vectors(target: View, in_blocks: bool) -> int:
    rows, pitch = target.rows, _pitch(target)
    if in_blocks:
        rows, pitch = round_up(rows, BLOCK_ROWS.value), round_up(pitch, BLOCK_VECTORS.value)
    return rows * pitch * math.prod(target.distinct_batch)


def _runs_down(source: View) -> bool:
    """A copy keeps the order of its source, unless groups would then begin inside its runs, or it has 8 bits."""
    if source.base.dtype.itemsize == 1:
        return False
    return source.ragged == "cols" if source.ragged else source.transposed


def _pitch(target: View) -> int:
    """In vectors."""
    return target.row_stride * target.base.dtype.itemsize // VECTOR_BYTES.value


def _as_one_matrix(source: View) -> View:
    """Matrices that lie end to end are copied as one, which takes less arithmetic."""
    (outer, inner), area = source.distinct_batch, source.rows * source.row_stride
    end_to_end = source.batch_strides == (inner * area * (outer > 1), area * (inner > 1))
    if source.members or not end_to_end or not 1 < outer * inner <= MAX_DIMENSION // source.rows or source.rows == 1:
        return source
    return source._replace(batch=(1, 1), batch_strides=(0, 0), rows=outer * inner * source.rows)


def _job(source: View, target: View, first_cta: int, stretch: int) -> PackJob:
    source = _as_one_matrix(source)
    outer, inner = source.distinct_batch
    starts = source.members.starts if source.members else None
    batches, inner_batches = (outer * inner, inner) if outer * inner > 1 or starts else (None, None)
    matrix = Matrix(*source._replace(ragged=None).as_fields())
    return PackJob(matrix, target.base, _pitch(target), first_cta, Integer(stretch, 64), batches, inner_batches, starts)
