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


def pack_launch(pairs: Sequence[tuple[View, View]], device: Device, sms: int) -> Launch:
    """Copy each source to its target, on a share of the SMs that follows its size."""
    pairs = [
        (source.transpose(), target.transpose()) if _runs_down(source) else (source, target) for source, target in pairs
    ]
    sizes = [_pitch(target) * target.rows * math.prod(target.distinct_batch) for _, target in pairs]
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


def _runs_down(source: View) -> bool:
    """A copy keeps the order of its source, unless groups would then begin inside its runs."""
    return source.ragged == "cols" if source.ragged else source.transposed


def _pitch(target: View) -> int:
    """In vectors."""
    return target.row_stride * target.base.dtype.itemsize // VECTOR_BYTES.value


def _job(source: View, target: View, first_cta: int, stretch: int) -> PackJob:
    outer, inner = source.distinct_batch
    starts = source.members.starts if source.members else None
    batches, inner_batches = (outer * inner, inner) if outer * inner > 1 or starts else (None, None)
    matrix = Matrix(*source._replace(ragged=None).as_fields())
    return PackJob(matrix, target.base, _pitch(target), first_cta, Integer(stretch, 64), batches, inner_batches, starts)
