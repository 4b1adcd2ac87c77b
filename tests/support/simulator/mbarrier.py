"""Stand-ins for Gluon's `mbarrier`. A phase ends when all its arrivals and all its expected bytes have come."""

from simulator.faults import KernelFault
from simulator.scheduler import current


class Barrier:
    def __init__(self, count):
        self.count = self.missing_arrivals = count
        self.missing_bytes = 0
        self.phase = 0
        self.loads = []
        self.waiters = []

    def __str__(self):
        missing = f"{self.missing_arrivals} of {self.count} arrivals and {self.missing_bytes} bytes"
        return f"phase {self.phase} of an mbarrier, which lacks {missing}"

    @property
    def is_due(self):
        return self.missing_arrivals == 0 == self.missing_bytes

    def arrive(self, count):
        if count > self.missing_arrivals:
            raise KernelFault(f"one arrival too many at {self}")
        self.missing_arrivals -= count
        self._signal()

    def carry(self, load, size):
        """The load stays in flight until somebody waits for it."""
        self.loads.append(load)
        self.missing_bytes -= size
        self._signal()

    def end_phase(self):
        for load in self.loads:
            load.end()
        self.loads.clear()
        self.missing_arrivals = self.count
        self.phase += 1

    def _signal(self):
        if self.missing_arrivals == 0 and self.missing_bytes < 0:
            raise KernelFault(f"TMA brings {-self.missing_bytes} more bytes than the mbarrier expects")
        if self.is_due:
            if not self.loads:
                self.end_phase()
            current().wake(self.waiters)


def barrier_in(buffer):
    barrier = buffer.barriers.get(buffer.address)
    if barrier is None or not current().is_ready:
        raise KernelFault("an mbarrier is used that is not initialised")
    return barrier


def init(mbarrier, count):
    mbarrier.barriers[mbarrier.address] = Barrier(count)


def invalidate(mbarrier):
    del mbarrier.barriers[mbarrier.address]


def arrive(mbarrier, *, count=1, pred=True):
    if pred:
        barrier_in(mbarrier).arrive(count)


def expect(mbarrier, size, pred=True):
    """This is an arrival too."""
    if pred:
        barrier = barrier_in(mbarrier)
        barrier.missing_bytes += int(size)
        barrier.arrive(1)


def wait(mbarrier, phase, pred=True, deps=()):
    if not pred:
        return
    barrier, parity = barrier_in(mbarrier), int(phase)
    if parity not in (0, 1):
        raise KernelFault(f"an mbarrier is asked for parity {parity}")
    while barrier.phase % 2 == parity:
        if barrier.is_due:
            barrier.end_phase()
        else:
            current().block(barrier.waiters, barrier)
