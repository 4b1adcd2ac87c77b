"""Several ranks at once, each with its own host code and its own kernels, and the PTX by which they signal."""

import random

import greenlet
import triton.language as tl

from simulator import global_memory
from simulator.faults import KernelFault
from simulator.scheduler import current
from simulator.tensors import to_tensor

_SWITCH_CHANCE = 0.05


class Host(greenlet.greenlet):
    def __init__(self, function, pick):
        super().__init__(function)
        self.pick = pick
        self.polled = False

    def between_turns(self):
        """A rank that polls lets the others run."""
        if self.polled or self.pick.random() < _SWITCH_CHANCE:
            self.polled = False
            self.parent.switch()


def run_ranks(functions, seed=0):
    """Each runs until it ends. Some ranks get many more turns than others, so that they fall out of step."""
    pick = random.Random(seed)
    hosts = {Host(function, pick): pick.choice([1, 1, 6]) for function in functions}
    while hosts:
        (host,) = pick.choices(list(hosts), list(hosts.values()))
        host.switch()
        if host.dead:
            del hosts[host]


def peek(pointers):
    return global_memory.load(pointers)


def acquire(pointers):
    partition = current()
    partition.cta.grid.hub.polled = True
    partition.dawdle()
    return global_memory.load(pointers)


def release(pointers, value, mask):
    if current().unlanded:
        raise KernelFault("a flag is raised while TMA stores to a peer may still be on their way")
    global_memory.store(pointers, value, mask != 0)
    return to_tensor(0)


def await_tma_writes():
    unlanded = current().unlanded
    while unlanded:
        unlanded.pop(0)()
    return to_tensor(0).to(tl.int32)


INSTRUCTIONS = {
    "ld.relaxed.sys": peek,
    "ld.acquire.sys": acquire,
    "st.release.sys": release,
    "cp.async.bulk.wait_group 0": await_tma_writes,
    "fence.proxy.async.global": lambda: to_tensor(0),
}
