"""The FP8 suites: 8-bit products against torch's, and `tw.quantize`."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

import tilewright as tw
from tilewright.commands.bench.candidates import Candidate, OurCandidate, Tilewright, Torch, ours, with_auto
from tilewright.commands.bench.cases import DTYPES, AnyCase, ShapeCase, normal_source
from tilewright.commands.bench.grouped_suites import GROUPED as BF16_GROUPED
from tilewright.measure.baselines import scaled_mm_baseline
from tilewright.measure.stand_ins import StandIns
from tilewright.measure.timing import sets_to_rotate
from tilewright.ops.quantize import SCALING_NAMES
from tilewright.shapes import Shape
from tilewright.spec.problem import Scaling
from tilewright.spec.scaling import matrix_shapes

SCALINGS = {name: argument for argument, name in SCALING_NAMES.items()}


class QuantizeOperands(NamedTuple):
    x: Tensor
    results: list[Tensor]
    """Of the last call. If they were freed, every call would write to the same memory, which would stay in L2."""


@dataclass(frozen=True)
class QuantizeCase:
    """A call of `tw.quantize`. It has no rival but the card's bandwidth."""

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
class Quantizer(OurCandidate):
    case: QuantizeCase

    def __call__(self, operands: QuantizeOperands) -> None:
        operands.results[:] = tw.quantize(operands.x, SCALINGS[self.case.scaling], **self.options)

    def check(self, operands: QuantizeOperands) -> None:
        """Compare with the torch backend, as every backend promises the same bits."""
        self(operands)
        expected = tw.quantize(operands.x, SCALINGS[self.case.scaling], backend="torch")
        for name, found, wanted in zip(("values", "scales"), operands.results, expected, strict=True):
            if wrong := int((found.float() != wanted.float()).sum()):
                raise AssertionError(f"{wrong} of its {name} differ from those of the torch backend")


WHOLE_K, BLOCKS, FEW_ROWS, QUANTIZE, GROUPED = "tensor and row", "blocks", "few rows", "quantize", "grouped"
FAMILIES = {
    WHOLE_K: "a scale for each tensor, or for each row and column, against torch._scaled_mm",
    BLOCKS: "scales in blocks of 1x128 by 128x128, against torch._scaled_mm",
    FEW_ROWS: "M of 64 and 128 with each scaling, against torch._scaled_mm",
    QUANTIZE: "tw.quantize of MxK to e4m3, as bytes read once and written, over the card's bandwidth",
    GROUPED: "experts' forward pass with a scale for each row and column, against torch._scaled_grouped_mm",
}
MANY_ROWS, MASKED = "many rows", "masked"
BLOCK_FAMILIES = {
    FEW_ROWS: "M of 64 and 128, against torch._scaled_mm",
    MANY_ROWS: "M of 4096, against torch._scaled_mm",
    GROUPED: "experts' forward pass, which torch cannot scale in blocks",
    MASKED: "slabs that are partly full, with zero_spare=False, which torch cannot scale in blocks",
}
MEMORY_BOUND = (FEW_ROWS, QUANTIZE)
"""The families that are reported as a share of the card's bandwidth."""


class _Recipe(NamedTuple):
    scale_a: Scaling
    scale_b: Scaling
    fast_accum: bool = False

    def __str__(self) -> str:
        return ("blocks" if self.scale_a != self.scale_b else self.scale_a) + " fast" * self.fast_accum


_BY_TENSOR = (_Recipe("tensor", "tensor"), _Recipe("tensor", "tensor", fast_accum=True))
_BY_ROW = (_Recipe("row", "row"), _Recipe("row", "row", fast_accum=True))
IN_BLOCKS = _Recipe("1x128", "128x128")
_WEIGHTS = ((7168, 16384), (24576, 1536), (4096, 7168))
_LARGE = ((4096, 4096, 4096), (8192, 8192, 8192), *((4096, n, k) for n, k in _WEIGHTS))
_FEW_ROWS = tuple((m, n, k) for m in (64, 128) for n, k in _WEIGHTS)
_ACTIVATIONS = ((4096, 7168), (16384, 7168), (32768, 2048))


def product(
    family: str,
    sizes: tuple[int, int, int],
    recipe: _Recipe,
    groups: int | None = None,
    title: str = "",
    pass_name: str | None = None,
) -> ShapeCase:
    plain = Shape(0, *sizes, groups=groups, pass_name=pass_name)
    return ShapeCase(f"{plain} {recipe}", plain._replace(dtype="e4m3", **recipe._asdict()).fields(), title, family)


FP8: tuple[AnyCase, ...] = (
    *(product(WHOLE_K, sizes, recipe) for recipe in (*_BY_TENSOR, *_BY_ROW) for sizes in _LARGE),
    *(product(BLOCKS, sizes, IN_BLOCKS) for sizes in _LARGE),
    *(product(FEW_ROWS, sizes, recipe) for recipe in (*_BY_TENSOR, *_BY_ROW, IN_BLOCKS) for sizes in _FEW_ROWS),
    *(QuantizeCase(m, k, scaling, family=QUANTIZE) for scaling in SCALINGS for m, k in _ACTIVATIONS),
    # Last, since torch's grouped kernel refuses sizes by an assertion on the GPU, which would end the run.
    *(
        product(GROUPED, (case.m, case.n, case.k), recipe, len(case.sizes), case.title)
        for recipe in _BY_ROW
        for case in BF16_GROUPED
        if case.pass_name == "forward"
    ),
)


class LeavingSpareRows(Tilewright):
    """Our call on masked slabs with `zero_spare=False`, since other libraries do not write those rows either."""

    def __call__(self, operands: StandIns) -> object:
        keywords = self.case.workload.keywords(operands) | self.options
        return tw.grouped_matmul(operands.a, operands.b, zero_spare=False, **keywords)

    def check(self, operands: StandIns) -> None:
        def as_by_default(tensors: StandIns) -> None:
            self(tensors)
            for group, (slab, size) in enumerate(zip(tensors.out, self.case.workload.sizes, strict=True)):
                if not slab[size:].isnan().all():
                    raise AssertionError(f"it wrote to the rows past group {group}")
                slab[size:] = 0

        self.case.workload.verify(as_by_default, operands)


def in_blocks(case: ShapeCase, backend: str) -> list[Candidate]:
    if case.family == MASKED:
        return with_auto(LeavingSpareRows("ours", "ours", case, {"backend": backend}))
    return with_auto(ours(case, backend)) if case.family == GROUPED else against_scaled_mm(case, backend)


def against_scaled_mm(case: ShapeCase | QuantizeCase, backend: str) -> list[Candidate]:
    if isinstance(case, QuantizeCase):
        return [Quantizer("ours", "ours", case, {"backend": backend})]
    return [Torch("torch", "baseline", case, scaled_mm_baseline(case.workload).run), *with_auto(ours(case, backend))]
