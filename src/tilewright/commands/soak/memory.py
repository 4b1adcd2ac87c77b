"""Tell a leak from warming up: a leak goes on."""

from __future__ import annotations

import gc
import itertools
import resource
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from tilewright.ops import eager

READINGS = 3
"""The first ends the warm-up."""
_MIB = 2**20
_BYTES_PER_KERNEL = 4 * _MIB


class Gauge(NamedTuple):
    name: str
    slack: int
    """What it may gain between readings, as bounded caches fill and heaps fragment."""
    holds_kernels: bool


HOST = Gauge("host memory", 32 * _MIB, holds_kernels=True)
TENSORS = Gauge("GPU tensors", 0, holds_kernels=False)
DEVICE = Gauge("GPU memory outside torch", 32 * _MIB, holds_kernels=True)


class Reading(NamedTuple):
    used: dict[Gauge, int]
    kernels: int


def read_memory(place: torch.device, kernels: int) -> Reading:
    """Read the gauges. No call's tensors may be alive."""
    eager.forget()
    gc.collect()
    used = {HOST: _resident_bytes()}
    if place.type == "cuda":
        free, total = torch.cuda.mem_get_info(place)
        used[TENSORS] = torch.cuda.memory_stats(place)["requested_bytes.all.current"]
        used[DEVICE] = total - free - torch.cuda.memory_reserved(place)
    return Reading(used, kernels)


def leaks(readings: Sequence[Reading]) -> list[str]:
    """Each gauge that passed its slack in every interval. One step is a library's first use of something."""

    def grew(gauge: Gauge, before: Reading, after: Reading) -> bool:
        loaded = (after.kernels - before.kernels) * _BYTES_PER_KERNEL * gauge.holds_kernels
        return after.used[gauge] - before.used[gauge] > gauge.slack + loaded

    if len(readings) < READINGS:
        return []
    growing = [gauge for gauge in readings[0].used if all(grew(gauge, *pair) for pair in itertools.pairwise(readings))]
    return [f"growth in {history(gauge, readings)}" for gauge in growing]


def history(gauge: Gauge, readings: Sequence[Reading]) -> str:
    return f"{gauge.name}: {', '.join(f'{each.used[gauge] / _MIB:,.1f}' for each in readings)} MiB"


def _resident_bytes() -> int:
    if sys.platform == "linux":
        return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # the peak, which macOS gives in bytes
