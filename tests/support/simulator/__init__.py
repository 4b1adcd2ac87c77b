"""Run the kernels' own source on a CPU, with NumPy stand-ins for Triton and Gluon.

Each partition of each CTA is a coroutine, so a run is repeatable and a deadlock is seen as soon as it forms. Whatever
would hang, race, wrap or stray on a GPU raises `KernelFault`.

A partition acts as one thread. So the simulator says nothing about layouts, races between the warps of a partition,
the ordering of global memory, what the compiler makes of the source, or speed.
"""

from simulator.faults import Deadlock, KernelFault
from simulator.hopper import simulated_hopper
from simulator.launcher import run_launch

__all__ = ["Deadlock", "KernelFault", "run_launch", "simulated_hopper"]
