"""The portable kernel: one persistent CTA on each SM, all of whose warps do everything.

It has the schedules, panels, partials and epilogue of the Hopper kernel.
"""

import triton
import triton.language as tl

from tilewright.kernels.dependent_launch import await_previous_kernel
from tilewright.kernels.epilogue import deinterleave, finish
from tilewright.kernels.matrices import coordinates, narrow, store_block
from tilewright.kernels.partials import fetch, park, raise_flag, take_flag
from tilewright.kernels.portable.mainloop import block_at, multiply
from tilewright.kernels.schedules import count_units, draw, hands_over, seat, slot_behind, streams, unit_of


@triton.jit
def zero_accumulators(CONFIG: tl.constexpr):
    accs = ()
    for p in tl.static_range(len(CONFIG.panels)):
        accs = accs + (tl.full([CONFIG.tile_m, CONFIG.panels[p].width], 0.0, tl.float32),)
    return accs


@triton.jit
def place_in_tile(PANEL: tl.constexpr, CONFIG: tl.constexpr):
    cols = CONFIG.panels[PANEL].start + tl.arange(0, CONFIG.panels[PANEL].width)
    return tl.arange(0, CONFIG.tile_m)[:, None], cols[None, :]


@triton.jit
def take_parked(accs, partials, slot, ADD: tl.constexpr, CONFIG: tl.constexpr):
    """Wait for another CTA, then add its accumulators to these, or take them in their place."""
    take_flag(partials, slot)
    taken = ()
    for p in tl.static_range(len(accs)):
        rows, cols = place_in_tile(p, CONFIG)
        parked = fetch(partials, slot, rows, cols, CONFIG)
        taken = taken + (accs[p] + parked if ADD else parked,)
    return taken


@triton.jit
def write_block(output, values, unit, col, block, ACCESS: tl.constexpr):
    if ACCESS.tma:
        rounded = narrow(values.T if ACCESS.transposed else values, output.dtype)
        output.store(coordinates(output, unit, unit.row, col, ACCESS), rounded.reshape(output.block_shape))
    else:
        store_block(output, block, narrow(values, output.base.dtype.element_ty))


@triton.jit
def write_parts(parts, outputs, epilogue, unit, col, CONFIG: tl.constexpr):
    """Finish and store the columns from `col` on, halving them until they are one slice wide."""
    WIDTH: tl.constexpr = parts[0].shape[1]
    if CONFIG.slice_n < WIDTH:
        halves = [part.reshape(CONFIG.tile_m, 2, WIDTH // 2).permute(0, 2, 1).split() for part in parts]
        write_parts([pair[0] for pair in halves], outputs, epilogue, unit, col, CONFIG)
        write_parts([pair[1] for pair in halves], outputs, epilogue, unit, col + WIDTH // 2, CONFIG)
    else:
        block = block_at(unit, unit.row, col, CONFIG.tile_m, WIDTH)
        values = finish(parts, epilogue, block, CONFIG)
        for index in tl.static_range(len(CONFIG.outputs)):
            write_block(outputs[index], values[index], unit, col, block, CONFIG.outputs[index])


@triton.jit
def write_tile(accs, outputs, epilogue, unit, CONFIG: tl.constexpr):
    if CONFIG.interleaved:
        accs = deinterleave(accs[0])
    if CONFIG.gated:
        write_parts(accs, outputs, epilogue, unit, unit.col, CONFIG)
    else:
        for p in tl.static_range(len(accs)):
            write_parts((accs[p],), outputs, epilogue, unit, unit.col + CONFIG.panels[p].start, CONFIG)


@triton.jit
def run_unit(a, bs, outputs, epilogue, schedule, partials, unit, CONFIG: tl.constexpr):
    cta = tl.program_id(0)
    resumes = hands_over(schedule, tl.num_programs(0))
    accs = zero_accumulators(CONFIG)
    if resumes & (unit.partials > 0):
        accs = take_parked(accs, partials, slot_behind(schedule, cta, 1), False, CONFIG)

    accs = multiply(accs, a, bs, unit, CONFIG)

    for places in range(tl.where(resumes, 0, unit.partials), 0, -1):
        accs = take_parked(accs, partials, slot_behind(schedule, cta, places), True, CONFIG)
    if unit.slot < 0:
        write_tile(accs, outputs, epilogue, unit, CONFIG)
    else:
        for p in tl.static_range(len(accs)):
            rows, cols = place_in_tile(p, CONFIG)
            park(accs[p], partials, unit.slot, rows, cols, CONFIG)
        if streams(schedule):
            raise_flag(partials, unit.slot)


@triton.jit
def portable_gemm(a, b0, b1, out, preact0, preact1, epilogue, tiling, schedule, partials, CONFIG: tl.constexpr):
    cta = tl.program_id(0)
    ctas = tl.num_programs(0)
    bs = (b0, b1)
    outputs = (out, preact0, preact1)
    if CONFIG.awaits_previous:
        await_previous_kernel()
    if CONFIG.cuts_tiles:
        for index in range(count_units(schedule, cta, ctas, CONFIG.chiplets)):
            unit = draw(schedule, tiling, cta, ctas, index, CONFIG.chiplets, CONFIG)
            run_unit(a, bs, outputs, epilogue, schedule, partials, unit, CONFIG)
    else:
        FLATTEN: tl.constexpr = CONFIG.a.tma and CONFIG.b.tma
        for tile in tl.range(seat(cta, ctas, CONFIG.chiplets), schedule.whole, ctas, flatten=FLATTEN):
            unit = unit_of(tiling, tile, 0, schedule.steps, -1, 0, CONFIG)
            accs = multiply(zero_accumulators(CONFIG), a, bs, unit, CONFIG)
            write_tile(accs, outputs, epilogue, unit, CONFIG)
