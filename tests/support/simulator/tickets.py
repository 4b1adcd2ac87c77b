"""Counters that hand out work. Unlike at a flag nobody waits, so the CTAs may come in any order."""

from simulator import global_memory
from simulator.faults import KernelFault
from simulator.scheduler import current


def draw(pointer, step):
    assert not pointer.shape, "only scalar atomics are simulated"
    partition = current()
    partition.dawdle()
    ticket = global_memory.load(pointer)
    counters, address = partition.cta.grid.counters, pointer.region.start + pointer.offsets
    if address not in counters and ticket != 0 and pointer.region.name != "log":
        raise KernelFault(f"the counter at byte {pointer.offsets} of {pointer.region.name} starts at {ticket}, not 0")
    counters.add(address)
    global_memory.store(pointer, ticket + step)
    return ticket
