"""Tensor descriptors, and stand-ins for Gluon's `tma`."""

import functools
from types import SimpleNamespace

import numpy as np
import triton.language as tl

from simulator import dtypes
from simulator.faults import KernelFault
from simulator.global_memory import garbage
from simulator.mbarrier import barrier_in
from simulator.regions import lattice
from simulator.scheduler import current
from simulator.shared_memory import Transfer
from simulator.tensors import LAYOUT, Tensor, make

_ALIGNMENT = 16
_LONGEST_BOX_SIDE = 256
_WINDOW_SIDES = [2**30, 2**30]


class Descriptor:
    layout = LAYOUT

    def __init__(self, base, shape, strides, block_shape):
        self.region, self.dtype = base.region, base.dtype.element_ty
        self.shape = tuple(make(size, tl.int32) for size in shape)
        self.strides = tuple(make(stride, tl.int64) for stride in strides)
        self.block_shape = list(block_shape)
        self.box_rows = block_shape[-2]
        """Fewer for an edge's descriptor, whose loads leave the rest of a buffer as it was."""
        self._item = item = dtypes.size_of(self.dtype)
        self.block_type = SimpleNamespace(shape=self.block_shape, nbytes=int(np.prod(block_shape)) * item)

        self._base, self._sizes = base.offsets, list(shape)
        self._pitches = pitches = [stride * item for stride in strides]
        rules = {
            "a 16-byte aligned base": (self.region.start + base.offsets) % _ALIGNMENT == 0,
            "a last stride of 1": strides[-1] == 1,
            "strides that are multiples of 16 bytes": all(pitch % _ALIGNMENT == 0 for pitch in pitches[:-1]),
            "strides below 2**40 bytes": all(0 <= pitch < 2**40 for pitch in pitches),
            "1 to 5 dimensions, none empty": 1 <= len(shape) == len(block_shape) <= 5 and min(shape) > 0,
            "a box of at most 256 a side": max(block_shape) <= _LONGEST_BOX_SIDE,
            "a box whose rows are multiples of 16 bytes": block_shape[-1] * item % _ALIGNMENT == 0,
        }
        if broken := [rule for rule, holds in rules.items() if not holds] or self._place():
            raise KernelFault(f"the descriptor of {self.region.name} ({shape}, strides {strides}) needs {broken[0]}")

    def _place(self):
        """Find its memory. Returns the rules that this breaks."""
        sizes, pitches, item = self._sizes, self._pitches, self._item
        end = self._base + item + sum((size - 1) * pitch for size, pitch in zip(sizes, pitches, strict=True))
        if self._base < 0 or end > self.region.size:
            return ["to lie inside its tensor"]
        if self.region.strays(lattice(self._base, sizes[:-1], pitches[:-1]), sizes[-1] * item).any():
            return ["to cover no bytes between its elements"]
        self._elements = self._array(self._base, sizes)
        return []

    def _array(self, offset, shape):
        return np.ndarray(shape, dtypes.storage_of(self.dtype), self.region.bytes, offset, self._pitches)

    def _memory(self, in_tensor, writes):
        return self._elements[in_tensor]

    def _clip(self, coordinates, writes):
        """The part of the box that is inside the tensor: as an index into the tensor, and as one into the box."""
        self.region.check_permission(writes)
        starts = [make(int(coordinate), tl.int32).data for coordinate in coordinates]
        if starts[-1] * self._item % _ALIGNMENT:
            raise KernelFault(f"a TMA box of {self.region.name} starts at {starts}, off a 16-byte boundary")
        if writes and min(starts) < 0:
            raise KernelFault(f"a TMA store to {self.region.name} starts at {starts}, which is negative")
        length = self._sizes[-1]
        if writes and starts[-1] < length < starts[-1] + self.block_shape[-1] and length * self._item % _ALIGNMENT:
            raise KernelFault(f"a TMA store overruns a row of {self.region.name}: it clips only to 16 bytes")
        in_tensor, in_box = [], []
        for start, length, size in zip(starts, self.block_shape, self._sizes, strict=True):
            first = max(start, 0)
            last = max(min(start + length, size), first)
            in_tensor.append(slice(first, last))
            in_box.append(slice(first - start, last - start))
        return tuple(in_tensor), tuple(in_box)

    def check_box(self, box):
        if (list(box.shape), box.dtype) != (self.block_shape, self.dtype):
            raise KernelFault(f"{box.dtype}{box.shape} is not the descriptor's box, {self.dtype}{self.block_shape}")

    def load(self, offsets):
        in_tensor, in_box = self._clip(offsets, writes=False)
        inside = dtypes.decode(self._memory(in_tensor, writes=False), self.dtype)
        box = np.zeros(self.block_shape, inside.dtype)
        box[in_box] = inside
        return Tensor(box, self.dtype)

    def store(self, offsets, value):
        value = value.to(self.dtype)
        self.check_box(value)
        in_tensor, in_box = self._clip(offsets, writes=True)
        self._memory(in_tensor, writes=True)[...] = dtypes.encode(value.data[in_box], self.dtype)


class Window(Descriptor):
    """Its two outer coordinates spell any distance from the base. So each box is checked, rather than the whole."""

    def _place(self):
        return ["a base that is one of its elements"] if self.region.strays(self._base, self._item) else []

    def _memory(self, in_tensor, writes):
        shape = [part.stop - part.start for part in in_tensor]
        if 0 in shape:
            return np.empty(shape, dtypes.storage_of(self.dtype))
        first = self._base + sum(part.start * pitch for part, pitch in zip(in_tensor, self._pitches, strict=True))
        first = (first + 2**63) % 2**64 - 2**63  # addresses wrap, which is how a window reaches backwards
        rows = lattice(first, shape[:-1], self._pitches[:-1])
        self.region.check_owned(rows, shape[-1] * self._item, "a TMA store" if writes else "a TMA load")
        return self._array(first, shape)


def describe(base, shape, strides, block_shape):
    return (Window if shape[:2] == _WINDOW_SIDES else Descriptor)(base, shape, strides, block_shape)


def async_load(tensor_desc, coord, barrier, result, pred=True):
    if pred:
        tensor_desc.check_box(result)
        result.check_loads_have_ended()
        load = Transfer("a TMA load", result, writes=True)
        rows, box = tensor_desc.box_rows, tensor_desc.load(coord).data
        if not rows:
            raise KernelFault("a TMA load uses the edge's descriptor, though the rows fill their blocks")
        result.data[...] = garbage(result.shape, result.dtype)
        result.data[..., :rows, :] = box[..., :rows, :]
        barrier_in(barrier).carry(load, tensor_desc.block_type.nbytes * rows // box.shape[-2])


def async_store(tensor_desc, coord, src):
    tensor_desc.check_box(src)
    current().stores.append(Transfer("a TMA store", src, writes=False))
    land = functools.partial(tensor_desc.store, coord, Tensor(src.data.copy(), src.dtype))
    if tensor_desc.region.name == "arena":
        current().unlanded.append(land)
    else:
        land()


def store_wait(pendings, read_only=True):
    stores = current().stores
    while len(stores) > pendings:
        stores.pop(0).end()
