"""Write shapes as a file that `read_shapes` reads back the same."""

from __future__ import annotations

import csv
import io
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from tilewright.shapes.errors import ShapeFileError
from tilewright.shapes.fields import RECORDED_BY
from tilewright.shapes.reader import read_shapes
from tilewright.shapes.shape import NAMES, Shape
from tilewright.storage.files import FileKind, open_text

_DELIMITERS = {".csv": ",", ".txt": ",", ".tsv": "\t"}
SUFFIXES = (*_DELIMITERS, ".json", ".jsonl", ".yaml", ".yml")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def text_of(shapes: Sequence[Shape], suffix: str) -> str:
    """The content of a recording. The suffix, which is one of `SUFFIXES`, gives the format."""
    suffix, rows = suffix.lower(), [shape.fields() | {RECORDED_BY: "tilewright"} for shape in shapes]
    if suffix in _DELIMITERS:
        return table_of(rows, [*columns_of(shapes), RECORDED_BY], _DELIMITERS[suffix])
    lines = [json.dumps(row) for row in rows]
    if suffix == ".json":
        return "[\n" + ",\n".join(lines) + "\n]\n"
    return "".join(f"{'' if suffix == '.jsonl' else '- '}{line}\n" for line in lines)


def _is_as_we_write_it(path: Path) -> bool:
    """A recording to which someone has added comments, columns or rows of their own no longer counts as one."""
    try:
        shapes = list(read_shapes(path))
    except ShapeFileError:
        return False
    with open_text(path) as file:
        return file.read().split() == text_of(shapes, path.suffix).split()


RECORDING = FileKind("a recording of shapes", _is_as_we_write_it)


def columns_of(shapes: Iterable[Shape]) -> list[str]:
    """The fields that some shape has."""
    used = {"m", "n", "k"}.union(*(shape.fields() for shape in shapes))
    return [name for name in NAMES if name in used]


def table_of(rows: Iterable[dict[str, Any]], columns: Sequence[str], delimiter: str = ",") -> str:
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator="\n")
    writer.writerows([columns, *([_cell(row.get(name)) for name in columns] for row in rows)])
    return text.getvalue()


def _cell(value: Any) -> Any:
    """A spreadsheet must take text for text."""
    if isinstance(value, bool):
        return json.dumps(value)
    return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_STARTS) else value
