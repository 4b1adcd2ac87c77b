"""The thin kernel, in plain Triton: vectors, a few rows, columns or terms, and batches of tiny matrices.

Such products only move memory, and fill little of the other kernels' tiles. So here tiles are small and read by pointer
wherever they lie, and an SM holds many CTAs, which hide each other's latency.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from tilewright.kernels.arguments import ReduceConfig
from tilewright.kernels.epilogue import finish
from tilewright.kernels.matrices import (
    INTERPRETED,
    addresses,
    batch_offset,
    block_of,
    inside,
    load_block,
    narrow,
    widen,
)
from tilewright.kernels.pdl import pdl_wait
from tilewright.kernels.portable import block_at
from tilewright.kernels.schedules import dealt_unit
from tilewright.kernels.tiles import locate

SUMMED_AT_ONCE = tl.constexpr(2048)


@dataclass(frozen=True)
class ThinTileConfig(ReduceConfig):
    tile_m: int
    out_n: int
    far: bool
    """Some matrix spans more elements than 32 bits count."""


@dataclass(frozen=True)
class ThinSumConfig(ThinTileConfig):
    piece: int
    """The elements of a tile whose slices one CTA sums."""


@dataclass(frozen=True)
class ThinConfig(ThinTileConfig):
    tile_k: int
    lanes: int
    """Where an operand is a vector, the K of one load; otherwise 0."""


@triton.jit
def short_offsets(numbers, stride):
    return numbers if stride is None else numbers * tl.cast(stride, tl.int32)


@triton.jit
def pointers_to(matrix, block, CONFIG: tl.constexpr):
    """`addresses` in fewer registers. The compiler keeps each row's offset for the whole loop, in 64 bits if it may."""
    if CONFIG.far:
        pointers = addresses(matrix, block)
    else:
        down = short_offsets(block.row + block.rows, matrix.row_stride)
        across = short_offsets(block.col + block.cols, matrix.col_stride)
        pointers = matrix.base + batch_offset(matrix, block) + (down + across)
    return pointers


@triton.jit
def load(matrix, block, CONFIG: tl.constexpr):
    return tl.load(pointers_to(matrix, block, CONFIG), inside(matrix, block), other=0.0)


@triton.jit
def load_run(matrix, block, CONFIG: tl.constexpr):
    """`load`, for one of many blocks along K. If that is contiguous, their distances fold into the instructions."""
    return load_block(matrix, block) if matrix.col_stride is None else load(matrix, block, CONFIG)


@triton.jit
def times_vector(matrix, first, vector, unit, ROWS: tl.constexpr, CONFIG: tl.constexpr):
    """Multiply rows by a vector. Each lane keeps a sum of its own, and all loads of a step are in flight together."""
    rows, lanes = tl.arange(0, ROWS)[:, None], tl.arange(0, CONFIG.lanes)[None, :]
    # Triton would pass a long row to the other warps through shared memory. It is cheaper for each to load it.
    copies = tl.full([ROWS if CONFIG.lanes > 32 else 1, 1], 0, tl.int32)
    acc = tl.full([ROWS, CONFIG.lanes], 0, tl.float32)
    for step in range(unit.begin, unit.end):
        k = tl.cast(step, tl.int32) * CONFIG.tile_k
        left, right = (), ()
        for ahead in tl.static_range(CONFIG.tile_k // CONFIG.lanes):
            depths = lanes + ahead * CONFIG.lanes
            left = left + (load_run(matrix, block_of(unit, first, k, rows, depths), CONFIG),)
            right = right + (load_run(vector, block_of(unit, first * 0, k, copies, depths), CONFIG),)
        for index in tl.static_range(len(left)):
            acc = tl.fma(widen(left[index]), widen(right[index]), acc)
    return tl.sum(acc, 1)


@triton.jit
def times_matrix(a, b, unit, CONFIG: tl.constexpr):
    depths, cols = tl.arange(0, CONFIG.tile_k)[:, None], tl.arange(0, CONFIG.out_n)[None, :]
    acc = tl.full([CONFIG.tile_m, CONFIG.out_n], 0, tl.float32)
    for step in range(unit.begin, unit.end):
        k = tl.cast(step, tl.int32) * CONFIG.tile_k
        left = load(a, block_at(unit, unit.row, k, CONFIG.tile_m, CONFIG.tile_k), CONFIG)
        right = load(b, block_of(unit, unit.col, k, cols, depths), CONFIG)
        if INTERPRETED:  # the interpreter cannot multiply bf16
            left, right = widen(left), widen(right)
        acc = tl.dot(left, right, acc, input_precision="ieee")
    return acc


@triton.jit
def multiply(a, b, unit, CONFIG: tl.constexpr):
    tl.assume(unit.begin < unit.end)
    if CONFIG.lanes == 0:
        sums = times_matrix(a, b, unit, CONFIG)
    elif CONFIG.out_n == 1:
        sums = times_vector(a, unit.row, b, unit, CONFIG.tile_m, CONFIG)[:, None]
    else:
        sums = times_vector(b, unit.col, a, unit, CONFIG.out_n, CONFIG)[None, :]
    return sums


@triton.jit
def write(sums, outputs, epilogue, block, CONFIG: tl.constexpr):
    values = finish((sums,), epilogue, block, CONFIG)
    for index in tl.static_range(len(CONFIG.outputs)):
        output = outputs[index]
        rounded = narrow(values[index], output.base.dtype.element_ty)
        tl.store(pointers_to(output, block, CONFIG), rounded, inside(output, block))


@triton.jit
def thin_gemm(a, b, outputs, epilogue, tiling, schedule, slots, CONFIG: tl.constexpr):
    """`b` is described as N×K. `slots` is None unless tiles are cut into slices."""
    for turn in range(tl.program_id(0), schedule.whole + schedule.shared * schedule.splits, tl.num_programs(0)):
        if slots is None:
            unit = locate(tiling, tl.cast(turn, tl.int32), CONFIG.tile_m, CONFIG.out_n, CONFIG)
        else:
            unit = dealt_unit(schedule, tiling, tl.cast(turn, tl.int32), CONFIG)
        if CONFIG.awaits_previous:
            pdl_wait()
        sums = multiply(a, b, unit, CONFIG)
        block = block_at(unit, unit.row, unit.col, CONFIG.tile_m, CONFIG.out_n)
        if slots is None or unit.slot < 0:
            write(sums, outputs, epilogue, block, CONFIG)
        else:
            tl.store(slots + (unit.slot * CONFIG.tile_m + block.rows) * CONFIG.out_n + block.cols, sums)


@triton.jit
def sum_thin_slices(outputs, epilogue, tiling, schedule, slots, CONFIG: tl.constexpr):
    """The second kernel of split-K. A thin tile has hundreds of slices, so they are summed as a tree of fixed shape."""
    AREA: tl.constexpr = CONFIG.tile_m * CONFIG.out_n
    COLS: tl.constexpr = min(CONFIG.out_n, CONFIG.piece)
    SLICES: tl.constexpr = SUMMED_AT_ONCE // CONFIG.piece
    slices, elements = tl.arange(0, SLICES)[:, None], tl.arange(0, CONFIG.piece)[None, :]
    for turn in range(tl.program_id(0), schedule.shared * (AREA // CONFIG.piece), tl.num_programs(0)):
        start = tl.cast(turn, tl.int32) * CONFIG.piece
        tile = locate(tiling, schedule.whole + start // AREA, CONFIG.tile_m, CONFIG.out_n, CONFIG)
        if CONFIG.awaits_previous:
            pdl_wait()
        acc = tl.full([SLICES, CONFIG.piece], 0, tl.float32)
        for first in range(0, schedule.splits, SLICES):
            pointers = slots + (first + slices) * schedule.shared * AREA + start + elements
            acc += tl.load(pointers, first + slices < schedule.splits, other=0.0, cache_modifier=".cg")
        row, col = tile.row + start % AREA // CONFIG.out_n, tile.col + start % CONFIG.out_n
        block = block_at(tile, row, col, CONFIG.piece // COLS, COLS)
        write(tl.sum(acc, 0).reshape(CONFIG.piece // COLS, COLS), outputs, epilogue, block, CONFIG)
