"""Atomics, which the kernels use as flags between CTAs. A flag is raised while it holds a non-zero value put there."""

import numpy as np

from simulator import global_memory, tickets
from simulator.faults import KernelFault
from simulator.scheduler import current
from simulator.tensors import Tensor, make, to_tensor


class Flag:
    def __init__(self, pointer):
        self.name = f"the flag at byte {pointer.offsets} of {pointer.region.name}"
        self.raised_by = None
        self.waiters = []


def _update(pointer, new_value):
    assert not pointer.shape, "only scalar atomics are simulated"
    partition = current()
    cta = partition.cta
    flag = cta.grid.flags.setdefault(pointer.region.start + pointer.offsets, Flag(pointer))
    old = global_memory.load(pointer)
    if flag.raised_by is not None and flag.raised_by > cta.index:
        raise KernelFault(f"it waits for a higher id, CTA {flag.raised_by}, which may not be resident: {flag.name}")
    new = to_tensor(new_value(old))
    if new != old:
        global_memory.store(pointer, new)
        flag.raised_by = cta.index if new else None
        partition.last_poll = None
        partition.wake(flag.waiters)
    elif partition.last_poll == (flag, old.data):  # it spins, and will until the value changes
        partition.block(flag.waiters, flag.name)
        return _update(pointer, new_value)
    else:
        partition.last_poll = (flag, old.data)
    return old


def atomic_xchg(pointer, val, mask=None, sem=None, scope=None):
    return _update(pointer, lambda old: val) if mask is None or mask else None


def atomic_cas(pointer, cmp, val, sem=None, scope=None):
    if not pointer.shape:
        return _update(pointer, lambda old: val if old == cmp else old)
    # The lanes after the first that finds no flag are taken to have come too soon as well.
    found = np.zeros_like(cmp.data)
    for lane in np.flatnonzero(cmp.data != val.data):
        compared, swapped = (make(each.data[lane], cmp.dtype) for each in (cmp, val))
        found[lane] = atomic_cas(pointer[lane], compared, swapped).data
        if found[lane] != cmp.data[lane]:
            break
    return Tensor(found, cmp.dtype)


def atomic_add(pointer, val, mask=None, sem=None, scope=None):
    """A relaxed addition publishes nothing, and nobody waits for one that also acquires. So neither is a flag."""
    if not (mask is None or mask):
        return global_memory.load(pointer, mask)  # garbage
    return tickets.draw(pointer, val) if sem in ("relaxed", "acq_rel") else _update(pointer, lambda old: old + val)


def load(pointer, *arguments, volatile=False, **options):
    """A volatile load of one element polls a flag."""
    if volatile and not pointer.shape:
        return _update(pointer, lambda old: old)
    return global_memory.load(pointer, *arguments, **options)


def check_all_lowered(grid):
    """Scratch memory is reused, so a later launch would take a raised flag for its own."""
    for flag in grid.flags.values():
        if flag.raised_by is not None:
            raise KernelFault(f"{flag.name} is left raised by CTA {flag.raised_by}")
