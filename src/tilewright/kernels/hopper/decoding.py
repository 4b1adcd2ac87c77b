"""The mainloop for a quantised weight, which consumers decode in the registers that WGMMA reads.

The tile is swapped, so the weight's lines take WGMMA's 64-row side. It has one wide consumer, each of whose warps takes
16 lines of each panel. TMA brings the codes as they are stored.

WGMMA wants the four threads of a *quad* to take turns along a line, at pairs of values. Each thread *owns* a quarter of
the line's step, and loads that quarter's scales, a step ahead. A *chunk*, of 32 columns, is then decoded in one of two
ways:

    in order    Each thread picks its own byte from every word, and gets the factors from their owner.
    permuted    Each thread decodes the words that it owns, and the tokens' columns are permuted to match.

The second saves a third of the instructions, but two more warps, the *permuter*, must rewrite the tokens in shared
memory. That pays for up to 64 rows.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_init,
    warpgroup_mma_wait,
)

from tilewright.kernels.decode import (
    byte_of,
    factors_of,
    groups_in,
    nibbles_apart,
    per_byte,
    prefetch_scales,
    scales_at,
    values_of,
)
from tilewright.kernels.hopper.pipeline import (
    advance,
    arrive_full,
    as_runs,
    begin_by_warps,
    index_vectors,
    initial_state,
    instruction,
    receive_unit,
    release_previous_stage,
    wait_full,
)
from tilewright.kernels.schedules import exists
from tilewright.runtime.triton_versions import partition_barrier

CHUNK = gl.constexpr(32)


@gluon.constexpr_function
def lines_layout(warps, length, lanes):
    """The lines as in WGMMA's left operand. These two bits of a column's number pick a thread of a quad."""
    across = [1 << bit for bit in range(length.bit_length() - 1) if 1 << bit not in lanes]
    return gl.DistributedLinearLayout(
        reg_bases=[*[[0, each] for each in across], [8, 0]],
        lane_bases=[*[[0, each] for each in lanes], [1, 0], [2, 0], [4, 0]],
        warp_bases=[[16 << bit, 0] for bit in range(warps.bit_length() - 1)],
        block_bases=[],
        shape=[16 * warps, length],
    )


@gluon.constexpr_function
def pairs_layout(warps):
    """For a chunk's pairs of values: by line, by turn, and by thread of the quad."""
    return gl.DistributedLinearLayout(
        reg_bases=[[0, 1, 0], [0, 2, 0], [8, 0, 0]],
        lane_bases=[[0, 0, 1], [0, 0, 2], [1, 0, 0], [2, 0, 0], [4, 0, 0]],
        warp_bases=[[16 << bit, 0, 0] for bit in range(warps.bit_length() - 1)],
        block_bases=[],
        shape=[16 * warps, 4, 4],
    )


@gluon.jit
def first_line(weight, unit, PANEL: gl.constexpr, CONFIG: gl.constexpr):
    first = unit.col * (2 if CONFIG.interleaved else 1) + CONFIG.panels[PANEL].offset
    if CONFIG.gated and PANEL == 1:
        first += weight.codes.rows // 2
    return first


@gluon.jit
def prefetch_step(weight, unit, step, CONFIG: gl.constexpr):
    """The loader asks the caches for the scales of each step that it loads."""
    for p in gl.static_range(len(CONFIG.panels)):
        ahead = gl.arange(0, CONFIG.panels[p].width, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
        lines = first_line(weight, unit, p, CONFIG) + ahead
        prefetch_scales(weight, unit, lines, step * CONFIG.tile_k, gl.constexpr(CONFIG.coding))


@gluon.jit
def load_scales(weight, unit, step, CONFIG: gl.constexpr):
    """The scales of each thread's quarter of a step, by panel and then by group.

    Lines past the end take the last one's, and are dropped.
    """
    CODING: gl.constexpr = CONFIG.coding
    ahead, owners = index_vectors(16 * gl.num_warps(), 4, gl.SliceLayout(1, pairs_layout(gl.num_warps())))
    first = owners * groups_in(CODING, CONFIG.tile_k) // 4
    scales = ()
    for p in gl.static_range(len(CONFIG.panels)):
        lines = gl.minimum(first_line(weight, unit, p, CONFIG) + ahead, weight.codes.rows - 1)
        for group in gl.static_range(groups_in(CODING, CONFIG.tile_k // 4)):
            found = scales_at(weight, unit, lines, step * CONFIG.tile_k, CONFIG.tile_k, first + group, None, CODING)
            scales = scales + (found,)
    return scales


@gluon.jit
def own_words(buffer):
    """The words of each thread's quarter, four at a time."""
    LINES: gl.constexpr = buffer.shape[0]
    RUN: gl.constexpr = buffer.shape[1] // 4
    words = buffer.load(lines_layout(gl.num_warps(), 4 * RUN, (RUN, 2 * RUN)))
    fours = words.reshape(LINES, 4, 2, 4).permute(0, 3, 1, 2).split()
    return [gl.convert_layout(each, pairs_layout(gl.num_warps()), True).to(gl.uint32, bitcast=True) for each in fours]


@gluon.jit
def codes_in_order(buffer, COL: gl.constexpr, CODING: gl.constexpr):
    """Each thread's pairs of the chunk that begins at this column."""
    LAYOUT: gl.constexpr = pairs_layout(gl.num_warps())
    if per_byte(CODING) == 1:
        codes = buffer.slice(COL, CHUNK, 1).load(lines_layout(gl.num_warps(), CHUNK, (2, 4)))
        pairs = codes.reshape(buffer.shape[0], 4, 4, 2)
    else:  # shared memory could not serve a load for each byte
        words = buffer.slice(COL // 8, 4, 1).load(gl.SliceLayout(2, LAYOUT))
        places = gl.arange(0, 4, gl.SliceLayout(0, gl.SliceLayout(0, LAYOUT)))[None, :][None, :, :]
        pairs = nibbles_apart(byte_of(words[:, :, None], places, CODING))
    return pairs


@gluon.jit
def chunk_factors(factors, QUARTER: gl.constexpr, COL: gl.constexpr, PANEL: gl.constexpr, CONFIG: gl.constexpr):
    """The factors of each pair, for the chunk that begins at this column of a quarter."""
    CODING: gl.constexpr = CONFIG.coding
    GROUPS: gl.constexpr = groups_in(CODING, CONFIG.tile_k // 4)
    FIRST: gl.constexpr = PANEL * GROUPS + COL * GROUPS // (CONFIG.tile_k // 4)
    turns = gl.arange(0, 4, gl.SliceLayout(0, gl.SliceLayout(2, pairs_layout(gl.num_warps()))))[None, :][:, :, None]
    found = ()
    for group in gl.static_range(groups_in(CODING, CHUNK)):
        own = factors[FIRST + group]
        if not CONFIG.permutes and groups_in(CODING, CONFIG.tile_k) > 1:
            own = [gl.gather(each, gl.full(each.shape, QUARTER, gl.int32, each.type.layout), 1) for each in own]
        if group == 0:
            found = [each[:, None, :] for each in own]
        else:
            found = (gl.where(turns < 2, found[0], own[0][:, None, :]),)
    return found


@gluon.jit
def decoded(codes, factors, acc, NIBBLE: gl.constexpr, DTYPE: gl.constexpr, CODING: gl.constexpr):
    if per_byte(CODING) == 1:
        factors = (
            gl.convert_layout(gl.join(factors[0], factors[0]).broadcast_to(codes.shape), codes.type.layout, True),
        )
    values = values_of(codes, factors, NIBBLE, DTYPE, CODING).reshape(codes.shape[0], CHUNK)
    return gl.convert_layout(values, gl.DotOperandLayout(0, acc.type.layout, 2), assert_trivial=True)


@gluon.jit
def multiply_decoded(accs, weight, unit, pipeline, state, CONFIG: gl.constexpr):
    """The products of one chunk run while the next is decoded, into other registers.

    A stage is released once the next one's first products are under way, as in `multiply_async`. Each warp does that
    for itself: with no barrier in the loop, one warp's waits lie behind another's decoding.
    """
    PANELS: gl.constexpr = len(accs)
    DTYPE: gl.constexpr = pipeline.buffers[0].dtype
    CODING: gl.constexpr = CONFIG.coding
    QUARTER: gl.constexpr = CONFIG.tile_k // 4
    pending = [warpgroup_mma_init(acc) for acc in accs]
    scales = load_scales(weight, unit, unit.begin, CONFIG)
    gl.assume(unit.begin < unit.end)
    for step in range(unit.begin, unit.end):
        begin_by_warps(step > unit.begin)
        factors = [factors_of(each, DTYPE, CODING) for each in scales]
        wait_full(pipeline, state)
        tokens = as_runs(pipeline.buffers[0].index(state.slot))
        buffers = [as_runs(each.index(state.slot)) for each in pipeline.buffers[1:]]
        if CONFIG.permutes:
            words = [own_words(each) for each in buffers]
        for col in gl.static_range(0, QUARTER, CHUNK):
            for quarter in gl.static_range(4):
                values, issued = (), ()
                for p in gl.static_range(PANELS):
                    if CONFIG.permutes:
                        codes = words[p][col // CHUNK]
                    else:
                        codes = codes_in_order(buffers[p], quarter * QUARTER + col, CODING)
                    scaled = chunk_factors(factors, quarter, col, p, CONFIG)
                    values = values + (decoded(codes, scaled, accs[p], quarter * CONFIG.permutes, DTYPE, CODING),)
                part = tokens.slice(quarter * QUARTER + col, CHUNK, 1).permute((1, 0))
                for p in gl.static_range(PANELS):
                    issued = issued + (warpgroup_mma(values[p], part, pending[p], is_async=True),)
                pending = [warpgroup_mma_init(warpgroup_mma_wait(PANELS, (each,))) for each in issued]
                if col + quarter == 0:
                    release_previous_stage(pipeline, state, True, CONFIG)
                    scales = load_scales(weight, unit, step + 1, CONFIG)
        state = advance(pipeline, state)
        instruction("tilewright.end;")
    accs = [warpgroup_mma_wait(0, (each,)) for each in pending]
    begin_by_warps(True)
    release_previous_stage(pipeline, state, True, CONFIG)
    instruction("tilewright.end;")
    partition_barrier()  # Triton counts on those that were dropped
    return accs, state


@gluon.constexpr_function
def tokens_layout():
    """For two warps. A thread has 8 columns of each quarter. Its neighbours have other rows, and so other banks."""
    return gl.DistributedLinearLayout(
        reg_bases=[[0, 1], [0, 2], [0, 4], [0, 64], [0, 128], [8, 0]],
        lane_bases=[[1, 0], [2, 0], [4, 0], [0, 8], [0, 16]],
        warp_bases=[[0, 32]],
        block_bases=[],
        shape=[16, 256],
    )


@gluon.jit
def run_permuter(units, loaded, permuted, CONFIG: gl.constexpr):
    """Rewrite the tokens of each stage that has landed, and hand it to the consumer.

    A word's nibbles i and i + 4 make a pair. So the quarter that a column lies in changes places with that i.
    """
    ROWS: gl.constexpr = CONFIG.consumer_m
    state = initial_state()
    unit, unit_state = receive_unit(units, initial_state())
    while exists(unit):
        for _ in range(unit.begin, unit.end):
            wait_full(loaded, state)
            for first in gl.static_range(0, ROWS, 16):
                tokens = as_runs(loaded.buffers[0].index(state.slot)).slice(first, 16)
                values = tokens.load(tokens_layout()).reshape(16, 4, 8, 2, 4)
                tokens.store(values.permute(0, 4, 2, 1, 3).reshape(16, 256))
            fence_async_shared()
            arrive_full(permuted, state)
            state = advance(loaded, state)
        unit, unit_state = receive_unit(units, unit_state)
