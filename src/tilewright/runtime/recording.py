"""The switch by which launches are traced. It is the whole process's, so that it reaches autograd's threads too."""

from __future__ import annotations

from typing import Protocol

import torch

from tilewright.runtime.launch import Launch
from tilewright.spec.problem import Device


class Recorder(Protocol):
    torch_products: int

    def instrument(self, launch: Launch, device: Device) -> Launch:
        """The same launch, of a kernel that also writes to a log."""

    def enrol(self, launch: Launch, place: torch.device, stream: int) -> tuple[int, int]:
        """For a launch that is about to happen: the address of the log, and its number there."""


active: Recorder | None = None


def count_torch_product() -> None:
    if recorder := active:
        recorder.torch_products += 1
