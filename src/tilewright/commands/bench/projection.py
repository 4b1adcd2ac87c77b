"""Project a fused reduce-scatter's time on 8 GPUs from one rank's on one GPU. Only the link is modelled."""

from __future__ import annotations

from dataclasses import dataclass

from tilewright.commands.bench.cases import DTYPES, CollectiveCase
from tilewright.spec.plan import Tile
from tilewright.spec.problem import ceil_div

LABEL = "PROJECTION for 8 GPUs from one rank's time on one GPU; not a measurement"
LINK_RATES_GB_S = (120, 250, 350)
FLUX_SOURCE = "https://github.com/bytedance/flux/issues/100"
NCCL_SOURCE = "https://github.com/NVIDIA/nccl/issues/1047"

# Both were reported for 8 H100s: Flux's best fused time by M, N and K, and NCCL's reduce-scatter by its bytes.
_FLUX_US = {
    (8192, 8192, 1024): 990.0,
    (16384, 8192, 1024): 1949.0,
    (32768, 8192, 1024): 3890.0,
    (8192, 8192, 3584): 1238.0,
    (16384, 8192, 3584): 2452.0,
    (32768, 8192, 3584): 4966.0,
}
_NCCL_US = {2**27: 377.0, 2**28: 710.0, 2**29: 1378.0}


@dataclass(frozen=True)
class Projection:
    label: str
    case: str
    measured_fused_us: float
    measured_gemm_us: float
    projected_us: dict[int, float]
    """By the link's rate in GB/s."""
    reported_flux_us: float
    reported_nccl_us: float
    estimated_pair_us: float
    """The measured GEMM plus the reported NCCL time."""
    projected_break_even_gb_s: float | None
    """The rate at which we would equal that pair; None if no rate is enough."""
    sources: tuple[str, ...] = (FLUX_SOURCE, NCCL_SOURCE)

    @property
    def projected_speedup(self) -> float:
        """Over that pair, on the fastest link."""
        return self.estimated_pair_us / self.projected_us[LINK_RATES_GB_S[-1]]


def was_reported(case: CollectiveCase) -> bool:
    known = (case.m, case.n, case.k) in _FLUX_US and DTYPES[case.dtype].itemsize == 2
    return known and (case.collective, case.ranks) == ("reduce_scatter", 8)


def project(
    case: CollectiveCase, fused_us: float, gemm_us: float, tile: Tile, sms: int, bandwidth_gb_s: float
) -> Projection:
    whole_waves = max(case.ranks * ceil_div(case.shard, tile.m) * ceil_div(case.n, tile.n) // sms, 1)
    first_tile_us = fused_us / whole_waves
    # Its own shard comes last, so a rank that waits for the link computes that shard with the link idle.
    own_shard_us = gemm_us / case.ranks
    tail_us = max(fused_us - gemm_us, case.message_bytes / bandwidth_gb_s / 1e3)
    link_idle_us = first_tile_us + own_shard_us + tail_us

    nccl_us = _NCCL_US[case.message_bytes]
    pair_us = gemm_us + nccl_us
    can_win = max(fused_us, link_idle_us) < pair_us
    return Projection(
        LABEL,
        str(case),
        fused_us,
        gemm_us,
        {rate: max(fused_us, link_idle_us + case.sent_bytes / rate / 1e3) for rate in LINK_RATES_GB_S},
        _FLUX_US[case.m, case.n, case.k],
        nccl_us,
        pair_us,
        case.sent_bytes / (pair_us - link_idle_us) / 1e3 if can_win else None,
    )
