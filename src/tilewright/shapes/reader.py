"""Open a shape file, pick its parser, and yield its problems."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TextIO

from tilewright.shapes import dialects, documents, tables
from tilewright.shapes.errors import Notes, Refusal, ShapeFileError
from tilewright.shapes.fields import Row, from_cells
from tilewright.shapes.shape import Shape
from tilewright.storage.files import open_text

MAX_ROWS = 5_000_000
_HEAD = 2**20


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


def _rows(file: TextIO, suffix: str, notes: Notes) -> Iterator[Row]:
    """A known suffix gives the format. Under any other, the content does, as logs and pastes have none of their own."""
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
