"""The fields of a row, whatever its format, and how they make a shape."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

from tilewright.shapes.cells import NO_FIELD, Notes, Refusal, choice, count, folded, number, quoted
from tilewright.shapes.shape import Shape
from tilewright.spec.activation_table import ACTIVATIONS, GATES
from tilewright.spec.four_bit import FORMATS
from tilewright.spec.problem import BACKENDS, MAX_GROUPS
from tilewright.spec.schedule_table import schedule_names

TextRow = tuple[int, dict[str, str]]
"""A line's number, and the text of each field on it."""

SIZES = ("m", "n", "k")
RECORDED_BY = "recorded_by"
"""The field that tells a recording from the same shapes written by hand. It says nothing of the problem."""
_DTYPES: dict[Any, str] = {
    "bf16": "bfloat16 bf16_r torch.bfloat16",
    "fp16": "f16 f16_r fp16_r float16 half torch.float16 torch.half",
    "fp32": "f32 f32_r float32 float torch.float32 torch.float",
}
_EIGHT_BIT_DTYPES: dict[Any, str] = {
    "e4m3": "fp8 f8 f8_r float8 e4m3fn fp8_e4m3 fp8_e4m3fn float8_e4m3 float8_e4m3fn torch.float8_e4m3fn",
    "e5m2": "bf8 bf8_r fp8_e5m2 float8_e5m2 torch.float8_e5m2",
    "int8": "i8 i8_r s8 torch.int8",
}
_SCALINGS = {
    "tensor": "per_tensor tensorwise",
    "row": "per_row rowwise col column per_column per_token per_channel",
    "1x128": "1×128 blockwise1x128",
    "128x128": "128×128 blockwise128x128",
}
_TRUE, _FALSE = "yes y on 1 1.0", "no n off 0 0.0"
# T and N are ROCm's only under ROCm's names: as a `layout`, BLAS users would mean the opposite.
_order = choice({"row": f"T true {_TRUE}", "col": f"N false {_FALSE}"}, "use T for row-major or N for column-major")
_trans = choice({"row-col": "TN", "row-row": "TT", "col-row": "NT", "col-col": "NN"}, "use TN, TT, NT or NN")
_flag = choice({True: f"T {_TRUE}", False: f"F {_FALSE}"}, "use true or false")
_presence = choice(
    {True: f"T {_TRUE}", False: f"F {_FALSE}", **_DTYPES, "fp64": "f64 float64 double"}, "use true, false or a dtype"
)
_alignment = choice({2**power: f"{2**power}.0" for power in range(8)})
_GRID = re.compile(r"(\d+)[x×](\d+)[x×](\d+)")


def _schedule(text: str) -> str:
    if grid := _GRID.fullmatch(folded(text)):
        return "x".join(str(count(each)) for each in grid.groups())
    names = schedule_names()
    return choice(dict.fromkeys(names, ""), f"use one of {', '.join(names)}, or a grid such as 4x8x1")(text)


_READERS: dict[str, Callable[[str], Any]] = {
    **dict.fromkeys(SIZES, count),
    "dtype": choice({**_DTYPES, "tf32": "", **_EIGHT_BIT_DTYPES}),
    "b_dtype": choice({**_DTYPES, "tf32": "", **_EIGHT_BIT_DTYPES, **dict.fromkeys(FORMATS, "")}),
    "group_size": count,
    "scale_dtype": choice(_DTYPES),
    **dict.fromkeys(("zero_point", "act_order"), _flag),
    **dict.fromkeys(("scale_a", "scale_b"), choice(_SCALINGS)),
    "layout": choice({"row-col": "RCR", "row-row": "RRR", "col-row": "CRR", "col-col": "CCR"}),
    **dict.fromkeys(("trans", "transA and transB"), _trans),
    **dict.fromkeys(("rowMajorA", "rowMajorB"), _order),
    **dict.fromkeys(("transA", "transB"), choice({"N": "", "T": "C"}, "give both transA and transB, as N or T")),
    "batch": count,
    "bias": _presence,
    "activation": choice(dict.fromkeys((*ACTIVATIONS, *GATES), "")),
    "groups": functools.partial(count, most=MAX_GROUPS),
    "pass": choice({"forward": "fwd", "dgrad": "", "wgrad": "", "slabs": "", "masked": ""}),
    "world_size": count,
    "collective": choice({"reduce_scatter": "", "all_gather": "AGKernel", "all_reduce": ""}),
    "weights": functools.partial(count, most=MAX_GROUPS),
    "out_dtype": choice({**_DTYPES, "int32": "i32 i32_r s32 torch.int32"}),
    "out_layout": choice({"row": "R", "col": "C column"}),
    **dict.fromkeys(("residual", "preact"), _presence),
    **dict.fromkeys(("scaled", "interleaved", "batch_invariant", "keeps_gathered", "fast_accum"), _flag),
    "limit": functools.partial(number, accepts=lambda value: value > 0, cure="write a positive number"),
    "gate_scale": functools.partial(number, accepts=bool, cure="write a number other than 0"),
    "up_offset": number,
    **dict.fromkeys(("a_align", "b_align", "out_align"), _alignment),
    "sms": count,
    "schedule": _schedule,
    "backend": choice(dict.fromkeys(BACKENDS, "")),
}
_ALIASES = {"data_type": "dtype", "has_bias": "bias", "use_fast_accum": "fast_accum", "batch_count": "batch"}
_FIELDS = {folded(name): _ALIASES.get(name, name) for name in (*_READERS, *_ALIASES)}
_BLAS_FIELDS = _FIELDS | {"atype": "a_type", "btype": "b_type", "activationtype": "activation"}  # hipBLASLt's
_RESULT_TYPE = re.compile(r"d[ _-]type", re.IGNORECASE)  # hipBLASLt's, which would fold to our `dtype`
_LAYOUT_FIELDS = ["layout", "trans", "transA and transB"]
_BLANKS = ("", "none", "null", "~", "na", "n/a", "nan")


def field_named(name: str) -> str | None:
    return _FIELDS.get(folded(name))


def places_of_fields(names: Sequence[str], line: int, notes: Notes) -> dict[str, int]:
    """Where each field stands among `names`. Other names are noted."""
    words = [folded(name) for name in names]
    known = _BLAS_FIELDS if "atype" in words else _FIELDS
    places: dict[str, int] = {}
    for place, (name, word) in enumerate(zip(names, words, strict=True)):
        is_batch = word == "b" and {"a", "batch"}.isdisjoint(words)  # beside A, B is an operand
        if (
            field := "batch"
            if is_batch
            else "d_type"
            if _RESULT_TYPE.search(name) and word == "dtype"
            else known.get(word)
        ):
            if places.setdefault(field, place) != place:
                raise Refusal(f"{field} is given twice, the second time as {quoted(name)}; keep one", line)
        elif name.strip() not in ("", RECORDED_BY):
            notes.add(NO_FIELD, name, line)
    return places


def is_blank(text: str) -> bool:
    return folded(text) in _BLANKS


def value_of(field: str, text: str, line: int | None = None) -> Any:
    try:
        return _READERS[field](text)
    except ValueError as error:
        if text.strip() or field not in SIZES:
            raise Refusal(f"{field} {quoted(text)} {error}", line) from None
        raise Refusal(f"{field} is missing; give every problem its m, n and k", line) from None


def from_cells(line: int, cells: dict[str, str]) -> Shape:
    """The shape that a row's cells describe. It takes the sizes out of `cells`."""
    try:
        sizes = [value_of(name, cells.pop(name, "")) for name in SIZES]
        shape = Shape._make((line, *sizes, *_options(tuple(cells.items()))))
    except Refusal as refusal:
        raise Refusal(str(refusal), line) from None
    if conflict := shape.conflict:
        raise Refusal(conflict, line)
    return shape


def from_fields(fields: dict[str, Any]) -> Shape:
    """The shape whose `fields()` these are, as a record or a result holds them. Raises ValueError if there is none."""
    try:
        return from_cells(0, {name: str(value) for name, value in dict(fields).items()})
    except Refusal as refusal:
        raise ValueError(str(refusal)) from None


@functools.lru_cache(maxsize=256)  # a long file repeats a few combinations
def _options(cells: tuple[tuple[str, str], ...]) -> tuple[Any, ...]:
    """The fields of a shape that follow its sizes."""
    given = {field: value_of(field, text) for field, text in cells if not is_blank(text)}
    layouts = {field: given.pop(field) for field in _LAYOUT_FIELDS if field in given}
    a, b = given.pop("rowMajorA", None), given.pop("rowMajorB", None)
    if a and b:
        layouts["rowMajorA and rowMajorB"] = f"{a}-{b}"
    elif a or b:
        raise Refusal(f"rowMajor{'B' if a else 'A'} is missing; give both rowMajorA and rowMajorB, or neither")
    if len(set(layouts.values())) > 1:
        claims = " but ".join(f"{layout} by {field}" for field, layout in layouts.items())
        raise Refusal(f"the layout is {claims}; keep one")
    given["layout"], given["pass_name"] = next(iter(layouts.values()), None), given.pop("pass", None)
    return Shape(0, 1, 1, 1, **given)[1 + len(SIZES) :]
