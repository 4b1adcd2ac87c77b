"""Flux's products with a collective, over `tw.distributed`: `import tilewright.compat.flux as flux`."""

from tilewright.compat.flux.arguments import AGRingMode, AllGatherOption, ReduceScatterOption, RingMode
from tilewright.compat.flux.ops import AGKernel, GemmRS, init_flux_shm
from tilewright.compat.flux.profiling import ProfilingContext, TuningRecord, load_tuning_record

__all__ = [
    "AGKernel",
    "AGRingMode",
    "AllGatherOption",
    "GemmRS",
    "ProfilingContext",
    "ReduceScatterOption",
    "RingMode",
    "TuningRecord",
    "init_flux_shm",
    "load_tuning_record",
]
