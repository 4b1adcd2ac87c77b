"""The FP8 mainloop. Tensor cores keep about 14 bits of a sum, so each step starts afresh and is then added in fp32.

That addition also applies the scales of the step's blocks, which the loader brings with the operands. It leaves the
tensor cores to the other team. Panels take turns, so that one panel's worth of registers holds the step.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from tilewright.kernels.hopper.buffers import factors
from tilewright.kernels.hopper.rings import Cursor, next_slot, release_previous_stage, wait_full
from tilewright.kernels.scales import block_scale_addresses, panel_scale_addresses, scales_across
from tilewright.runtime.triton_versions import SINKS_ARITHMETIC, async_load


@gluon.jit
def allocate_scale_buffers(CONFIG: gl.constexpr):
    """They follow the operands' own in the ring, in the same order."""
    LAYOUT: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    buffers = (gl.allocate_shared_memory(gl.float32, [CONFIG.stages * CONFIG.teams, CONFIG.team_m], LAYOUT),)
    for p in gl.static_range(len(CONFIG.panels)):
        buffers = buffers + (gl.allocate_shared_memory(gl.float32, [CONFIG.stages, scales_across(CONFIG, p)], LAYOUT),)
    return buffers


@gluon.jit
def places_in(buffer):
    return gl.arange(0, buffer.shape[0], gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))


@gluon.jit
def load_scales(scales, ring, cursor, unit, step, CONFIG: gl.constexpr):
    """Start copies of 4 bytes each, which unlike TMA can follow any strides."""
    FIRST: gl.constexpr = 1 + len(CONFIG.panels)
    TEAMS: gl.constexpr = CONFIG.teams
    for team in gl.static_range(TEAMS):
        buffer = ring.buffers[FIRST].index(cursor.slot * TEAMS + team)
        rows = team * CONFIG.team_m + places_in(buffer)
        async_load(buffer, block_scale_addresses(scales.a, unit, unit.row, rows, step, CONFIG))
    for p in gl.static_range(len(CONFIG.panels)):
        buffer = ring.buffers[FIRST + 1 + p].index(cursor.slot)
        async_load(buffer, panel_scale_addresses(scales.b, unit, places_in(buffer), step, p, CONFIG))


@gluon.jit
def await_stage(accs, ring, cursor, TEAM: gl.constexpr, CONFIG: gl.constexpr):
    """Wait until it is full. Returns its scales, if it has any: the rows', then each panel's, in the sums' layout."""
    FIRST: gl.constexpr = 1 + len(CONFIG.panels)
    wait_full(ring, cursor)
    scales = ()
    if CONFIG.block_scales is not None:
        scales = (
            read_scales(ring.buffers[FIRST].index(cursor.slot * CONFIG.teams + TEAM), accs[0], not CONFIG.swapped),
        )
        for p in gl.static_range(len(accs)):
            scales = scales + (read_scales(ring.buffers[FIRST + 1 + p].index(cursor.slot), accs[p], CONFIG.swapped),)
    return scales


@gluon.jit
def read_scales(buffer, acc, DOWN: gl.constexpr):
    return buffer.load(gl.SliceLayout(1 if DOWN else 0, acc.type.layout)).expand_dims(1 if DOWN else 0)


@gluon.jit
def promote(acc, sums, scales, PANEL: gl.constexpr, CONFIG: gl.constexpr):
    if CONFIG.block_scales is None:
        acc += sums
    else:
        acc = gl.fma(sums, scales[0] * scales[1 + PANEL], acc)
    if SINKS_ARITHMETIC and len(CONFIG.panels) > PANEL + 1:  # a use, which nothing is left to wait for
        acc = warpgroup_mma_wait(0, (acc,))
    return acc


@gluon.jit
def multiply_and_promote(accs, ring, cursor, steps, TEAM: gl.constexpr, CONFIG: gl.constexpr):
    """Between two products a team only adds. It does all else while one is in flight."""
    PANELS: gl.constexpr = len(accs)
    TWINS: gl.constexpr = CONFIG.panels[0].width == CONFIG.panels[PANELS - 1].width
    never = steps < 0
    scales = await_stage(accs, ring, cursor, TEAM, CONFIG)
    for step in range(steps):
        following = next_slot(ring, cursor)
        updated = ()
        sums = gl.zeros_like(accs[0])
        for p in gl.static_range(PANELS):
            left, right = factors(ring, cursor, TEAM, p, CONFIG)
            if p > 0 and TWINS:  # unless it must reuse the registers, ptxas starts it among the additions, and spills
                pending = warpgroup_mma(left, right, sums, use_acc=never, is_async=True)
            else:
                pending = warpgroup_mma(left, right, gl.zeros_like(accs[p]), use_acc=False, is_async=True)
            if p == 0:
                release_previous_stage(ring, cursor, step > 0, CONFIG)
            if p == PANELS - 1:
                more = step + 1 < steps
                ahead = Cursor(gl.where(more, following.slot, cursor.slot), gl.where(more, following.lap, cursor.lap))
                next_scales = await_stage(accs, ring, ahead, TEAM, CONFIG)
            sums = warpgroup_mma_wait(0, (pending,))
            updated = updated + (promote(accs[p], sums, scales, p, CONFIG),)
        accs, scales, cursor = updated, next_scales, following
    release_previous_stage(ring, cursor, True, CONFIG)
    return accs, cursor
