"""Stand-ins for Gluon's `async_copy`, which is cp.async: threads copy from pointers to shared memory."""

from simulator import global_memory
from simulator.faults import KernelFault
from simulator.mbarrier import barrier_in
from simulator.scheduler import current
from simulator.shared_memory import Transfer


def async_load(smem, pointer, mask=None, cache_modifier="", eviction_policy="", volatile=False):
    value = global_memory.load(pointer, mask, other=0)
    if (value.shape, value.dtype) != (smem.shape, smem.dtype):
        raise KernelFault(f"{value.dtype}{value.shape} is copied to a buffer of {smem.dtype}{smem.shape}")
    current().copies.append(Transfer("a cp.async", smem, writes=True))
    smem.data[...] = value.data


def mbarrier_arrive(mbarrier, increment_count=True):
    """The current phase stays open until the partition's copies have landed. Its count is left as it was."""
    assert increment_count, "an arrival by each thread is not simulated"
    barrier, copies = barrier_in(mbarrier), current().copies
    if barrier.is_due:
        raise KernelFault(f"copies are tied to {barrier}, and so may have ended")
    copies[:] = [copy for copy in copies if copy.in_flight]
    barrier.loads += copies
