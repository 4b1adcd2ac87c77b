"""The `fp8` suite: its cases, and who runs them."""

from __future__ import annotations

from typing import NamedTuple

from tilewright.commands.bench.cases import AnyCase
from tilewright.commands.bench.contenders import Contender, with_auto
from tilewright.commands.bench.grouped_suites import GROUPED as BF16_GROUPED
from tilewright.commands.bench.quantizing import SCALINGS, QuantizeCase, Quantizer
from tilewright.commands.bench.shape_cases import ShapeCase, ShapeTilewright, ShapeTorch
from tilewright.shapes import Shape
from tilewright.spec.problem import Scaling
from tilewright.tuning.baselines import scaled_mm_baseline

WHOLE_K, BLOCKS, FEW_ROWS, QUANTIZE, GROUPED = "tensor and row", "blocks", "few rows", "quantize", "grouped"
FAMILIES = {
    WHOLE_K: "a scale for each tensor, or for each row and column, against torch._scaled_mm",
    BLOCKS: "scales in blocks of 1x128 by 128x128, against torch._scaled_mm",
    FEW_ROWS: "M of 64 and 128 with each scaling, against torch._scaled_mm",
    QUANTIZE: "tw.quantize of MxK to e4m3, as bytes read once and written, over the card's bandwidth",
    GROUPED: "experts' forward pass with a scale for each row and column, against torch._scaled_grouped_mm",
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
_IN_BLOCKS = _Recipe("1x128", "128x128")
_WEIGHTS = ((7168, 16384), (24576, 1536), (4096, 7168))
_LARGE = ((4096, 4096, 4096), (8192, 8192, 8192), *((4096, n, k) for n, k in _WEIGHTS))
_FEW_ROWS = tuple((m, n, k) for m in (64, 128) for n, k in _WEIGHTS)
_ACTIVATIONS = ((4096, 7168), (16384, 7168), (32768, 2048))


def _product(
    family: str, sizes: tuple[int, int, int], recipe: _Recipe, groups: int | None = None, title: str = ""
) -> ShapeCase:
    plain = Shape(0, *sizes, groups=groups)
    return ShapeCase(f"{plain} {recipe}", plain._replace(dtype="e4m3", **recipe._asdict()).fields(), title, family)


FP8: tuple[AnyCase, ...] = (
    *(_product(WHOLE_K, sizes, recipe) for recipe in (*_BY_TENSOR, *_BY_ROW) for sizes in _LARGE),
    *(_product(BLOCKS, sizes, _IN_BLOCKS) for sizes in _LARGE),
    *(_product(FEW_ROWS, sizes, recipe) for recipe in (*_BY_TENSOR, *_BY_ROW, _IN_BLOCKS) for sizes in _FEW_ROWS),
    *(QuantizeCase(m, k, scaling, family=QUANTIZE) for scaling in SCALINGS for m, k in _ACTIVATIONS),
    # Last, since torch's grouped kernel refuses sizes by an assertion on the GPU, which would end the run.
    *(
        _product(GROUPED, (case.m, case.n, case.k), recipe, len(case.sizes), case.title)
        for recipe in _BY_ROW
        for case in BF16_GROUPED
        if case.pass_name == "forward"
    ),
)


def against_scaled_mm(case: ShapeCase | QuantizeCase, backend: str) -> list[Contender]:
    if isinstance(case, QuantizeCase):
        return [Quantizer("ours", "ours", case, {"backend": backend})]
    return [
        ShapeTorch("torch", "baseline", case, scaled_mm_baseline(case.product)),
        *with_auto(ShapeTilewright("ours", "ours", case, {"backend": backend})),
    ]
