"""The launch that copies unaligned operands to scratch memory."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tilewright.backends.scratch import Scratch
from tilewright.backends.views import CACHE_LINE, View
from tilewright.kernels.arguments import Matrix, PackJob
from tilewright.kernels.pack import VECTOR_BYTES, pack_operands
from tilewright.problem import ceil_div, round_up
from tilewright.runtime.launch import TMA_ALIGNMENT, Constant, Launch

_FEWEST_ELEMENTS = 2048
_WARPS = 32


def packed(view: View, scratch: Scratch) -> View:
    """Where the copy of `view` goes. Long runs start on cache lines, which TMA reads fastest."""
    runs, size = view.in_memory_order(), view.base.dtype.itemsize
    run_bytes = runs.cols * size
    pitch = round_up(run_bytes, CACHE_LINE if run_bytes > CACHE_LINE else TMA_ALIGNMENT) // size
    outer, inner = view.distinct_batch
    area = runs.rows * pitch
    batch_strides = (inner * area if outer > 1 else 0, area if inner > 1 else 0)
    strides = (1, pitch) if view.transposed else (pitch, 1)
    base = scratch.reserve(outer * inner * area, view.base.dtype)
    return View(base, view.batch, batch_strides, view.rows, view.cols, *strides)


def pack_launch(pairs: Sequence[tuple[View, View]], sms: int, awaits: bool) -> Launch:
    """Copy each source to its target."""
    largest = max(source.rows * source.cols * math.prod(source.distinct_batch) for source, _ in pairs)
    arguments = (tuple(_job(*pair) for pair in pairs), Constant(len(pairs)), Constant(awaits))
    return Launch(pack_operands, min(sms, ceil_div(largest, _FEWEST_ELEMENTS)), arguments, {"num_warps": _WARPS})


def _job(source: View, target: View) -> PackJob:
    pitch = (target.col_stride if source.transposed else target.row_stride) * source.base.dtype.itemsize
    outer, inner = source.distinct_batch
    batches = (outer * inner, inner) if outer * inner > 1 else (None, None)
    return PackJob(Matrix(*source.in_memory_order().as_fields()), target.base, pitch // VECTOR_BYTES.value, *batches)
