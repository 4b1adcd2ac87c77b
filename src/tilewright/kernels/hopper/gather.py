"""The loader's part in gathering: it picks the runs of A by number, and copies them with `cp.async`.

The runs are tokens. Where groups share out M they are A's rows, and a unit looks them up once. Where groups share out
K, as in a weight's gradient, they are A's columns, and each step has its own, which are looked up one step ahead.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.kernels.hopper.pipeline import as_runs, copy_layout, wait_empty
from tilewright.kernels.tiles import has_rows
from tilewright.runtime.triton_versions import async_load


@gluon.constexpr_function
def gather_layout(length, warps, dtype):
    return copy_layout(length, warps, 128 // dtype.primitive_bitwidth)


@gluon.jit
def run_numbers(buffers):
    LAYOUT: gl.constexpr = gather_layout(buffers.shape[4], gl.num_warps(), buffers.dtype)
    return gl.arange(0, buffers.shape[3], gl.SliceLayout(1, LAYOUT))


@gluon.jit
def find_rows(gather, buffers, unit, FIRST: gl.constexpr):
    """The token in each of one buffer's rows, from the unit's row `FIRST` on.

    Those past the end of the group repeat its last row. Their results are dropped, and masks would take registers.
    """
    rows = gl.minimum(FIRST + run_numbers(buffers), unit.stop - 1 - unit.row)
    return gl.load(gather.slots + unit.row + rows, unit.begin < unit.end, other=0) // gather.repeats


@gluon.jit
def find_columns(gather, unit, step, CONFIG: gl.constexpr):
    """The slot in each of a step's columns, or -1 past the group's end. Dividing here would wait for the load.

    Each thread finds one. The loader has no time in a step for each to find all those that it copies from.
    """
    k = unit.k + step * CONFIG.tile_k
    numbers = gl.arange(0, CONFIG.tile_k, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    return gl.load(gather.slots + k + numbers, (numbers < unit.stop - k) & (step < unit.end), other=-1)


@gluon.jit
def first_sources(gather, buffers, unit, CONFIG: gl.constexpr):
    """What a unit's first step gathers: the tokens of each block of rows, or the slots of its columns; or nothing."""
    sources = ()
    if CONFIG.a.gathered and CONFIG.ragged_depth:
        sources = (find_columns(gather, unit, unit.begin, CONFIG),)
    elif CONFIG.a.gathered:
        ROW_BLOCKS: gl.constexpr = CONFIG.row_blocks
        for row_block in gl.static_range(ROW_BLOCKS):
            sources = sources + (find_rows(gather, buffers, unit, row_block * CONFIG.consumer_m),)
    return sources


@gluon.jit
def next_sources(sources, gather, unit, step, CONFIG: gl.constexpr):
    if CONFIG.a.gathered and CONFIG.ragged_depth:
        sources = (find_columns(gather, unit, step + 1, CONFIG),)
    return sources


@gluon.jit
def gather_runs(matrix, buffer, tokens, exist, start):
    """Start a `cp.async` of a stretch of each token, with zeros past its end, and for those that do not `exist`."""
    LAYOUT: gl.constexpr = gather_layout(buffer.shape[1], gl.num_warps(), buffer.dtype)
    cols = gl.arange(0, buffer.shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
    pointers = matrix.base + start + cols + tokens[:, None].to(gl.int64) * matrix.row_stride
    wanted = cols < matrix.cols - start
    if exist is not None:
        wanted &= exist[:, None]
    async_load(buffer, pointers, wanted)


@gluon.jit
def fill_by_gathering(a, gather, sources, pipeline, state, unit, k, CONFIG: gl.constexpr):
    ROW_BLOCKS: gl.constexpr = CONFIG.row_blocks
    if CONFIG.ragged_depth:
        tokens = gl.where(sources[0] < 0, -1, (sources[0].to(gl.uint32) // gather.repeats.to(gl.uint32)).to(gl.int32))
        tokens = gl.convert_layout(tokens, run_numbers(pipeline.buffers[0]).type.layout)
    wait_empty(pipeline, state)
    for row_block in gl.static_range(ROW_BLOCKS):
        buffer = as_runs(pipeline.buffers[0].index(state.slot * ROW_BLOCKS + row_block))
        if CONFIG.ragged_depth:
            row = unit.row // 8 * 8  # it is so already, but the compiler cannot see through the unit
            gather_runs(a.matrix, buffer, tokens.to(gl.uint32), tokens >= 0, row + row_block * CONFIG.consumer_m)
        elif has_rows(unit, row_block * CONFIG.consumer_m, CONFIG):
            gather_runs(a.matrix, buffer, sources[row_block], None, k)
