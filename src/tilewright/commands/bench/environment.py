"""The card and the versions that a result was measured on."""

from __future__ import annotations

import importlib
import platform
from dataclasses import dataclass
from datetime import datetime, timezone

import torch

import tilewright as tw
from tilewright.measure.timing import copy_bandwidth_gb_s
from tilewright.runtime.devices import has_triton


@dataclass(frozen=True)
class Environment:
    card: str
    sms: int
    bandwidth_gb_s: float
    """Measured in this run, by a large copy. It and `sms` are 0 for a run on CPUs."""
    tf32: bool
    """Whether fp32 products were allowed to use TF32."""
    versions: dict[str, str]
    date: str

    def __str__(self) -> str:
        versions = ", ".join(f"{name} {version}" for name, version in self.versions.items())
        if not self.sms:
            return f"{self.card}\n{versions}"
        return f"{self.card}, {self.sms} SMs, copies {self.bandwidth_gb_s:.0f} GB/s{', TF32' * self.tf32}\n{versions}"


def measure_environment(on_gpu: bool = True) -> Environment:
    card = torch.cuda.get_device_properties(torch.cuda.current_device()) if on_gpu else None
    versions = {
        "tilewright": tw.__version__,
        "torch": torch.__version__,
        "triton": on_gpu and has_triton() and importlib.import_module("triton").__version__,
        "cuda": torch.version.cuda,
        "hip": torch.version.hip,
        "python": platform.python_version(),
    }
    return Environment(
        card=card.name if card else "CPU",
        sms=card.multi_processor_count if card else 0,
        bandwidth_gb_s=copy_bandwidth_gb_s() if card else 0.0,
        tf32=torch.backends.cuda.matmul.fp32_precision == "tf32",
        versions={name: str(version) for name, version in versions.items() if version},
        date=datetime.now(timezone.utc).isoformat(timespec="seconds"),
    )


def gpu_backends() -> tuple[str, ...]:
    """The backends that run our kernels on the current GPU, the fastest first."""
    if not has_triton():
        return ()
    is_hopper = torch.version.hip is None and torch.cuda.get_device_capability()[0] == 9
    return ("hopper", "triton") if is_hopper else ("triton",)
