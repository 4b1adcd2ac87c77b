"""The loader, or producer: it draws the CTA's units, tells the other warps, and fills the operand pipeline.

It loads by TMA where it can. Its own threads read unaligned operands, gather rows, and copy block scales. For those,
matrices and buffers are in memory order: a block is some contiguous runs, and the same stretch of each.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared, mbarrier

from tilewright.kernels.hopper.pipeline import (
    advance,
    as_runs,
    await_cluster_barriers,
    block_at,
    cluster_size,
    copy_layout,
    has_turn,
    index_vectors,
    initial_state,
    panel_buffer,
    send_unit,
    tma_fetch,
    tma_prefetch,
    wait_empty,
    with_partner,
)
from tilewright.kernels.matrices import addresses, block_of, coordinates, extent, load_block
from tilewright.kernels.pdl import pdl_launch_dependents, pdl_wait
from tilewright.kernels.scales import block_scale_addresses, panel_scale_addresses
from tilewright.kernels.schedules import draw, exists, first_turn, read_schedule
from tilewright.kernels.tiles import COMMON_A, COMMON_B, has_rows
from tilewright.runtime.triton_versions import async_load, partition_barrier

WARM_STEPS = gl.constexpr(4)
LEAD_STEPS = gl.constexpr(5)
"""PDL launches the next kernel this many steps before a unit ends, so that its warm-up keeps DRAM busy."""


@gluon.constexpr_function
def gather_layout(length, warps, dtype):
    return copy_layout(length, warps, 128 // dtype.primitive_bitwidth)


@gluon.jit
def find_sources(gather, buffers, unit, FIRST: gl.constexpr):
    """The source row in A of each of one buffer's rows, from the unit's row `FIRST` on.

    Those past the end of the group repeat its last row. Their results are dropped, and masks would take registers.
    """
    LAYOUT: gl.constexpr = gather_layout(buffers.shape[4], gl.num_warps(), buffers.dtype)
    rows = FIRST + gl.arange(0, buffers.shape[3], gl.SliceLayout(1, LAYOUT))
    rows = gl.minimum(rows, unit.stop - 1 - unit.row)
    return gl.load(gather.slots + unit.row + rows, unit.begin < unit.end, other=0) // gather.repeats


@gluon.jit
def gather_runs(matrix, buffer, sources, start):
    """Start a `cp.async` of the rows `sources`, which fills with zeros past the last column."""
    LAYOUT: gl.constexpr = gather_layout(buffer.shape[1], gl.num_warps(), buffer.dtype)
    cols = gl.arange(0, buffer.shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
    pointers = matrix.base + start + cols + sources[:, None].to(gl.int64) * matrix.row_stride
    async_load(buffer, pointers, cols < matrix.cols - start)


@gluon.jit
def read_runs(matrix, unit, run, start, RUNS: gl.constexpr, LENGTH: gl.constexpr):
    return load_block(matrix, block_at(unit, run, start, RUNS, LENGTH, copy_layout(LENGTH, gl.num_warps(), 2)))


@gluon.jit
def prefetch_runs(matrix, unit, run, start, RUNS: gl.constexpr, LENGTH: gl.constexpr):
    """Bring a block into L2, by asking for the last element of every 64 bytes of it."""
    LINE: gl.constexpr = min(512 // matrix.base.dtype.element_ty.primitive_bitwidth, LENGTH)
    runs, lines = index_vectors(RUNS, LENGTH // LINE, copy_layout(LENGTH // LINE, gl.num_warps(), 1))
    rows = gl.minimum(runs, extent(matrix.rows, unit) - 1 - run)
    cols = gl.minimum(lines * LINE + (LINE - 1), extent(matrix.cols, unit) - 1 - start)
    pointers = addresses(matrix, block_of(unit, run, start, rows, cols))
    gl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [pointers], gl.int32, is_pure=False, pack=1)


@gluon.jit
def places_in(buffer):
    return gl.arange(0, buffer.shape[0], gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))


@gluon.jit
def load_scales(scales, pipeline, state, unit, step, CONFIG: gl.constexpr):
    """Start the copies of a step's block scales. They move 4 bytes each, and so unlike TMA can follow any strides."""
    FIRST: gl.constexpr = 1 + len(CONFIG.panels)
    ROW_BLOCKS: gl.constexpr = CONFIG.row_blocks
    for row_block in gl.static_range(ROW_BLOCKS):
        buffer = pipeline.buffers[FIRST].index(state.slot * ROW_BLOCKS + row_block)
        rows = row_block * CONFIG.consumer_m + places_in(buffer)
        async_load(buffer, block_scale_addresses(scales.a, unit, unit.row, rows, step, CONFIG))
    for p in gl.static_range(len(CONFIG.panels)):
        buffer = pipeline.buffers[FIRST + 1 + p].index(state.slot)
        async_load(buffer, panel_scale_addresses(scales.b, unit, places_in(buffer), step, p, CONFIG))


@gluon.constexpr_function
def tma_bytes(config, row_blocks, bits):
    """The bytes that TMA brings into one stage, if the group reaches into this many blocks of rows."""
    rows = row_blocks * config.consumer_m * config.a.tma + config.tile_n * config.b.tma
    return rows * config.tile_k * bits // 8


@gluon.jit
def panel_column(unit, PANEL: gl.constexpr, CONFIG: gl.constexpr):
    return unit.col * (2 if CONFIG.interleaved else 1) + CONFIG.panels[PANEL].offset


@gluon.jit
def read_block(matrix, unit, row, step, ROWS: gl.constexpr, ACCESS: gl.constexpr, CONFIG: gl.constexpr):
    """Read one step's block into registers.

    Registers hold one step, so L2 is asked for the next. That comes last, or the loads would queue behind it.
    """
    k = unit.k + step * CONFIG.tile_k
    next_k = unit.k + gl.minimum(step + 1, unit.end - 1) * CONFIG.tile_k
    if ACCESS.transposed:
        values = read_runs(matrix, unit, k, row, CONFIG.tile_k, ROWS)
        prefetch_runs(matrix, unit, next_k, row, CONFIG.tile_k, ROWS)
    else:
        values = read_runs(matrix, unit, row, k, ROWS, CONFIG.tile_k)
        prefetch_runs(matrix, unit, row, next_k, ROWS, CONFIG.tile_k)
    return values


@gluon.jit
def fill_through_registers(a, bs, pipeline, state, unit, step, CONFIG: gl.constexpr):
    """Read the operands that TMA cannot, wait for the stage to be empty, and write them there."""
    ROW_BLOCKS: gl.constexpr = CONFIG.row_blocks
    a_blocks = ()
    b_blocks = ()
    for row_block in gl.static_range(0 if CONFIG.a.tma else ROW_BLOCKS):
        row = unit.row + row_block * CONFIG.consumer_m
        a_blocks = a_blocks + (read_block(a.matrix, unit, row, step, CONFIG.consumer_m, CONFIG.a, CONFIG),)
    for p in gl.static_range(0 if CONFIG.b.tma else len(CONFIG.panels)):
        col = panel_column(unit, p, CONFIG)
        b_blocks = b_blocks + (read_block(bs[p].matrix, unit, col, step, CONFIG.panels[p].width, CONFIG.b, CONFIG),)

    wait_empty(pipeline, state)
    for row_block in gl.static_range(len(a_blocks)):
        as_runs(pipeline.buffers[0].index(state.slot * CONFIG.row_blocks + row_block)).store(a_blocks[row_block])
    for p in gl.static_range(len(b_blocks)):
        as_runs(pipeline.buffers[1 + p].index(state.slot)).store(b_blocks[p])
    fence_async_shared()
    partition_barrier()


@gluon.jit
def fill_by_gathering(a, sources, pipeline, state, unit, k, CONFIG: gl.constexpr):
    wait_empty(pipeline, state)
    for row_block in gl.static_range(len(sources)):
        if has_rows(unit, row_block * CONFIG.consumer_m, CONFIG):
            buffer = as_runs(pipeline.buffers[0].index(state.slot * CONFIG.row_blocks + row_block))
            gather_runs(a.matrix, buffer, sources[row_block], k)


@gluon.jit
def fetch_a(a, pipeline, slot, unit, k, ranks, FETCH: gl.constexpr, CONFIG: gl.constexpr):
    ROW_BLOCKS: gl.constexpr = CONFIG.row_blocks
    for row_block in gl.static_range(ROW_BLOCKS if CONFIG.a.tma else 0):
        if has_rows(unit, row_block * CONFIG.consumer_m, CONFIG):
            at = coordinates(a, unit, unit.row + row_block * CONFIG.consumer_m, k, CONFIG.a)
            FETCH(
                a.descriptor,
                at,
                pipeline.full.index(slot),
                pipeline.buffers[0].index(slot * ROW_BLOCKS + row_block),
                ranks,
            )


@gluon.jit
def fetch_b(bs, pipeline, slot, unit, k, ranks, FETCH: gl.constexpr, CONFIG: gl.constexpr):
    for p in gl.static_range(len(CONFIG.panels) if CONFIG.b.tma else 0):
        at = coordinates(bs[p % 2], unit, panel_column(unit, p, CONFIG), k, CONFIG.b)
        FETCH(bs[p % 2].descriptor, at, pipeline.full.index(slot), panel_buffer(pipeline, slot, p, CONFIG), ranks)


@gluon.jit
def open_stage(a, bs, scales, sources, pipeline, state, unit, step, CONFIG: gl.constexpr):
    """Wait for an empty stage, do the threads' part of filling it, and tell its barrier to expect TMA's bytes."""
    ROW_BLOCKS: gl.constexpr = CONFIG.row_blocks
    BITS: gl.constexpr = pipeline.buffers[0].dtype.primitive_bitwidth
    if CONFIG.a.tma and CONFIG.b.tma:
        wait_empty(pipeline, state)
    elif CONFIG.a.gathered:
        fill_by_gathering(a, sources, pipeline, state, unit, unit.k + step * CONFIG.tile_k, CONFIG)
    else:
        fill_through_registers(a, bs, pipeline, state, unit, step, CONFIG)

    full = pipeline.full.index(state.slot)
    if CONFIG.block_scales is not None:
        load_scales(scales, pipeline, state, unit, step, CONFIG)
    if CONFIG.a.gathered or CONFIG.block_scales is not None:
        async_copy.mbarrier_arrive(full)  # holds the phase open until the copies land
        partition_barrier()
    if not (CONFIG.a.tma or CONFIG.b.tma):
        mbarrier.arrive(full)
    elif has_rows(unit, (ROW_BLOCKS - 1) * CONFIG.consumer_m, CONFIG):
        mbarrier.expect(full, tma_bytes(CONFIG, ROW_BLOCKS, BITS))
    else:
        mbarrier.expect(full, tma_bytes(CONFIG, 1, BITS))


@gluon.jit
def load_steps(a, bs, scales, sources, pipeline, state, unit, COMMON: gl.constexpr, CONFIG: gl.constexpr):
    """Load all K steps of a unit.

    Each kind of cluster has its own loop, as a small tile's step leaves the loader no time to choose.
    """
    B_BIT: gl.constexpr = COMMON & COMMON_A
    for step in range(unit.begin, unit.end):
        if CONFIG.warms_up and step == gl.maximum(unit.end - LEAD_STEPS, unit.begin):
            pdl_launch_dependents()
        k = unit.k + step * CONFIG.tile_k
        open_stage(a, bs, scales, sources, pipeline, state, unit, step, CONFIG)
        if not COMMON & COMMON_B:
            fetch_b(bs, pipeline, state.slot, unit, k, None, tma_fetch, CONFIG)
        elif has_turn(step, B_BIT):
            fetch_b(bs, pipeline, state.slot, unit, k, with_partner(B_BIT), tma_fetch, CONFIG)
        if not COMMON & COMMON_A:
            fetch_a(a, pipeline, state.slot, unit, k, None, tma_fetch, CONFIG)
        elif has_turn(step, 0):
            fetch_a(a, pipeline, state.slot, unit, k, with_partner(0), tma_fetch, CONFIG)
        state = advance(pipeline, state)
    return state


@gluon.jit
def load_unit(a, bs, scales, gather, pipeline, state, unit, CONFIG: gl.constexpr):
    GATHERS: gl.constexpr = CONFIG.row_blocks * CONFIG.a.gathered
    sources = ()
    for row_block in gl.static_range(GATHERS):
        sources = sources + (find_sources(gather, pipeline.buffers[0], unit, row_block * CONFIG.consumer_m),)
    if not CONFIG.can_cluster or cluster_size() == 1:
        state = load_steps(a, bs, scales, sources, pipeline, state, unit, 0, CONFIG)
    elif unit.common == COMMON_A:
        state = load_steps(a, bs, scales, sources, pipeline, state, unit, COMMON_A, CONFIG)
    elif CONFIG.grouped or unit.common == COMMON_B:
        state = load_steps(a, bs, scales, sources, pipeline, state, unit, COMMON_B, CONFIG)
    else:
        state = load_steps(a, bs, scales, sources, pipeline, state, unit, COMMON_A | COMMON_B, CONFIG)
    return state


@gluon.jit
def warm_up(a, bs, pipeline, tiling, unit, CONFIG: gl.constexpr):
    """Prefetch the first steps into L2, which stays coherent with whatever the previous kernel has yet to write.

    The tiles that need a block take a step each, so that it is asked for once.
    """
    end = gl.minimum(unit.begin + WARM_STEPS, unit.end)
    for step in range(unit.begin + unit.row // CONFIG.tile_m, end, tiling.rows):
        fetch_b(bs, pipeline, 0, unit, step * CONFIG.tile_k, None, tma_prefetch, CONFIG)
    for step in range(unit.begin + unit.col // CONFIG.out_n, end, tiling.cols):
        fetch_a(a, pipeline, 0, unit, step * CONFIG.tile_k, None, tma_prefetch, CONFIG)


@gluon.jit
def run_loader(a, bs, scales, gather, tiling, given_schedule, scheduler, units, operands, CONFIG: gl.constexpr):
    cta = gl.program_id(0)
    ctas = gl.num_programs(0)
    if CONFIG.grouped or scheduler.tickets is not None:
        pdl_wait(LAUNCH_DEPENDENTS=False)
    schedule = read_schedule(given_schedule, CONFIG)
    turn = first_turn(schedule, tiling, cta, ctas, 1)
    unit_state = initial_state()
    state = initial_state()
    starting = gl.to_tensor(True)
    going = gl.to_tensor(True)
    in_pair = CONFIG.can_cluster and CONFIG.grouped and cluster_size() > 1
    while going:
        unit, turn = draw(schedule, tiling, scheduler, turn, cta, ctas, CONFIG, in_pair)
        if CONFIG.warms_up and starting:  # first, as nobody can use the unit until these bytes have come
            warm_up(a, bs, operands, tiling, unit, CONFIG)
        unit_state = send_unit(units, unit_state, unit)
        if starting:  # only now, so that drawing a dense problem's first unit overlaps the previous kernel
            if CONFIG.can_cluster:
                await_cluster_barriers()
            pdl_wait(LAUNCH_DEPENDENTS=not CONFIG.warms_up)  # otherwise `load_steps` does
        state = load_unit(a, bs, scales, gather, operands, state, unit, CONFIG)
        starting, going = gl.to_tensor(False), exists(unit)
    if CONFIG.can_cluster:  # or the last arrivals could land in a later CTA's shared memory
        for _ in range(CONFIG.stages):
            wait_empty(operands, state)
            state = advance(operands, state)
