"""Reading and writing a `Strided` at a column of row numbers and a row of column numbers."""

import triton
import triton.language as tl

from tilewright.kernels.matrices import narrow, offsets, widen


@triton.jit
def locate(matrix, rows, cols):
    return matrix.base + offsets(rows, matrix.row_stride) + offsets(cols, matrix.col_stride)


@triton.jit
def load_wide(matrix, rows, cols, mask):
    return widen(tl.load(locate(matrix, rows, cols), mask, other=0.0))


@triton.jit
def store_narrow(matrix, rows, cols, values, mask):
    tl.store(locate(matrix, rows, cols), narrow(values, matrix.base.dtype.element_ty), mask)


@triton.jit
def locate_slots(matrix, slots, top_k):
    """In a matrix with a row for each token. A division costs several times more in 64 bits."""
    slots, top_k = slots.to(tl.uint32), top_k.to(tl.uint32)
    return locate(matrix, slots // top_k, slots % top_k)
