"""Global memory. A pointer remembers the buffer that it came from, and may touch only that buffer's elements."""

import numpy as np
import triton.language as tl

from simulator import dtypes
from simulator.tensors import LAYOUT, Tensor, make, to_tensor


class Pointer:
    """One address or a block of them, as byte offsets into a region."""

    layout = LAYOUT

    def __init__(self, region, offsets, dtype):
        self.region, self.offsets, self.dtype = region, offsets, dtype

    @property
    def shape(self):
        return np.shape(self.offsets)

    @property
    def type(self):
        return self

    def __add__(self, elements):
        step = to_tensor(elements).data * dtypes.size_of(self.dtype.element_ty)
        return Pointer(self.region, self.offsets + step, self.dtype)

    __radd__ = __add__

    def __sub__(self, elements):
        return self + -elements

    def __getitem__(self, axes):
        return Pointer(self.region, np.asarray(self.offsets)[axes], self.dtype)

    def to(self, dtype, bitcast=False):
        if dtype.is_ptr():
            return Pointer(self.region, self.offsets, dtype)
        return make(self.region.start + self.offsets, tl.int64)

    cast = to


def _lanes(pointer, mask):
    enabled = np.asarray(True if mask is None else to_tensor(mask).data, bool)
    return np.broadcast_arrays(pointer.offsets, enabled)


def load(pointer, mask=None, other=None, **hints):
    dtype = pointer.dtype.element_ty
    offsets, enabled = _lanes(pointer, mask)
    values = garbage(offsets.shape, dtype)
    if other is not None:
        values[...] = to_tensor(other).to(dtype).data
    elements, indices = pointer.region.locate(offsets[enabled], dtype, writes=False)
    values[enabled] = dtypes.decode(elements[indices], dtype)
    return Tensor(values, dtype) if values.ndim else make(values, dtype)


def store(pointer, value, mask=None, **hints):
    dtype = pointer.dtype.element_ty
    offsets, enabled = _lanes(pointer, mask)
    elements, indices = pointer.region.locate(offsets[enabled], dtype, writes=True)
    values = np.broadcast_to(to_tensor(value).to(dtype).data, offsets.shape)
    elements[indices] = dtypes.encode(values[enabled], dtype)


def garbage(shape, dtype):
    """Values that spoil whatever they reach."""
    if dtypes.is_float(dtype):
        return np.full(shape, np.nan, dtypes.held_as(dtype))
    return np.full(shape, dtypes.LIMITS[dtype.name][1] // 3 * 2, dtypes.held_as(dtype))
