"""Take turns among the partitions of the resident CTAs, in an order that a seed decides."""

import os
import random
import traceback

import greenlet
import numpy as np

from simulator.faults import Deadlock, KernelFault

_DISORDER = 0.25  # the chance that any ready partition runs next, rather than the first in line
_HERE = os.path.dirname(__file__) + os.sep

current = greenlet.getcurrent
"""The partition that is running."""


class Cta:
    def __init__(self, grid, index):
        self.grid, self.index = grid, index
        self.transfers = []
        """Asynchronous reads and writes of its shared memory that are not known to be over."""
        self.unfenced = {}
        """What threads have written to shared memory since the last proxy fence."""
        self.unfenced_loads = {}
        """By partition, as only its own fence waits for them."""
        self.allocations = []
        self.cluster, self.awaiting_it = [self], []
        self.has_announced = self.knows_cluster = self.has_ended = False


class Partition(greenlet.greenlet):
    """Some warps of a CTA, which run one function."""

    def __init__(self, cta, function, arguments, warps, awaited):
        super().__init__(parent=cta.grid.hub)
        self.cta, self.function, self.arguments, self.warps = cta, function, arguments, warps
        self.awaited = awaited
        """It knows that the kernel before has ended."""
        self.products, self.stores, self.copies = [], [], []
        """Its WGMMAs, TMA stores and cp.asyncs in flight, oldest first."""
        self.unlanded = []
        """Its TMA stores to a peer, which are carried out only when it waits for their writes."""
        self.edit = None, ()
        """The PTX placeholder that it is inside, with its operands."""
        self.is_ready = True
        """It may use the mbarriers. As a role begins, the first warps may still be initialising them."""
        self.last_poll = None
        self.waits_for = None
        self.joiners = []

    def __str__(self):
        return f"CTA {self.cta.index}, {self.function.__name__}"

    def run(self):
        with np.errstate(all="ignore"):  # a GPU's floats overflow in silence
            self.function(*self.arguments)

    def block(self, waiters, what):
        """Sleep until `wake(waiters)`."""
        waiters.append(self)
        self.waits_for = what
        self.parent.switch()

    def wake(self, waiters):
        """Then stand back. A signal that was given too early does its harm only if the others act on it first."""
        ready = self.cta.grid.ready
        ready[:] = [*waiters, *ready, self]
        waiters.clear()
        self.parent.switch()

    def dawdle(self):
        """Let any number of the others go first."""
        grid = self.cta.grid
        grid.ready.insert(grid.random.randint(0, len(grid.ready)), self)
        self.parent.switch()

    def whereabouts(self):
        calls = [frame for frame in traceback.extract_stack(self.gr_frame) if not frame.filename.startswith(_HERE)]
        path = " > ".join(f"{frame.name}:{frame.lineno}" for frame in calls)
        return f"CTA {self.cta.index} waits for {self.waits_for}, in {path}"


class Grid:
    """One launch. CTAs, or clusters of them, start in the order of their ids, each when there is room."""

    def __init__(self, ctas, resident, seed):
        self.ctas, self.resident = ctas, resident or ctas
        self.random = random.Random(seed)
        self.hub = current()
        self.alive, self.ready = [], []
        self.flags = {}
        """Those that atomics have touched, by address."""
        self.counters = set()
        """The addresses that tickets have been drawn from."""

    def spawn(self, cta, function, arguments, warps, awaited):
        partition = Partition(cta, function, arguments, warps, awaited)
        self.alive.append(partition)
        self.ready.append(partition)
        return partition

    def run(self, kernel, arguments, warps, dependent, cluster_size=1):
        started = 0
        try:
            while self.alive or started < self.ctas:
                if started < self.ctas and len({partition.cta for partition in self.alive}) < self.resident:
                    cluster = [Cta(self, started + rank) for rank in range(cluster_size)]
                    for cta in cluster:
                        cta.cluster = cluster
                        self.spawn(cta, kernel, arguments, warps, awaited=not dependent)
                    started += len(cluster)
                elif self.ready:
                    self._take_turn()
                    getattr(self.hub, "between_turns", lambda: None)()
                else:
                    waits = "".join(f"\n  {partition.whereabouts()}" for partition in self.alive)
                    raise Deadlock(f"{kernel.__name__} hangs, with {started} of {self.ctas} CTAs started:{waits}")
        finally:
            for partition in self.alive:
                partition.throw()

    def _take_turn(self):
        out_of_turn = self.random.random() < _DISORDER
        partition = self.ready.pop(self.random.randrange(len(self.ready)) if out_of_turn else 0)
        try:
            partition.switch()
            if partition.dead:
                self._retire(partition)
        except KernelFault as fault:
            fault.args = (f"{partition}: {fault}",)
            raise

    def _retire(self, partition):
        self.alive.remove(partition)
        self.ready += partition.joiners
        cta = partition.cta
        cta.has_ended = not any(other.cta is cta for other in self.alive)
        if cta.transfers and cta.has_ended:
            raise KernelFault(f"the CTA gives up its shared memory with {cta.transfers[0].name} in flight")


def warp_specialize(functions_and_args, worker_num_warps, worker_num_regs=None):
    parent = current()
    (default, default_arguments), *others = functions_and_args
    workers = [
        parent.cta.grid.spawn(parent.cta, function, arguments, warps, parent.awaited)
        for (function, arguments), warps in zip(others, worker_num_warps, strict=True)
    ]
    result = default(*default_arguments)
    for worker in workers:
        if not worker.dead:
            parent.block(worker.joiners, f"the end of {worker.function.__name__}")
    return result
