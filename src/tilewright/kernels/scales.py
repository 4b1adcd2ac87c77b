"""The scales of 8-bit operands. Those that change along K are applied by the mainloop, and the others after it.

Either way a sum is multiplied by the product of its two scales, so that it gets the same bits in every kernel.
"""

import triton
import triton.language as tl

from tilewright.kernels.matrices import across, batch_offset, down, extent, load_row


@triton.jit
def block_scale_addresses(scale, unit, first, ahead, step, CONFIG: tl.constexpr):
    """For one step of the operand's lines that lie so far `ahead` of `first`.

    Those past the end take the last scale. Their results are dropped, and masks would take registers.
    """
    matrix = scale.matrix
    if CONFIG.padded_depth:  # the sizes on the device may ask for more blocks than there are
        step += unit.k // CONFIG.tile_k
    lines = (first + tl.minimum(ahead, matrix.rows - 1 - first)) >> scale.shift
    corner = matrix.base + batch_offset(matrix, unit) + across(matrix, unit, tl.minimum(step, matrix.cols - 1))
    return corner + down(matrix, unit, lines)


@triton.jit
def panel_scale_addresses(scale, unit, ahead, step, PANEL: tl.constexpr, CONFIG: tl.constexpr):
    """B's scales are one matrix, though its gates and ups may be two."""
    first = unit.col * (2 if CONFIG.interleaved else 1)
    if CONFIG.gated and PANEL == 1:
        first += scale.matrix.rows // 2
    return block_scale_addresses(scale, unit, first, ahead + CONFIG.panels[PANEL].offset, step, CONFIG)


@triton.constexpr_function
def scales_across(config, panel):
    return config.panels[panel].width if config.block_scales == "column" else 1


@triton.jit
def has_product(block, CONFIG: tl.constexpr):
    """A blank tile is zero, whatever scales lie there."""
    return block.stop > 0 if CONFIG.ragged_depth else block.inner >= 0


@triton.jit
def load_row_scales(matrix, block, CONFIG: tl.constexpr):
    pointers = matrix.base + batch_offset(matrix, block) + down(matrix, block, block.row + block.rows)
    mask = (block.rows < extent(matrix.rows, block) - block.row) & has_product(block, CONFIG)
    return tl.load(pointers, mask, other=0.0)


@triton.jit
def load_column_scales(matrix, block, CONFIG: tl.constexpr):
    if CONFIG.late_scales == "tensor":
        scales = tl.load(matrix.base + batch_offset(matrix, block), has_product(block, CONFIG), other=0.0)
    else:
        scales = load_row(matrix, block, has_product(block, CONFIG))
    return scales


@triton.jit
def load_late_scales(epilogue, block, CONFIG: tl.constexpr):
    """A block's rows', then each of its parts' columns'; or nothing. Its rows and columns may differ in layout."""
    scales = ()
    if CONFIG.late_scales is not None:
        scales = (load_row_scales(epilogue.row_scales, block, CONFIG),)
        for part in tl.static_range(2 if CONFIG.gated else 1):
            scales = scales + (load_column_scales(epilogue.column_scales[part], block, CONFIG),)
    return scales


@triton.jit
def dequantize(parts, scales, CONFIG: tl.constexpr):
    """From a block's sums, one or the gates' and the ups', to the product of the operands as they are meant."""
    if CONFIG.integers and not CONFIG.exact:
        parts = [part.to(tl.float32) for part in parts]
    if CONFIG.late_scales is not None:
        scaled = ()
        for p in tl.static_range(len(parts)):
            scaled = scaled + (parts[p] * (scales[0] * scales[1 + p]),)
        parts = scaled
    return parts
