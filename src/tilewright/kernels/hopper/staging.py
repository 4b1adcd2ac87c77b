"""The way out: a team finishes its tile slice by slice into a staging ring, and its storer writes the slices out."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from tilewright.kernels.arguments import Matrix
from tilewright.kernels.dependent_launch import await_previous_kernel
from tilewright.kernels.epilogue import deinterleave, finish
from tilewright.kernels.hopper.buffers import as_matrix, as_runs, block_at, copy_layout
from tilewright.kernels.hopper.rings import (
    first_slot,
    mark_empty,
    mark_full,
    next_slot,
    receive_unit,
    wait_empty,
    wait_full,
)
from tilewright.kernels.matrices import addresses, coordinates, offsets
from tilewright.triton_versions import tma_store


@gluon.jit
def slices_of(values, WIDTH: gl.constexpr):
    """Cut into slices of `WIDTH` columns. Each thread only renames its registers."""
    ROWS: gl.constexpr = values.shape[0]
    HALF: gl.constexpr = values.shape[1] // 2
    if values.shape[1] == WIDTH:
        slices = (values,)
    else:
        left, right = values.reshape([ROWS, 2, HALF]).permute(0, 2, 1).split()
        slices = slices_of(left, WIDTH) + slices_of(right, WIDTH)
    return slices


@gluon.jit
def parts_of(accs, CONFIG: gl.constexpr):
    """The tile's slices from left to right: of its gates and of its ups, or of all of it."""
    if CONFIG.swapped:
        accs = [acc.permute(1, 0) for acc in accs]
    if CONFIG.interleaved:
        pairs = accs[0]
        if CONFIG.swapped:  # neighbouring columns lie in different threads
            pairs = gl.convert_layout(pairs, copy_layout(CONFIG.team_m, 16, False, gl.num_warps(), 2))
        accs = deinterleave(pairs)
    if CONFIG.gated:
        parts = (slices_of(accs[0], CONFIG.slice_n), slices_of(accs[1], CONFIG.slice_n))
    else:
        slices = ()
        for p in gl.static_range(len(accs)):
            slices = slices + slices_of(accs[p], CONFIG.slice_n)
        parts = (slices,)
    return parts


@gluon.jit
def stage_tile(accs, epilogue, ring, cursor, unit, row, CONFIG: gl.constexpr):
    parts = parts_of(accs, CONFIG)
    for s in gl.static_range(len(parts[0])):
        col = unit.col + s * CONFIG.slice_n
        block = block_at(unit, row, col, CONFIG.team_m, CONFIG.slice_n, gl.constexpr(parts[0][s].type.layout))
        values = finish([part[s] for part in parts], epilogue, block, CONFIG)
        wait_empty(ring, cursor)
        for index in gl.static_range(len(CONFIG.outputs)):
            buffer = ring.buffers[index].index(cursor.slot)
            as_matrix(buffer, CONFIG.outputs[index]).store(values[index].to(buffer.dtype))
        fence_async_shared()
        mark_full(ring, cursor)
        cursor = next_slot(ring, cursor)
    return cursor


@gluon.jit
def write_by_threads(matrix, buffer, unit, run, start):
    """Store a buffer that TMA cannot. `matrix` is in memory order, so each warp writes adjacent elements.

    The storer has few registers, so it takes a few runs at a time and steps its pointers from one batch to the next.
    """
    RUNS: gl.constexpr = buffer.shape[0]
    LENGTH: gl.constexpr = buffer.shape[1]
    AT_ONCE: gl.constexpr = min(RUNS, max(8, 128 * gl.num_warps() // LENGTH))
    LAYOUT: gl.constexpr = copy_layout(AT_ONCE, LENGTH, False, gl.num_warps(), 1)
    block = block_at(unit, run, start, AT_ONCE, LENGTH, LAYOUT)
    pointers = addresses(matrix, block)
    runs_left = gl.where(block.cols < matrix.cols, matrix.rows - block.rows, 0)
    for done in gl.static_range(0, RUNS, AT_ONCE):
        gl.store(pointers, buffer.slice(done, AT_ONCE).load(LAYOUT), runs_left > done)
        pointers += offsets(gl.to_tensor(AT_ONCE), matrix.row_stride)


@gluon.jit
def write_slice(output, buffer, unit, row, col, ACCESS: gl.constexpr):
    if ACCESS.tma:
        tma_store(output, coordinates(output, unit, row, col, ACCESS), buffer)
    elif ACCESS.transposed:
        base, rows, cols, outer_stride, inner_stride, row_stride, col_stride = output
        transpose = Matrix(base, cols, rows, outer_stride, inner_stride, col_stride, row_stride)
        write_by_threads(transpose, as_runs(buffer), unit, col, row)
    else:
        write_by_threads(output, as_runs(buffer), unit, row, col)


@gluon.jit
def run_storer(outputs, units, ring, TEAM: gl.constexpr, CONFIG: gl.constexpr):
    await_previous_kernel()
    cursor = first_slot()
    unit, unit_cursor = receive_unit(units, first_slot())
    while unit.begin < unit.end:
        if unit.slot < 0:
            row = unit.row + TEAM * CONFIG.team_m
            for offset in range(0, CONFIG.out_n, CONFIG.slice_n):
                wait_full(ring, cursor)
                for index in gl.static_range(len(CONFIG.outputs)):
                    buffer = ring.buffers[index].index(cursor.slot)
                    write_slice(outputs[index], buffer, unit, row, unit.col + offset, CONFIG.outputs[index])
                tma.store_wait(0)
                mark_empty(ring, cursor)
                cursor = next_slot(ring, cursor)
        unit, unit_cursor = receive_unit(units, unit_cursor)
