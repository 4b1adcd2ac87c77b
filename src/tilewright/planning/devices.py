"""The cards that can be planned for by name.

The rates of the H100 and the H200 are measured. The others are about 80% of their makers' figures.
"""

from __future__ import annotations

from tilewright.problem import Device

_MIB = 2**20

CATALOG = {
    "h100": Device("NVIDIA H100", "sm_90", 132, 232448, 50 * _MIB, 3000, 800),
    "h200": Device("NVIDIA H200", "sm_90", 132, 232448, 60 * _MIB, 4200, 800),
    "a100": Device("NVIDIA A100", "sm_80", 108, 166912, 40 * _MIB, 1650, 250),
    "l40s": Device("NVIDIA L40S", "sm_89", 142, 101376, 96 * _MIB, 700, 290),
    "b200": Device("NVIDIA B200", "sm_100", 148, 232448, 126 * _MIB, 6400, 1800),
    "rtx5090": Device("NVIDIA GeForce RTX 5090", "sm_120", 170, 101376, 96 * _MIB, 1450, 170),
    "mi300x": Device("AMD Instinct MI300X", "gfx942", 304, 65536, 32 * _MIB, 4200, 1050, chiplets=8),
}

# A small card for the interpreter to play, so that small products still get shared out. Its rates only rank plans.
CPU = Device("cpu", "cpu", 8, 232448, 4 * _MIB, 180, 48)


def named_device(name: str) -> Device:
    try:
        return CATALOG[name.strip().lower()]
    except KeyError:
        raise ValueError(f"device={name!r} is unknown; use one of {', '.join(CATALOG)}") from None


def describe_card(name: str, arch: str, sms: int, shared_bytes: int, l2_bytes: int) -> Device:
    """A card at hand. Its rates are those of its closest relative in the catalog, scaled by the SM count."""
    spelled = name.lower().replace(" ", "")
    key = max(CATALOG, key=lambda key: (CATALOG[key].arch == arch, key in spelled, CATALOG[key].arch[:4] == arch[:4]))
    like = CATALOG[key]
    scale = sms / like.sms
    chiplets = max(round(like.chiplets * scale), 1) if like.chiplets > 1 and arch >= like.arch else 1
    return Device(name, arch, sms, shared_bytes, l2_bytes, like.bandwidth_gb_s * scale, like.tflops * scale, chiplets)
