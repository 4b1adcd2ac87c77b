"""The portable kernel: one persistent CTA on each SM, all of whose warps do everything.

It has the schedules, panels, partials and epilogue of the Hopper kernel. Triton's compiler places the barriers within a
CTA. Between CTAs there is one signal, under Stream-K: a CTA that parks a tile raises its flag, and the CTA that takes
the tile waits for that flag and lowers it (`partials.py`).
"""

import triton
import triton.language as tl

from tilewright.kernels.arguments import Operand
from tilewright.kernels.dependent_launch import pdl_wait
from tilewright.kernels.epilogue import finish, slice_parts, spread
from tilewright.kernels.matrices import coordinates, narrow, store_block
from tilewright.kernels.partials import park, take_parked
from tilewright.kernels.portable.mainloop import block_at, multiply
from tilewright.kernels.scales import dequantize, load_late_scales
from tilewright.kernels.schedules import draw, exists, first_turn, no_unit, read_schedule, remap_cta, slot_behind
from tilewright.kernels.tiles import locate
from tilewright.kernels.tracing import now, record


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
    return take_parked(accs, places_in_tile(CONFIG), partials, slot, slot, CONFIG)


@triton.jit
def write_block(output, values, unit, col, ACCESS: tl.constexpr):
    if ACCESS.tma:
        descriptor = output.descriptor
        rounded = narrow(values.T if ACCESS.transposed else values, descriptor.dtype)
        descriptor.store(coordinates(output, unit, unit.row, col, ACCESS), rounded.reshape(descriptor.block_shape))
    else:
        store_block(output.matrix, block_at(unit, unit.row, col, values.shape[0], values.shape[1]), values)


@triton.jit
def write_slice(parts, outputs, epilogue, unit, SLICE: tl.constexpr, CONFIG: tl.constexpr):
    col = unit.col + SLICE * CONFIG.slice_n
    block = block_at(unit, unit.row, col, CONFIG.tile_m, CONFIG.slice_n)
    products = dequantize([part[SLICE] for part in parts], load_late_scales(epilogue, block, CONFIG), CONFIG)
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
        accs = multiply(accs, a, bs, scales, unit, CONFIG)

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
        turn = first_turn(schedule, cta, ctas, CONFIG.chiplets)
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
