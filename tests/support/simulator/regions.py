"""The memory that one buffer owns: the elements of a tensor, or of each tensor in a list."""

import ctypes

import numpy as np

from simulator import dtypes
from simulator.faults import KernelFault
from simulator.scheduler import current


def lattice(first, sizes, pitches):
    """Every `first + sum(index * pitch)`, flat."""
    offsets = np.array([first], np.int64)
    for size, pitch in zip(sizes, pitches, strict=True):
        offsets = (offsets[:, None] + np.arange(size) * pitch).ravel()
    return offsets


def _runs(tensor):
    """The addresses at which its stretches of adjacent elements start, and those at which they end."""
    length = item = tensor.element_size()
    sizes, pitches = [], []
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if stride * item == length:
            length *= size
        elif stride:
            sizes.append(size)
            pitches.append(stride * item)
    starts = lattice(tensor.data_ptr(), sizes, pitches)
    return starts, starts + length


def _merged(runs):
    """In order, with those that touch joined: the members of a list may be views of one allocation."""
    starts, ends = map(np.concatenate, zip(*runs, strict=True))
    order = np.argsort(starts)
    starts, ends = starts[order], np.maximum.accumulate(ends[order])
    gaps = starts[1:] > ends[:-1]
    return starts[np.append(True, gaps)], ends[np.append(gaps, True)]


class Region:
    """The bytes from a buffer's lowest element to its highest. What lies between elements may not even be mapped."""

    def __init__(self, name, buffer, writable):
        self.name, self.writable = name, writable
        members = buffer if isinstance(buffer, tuple) else [buffer]
        runs = [_runs(member) for member in members if member is not None and member.numel()]
        starts, ends = _merged(runs) if runs else np.zeros((2, 1), np.int64)
        self.start, self.size = int(starts[0]), int(ends[-1] - starts[0])
        self._starts, self._ends = starts - self.start, ends - self.start
        self.bytes = np.frombuffer((ctypes.c_uint8 * self.size).from_address(self.start), np.uint8)

    def strays(self, offsets, length):
        """For each offset, whether any of the `length` bytes from there is not the buffer's."""
        run = np.searchsorted(self._starts, offsets, "right") - 1 if len(self._starts) > 1 else 0
        return (offsets < 0) | (offsets > self._ends[run] - length)

    def check_owned(self, offsets, length, access):
        stray = self.strays(offsets, length)
        if stray.any():
            raise KernelFault(f"{access} outside {self.name}, at byte {offsets[stray][0]} of its {self.size}")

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
            self.check_owned(offsets, size, "a store" if writes else "a load")
            if (self.start + offsets.flat[0]) % size:
                raise KernelFault(f"a misaligned {dtype} access to {self.name}")
        skipped = -self.start % size
        elements = self.bytes[skipped:][: (self.size - skipped) // size * size].view(dtypes.storage_of(dtype))
        return elements, offsets // size
