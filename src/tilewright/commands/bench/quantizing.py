"""`tw.quantize` as a case. It has no rival but the card's bandwidth."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

import tilewright as tw
from tilewright.commands.bench.cases import DTYPES, normal_source
from tilewright.commands.bench.contenders import Role
from tilewright.measure.timing import sets_to_rotate
from tilewright.spec.plan import Plan
from tilewright.spec.problem import SCALE_BLOCK, Scaling
from tilewright.spec.scaling import matrix_shapes

SCALINGS: dict[Scaling, str | tuple[int, int]] = {
    "tensor": "tensor",
    "row": "row",
    "1x128": (1, SCALE_BLOCK),
    "128x128": (SCALE_BLOCK, SCALE_BLOCK),
}


class QuantizeOperands(NamedTuple):
    x: Tensor
    results: list[Tensor]
    """Of the last call. If they were freed, every call would write to the same memory, which would stay in L2."""


@dataclass(frozen=True)
class QuantizeCase:
    m: int
    k: int
    scaling: Scaling
    dtype: str = "bf16"
    family: str = field(default="", compare=False)
    title = ""
    flops = 0

    def __str__(self) -> str:
        return f"{self.m}x{self.k} {self.dtype} {self.scaling}"

    @property
    def bytes_moved(self) -> int:
        """The input counts once, though one scale for the whole tensor takes two passes."""
        scales = math.prod(matrix_shapes(self.m, self.k)[self.scaling])
        return self.m * self.k * (DTYPES[self.dtype].itemsize + 1) + scales * torch.float32.itemsize

    @property
    def operand_sets(self) -> int:
        return sets_to_rotate(self.bytes_moved)

    def operands(self, device: str, seed: int = 0) -> QuantizeOperands:
        return QuantizeOperands(normal_source(self.dtype, device, seed)(self.m, self.k), [])


@dataclass
class Quantizer:
    name: str
    role: Role
    case: QuantizeCase
    options: dict[str, Any]

    def __call__(self, operands: QuantizeOperands) -> None:
        operands.results[:] = tw.quantize(operands.x, SCALINGS[self.case.scaling], **self.options)

    def plans(self, device: torch.device | str) -> dict[str, Plan]:
        return {}

    def check(self, operands: QuantizeOperands) -> None:
        """Every backend promises the same bits."""
        self(operands)
        expected = tw.quantize(operands.x, SCALINGS[self.case.scaling], backend="torch")
        for name, found, wanted in zip(("values", "scales"), operands.results, expected, strict=True):
            if wrong := int((found.float() != wanted.float()).sum()):
                raise AssertionError(f"{wrong} of its {name} differ from those of the torch backend")
