"""The loader: draws the CTA's units, tells the other warps, and fills the operand ring."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared, mbarrier

from tilewright.kernels.dependent_launch import await_previous_kernel
from tilewright.kernels.hopper.buffers import as_runs
from tilewright.kernels.hopper.promotion import load_scales
from tilewright.kernels.hopper.rings import first_slot, next_slot, send_unit, wait_empty
from tilewright.kernels.hopper.signals import draw_when_ready, meet, stamp_of
from tilewright.kernels.hopper.threads import find_sources, gather_runs, prefetch_runs, read_runs
from tilewright.kernels.matrices import coordinates
from tilewright.kernels.schedules import draw, exists, first_turn, read_schedule
from tilewright.kernels.tiles import has_rows
from tilewright.triton_versions import partition_barrier, tma_load

PREFETCH_STEPS = gl.constexpr(2)


@gluon.constexpr_function
def tma_bytes(config, teams, bits):
    rows = teams * config.team_m * config.a.tma + config.tile_n * config.b.tma
    return rows * config.tile_k * bits // 8


@gluon.jit
def read_block(matrix, unit, row, step, ROWS: gl.constexpr, ACCESS: gl.constexpr, CONFIG: gl.constexpr):
    """Registers hold one step, so L2 is asked for a later one."""
    k = unit.k + step * CONFIG.tile_k
    later_k = unit.k + gl.minimum(step + PREFETCH_STEPS, unit.end - 1) * CONFIG.tile_k
    if ACCESS.transposed:
        prefetch_runs(matrix, unit, later_k, row, CONFIG.tile_k, ROWS)
        values = read_runs(matrix, unit, k, row, CONFIG.tile_k, ROWS)
    else:
        prefetch_runs(matrix, unit, row, later_k, ROWS, CONFIG.tile_k)
        values = read_runs(matrix, unit, row, k, ROWS, CONFIG.tile_k)
    return values


@gluon.jit
def fill_through_registers(a, bs, ring, cursor, unit, b_col, step, CONFIG: gl.constexpr):
    """Read what TMA cannot, wait for the stage, and write it there."""
    TEAMS: gl.constexpr = CONFIG.teams
    a_blocks = ()
    b_blocks = ()
    for team in gl.static_range(0 if CONFIG.a.tma else TEAMS):
        row = unit.row + team * CONFIG.team_m
        a_blocks = a_blocks + (read_block(a.matrix, unit, row, step, CONFIG.team_m, CONFIG.a, CONFIG),)
    for p in gl.static_range(0 if CONFIG.b.tma else len(CONFIG.panels)):
        col = b_col + CONFIG.panels[p].offset
        b_blocks = b_blocks + (read_block(bs[p].matrix, unit, col, step, CONFIG.panels[p].width, CONFIG.b, CONFIG),)

    wait_empty(ring, cursor)
    for team in gl.static_range(len(a_blocks)):
        as_runs(ring.buffers[0].index(cursor.slot * CONFIG.teams + team)).store(a_blocks[team])
    for p in gl.static_range(len(b_blocks)):
        as_runs(ring.buffers[1 + p].index(cursor.slot)).store(b_blocks[p])
    fence_async_shared()
    partition_barrier()


@gluon.jit
def fill_by_gathering(a, sources, ring, cursor, unit, k, CONFIG: gl.constexpr):
    wait_empty(ring, cursor)
    for team in gl.static_range(len(sources)):
        if has_rows(unit, team * CONFIG.team_m, CONFIG):
            buffer = as_runs(ring.buffers[0].index(cursor.slot * CONFIG.teams + team))
            gather_runs(a.matrix, buffer, sources[team], k)


@gluon.jit
def load_step(a, bs, scales, sources, ring, cursor, unit, step, CONFIG: gl.constexpr):
    TEAMS: gl.constexpr = CONFIG.teams
    BITS: gl.constexpr = ring.buffers[0].dtype.primitive_bitwidth
    b_col = unit.col * (2 if CONFIG.interleaved else 1)
    k = unit.k + step * CONFIG.tile_k
    if CONFIG.a.tma and CONFIG.b.tma:
        wait_empty(ring, cursor)
    elif CONFIG.a.gathered:
        fill_by_gathering(a, sources, ring, cursor, unit, k, CONFIG)
    else:
        fill_through_registers(a, bs, ring, cursor, unit, b_col, step, CONFIG)

    full = ring.full.index(cursor.slot)
    if CONFIG.block_scales is not None:
        load_scales(scales, ring, cursor, unit, step, CONFIG)
    if CONFIG.a.gathered or CONFIG.block_scales is not None:
        async_copy.mbarrier_arrive(full)  # holds the phase open until the copies land
        partition_barrier()
    if not (CONFIG.a.tma or CONFIG.b.tma):
        mbarrier.arrive(full)
    elif has_rows(unit, (TEAMS - 1) * CONFIG.team_m, CONFIG):
        mbarrier.expect(full, tma_bytes(CONFIG, TEAMS, BITS))
    else:
        mbarrier.expect(full, tma_bytes(CONFIG, 1, BITS))
    for p in gl.static_range(len(CONFIG.panels) if CONFIG.b.tma else 0):
        at = coordinates(bs[p], unit, b_col + CONFIG.panels[p].offset, k, CONFIG.b)
        tma_load(bs[p].descriptor, at, full, ring.buffers[1 + p].index(cursor.slot))
    for team in gl.static_range(TEAMS if CONFIG.a.tma else 0):
        if has_rows(unit, team * CONFIG.team_m, CONFIG):
            at = coordinates(a, unit, unit.row + team * CONFIG.team_m, k, CONFIG.a)
            tma_load(a.descriptor, at, full, ring.buffers[0].index(cursor.slot * TEAMS + team))


@gluon.jit
def load_steps(a, bs, scales, sources, ring, cursor, unit, CONFIG: gl.constexpr):
    for step in range(unit.begin, unit.end):
        load_step(a, bs, scales, sources, ring, cursor, unit, step, CONFIG)
        cursor = next_slot(ring, cursor)
    return cursor


@gluon.jit
def run_loader(a, bs, scales, gather, tiling, given_schedule, dealer, units, operands, CONFIG: gl.constexpr):
    GATHERS: gl.constexpr = CONFIG.teams * CONFIG.a.gathered
    cta = gl.program_id(0)
    ctas = gl.num_programs(0)
    if CONFIG.grouped or dealer.tickets is not None:
        await_previous_kernel()
    schedule = read_schedule(given_schedule, CONFIG)
    turn = first_turn(schedule, cta, ctas, 1)
    unit_cursor = first_slot()
    cursor = first_slot()
    going = gl.to_tensor(True)
    while going:
        unit, turn = draw(schedule, tiling, dealer, turn, cta, ctas, CONFIG)
        unit_cursor = send_unit(units, unit_cursor, unit)
        await_previous_kernel()  # here, so that drawing a dense problem's first unit overlaps that kernel
        sources = ()
        for team in gl.static_range(GATHERS):
            sources = sources + (find_sources(gather, operands.buffers[0], unit, team * CONFIG.team_m),)
        cursor = load_steps(a, bs, scales, sources, operands, cursor, unit, CONFIG)
        going = exists(unit)


@gluon.jit
def run_relaying_loader(a, bs, relay, tiling, tickets, units, operands, CONFIG: gl.constexpr):
    """It does all of the CTA's waiting for peers, so the other warps always finish what they were given."""
    stamp = stamp_of(relay)
    sound = meet(relay, stamp)
    unit_cursor = first_slot()
    cursor = first_slot()
    going = gl.to_tensor(True)
    while going:
        wait_empty(units, unit_cursor)  # or one CTA would hoard the units that need no loads
        unit, sound = draw_when_ready(relay, tiling, tickets, stamp, sound, CONFIG)
        going = exists(unit)
        if (unit.row < unit.stop) | ~going:
            unit_cursor = send_unit(units, unit_cursor, unit)
            cursor = load_steps(a, bs, None, (), operands, cursor, unit, CONFIG)
