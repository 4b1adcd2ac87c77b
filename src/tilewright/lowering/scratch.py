"""Lay out a call's scratch memory."""

from __future__ import annotations

import torch

from tilewright.runtime.launch import Buffer, Pointer
from tilewright.spec.problem import TMA_ALIGNMENT, round_up


class Scratch:
    def __init__(self) -> None:
        self.size = 0

    def reserve(self, count: int, dtype: torch.dtype) -> Pointer:
        start = self.size
        self.size = round_up(start + count * dtype.itemsize, 256)
        return Pointer(Buffer.SCRATCH, start, dtype, TMA_ALIGNMENT)
