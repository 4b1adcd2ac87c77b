"""The FP8 mainloop. Tensor cores keep about 14 bits of a sum, so each step starts afresh and is then added in fp32.

That addition also applies the scales of the step's blocks, which the loader brings with the operands. It leaves the
tensor cores to the other team. Panels take turns, so that one panel's worth of registers holds the step.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from tilewright.kernels.hopper.buffers import factors
from tilewright.kernels.hopper.rings import mark_previous_empty, next_slot, wait_full
from tilewright.kernels.scales import block_scale_addresses, panel_scale_addresses, scales_across
from tilewright.triton_versions import async_load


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
def read_scales(acc, ring, cursor, TEAM: gl.constexpr, PANEL: gl.constexpr, CONFIG: gl.constexpr):
    FIRST: gl.constexpr = 1 + len(CONFIG.panels)
    down = ring.buffers[FIRST].index(cursor.slot * CONFIG.teams + TEAM)
    across = ring.buffers[FIRST + 1 + PANEL].index(cursor.slot)
    if CONFIG.swapped:
        down, across = across, down
    return down.load(gl.SliceLayout(1, acc.type.layout))[:, None], across.load(gl.SliceLayout(0, acc.type.layout))[
        None, :
    ]


@gluon.jit
def add_step(acc, ring, cursor, step, TEAM: gl.constexpr, PANEL: gl.constexpr, CONFIG: gl.constexpr):
    # A second panel need not wait. But ptxas would start it among the first one's additions, and spill.
    wait_full(ring, cursor)
    left, right = factors(ring, cursor, TEAM, PANEL, CONFIG)
    pending = warpgroup_mma(left, right, gl.zeros_like(acc), use_acc=False, is_async=True)
    if CONFIG.block_scales is not None:
        down, across = read_scales(acc, ring, cursor, TEAM, PANEL, CONFIG)
    if PANEL == 0:  # here, where the team would only wait
        mark_previous_empty(ring, cursor, step > 0)
    sums = warpgroup_mma_wait(0, (pending,))
    return acc + sums if CONFIG.block_scales is None else gl.fma(sums, down * across, acc)


@gluon.jit
def multiply_and_promote(accs, ring, cursor, steps, TEAM: gl.constexpr, CONFIG: gl.constexpr):
    for step in range(steps):
        updated = ()
        for p in gl.static_range(len(accs)):
            updated = updated + (add_step(accs[p], ring, cursor, step, TEAM, p, CONFIG),)
        accs = updated
        cursor = next_slot(ring, cursor)
    mark_previous_empty(ring, cursor, True)
    return accs, cursor
