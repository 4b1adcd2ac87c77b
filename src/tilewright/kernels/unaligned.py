"""Read runs that start at any address, with wide loads.

A load of one element costs the L1 cache as much as one of eight bytes. So each 8-byte word of a run is cut from the
two aligned words that hold it. An aligned word is read only if it holds some element that is wanted.
"""

import triton
import triton.language as tl

from tilewright.kernels.matrices import addresses, inside


@triton.jit
def load_words(matrix, block):
    """The eight bytes from each element of `block` on, with zeros past the matrix. Its rows must have no gaps."""
    SIZE: tl.constexpr = matrix.base.dtype.element_ty.primitive_bitwidth // 8
    pointers = addresses(matrix, block)
    skipped = (pointers.to(tl.int64) & 7).to(tl.int32)
    wanted = tl.minimum(matrix.cols - block.cols, 8 // SIZE) * SIZE
    present = inside(matrix, block)
    words = (pointers - skipped // SIZE).to(tl.pointer_type(tl.uint64))
    low = tl.load(words, present, other=0)
    high = tl.load(words + 1, present & (skipped + wanted > 8), other=0)
    # Two shifts, as one of 64 bits would be undefined.
    joined = low >> (8 * skipped).to(tl.uint64) | high << 8 << (56 - 8 * skipped).to(tl.uint64)
    spare = (64 - 8 * tl.maximum(wanted, 1)).to(tl.uint64)
    return joined << spare >> spare


@triton.jit
def elements_of(words, DTYPE: tl.constexpr):
    """The words as adjacent columns of `DTYPE`."""
    ROWS: tl.constexpr = words.shape[0]
    COLS: tl.constexpr = words.shape[1] * 64 // DTYPE.primitive_bitwidth
    halves = tl.join(words.to(tl.uint32), (words >> 32).to(tl.uint32))
    if DTYPE.primitive_bitwidth == 16:
        halves = tl.join(halves.to(tl.uint16), (halves >> 16).to(tl.uint16))
    return tl.reshape(halves, [ROWS, COLS]).to(DTYPE, bitcast=True)
