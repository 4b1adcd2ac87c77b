"""What the backward pass does between its products."""

import triton
import triton.language as tl

from tilewright.kernels.dependent_launch import await_previous_kernel
from tilewright.kernels.epilogue import deinterleave
from tilewright.kernels.matrices import narrow, widen
from tilewright.kernels.moe.derivatives import gated_value_and_slopes, value_and_slope
from tilewright.kernels.moe.strided import load_wide, locate_slots, store_narrow


@triton.jit
def through_activation(job, rows, first, grad, exists, routed, width, gating, CONFIG: tl.constexpr):
    """Return a block of the activation, and store its argument's gradient if that is wanted."""
    cols = first + tl.arange(0, CONFIG.cols)[None, :]
    inside = cols < width
    if CONFIG.interleaved:
        pairs = 2 * first + tl.arange(0, 2 * CONFIG.cols)[None, :]
        gate, up = deinterleave(load_wide(job.preact, rows, pairs, routed & (pairs < 2 * width)))
        hidden, by_gate, by_up = gated_value_and_slopes(gate, up, gating, CONFIG)
        if job.grad_preact.base is not None:
            both = tl.interleave(grad * by_gate, grad * by_up)
            store_narrow(job.grad_preact, rows, pairs, both, exists & (pairs < 2 * width))
    elif CONFIG.gated:
        gate = load_wide(job.preact, rows, cols, routed & inside)
        up = load_wide(job.preact, rows, width + cols, routed & inside)
        hidden, by_gate, by_up = gated_value_and_slopes(gate, up, gating, CONFIG)
        if job.grad_preact.base is not None:
            store_narrow(job.grad_preact, rows, cols, grad * by_gate, exists & inside)
            store_narrow(job.grad_preact, rows, width + cols, grad * by_up, exists & inside)
    else:
        hidden, slope = value_and_slope(load_wide(job.preact, rows, cols, routed & inside), CONFIG)
        if job.grad_preact.base is not None:
            store_narrow(job.grad_preact, rows, cols, grad * slope, exists & inside)
    return hidden


@triton.jit
def differentiate_rows(slots, experts, job, choices, width, out_width, gating, CONFIG: tl.constexpr):
    """Fill the outputs of a `RowGradients` in one pass. A CTA takes whole rows, so a row's sum has one order."""
    if CONFIG.awaits_previous:
        await_previous_kernel()
    for block in range(tl.program_id(0), tl.cdiv(choices.slots, CONFIG.rows).to(tl.int32), tl.num_programs(0)):
        numbers = block * CONFIG.rows + tl.arange(0, CONFIG.rows)
        slot = tl.load(slots + numbers, numbers < choices.slots, other=0)
        expert = tl.load(experts + numbers, numbers < choices.slots, other=choices.experts)
        weight = tl.load(locate_slots(job.weights, slot, choices.top_k), expert < choices.experts, other=0.0)
        rows, expert, weight = numbers[:, None], expert[:, None], widen(weight)[:, None]
        exists, routed = rows < choices.slots, expert < choices.experts
        terms = tl.full([CONFIG.rows, CONFIG.cols], 0, tl.float32)

        for first in tl.range(0, width, CONFIG.cols, num_stages=CONFIG.stages):
            cols = first + tl.arange(0, CONFIG.cols)[None, :]
            if job.grad_hidden.base is None:
                grad = tl.full([CONFIG.rows, CONFIG.cols], 0, tl.float32)
            else:
                grad = load_wide(job.grad_hidden, rows, cols, routed & (cols < width))
            hidden = through_activation(job, rows, first, weight * grad, exists, routed, width, gating, CONFIG)
            terms = tl.fma(grad, hidden, terms)
            if job.weighted.base is not None:
                store_narrow(job.weighted, rows, cols, weight * hidden, routed & (cols < width))

        if job.grad_weights.base is not None:
            if job.bias.base is not None:
                for first in tl.range(0, out_width, CONFIG.cols, num_stages=CONFIG.stages):
                    cols = first + tl.arange(0, CONFIG.cols)[None, :]
                    inside = routed & (cols < out_width)
                    bias = load_wide(job.bias, expert, cols, inside)
                    terms = tl.fma(load_wide(job.grad_rows, rows, cols, inside), bias, terms)
            total = narrow(tl.sum(terms, 1), job.grad_weights.base.dtype.element_ty)
            tl.store(locate_slots(job.grad_weights, slot, choices.top_k), total, numbers < choices.slots)


@triton.jit
def sum_columns(ends, slots, source, target, weights, choices, width, CONFIG: tl.constexpr):
    """Sum each expert's rows, times their slots' `weights` if they are given."""
    if CONFIG.awaits_previous:
        await_previous_kernel()
    across = tl.cdiv(width, CONFIG.cols)
    for unit in range(tl.program_id(0), choices.experts * across, tl.num_programs(0)):
        expert = unit // across
        cols = (unit % across).to(tl.int32) * CONFIG.cols + tl.arange(0, CONFIG.cols)[None, :]
        end = tl.load(ends + expert)
        total = tl.full([CONFIG.rows, CONFIG.cols], 0, tl.float32)
        for first in range(tl.load(ends + expert - 1, expert > 0, other=0), end, CONFIG.rows):
            rows = first + tl.arange(0, CONFIG.rows)
            values = load_wide(source, rows[:, None], cols, (rows[:, None] < end) & (cols < width))
            if weights.base is None:
                total += values
            else:
                slot = tl.load(slots + rows, rows < end, other=0)
                weight = tl.load(locate_slots(weights, slot, choices.top_k), rows < end, other=0.0)
                total = tl.fma(widen(weight)[:, None], values, total)
        store_narrow(target, expert, cols, tl.sum(total, 0, keep_dims=True), cols < width)
