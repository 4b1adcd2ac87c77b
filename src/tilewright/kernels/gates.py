"""A `Gated` on fp32 values. `gating` has its `limit`, `gate_scale` and `up_offset`, each None if it changes nothing."""

import triton
import triton.language as tl

from tilewright.kernels.activations import activate, value_and_slope


@triton.jit
def argument_and_factor(gate, up, gating):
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
        activated = activated / gating.gate_scale
    return activated * factor


@triton.jit
def gated_value_and_slopes(gate, up, gating, CONFIG: tl.constexpr):
    """The slopes are by the gate and by the up value."""
    argument, factor = argument_and_factor(gate, up, gating)
    by_up, slope = value_and_slope(argument, CONFIG)
    if gating.gate_scale is not None:
        by_up *= 1.0 / gating.gate_scale
    value, by_gate = by_up * factor, slope * factor
    if gating.limit is not None:
        by_gate = tl.where(gate > gating.limit, 0.0, by_gate)
        by_up = tl.where(tl.abs(up) > gating.limit, 0.0, by_up)
    return value, by_gate, by_up
