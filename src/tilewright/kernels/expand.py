"""The kernels ahead of a product with a quantised weight: they expand a part of it, or reorder the tokens' columns."""

import triton
import triton.language as tl

from tilewright.kernels.decode import decode, load_codes, load_scales
from tilewright.kernels.matrices import Block, across, addresses, batch_offset, inside
from tilewright.kernels.pdl import pdl_wait


@triton.jit
def stored_order(order, place, col, COLS: tl.constexpr):
    """The matrix's column for each stored one from `col` on. Past the end it is -1."""
    cols = col + tl.arange(0, COLS)[None, :]
    return tl.load(order.base + batch_offset(order, place) + across(order, place, cols), cols < order.cols, other=-1)


@triton.jit
def expand(weight, target, region, CONFIG: tl.constexpr):
    """Write the values of a `Region` of a weight to `target`, which lies as the weight is stored."""
    CODING: tl.constexpr = CONFIG.coding
    LINES: tl.constexpr = CONFIG.lines
    COLS: tl.constexpr = CONFIG.cols
    if CONFIG.awaits_previous:
        pdl_wait()
    zero = tl.cast(0, tl.int32)
    blocks_down = tl.cdiv(target.rows, LINES)
    for number in range(tl.program_id(0), region.matrices * blocks_down * region.blocks_across, tl.num_programs(0)):
        strip = tl.cast(number // region.blocks_across, tl.int32)
        col = (region.first_block + tl.cast(number % region.blocks_across, tl.int32)) * COLS
        matrix, top = strip // blocks_down, strip % blocks_down * LINES
        source = Block(zero, region.first_matrix + matrix, zero, zero, zero, zero, zero)
        lines = region.first_line + top + tl.arange(0, LINES)
        codes = load_codes(weight, source, lines, col, COLS, CODING)
        scales = load_scales(weight, source, lines, col, COLS, CODING)
        values = decode(codes, scales, target.base.dtype.element_ty, CODING)

        if not CODING.ordered:
            cols = col + tl.arange(0, COLS)[None, :] - region.first_col
        else:
            cols = stored_order(weight.k_order, source, col, COLS) - region.first_col
        block = Block(zero, matrix, zero, top, zero, tl.arange(0, LINES)[:, None], cols)
        tl.store(addresses(target, block), values, inside(target, block) & (cols >= 0))


@triton.jit
def reorder(source, order, target, CONFIG: tl.constexpr):
    """Copy a matrix of tokens, so that its columns lie as those of a weight with a `k_order` are stored."""
    ROWS: tl.constexpr = CONFIG.lines
    COLS: tl.constexpr = CONFIG.cols
    if CONFIG.awaits_previous:
        pdl_wait()
    zero = tl.cast(0, tl.int32)
    blocks_across = tl.cdiv(target.cols, COLS)
    for number in range(tl.program_id(0), tl.cdiv(target.rows, ROWS).to(tl.int64) * blocks_across, tl.num_programs(0)):
        row, col = tl.cast(number // blocks_across, tl.int32) * ROWS, tl.cast(number % blocks_across, tl.int32) * COLS
        block = Block(zero, zero, zero, row, col, tl.arange(0, ROWS)[:, None], tl.arange(0, COLS)[None, :])
        picked = Block(zero, zero, zero, row, zero, block.rows, stored_order(order, block, col, COLS))
        values = tl.load(addresses(source, picked), inside(source, picked) & (picked.cols >= 0), other=0.0)
        tl.store(addresses(target, block), values, inside(target, block))
