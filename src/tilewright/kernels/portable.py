"""The portable kernel, in plain Triton: one persistent CTA on each SM, all of whose warps do everything."""

import triton
import triton.language as tl

from tilewright.kernels import decode
from tilewright.kernels.arguments import Operand
from tilewright.kernels.backward import differentiate, load_row_weights, saved_parts
from tilewright.kernels.epilogue import deinterleave, finish, interleave, slice_parts, spread
from tilewright.kernels.matrices import (
    INTERPRETED,
    addresses,
    block_of,
    coordinates,
    extent,
    inside,
    load_block,
    narrow,
    store_block,
    widen,
)
from tilewright.kernels.partials import add_parked, await_flag, park
from tilewright.kernels.pdl import pdl_wait
from tilewright.kernels.planes import PRODUCTS, plane_in, planes_of, settle
from tilewright.kernels.scales import (
    block_scale_addresses,
    dequantize,
    load_late_scales,
    panel_scale_addresses,
    scales_across,
)
from tilewright.kernels.schedules import draw, exists, first_turn, no_unit, read_schedule, remap_cta, slot_behind
from tilewright.kernels.tiles import locate
from tilewright.kernels.tracing import now, record

PREFETCHED_STEPS = tl.constexpr(3)


@triton.jit
def block_at(unit, row, col, ROWS: tl.constexpr, COLS: tl.constexpr):
    return block_of(unit, row, col, tl.arange(0, ROWS)[:, None], tl.arange(0, COLS)[None, :])


@triton.jit
def load_by_tma(operand, unit, row, k, ROWS: tl.constexpr, DEPTH: tl.constexpr, ACCESS: tl.constexpr):
    box = operand.descriptor.load(coordinates(operand, unit, row, k, ACCESS))
    return box.reshape(DEPTH, ROWS).T if ACCESS.transposed else box.reshape(ROWS, DEPTH)


@triton.jit
def load_by_pointers(matrix, block, RAGGED: tl.constexpr):
    """Load a block without TMA. Only a `RAGGED` step can pass the end of K."""
    mask = inside(matrix, block) if RAGGED else block.rows < extent(matrix.rows, block) - block.row
    return tl.load(addresses(matrix, block), mask, other=0.0)


@triton.jit
def load_a(a, unit, k, RAGGED: tl.constexpr, CONFIG: tl.constexpr):
    if CONFIG.a.tma:
        values = load_by_tma(a, unit, unit.row, k, CONFIG.tile_m, CONFIG.tile_k, CONFIG.a)
    else:
        values = load_by_pointers(a.matrix, block_at(unit, unit.row, k, CONFIG.tile_m, CONFIG.tile_k), RAGGED)
    return values


@triton.jit
def load_panel(b, unit, k, PANEL: tl.constexpr, RAGGED: tl.constexpr, CONFIG: tl.constexpr):
    """Load one step of a panel as K×N, from a `b` that is described as N×K."""
    WIDTH: tl.constexpr = CONFIG.panels[PANEL].width
    col = unit.col * (2 if CONFIG.interleaved else 1) + CONFIG.panels[PANEL].offset
    if CONFIG.b.tma:
        values = load_by_tma(b, unit, col, k, WIDTH, CONFIG.tile_k, CONFIG.b).T
    else:
        block = block_of(unit, col, k, tl.arange(0, WIDTH)[None, :], tl.arange(0, CONFIG.tile_k)[:, None])
        values = load_by_pointers(b.matrix, block, RAGGED)
    return values


@triton.jit
def load_scales(scales, unit, step, PANEL: tl.constexpr, CONFIG: tl.constexpr):
    rows, cols = tl.arange(0, CONFIG.tile_m), tl.arange(0, scales_across(CONFIG, PANEL))
    by_row = tl.load(block_scale_addresses(scales.a, unit, unit.row, rows, step, CONFIG))
    return by_row[:, None] * tl.load(panel_scale_addresses(scales.b, unit, cols, step, PANEL, CONFIG))[None, :]


@triton.jit
def multiply_planes(left, right):
    """One step's sums. Triton's own `bf16x6` turns the NaN of a small product to zero, which could hide an overflow."""
    lefts, rights = planes_of(left), planes_of(right)
    if INTERPRETED:
        lefts, rights = [widen(plane) for plane in lefts], [widen(plane) for plane in rights]
    sums = tl.full([left.shape[0], right.shape[1]], 0, tl.float32)
    for product in tl.static_range(PRODUCTS):
        sums = tl.dot(lefts[plane_in(product, 0)], rights[plane_in(product, 1)], sums)
    return sums


@triton.jit
def add_product(acc, left, right, scales, unit, step, PANEL: tl.constexpr, CONFIG: tl.constexpr):
    if INTERPRETED and not CONFIG.integers:  # the interpreter cannot multiply bf16
        left, right = widen(left), widen(right)
    if CONFIG.planes > 1:
        acc += multiply_planes(left, right)
    elif CONFIG.promotes:  # the compiler would fold a plain addition back into the product
        scale = 1.0 if CONFIG.block_scales is None else load_scales(scales, unit, step, PANEL, CONFIG)
        acc = tl.fma(tl.dot(left, right), scale, acc)
    else:
        acc = tl.dot(left, right, acc, input_precision=CONFIG.precision, out_dtype=acc.dtype)
    return acc


@triton.jit
def multiply_step(accs, a, bs, scales, unit, step, RAGGED: tl.constexpr, CONFIG: tl.constexpr):
    step = tl.cast(step, tl.int32)
    k = unit.k + step * CONFIG.tile_k
    left = load_a(a, unit, k, RAGGED, CONFIG)
    updated = ()
    for p in tl.static_range(len(accs)):
        right = load_panel(bs[p], unit, k, p, RAGGED, CONFIG)
        updated = updated + (add_product(accs[p], left, right, scales, unit, step, p, CONFIG),)
    return updated


@triton.jit
def multiply(accs, a, bs, scales, unit, CONFIG: tl.constexpr):
    """The mainloop over the K steps of one unit. Triton's compiler pipelines it."""
    if CONFIG.a.tma and CONFIG.b.tma:  # TMA fills with zeros past the end
        tl.assume(unit.begin < unit.end)  # a path round the loop would make ptxas serialise every WGMMA
        for step in range(unit.begin, unit.end):
            accs = multiply_step(accs, a, bs, scales, unit, step, False, CONFIG)
    else:
        depth = extent(bs[0].matrix.cols if CONFIG.a.tma else a.matrix.cols, unit) - unit.k
        full_end = tl.minimum(unit.end, depth // CONFIG.tile_k)
        for step in range(unit.begin, full_end):
            accs = multiply_step(accs, a, bs, scales, unit, step, False, CONFIG)
        if full_end < unit.end:
            accs = multiply_step(accs, a, bs, scales, unit, full_end, True, CONFIG)
    return accs


@triton.jit
def lines_of(weight, unit, step, CONFIG: tl.constexpr):
    """The lines of a quantised weight that a step reads, and their first column. Gates and ups take turns."""
    k, ahead = step * CONFIG.tile_k, tl.arange(0, CONFIG.tile_k if CONFIG.turned else CONFIG.tile_n)
    if CONFIG.turned:
        found = k + ahead, unit.col * (2 if CONFIG.interleaved else 1)
    elif len(CONFIG.panels) > 1:
        found = unit.col + ahead // 2 + ahead % 2 * (weight.codes.rows // 2), k
    else:
        found = unit.col * (2 if CONFIG.interleaved else 1) + ahead, k
    return found


@triton.jit
def codes_by_tma(descriptor, unit, step, CONFIG: tl.constexpr):
    """The same lines' bytes. TMA fills with zeros past the ends."""
    BOX: tl.constexpr = descriptor.block_shape
    PER_BYTE: tl.constexpr = (CONFIG.tile_n if CONFIG.turned else CONFIG.tile_k) // BOX[3]
    k, first = step * CONFIG.tile_k, unit.col * (2 if CONFIG.interleaved else 1)
    if len(CONFIG.panels) > 1:
        box = descriptor.load([tl.where(unit.inner < descriptor.shape[0], unit.inner, 0), first, 0, k // PER_BYTE])
    else:
        line, col = (k, first) if CONFIG.turned else (first, k)
        box = descriptor.load([0, tl.where(unit.inner < descriptor.shape[1], unit.inner, 0), line, col // PER_BYTE])
    return box.reshape(BOX[1] * BOX[2], BOX[3])


@triton.jit
def multiply_decoded(accs, a, b, weight, unit, CONFIG: tl.constexpr):
    """The mainloop for a quantised weight, which is read as it is stored.

    A `swapped` tile is computed transposed. So a few tokens are not padded to 64, and a weight whose lines run along K
    goes from the registers that decode it straight to the tensor cores. Triton arranges that only while `decode` gets
    nothing but loaded values and constants, and its assembly takes one word at a time.
    """
    CODING: tl.constexpr = CONFIG.coding
    COLS: tl.constexpr = CONFIG.tile_n if CONFIG.turned else CONFIG.tile_k
    sums = interleave(accs[0], accs[1]) if len(accs) > 1 else accs[0]
    sums = sums.T if CONFIG.swapped else sums
    tl.assume(unit.begin < unit.end)
    for step in range(unit.begin, unit.end):
        step = tl.cast(step, tl.int32)
        tokens = load_a(a, unit, step * CONFIG.tile_k, True, CONFIG)
        lines, col = lines_of(weight, unit, step, CONFIG)
        if CONFIG.b.tma:
            codes = codes_by_tma(b.descriptor, unit, step, CONFIG)
        else:
            codes = decode.load_codes(weight, unit, lines, col, COLS, CODING)
        scales = decode.load_scales(weight, unit, lines, col, COLS, CODING)
        later_lines, later_col = lines_of(weight, unit, step + PREFETCHED_STEPS, CONFIG)
        decode.prefetch_scales(weight, unit, later_lines, later_col, CODING)
        values = decode.decode(codes, scales, tokens.dtype, CODING)
        if INTERPRETED:
            values, tokens = widen(values), widen(tokens)
        if CONFIG.swapped:
            sums = tl.dot(values.T if CONFIG.turned else values, tokens.T, sums)
        else:
            sums = tl.dot(tokens, values if CONFIG.turned else values.T, sums)
    sums = sums.T if CONFIG.swapped else sums
    return deinterleave(sums) if len(accs) > 1 else (sums,)


@triton.jit
def zero_accumulators(CONFIG: tl.constexpr):
    accs = ()
    for p in tl.static_range(len(CONFIG.panels)):
        accs = accs + (
            tl.full([CONFIG.tile_m, CONFIG.panels[p].width], 0, tl.int32 if CONFIG.integers else tl.float32),
        )
    return accs


@triton.jit
def places_in_tile(CONFIG: tl.constexpr):
    places = ()
    for p in tl.static_range(len(CONFIG.panels)):
        cols = CONFIG.panels[p].start + tl.arange(0, CONFIG.panels[p].width)
        places = places + ((tl.arange(0, CONFIG.tile_m)[:, None], cols[None, :]),)
    return places


@triton.jit
def take_from(accs, partials, unit, back, CONFIG: tl.constexpr):
    slot = slot_behind(unit, tl.program_id(0), back)
    await_flag(partials, slot)
    return add_parked(accs, places_in_tile(CONFIG), partials, slot, None, CONFIG)


@triton.jit
def write_block(output, values, unit, col, ACCESS: tl.constexpr):
    if ACCESS.tma:
        descriptor = output.descriptor
        rounded = narrow(values.T if ACCESS.transposed else values, descriptor.dtype)
        descriptor.store(coordinates(output, unit, unit.row, col, ACCESS), rounded.reshape(descriptor.block_shape))
    else:
        store_block(output.matrix, block_at(unit, unit.row, col, values.shape[0], values.shape[1]), values)


@triton.jit
def load_saved(c, unit, col, CONFIG: tl.constexpr):
    """A slice of the pre-activation that a backward epilogue differentiates."""
    WIDTH: tl.constexpr = CONFIG.slice_n * spread(CONFIG, 1)
    saved = (load_block(c, block_at(unit, unit.row, col * spread(CONFIG, 1), CONFIG.tile_m, WIDTH)),)
    if CONFIG.backward == "halves":
        saved = saved + (load_block(c, block_at(unit, unit.row, col + c.cols // 2, CONFIG.tile_m, WIDTH)),)
    return saved_parts(saved, CONFIG)


@triton.jit
def write_slice(parts, outputs, epilogue, unit, SLICE: tl.constexpr, CONFIG: tl.constexpr):
    col = unit.col + SLICE * CONFIG.slice_n
    block = block_at(unit, unit.row, col, CONFIG.tile_m, CONFIG.slice_n)
    if CONFIG.backward is not None:
        preacts = load_saved(epilogue.c, unit, col, CONFIG)
        values = differentiate(parts[0][SLICE], preacts, load_row_weights(epilogue, block), epilogue, block, CONFIG)
    else:
        products = dequantize([part[SLICE] for part in parts], load_late_scales(epilogue, block, CONFIG), CONFIG)
        if CONFIG.settles:
            products = settle(products, epilogue.sources, block, CONFIG)
        values = finish(products, epilogue, block, CONFIG)
    for index in tl.static_range(len(CONFIG.outputs)):
        write_block(outputs[index], values[index], unit, col * spread(CONFIG, index), CONFIG.outputs[index])


@triton.jit
def write_tile(accs, outputs, epilogue, unit, CONFIG: tl.constexpr):
    parts = slice_parts(accs, CONFIG)
    for s in tl.static_range(len(parts[0])):
        write_slice(parts, outputs, epilogue, unit, s, CONFIG)


@triton.jit
def run_unit(a, bs, scales, outputs, epilogue, partials, log, unit, CONFIG: tl.constexpr):
    started = now(log)
    accs = zero_accumulators(CONFIG)
    if CONFIG.cuts_tiles and (unit.resumes != 0) & (unit.partials > 0):
        accs = take_from(accs, partials, unit, 1, CONFIG)

    if not CONFIG.grouped or unit.begin < unit.end:
        if CONFIG.coding is None:
            accs = multiply(accs, a, bs, scales, unit, CONFIG)
        else:  # all of such a weight comes as `scales`
            accs = multiply_decoded(accs, a, bs[0], scales, unit, CONFIG)

    if CONFIG.cuts_tiles:
        for back in range(tl.where(unit.resumes != 0, 0, unit.partials), 0, -1):
            accs = take_from(accs, partials, unit, back, CONFIG)
    if not CONFIG.cuts_tiles or unit.slot < 0:
        write_tile(accs, outputs, epilogue, unit, CONFIG)
    else:
        park(accs, places_in_tile(CONFIG), partials, unit, unit.slot, CONFIG)
    record(log, unit, started)


@triton.jit
def portable_gemm(
    a_map,
    b0_map,
    b1_map,
    out_map,
    preact0_map,
    preact1_map,
    matrices,
    scales,
    epilogue,
    tiling,
    given_schedule,
    partials,
    scheduler,
    log,
    CONFIG: tl.constexpr,
):
    started = now(log)
    cta = tl.program_id(0)
    ctas = tl.num_programs(0)
    a = Operand(a_map, matrices[0])
    bs = (Operand(b0_map, matrices[1]), Operand(b1_map, matrices[2]))
    outputs = (Operand(out_map, matrices[3]), Operand(preact0_map, matrices[4]), Operand(preact1_map, matrices[5]))
    if CONFIG.awaits_previous:
        pdl_wait()
    schedule = read_schedule(given_schedule, CONFIG)
    IN_TURN: tl.constexpr = scheduler.tickets is None and scheduler.grid_rows is None
    if CONFIG.cuts_tiles or CONFIG.grouped or not IN_TURN:
        turn = first_turn(schedule, tiling, cta, ctas, CONFIG.chiplets)
        unit, turn = draw(schedule, tiling, scheduler, turn, cta, ctas, CONFIG)
        while exists(unit):
            run_unit(a, bs, scales, outputs, epilogue, partials, log, unit, CONFIG)
            unit, turn = draw(schedule, tiling, scheduler, turn, cta, ctas, CONFIG)
    else:
        FLATTEN: tl.constexpr = CONFIG.a.tma and CONFIG.b.tma and log is None  # Triton fails on a record's branch
        for tile in tl.range(remap_cta(cta, ctas, CONFIG.chiplets), schedule.whole, ctas, flatten=FLATTEN):
            unit = locate(tiling, tl.cast(tile, tl.int32), CONFIG.tile_m, CONFIG.out_n, CONFIG)
            run_unit(a, bs, scales, outputs, epilogue, partials, log, unit, CONFIG)
    record(log, no_unit(), started)
