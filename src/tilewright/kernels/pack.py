"""Copy operands to scratch memory whose rows start on cache lines.

A copy is treated as one long line of vectors, of which each of its CTAs takes an equal stretch; so short rows
keep the threads as busy as long ones. The copies have CTAs of their own, unless there are too few.
"""

import triton
import triton.language as tl

from tilewright.kernels.dependent_launch import pdl_wait
from tilewright.kernels.matrices import Block, addresses, inside, load_block
from tilewright.kernels.tiles import PADDED_STEP, START, STEPS_BEFORE, STOP, column, look_up, search

VECTOR_BYTES = tl.constexpr(16)
VECTORS_AT_ONCE = tl.constexpr(2048)
BLOCK_ROWS = tl.constexpr(128)
BLOCK_VECTORS = tl.constexpr(16)
PADDED_ROWS = tl.constexpr(64)
FP8_NAN = tl.constexpr(0x7F)  # in e4m3fn and in e5m2


@triton.jit
def find_rows(job, top, below, col, elements):
    """The source of the rows so far below the target's row `top`. Dividing each in 64 bits would outlast the copy."""
    zero = tl.cast(0, tl.int32)
    if job.starts is not None:
        rows = top + below.to(tl.int64)
        block = Block(search(job.starts, job.batches, rows), zero, zero, zero, col, rows, elements)
    elif job.batches is None:
        block = Block(zero, zero, zero, top, col, below, elements)
    else:
        height, inner_batches = job.source.rows.to(tl.uint32), job.inner_batches.to(tl.uint32)
        rows = (top % job.source.rows).to(tl.uint32) + below
        batch = (top // job.source.rows).to(tl.uint32) + rows // height
        outer, inner = (batch // inner_batches).to(tl.int32), (batch % inner_batches).to(tl.int32)
        block = Block(outer, inner, zero, zero, col, rows % height, elements)
    return block


@triton.jit
def pack_matrix(job, place):
    ELEMENTS: tl.constexpr = 8 * VECTOR_BYTES // job.target.dtype.element_ty.primitive_bitwidth
    vectors = job.source.rows.to(tl.int64) * job.pitch
    if job.batches is not None and job.starts is None:
        vectors *= job.batches
    begin = (place - job.first_cta).to(tl.int64) * job.stretch
    end = tl.where(begin < 0, begin, tl.minimum(begin + job.stretch, vectors))
    for first in range(begin, end, VECTORS_AT_ONCE):
        ahead = tl.arange(0, VECTORS_AT_ONCE)[:, None]
        elements = tl.arange(0, ELEMENTS)[None, :]
        along = (first % job.pitch).to(tl.uint32) + ahead.to(tl.uint32)
        below = along // job.pitch.to(tl.uint32)
        col = (along % job.pitch.to(tl.uint32)).to(tl.int32) * ELEMENTS
        top = first // job.pitch
        if job.source.members is not None:  # a vector past the end must not look up a member past the last
            below = tl.minimum(below, tl.minimum((vectors - 1) // job.pitch - top, VECTORS_AT_ONCE).to(tl.uint32))
        block = find_rows(job, top, below, col, elements)
        mine = ahead < tl.minimum(end - first, VECTORS_AT_ONCE).to(tl.int32)
        # The padding of a row is left as it comes: the product never reads it.
        wanted = mine & (elements < job.source.cols - col)
        values = tl.load(addresses(job.source, block), wanted, eviction_policy="evict_first")  # L2 is for the copy
        tl.store(job.target + first * ELEMENTS + ahead * ELEMENTS + elements, values, mine)


@triton.jit
def transpose_matrix(job, place):
    """For matrices whose memory runs down their columns. A CTA takes the blocks that begin in its stretch."""
    ELEMENTS: tl.constexpr = 8 * VECTOR_BYTES // job.target.dtype.element_ty.primitive_bitwidth
    AREA: tl.constexpr = BLOCK_ROWS * BLOCK_VECTORS
    across = tl.cdiv(job.pitch, BLOCK_VECTORS)
    in_matrix = ((job.source.rows - 1) // BLOCK_ROWS + 1).to(tl.int64) * across
    BATCHED: tl.constexpr = job.batches is not None and job.starts is None
    blocks = in_matrix * job.batches if BATCHED else in_matrix
    begin = (place - job.first_cta).to(tl.int64) * job.stretch
    end = tl.where(begin < 0, begin, begin + job.stretch)
    for number in range(tl.cdiv(begin, AREA), tl.minimum(tl.cdiv(end, AREA), blocks)):
        zero = tl.cast(0, tl.int32)
        rows = tl.cast((number % in_matrix if BATCHED else number) // across, tl.int32) * BLOCK_ROWS + tl.arange(
            0, BLOCK_ROWS
        )
        cols = tl.cast(number % across, tl.int32) * (BLOCK_VECTORS * ELEMENTS) + tl.arange(0, BLOCK_VECTORS * ELEMENTS)
        target = job.target
        if BATCHED:
            batch = tl.cast(number // in_matrix, tl.int32)
            outer, inner = batch // job.inner_batches, batch % job.inner_batches
            target += batch.to(tl.int64) * job.source.rows * job.pitch * ELEMENTS
        else:
            outer, inner = zero if job.starts is None else search(job.starts, job.batches, rows)[None, :], zero
        block = Block(outer, inner, zero, zero, zero, rows[None, :], cols[:, None])
        values = tl.load(addresses(job.source, block), inside(job.source, block))
        pointers = target + (rows.to(tl.int64) * job.pitch * ELEMENTS)[:, None] + cols[None, :]
        tl.store(pointers, values.T, (rows < job.source.rows)[:, None] & (cols < job.pitch * ELEMENTS)[None, :])


@triton.jit
def pad_matrix(job, table, scale_blocks):
    """Each group of the source's columns begins a step of the target, and zeros fill its last one.

    Sizes that need more than `scale_blocks` are not those that the scales were made for. The copy is then all NaN.
    """
    down = tl.cdiv(job.source.rows, PADDED_ROWS)
    steps = look_up(table, STEPS_BEFORE, table.groups)
    blocks = steps.to(tl.int64) * down
    for number in range(tl.program_id(0), blocks, tl.num_programs(0)):
        step, row = tl.cast(number // down, tl.int32), tl.cast(number % down, tl.int32) * PADDED_ROWS
        group = search(column(table, STEPS_BEFORE), table.groups, step)
        col = look_up(table, START, group) + (step - look_up(table, STEPS_BEFORE, group)) * PADDED_STEP
        rows, cols = tl.arange(0, PADDED_ROWS)[:, None], tl.arange(0, PADDED_STEP)[None, :]
        block = Block(group, group * 0, look_up(table, STOP, group), row, col, rows, cols)
        pointers = job.target + (row + rows).to(tl.int64) * job.pitch * VECTOR_BYTES + step * PADDED_STEP + cols
        values = load_block(job.source, block)
        if scale_blocks is not None:
            poisoned = tl.where(steps > scale_blocks, FP8_NAN, values.to(tl.uint8, bitcast=True)).to(tl.uint8)
            values = poisoned.to(values.dtype, bitcast=True)
        tl.store(pointers, values, rows < job.source.rows - row)


@triton.jit
def pad_groups(copies, table, scale_blocks, CONFIG: tl.constexpr):
    """For 8-bit operands whose groups cut K. Tensor cores need K to run through memory, and TMA its boxes aligned."""
    if CONFIG.awaits_previous:
        pdl_wait()
    COPIES: tl.constexpr = CONFIG.copies
    for index in tl.static_range(COPIES):
        pad_matrix(copies[index], table, scale_blocks)
