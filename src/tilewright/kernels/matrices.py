"""Reading and writing blocks of a matrix, by pointer or by descriptor."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewright import triton_versions

INTERPRETED = tl.constexpr(triton_versions.INTERPRETED)


class Block(NamedTuple):
    """Some elements of a matrix: the batch indices, a corner, and a column and a row of distances from it.

    Distances are mostly constants, and kept apart from the corner they fold into the instructions.
    """

    outer: Any
    inner: Any
    row: Any
    col: Any
    rows: Any
    cols: Any


@triton.jit
def offsets(numbers, stride):
    if stride is not None:
        numbers = numbers.to(tl.int64) * stride
    return numbers


@triton.jit
def addresses(matrix, block):
    batch = block.outer.to(tl.int64) * matrix.outer_stride + block.inner.to(tl.int64) * matrix.inner_stride
    corner = matrix.base + batch + offsets(block.row, matrix.row_stride) + offsets(block.col, matrix.col_stride)
    return corner + offsets(block.rows, matrix.row_stride) + offsets(block.cols, matrix.col_stride)


@triton.jit
def inside(matrix, block):
    return (block.rows < matrix.rows - block.row) & (block.cols < matrix.cols - block.col)


@triton.jit
def load_block(matrix, block):
    return tl.load(addresses(matrix, block), inside(matrix, block), other=0.0)


@triton.jit
def store_block(matrix, block, values):
    tl.store(addresses(matrix, block), values, inside(matrix, block))


@triton.jit
def coordinates(descriptor, unit, row, col, ACCESS: tl.constexpr):
    """Where a descriptor finds (row, col). A broadcast batch dimension has length 1 in it."""
    outer = tl.where(unit.outer < descriptor.shape[0], unit.outer, 0)
    inner = tl.where(unit.inner < descriptor.shape[1], unit.inner, 0)
    if ACCESS.transposed:
        row, col = col, row
    return outer, inner, row, col


@triton.jit
def widen(values):
    """To fp32. The interpreter's own conversion from bf16 mistreats subnormals."""
    if INTERPRETED and values.dtype == tl.bfloat16:
        wide = (values.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        wide = values.to(tl.float32)
    return wide


@triton.jit
def narrow(values, DTYPE: tl.constexpr):
    """From fp32, to nearest even. The interpreter's own conversion to bf16 truncates."""
    if INTERPRETED and tl.bfloat16 == DTYPE:
        bits = values.to(tl.uint32, bitcast=True)
        bits = tl.where(values == values, bits + 0x7FFF + ((bits >> 16) & 1), 0x7FC00000)
        rounded = (bits >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        rounded = values.to(DTYPE)
    return rounded
