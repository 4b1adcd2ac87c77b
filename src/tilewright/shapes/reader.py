"""Open a shape file, and yield its problems."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Callable, Iterator
from typing import TextIO

from tilewright.files import open_text
from tilewright.shapes.errors import Refusal, ShapeFileError, quoted
from tilewright.shapes.fields import from_cells
from tilewright.shapes.formats import format_of
from tilewright.shapes.shape import Shape

MAX_ROWS = 5_000_000
_CHUNK = 2**20
_MOST_NOTED = 20
_SHORTEST_ROW = len("1,1,1\n")


def read_shapes(path: str | os.PathLike[str], note: Callable[[str], None] = lambda message: None) -> Iterator[Shape]:
    """The file's problems, one at a time and in order. A bad row raises ShapeFileError when it is reached.

    At the end, `note` hears of any names that were ignored, since one may be a field misspelt.
    """
    try:
        with _open(path) as file:
            yield from _shapes_in(file, note)
    except Refusal as refusal:
        raise ShapeFileError(path, str(refusal), refusal.line) from None
    except OSError as error:
        raise ShapeFileError(path, f"cannot be read ({error.strerror}); name a file that you can read") from None


def _open(path: str | os.PathLike[str]) -> TextIO:
    mode = os.stat(path).st_mode
    if stat.S_ISDIR(mode):
        raise Refusal("is a folder; name a file")
    if not stat.S_ISREG(mode):
        raise Refusal("is a pipe or a device, which cannot be read twice; save the shapes to a file")
    return open_text(path)


def _shapes_in(file: TextIO, note: Callable[[str], None]) -> Iterator[Shape]:
    head = file.read(_CHUNK)
    if "\0" in head:
        raise Refusal("is not text; save it as CSV, TSV, JSON or YAML, in UTF-8")
    if not head.strip():
        raise Refusal("is empty; write a header such as m,n,k and a row for each problem")
    rows, row_mark = format_of(head)
    if os.fstat(file.fileno()).st_size > MAX_ROWS * _SHORTEST_ROW:
        _count_ahead(file, row_mark)
    file.seek(0)
    count, ignored = 0, dict[str, None]()
    for count, (line, cells, others) in enumerate(rows(file), 1):
        _check_count(count)
        if others and len(ignored) <= _MOST_NOTED:
            ignored |= dict.fromkeys(others)
        yield from_cells(line, cells)
    if not count:
        raise Refusal("has no problems; add a row with m, n and k")
    if names := [*map(quoted, ignored)]:
        listed = ", ".join(names[:_MOST_NOTED]) + ", ..." * (len(names) > _MOST_NOTED)
        note(f"ignored, as no field has such a name: {listed}")


def _count_ahead(file: TextIO, row_mark: re.Pattern[str]) -> None:
    """Far quicker than parsing, so that too long a file is refused at once."""
    file.seek(0)
    count, last_break = 0, ""
    while chunk := file.read(_CHUNK) + file.readline(_CHUNK):
        count += len(row_mark.findall(last_break + chunk))
        last_break = "\n"
        _check_count(count)


def _check_count(rows: int) -> None:
    if rows > MAX_ROWS:
        raise Refusal(f"has more than {MAX_ROWS:,} rows; split it into smaller files")
