"""The kernels that move tokens to their sorted rows and back, and that run between the backward pass's products.

Those that move tokens walk the tokens and not the rows, so each byte is read once.
"""

import triton
import triton.language as tl

from tilewright.kernels.matrices import narrow, widen
from tilewright.kernels.passes.blocks import (
    columns_from,
    load_wide,
    locate,
    locate_slots,
    recompute,
    store_grad_preact,
    store_narrow,
)
from tilewright.kernels.passes.quantize import load_tile, span, tile_at
from tilewright.kernels.pdl import pdl_wait
from tilewright.kernels.scales import magnitudes, quantized_bytes, scale_for


@triton.jit
def tokens_and_columns(unit, across, CONFIG: tl.constexpr):
    tokens = (unit // across) * CONFIG.rows + tl.arange(0, CONFIG.rows)
    return tokens, (unit % across).to(tl.int32) * CONFIG.cols + tl.arange(0, CONFIG.cols)[None, :]


@triton.jit
def rows_of(rows, tokens, first, count, top_k, CONFIG: tl.constexpr):
    """The rows of the tokens' next choices, or -1. They are read together, so that their latencies overlap.

    They are read as vectors: Triton would read a column once for each element that a thread holds of a row.
    """
    CHOICES: tl.constexpr = CONFIG.choices
    found = ()
    for step in tl.static_range(CHOICES):
        exists = tokens < tl.where(first + step < top_k, count, 0)
        found = found + (tl.load(rows + tokens * top_k + first + step, exists, other=-1),)
    return found


@triton.jit
def spread_tokens(rows, source, target, count, top_k, width, CONFIG: tl.constexpr):
    """Copy each token to its rows. The rows of dropped slots are left as they come: no product reads them."""
    if CONFIG.awaits_previous:
        pdl_wait()
    CHOICES: tl.constexpr = CONFIG.choices
    across = tl.cdiv(width, CONFIG.cols)
    for unit in range(tl.program_id(0), tl.cdiv(count, CONFIG.rows) * across, tl.num_programs(0)):
        tokens, cols = tokens_and_columns(unit, across, CONFIG)
        values = tl.load(locate(source, tokens[:, None], cols), (tokens[:, None] < count) & (cols < width))
        for first in range(0, top_k, CONFIG.choices):
            found = rows_of(rows, tokens, first, count, top_k, CONFIG)
            for step in tl.static_range(CHOICES):
                row = found[step][:, None]
                tl.store(locate(target, row, cols), values, (row >= 0) & (cols < width))


@triton.jit
def spread_quantized(rows, source, target, scales, top_k, units, CONFIG: tl.constexpr):
    """`spread_tokens` from a `Stack` of one matrix to contiguous bytes. Each row of a tile has a scale."""
    if CONFIG.awaits_previous:
        pdl_wait()
    CHOICES: tl.constexpr = CONFIG.choices
    across = tl.cdiv(source.width, CONFIG.cols)
    for unit in range(tl.program_id(0), units, tl.num_programs(0)):
        tile = tile_at(unit, source, CONFIG)
        values = load_tile(source, tile, CONFIG)
        scale = scale_for(tl.max(magnitudes(values), 1), CONFIG.dtype)
        stored = quantized_bytes(values, scale[:, None], CONFIG.dtype, CONFIG.converts)
        cols, has_col = span(tile.col, source.width, CONFIG.cols)
        for first in range(0, top_k, CONFIG.choices):
            found = rows_of(rows, tile.row + tl.arange(0, CONFIG.rows), first, source.height, top_k, CONFIG)
            for step in tl.static_range(CHOICES):
                row = found[step].to(tl.int64)
                runs = target + tile.col + row[:, None] * source.width
                tl.store(runs + cols[None, :], stored, (row[:, None] >= 0) & has_col[None, :])
                tl.store(scales + tile.col // CONFIG.cols + row * across, scale, row >= 0)


@triton.jit
def combine_rows(rows, source, target, weights, count, top_k, width, CONFIG: tl.constexpr):
    """Sum each token's rows in the order of its choices, times `weights` if they are given."""
    if CONFIG.awaits_previous:
        pdl_wait()
    CHOICES: tl.constexpr = CONFIG.choices
    across = tl.cdiv(width, CONFIG.cols)
    for unit in range(tl.program_id(0), tl.cdiv(count, CONFIG.rows) * across, tl.num_programs(0)):
        tokens, cols = tokens_and_columns(unit, across, CONFIG)
        total = tl.full([CONFIG.rows, CONFIG.cols], 0, tl.float32)
        for first in range(0, top_k, CONFIG.choices):
            found = rows_of(rows, tokens, first, count, top_k, CONFIG)
            for step in tl.static_range(CHOICES):
                row = found[step][:, None]
                values = load_wide(source, row, cols, (row >= 0) & (cols < width))
                if weights.base is None:
                    total += values
                else:
                    weight = load_wide(weights, tokens, tl.cast(first + step, tl.int32), found[step] >= 0)
                    total = tl.fma(weight[:, None], values, total)
        store_narrow(target, tokens[:, None], cols, total, (tokens[:, None] < count) & (cols < width))


@triton.jit
def token_of(slot, choices):
    return slot.to(tl.uint32) // choices.top_k.to(tl.uint32)


@triton.jit
def differentiate_rows(slots, experts, job, choices, width, out_width, gating, CONFIG: tl.constexpr):
    """Fill the outputs of a `RowGradients` in one pass. A CTA takes whole rows, so a row's sum has one order.

    After a backward epilogue there is no `preact`, and `grad_hidden` holds the parts of each row's sum.
    """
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
            if job.preact.base is None:
                recomputed = (1.0,)
            else:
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
                    by_token = load_wide(job.grad_tokens, token_of(slot, choices)[:, None], cols, inside)
                    terms = tl.fma(by_token, bias, terms)
            total = narrow(tl.sum(terms, 1), job.grad_weights.base.dtype.element_ty)
            tl.store(locate_slots(job.grad_weights, slot, choices.top_k), total, numbers < choices.slots)


@triton.jit
def sum_columns(ends, slots, source, target, weights, choices, width, CONFIG: tl.constexpr):
    """Sum each expert's rows; or with `weights`, their tokens in `source`, each times its slot's weight."""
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
            inside = (rows[:, None] < end) & (cols < width)
            if weights.base is None:
                total += load_wide(source, rows[:, None], cols, inside)
            else:
                slot = tl.load(slots + rows, rows < end, other=0)
                values = load_wide(source, token_of(slot, choices)[:, None], cols, inside)
                weight = tl.load(locate_slots(weights, slot, choices.top_k), rows < end, other=0.0)
                total = tl.fma(widen(weight)[:, None], values, total)
        store_narrow(target, expert, cols, tl.sum(total, 0, keep_dims=True), cols < width)
