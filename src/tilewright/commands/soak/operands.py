"""What a dense or grouped product has compiled in, and so the tensors that it takes at any size."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from tilewright.commands.soak.arena import Layout, Slot, Spacing
from tilewright.commands.soak.draws import ALIGNED, EVEN, ODD, Draw
from tilewright.measure.workload import Workload
from tilewright.shapes.shape import shape_of
from tilewright.spec.activation_table import ACTIVATIONS
from tilewright.spec.activations import resolve
from tilewright.spec.plan import Request
from tilewright.spec.problem import Cut, EightBit, EpilogueTypes, Gated, Groups, Problem, Scaling, dtype_name

DENSE_FORMS = ("matmul", "linear", "batched")
_CUTS: dict[str, Cut] = {"rows": "rows", "depth": "depth", "columns": "rows", "slabs": "slabs", "masked": "slabs"}
GROUPED_FORMS = tuple(_CUTS)

_BF16, _FP16, _FP32 = torch.bfloat16, torch.float16, torch.float32
_E4M3, _E5M2, _INT8 = torch.float8_e4m3fn, torch.float8_e5m2, torch.int8
_UNGATED: tuple[str | Gated | None, ...] = (None, None, None, *ACTIVATIONS)
_GATES: tuple[str | Gated, ...] = (
    "swiglu",
    "geglu",
    Gated(interleaved=True, limit=2.0, gate_scale=1.702, up_offset=1.0),
)
_SPACINGS: tuple[Spacing, ...] = ("tight",) * 6 + ("padded",) * 6 + ("shifted", "stepped")


class Precision(NamedTuple):
    a: torch.dtype
    b: torch.dtype
    scalings: tuple[Scaling, Scaling] | None = None
    fast_accum: bool = False

    def __str__(self) -> str:
        scalings = f" scaled by {' and '.join(self.scalings)}" if self.scalings else ""
        return f"{dtype_name(self.a)} @ {dtype_name(self.b)}{scalings}{', fast_accum' * self.fast_accum}"

    @property
    def is_eight_bit(self) -> bool:
        return self.a.itemsize == 1


SIXTEEN_BIT = (Precision(_BF16, _BF16), Precision(_FP16, _FP16))
FLOATS = (*SIXTEEN_BIT * 5, *[Precision(_FP32, _FP32)] * 2)
INT8 = (Precision(_INT8, _INT8), Precision(_INT8, _INT8, ("row", "row")))
FP8 = (
    Precision(_E5M2, _E5M2),
    Precision(_E4M3, _E4M3, ("tensor", "tensor")),
    Precision(_E5M2, _E4M3, ("row", "row")),
    Precision(_E4M3, _E4M3, ("row", "row"), fast_accum=True),
    Precision(_E4M3, _E4M3, ("1x128", "128x128")),
    Precision(_E4M3, _E5M2, ("1x128", "1x128")),
)


class Sizes(NamedTuple):
    """The sizes of a product. `m`, `n` and `k` are whole dimensions, which groups may share out."""

    m: int
    n: int
    k: int
    number: int
    """Of the groups, or of the matrices in a batch."""
    weights: int


@dataclass(frozen=True)
class Operands:
    """All about a product's tensors and epilogue but their sizes."""

    form: str
    precision: Precision
    a: Layout
    b: Layout
    out: Layout
    out_dtype: torch.dtype
    grains: tuple[int, int, int]
    """Of M, of the result's columns, and of K."""
    activation: str | Gated | None = None
    alpha: float = 1.0
    bias: torch.dtype | None = None
    c: torch.dtype | None = None
    in_place: bool = False
    """`c` is `out`."""
    keeps_preact: bool = False
    allocates: bool = False
    """The call takes no `out`."""
    backward: bool = False
    shares_b: bool = False
    bounds: str | None = None
    """`offs` or `sizes`."""
    bounds_on_host: bool = False
    has_indices: bool = False
    lists_b: bool = False
    zero_spare: bool = True

    def __str__(self) -> str:
        words = (
            f"{self.precision} to {dtype_name(self.out_dtype)}, a in {self.a}, b in {self.b}",
            "no out" if self.allocates else f"out in {self.out}",
            self.activation,
            self.alpha != 1 and f"alpha {self.alpha}",
            self.bias and f"{dtype_name(self.bias)} bias",
            self.c and ("c is out" if self.in_place else f"{dtype_name(self.c)} c"),
            self.keeps_preact and "preact_out",
            self.shares_b and "one b",
            self.bounds and f"{self.bounds}{' on the host' * self.bounds_on_host}",
            self.has_indices and "weight_indices",
            self.lists_b and "b as a list",
            not self.zero_spare and "zero_spare=False",
        )
        return ", ".join(str(word) for word in words if word)

    @property
    def is_grouped(self) -> bool:
        return self.form in GROUPED_FORMS

    @property
    def is_gated(self) -> bool:
        return isinstance(resolve(self.activation), Gated)

    @property
    def has_stacked_result(self) -> bool:
        return self.form in ("batched", "depth", "slabs", "masked")

    def workload(self, sizes: Sizes, beta: float) -> Workload:
        (m, n, k, count, weights), precision = sizes, self.precision
        preact = self.out_dtype if self.keeps_preact else None
        problem = Problem(
            m,
            n,
            k,
            count,
            precision.a,
            self.out_dtype,
            epilogue=EpilogueTypes(self.alpha != 1, self.bias, resolve(self.activation), self.c, preact),
            groups=Groups(_CUTS[self.form], count, weights, ragged=self.form != "slabs") if self.is_grouped else None,
            eight_bit=EightBit(*precision[1:]) if precision.is_eight_bit else None,
        )
        return Workload(
            shape_of(problem, Request())._replace(weights=weights if self.has_indices else None),
            factors=(self.alpha, beta),
            in_place=self.in_place,
            shares_b=self.shares_b,
            cuts_columns=self.form == "columns",
        )

    def slots(self, workload: Workload) -> dict[str, Slot]:
        """Where the arena is to put a workload's tensors, by the names of the call's arguments."""
        layouts = {"a": self.a, "b": self.b, "c": self.out, "out": self.out, "preact_out": self.out}
        slots = {
            name: Slot(spec.shape, spec.dtype, layouts.get(name, Layout()), is_output=name in ("out", "preact_out"))
            for name, spec in workload.specs.items()
        }
        if self.backward:
            slots["out_grad"] = Slot(slots["out"].shape, self.out_dtype)
        if self.allocates:
            del slots["out"]
        if self.bounds:
            bounds = slots.pop("bounds")
            slots |= {} if self.bounds_on_host else {self.bounds: bounds}
        if self.has_indices:
            slots["weight_indices"] = slots["weight_indices"]._replace(dtype=torch.int64)
        return slots


def draw_operands(draw: Draw, form: str, precision: Precision) -> Operands:
    """Draw any layouts, and any epilogue."""
    operands = _draw_plain(draw, form, precision)
    if operands.out_dtype != torch.int32:
        operands = _with_epilogue(draw, operands)
    if operands.form in ("rows", "slabs", "masked"):
        operands = replace(operands, lists_b=draw.deal((True, False, False, False)))
    if operands.is_grouped:
        has_indices = form != "depth" and draw.maybe(0.3)
        zero_spare = form == "depth" or draw.deal((True, True, False))
        return replace(operands, has_indices=has_indices, bounds_on_host=draw.maybe(0.15), zero_spare=zero_spare)
    return replace(
        operands, allocates=not operands.in_place and draw.maybe(0.15), shares_b=form == "batched" and draw.maybe(0.3)
    )


def draw_differentiable(draw: Draw, form: str) -> Operands:
    """Draw a product with gradients. With no activation, each is one product, and so has the bound of one."""
    operands = _draw_plain(draw, form, draw.deal(SIXTEEN_BIT))
    bias = operands.out_dtype if form == "linear" else None
    return replace(operands, bias=bias, allocates=True, backward=True)


def _draw_plain(draw: Draw, form: str, precision: Precision) -> Operands:
    def layout(usually_by_rows: bool, chance_of_other: float) -> Layout:
        return Layout("row" if usually_by_rows != draw.maybe(chance_of_other) else "column", draw.deal(_SPACINGS))

    # These are the orders that need no copy.
    along_k = form != "depth" or precision.is_eight_bit
    a, b, out = layout(along_k, 0.25), layout(not along_k, 0.3), layout(form != "columns", 0.15)
    grains = [ALIGNED] * 3 if draw.maybe(0.6) else draw.choices((ALIGNED, EVEN, ODD), k=3)
    out_dtype = _BF16 if precision.is_eight_bit else precision.a
    if precision.a == _INT8 and not precision.scalings:
        out_dtype = torch.int32
    bounds = None if form in (*DENSE_FORMS, "slabs") else "sizes" if form == "masked" else draw.deal(("offs", "sizes"))
    return Operands(form, precision, a, b, out, out_dtype, (grains[0], grains[1], grains[2]), bounds=bounds)


def _with_epilogue(draw: Draw, operands: Operands) -> Operands:
    out_dtype = _FP32 if draw.maybe(0.2) else operands.out_dtype
    c = draw.choice((out_dtype, out_dtype, _FP32)) if draw.maybe(0.35) else None
    return replace(
        operands,
        out_dtype=out_dtype,
        activation=draw.deal(_UNGATED if operands.form == "columns" else _UNGATED + _GATES),
        alpha=draw.choice((1.0, 1.0, -0.75)),
        bias=draw.choice((out_dtype, _FP32)) if draw.maybe(0.4) else None,
        c=c,
        in_place=c == out_dtype and draw.maybe(),
        keeps_preact=draw.maybe(0.15),
    )
