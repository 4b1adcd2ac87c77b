"""From accumulators to the values that are stored. Every kernel finishes its tiles here.

The kernels are compiled with contraction off and each fused multiply-add is spelled out, so that an element gets
the same bits in every kernel.
"""

import triton
import triton.language as tl

from tilewright.kernels.activations import activate
from tilewright.kernels.matrices import load_block, offsets, widen


@triton.jit
def deinterleave(values):
    """The even columns, and the odd ones."""
    ROWS: tl.constexpr = values.shape[0]
    PAIRS: tl.constexpr = values.shape[1] // 2
    return tl.split(tl.reshape(values, [ROWS, PAIRS, 2]))


@triton.jit
def preactivation(acc, epilogue, block, PART: tl.constexpr, CONFIG: tl.constexpr):
    if epilogue.alpha is not None:
        acc = acc * epilogue.alpha
    if CONFIG.has_bias:
        acc = acc + load_bias(epilogue.biases[PART], block)
    return acc


@triton.jit
def load_bias(bias, block):
    pointers = bias.base + offsets(block.cols, bias.col_stride)
    return widen(tl.load(pointers, block.cols < bias.cols, other=0.0))


@triton.jit
def apply_gate(gate, up, epilogue, CONFIG: tl.constexpr):
    if epilogue.limit is not None:
        gate = tl.minimum(gate, epilogue.limit, propagate_nan=tl.PropagateNan.ALL)
        up = tl.minimum(up, epilogue.limit, propagate_nan=tl.PropagateNan.ALL)
        up = tl.maximum(up, -epilogue.limit, propagate_nan=tl.PropagateNan.ALL)
    if epilogue.up_offset is not None:
        up = up + epilogue.up_offset
    if epilogue.gate_scale is not None:
        gate = activate(gate * epilogue.gate_scale, CONFIG) / epilogue.gate_scale
    else:
        gate = activate(gate, CONFIG)
    return gate * up


@triton.jit
def finish(parts, epilogue, block, CONFIG: tl.constexpr):
    """The result for a block of the output, then the pre-activation of each part.

    `parts` holds the block's accumulators: one, or under a gated activation the gates and the ups.
    """
    first = preactivation(parts[0], epilogue, block, 0, CONFIG)
    if CONFIG.gated:
        preacts = (first, preactivation(parts[1], epilogue, block, 1, CONFIG))
        result = apply_gate(first, preacts[1], epilogue, CONFIG)
    else:
        preacts = (first,)
        result = activate(first, CONFIG)
    if CONFIG.has_c:
        result = tl.fma(widen(load_block(epilogue.c, block)), epilogue.beta, result)
    return (result,) + preacts
