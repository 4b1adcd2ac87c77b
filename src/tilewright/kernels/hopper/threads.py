"""Moving blocks that TMA cannot address between global and shared memory, with a partition's own threads.

Matrices and buffers are in memory order here: a block is some runs, and the same stretch of each.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.kernels.hopper.buffers import block_at, copy_layout, numbers
from tilewright.kernels.matrices import addresses, block_of, down, extent, load_block
from tilewright.triton_versions import async_load


@gluon.jit
def write_runs(matrix, buffer, unit, run, start, ACCESS: gl.constexpr):
    """The storer has few registers, so it takes a few runs at a time and steps its pointers on to the next."""
    RUNS: gl.constexpr = buffer.shape[0]
    LENGTH: gl.constexpr = buffer.shape[1]
    PER_THREAD: gl.constexpr = 32 // buffer.dtype.primitive_bitwidth if ACCESS.words else 1
    AT_ONCE: gl.constexpr = min(RUNS, max(8, 128 * PER_THREAD * gl.num_warps() // LENGTH))
    LAYOUT: gl.constexpr = copy_layout(LENGTH, gl.num_warps(), PER_THREAD)
    start = start // PER_THREAD * PER_THREAD  # it is so already, but the compiler cannot see through the unit ring
    block = block_at(unit, run, start, AT_ONCE, LENGTH, LAYOUT)
    pointers = addresses(matrix, block)
    step = down(matrix, unit, gl.to_tensor(AT_ONCE))
    in_run = block.cols < extent(matrix.cols, unit) - start
    runs_left = gl.where(in_run, extent(matrix.rows, unit) - run - block.rows, 0)
    for done in gl.static_range(0, RUNS, AT_ONCE):
        gl.store(pointers, buffer.slice(done, AT_ONCE).load(LAYOUT), runs_left > done)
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
    runs, lines = numbers(RUNS, LENGTH // LINE, copy_layout(LENGTH // LINE, gl.num_warps(), 1))
    rows = gl.minimum(runs, extent(matrix.rows, unit) - 1 - run)
    cols = gl.minimum(lines * LINE + (LINE - 1), extent(matrix.cols, unit) - 1 - start)
    pointers = addresses(matrix, block_of(unit, run, start, rows, cols))
    gl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [pointers], gl.int32, is_pure=False, pack=1)
