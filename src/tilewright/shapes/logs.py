"""What tuners print: Flux's records, and the `SIZE:` lines of ROCm's. All other lines are passed over."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from tilewright.shapes.errors import Refusal, quoted
from tilewright.shapes.fields import SIZES, Row, value_of

FLUX_MARK = re.compile(r"RuntimeConfig\s*\(\s*m\s*=", re.IGNORECASE)
ROCM_MARK = re.compile(r"SIZE:\s+(?=\S+\s+\S+\s+\S+\s+[TN]{2}\b)", re.IGNORECASE)

_FLUX_PART = re.compile(r"(?<![a-z])(GemmMeta|RuntimeConfig)\s*\(", re.IGNORECASE)
_SETTING = re.compile(r"\b(\w+)\s*=\s*((?:[^,()=]|,(?=\s*\d))*)(?=[,()])")
_META_FIELDS = {"a": "dtype", "gemm_layout": "layout", "comm_op": "collective"}
_ROCM_LINE = re.compile(r"\s*SIZE:(.*)", re.IGNORECASE)


def flux_rows(lines: Iterable[str]) -> Iterator[Row]:
    """A record is a `GemmMeta` and then a `RuntimeConfig`, whose sizes are those of one rank."""
    meta: dict[str, str] = {}
    for line, text in enumerate(lines, 1):
        _, *parts = _FLUX_PART.split(text)
        for name, body in zip(parts[::2], parts[1::2], strict=True):
            settings = {key.lower(): value.strip() for key, value in _SETTING.findall(body)}
            if name.lower() == "gemmmeta":
                meta = _meta_cells(settings, line)
                continue
            if body.count(")") <= body.count("("):
                raise Refusal(f"RuntimeConfig {quoted(body)} is cut short; paste it whole, on one line", line)
            cells = {field: settings[field] for field in (*SIZES, "world_size") if field in settings}
            if "world_size" in cells:  # a paste may begin after the GemmMeta
                cells["collective"] = settings.get("comm_spec", "").lower().removesuffix("runtimeconfig")
            yield line, cells | meta, ()
            meta = {}


def _meta_cells(settings: dict[str, str], line: int) -> dict[str, str]:
    cells = {field: settings[key] for key, field in _META_FIELDS.items() if key in settings}
    if cells.get("collective", "").lower() == "commnone":
        del cells["collective"]
    for field, text in cells.items():
        value_of(field, text, line)  # here, so that a refusal names this line
    return cells


def rocm_rows(lines: Iterable[str]) -> Iterator[Row]:
    for line, text in enumerate(lines, 1):
        if found := _ROCM_LINE.match(text) or ROCM_MARK.search(text):
            words = text[found.start() :].split()[1:]
            yield line, dict(zip((*SIZES, "trans"), words, strict=False)), ()
