"""Flux's transport settings. None has any effect: `profiling` chooses how a call travels."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum


class RingMode(IntEnum):
    All2All = 0
    Ring1D = 1
    Ring2D = 2


class AGRingMode(IntEnum):
    All2All = 0
    Ring1D = 1
    Ring2D = 2


@dataclass(slots=True)
class ReduceScatterOption:
    use_barrier_queue: bool | None = None
    use_1d_ring: bool | None = None
    use_p2p_read: bool | None = None
    use_cudaMemcpyAsync: bool | None = None
    use_gemmk: bool | None = None
    per_tile_flags: bool | None = None
    n_split: int | None = None
    num_blocks: int | None = None
    ring_mode: RingMode | None = None


@dataclass(slots=True)
class AllGatherOption:
    input_buffer_copied: bool | None = None
    use_read: bool | None = None
    mode: AGRingMode | None = None
    fuse_sync: bool | None = None
    use_cuda_core_local: bool | None = None
    use_cuda_core_ag: bool | None = None
