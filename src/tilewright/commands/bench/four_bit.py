"""The `four-bit` suite: products and expert layers on 4-bit weights, against the same in bf16."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor

import tilewright as tw
from tilewright.commands.bench.candidates import Candidate, Torch, compiled_anew, ours
from tilewright.commands.bench.cases import DTYPES, AnyCase, Case, ShapeCase
from tilewright.commands.bench.layer_suites import PLAIN_LAYERS
from tilewright.commands.bench.moe import MoeCase, MoeOperands, MoeTilewright
from tilewright.measure.stand_in_weights import fill_weight, weight_from, weight_specs
from tilewright.measure.stand_ins import TensorSpec
from tilewright.shapes import Shape

FEW_ROWS, SOME_ROWS, MANY_ROWS, GRADIENT = "1 to 64 rows", "256 rows", "1024 rows or more", "the input's gradient"
FEW_TOKENS, MANY_TOKENS, TRAINING = "experts, 1 to 512 tokens", "experts, 8192 tokens", "experts, trained through"
DENSE_FAMILIES, LAYER_FAMILIES = (FEW_ROWS, SOME_ROWS, MANY_ROWS, GRADIENT), (FEW_TOKENS, MANY_TOKENS)
FAMILIES = {
    **dict.fromkeys(DENSE_FAMILIES, "against torch.mm on a bf16 weight"),
    **dict.fromkeys(LAYER_FAMILIES, "against our own layer on bf16 experts"),
    TRAINING: "forward and the input's gradient at up to 256 rows an expert, against expanding to bf16 on each call",
}
_BITS = {"int4": 4 + 16 / 128, "mxfp4": 4 + 8 / 32, "nvfp4": 4 + 8 / 16}
"""For an element, with its share of a scale."""
_FORMATS = tuple(_BITS)
_WEIGHTS = ((28672, 4096), (4096, 14336), (6144, 4096))
_ROWS = {1: FEW_ROWS, 16: FEW_ROWS, 64: FEW_ROWS, 256: SOME_ROWS, 1024: MANY_ROWS, 4096: MANY_ROWS}
_TRAINED_ROWS = (64, 256)
"""For each expert."""


@dataclass(frozen=True, kw_only=True)
class FourBitMoeCase(MoeCase):
    """An expert layer whose weights are frozen, in a 4-bit format."""

    format: str = "mxfp4"

    def __str__(self) -> str:
        return f"{super().__str__()} {self.format}"

    @property
    def family(self) -> str:
        return TRAINING if self.backward else FEW_TOKENS if self.tokens <= 512 else MANY_TOKENS

    @property
    def is_plain(self) -> bool:
        return False

    @property
    def flops(self) -> int:
        return super().flops * 2 // 3 if self.backward else super().flops

    @property
    def _weight_size(self) -> float:
        return _BITS[self.format] / 8

    @property
    def in_16_bits(self) -> MoeCase:
        return MoeCase(**{field.name: getattr(self, field.name) for field in fields(MoeCase)})

    def _weight(self, device: str, seed: int, n: int, k: int, std: float) -> Any:
        shape = Shape(0, 0, 0, 0, self.dtype, "row-row", b_dtype=self.format)
        specs = weight_specs(shape, TensorSpec((self.experts, n, k), DTYPES[self.dtype]))
        weight = weight_from(shape, {name: spec.empty(device) for name, spec in specs.items()})
        if device != "meta":
            fill_weight(weight, std, torch.Generator(device).manual_seed(seed))
        return weight


def _product(name: str, m: int, n: int, k: int, family: str) -> ShapeCase:
    shape = Shape(0, m, n, k, "bf16", "row-row" if family == GRADIENT else None, b_dtype=name)
    return ShapeCase(f"{m}x{n}x{k} {name}{' gradient' * (family == GRADIENT)}", shape.fields(), family=family)


def _cases() -> Iterator[AnyCase]:
    for (m, family), name, (n, k) in itertools.product(_ROWS.items(), _FORMATS, _WEIGHTS):
        yield _product(name, m, n, k, family)
    for m, name, (n, k) in itertools.product((256, 4096), _FORMATS[:2], _WEIGHTS):
        yield _product(name, m, k, n, GRADIENT)
    layers = [FourBitMoeCase(**vars(replace(layer, skewed=False))) for layer in PLAIN_LAYERS]
    for tokens in (1, 8, 64, 512, 8192):
        yield from (replace(layer, tokens=tokens) for layer in layers)
        yield from (replace(layers[0], tokens=tokens, format=name) for name in ("int4", "nvfp4"))
    for rows, layer in itertools.product(_TRAINED_ROWS, layers):
        yield replace(layer, tokens=rows * layer.experts // layer.top_k, backward=True)


FOUR_BIT = tuple(_cases())


class Expanding(MoeTilewright):
    """Our layer on a bf16 copy of the experts, which a compiled kernel makes on each call."""

    @functools.cached_property
    def _expand(self) -> Callable[[tw.Quantized], Tensor]:
        return compiled_anew(lambda weight: weight.dequantize(torch.bfloat16))

    def forward(self, operands: MoeOperands) -> Tensor:
        expanded = {name: self._expand(getattr(operands.inputs, name)) for name in ("gate_up", "down")}
        return super().forward(operands._replace(inputs=operands.inputs._replace(**expanded)))


def against_16_bits(case: ShapeCase | FourBitMoeCase, backend: str) -> list[Candidate]:
    """`auto` runs in place of `hopper`, which would expand the weight for every gradient."""
    options = {"backend": "auto" if backend == "hopper" else backend}
    if isinstance(case, ShapeCase):
        shape = case.workload.shape
        return [
            Torch("bf16", "baseline", Case(*shape.product, layout=shape.layout or Case.layout)),
            ours(case, **options),
        ]
    if case.backward:
        baseline: Candidate = Expanding("expanding", "baseline", case, options)
    else:
        baseline = MoeTilewright("bf16", "baseline", case.in_16_bits, options)
    return [baseline, MoeTilewright("ours", "ours", case, options)]
