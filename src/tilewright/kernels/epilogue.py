"""From accumulators to the values that are stored. Every kernel finishes its tiles here.

The kernels are compiled with contraction off and each fused multiply-add is spelled out, so that an element gets
the same bits in every kernel.
"""

import triton
import triton.language as tl

from tilewright.kernels.activations import activate, gated_value
from tilewright.kernels.matrices import across, batch_offset, load_block, widen


@triton.jit
def deinterleave(values):
    """Split into the even columns and the odd ones."""
    ROWS: tl.constexpr = values.shape[0]
    PAIRS: tl.constexpr = values.shape[1] // 2
    return tl.split(tl.reshape(values, [ROWS, PAIRS, 2]))


@triton.jit
def interleave(even, odd):
    ROWS: tl.constexpr = even.shape[0]
    COLS: tl.constexpr = even.shape[1] * 2
    return tl.reshape(tl.join(even, odd), [ROWS, COLS])


@triton.constexpr_function
def spread(config, output):
    """How many columns an output has for each of the result's. Interleaved gates and ups are stored together."""
    return 2 if (config.interleaved or config.backward == "interleaved") and output > 0 else 1


@triton.jit
def slices_of(values, WIDTH: tl.constexpr):
    """Cut into slices of `WIDTH` columns. Each thread only renames its registers."""
    ROWS: tl.constexpr = values.shape[0]
    HALF: tl.constexpr = values.shape[1] // 2
    if values.shape[1] == WIDTH:
        slices = (values,)
    else:
        left, right = values.reshape([ROWS, 2, HALF]).permute(0, 2, 1).split()
        slices = slices_of(left, WIDTH) + slices_of(right, WIDTH)
    return slices


@triton.jit
def slice_parts(accs, CONFIG: tl.constexpr):
    """The tile's slices from left to right: of its gates and of its ups, or of all of it."""
    if CONFIG.interleaved:
        accs = deinterleave(accs[0])
    if CONFIG.gated:
        parts = (slices_of(accs[0], CONFIG.slice_n), slices_of(accs[1], CONFIG.slice_n))
    else:
        slices = ()
        for p in tl.static_range(len(accs)):
            slices = slices + slices_of(accs[p], CONFIG.slice_n)
        parts = (slices,)
    return parts


@triton.jit
def load_biases(epilogue, block, CONFIG: tl.constexpr):
    """The block's bias, as one row for each part; or nothing."""
    biases = ()
    for part in tl.static_range(CONFIG.has_bias * (1 + CONFIG.gated)):
        bias = epilogue.biases[part]
        pointers = bias.base + across(bias, block, block.col) + across(bias, block, block.cols)
        mask = block.cols < bias.cols - block.col
        if CONFIG.grouped:
            values = tl.load(pointers + batch_offset(bias, block), mask & (block.inner >= 0), other=0.0)
        else:
            values = tl.load(pointers, mask)
        biases = biases + (values,)
    return biases


@triton.jit
def preactivation(parts, biases, epilogue, block, PART: tl.constexpr, CONFIG: tl.constexpr):
    values = parts[PART]
    if epilogue.alpha is not None:
        # Rows in no group stay zero, even if alpha is infinite or NaN.
        values = values * (tl.where(block.inner >= 0, epilogue.alpha, 0.0) if CONFIG.ragged_rows else epilogue.alpha)
    if CONFIG.has_bias:
        values = values + widen(biases[PART])
    return values


@triton.jit
def combine(parts, biases, c, epilogue, block, CONFIG: tl.constexpr):
    """The result for a block of the output, then the pre-activation: of each part, or interleaved.

    `parts` holds the block's accumulators: one, or under a gated activation the gates and the ups.
    """
    preacts = (preactivation(parts, biases, epilogue, block, 0, CONFIG),)
    if CONFIG.gated:
        preacts = preacts + (preactivation(parts, biases, epilogue, block, 1, CONFIG),)
        result = gated_value(preacts[0], preacts[1], epilogue, CONFIG)
        if CONFIG.interleaved and len(CONFIG.outputs) > 1:
            preacts = (interleave(preacts[0], preacts[1]),)
    else:
        result = activate(preacts[0], CONFIG)
    if CONFIG.has_c:
        result = tl.fma(widen(c), epilogue.beta, result)
    return (result,) + preacts


@triton.jit
def finish(parts, epilogue, block, CONFIG: tl.constexpr):
    """`combine`, for a kernel that has not loaded the inputs ahead."""
    c = load_block(epilogue.c, block) if CONFIG.has_c else None
    return combine(parts, load_biases(epilogue, block, CONFIG), c, epilogue, block, CONFIG)
