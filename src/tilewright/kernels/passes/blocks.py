"""The auxiliary kernels that fill, copy and sum matrices, differentiate activations, and find each row's weight.

Sums are in fp32, in an order that no count of CTAs changes.
"""

import triton
import triton.language as tl

from tilewright.kernels.activations import gated_value_and_slopes, value_and_slope
from tilewright.kernels.epilogue import deinterleave
from tilewright.kernels.matrices import Block, addresses, inside, load_block, narrow, offsets, store_block, widen
from tilewright.kernels.pdl import pdl_wait
from tilewright.kernels.prepare import read_bound, read_ranges, read_weights
from tilewright.kernels.tiles import search


@triton.jit
def locate(matrix, rows, cols):
    """The addresses in a `Strided` of a column of row numbers and a row of column numbers."""
    return matrix.base + offsets(rows, matrix.row_stride) + offsets(cols, matrix.col_stride)


@triton.jit
def load_wide(matrix, rows, cols, mask):
    return widen(tl.load(locate(matrix, rows, cols), mask, other=0.0))


@triton.jit
def store_narrow(matrix, rows, cols, values, mask):
    tl.store(locate(matrix, rows, cols), narrow(values, matrix.base.dtype.element_ty), mask)


@triton.jit
def locate_slots(matrix, slots, top_k):
    """The addresses of slots in a matrix with a row for each token. A division costs several times more in 64 bits."""
    slots, top_k = slots.to(tl.uint32), top_k.to(tl.uint32)
    return locate(matrix, slots // top_k, slots % top_k)


@triton.jit
def block_at(unit, blocks, height, CONFIG: tl.constexpr):
    """The block with this number. Blocks begin `height` rows apart."""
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
    """Convert e8m0 bytes to fp32. The byte 0 is a subnormal there, and 255 is NaN."""
    bits = exponents.to(tl.int32) << 23
    return tl.where((exponents == 0) | (exponents == 255), bits | 1 << 22, bits).to(tl.float32, bitcast=True)


@triton.jit
def copy_blocks(target, source, blocks, scale, CONFIG: tl.constexpr):
    """Copy, convert and scale. With one dtype and no `scale`, the bits are copied as they are."""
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
    """Sum each `chunk_rows` of the source's rows, which is a whole number of blocks, into one row of the target."""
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


@triton.jit
def columns_from(first, preact, CONFIG: tl.constexpr):
    """A block's column numbers.

    Beside interleaved pairs a thread takes the columns of its own pairs, so that nothing passes between threads.
    """
    cols = first + tl.arange(0, CONFIG.cols)[None, :]
    if CONFIG.interleaved:
        PAIRS_IN_VECTOR: tl.constexpr = 64 // preact.base.dtype.element_ty.primitive_bitwidth
        cols = tl.max_contiguous(cols, [1, PAIRS_IN_VECTOR])
    return cols


@triton.jit
def recompute(preact, rows, first, mask, width, gating, CONFIG: tl.constexpr):
    """A block of the activation, then its slopes: one, or by the gate and by the up value."""
    cols = first + tl.arange(0, CONFIG.cols)[None, :]
    if CONFIG.interleaved:
        pairs = 2 * first + tl.arange(0, 2 * CONFIG.cols)[None, :]
        gate, up = deinterleave(load_wide(preact, rows, pairs, mask & (pairs < 2 * width)))
        result = gated_value_and_slopes(gate, up, gating, CONFIG)
    elif CONFIG.gated:
        gate = load_wide(preact, rows, cols, mask & (cols < width))
        up = load_wide(preact, rows, width + cols, mask & (cols < width))
        result = gated_value_and_slopes(gate, up, gating, CONFIG)
    else:
        result = value_and_slope(load_wide(preact, rows, cols, mask & (cols < width)), CONFIG)
    return result


@triton.jit
def store_grad_preact(target, rows, first, mask, width, grad, recomputed, CONFIG: tl.constexpr):
    if CONFIG.interleaved:
        pairs = 2 * first + tl.arange(0, 2 * CONFIG.cols)[None, :]
        both = tl.interleave(grad * recomputed[1], grad * recomputed[2])
        store_narrow(target, rows, pairs, both, mask & (pairs < 2 * width))
    else:
        cols = first + tl.arange(0, CONFIG.cols)[None, :]
        store_narrow(target, rows, cols, grad * recomputed[1], mask & (cols < width))
        if CONFIG.gated:
            store_narrow(target, rows, width + cols, grad * recomputed[2], mask & (cols < width))


@triton.jit
def differentiate_blocks(preact, grad, target, hidden, sums, height, width, chunk_rows, gating, CONFIG: tl.constexpr):
    """Turn the gradient of an activation into that of its argument, in `target`. `width` is that of `grad`.

    `hidden` gets the activation itself. Each row of `sums` gets the sum of `chunk_rows` of the target's. All but
    `preact` may be absent.
    """
    if CONFIG.awaits_previous:
        pdl_wait()
    across = tl.cdiv(width.to(tl.int64), CONFIG.cols)
    for unit in range(tl.program_id(0), tl.cdiv(height, chunk_rows) * across, tl.num_programs(0)):
        chunk, first = unit // across, (unit % across).to(tl.int32) * CONFIG.cols
        cols, top = columns_from(first, preact, CONFIG), chunk * chunk_rows
        gates = tl.full([CONFIG.rows, CONFIG.cols], 0, tl.float32)
        ups = tl.full([CONFIG.rows, CONFIG.cols], 0, tl.float32)
        for below in tl.range(0, tl.minimum(height - top, chunk_rows).to(tl.int32), CONFIG.rows, num_stages=1):
            rows = top + below + tl.arange(0, CONFIG.rows)[:, None]
            exists = rows < height
            if grad.base is not None:
                values = load_wide(grad, rows, cols, exists & (cols < width))
            recomputed = recompute(preact, rows, first, exists, width, gating, CONFIG)
            if grad.base is not None:
                store_grad_preact(target, rows, first, exists, width, values, recomputed, CONFIG)
            if sums.base is not None:
                gates += values * recomputed[1]
                if CONFIG.gated:
                    ups += values * recomputed[2]
            if hidden.base is not None:
                store_narrow(hidden, rows, cols, recomputed[0], exists & (cols < width))
        if sums.base is not None:
            of_gates, line = tl.sum(gates, 0, keep_dims=True), chunk + tl.arange(0, 1)[:, None]
            totals = (of_gates, of_gates, tl.sum(ups, 0, keep_dims=True))
            store_grad_preact(sums, line, first, line >= 0, width, 1.0, totals, CONFIG)


@triton.jit
def find_starts(starts, sizes, groups, CONFIG: tl.constexpr):
    """Write where each group begins, then where the last one ends. It takes one CTA."""
    if CONFIG.awaits_previous:
        pdl_wait()
    count = groups.to(tl.int32)
    earliest = tl.cast(0, tl.int32)
    for first in range(0, count + 1, CONFIG.cols):
        group = first + tl.arange(0, CONFIG.cols)
        start = read_ranges(sizes, group, count, earliest)[0]
        tl.store(starts + group, start, group <= count)
        earliest = tl.max(start, 0)


@triton.jit
def find_owners(owners, starts, sizes, groups, rows, CONFIG: tl.constexpr):
    """Write which weight each row of a grouped product met, or -1. With no `starts`, each group has a slab.

    The sizes are clamped by the code that the product uses.
    """
    if CONFIG.awaits_previous:
        pdl_wait()
    count = groups.to(tl.int32)
    for block in range(tl.program_id(0), tl.cdiv(rows, CONFIG.cols).to(tl.int32), tl.num_programs(0)):
        row = block * CONFIG.cols + tl.arange(0, CONFIG.cols)
        if starts is not None:
            weight = read_weights(sizes, search(starts, count + 1, row), count)
        else:
            height = sizes.extent.to(tl.int32)
            weight = read_weights(sizes, row // height, count)
            if sizes.bounds is not None:
                weight = tl.where(row % height < read_bound(sizes, row // height, count), weight, -1)
        tl.store(owners + row, weight, row < rows)
