"""Moving blocks that TMA cannot address between global and shared memory, with a partition's own threads.

Matrices and buffers are in memory order here: a block is some runs, and the same stretch of each.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.kernels.epilogue import slices_of
from tilewright.kernels.hopper.buffers import block_at, copy_layout, index_vectors
from tilewright.kernels.matrices import across, addresses, block_of, down, extent, load_block
from tilewright.runtime.triton_versions import async_load


@gluon.jit
def load_spans(buffers, FIRST: gl.constexpr, RUNS: gl.constexpr, SPAN: gl.constexpr, LAYOUT: gl.constexpr):
    spans = ()
    for index in gl.static_range(len(buffers)):
        spans = spans + slices_of(buffers[index].slice(FIRST, RUNS).load(LAYOUT), SPAN)
    return [gl.convert_layout(span, LAYOUT, assert_trivial=True) for span in spans]


@gluon.jit
def store_spans(pointers, span_stride, spans, lanes_left, deferred, LANES: gl.constexpr):
    """A `deferred` thread stores each value one span later."""
    COUNT: gl.constexpr = len(spans)
    for s in gl.static_range(COUNT + (deferred is not None)):
        values, wanted = spans[min(s, COUNT - 1)], lanes_left > s * LANES
        if deferred is not None and s == 0:
            wanted &= ~deferred
        elif deferred is not None:
            values = gl.where(deferred, spans[s - 1], values)
        gl.store(pointers + s * span_stride, values, wanted)


@gluon.jit
def write_runs(matrix, buffers, unit, run, start, ACCESS: gl.constexpr):
    """From one buffer; or from several whose runs continue each other, to a matrix with no gaps in its runs.

    The storer has few registers, so it takes a few runs at a time and steps its pointers on to the next. A warp stores
    a *span* of a run at once, and L2 is slow to write part of 16 bytes. So with several buffers, the threads past a
    span's last such boundary are *deferred* to the next span. Only the two ends of a run are then ragged.
    """
    RUNS: gl.constexpr = buffers[0].shape[0]
    LENGTH: gl.constexpr = buffers[0].shape[1]
    BYTES: gl.constexpr = buffers[0].dtype.primitive_bitwidth // 8
    PER_THREAD: gl.constexpr = 4 // BYTES if ACCESS.words else 1
    SPAN: gl.constexpr = min(LENGTH, 32 * PER_THREAD)
    LANES: gl.constexpr = SPAN // PER_THREAD
    AT_ONCE: gl.constexpr = max(8, 32 * gl.num_warps() // LANES)  # eight runs on, the alignment repeats
    BRANCHES: gl.constexpr = len(buffers) > 1 and gl.num_warps() <= 2  # or ptxas would work far ahead, and spill
    LAYOUT: gl.constexpr = copy_layout(SPAN, gl.num_warps(), PER_THREAD)
    start = start // PER_THREAD * PER_THREAD  # it is so already, but the compiler cannot see through the unit pipeline
    block = block_at(unit, run, start, AT_ONCE, SPAN, LAYOUT)
    pointers, lane = addresses(matrix, block), block.cols // PER_THREAD
    deferred = None
    if len(buffers) > 1:
        past_boundary = addresses(matrix, block_of(unit, run, start, block.rows, 0)).to(gl.int64) & 15
        lanes_past = past_boundary.to(gl.int32) // (BYTES * PER_THREAD)
        deferred = gl.max_constancy(lane + lanes_past >= LANES, [1, PER_THREAD])
        pointers += gl.where(deferred, -SPAN, 0)
        lane -= gl.where(deferred, LANES, 0)
    step, span_stride = down(matrix, unit, gl.to_tensor(AT_ONCE)), across(matrix, unit, gl.to_tensor(SPAN))
    lanes_left = gl.minimum(extent(matrix.cols, unit) - start, len(buffers) * LENGTH) // PER_THREAD - lane
    runs_left = extent(matrix.rows, unit) - run
    for done in gl.static_range(0, RUNS, AT_ONCE):
        if not BRANCHES or runs_left > done:
            spans = load_spans(buffers, done, AT_ONCE, SPAN, LAYOUT)
            left = gl.where(block.rows < runs_left - done, lanes_left, 0)
            store_spans(pointers, span_stride, spans, left, deferred, LANES)
        pointers += step


@gluon.constexpr_function
def gather_layout(length, warps, dtype):
    return copy_layout(length, warps, 128 // dtype.primitive_bitwidth)


@gluon.jit
def find_sources(gather, buffers, unit, FIRST: gl.constexpr):
    """Where a buffer's worth of the unit's rows lie, from this one on.

    Those past the end of the group repeat its last row. Their results are dropped, and masks would take registers.
    """
    LAYOUT: gl.constexpr = gather_layout(buffers.shape[4], gl.num_warps(), buffers.dtype)
    rows = FIRST + gl.arange(0, buffers.shape[3], gl.SliceLayout(1, LAYOUT))
    rows = gl.minimum(rows, unit.stop - 1 - unit.row)
    return gl.load(gather.slots + unit.row + rows, unit.begin < unit.end, other=0) // gather.repeats


@gluon.jit
def gather_runs(matrix, buffer, sources, start):
    """Start an asynchronous copy, which fills with zeros past the last column."""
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
