"""Other tools' formats: the logs of Flux's tuner and of ROCm's, and the columns of hipBLASLt."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from tilewright.shapes.cells import NO_FIELD, NO_PROBLEM, Notes, Refusal, quoted
from tilewright.shapes.fields import SIZES, TextRow, is_blank, value_of
from tilewright.shapes.shape import EIGHT_BIT, FP8

_ROCM = r"SIZE:(?=\s+\S+\s+\S+\s+\S+\s+[TN]{2}\b)"
LOG_MARK = re.compile(rf"^(?![ \t]*#).*(RuntimeConfig\s*\(\s*m\s*=|{_ROCM})", re.IGNORECASE | re.MULTILINE)
_ROCM_LINE = re.compile(rf"(?:^\s*SIZE:|{_ROCM})(.*)", re.IGNORECASE)
_FLUX_PART = re.compile(r"(?<![a-z])(GemmMeta|RuntimeConfig)\s*\(", re.IGNORECASE)
_SETTING = re.compile(r"\b(\w+)\s*=\s*((?:[^,()=]|,(?=\s*\d))*)(?=[,)])")
_EXCHANGE = re.compile(r"(\w+)RuntimeConfig", re.IGNORECASE)
_NOTHING_TO_READ = re.compile(r"\W*$|\s*(#|```|\* *TopK=)")
_UNPAIRED = "half of a record is missing, and with it the sizes or the dtype and layout: {}; paste each whole"
_BLAS_DTYPES = {"a_type": "dtype", "b_type": "b_dtype", "d_type": "out_dtype"}
_BLAS_SCALES = {"0": "", "1": "tensor", "2": "row"}


def log_rows(lines: Iterable[str], notes: Notes) -> Iterator[TextRow]:
    """The rows of a log: ROCm's `SIZE:` lines, or Flux's `GemmMeta` and `RuntimeConfig` with one rank's sizes."""
    meta, meta_line = dict[str, str](), 0
    for line, text in enumerate(lines, 1):
        if _NOTHING_TO_READ.match(text):
            continue
        _, *parts = _FLUX_PART.split(text)
        if found := _ROCM_LINE.search(text):
            yield line, dict(zip((*SIZES, "trans"), found[1].split(), strict=False))
        elif not parts:
            notes.add(NO_PROBLEM, text, line)
        for name, body in zip(parts[::2], parts[1::2], strict=True):
            if body.count(")") <= body.count("("):
                raise Refusal(f"{name} {quoted(body)} is cut short; paste it whole, on one line", line)
            settings = {key.lower(): value.strip() for key, value in _SETTING.findall(body)}
            if name.lower() == "gemmmeta":
                if meta:
                    notes.add(_UNPAIRED, "GemmMeta", meta_line)
                meta, meta_line = _take_meta(settings, line), line
            else:
                cells = {field: settings.pop(field) for field in (*SIZES, "world_size") if field in settings}
                if exchange := _EXCHANGE.search(body):
                    cells["collective"] = exchange[1]
                if not meta:
                    notes.add(_UNPAIRED, "RuntimeConfig", line)
                yield line, cells | meta
                meta = {}
            for key, value in settings.items():
                if value.lower() not in ("0", "none", "void"):
                    notes.add(NO_FIELD, f"{key}={value}", line)
    if meta:
        notes.add(_UNPAIRED, "GemmMeta", meta_line)


def _take_meta(settings: dict[str, str], line: int) -> dict[str, str]:
    """The cells of a `GemmMeta`. It takes what it reads out of `settings`."""
    a = settings.pop("a", "") or settings.pop("dtype", "")
    cells = _dtypes(a, settings.pop("b", ""), settings.pop("d", ""), line)
    if cells.get("dtype") in EIGHT_BIT:  # with any other, it means nothing
        cells["fast_accum"] = settings.pop("fast_accum", "")
    for key, field in (("gemm_layout", "layout"), ("comm_op", "collective")):
        if (text := settings.pop(key, "CommNone")).lower() != "commnone":
            cells[field] = value_of(field, text, line)  # here, so that a refusal names this line
    return cells


def _dtypes(a: str, b: str, result: str, line: int) -> dict[str, str]:
    """The cells of the dtypes. These tools always name all three, and a shape only the unusual ones."""
    given = {"dtype": a, "b_dtype": b, "out_dtype": result}
    cells = {field: value_of(field, text, line) for field, text in given.items() if text.strip()}
    dtype = cells.get("dtype", "")
    usual = {"b_dtype": dtype, "out_dtype": "bf16" if dtype in FP8 else "int32" if dtype == "int8" else dtype}
    return {field: value for field, value in cells.items() if value != usual.get(field)}


def from_blas(cells: dict[str, str], line: int) -> dict[str, str]:
    """Translate a row of hipBLASLt's, whose matrices are column-major unless transposed. Others stay as they are."""
    if "d_type" in cells and cells.keys().isdisjoint(("a_type", "dtype")):  # alone, it is a spelling of ours
        cells["dtype"] = cells.pop("d_type")
    if "a_type" in cells or "d_type" in cells:
        a, b, result = (_take_either(cells, theirs, ours, line) for theirs, ours in _BLAS_DTYPES.items())
        cells |= _dtypes(a, b, result, line)
    if "transA" in cells or "transB" in cells:
        trans = "".join(value_of(name, cells.pop(name, ""), line) for name in ("transA", "transB"))
        scales = {name: cells[name].strip().removesuffix(".0") for name in ("scale_a", "scale_b") if name in cells}
        cells |= {name: _BLAS_SCALES.get(text, text) for name, text in scales.items()}
        cells = {"out_layout": "col", **cells, "transA and transB": trans}
    return cells


def _take_either(cells: dict[str, str], theirs: str, ours: str, line: int) -> str:
    """The value of a field that has two names, both of which it takes out of `cells`."""
    texts = cells.pop(theirs, ""), cells.pop(ours, "")
    values = [value_of(ours, text, line) for text in texts if not is_blank(text)]
    if len(set(values)) > 1:
        raise Refusal(f"{theirs} is {values[0]} but {ours} is {values[1]}, and they mean the same; keep one", line)
    return values[0] if values else ""
