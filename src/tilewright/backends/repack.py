"""The launch that copies unaligned operands to scratch memory."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from tilewright.backends.scratch import Scratch
from tilewright.backends.views import View
from tilewright.kernels.arguments import Matrix, PackJob
from tilewright.kernels.pack import pack_operands
from tilewright.problem import ceil_div, round_up
from tilewright.runtime.launch import TMA_ALIGNMENT, Constant, Integer, Launch, Pointer

_WORDS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_CACHE_LINE = 128
_VECTORS = 2048
_WARPS = 16


def packed(view: View, scratch: Scratch) -> View:
    """Where the copy of `view` goes. Long runs start on cache lines, which TMA reads fastest."""
    runs, size = view.in_memory_order(), view.base.dtype.itemsize
    run_bytes = runs.cols * size
    pitch = round_up(run_bytes, _CACHE_LINE if run_bytes > 4 * _CACHE_LINE else TMA_ALIGNMENT) // size
    outer, inner = view.distinct_batch
    area = runs.rows * pitch
    batch_strides = (inner * area if outer > 1 else 0, area if inner > 1 else 0)
    strides = (1, pitch) if view.transposed else (pitch, 1)
    base = scratch.reserve(outer * inner * area, view.base.dtype)
    return View(base, view.batch, batch_strides, view.rows, view.cols, *strides)


def pack_launch(pairs: Sequence[tuple[View, View]], sms: int, awaits: bool) -> Launch:
    """Copy each source to its target."""
    chunks = sum(ceil_div(_vectors(target), _VECTORS) * math.prod(target.distinct_batch) for _, target in pairs)
    arguments = (tuple(_job(*pair) for pair in pairs), Constant(len(pairs)), Constant(_VECTORS), Constant(awaits))
    return Launch(pack_operands, min(sms, chunks), arguments, {"num_warps": _WARPS})


def _vectors(target: View) -> int:
    runs = target.in_memory_order()
    return runs.rows * runs.row_stride * target.base.dtype.itemsize // TMA_ALIGNMENT


def _job(source: View, target: View) -> PackJob:
    """Bits are only moved, so they go in the widest words that the source's alignment allows."""
    runs, size = source.in_memory_order(), source.base.dtype.itemsize
    word = max(math.gcd(source.alignment or size, runs.cols * size, 8), size)
    pitch = target.col_stride if source.transposed else target.row_stride

    def in_words(stride: int) -> Integer:
        return Integer(stride * size // word, 64)

    def retyped(base: Pointer, alignment: int) -> Pointer:
        return Pointer(base.buffer, base.offset, _WORDS[word], alignment)

    col_stride = None if source.alignment else in_words(runs.col_stride)
    strides = (*map(in_words, runs.batch_strides), in_words(runs.row_stride), col_stride)
    matrix = Matrix(retyped(runs.base, word), runs.rows, runs.cols * size // word, *strides)
    outer, inner = source.distinct_batch
    return PackJob(matrix, retyped(target.base, TMA_ALIGNMENT), pitch * size // TMA_ALIGNMENT, outer * inner, inner)
