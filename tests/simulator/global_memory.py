"""Global memory. A pointer remembers the tensor that it came from, and may touch only that tensor's elements."""

import ctypes

import numpy as np
import triton.language as tl

from simulator import dtypes
from simulator.faults import KernelFault
from simulator.scheduler import current
from simulator.tensors import LAYOUT, Tensor, make, to_tensor


class Region:
    """The bytes from a tensor's first element to its last."""

    def __init__(self, name, tensor, writable):
        self.name, self.writable = name, writable
        self.start = self.size = 0
        self.owned = None
        """Which bytes belong to the tensor; None if all do."""
        if tensor is not None and tensor.numel():
            item = tensor.element_size()
            shape, strides = (*tensor.shape, item), (*(stride * item for stride in tensor.stride()), 1)
            self.start = tensor.data_ptr()
            self.size = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
            if not (tensor.is_contiguous() or (tensor.dim() > 1 and tensor.mT.is_contiguous())):
                self.owned = np.zeros(self.size, bool)
                np.ndarray(shape, bool, self.owned, 0, strides)[...] = True
        self.bytes = np.frombuffer((ctypes.c_uint8 * self.size).from_address(self.start), np.uint8)

    def check_permission(self, writes):
        if not current().awaited:
            raise KernelFault(f"{self.name} is accessed before the wait for the previous kernel")
        if writes and not self.writable:
            raise KernelFault(f"a store to {self.name}, which is an input")

    def locate(self, offsets, dtype, writes):
        """The region as an array of `dtype`, and the indices in it of some byte offsets."""
        size = dtypes.size_of(dtype)
        if offsets.size:
            self.check_permission(writes)
            stray = (offsets < 0) | (offsets > self.size - size)
            if self.owned is not None and not stray.any():
                stray = ~(self.owned[offsets] & self.owned[offsets + (size - 1)])
            if stray.any():
                access = "store" if writes else "load"
                raise KernelFault(f"a {access} outside {self.name}, at byte {offsets[stray][0]} of its {self.size}")
            if (self.start + offsets.flat[0]) % size:
                raise KernelFault(f"a misaligned {dtype} access to {self.name}")
        skipped = -self.start % size
        elements = self.bytes[skipped:][: (self.size - skipped) // size * size].view(dtypes.storage_of(dtype))
        return elements, offsets // size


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
