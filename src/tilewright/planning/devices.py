"""The cards that can be planned for by name, and the description of a card at hand.

The rates of the H100 and the H200 are measured. The others are about 80% of their makers' figures.
"""

from __future__ import annotations

import re
from typing import NamedTuple

from tilewright.spec.problem import Device

_MIB = 2**20

CATALOG = {
    "h100": Device("NVIDIA H100", "sm_90", 132, 232448, 50 * _MIB, 3000, 800, sms_in_fours=120),
    "h200": Device("NVIDIA H200", "sm_90", 132, 232448, 60 * _MIB, 4200, 800, sms_in_fours=120),
    # No driver tells that its tensor cores run at a quarter of an H100's rate.
    "h20": Device("NVIDIA H20", "sm_90", 78, 232448, 60 * _MIB, 3200, 120),
    "a100": Device("NVIDIA A100", "sm_80", 108, 166912, 40 * _MIB, 1650, 250),
    "l40s": Device("NVIDIA L40S", "sm_89", 142, 101376, 96 * _MIB, 700, 290),
    "b200": Device("NVIDIA B200", "sm_100", 148, 232448, 126 * _MIB, 6400, 1800),
    "rtx5090": Device("NVIDIA GeForce RTX 5090", "sm_120", 170, 101376, 96 * _MIB, 1450, 170),
    "mi300x": Device("AMD Instinct MI300X", "gfx942", 304, 65536, 32 * _MIB, 4200, 1050, chiplets=8),
}
_TESTED = ("h100", "h200")
"""The cards that have run our kernels."""
_PEAK_MHZ = {"sm_90": 1980, "sm_80": 1410, "sm_89": 2520, "sm_100": 1965, "sm_120": 2407, "gfx942": 2100}
"""The peak clocks of the catalog's cards."""
_REACHED_BANDWIDTH = 0.88
"""The share of its memory's peak at which an H100 or an H200 copies."""

# A small card for the interpreter to play, so that small products still get shared out. Its rates only rank plans.
CPU = Device("cpu", "cpu", 8, 232448, 4 * _MIB, 180, 48)


class Reported(NamedTuple):
    """What the driver says of a card's speed and layout; 0 where it says nothing."""

    memory_gb_s: float = 0.0
    clock_mhz: float = 0.0
    sms_in_fours: int = 0


def named_device(name: str) -> Device:
    try:
        return CATALOG[name.strip().lower()]
    except KeyError:
        raise ValueError(f"device={name!r} is unknown; use one of {', '.join(CATALOG)}") from None


def describe_card(name: str, arch: str, sms: int, shared_bytes: int, l2_bytes: int, reported: Reported) -> Device:
    """A card at hand. Its rates are its closest relative's in the catalog, corrected by what the driver reports."""
    key = max(
        CATALOG, key=lambda key: (CATALOG[key].arch == arch, _is_named(name, key), CATALOG[key].arch[:4] == arch[:4])
    )
    like = CATALOG[key]
    share = sms / like.sms
    bandwidth, tflops = like.bandwidth_gb_s * share, like.tflops * share
    if not _is_tested(name, sms):
        bandwidth = reported.memory_gb_s * _REACHED_BANDWIDTH or bandwidth
        tflops *= reported.clock_mhz / _PEAK_MHZ[like.arch] or 1
    chiplets = max(round(like.chiplets * share), 1) if like.chiplets > 1 and arch >= like.arch else 1
    return Device(name, arch, sms, shared_bytes, l2_bytes, bandwidth, tflops, chiplets, reported.sms_in_fours)


def has_run_kernels(device: Device) -> bool:
    """Whether our kernels have been tested on this model of card."""
    return _is_tested(device.name, device.sms)


def _is_tested(name: str, sms: int) -> bool:
    """Whether it is a tested card. PCIe and NVL models, and MIG slices, share its name but not its memory or SMs."""
    is_variant = re.search("PCIe|NVL", name) is not None
    return not is_variant and any(_is_named(name, key) and sms == CATALOG[key].sms for key in _TESTED)


def _is_named(name: str, key: str) -> bool:
    return key in re.split(r"[\s-]+", name.lower().replace("rtx ", "rtx"))
