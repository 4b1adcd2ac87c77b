"""What a dense or grouped product has compiled in, and so the tensors that it takes at any size."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from tilewright.commands.soak.arena import Layout, Slot, Spacing
from tilewright.commands.soak.draws import ALIGNED, EVEN, ODD, Draw
from tilewright.commands.soak.setups import short_name
from tilewright.spec.activation_table import ACTIVATIONS
from tilewright.spec.activations import resolve
from tilewright.spec.problem import Gated, Scaling
from tilewright.spec.scaling import matrix_shapes

DENSE_FORMS = ("matmul", "linear", "batched")
GROUPED_FORMS = ("rows", "depth", "columns", "slabs", "masked")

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
        return f"{short_name(self.a)} @ {short_name(self.b)}{scalings}{', fast_accum' * self.fast_accum}"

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
    """`m`, `n` and `k` are whole dimensions, which groups may share out."""

    m: int
    n: int
    k: int
    number: int
    """Of the groups, or of the matrices in a batch."""
    weights: int


@dataclass(frozen=True)
class Operands:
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

    def __str__(self) -> str:
        words = (
            f"{self.precision} to {short_name(self.out_dtype)}, a in {self.a}, b in {self.b}",
            "no out" if self.allocates else f"out in {self.out}",
            self.activation,
            self.alpha != 1 and f"alpha {self.alpha}",
            self.bias and f"{short_name(self.bias)} bias",
            self.c and ("c is out" if self.in_place else f"{short_name(self.c)} c"),
            self.keeps_preact and "preact_out",
            self.shares_b and "one b",
            self.bounds and f"{self.bounds}{' on the host' * self.bounds_on_host}",
            self.has_indices and "weight_indices",
            self.lists_b and "b as a list",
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

    def slots(self, sizes: Sizes) -> dict[str, Slot]:
        """By the names of the call's arguments."""
        (m, n, k, count, weights), form, precision = sizes, self.form, self.precision
        a_stack = (weights,) if form == "columns" else (count,) * (form in ("batched", "slabs", "masked"))
        b_stack = (weights,) * (form in ("batched", "rows", "slabs", "masked") and not self.shares_b)
        rows = (*(count,) * self.has_stacked_result, m)
        result = (*rows, n // 2 if self.is_gated else n)
        slots = {"a": Slot((*a_stack, m, k), precision.a, self.a), "b": Slot((*b_stack, k, n), precision.b, self.b)}
        if not self.allocates:
            slots["out"] = Slot(result, self.out_dtype, self.out, is_output=True)
        if self.keeps_preact:
            slots["preact_out"] = Slot((*rows, n), self.out_dtype, self.out, is_output=True)
        if self.c and not self.in_place:
            slots["c"] = Slot(result, self.c, self.out)
        if self.bias:
            slots["bias"] = Slot((*(weights,) * self.is_grouped, m if form == "columns" else n), self.bias)
        if self.backward:
            slots["out_grad"] = Slot(result, self.out_dtype)
        if self.bounds and not self.bounds_on_host:
            slots[self.bounds] = Slot((count,), torch.int32)
        if self.has_indices:
            slots["weight_indices"] = Slot((count,), torch.int64)
        if precision.scalings:
            restarts = (count - 1) * (form == "depth")
            slots["scale_a"] = Slot(_scale_shape(precision.scalings[0], a_stack, m, k, restarts), _FP32)
            *stack, lines, blocks = _scale_shape(precision.scalings[1], b_stack, n, k, restarts)
            slots["scale_b"] = Slot((*stack, blocks, lines), _FP32)
        return slots


def _scale_shape(scaling: Scaling, stack: tuple[int, ...], lines: int, depth: int, restarts: int) -> tuple[int, ...]:
    rows, blocks = matrix_shapes(lines, depth)[scaling]
    return (1, 1) if scaling == "tensor" else (*stack, rows, blocks + restarts * (scaling != "row"))


def draw_operands(draw: Draw, form: str, precision: Precision) -> Operands:
    """Any layouts, and any epilogue."""
    operands = _draw_plain(draw, form, precision)
    if operands.out_dtype != torch.int32:
        operands = _with_epilogue(draw, operands)
    if operands.form in ("rows", "slabs", "masked"):
        operands = replace(operands, lists_b=draw.deal((True, False, False, False)))
    if operands.is_grouped:
        has_indices = form != "depth" and draw.maybe(0.3)
        return replace(operands, has_indices=has_indices, bounds_on_host=draw.maybe(0.15))
    return replace(
        operands, allocates=not operands.in_place and draw.maybe(0.15), shares_b=form == "batched" and draw.maybe(0.3)
    )


def draw_differentiable(draw: Draw, form: str) -> Operands:
    """With no activation, each gradient is one product of the inputs, and so has the bound of one."""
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
