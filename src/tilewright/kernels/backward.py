"""The epilogue that differentiates an activation, in the product that gives the gradient of the activation's result.

It reads the saved pre-activation as `c`. Its result is the activation, computed again, and where a forward epilogue
writes the pre-activation it writes that one's gradient. So the product itself never reaches memory.

An expert layer's rows have routing weights, which multiply all outputs. A weight's own gradient is the dot product of
the row's product and its activation. Each slice writes its part of that, and a later kernel adds them in order.
"""

import triton
import triton.language as tl

from tilewright.kernels.activations import gated_value_and_slopes, value_and_slope
from tilewright.kernels.epilogue import deinterleave, interleave
from tilewright.kernels.matrices import widen


@triton.jit
def load_row_weights(epilogue, block):
    """The weight of each of the block's rows, as a column; 0 for rows in no group. Empty if rows have none."""
    weights = ()
    if epilogue.weighting is not None:
        is_routed = (block.rows < block.stop - block.row) & (block.inner >= 0)
        slots = tl.load(epilogue.weighting.slots + block.row + block.rows, is_routed, other=0)
        weights = (widen(tl.load(epilogue.weighting.weights + slots, is_routed, other=0.0)),)
    return weights


@triton.jit
def store_dots(terms, epilogue, block, CONFIG: tl.constexpr):
    """Write each row's sum over one slice. Past the last gate lie the ups, so those columns are left out."""
    weighting = epilogue.weighting
    width = epilogue.c.cols // (1 if CONFIG.backward == "plain" else 2)
    sums = tl.sum(tl.where(block.cols < width - block.col, terms, 0.0), 1)[:, None]
    dots = weighting.dots + (block.col // CONFIG.slice_n).to(tl.int64) * weighting.rows + block.row
    tl.store(dots + block.rows, sums, (block.rows < block.stop - block.row) & (block.col < width))


@triton.jit
def saved_parts(saved, CONFIG: tl.constexpr):
    """A slice of the pre-activation as it lies in memory, in fp32, with interleaved gates and ups parted."""
    parts = [widen(each) for each in saved]
    if CONFIG.backward == "interleaved":
        parts = deinterleave(parts[0])
    return parts


@triton.jit
def differentiate(grad, preacts, weights, epilogue, block, CONFIG: tl.constexpr):
    """One slice of each output: the activation, then its argument's gradient, in parts or interleaved."""
    if CONFIG.backward == "plain":
        value, slope = value_and_slope(preacts[0], CONFIG)
    else:
        value, slope, by_up = gated_value_and_slopes(preacts[0], preacts[1], epilogue, CONFIG)
    if epilogue.weighting is not None:
        store_dots(grad * value, epilogue, block, CONFIG)
        grad, value = grad * weights[0], value * weights[0]
    if CONFIG.backward == "plain":
        outputs = (value, grad * slope)
    elif CONFIG.backward == "halves":
        outputs = (value, grad * slope, grad * by_up)
    else:
        outputs = (value, interleave(grad * slope, grad * by_up))
    return outputs
