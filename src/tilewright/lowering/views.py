"""A batch of matrices inside one of a call's tensors, and its forms as a kernel argument."""

from __future__ import annotations

import itertools
import math
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from torch import Tensor

from tilewright.runtime.launch import WINDOW_BITS, Integer, Pointer, Rows, TensorMap
from tilewright.spec.problem import CACHE_LINE, TMA_ALIGNMENT

WORD = 4
_TMA_STRIDE_LIMIT = 2**40


class Members(NamedTuple):
    """Where a kernel reads about the matrices of a list. The first three are the last fields of its `Matrix`."""

    distances: Pointer
    row_strides: Pointer | None
    col_strides: Pointer | None
    starts: Pointer | None
    """Where each piece of a ragged matrix begins."""


class View(NamedTuple):
    """Strides count elements. A batch dimension that is broadcast has stride 0."""

    base: Pointer
    batch: tuple[int, int]
    batch_strides: tuple[int, int]
    rows: int
    cols: int
    row_stride: int
    col_stride: int
    ragged: Literal["rows", "cols"] | None = None
    """The dimension in which groups begin and end anywhere."""
    windowed: bool = False
    """An access must stop at the end of its group or its member, and not only at the end of the tensor."""
    members: Members | None = None

    @property
    def transposed(self) -> bool:
        """Memory runs down the columns. A dimension of length 1 fits either order."""
        if self.cols > 1 and self.col_stride == 1:
            return False
        if self.rows > 1 and self.row_stride == 1:
            return True
        return self.cols > 1 and (self.rows == 1 or 0 < self.row_stride < self.col_stride)

    def transpose(self) -> View:
        members = self.members
        return View(
            *self[:3],
            self.cols,
            self.rows,
            self.col_stride,
            self.row_stride,
            self.ragged and ("cols" if self.ragged == "rows" else "rows"),
            self.windowed,
            members and members._replace(row_strides=members.col_strides, col_strides=members.row_strides),
        )

    def in_memory_order(self) -> View:
        """This view or its transpose, whichever has its runs as rows."""
        return self.transpose() if self.transposed else self

    @property
    def alignment(self) -> int:
        """The bytes, up to 16, that divide the start of every run; 0 if the runs may have gaps."""
        runs, size = self.in_memory_order(), self.base.dtype.itemsize
        if (runs.cols > 1 and runs.col_stride != 1) or (self.members and self.members.row_strides):
            return 0
        strides = math.gcd(*runs.batch_strides, runs.row_stride if runs.rows > 1 else 0, runs.ragged == "cols")
        return math.gcd(self.base.alignment, strides * size)

    @property
    def aligned(self) -> bool:
        """TMA can address it."""
        runs = self.in_memory_order()
        pitch = runs.row_stride if runs.rows > 1 else runs.cols
        reach = max(pitch, *runs.batch_strides) * self.base.dtype.itemsize
        return self.alignment == TMA_ALIGNMENT and pitch >= runs.cols and reach < _TMA_STRIDE_LIMIT

    @property
    def multipliable(self) -> bool:
        """As an operand whose columns are K, it needs no copy. Tensor cores cannot transpose 8-bit elements."""
        return self.aligned and (self.base.dtype.itemsize > 1 or not (self.transposed or self.ragged == "cols"))

    @property
    def pitch_alignment(self) -> int:
        runs = self.in_memory_order()
        return math.gcd(CACHE_LINE, runs.row_stride * self.base.dtype.itemsize * (runs.rows > 1))

    @property
    def storable(self) -> bool:
        """TMA can write it. It clips a store only to the 16 bytes, so each run must end on such a boundary too."""
        return self.aligned and self.in_memory_order().cols * self.base.dtype.itemsize % TMA_ALIGNMENT == 0

    @property
    def whole_words(self) -> bool:
        """Threads can move it 4 bytes at a time."""
        length = self.in_memory_order().cols
        return self.alignment >= WORD and length * self.base.dtype.itemsize % WORD == 0 and not isinstance(length, Rows)

    @property
    def distinct_batch(self) -> tuple[int, int]:
        return (self.batch[0] if self.batch_strides[0] else 1, self.batch[1] if self.batch_strides[1] else 1)

    def shifted(self, elements: int) -> View:
        base, shift = self.base, elements * self.base.dtype.itemsize
        return self._replace(
            base=Pointer(base.buffer, base.offset + shift, base.dtype, math.gcd(base.alignment, shift))
        )

    def columns(self, first: int, count: int) -> View:
        """Some of its columns. If TMA cannot store the whole, for which a plan was made, it does not store them."""
        found = self.shifted(first * self.col_stride)._replace(cols=count)
        if found.storable and not self.storable:
            return found._replace(base=replace(found.base, alignment=found.base.dtype.itemsize))
        return found

    def as_tensor_map(self, block_rows: int, block_cols: int) -> TensorMap:
        runs = self.in_memory_order()
        block = (block_cols, block_rows) if self.transposed else (block_rows, block_cols)
        unused = TMA_ALIGNMENT // self.base.dtype.itemsize  # the stride of a dimension of length 1 must be legal too
        pitch = runs.row_stride if runs.rows > 1 else unused
        if self.windowed:  # see `window_on`
            shape, strides = (2**WINDOW_BITS, 2**WINDOW_BITS, block[0]), (unused << WINDOW_BITS, unused)
        else:
            shape = (*self.distinct_batch, runs.rows)
            strides = (runs.batch_strides[0] or unused, runs.batch_strides[1] or unused)
        return TensorMap(self.base, (*shape, runs.cols), (*strides, pitch, 1), (1, 1, *block))

    def as_fields(self) -> tuple[Any, ...]:
        """The fields of a kernel's `Matrix`, with the hints that let the compiler use wide accesses."""
        runs, alignment, size = self.in_memory_order(), self.alignment, self.base.dtype.itemsize
        # Each further case would be one more compilation.
        vector = TMA_ALIGNMENT // size if alignment == TMA_ALIGNMENT else WORD // size if self.whole_words else 1
        vector = max(vector, 1)
        base = Pointer(self.base.buffer, self.base.offset, self.base.dtype, vector * size)
        outer, inner = runs.batch_strides
        batch_strides = [Integer(stride, 64, vector) for stride in (outer + inner if self.members else outer, inner)]
        whole = next(count for count in (vector, min(vector, 2), 1) if runs.cols % count == 0)
        length = runs.cols if isinstance(runs.cols, Rows) else Integer(runs.cols, 32, whole)
        extents = [None if runs.ragged == "rows" else runs.rows, None if runs.ragged == "cols" else length]
        pitch = Integer(runs.row_stride if runs.rows > 1 else 0, 64, vector)
        strides = [pitch, None if alignment else Integer(runs.col_stride, 64)]
        order = -1 if self.transposed else 1
        members = self.members[:3] if self.members else (None,) * 3
        return (base, *extents[::order], *batch_strides, *strides[::order], *members)


def lie_end_to_end(tensor: Tensor, dims: range) -> bool:
    """Whether the dimensions can be viewed as one."""
    pairs = itertools.pairwise([dim for dim in dims if tensor.shape[dim] != 1])
    return all(tensor.stride(outer) == tensor.shape[inner] * tensor.stride(inner) for outer, inner in pairs)
