"""A batch of matrices inside one of a call's tensors, and its forms as a kernel argument."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from tilewright.runtime.launch import TMA_ALIGNMENT, Integer, Pointer, Rows, TensorMap

CACHE_LINE = 128
_TMA_STRIDE_LIMIT = 2**40


class View(NamedTuple):
    """Strides count elements. A batch dimension that is broadcast has stride 0."""

    base: Pointer
    batch: tuple[int, int]
    batch_strides: tuple[int, int]
    rows: int
    cols: int
    row_stride: int
    col_stride: int

    @property
    def transposed(self) -> bool:
        """Memory runs down the columns. A dimension of length 1 fits either order."""
        if self.cols > 1 and self.col_stride == 1:
            return False
        if self.rows > 1 and self.row_stride == 1:
            return True
        return self.cols > 1 and (self.rows == 1 or 0 < self.row_stride < self.col_stride)

    def in_memory_order(self) -> View:
        """This view or its transpose, whichever has its runs as rows."""
        if not self.transposed:
            return self
        return View(*self[:3], self.cols, self.rows, self.col_stride, self.row_stride)

    @property
    def alignment(self) -> int:
        """The bytes, up to 16, that divide the start of every run; 0 if the runs have gaps."""
        runs = self.in_memory_order()
        if runs.cols > 1 and runs.col_stride != 1:
            return 0
        strides = math.gcd(*runs.batch_strides, runs.row_stride if runs.rows > 1 else 0)
        return math.gcd(self.base.alignment, strides * self.base.dtype.itemsize)

    @property
    def aligned(self) -> bool:
        """TMA can address it."""
        runs = self.in_memory_order()
        pitch = runs.row_stride if runs.rows > 1 else runs.cols
        reach = max(pitch, *runs.batch_strides) * self.base.dtype.itemsize
        return self.alignment == TMA_ALIGNMENT and pitch >= runs.cols and reach < _TMA_STRIDE_LIMIT

    @property
    def pitch_alignment(self) -> int:
        runs = self.in_memory_order()
        return math.gcd(CACHE_LINE, runs.row_stride * self.base.dtype.itemsize * (runs.rows > 1))

    @property
    def storable(self) -> bool:
        """TMA can write it. It clips a store only to the 16 bytes, so each run must end on such a boundary too."""
        return self.aligned and self.in_memory_order().cols * self.base.dtype.itemsize % TMA_ALIGNMENT == 0

    @property
    def distinct_batch(self) -> tuple[int, int]:
        return (self.batch[0] if self.batch_strides[0] else 1, self.batch[1] if self.batch_strides[1] else 1)

    def shifted(self, elements: int) -> View:
        base, shift = self.base, elements * self.base.dtype.itemsize
        return self._replace(
            base=Pointer(base.buffer, base.offset + shift, base.dtype, math.gcd(base.alignment, shift))
        )

    def as_tensor_map(self, block_rows: int, block_cols: int) -> TensorMap:
        runs = self.in_memory_order()
        block = (block_cols, block_rows) if self.transposed else (block_rows, block_cols)
        unused = TMA_ALIGNMENT // self.base.dtype.itemsize  # the stride of a dimension of length 1 must be legal too
        pitch = runs.row_stride if runs.rows > 1 else unused
        strides = (*(stride or unused for stride in runs.batch_strides), pitch, 1)
        return TensorMap(self.base, (*self.distinct_batch, runs.rows, runs.cols), strides, (1, 1, *block))

    def as_fields(self) -> tuple[Any, ...]:
        """The fields of a kernel's `Matrix`, with the hints that let the compiler use wide accesses."""
        runs, alignment, size = self.in_memory_order(), self.alignment, self.base.dtype.itemsize
        # Aligned or not, and nothing between: each further case would be one more compilation.
        vector = TMA_ALIGNMENT // size if alignment == TMA_ALIGNMENT else 1
        base = Pointer(self.base.buffer, self.base.offset, self.base.dtype, vector * size)
        batch_strides = [Integer(stride, 64, vector) for stride in runs.batch_strides]
        whole_vectors = runs.cols % vector == 0 and not isinstance(runs.cols, Rows)
        extents = [runs.rows, Integer(runs.cols, 32, vector) if whole_vectors else runs.cols]
        pitch = Integer(runs.row_stride if runs.rows > 1 else 0, 64, vector)
        strides = [pitch, None if alignment else Integer(runs.col_stride, 64)]
        order = -1 if self.transposed else 1
        return (base, *extents[::order], *batch_strides, *strides[::order])
