"""The mainloop for a quantised weight, which consumers decode in the registers that WGMMA reads.

The tile is swapped, so the weight's lines take WGMMA's 64-row side. It has one wide consumer, each of whose warps takes
16 lines of each panel. TMA brings the codes as they are stored. Scales may lie at any address, so the consumer loads
them itself, a step ahead, and the loader has asked the caches for them long before.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_init, warpgroup_mma_wait

from tilewright.kernels.decode import byte_of, decode, groups_in, per_byte, prefetch_scales, scales_at
from tilewright.kernels.hopper.pipeline import advance, as_runs, index_vectors, release_previous_stage, wait_full

CHUNKS = gl.constexpr(2)
"""The parts of a step. The products of one run while the next is decoded, into other registers."""


@gluon.constexpr_function
def lines_layout(warps, across, lanes):
    """The lines as in WGMMA's left operand. These bits of a column's number pick a register, and a lane of a quad."""
    return gl.DistributedLinearLayout(
        reg_bases=[[8, 0], *[[0, each] for each in across]],
        lane_bases=[*[[0, each] for each in lanes], [1, 0], [2, 0], [4, 0]],
        warp_bases=[[16 << bit, 0] for bit in range(warps.bit_length() - 1)],
        block_bases=[],
        shape=[16 * warps, 2 * max([*across, *lanes]) or 1],
    )


@gluon.constexpr_function
def codes_layout(warps, length, values_in_a_byte):
    """A quad's threads take turns at pairs of values, which are one byte or two."""
    lanes = (1, 2) if values_in_a_byte == 2 else (2, 4)
    return lines_layout(warps, [1 << bit for bit in range(length.bit_length() - 1) if 1 << bit not in lanes], lanes)


@gluon.constexpr_function
def whole_lines_layout(warps, length):
    """Each thread of a quad has all of its lines."""
    return lines_layout(warps, [1 << bit for bit in range(length.bit_length() - 1)], (0, 0))


@gluon.jit
def first_line(weight, unit, PANEL: gl.constexpr, CONFIG: gl.constexpr):
    first = unit.col * (2 if CONFIG.interleaved else 1) + CONFIG.panels[PANEL].offset
    if CONFIG.gated and PANEL == 1:
        first += weight.codes.rows // 2
    return first


@gluon.jit
def prefetch_step(weight, unit, step, CONFIG: gl.constexpr):
    """The loader asks for the scales of each step that it loads."""
    for p in gl.static_range(len(CONFIG.panels)):
        ahead = gl.arange(0, CONFIG.panels[p].width, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
        lines = first_line(weight, unit, p, CONFIG) + ahead
        prefetch_scales(weight, unit, lines, step * CONFIG.tile_k, gl.constexpr(CONFIG.coding))


@gluon.jit
def load_scales(weight, unit, step, CONFIG: gl.constexpr):
    """A step's scales, by chunk and then by panel. Lines past the end take the last one's, and are dropped."""
    CHUNK: gl.constexpr = CONFIG.tile_k // CHUNKS
    GROUPS: gl.constexpr = groups_in(CONFIG.coding, CHUNK)
    LINES: gl.constexpr = 16 * gl.num_warps()
    ahead, groups = index_vectors(LINES, GROUPS, whole_lines_layout(gl.num_warps(), GROUPS))
    scales = ()
    for chunk in gl.static_range(CHUNKS):
        for p in gl.static_range(len(CONFIG.panels)):
            lines = gl.minimum(first_line(weight, unit, p, CONFIG) + ahead, weight.codes.rows - 1)
            col = step * CONFIG.tile_k + chunk * CHUNK
            scales = scales + (scales_at(weight, unit, lines, col, groups, None, gl.constexpr(CONFIG.coding)),)
    return scales


@gluon.jit
def load_codes(buffer, CHUNK_NUMBER: gl.constexpr, CONFIG: gl.constexpr):
    """A chunk's bytes, in the layout in which they are decoded."""
    LINES: gl.constexpr = buffer.shape[0]
    LENGTH: gl.constexpr = buffer.shape[1] // CHUNKS
    PER_BYTE: gl.constexpr = per_byte(CONFIG.coding)
    LAYOUT: gl.constexpr = codes_layout(gl.num_warps(), CONFIG.tile_k // CHUNKS // PER_BYTE, PER_BYTE)
    part = buffer.slice(CHUNK_NUMBER * LENGTH, LENGTH, 1)
    if PER_BYTE == 1:
        codes = part.load(LAYOUT)
    else:  # shared memory could not serve a load for each byte, so a quad loads all words, and each picks its own
        quads = gl.zeros([LINES, 4 * LENGTH], gl.int32, LAYOUT).reshape(LINES, LENGTH, 4)
        QUADS: gl.constexpr = quads.type.layout
        words = gl.convert_layout(part.load(whole_lines_layout(gl.num_warps(), LENGTH)), gl.SliceLayout(2, QUADS), True)
        places = gl.arange(0, 4, gl.SliceLayout(0, gl.SliceLayout(0, QUADS)))[None, :][None, :, :]
        codes = byte_of(words[:, :, None], places, gl.constexpr(CONFIG.coding)).reshape(LINES, 4 * LENGTH)
    return codes


@gluon.jit
def decoded(codes, scales, acc, DTYPE: gl.constexpr, CONFIG: gl.constexpr):
    GROUPS: gl.constexpr = scales[0].shape[1]
    BY_GROUP: gl.constexpr = codes.reshape(codes.shape[0], GROUPS, codes.shape[1] // GROUPS).type.layout
    scales = [gl.convert_layout(each, gl.SliceLayout(2, BY_GROUP), assert_trivial=True) for each in scales]
    values = decode(codes, scales, DTYPE, gl.constexpr(CONFIG.coding))
    return gl.convert_layout(values, gl.DotOperandLayout(0, acc.type.layout, 2), assert_trivial=True)


@gluon.jit
def multiply_decoded(accs, weight, unit, pipeline, state, CONFIG: gl.constexpr):
    """A stage is released once the next one's first products are under way, as in `multiply_async`."""
    PANELS: gl.constexpr = len(accs)
    DTYPE: gl.constexpr = pipeline.buffers[0].dtype
    CHUNK: gl.constexpr = CONFIG.tile_k // CHUNKS
    pending = [warpgroup_mma_init(acc) for acc in accs]
    scales = load_scales(weight, unit, unit.begin, CONFIG)
    gl.assume(unit.begin < unit.end)
    for step in range(unit.begin, unit.end):
        following = load_scales(weight, unit, step + 1, CONFIG)
        wait_full(pipeline, state)
        for chunk in gl.static_range(CHUNKS):
            tokens = as_runs(pipeline.buffers[0].index(state.slot)).slice(chunk * CHUNK, CHUNK, 1).permute((1, 0))
            values, issued = (), ()
            for p in gl.static_range(PANELS):
                codes = load_codes(as_runs(pipeline.buffers[1 + p].index(state.slot)), chunk, CONFIG)
                values = values + (decoded(codes, scales[chunk * PANELS + p], accs[p], DTYPE, CONFIG),)
            for p in gl.static_range(PANELS):
                issued = issued + (warpgroup_mma(values[p], tokens, pending[p], is_async=True),)
            pending = [warpgroup_mma_init(warpgroup_mma_wait(PANELS, (each,))) for each in issued]
            if chunk == 0:
                release_previous_stage(pipeline, state, step > unit.begin, CONFIG)
        scales, state = following, advance(pipeline, state)
    accs = [warpgroup_mma_wait(0, (each,)) for each in pending]
    release_previous_stage(pipeline, state, True, CONFIG)
    return accs, state
