"""The kernel that quantises a matrix along its rows and along its columns, from one read of it, for FP8 training.

A unit is a block of 128 columns in a strip of 128 rows. Each group of rows begins a strip, so in the transposed copy it
begins on a multiple of 128, and zeros fill its last block.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewright.kernels.matrices import INTERPRETED, narrow, offsets, widen
from tilewright.kernels.passes.arguments import ActivationConfig, QuantizeConfig
from tilewright.kernels.passes.blocks import columns_from, locate_slots, recompute
from tilewright.kernels.passes.quantize import span
from tilewright.kernels.pdl import pdl_wait
from tilewright.kernels.scales import magnitudes, quantized_bytes, scale_for
from tilewright.kernels.tiles import search
from tilewright.spec.problem import SCALE_BLOCK

BLOCK = tl.constexpr(SCALE_BLOCK)
WORD = tl.constexpr(4)


class Source(NamedTuple):
    """How the matrices that are read lie. Strides count elements; None is a stride of 1."""

    stride: Any
    row_stride: Any
    col_stride: Any
    height: Any
    """The rows of a matrix, after any gather."""
    width: Any
    strips: Any
    """In each matrix."""


class Routed(NamedTuple):
    """What rows that are sorted by expert have besides. Any of it may be absent."""

    spans: Any
    """The first row of each strip, and then where its group ends."""
    padded_ends: Any
    last_group: Any
    """Where that group ends tells how many strips are in use."""
    slots: Any
    top_k: Any
    weights: Any
    """A `Strided` with a factor for each slot, which multiplies an activation and its gradient."""


class Target(NamedTuple):
    """Contiguous bytes and scales for either orientation. The columns' scales have a row for each strip."""

    rows: Any
    row_scales: Any
    columns: Any
    column_scales: Any
    width: Any
    pitch: Any
    """The length of a column in the transposed copy."""


class Strip(NamedTuple):
    """A matrix of the stack, a strip's number in it, its first row, and where its group ends. All have 64 bits."""

    matrix: Any
    number: Any
    row: Any
    stop: Any


@dataclass(frozen=True)
class OrientationConfig(QuantizeConfig, ActivationConfig):
    square: bool
    """A whole block shares one scale, as a weight's does."""
    gathers: bool


@triton.jit
def find_strip(number, shape, routed):
    if routed.spans is None:
        matrix = number // shape.strips.to(tl.int32)
        within = number - matrix * shape.strips
        strip = Strip(matrix.to(tl.int64), within, within * BLOCK, shape.height)
    else:
        row, stop = tl.load(routed.spans + 2 * number), tl.load(routed.spans + 2 * number + 1)
        strip = Strip(tl.cast(0, tl.int64), number.to(tl.int64), row.to(tl.int64), stop.to(tl.int64))
    return strip


@triton.jit
def rows_of(strip):
    """A strip's rows as distances from its first, and which of them exist.

    They go 0, 4, 8 … 1, 5, 9 …, which leaves each thread four adjacent rows. So the transposed copy passes through
    shared memory in words, and not byte by byte.
    """
    places = tl.arange(0, BLOCK)
    rows = places % (BLOCK // WORD) * WORD + places // (BLOCK // WORD)
    return rows, rows < tl.minimum(strip.stop - strip.row, BLOCK).to(tl.int32)


@triton.jit
def transposed(block):
    """The transpose of a block whose rows lie as in `rows_of`, with them in their own order."""
    WIDTH: tl.constexpr = block.shape[1]
    return block.reshape(WORD, BLOCK // WORD, WIDTH).permute(2, 1, 0).reshape(WIDTH, BLOCK)


@triton.jit
def power_of_two_for(peak):
    """The least power of two that is no less than `scale_for` e4m3, and its reciprocal.

    A thread holds 8 columns of few rows, and would spend more on their divisions than on their values.
    """
    exponent = tl.maximum(((peak + 0x1FFFFF) >> 23) - 8, 1)  # 448 is 1.75 × 2**8
    is_finite = peak < 0x7F800000
    scale = tl.where(is_finite, exponent << 23, 0x7FC00000).to(tl.float32, bitcast=True)
    return scale, tl.where(is_finite, (254 - exponent) << 23, 0x7FC00000).to(tl.float32, bitcast=True)


@triton.jit
def store_block_both_ways(target, shape, strip, first, values, CONFIG: tl.constexpr):
    """Quantise a block that begins at the column `first`, and is zero outside the matrix and its group."""
    values = widen(values)
    rows, has_row = rows_of(strip)
    cols, has_col = span(first, target.width, values.shape[1])
    across, strips_before = tl.cdiv(target.width, BLOCK), strip.matrix * shape.strips + strip.number
    if CONFIG.square:
        scale = scale_for(tl.max(magnitudes(values)), CONFIG.dtype)
        stored = quantized_bytes(values, scale, CONFIG.dtype, CONFIG.converts)
    else:  # both maxima come first, so that the magnitudes leave their registers
        row_peaks, column_peaks = tl.max(magnitudes(values), 1), tl.max(magnitudes(values), 0)

    if target.rows is not None:
        top = strip.matrix * shape.height + strip.row
        if CONFIG.square:
            tl.store(target.row_scales + strips_before * across + first // BLOCK, scale)
        else:
            scale = scale_for(row_peaks, CONFIG.dtype)
            stored = quantized_bytes(values, scale[:, None], CONFIG.dtype, CONFIG.converts)
            tl.store(target.row_scales + top * across + first // BLOCK + rows * across, scale, has_row)
        corner = target.rows + top * target.width + first
        pointers = corner + offsets(rows[:, None], target.width) + cols[None, :]
        # Wider stores would give each thread more columns, whose maxima it must then exchange.
        tl.store(tl.max_contiguous(pointers, [1, 8]), stored, has_row[:, None] & has_col[None, :])

    if target.columns is not None:
        if CONFIG.square:
            tl.store(target.column_scales + strips_before * across + first // BLOCK, scale)
        else:
            scale, factor = power_of_two_for(column_peaks)
            stored = quantized_bytes(values * factor[None, :], 1.0, CONFIG.dtype, CONFIG.converts)
            tl.store(target.column_scales + strips_before * target.width + first + cols, scale, has_col)
        along, fits = span(strip.number * BLOCK, target.pitch, BLOCK)
        corner = target.columns + (strip.matrix * target.width + first) * target.pitch + strip.number * BLOCK
        pointers = corner + offsets(cols[:, None], target.pitch) + along[None, :]
        tl.store(tl.max_contiguous(pointers, [1, 8]), transposed(stored), has_col[:, None] & fits[None, :])


@triton.jit
def as_if_stored(values, matrix, CONFIG: tl.constexpr):
    """Round to the matrix's dtype, so that fusing changes no bit."""
    if CONFIG.converts and not INTERPRETED and matrix.base.dtype.element_ty == tl.bfloat16:
        # Triton rounds one value at a time, on a slow unit, and gives each a register.
        rounded = tl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,r,r", [values], tl.bfloat16, True, 2)
    else:
        rounded = narrow(values, matrix.base.dtype.element_ty)
    return rounded


@triton.jit
def quantize_both_ways(source, shape, routed, target, preact, weighted, dots, units, gating, CONFIG: tl.constexpr):
    """Quantise `source`, or the rows that the slots pick from it, into `target`.

    With `preact`, the source is the gradient of its activation, and the target gets the gradient of `preact`. With
    weights too, `weighted` gets the activation, and `dots` each block's share of each row's `source · activation`.
    """
    if CONFIG.awaits_previous:
        pdl_wait()
    across = tl.cdiv(shape.width, CONFIG.cols)
    if routed.spans is not None:
        units = tl.load(routed.padded_ends + routed.last_group) // BLOCK * across
    for unit in range(tl.program_id(0), units.to(tl.int32), tl.num_programs(0)):
        strip, first = find_strip(unit // across, shape, routed), unit % across * CONFIG.cols
        below, exists = rows_of(strip)
        rows = strip.row + below
        picked = rows
        if routed.slots is not None:
            slots = tl.load(routed.slots + rows, exists, other=0)
            if CONFIG.gathers:
                picked = slots.to(tl.uint32) // routed.top_k.to(tl.uint32)
        cols = columns_from(first, preact, CONFIG)
        runs = source + strip.matrix * shape.stride + offsets(picked[:, None], shape.row_stride)
        pointers, inside = runs + offsets(cols, shape.col_stride), exists[:, None] & (cols < shape.width)
        values = widen(tl.load(pointers, inside, other=0.0))

        if routed.weights.base is not None:
            weight = widen(tl.load(locate_slots(routed.weights, slots, routed.top_k), exists, other=0.0))[:, None]
            hidden = recompute(preact, rows[:, None], first, exists[:, None], shape.width, gating, CONFIG)[0]
            if dots is not None:
                tl.store(dots + rows * across + unit % across, tl.sum(values * hidden, 1), exists)
            store_block_both_ways(weighted, shape, strip, first, as_if_stored(weight * hidden, preact, CONFIG), CONFIG)
            # Three results would not fit in the registers, so the other two start again from the cache.
            values = weight * widen(tl.load(pointers, inside, other=0.0))
        if preact.base is not None:
            slopes = recompute(preact, rows[:, None], first, exists[:, None], shape.width, gating, CONFIG)
            if CONFIG.gated:
                ups = as_if_stored(values * slopes[2], preact, CONFIG)
            values = as_if_stored(values * slopes[1], preact, CONFIG)
            if CONFIG.interleaved:
                values, first = tl.interleave(values, ups), 2 * first
            elif CONFIG.gated:
                store_block_both_ways(target, shape, strip, shape.width + first, ups, CONFIG)
        store_block_both_ways(target, shape, strip, first, values, CONFIG)


@triton.jit
def find_strips(spans, padded_ends, ends, groups, strips, CONFIG: tl.constexpr):
    """Write where each group ends once all fill whole strips, and then each strip's span. It takes one CTA.

    `ends` come from the sort, and are trusted. A strip that no group needs gets an empty span.
    """
    if CONFIG.awaits_previous:
        pdl_wait()
    count = groups.to(tl.int32)
    total = tl.cast(0, tl.int32)
    for first in range(0, count, CONFIG.cols):
        group = first + tl.arange(0, CONFIG.cols)
        start = tl.load(ends + group - 1, (group > 0) & (group < count), other=0)
        padded = tl.cdiv(tl.load(ends + group, group < count, other=0) - start, BLOCK) * BLOCK
        tl.store(padded_ends + group, total + tl.cumsum(padded, 0), group < count)
        total += tl.sum(padded, 0)
    tl.debug_barrier()

    for first in range(0, strips.to(tl.int32), CONFIG.cols):
        strip = first + tl.arange(0, CONFIG.cols)
        owner = search(padded_ends, count, strip * BLOCK)
        owner += (tl.load(padded_ends + owner) <= strip * BLOCK).to(tl.int32)
        padding = tl.load(padded_ends + owner - 1, owner > 0, other=0) - tl.load(ends + owner - 1, owner > 0, other=0)
        tl.store(spans + 2 * strip, strip * BLOCK - padding, strip < strips)
        tl.store(spans + 2 * strip + 1, tl.load(ends + owner, owner < count, other=0), strip < strips)


@triton.jit
def sum_dots(target, dots, rows, slots, parts, CONFIG: tl.constexpr):
    """Add up the shares of each slot's dot product, in order. A dropped slot gets zero."""
    if CONFIG.awaits_previous:
        pdl_wait()
    for block in range(tl.program_id(0), tl.cdiv(slots, CONFIG.cols).to(tl.int32), tl.num_programs(0)):
        slot = block * CONFIG.cols + tl.arange(0, CONFIG.cols)
        row = tl.load(rows + slot, slot < slots, other=-1)
        total = tl.full([CONFIG.cols], 0, tl.float32)
        for part in range(parts):
            total += tl.load(dots + row * parts + part, row >= 0, other=0.0)
        tl.store(target + slot, narrow(total, target.dtype.element_ty), slot < slots)
