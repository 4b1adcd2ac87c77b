"""The loader, or producer: it draws the CTA's units, tells the other warps, and fills the operand pipeline.

It loads by TMA where it can. Its own threads read unaligned operands, and gather tokens (`gather.py`). For those,
matrices and buffers are in memory order: a block is some contiguous runs, and the same stretch of each. Block scales
have their own loader.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared, mbarrier

from tilewright.kernels.decode import per_byte
from tilewright.kernels.hopper.decoding import prefetch_step
from tilewright.kernels.hopper.gather import fill_by_gathering, first_sources, next_sources
from tilewright.kernels.hopper.pipeline import (
    advance,
    arrive_full,
    as_runs,
    await_barriers,
    await_cluster_barriers,
    block_at,
    cluster_size,
    copy_layout,
    expect_bytes,
    has_turn,
    index_vectors,
    initial_state,
    instruction,
    panel_buffer,
    receive_unit,
    send_unit,
    tma_fetch,
    tma_prefetch,
    wait_empty,
    with_partner,
)
from tilewright.kernels.matrices import addresses, block_of, coordinates, down, extent, load_block
from tilewright.kernels.pdl import pdl_launch_dependents, pdl_wait
from tilewright.kernels.scales import block_scale_addresses, panel_scale_addresses
from tilewright.kernels.schedules import draw, exists, first_turn, read_schedule
from tilewright.kernels.tiles import COMMON_A, COMMON_B, has_rows
from tilewright.runtime.triton_versions import async_load, partition_barrier

WARM_STEPS = gl.constexpr(4)
LEAD_STEPS = gl.constexpr(5)
"""PDL launches the next kernel this many steps before a unit ends, so that its warm-up keeps DRAM busy."""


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


@gluon.jit
def tma_bytes(edge, unit, BITS: gl.constexpr, CONFIG: gl.constexpr):
    """The bytes that TMA brings into each of a unit's stages."""
    ROW_BLOCKS: gl.constexpr = CONFIG.row_blocks
    rows = 0
    for row_block in gl.static_range(ROW_BLOCKS if CONFIG.a.tma else 0):
        height = CONFIG.consumer_m
        if edge.descriptor is not None:
            height = gl.where(is_edge(edge, unit, row_block * CONFIG.consumer_m), edge.rows, height)
        rows += gl.where(has_rows(unit, row_block * CONFIG.consumer_m, CONFIG), height, 0)
    LINES: gl.constexpr = CONFIG.tile_n // (1 if CONFIG.coding is None else 2 * per_byte(CONFIG.coding))
    return (rows + LINES * CONFIG.b.tma) * (CONFIG.planes * CONFIG.tile_k * BITS // 8)


@gluon.jit
def is_edge(edge, unit, FIRST: gl.constexpr):
    """Whether the block that begins at this row of the tile is the one for which the edge's descriptor is cut."""
    return (unit.stop - unit.row - FIRST == edge.rows) & (edge.rows > 0)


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
def copy_block(matrix, buffer, unit, row, k, ACCESS: gl.constexpr):
    """Start `cp.async`s of 4 bytes for one step's block. They fill with zeros past the matrix's edges.

    It takes a few runs at a time, as the addresses of all would not fit in the registers.
    """
    AT_ONCE: gl.constexpr = 16
    RUNS: gl.constexpr = buffer.shape[0]
    run, start = (k, row) if ACCESS.transposed else (row, k)
    start = start // 2 * 2  # it is so already, but the compiler cannot see through the unit
    block = block_at(unit, run, start, AT_ONCE, buffer.shape[1], copy_layout(buffer.shape[1], gl.num_warps(), 2))
    pointers, step = addresses(matrix, block), down(matrix, unit, gl.to_tensor(AT_ONCE))
    runs_left = gl.where(block.cols < matrix.cols - start, extent(matrix.rows, unit) - run - block.rows, 0)
    instruction("tilewright.disjoint;")
    for done in gl.static_range(0, RUNS, AT_ONCE):
        async_load(buffer.slice(done, AT_ONCE), pointers, runs_left > done)
        pointers += step
    instruction("tilewright.end;")


@gluon.jit
def fill_by_copying(a, bs, pipeline, state, unit, k, CONFIG: gl.constexpr):
    ROW_BLOCKS: gl.constexpr = CONFIG.row_blocks
    wait_empty(pipeline, state)
    for row_block in gl.static_range(0 if CONFIG.a.tma else ROW_BLOCKS):
        buffer = as_runs(pipeline.buffers[0].index(state.slot * ROW_BLOCKS + row_block))
        copy_block(a.matrix, buffer, unit, unit.row + row_block * CONFIG.consumer_m, k, CONFIG.a)
    for p in gl.static_range(0 if CONFIG.b.tma else len(CONFIG.panels)):
        buffer = as_runs(pipeline.buffers[1 + p].index(state.slot))
        copy_block(bs[p].matrix, buffer, unit, panel_column(unit, p, CONFIG), k, CONFIG.b)


@gluon.jit
def plane_at(stage, k, PLANE: gl.constexpr, CONFIG: gl.constexpr):
    """The slot that a plane of a step goes to, and the column that it comes from."""
    return stage * CONFIG.planes + PLANE, k * CONFIG.planes + PLANE * CONFIG.tile_k


@gluon.jit
def fetch_a(a, edge, pipeline, stage, unit, k, ranks, FETCH: gl.constexpr, CONFIG: gl.constexpr):
    ROW_BLOCKS: gl.constexpr = CONFIG.row_blocks
    PLANES: gl.constexpr = CONFIG.planes
    for row_block in gl.static_range(ROW_BLOCKS if CONFIG.a.tma else 0):
        if has_rows(unit, row_block * CONFIG.consumer_m, CONFIG):
            for plane in gl.static_range(PLANES):
                slot, col = plane_at(stage, k, plane, CONFIG)
                at = coordinates(a, unit, unit.row + row_block * CONFIG.consumer_m, col, CONFIG.a)
                descriptor = a.descriptor
                if edge.descriptor is not None and is_edge(edge, unit, row_block * CONFIG.consumer_m):
                    descriptor = edge.descriptor
                buffer = pipeline.buffers[0].index(slot * ROW_BLOCKS + row_block)
                FETCH(descriptor, at, pipeline.full.index(stage), buffer, ranks)


@gluon.jit
def fetch_b(bs, pipeline, stage, unit, k, ranks, FETCH: gl.constexpr, CONFIG: gl.constexpr):
    PLANES: gl.constexpr = CONFIG.planes
    for p in gl.static_range(len(CONFIG.panels) if CONFIG.b.tma else 0):
        for plane in gl.static_range(PLANES):
            slot, col = plane_at(stage, k, plane, CONFIG)
            at = coordinates(bs[p % 2], unit, panel_column(unit, p, CONFIG), col // CONFIG.packing, CONFIG.b)
            FETCH(bs[p % 2].descriptor, at, pipeline.full.index(stage), panel_buffer(pipeline, slot, p, CONFIG), ranks)


@gluon.jit
def open_stage(a, bs, edge, gather, sources, pipeline, state, unit, step, CONFIG: gl.constexpr):
    """Wait for an empty stage, do the threads' part of filling it, and tell its barrier to expect TMA's bytes."""
    BITS: gl.constexpr = pipeline.buffers[0].dtype.primitive_bitwidth
    if CONFIG.a.tma and CONFIG.b.tma:
        wait_empty(pipeline, state)
    elif CONFIG.a.gathered:
        fill_by_gathering(a, gather, sources, pipeline, state, unit, unit.k + step * CONFIG.tile_k, CONFIG)
    elif CONFIG.copies_words:
        fill_by_copying(a, bs, pipeline, state, unit, unit.k + step * CONFIG.tile_k, CONFIG)
    else:
        fill_through_registers(a, bs, pipeline, state, unit, step, CONFIG)

    full = pipeline.full.index(state.slot)
    if CONFIG.a.gathered or CONFIG.copies_words:
        async_copy.mbarrier_arrive(full)  # holds the phase open until the copies land
        partition_barrier()
    if not (CONFIG.a.tma or CONFIG.b.tma):
        mbarrier.arrive(full)
    else:
        expect_bytes(full, tma_bytes(edge, unit, BITS, CONFIG))


@gluon.jit
def load_steps(a, bs, edge, gather, weight, sources, pipeline, state, unit, COMMON: gl.constexpr, CONFIG: gl.constexpr):
    """Load all K steps of a unit.

    Each kind of cluster has its own loop, as a small tile's step leaves the loader no time to choose.
    """
    B_BIT: gl.constexpr = COMMON & COMMON_A
    for step in range(unit.begin, unit.end):
        if CONFIG.warms_up and step == gl.maximum(unit.end - LEAD_STEPS, unit.begin):
            pdl_launch_dependents()
        k = unit.k + step * CONFIG.tile_k
        following = next_sources(sources, gather, unit, step, CONFIG)
        open_stage(a, bs, edge, gather, sources, pipeline, state, unit, step, CONFIG)
        if not COMMON & COMMON_B:
            fetch_b(bs, pipeline, state.slot, unit, k, None, tma_fetch, CONFIG)
        elif has_turn(step, B_BIT):
            fetch_b(bs, pipeline, state.slot, unit, k, with_partner(B_BIT), tma_fetch, CONFIG)
        if not COMMON & COMMON_A:
            fetch_a(a, edge, pipeline, state.slot, unit, k, None, tma_fetch, CONFIG)
        elif has_turn(step, 0):
            fetch_a(a, edge, pipeline, state.slot, unit, k, with_partner(0), tma_fetch, CONFIG)
        if CONFIG.coding is not None:
            prefetch_step(weight, unit, step, CONFIG)
        sources, state = following, advance(pipeline, state)
    return state


@gluon.jit
def load_unit(a, bs, edge, gather, weight, pipeline, state, unit, CONFIG: gl.constexpr):
    sources = first_sources(gather, pipeline.buffers[0], unit, CONFIG)
    if not CONFIG.can_cluster or cluster_size() == 1:
        state = load_steps(a, bs, edge, gather, weight, sources, pipeline, state, unit, 0, CONFIG)
    elif unit.common == COMMON_A:
        state = load_steps(a, bs, edge, gather, weight, sources, pipeline, state, unit, COMMON_A, CONFIG)
    elif CONFIG.grouped or unit.common == COMMON_B:
        state = load_steps(a, bs, edge, gather, weight, sources, pipeline, state, unit, COMMON_B, CONFIG)
    else:
        state = load_steps(a, bs, edge, gather, weight, sources, pipeline, state, unit, COMMON_A | COMMON_B, CONFIG)
    return state


@gluon.jit
def warm_up(a, bs, edge, pipeline, tiling, unit, CONFIG: gl.constexpr):
    """Prefetch the first steps into L2, which stays coherent with whatever the previous kernel has yet to write.

    The tiles that need a block take a step each, so that it is asked for once.
    """
    end = gl.minimum(unit.begin + WARM_STEPS, unit.end)
    for step in range(unit.begin + unit.row // CONFIG.tile_m, end, tiling.rows):
        fetch_b(bs, pipeline, 0, unit, step * CONFIG.tile_k, None, tma_prefetch, CONFIG)
    for step in range(unit.begin + unit.col // CONFIG.out_n, end, tiling.cols):
        fetch_a(a, edge, pipeline, 0, unit, step * CONFIG.tile_k, None, tma_prefetch, CONFIG)


@gluon.jit
def run_loader(a, bs, edge, gather, weight, tiling, given_schedule, scheduler, units, operands, CONFIG: gl.constexpr):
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
        if starting:  # only now, so that a dense problem's first draw overlaps the setting up and the previous kernel
            if CONFIG.warms_up:
                warm_up(a, bs, edge, operands, tiling, unit, CONFIG)
            await_barriers()
            if CONFIG.can_cluster:
                await_cluster_barriers()
            pdl_wait(LAUNCH_DEPENDENTS=not CONFIG.warms_up)  # otherwise `load_steps` does
        unit_state = send_unit(units, unit_state, unit)
        state = load_unit(a, bs, edge, gather, weight, operands, state, unit, CONFIG)
        starting, going = gl.to_tensor(False), exists(unit)
    if CONFIG.can_cluster and cluster_size() > 1:  # or the last arrivals could land in a later CTA's shared memory
        for _ in range(CONFIG.stages):
            wait_empty(operands, state)
            state = advance(operands, state)


@gluon.jit
def run_scale_loader(scales, units, operands, CONFIG: gl.constexpr):
    """The role that copies block scales. In the loader, their addresses would hold up TMA for much of a step."""
    pdl_wait(LAUNCH_DEPENDENTS=False)
    state = initial_state()
    unit, unit_state = receive_unit(units, initial_state())
    while exists(unit):
        for step in range(unit.begin, unit.end):
            wait_empty(operands, state)
            load_scales(scales, operands, state, unit, step, CONFIG)
            async_copy.mbarrier_arrive(operands.full.index(state.slot))  # holds the phase open until the copies land
            arrive_full(operands, state)
            state = advance(operands, state)
        unit, unit_state = receive_unit(units, unit_state)
