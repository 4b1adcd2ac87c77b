"""One problem of a shape file. Records, sweeps and the tuner's reports describe their problems the same way."""

from __future__ import annotations

from typing import Any, NamedTuple

from tilewright.spec.activation_table import GATES
from tilewright.spec.problem import MAX_INT8_DEPTH, Collective, Scaling

PASS_LAYOUTS = {"forward": "row-col", "dgrad": "row-row", "wgrad": "col-row", "slabs": "row-col", "masked": "row-col"}
FP8 = ("e4m3", "e5m2")
EIGHT_BIT = (*FP8, "int8")
_GATING = ("interleaved", "limit", "gate_scale", "up_offset")
_EPILOGUE = ("bias", "activation", "scaled", "residual", "preact")


class Shape(NamedTuple):
    """An M×K matrix times a K×N one. None is what the file leaves open.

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
    """Like `residual` and `preact`, it is a dtype if that differs from the operands' (bf16, if they have 8 bits)."""
    activation: str | None = None
    groups: int | None = None
    pass_name: str | None = None
    world_size: int | None = None
    """With one, M×N×K is the product that each rank computes."""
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
    """If it is the other FP8."""
    scale_a: Scaling | None = None
    scale_b: Scaling | None = None
    fast_accum: bool = False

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
        """Those that are not blank, under the names that a file gives them."""
        return {name: value for name, value, blank in zip(NAMES, self[1:], _BLANKS, strict=True) if value != blank}

    @property
    def is_collective(self) -> bool:
        return self.world_size is not None or self.collective is not None

    @property
    def is_eight_bit(self) -> bool:
        return self.dtype in EIGHT_BIT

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
        return self._eight_bit_conflict

    @property
    def _eight_bit_conflict(self) -> str | None:
        if self.b_dtype not in (None, self.dtype) and not (self.dtype in FP8 and self.b_dtype in FP8):
            return f"b_dtype {self.b_dtype!r} differs from dtype, as only e4m3 and e5m2 may; drop it"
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
