"""From the gradient of an activation to that of its argument."""

import triton
import triton.language as tl

from tilewright.kernels.activations import value_and_slope
from tilewright.kernels.dependent_launch import pdl_wait
from tilewright.kernels.epilogue import deinterleave
from tilewright.kernels.gates import gated_value_and_slopes
from tilewright.kernels.passes.strided import load_wide, store_narrow


@triton.jit
def columns_from(first, preact, CONFIG: tl.constexpr):
    """Beside interleaved pairs a thread takes the columns of its own pairs, so that nothing passes between threads."""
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
def differentiate_blocks(target, grad, preact, height, width, gating, CONFIG: tl.constexpr):
    """`width` is that of `grad`."""
    if CONFIG.awaits_previous:
        pdl_wait()
    across = tl.cdiv(width.to(tl.int64), CONFIG.cols)
    for unit in range(tl.program_id(0), tl.cdiv(height, CONFIG.rows) * across, tl.num_programs(0)):
        rows = (unit // across) * CONFIG.rows + tl.arange(0, CONFIG.rows)[:, None]
        first = (unit % across).to(tl.int32) * CONFIG.cols
        cols, exists = columns_from(first, preact, CONFIG), rows < height
        values = load_wide(grad, rows, cols, exists & (cols < width))
        recomputed = recompute(preact, rows, first, exists, width, gating, CONFIG)
        store_grad_preact(target, rows, first, exists, width, values, recomputed, CONFIG)
