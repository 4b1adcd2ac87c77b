"""Read a shape file in whichever format it has, and write shapes as a file that reads back the same."""

from __future__ import annotations

import csv
import io
import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

from tilewright.shapes import dialects, documents, tables
from tilewright.shapes.cells import Notes, Refusal, ShapeFileError
from tilewright.shapes.fields import RECORDED_BY, TextRow, from_cells
from tilewright.shapes.shape import NAMES, Shape
from tilewright.storage.files import FileKind, open_text

MAX_ROWS = 5_000_000
_HEAD = 2**20
_DELIMITERS = {".csv": ",", ".txt": ",", ".tsv": "\t"}
SUFFIXES = (*_DELIMITERS, ".json", ".jsonl", ".yaml", ".yml")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def read_shapes(path: str | os.PathLike[str], note: Callable[[str], None] = lambda message: None) -> Iterator[Shape]:
    """The file's problems, one at a time and in order. A bad row raises ShapeFileError when it is reached.

    At the end, `note` hears of every name and line that was not read.
    """
    count, notes = 0, Notes()
    try:
        if os.path.exists(path) and not os.path.isfile(path):  # a pipe cannot be read twice
            raise Refusal("is a folder, a pipe or a device; save the shapes to a file, and name that")
        with open_text(path) as file:
            for count, (line, cells) in enumerate(_rows(file, Path(path).suffix.lower(), notes), 1):
                if count > MAX_ROWS:
                    raise Refusal(f"has more than {MAX_ROWS:,} rows; split it into smaller files")
                yield from_cells(line, dialects.from_blas(cells, line))
        for sentence in notes:
            note(sentence)
        if not count:
            raise Refusal("has no problems; add a row with m, n and k")
    except Refusal as refusal:
        raise ShapeFileError(path, str(refusal), refusal.line) from None
    except OSError as error:
        raise ShapeFileError(path, f"cannot be read ({error.strerror}); name a file that you can read") from None


def _rows(file: TextIO, suffix: str, notes: Notes) -> Iterator[TextRow]:
    """Parse the file in the format of its suffix, or else of its content, as logs and pastes have no suffix."""
    head = file.read(_HEAD)
    file.seek(0)
    if "\0" in head:
        raise Refusal("holds a NUL byte, so is not text; save it as CSV, TSV, JSON or YAML, in UTF-8")
    if not head.strip():
        raise Refusal("is empty; write a header such as m,n,k and a row for each problem")
    if suffix in documents.SUFFIXES:
        return documents.rows(file.read(), notes)
    header = tables.find_header(head)
    if suffix not in tables.SUFFIXES:
        if dialects.LOG_MARK.search(head):
            return dialects.log_rows(file, notes)
        if documents.MARK.search(head) and not (header and header.is_certain):
            return documents.rows(file.read(), notes)
    if header is None:
        raise Refusal("has no header such as m,n,k; add one, or if it is no table, name it .json, .yaml or .log")
    return tables.rows(file, header, notes)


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
    """Whether the file is a recording to which nobody has added comments, columns or rows of their own."""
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
    """A value as a cell, in which a spreadsheet cannot take text for a formula."""
    if isinstance(value, bool):
        return json.dumps(value)
    return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_STARTS) else value
