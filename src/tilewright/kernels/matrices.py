"""Reading and writing blocks of a matrix, by pointer or by descriptor."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewright.runtime import launch, triton_versions

INTERPRETED = tl.constexpr(triton_versions.INTERPRETED)
WINDOW_BITS = tl.constexpr(launch.WINDOW_BITS)


class Block(NamedTuple):
    """Some elements of a matrix: a unit's indices and `stop`, a corner, and a column and a row of distances from it.

    Distances are mostly constants, and kept apart from the corner they fold into the instructions.
    """

    outer: Any
    inner: Any
    stop: Any
    row: Any
    col: Any
    rows: Any
    cols: Any


@triton.jit
def block_of(unit, row, col, rows, cols):
    return Block(unit.outer, unit.inner, unit.stop, row, col, rows, cols)


@triton.jit
def member_of(matrix, place):
    """The list member that a unit or a block reads. Rows in no group read nothing of the weight that they name."""
    return tl.where(matrix.inner_stride == 0, place.outer, tl.maximum(place.inner, 0))


@triton.jit
def batch_offset(matrix, place):
    if matrix.members is None:
        offset = place.outer.to(tl.int64) * matrix.outer_stride + place.inner.to(tl.int64) * matrix.inner_stride
    else:
        offset = tl.load(matrix.members + member_of(matrix, place)) * matrix.outer_stride
    return offset


@triton.jit
def offsets(numbers, stride):
    if stride is not None:
        numbers = numbers.to(tl.int64) * stride
    return numbers


@triton.jit
def member_offsets(numbers, stride, strides, matrix, place):
    if strides is not None:
        numbers = numbers.to(tl.int64) * tl.load(strides + member_of(matrix, place))
    else:
        numbers = offsets(numbers, stride)
    return numbers


@triton.jit
def down(matrix, place, rows):
    return member_offsets(rows, matrix.row_stride, matrix.row_strides, matrix, place)


@triton.jit
def across(matrix, place, cols):
    return member_offsets(cols, matrix.col_stride, matrix.col_strides, matrix, place)


@triton.jit
def addresses(matrix, block):
    corner = matrix.base + batch_offset(matrix, block) + down(matrix, block, block.row)
    corner += across(matrix, block, block.col)
    return corner + down(matrix, block, block.rows) + across(matrix, block, block.cols)


@triton.jit
def extent(size, place):
    return place.stop if size is None else size


@triton.jit
def inside(matrix, block):
    return (block.rows < extent(matrix.rows, block) - block.row) & (block.cols < extent(matrix.cols, block) - block.col)


@triton.jit
def load_block(matrix, block):
    return tl.load(addresses(matrix, block), inside(matrix, block), other=0.0)


@triton.jit
def load_row(matrix, block, wanted):
    """Load the block's columns from a matrix that has one row."""
    pointers = matrix.base + batch_offset(matrix, block)
    if matrix.col_stride is None:
        pointers = pointers + block.col + block.cols
    else:  # each distance's own product with the stride would be hoisted, and take registers from the mainloop
        pointers += across(matrix, block, block.col + block.cols)
    return tl.load(pointers, (block.cols < matrix.cols - block.col) & wanted, other=0.0)


@triton.jit
def store_block(matrix, block, values):
    tl.store(addresses(matrix, block), narrow(values, matrix.base.dtype.element_ty), inside(matrix, block))


@triton.jit
def window_on(descriptor, origin, run, stop, start):
    """The coordinates that put a windowed descriptor on the block at (`run`, `start`), clipped at the run `stop`.

    The descriptor is one block tall, and its two outer coordinates are the digits of an offset. They reach any address,
    as the sum wraps at 64 bits. The matrix begins `origin` elements from its base. The window is placed so that its
    last run is the block's last one before `stop`, and TMA clips the runs after that. `docs/architecture.md` has an
    example.
    """
    RUNS: tl.constexpr = descriptor.block_shape[2]
    ITEM_BYTES: tl.constexpr = descriptor.dtype.primitive_bitwidth // 8
    DIGIT: tl.constexpr = (1 << WINDOW_BITS) - 1
    skipped = RUNS - tl.minimum(tl.maximum(stop - run, 0), RUNS)
    offset = (origin + (run - skipped).to(tl.int64) * descriptor.strides[2]) * ITEM_BYTES >> 4
    return ((offset >> WINDOW_BITS) & DIGIT).to(tl.int32), (offset & DIGIT).to(tl.int32), skipped, start


@triton.jit
def coordinates(operand, unit, row, col, ACCESS: tl.constexpr):
    """Where a descriptor finds (row, col). A broadcast batch dimension has length 1 in it."""
    if ACCESS.transposed:
        row, col = col, row
    if ACCESS.windowed:
        origin, stop = batch_offset(operand.matrix, unit), extent(operand.matrix.rows, unit)
        found = window_on(operand.descriptor, origin, row, stop, col)
    else:
        outer = tl.where(unit.outer < operand.descriptor.shape[0], unit.outer, 0)
        inner = tl.where(unit.inner < operand.descriptor.shape[1], tl.maximum(unit.inner, 0), 0)
        found = outer, inner, row, col
    return found


@triton.jit
def widen(values):
    """Convert to fp32. The interpreter's own conversions mistreat bf16's subnormals, and FP8's infinities and NaN."""
    if INTERPRETED and values.dtype == tl.bfloat16:
        wide = (values.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    elif INTERPRETED and values.dtype == tl.float8e5:
        wide = (values.to(tl.uint8, bitcast=True).to(tl.uint16) << 8).to(tl.float16, bitcast=True).to(tl.float32)
    elif INTERPRETED and values.dtype == tl.float8e4nv:
        wide = tl.where((values.to(tl.uint8, bitcast=True) & 0x7F) == 0x7F, float("nan"), values.to(tl.float32))
    else:
        wide = values.to(tl.float32)
    return wide


@triton.jit
def narrow(values, DTYPE: tl.constexpr):
    """Round fp32 to `DTYPE`, to nearest even. The interpreter's own conversion to bf16 truncates."""
    if INTERPRETED and tl.bfloat16 == DTYPE:
        bits = values.to(tl.uint32, bitcast=True)
        bits = tl.where(values == values, bits + 0x7FFF + ((bits >> 16) & 1), 0x7FC00000)
        rounded = (bits >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        rounded = values.to(DTYPE)
    return rounded
