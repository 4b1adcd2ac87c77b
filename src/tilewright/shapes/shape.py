"""One problem, as shape files, records, sweeps and the tuner's reports describe it, and the shape of a call."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch

from tilewright.spec.activation_table import ACTIVATIONS, GATES
from tilewright.spec.four_bit import FORMATS
from tilewright.spec.plan import Grid, Plan, Request
from tilewright.spec.problem import (
    CACHE_LINE,
    INPUT_DTYPES,
    MAX_INT8_DEPTH,
    TMA_ALIGNMENT,
    Collective,
    Gated,
    Groups,
    Problem,
    Scaling,
    Storage,
)

PASS_LAYOUTS = {"forward": "row-col", "dgrad": "row-row", "wgrad": "col-row", "slabs": "row-col", "masked": "row-col"}
FP8 = ("e4m3", "e5m2")
EIGHT_BIT = (*FP8, "int8")
USUAL_GROUP = 128
"""How much of K shares a scale in int4, unless a shape says otherwise."""
_OF_INT4 = ("group_size", "zero_point", "act_order")
_GATING = ("interleaved", "limit", "gate_scale", "up_offset")
_EPILOGUE = ("bias", "activation", "scaled", "residual", "preact")
DTYPES = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp32": torch.float32,
    "fp64": torch.float64,
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "int8": torch.int8,
    "int32": torch.int32,
}
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


class Shape(NamedTuple):
    """An M×K matrix times a K×N one, with its options. A field is None if the file leaves it open.

    With groups, the sizes are those of a layer whatever its pass: M rows in all, and weights of N×K.
    """

    line: int
    m: int
    n: int
    k: int
    dtype: str | None = None
    layout: str | None = None
    batch: int = 1
    bias: bool | str = False
    """True, or a dtype other than the operands' (or than bf16, with 8 bits). So are `residual` and `preact`."""
    activation: str | None = None
    groups: int | None = None
    pass_name: str | None = None
    world_size: int | None = None
    """The ranks of a collective, each of which computes a product of M×N×K."""
    collective: Collective | None = None
    keeps_gathered: bool = False
    weights: int | None = None
    out_dtype: str | None = None
    out_layout: str = "row"
    scaled: bool = False
    residual: bool | str = False
    preact: bool | str = False
    interleaved: bool = False
    limit: float | None = None
    gate_scale: float = 1.0
    up_offset: float = 0.0
    a_align: int | None = None
    """The bytes that divide the start of every run, if the matrix is not simply contiguous."""
    b_align: int | None = None
    out_align: int | None = None
    sms: int | None = None
    schedule: str = "auto"
    backend: str = "auto"
    batch_invariant: bool = False
    b_dtype: str | None = None
    """B's dtype, if it is the other FP8 than A's. Beside 16 bits: that of a quantised weight, or its 4-bit format."""
    scale_a: Scaling | None = None
    scale_b: Scaling | None = None
    fast_accum: bool = False
    group_size: int | None = None
    zero_point: bool = False
    act_order: bool = False
    """These three are for int4."""
    scale_dtype: str | None = None
    """Of a quantised weight's scales, if not fp32 for 8 bits, or the tokens' dtype for int4."""

    def __str__(self) -> str:
        """The sizes, and whatever differs from a plain bf16 `x @ weight.T`."""
        rest = self.fields()
        words = [f"{rest.pop('m')}x{rest.pop('n')}x{rest.pop('k')}"]
        if self.groups:
            words += [f"in {rest.pop('groups')} groups", rest.pop("pass", "forward")]
        for name, usual in (("dtype", "bf16"), ("layout", self.usual_layout), ("activation", ""), ("collective", "")):
            words += [value] if (value := rest.pop(name, usual)) != usual else []
        return " ".join(words + [name if value is True else f"{name}={value}" for name, value in rest.items()])

    def fields(self) -> dict[str, Any]:
        """The fields that are not blank, under the names that a file gives them."""
        return {name: value for name, value, blank in zip(NAMES, self[1:], _BLANKS, strict=True) if value != blank}

    @property
    def is_collective(self) -> bool:
        return self.world_size is not None or self.collective is not None

    @property
    def is_eight_bit(self) -> bool:
        return self.dtype in EIGHT_BIT

    @property
    def is_weight_only(self) -> bool:
        """Whether B is quantised and A is not. B's stored lines are its columns, or in a row-major B its rows."""
        return self.b_dtype in (*FORMATS, *EIGHT_BIT) and self.dtype in (None, "bf16", "fp16")

    @property
    def has_integer_result(self) -> bool:
        return self.out_dtype == "int32" or (self.dtype == "int8" and not self.scale_a and not self.out_dtype)

    @property
    def usual_layout(self) -> str:
        return PASS_LAYOUTS[self.pass_name or "forward"]

    @property
    def product(self) -> tuple[int, int, int]:
        """The rows, columns and depth of what is computed."""
        if self.pass_name == "dgrad":
            return self.m, self.k, self.n
        return (self.n, self.k, self.m) if self.pass_name == "wgrad" else (self.m, self.n, self.k)

    @property
    def conflict(self) -> str | None:
        """Why these fields cannot go together, and the cure; None if they can."""
        if self.activation in GATES:
            name, width = ("k", self.k) if self.pass_name in ("dgrad", "wgrad") else ("n", self.n)
            if width % 2:
                return f"{name} {width} is odd, and activation {self.activation!r} halves it; make it even"
        elif self.interleaved or self.limit or self.gate_scale != 1 or self.up_offset:
            return f"{next(filter(self.fields().__contains__, _GATING))} needs a gated activation; add one, or drop it"
        if self.keeps_gathered and self.collective != "all_gather":
            return "keeps_gathered is for an all-gather; name that collective, or drop it"
        if self.groups is None:
            if self.pass_name not in (None, "forward"):
                return f"pass {self.pass_name!r} is for a grouped product; add groups, or drop it"
            if self.weights:
                return f"weights {self.weights} is for a grouped product; add groups, or drop it"
        elif self.batch != 1:
            return f"batch {self.batch} cannot be combined with groups; drop one of them"
        elif self.is_collective:
            return f"groups {self.groups} cannot be combined with a collective; drop one of them"
        elif self.weights and self.pass_name == "wgrad":
            return f"weights {self.weights} cannot be combined with pass 'wgrad', which reads none; drop it"
        return self._weight_conflict if self.is_weight_only else self._eight_bit_conflict

    @property
    def _weight_conflict(self) -> str | None:
        given, form, name = self.fields(), FORMATS.get(self.b_dtype or ""), f"b_dtype {self.b_dtype!r}"
        foreign = ["scale_a", "fast_accum", "b_align", "world_size", "collective", *["scale_b"] * bool(form)]
        foreign += [] if self.b_dtype == "int4" else [*_OF_INT4, *["scale_dtype"] * bool(form)]
        if field := next(filter(given.__contains__, foreign), None):
            return f"{field} cannot be combined with {name} beside 16 bits; drop it"
        if self.pass_name == "wgrad":
            return f"pass 'wgrad' cannot be combined with {name}, as a quantised weight is frozen; drop one of them"
        if form is None:
            return None if self.scale_b else f"{name} beside 16 bits is a quantised weight; give its scale_b"
        length = self.product[1 if (self.layout or self.usual_layout).endswith("row") else 2]
        group = (self.group_size or USUAL_GROUP) if self.b_dtype == "int4" else form.groups[0]
        if group not in (*form.groups, length):
            return f"group_size {group} is not one of int4's; use 32, 64, 128 or all {length}"
        if length % group or length % form.per_word:
            cure = f"use a multiple of {group if length % group else form.per_word}"
            cure += ", or a shape file with another group_size" * (self.b_dtype == "int4")
            return f"{name} is packed along {length} elements, in groups of {group}; {cure}"
        return None

    @property
    def _eight_bit_conflict(self) -> str | None:
        if self.b_dtype in FORMATS:
            return f"b_dtype {self.b_dtype!r} differs from dtype {self.dtype!r}; beside it, use dtype bf16 or fp16"
        if self.b_dtype not in (None, self.dtype) and not (self.dtype in FP8 and self.b_dtype in FP8):
            return f"b_dtype {self.b_dtype!r} differs from dtype, as only e4m3 and e5m2 may; drop it"
        if field := next(filter(self.fields().__contains__, (*_OF_INT4, "scale_dtype")), None):
            return f"{field} is for a quantised weight beside 16 bits; name its b_dtype, or drop it"
        if self.out_dtype == "int32" and (self.dtype != "int8" or self.scale_a):
            return "out_dtype 'int32' is for int8 without scales; name a float dtype"
        if not (self.is_eight_bit or self.scale_a or self.scale_b or self.fast_accum):
            return None
        given = self.fields()
        if not self.is_eight_bit:
            name = next(filter(given.__contains__, ("scale_a", "scale_b", "fast_accum")))
            return f"{name} is for 8-bit operands; set dtype to one of {', '.join(EIGHT_BIT)}, or drop it"
        if (self.scale_a is None) != (self.scale_b is None):
            return f"scale_{'b' if self.scale_a else 'a'} is missing; give both scale_a and scale_b, or neither"
        if self.dtype == "int8":
            for name in ("scale_a", "scale_b"):
                if given.get(name) not in (None, "tensor", "row"):
                    return f"{name} {given[name]!r} is for FP8, as int8 has no blocks; use tensor or row"
            if (depth := self.product[2]) > MAX_INT8_DEPTH:
                return f"a sum of {depth} int8 products could overflow int32; make it {MAX_INT8_DEPTH} or less"
        if self.has_integer_result and (step := next(filter(given.__contains__, _EPILOGUE), None)):
            return f"{step} cannot apply to int32 sums; add scales, or a float out_dtype"
        return None


NAMES = tuple("pass" if field == "pass_name" else field for field in Shape._fields[1:])
_BLANKS = Shape(0, 0, 0, 0)[1:]


def shape_of(problem: Problem, request: Request) -> Shape:
    """The shape that describes a call, with as many fields blank as can be. A pinned plan counts as none."""
    m, n, k, groups, epilogue = int(problem.m), int(problem.n), int(problem.k), problem.groups, problem.epilogue
    a_order, a_align = _order_and_alignment(problem.a, m, k, problem.dtype, "row")
    b_order, b_align = _order_and_alignment(problem.b, k, n, problem.dtype, "col")
    if problem.coding:  # `b` describes it as expanded
        b_order, b_align = "row" if problem.coding.turned else "col", None
    usual = torch.bfloat16 if problem.eight_bit else problem.dtype
    is_exact = problem.dtype == torch.int8 and not (problem.eight_bit and problem.eight_bit.scalings)
    out_order, out_align = _order_and_alignment(
        problem.out, m, n // 2 if epilogue.gated else n, problem.out_dtype, "row"
    )
    layout, pass_name, schedule = f"{a_order}-{b_order}", _pass_of(problem.groups, b_order), request.schedule
    sizes = {"dgrad": (m, k, n), "wgrad": (k, m, n)}.get(pass_name or "", (m, n, k))

    def presence(dtype: torch.dtype | None) -> bool | str:
        return dtype is not None and (dtype == usual or _DTYPE_NAMES.get(dtype, "fp32"))

    return Shape(
        0,
        *sizes,
        dtype="tf32" if problem.tf32 else _DTYPE_NAMES[problem.dtype],
        layout=None if layout == PASS_LAYOUTS[pass_name or "forward"] else layout,
        batch=1 if groups else problem.batch,
        bias=presence(epilogue.bias),
        groups=groups.number if groups else None,
        pass_name=pass_name,
        weights=groups.weights if groups and groups.cut != "depth" and groups.weights != groups.number else None,
        out_dtype=None
        if problem.out_dtype == (torch.int32 if is_exact else usual)
        else _DTYPE_NAMES[problem.out_dtype],
        out_layout=out_order,
        scaled=epilogue.scaled,
        residual=presence(epilogue.addend),
        preact=presence(epilogue.preact),
        a_align=a_align,
        b_align=b_align,
        out_align=out_align,
        sms=request.sms,
        schedule="auto" if isinstance(schedule, Plan) else schedule_name(schedule),
        backend=request.backend,
        batch_invariant=request.batch_invariant,
        **(_activation_fields(epilogue.activation) | _eight_bit_fields(problem) | _weight_fields(problem)),
    )


def schedule_name(schedule: str | Grid) -> str:
    return schedule if isinstance(schedule, str) else f"{schedule.m}x{schedule.n}x{schedule.k}"


def _pass_of(groups: Groups | None, b_order: str) -> str | None:
    if groups is None:
        return None
    if groups.cut == "slabs":
        return "masked" if groups.ragged else "slabs"
    return "wgrad" if groups.cut == "depth" else "forward" if b_order == "col" else "dgrad"


def _activation_fields(activation: str | Gated | None) -> dict[str, Any]:
    if not isinstance(activation, Gated):
        return {"activation": activation}
    return {
        "activation": ACTIVATIONS[activation.activation].gated_name,
        "interleaved": activation.interleaved,
        "limit": None if activation.limit in (None, math.inf) else float(activation.limit or 0),
        "gate_scale": float(activation.gate_scale),
        "up_offset": float(activation.up_offset),
    }


def _eight_bit_fields(problem: Problem) -> dict[str, Any]:
    if problem.eight_bit is None:
        return {}
    b_dtype, scalings, fast_accum = problem.eight_bit
    scale_a, scale_b = scalings or (None, None)
    other = None if b_dtype == problem.dtype else _DTYPE_NAMES[b_dtype]
    return {"b_dtype": other, "scale_a": scale_a, "scale_b": scale_b, "fast_accum": fast_accum}


def _weight_fields(problem: Problem) -> dict[str, Any]:
    """Scales that no shape describes count as the nearest that one does."""
    if problem.coding is None:
        return {}
    name, scale_dtype, (lines, group), adjusted, ordered, turned, _, repeated = problem.coding
    fields: dict[str, Any] = {"b_dtype": name}
    if name == "int4":
        group = group if group and not repeated else problem.n if turned else problem.k
        fields |= {
            "group_size": None if group == USUAL_GROUP else int(group),
            "zero_point": adjusted,
            "act_order": ordered,
        }
    elif name in EIGHT_BIT:
        fields["scale_b"] = ("1x128" if lines == 1 else "128x128") if group else "row" if lines else "tensor"
    is_free = name in ("int4", *EIGHT_BIT) and scale_dtype != (problem.dtype if name == "int4" else torch.float32)
    return fields | {"scale_dtype": _DTYPE_NAMES[scale_dtype] if is_free and scale_dtype in INPUT_DTYPES else None}


def _order_and_alignment(
    storage: Storage, rows: int, cols: int, dtype: torch.dtype, usual_order: str
) -> tuple[str, int | None]:
    """A matrix's order, and its alignment unless a contiguous one has the same. A vector has neither to speak of."""
    if 1 in (rows, cols):
        return usual_order, None
    order, length = ("row", cols) if storage.order == "row" else ("col", rows)
    if dtype.itemsize == 1 and order != usual_order:  # it is transposed in a copy, however it is aligned
        return order, None
    contiguous = math.gcd(CACHE_LINE, length * dtype.itemsize)
    if storage.aligned:
        return order, None if storage.pitch_alignment == contiguous else storage.pitch_alignment
    return order, None if contiguous < TMA_ALIGNMENT else dtype.itemsize  # all that TMA cannot address are alike
