"""The activations with their derivatives, on fp32 values. At a kink a derivative takes the side that torch's takes.

A value and its slope share one division. Computed apart, they would make the pass slower than its memory accesses.
"""

import triton
import triton.language as tl

from tilewright.kernels.activations import LOG2_E, activate, times_sigmoid


@triton.jit
def value_and_slope(x, CONFIG: tl.constexpr):
    if CONFIG.activation == "silu":
        sigmoid = times_sigmoid(1.0, x * LOG2_E)
        value = x * sigmoid
        slope = tl.fma(value, 1.0 - sigmoid, sigmoid)
    elif CONFIG.activation == "gelu_tanh":
        RATE: tl.constexpr = 2 * 0.7978845608028654
        sigmoid = times_sigmoid(1.0, x * tl.fma(x * x, 0.044715 * RATE * LOG2_E, RATE * LOG2_E))
        value = x * sigmoid
        slope = tl.fma(value * (1.0 - sigmoid), tl.fma(x * x, 3 * 0.044715 * RATE, RATE), sigmoid)
    elif CONFIG.activation == "gelu":
        density = 0.3989422804014327 * tl.exp2(x * x * (-0.5 * LOG2_E))
        value = activate(x, CONFIG)
        slope = tl.fma(x, density, tl.fma(tl.erf(x * 0.7071067811865476), 0.5, 0.5))
    elif CONFIG.activation == "relu":
        value, slope = activate(x, CONFIG), tl.where(x <= 0.0, 0.0, 1.0)
    else:
        tl.static_assert(CONFIG.activation is None)
        value, slope = x, tl.full(x.shape, 1.0, tl.float32)
    return value, slope


@triton.jit
def gated_value_and_slopes(gate, up, gating, CONFIG: tl.constexpr):
    """What the epilogue's `apply_gate` returns, then its derivatives by the gate and by the up value."""
    argument, factor = gate, up
    if gating.limit is not None:
        argument = tl.minimum(argument, gating.limit, propagate_nan=tl.PropagateNan.ALL)
        factor = tl.minimum(factor, gating.limit, propagate_nan=tl.PropagateNan.ALL)
        factor = tl.maximum(factor, -gating.limit, propagate_nan=tl.PropagateNan.ALL)
    if gating.up_offset is not None:
        factor = factor + gating.up_offset
    if gating.gate_scale is not None:
        by_up, slope = value_and_slope(argument * gating.gate_scale, CONFIG)
        by_up *= 1.0 / gating.gate_scale
    else:
        by_up, slope = value_and_slope(argument, CONFIG)
    value, by_gate = by_up * factor, slope * factor
    if gating.limit is not None:
        by_gate = tl.where(gate > gating.limit, 0.0, by_gate)
        by_up = tl.where(tl.abs(up) > gating.limit, 0.0, by_up)
    return value, by_gate, by_up
