"""Shared memory, and the hazards between threads, TMA, cp.async and WGMMA.

An asynchronous transfer holds its buffer from its issue until a wait proves it over: for as long as the hardware may
take. Any conflicting access in that time is a fault, whether or not it would have changed the result.
"""

import numpy as np

from simulator.faults import KernelFault
from simulator.global_memory import garbage
from simulator.scheduler import current
from simulator.tensors import LAYOUT, Tensor


class Buffer:
    """A view of an allocation."""

    layout = LAYOUT

    def __init__(self, data, dtype, barriers, cta, number):
        self.data, self.dtype = data, dtype
        self.cta, self._number = cta, number
        self.barriers = barriers
        """The mbarriers that were initialised in the allocation, by address."""

    @property
    def shape(self):
        return self.data.shape

    @property
    def type(self):
        return self

    def _view(self, data):
        return Buffer(data, self.dtype, self.barriers, self.cta, self._number)

    def of(self, cta):
        """The same place in another CTA's shared memory."""
        whole, offset = cta.allocations[self._number], self.address - self.cta.allocations[self._number].address
        return whole._view(np.ndarray(self.shape, self.data.dtype, whole.data, offset, self.data.strides))

    def _check_range(self, start, length, dim):
        if not 0 <= start <= self.shape[dim] - length:
            raise KernelFault(f"index {start} is outside dimension {dim} of a shared buffer of shape {self.shape}")

    def index(self, index):
        index = int(index)
        self._check_range(index, 1, 0)
        return self._view(self.data[index, ...])

    def slice(self, start, length, dim=0):
        self._check_range(start, length, dim)
        return self._view(self.data[(slice(None),) * dim + (slice(start, start + length),)])

    def permute(self, order):
        return self._view(self.data.transpose(order))

    def reshape(self, shape):
        view = self.data.reshape(shape)
        assert np.may_share_memory(view, self.data), "this reshape of a strided buffer is not simulated"
        return self._view(view)

    def load(self, layout):
        self.check_free("a load", writes=False)
        current().cta.unfenced_loads.setdefault(current(), {})[self.address, self.shape] = self
        return Tensor(self.data.copy(), self.dtype)

    def store(self, value):
        if (value.shape, value.dtype) != (self.shape, self.dtype):
            raise KernelFault(f"{value.dtype}{value.shape} is stored to a buffer of {self.dtype}{self.shape}")
        self.check_free("a store", writes=True)
        self.data[...] = value.data
        current().cta.unfenced[self.address, self.shape] = self

    @property
    def address(self):
        return self.data.ctypes.data

    def overlaps(self, other):
        return self.barriers is other.barriers and np.shares_memory(self.data, other.data)

    def check_loads_have_ended(self):
        """A barrier does not wait for them, and TMA may overtake them."""
        for loads in self.cta.unfenced_loads.values():
            if any(map(self.overlaps, loads.values())):
                raise KernelFault("a TMA load overwrites what threads loaded, with no fence_async_shared in between")

    def check_free(self, access, writes):
        for transfer in self.cta.transfers:
            if (writes or transfer.writes) and self.overlaps(transfer.buffer):
                raise KernelFault(f"{access} races with {transfer.name} that may still be using the shared buffer")


class Transfer:
    """An asynchronous read or write of a buffer."""

    def __init__(self, name, buffer, writes):
        self.name, self.buffer, self.writes = name, buffer, writes
        self._cta = buffer.cta
        buffer.check_free(name, writes)
        if not writes and any(buffer.overlaps(written) for written in self._cta.unfenced.values()):
            raise KernelFault(f"{name} reads what threads stored, with no fence_async_shared in between")
        self._cta.transfers.append(self)

    @property
    def in_flight(self):
        return self in self._cta.transfers

    def end(self):
        if self.in_flight:  # several barriers may cover one cp.async
            self._cta.transfers.remove(self)


def allocate_shared_memory(element_ty, shape, layout, value=None):
    cta = current().cta
    buffer = Buffer(garbage(shape, element_ty), element_ty, {}, cta, len(cta.allocations))
    cta.allocations.append(buffer)
    if value is not None:
        buffer.store(value)
    return buffer


def fence_async_shared(cluster=False):
    current().cta.unfenced.clear()
    current().cta.unfenced_loads.pop(current(), None)
