"""The device code of each activation in `spec/activation_table.py`, and of a `Gated`, on fp32 values.

The epilogue calls `f`. The tensor cores may stand idle meanwhile, so it is kept to a few instructions. Gradients take
`f_and_slope`, whose two results share one division: apart, they would make a pass slower than its memory accesses.
At a kink a slope takes the side that torch's takes.
"""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from tilewright.kernels.matrices import INTERPRETED

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.constexpr_function
def device_functions():
    """Each activation's `f` and `f_and_slope`.

    This is a function because Triton's cache key covers what a function names, but not what a global dict holds.
    """
    return {
        None: (identity, identity_and_slope),
        "relu": (relu, relu_and_slope),
        "gelu": (gelu, gelu_and_slope),
        "gelu_tanh": (gelu_tanh, gelu_tanh_and_slope),
        "silu": (silu, silu_and_slope),
    }


@triton.constexpr_function
def device_function(name, with_slope):
    return device_functions()[name][with_slope]


@triton.jit
def activate(x, CONFIG: tl.constexpr):
    return device_function(CONFIG.activation, with_slope=False)(x)


@triton.jit
def value_and_slope(x, CONFIG: tl.constexpr):
    return device_function(CONFIG.activation, with_slope=True)(x)


@triton.jit
def identity(x):
    return x


@triton.jit
def identity_and_slope(x):
    return x, tl.cast(1.0, tl.float32)


@triton.jit
def relu(x):
    return tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def relu_and_slope(x):
    return relu(x), tl.where(x <= 0.0, 0.0, 1.0)


@triton.jit
def exp2(x):
    """One instruction, which flushes subnormals. `tl.exp2` takes four to keep them."""
    return tl.exp2(x) if INTERPRETED else libdevice.exp2(x)


@triton.jit
def normal_tail(x):
    """|x|, cut off at 14, and Φ(-|x|), by a minimax fit of its logarithm that is within 2e-7 and vanishes by 14."""
    t = tl.minimum(tl.abs(x), 14.0)
    log2_tail = tl.fma(t, 2.6850684662349522e-05, -0.0007042146753519773)
    log2_tail = tl.fma(t, log2_tail, 0.007847562432289124)
    log2_tail = tl.fma(t, log2_tail, -0.05304231122136116)
    log2_tail = tl.fma(t, log2_tail, -0.4590385854244232)
    log2_tail = tl.fma(t, log2_tail, -1.151121973991394)
    log2_tail = tl.fma(t, log2_tail, -1.0)
    return t, exp2(log2_tail)


@triton.jit
def gelu(x):
    """GELU, as x Φ(x) = relu(x) - |x| Φ(-|x|)."""
    t, tail = normal_tail(x)
    return tl.fma(-t, tail, relu(x))


@triton.jit
def gelu_and_slope(x):
    tail, density = normal_tail(x)[1], 0.3989422804014327 * exp2(x * x * (-0.5 * LOG2_E))
    return gelu(x), tl.fma(x, density, tl.where(x < 0.0, tail, 1.0 - tail))


@triton.jit
def times_sigmoid(x, log2_odds):
    """Triton's own division would spend five instructions more on divisors that give a subnormal."""
    divisor = 1.0 + exp2(-log2_odds)
    return x * (1.0 / divisor if INTERPRETED else libdevice.fast_dividef(1.0, divisor))


@triton.jit
def gelu_tanh(x):
    """GELU by its tanh approximation, in which (1 + tanh u) / 2 is the sigmoid of 2u."""
    SLOPE: tl.constexpr = 2 * 0.7978845608028654 * LOG2_E
    return times_sigmoid(x, x * tl.fma(x * x, 0.044715 * SLOPE, SLOPE))


@triton.jit
def gelu_tanh_and_slope(x):
    RATE: tl.constexpr = 2 * 0.7978845608028654
    sigmoid = times_sigmoid(1.0, x * tl.fma(x * x, 0.044715 * RATE * LOG2_E, RATE * LOG2_E))
    value = x * sigmoid
    return value, tl.fma(value * (1.0 - sigmoid), tl.fma(x * x, 3 * 0.044715 * RATE, RATE), sigmoid)


@triton.jit
def silu(x):
    return times_sigmoid(x, x * LOG2_E)


@triton.jit
def silu_and_slope(x):
    sigmoid = times_sigmoid(1.0, x * LOG2_E)
    value = x * sigmoid
    return value, tl.fma(value, 1.0 - sigmoid, sigmoid)


@triton.jit
def argument_and_factor(gate, up, gating):
    """The activation's argument and the factor that multiplies its value, under a `Gated`.

    `gating` has its `limit`, `gate_scale` and `up_offset`, each None if it changes nothing.
    """
    if gating.limit is not None:
        gate = tl.minimum(gate, gating.limit, propagate_nan=tl.PropagateNan.ALL)
        up = tl.minimum(up, gating.limit, propagate_nan=tl.PropagateNan.ALL)
        up = tl.maximum(up, -gating.limit, propagate_nan=tl.PropagateNan.ALL)
    if gating.up_offset is not None:
        up = up + gating.up_offset
    if gating.gate_scale is not None:
        gate = gate * gating.gate_scale
    return gate, up


@triton.jit
def gated_value(gate, up, gating, CONFIG: tl.constexpr):
    argument, factor = argument_and_factor(gate, up, gating)
    activated = activate(argument, CONFIG)
    if gating.gate_scale is not None:
        activated *= 1.0 / gating.gate_scale
    return activated * factor


@triton.jit
def gated_value_and_slopes(gate, up, gating, CONFIG: tl.constexpr):
    """A gated activation's value, and its derivatives by the gate and by the up value."""
    argument, factor = argument_and_factor(gate, up, gating)
    by_up, slope = value_and_slope(argument, CONFIG)
    if gating.gate_scale is not None:
        by_up *= 1.0 / gating.gate_scale
    value, by_gate = by_up * factor, slope * factor
    if gating.limit is not None:
        by_gate = tl.where(gate > gating.limit, 0.0, by_gate)
        by_up = tl.where(tl.abs(up) > gating.limit, 0.0, by_up)
    return value, by_gate, by_up
