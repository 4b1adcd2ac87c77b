"""Flux's products with a collective, over `tw.distributed`: `import tilewright.compat.flux as flux`."""

from tilewright.compat.flux.ag_kernel import AGKernel
from tilewright.compat.flux.gemm_rs import GemmRS
from tilewright.compat.flux.options import AGRingMode, AllGatherOption, ReduceScatterOption, RingMode
from tilewright.compat.flux.profiling import ProfilingContext, TuningRecord, load_tuning_record
from tilewright.compat.flux.ranks import init_flux_shm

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
