"""Copy operands to scratch memory whose rows TMA can address. None is transposed.

A copy is treated as one long line of items, of which each CTA takes an equal stretch; so short rows keep the
threads as busy as long ones. An item is an 8-byte word, or one element if the source's rows have gaps.
"""

import triton
import triton.language as tl

from tilewright.kernels.dependent_launch import await_previous_kernel
from tilewright.kernels.matrices import Block, load_block
from tilewright.kernels.unaligned import load_words

ITEMS_AT_ONCE = tl.constexpr(8192)
GRAIN = tl.constexpr(64)  # a stretch starts on a cache line


@triton.jit
def pack_matrix(job):
    ELEMENTS: tl.constexpr = job.target.dtype.element_ty.primitive_bitwidth // (
        job.source.base.dtype.element_ty.primitive_bitwidth
    )
    items = job.source.rows.to(tl.int64) * job.pitch
    if job.batches is not None:
        items *= job.batches
    stretch = tl.cdiv(items, GRAIN * tl.num_programs(0)) * GRAIN
    begin = stretch * tl.program_id(0)
    end = tl.minimum(begin + stretch, items)
    for first in range(begin, end, ITEMS_AT_ONCE):
        ahead = tl.arange(0, ITEMS_AT_ONCE)
        mine = ahead < tl.minimum(end - first, ITEMS_AT_ONCE).to(tl.int32)
        along = (first % job.pitch).to(tl.uint32) + ahead.to(tl.uint32)
        rows = first // job.pitch + along // job.pitch.to(tl.uint32)
        cols = (along % job.pitch.to(tl.uint32)).to(tl.int32) * ELEMENTS
        if job.batches is None:
            outer, inner = tl.cast(0, tl.int32), tl.cast(0, tl.int32)
        else:
            batch = rows // job.source.rows
            outer, inner, rows = batch // job.inner_batches, batch % job.inner_batches, rows % job.source.rows
        block = Block(outer, inner, tl.where(mine, rows, job.source.rows), cols)
        values = load_words(job.source, block) if job.source.col_stride is None else load_block(job.source, block)
        tl.store(job.target + first + ahead, values, mine)


@triton.jit
def pack_operands(jobs, JOBS: tl.constexpr, AWAITS_PREVIOUS: tl.constexpr):
    if AWAITS_PREVIOUS:
        await_previous_kernel()
    for index in tl.static_range(JOBS):
        pack_matrix(jobs[index])
