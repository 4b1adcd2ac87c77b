"""Shared-memory buffers for blocks of a matrix. A buffer keeps the matrix's own order, whichever that is."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.kernels.matrices import block_of


@gluon.constexpr_function
def buffer_layout(shape, dtype):
    return gl.NVMMASharedLayout.get_default_for(list(shape), dtype)


@gluon.jit
def allocate_buffers(operand, COUNT: gl.constexpr, ROWS: gl.constexpr, COLS: gl.constexpr, ACCESS: gl.constexpr):
    DTYPE: gl.constexpr = operand.descriptor.dtype if ACCESS.tma else operand.matrix.base.dtype.element_ty
    RUNS: gl.constexpr = COLS if ACCESS.transposed else ROWS
    RUN: gl.constexpr = ROWS if ACCESS.transposed else COLS
    # TMA addresses two batch dimensions too.
    return gl.allocate_shared_memory(DTYPE, [COUNT, 1, 1, RUNS, RUN], buffer_layout([1, 1, RUNS, RUN], DTYPE))


@gluon.jit
def as_runs(buffer):
    return buffer.reshape([buffer.shape[2], buffer.shape[3]])


@gluon.jit
def as_matrix(buffer, ACCESS: gl.constexpr):
    """The buffer as rows and columns of its matrix."""
    view = as_runs(buffer)
    if ACCESS.transposed:
        view = view.permute((1, 0))
    return view


@gluon.jit
def panel_buffer(pipeline, slot, PANEL: gl.constexpr, CONFIG: gl.constexpr):
    """Panels that are multiplied as one lie side by side."""
    if CONFIG.merges_panels:
        buffer = pipeline.buffers[1].index(slot * len(CONFIG.panels) + PANEL)
    else:
        buffer = pipeline.buffers[1 + PANEL].index(slot)
    return buffer


@gluon.jit
def mma_operands(pipeline, state, CONSUMER: gl.constexpr, PANEL: gl.constexpr, CONFIG: gl.constexpr):
    """A stage of the operand pipeline, as the tensor cores take it."""
    left = as_matrix(pipeline.buffers[0].index(state.slot * CONFIG.consumers + CONSUMER), CONFIG.a)
    right = as_matrix(panel_buffer(pipeline, state.slot, PANEL, CONFIG), CONFIG.b)
    if CONFIG.swapped:
        left, right = right, left
    return left, right.permute((1, 0))


@gluon.constexpr_function
def copy_layout(length, warps, per_thread):
    """For runs of this length: a warp's threads lie side by side in memory."""
    along = min(32, length // per_thread)
    return gl.BlockedLayout([1, per_thread], [32 // along, along], [warps, 1], [1, 0])


@gluon.jit
def index_vectors(ROWS: gl.constexpr, COLS: gl.constexpr, LAYOUT: gl.constexpr):
    """The row and column numbers of a tensor of this shape and layout."""
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
    cols = gl.arange(0, COLS, gl.SliceLayout(0, LAYOUT))[None, :]
    return rows, cols


@gluon.jit
def block_at(unit, row, col, ROWS: gl.constexpr, COLS: gl.constexpr, LAYOUT: gl.constexpr):
    rows, cols = index_vectors(ROWS, COLS, LAYOUT)
    return block_of(unit, row, col, rows, cols)
