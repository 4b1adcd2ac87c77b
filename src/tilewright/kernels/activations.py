"""Activations on fp32 values. The tensor cores stand idle while these run, so each is kept to a few instructions."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def relu(x):
    return tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def times_sigmoid(x, log2_odds):
    return x / (1.0 + tl.exp2(-log2_odds))


@triton.jit
def gelu(x):
    """x Φ(x) = relu(x) - |x| Φ(-|x|), with a minimax fit of log2 Φ that is within 2e-7 of Φ, and vanishes by 14."""
    t = tl.minimum(tl.abs(x), 14.0)
    log2_tail = tl.fma(t, 2.6850684662349522e-05, -0.0007042146753519773)
    log2_tail = tl.fma(t, log2_tail, 0.007847562432289124)
    log2_tail = tl.fma(t, log2_tail, -0.05304231122136116)
    log2_tail = tl.fma(t, log2_tail, -0.4590385854244232)
    log2_tail = tl.fma(t, log2_tail, -1.151121973991394)
    log2_tail = tl.fma(t, log2_tail, -1.0)
    return tl.fma(-t, tl.exp2(log2_tail), relu(x))


@triton.jit
def gelu_tanh(x):
    """(1 + tanh u) / 2 is the sigmoid of 2u."""
    SLOPE: tl.constexpr = 2 * 0.7978845608028654 * LOG2_E
    return times_sigmoid(x, x * tl.fma(x * x, 0.044715 * SLOPE, SLOPE))


@triton.jit
def activate(x, CONFIG: tl.constexpr):
    if CONFIG.activation == "relu":
        x = relu(x)
    elif CONFIG.activation == "gelu":
        x = gelu(x)
    elif CONFIG.activation == "gelu_tanh":
        x = gelu_tanh(x)
    elif CONFIG.activation == "silu":
        x = times_sigmoid(x, x * LOG2_E)
    else:
        tl.static_assert(CONFIG.activation is None)
    return x
