"""The expert layer's forward pass for a few tokens, as two kernels of matrix-vector products.

Each CTA reads its ids itself, and then a few whole rows of those experts' weights. Blocks have three dimensions:
choices, rows and columns. Only the first kernel's CTAs write `hidden`, and they skip the rows of dropped slots.
"""

import triton
import triton.language as tl

from tilewright.kernels.activations import activate, gated_value
from tilewright.kernels.matrices import INTERPRETED, narrow, offsets, widen
from tilewright.kernels.passes.blocks import load_wide, locate
from tilewright.kernels.pdl import pdl_wait
from tilewright.kernels.scales import magnitudes, quantized_bytes, scale_for
from tilewright.spec import problem

SCALE_BLOCK = tl.constexpr(problem.SCALE_BLOCK)


@triton.jit
def widen_block(values, CONFIG: tl.constexpr):
    """`widen`, which would give each bf16 a register of its own as soon as it is loaded."""
    if CONFIG.has_ptx and not INTERPRETED and values.dtype == tl.bfloat16:
        PAIR: tl.constexpr = "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xFFFF0000;"
        wide = tl.inline_asm_elementwise(PAIR, "=&r,=r,r", [values], tl.float32, True, 2)
    else:
        wide = widen(values)
    return wide


@triton.jit
def locate_rows(matrices, expert, rows, CONFIG: tl.constexpr):
    """Where rows begin in a `PerExpert`. Those past the end are the last one again, so that loads need no mask."""
    if CONFIG.height % CONFIG.rows != 0:
        rows = tl.minimum(rows, CONFIG.height - 1)
    rows = matrices.first + rows * (2 if CONFIG.interleaved else 1)
    if matrices.shift is not None:
        rows = rows >> matrices.shift
    return matrices.base + offsets(expert, matrices.expert_stride) + offsets(rows, matrices.row_stride)


@triton.jit
def load_columns(starts, stride, cols, routed, CONFIG: tl.constexpr):
    """Columns of the rows that begin at `starts`: zero past the depth, and where `routed` is false, if given."""
    pointers = starts + offsets(cols, stride)
    if routed is not None:
        values = tl.load(pointers, routed & (cols < CONFIG.depth), other=0.0)
    elif CONFIG.depth % (CONFIG.cols * CONFIG.blocks) != 0:
        values = tl.load(pointers, cols < CONFIG.depth, other=0.0)
    else:
        values = tl.load(pointers)
    return values


@triton.jit
def load_weights(projection, expert, top, left, routed, CONFIG: tl.constexpr):
    """The block whose corner is (`top`, `left`), as it is stored; then its scales, if it has any."""
    weight, scale = projection.weight, projection.scale
    lines = tl.arange(0, CONFIG.rows)[None, :, None]
    if CONFIG.row_distance is None:
        starts = locate_rows(weight, expert, top + lines, CONFIG)
    else:
        starts = locate_rows(weight, expert, top, CONFIG) + offsets(lines, CONFIG.row_distance)
    loaded = (load_columns(starts, weight.col_stride, left + tl.arange(0, CONFIG.cols)[None, None, :], routed, CONFIG),)
    if scale.base is not None:
        starts = locate_rows(scale, expert, top + tl.arange(0, CONFIG.scale_rows)[None, :, None], CONFIG)
        blocks = left // SCALE_BLOCK + tl.arange(0, CONFIG.cols // SCALE_BLOCK)[None, None, :]
        exists = blocks <= (CONFIG.depth - 1) // SCALE_BLOCK
        if routed is not None:
            exists = exists & routed
        loaded = loaded + (tl.load(starts + offsets(blocks, scale.col_stride), exists, other=0.0),)
    return loaded


@triton.jit
def as_operand(vectors, projection, CONFIG: tl.constexpr):
    """Vectors in fp32. Beside FP8 weights they are quantised as by `tw.quantize`, and their scales follow."""
    if projection.scale.base is None:
        operand = (widen_block(vectors, CONFIG),)
    else:
        runs = widen_block(vectors, CONFIG).reshape(vectors.shape[0], 1, CONFIG.cols // SCALE_BLOCK, SCALE_BLOCK)
        scale = scale_for(tl.max(magnitudes(runs), 3), tl.float8e4nv)
        stored = quantized_bytes(runs, scale[:, :, :, None], tl.float8e4nv, CONFIG.converts)
        operand = (widen(stored.to(tl.float8e4nv, bitcast=True)), scale)
    return operand


@triton.jit
def factors_for(weights, operand, CONFIG: tl.constexpr):
    """What multiplies a block of weights. Both scales go onto the vectors, which have fewer elements."""
    factors = operand[0]
    if len(operand) > 1:
        factors = factors * (operand[1] * weights[1])[:, :, :, None]
        factors = factors.reshape(factors.shape[0], CONFIG.scale_rows, CONFIG.cols)
    return factors


@triton.jit
def add_products(sums, weights, operand, CONFIG: tl.constexpr):
    return tl.fma(widen_block(weights[0], CONFIG), factors_for(weights, operand, CONFIG), sums)


@triton.jit
def load_bias(bias, expert, rows, routed, CONFIG: tl.constexpr):
    return widen(tl.load(locate_rows(bias, expert, rows, CONFIG), routed, other=0.0))


@triton.jit
def finish_rows(sums, projection, expert, rows, CONFIG: tl.constexpr):
    totals = tl.sum(sums, 2)
    if projection.bias.base is not None:
        totals += load_bias(projection.bias, expert, rows, rows < CONFIG.height, CONFIG)
    return totals


@triton.jit
def store_results(target, line, rows, values, CONFIG: tl.constexpr):
    """Store the results of some rows of the weights, in the contiguous line of a slot or a token."""
    pointers = target + offsets(line, CONFIG.height) + rows
    tl.store(pointers, narrow(values, target.dtype.element_ty), rows < CONFIG.height)


@triton.jit
def place_of(unit, CONFIG: tl.constexpr):
    """A unit's slot or token, and the first of its rows of the weights."""
    ACROSS: tl.constexpr = (CONFIG.height + CONFIG.rows - 1) // CONFIG.rows
    unit = tl.cast(unit, tl.uint32)
    return (unit // ACROSS).to(tl.int32), (unit % ACROSS).to(tl.int32) * CONFIG.rows


@triton.jit
def load_experts(ids, token, choices, experts, CONFIG: tl.constexpr):
    """The experts of a token's choices in 32 bits, or -1 where there is none."""
    found = tl.load(locate(ids, token, choices), choices < CONFIG.top_k, other=-1)
    return tl.where((found >= 0) & (found < experts), found.to(tl.int32), -1)


@triton.jit
def up_unit(unit, hidden, x, ids, gates, ups, experts, gating, CONFIG: tl.constexpr):
    STEPS: tl.constexpr = CONFIG.blocks
    slot, top = place_of(unit, CONFIG)
    token = slot // CONFIG.top_k
    expert = load_experts(ids, token, slot % CONFIG.top_k, experts, CONFIG)
    if expert >= 0:
        start = x.base + offsets(token, x.row_stride)
        gate = tl.full([1, CONFIG.rows, CONFIG.cols], 0, tl.float32)
        up = tl.full([1, CONFIG.rows, CONFIG.cols], 0, tl.float32)
        for first in tl.range(0, CONFIG.depth, STEPS * CONFIG.cols, num_stages=1):
            # All loads come first, as ptxas moves none up past the branches of the quantiser's divisions.
            vectors, gate_blocks, up_blocks = (), (), ()
            for step in tl.static_range(STEPS):
                left = first + step * CONFIG.cols
                cols = left + tl.arange(0, CONFIG.cols)[None, None, :]
                vectors = vectors + (load_columns(start, x.col_stride, cols, None, CONFIG),)
                gate_blocks = gate_blocks + (load_weights(gates, expert, top, left, None, CONFIG),)
                if CONFIG.gated:
                    up_blocks = up_blocks + (load_weights(ups, expert, top, left, None, CONFIG),)
            for step in tl.static_range(STEPS):
                operand = as_operand(vectors[step], gates, CONFIG)
                gate = add_products(gate, gate_blocks[step], operand, CONFIG)
                if CONFIG.gated:
                    up = add_products(up, up_blocks[step], operand, CONFIG)
        rows = top + tl.arange(0, CONFIG.rows)[None, :]
        preact = finish_rows(gate, gates, expert, rows, CONFIG)
        if CONFIG.gated:
            values = gated_value(preact, finish_rows(up, ups, expert, rows, CONFIG), gating, CONFIG)
        else:
            values = activate(preact, CONFIG)
        store_results(hidden, slot, rows, values, CONFIG)


@triton.jit
def project_up(hidden, x, ids, gates, ups, experts, gating, units, CONFIG: tl.constexpr):
    """Write each slot's activation. A unit is some columns of one. With no gate, `ups` is not read.

    `units` is None if each has a CTA. A loop over them costs registers, even if it runs once.
    """
    if CONFIG.awaits_previous:
        pdl_wait()  # `project_down` counts on this wait, which comes before it may start
    if units is None:
        up_unit(tl.program_id(0), hidden, x, ids, gates, ups, experts, gating, CONFIG)
    else:
        for unit in range(tl.program_id(0), units, tl.num_programs(0)):
            up_unit(unit, hidden, x, ids, gates, ups, experts, gating, CONFIG)


@triton.jit
def add_in_order(total, terms):
    """Add the rows of `terms` to `total`, from the first to the last. `tl.sum` would take any order."""
    if terms.shape[0] == 1:
        total += terms
    else:
        early, late = terms.reshape(2, terms.shape[0] // 2, terms.shape[1]).permute(1, 2, 0).split()
        total = add_in_order(add_in_order(total, early), late)
    return total


@triton.jit
def down_unit(unit, out, hidden, ids, shares, down, experts, CONFIG: tl.constexpr):
    token, top = place_of(unit, CONFIG)
    rows = top + tl.arange(0, CONFIG.rows)[None, :]
    total = tl.full([1, CONFIG.rows], 0, tl.float32)
    for first in tl.range(0, CONFIG.top_k, CONFIG.blocks, num_stages=1):
        choices = first + tl.arange(0, CONFIG.blocks)[:, None]
        expert = load_experts(ids, token, choices, experts, CONFIG)
        routed = expert >= 0
        share = load_wide(shares, token, choices, routed)
        vectors = hidden + offsets(token * CONFIG.top_k + choices[:, :, None], CONFIG.depth)
        sums = tl.full([CONFIG.blocks, CONFIG.rows], 0, tl.float32)
        for left in tl.range(0, CONFIG.depth, CONFIG.cols, num_stages=1):
            weights = load_weights(down, expert[:, :, None], top, left, routed[:, :, None], CONFIG)
            if CONFIG.awaits_previous:
                pdl_wait()  # all but the first return at once
            cols = left + tl.arange(0, CONFIG.cols)[None, None, :]
            operand = as_operand(load_columns(vectors, None, cols, routed[:, :, None], CONFIG), down, CONFIG)
            sums += tl.sum(widen_block(weights[0], CONFIG) * factors_for(weights, operand, CONFIG), 2)
        if down.bias.base is not None:
            sums += load_bias(down.bias, expert, rows, routed, CONFIG)
        total = add_in_order(total, share * widen(narrow(sums, out.dtype.element_ty)))
    store_results(out, token, rows, total, CONFIG)


@triton.jit
def project_down(out, hidden, ids, shares, down, experts, units, CONFIG: tl.constexpr):
    """Write each token's weighted sum over its experts. A unit is some columns of one; `units` is as above.

    It must follow `project_up`, which lets it start only when all earlier kernels have ended. So only `hidden` and
    `out` need the wait, and the weights are already on their way during it.
    """
    if units is None:
        down_unit(tl.program_id(0), out, hidden, ids, shares, down, experts, CONFIG)
    else:
        for unit in range(tl.program_id(0), units, tl.num_programs(0)):
            down_unit(unit, out, hidden, ids, shares, down, experts, CONFIG)
