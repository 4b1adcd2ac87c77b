"""The launch that copies unaligned operands to scratch memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate

from tilewright.backends.scratch import Scratch
from tilewright.backends.views import CACHE_LINE, View
from tilewright.kernels.arguments import Matrix, PackJob
from tilewright.kernels.pack import VECTOR_BYTES, pack_operands
from tilewright.problem import Device, ceil_div, round_up
from tilewright.runtime.launch import TMA_ALIGNMENT, Constant, Integer, Launch

_GRAIN = 64  # vectors
_THREADS = 1024


def place_copy(view: View, scratch: Scratch) -> View:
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


def pack_launch(pairs: Sequence[tuple[View, View]], device: Device, sms: int) -> Launch:
    """Copy each source to its target, on a share of the SMs that follows its size."""
    sizes = [_pitch(*pair) * pair[0].in_memory_order().rows * math.prod(pair[0].distinct_batch) for pair in pairs]
    # Each copy may round its CTAs up by one.
    stretch = round_up(ceil_div(sum(sizes), max(sms - len(pairs) + 1, 1)), _GRAIN)
    ends = list(accumulate((ceil_div(size, stretch) for size in sizes), initial=0))
    jobs = tuple(_job(*pair, min(first, sms - 1), stretch) for pair, first in zip(pairs, ends, strict=False))
    return Launch(
        pack_operands,
        min(ends[-1], sms),
        (jobs, Constant(len(jobs)), Constant(device.has_dependent_launch)),
        {"num_warps": _THREADS // device.warp_size},
    )


def _pitch(source: View, target: View) -> int:
    """Of the target, in vectors."""
    pitch = target.col_stride if source.transposed else target.row_stride
    return pitch * target.base.dtype.itemsize // VECTOR_BYTES.value


def _job(source: View, target: View, first_cta: int, stretch: int) -> PackJob:
    outer, inner = source.distinct_batch
    batches = (outer * inner, inner) if outer * inner > 1 else (None, None)
    matrix = Matrix(*source.in_memory_order().as_fields())
    return PackJob(matrix, target.base, _pitch(source, target), first_cta, Integer(stretch, 64), *batches)
