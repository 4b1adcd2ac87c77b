"""What the backward pass does between its products."""

import triton
import triton.language as tl

from tilewright.kernels.dependent_launch import pdl_wait
from tilewright.kernels.matrices import narrow, widen
from tilewright.kernels.passes.activations import columns_from, recompute, store_grad_preact
from tilewright.kernels.passes.strided import load_wide, locate_slots, store_narrow


@triton.jit
def differentiate_rows(slots, experts, job, choices, width, out_width, gating, CONFIG: tl.constexpr):
    """Fill the outputs of a `RowGradients` in one pass. A CTA takes whole rows, so a row's sum has one order."""
    if CONFIG.awaits_previous:
        pdl_wait()
    for block in range(tl.program_id(0), tl.cdiv(choices.slots, CONFIG.rows).to(tl.int32), tl.num_programs(0)):
        numbers = block * CONFIG.rows + tl.arange(0, CONFIG.rows)
        slot = tl.load(slots + numbers, numbers < choices.slots, other=0)
        expert = tl.load(experts + numbers, numbers < choices.slots, other=choices.experts)
        weight = tl.load(locate_slots(job.weights, slot, choices.top_k), expert < choices.experts, other=0.0)
        rows, expert, weight = numbers[:, None], expert[:, None], widen(weight)[:, None]
        exists, routed = rows < choices.slots, expert < choices.experts
        terms = tl.full([CONFIG.rows, CONFIG.cols], 0, tl.float32)

        for first in tl.range(0, width, CONFIG.cols, num_stages=1):
            cols = columns_from(first, job.preact, CONFIG)
            recomputed = recompute(job.preact, rows, first, routed, width, gating, CONFIG)
            if job.grad_hidden.base is not None:
                grad = load_wide(job.grad_hidden, rows, cols, routed & (cols < width))
                terms = tl.fma(grad, recomputed[0], terms)
                if job.grad_preact.base is not None:
                    store_grad_preact(job.grad_preact, rows, first, exists, width, weight * grad, recomputed, CONFIG)
            if job.weighted.base is not None:
                store_narrow(job.weighted, rows, cols, weight * recomputed[0], routed & (cols < width))

        if job.grad_weights.base is not None:
            if job.bias.base is not None:
                for first in tl.range(0, out_width, CONFIG.cols, num_stages=1):
                    cols = columns_from(first, job.preact, CONFIG)
                    inside = routed & (cols < out_width)
                    bias = load_wide(job.bias, expert, cols, inside)
                    terms = tl.fma(load_wide(job.grad_rows, rows, cols, inside), bias, terms)
            total = narrow(tl.sum(terms, 1), job.grad_weights.base.dtype.element_ty)
            tl.store(locate_slots(job.grad_weights, slot, choices.top_k), total, numbers < choices.slots)


@triton.jit
def sum_columns(ends, slots, source, target, weights, choices, width, CONFIG: tl.constexpr):
    """Sum each expert's rows, times their slots' `weights` if they are given."""
    if CONFIG.awaits_previous:
        pdl_wait()
    across = tl.cdiv(width, CONFIG.cols)
    for unit in range(tl.program_id(0), choices.experts * across, tl.num_programs(0)):
        expert = (unit // across).to(tl.int32)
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
