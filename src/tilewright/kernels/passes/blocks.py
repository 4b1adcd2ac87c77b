"""Fill, copy and sum batches of matrices, block by block. Sums are in fp32, in an order that no CTA count changes."""

import triton
import triton.language as tl

from tilewright.kernels.dependent_launch import pdl_wait
from tilewright.kernels.matrices import Block, addresses, inside, load_block, store_block, widen


@triton.jit
def block_at(unit, blocks, height, CONFIG: tl.constexpr):
    """Blocks begin `height` rows apart."""
    strip = unit // blocks.across
    matrix = strip // blocks.down
    outer, inner = (matrix // blocks.inner).to(tl.int32), (matrix % blocks.inner).to(tl.int32)
    row, col = (strip % blocks.down).to(tl.int32) * height, (unit % blocks.across).to(tl.int32) * CONFIG.cols
    rows, cols = tl.arange(0, CONFIG.rows)[:, None], tl.arange(0, CONFIG.cols)[None, :]
    return Block(outer, inner, tl.cast(0, tl.int32), row, col, rows, cols)


@triton.jit
def fill_blocks(target, blocks, value, CONFIG: tl.constexpr):
    if CONFIG.awaits_previous:
        pdl_wait()
    for unit in range(tl.program_id(0), blocks.total, tl.num_programs(0)):
        block = block_at(unit, blocks, CONFIG.rows, CONFIG)
        store_block(target, block, tl.full([CONFIG.rows, CONFIG.cols], value, tl.float32))


@triton.jit
def power_of_two(exponents):
    """From e8m0 bytes to fp32. The byte 0 is a subnormal there, and 255 is NaN."""
    bits = exponents.to(tl.int32) << 23
    return tl.where((exponents == 0) | (exponents == 255), bits | 1 << 22, bits).to(tl.float32, bitcast=True)


@triton.jit
def copy_blocks(target, source, blocks, scale, CONFIG: tl.constexpr):
    """With one dtype and no `scale`, the bits are copied as they are."""
    if CONFIG.awaits_previous:
        pdl_wait()
    for unit in range(tl.program_id(0), blocks.total, tl.num_programs(0)):
        block = block_at(unit, blocks, CONFIG.rows, CONFIG)
        values = tl.load(addresses(source, block), inside(source, block))
        if scale is not None:
            store_block(target, block, widen(values) * scale)
        elif values.dtype == target.base.dtype.element_ty:
            tl.store(addresses(target, block), values, inside(target, block))
        elif values.dtype == tl.uint8:
            store_block(target, block, power_of_two(values))
        else:
            store_block(target, block, widen(values))


@triton.jit
def sum_matrices(target, source, blocks, count, scale, CONFIG: tl.constexpr):
    """Sum along the outer batch dimension, which has `count` matrices."""
    if CONFIG.awaits_previous:
        pdl_wait()
    for unit in range(tl.program_id(0), blocks.total, tl.num_programs(0)):
        block = block_at(unit, blocks, CONFIG.rows, CONFIG)
        total = tl.full([CONFIG.rows, CONFIG.cols], 0, tl.float32)
        for index in range(count):
            outer = tl.cast(index, tl.int32)
            term = Block(outer, block.inner, block.stop, block.row, block.col, block.rows, block.cols)
            total += widen(load_block(source, term))
        store_block(target, block, total * scale)


@triton.jit
def sum_rows(target, source, blocks, chunk_rows, scale, CONFIG: tl.constexpr):
    """Each row of the target is the sum of `chunk_rows` of the source's, which is a whole number of blocks."""
    if CONFIG.awaits_previous:
        pdl_wait()
    for unit in range(tl.program_id(0), blocks.total, tl.num_programs(0)):
        block = block_at(unit, blocks, 1, CONFIG)
        top = block.row * chunk_rows
        total = tl.full([CONFIG.rows, CONFIG.cols], 0, tl.float32)
        for below in range(0, tl.minimum(source.rows - top, chunk_rows).to(tl.int32), CONFIG.rows):
            term = Block(block.outer, block.inner, block.stop, top + below, block.col, block.rows, block.cols)
            total += widen(load_block(source, term))
        line = Block(block.outer, block.inner, block.stop, block.row, block.col, tl.arange(0, 1)[:, None], block.cols)
        store_block(target, line, tl.sum(total, 0, keep_dims=True) * scale)
