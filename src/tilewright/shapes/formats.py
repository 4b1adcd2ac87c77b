"""Tell a file's format from its first lines."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple, TextIO

from tilewright.shapes import logs, tables, trees
from tilewright.shapes.errors import Refusal
from tilewright.shapes.fields import SIZES, Row
from tilewright.shapes.json_files import json_rows

_DELIMITERS = ",;\t"
_SIZE_KEY = re.compile(r"""(^|[{,-])\s*["']?\s*[mnk]\s*["']?\s*:""", re.IGNORECASE)
_SIZE_GIVEN = re.compile(rf"""{_SIZE_KEY.pattern}\s*["']?\d""", re.IGNORECASE)
_FENCE = re.compile(r"^```.*", re.MULTILINE)
_DOCUMENT_START = re.compile(r"^ *(-\s|---|[\[{]|%YAML|[^#\n][^:\n]*:(\s|$))", re.MULTILINE)


class Format(NamedTuple):
    rows: Callable[[TextIO], Iterator[Row]]
    row_mark: re.Pattern[str]
    """Occurs once in each row, so that rows can be counted without parsing them."""


def format_of(head: str) -> Format:
    """The first line that only one format would have decides, so titles and a log's chatter do not."""
    lines = list(enumerate(head.split("\n"), 1))
    visible = [(number, line) for number, line in lines if line.strip() and not line.lstrip().startswith("#")]
    for number, line in visible:
        if logs.FLUX_MARK.search(line):
            return Format(logs.flux_rows, logs.FLUX_MARK)
        if logs.ROCM_MARK.search(line):
            return Format(logs.rocm_rows, logs.ROCM_MARK)
        if _SIZE_GIVEN.search(line.strip()):
            return Format(_document_rows, trees.ROW_MARK)
        if table := _table(number, line, _DELIMITERS, len(SIZES)):
            return table
    if head.lstrip().startswith(("[", "{", "- ", "---")) or any(_SIZE_KEY.search(line.strip()) for _, line in visible):
        spaced = (_table(number, line, " ", len(SIZES)) for number, line in visible)  # that may have been its title
        return next(filter(None, spaced), Format(_document_rows, trees.ROW_MARK))
    # Headers that could be mere remarks: behind a `#`, set out with spaces, or short of a size.
    for delimiters, sizes in ((_DELIMITERS, len(SIZES)), (" ", len(SIZES)), (_DELIMITERS, len(SIZES) - 1)):
        for number, line in lines:
            if table := _table(number, line, delimiters, sizes):
                return table
    raise Refusal(
        "has no problems that can be read; put a header such as m,n,k above a table, "
        "or give YAML or JSON with those keys, or a log of Flux's or ROCm's tuner"
    )


def _table(number: int, line: str, delimiters: str, sizes: int) -> Format | None:
    if sum(name in line.lower() for name in SIZES) >= sizes:
        for delimiter in delimiters:
            if tables.sizes_named(line, delimiter) >= sizes:
                rows = functools.partial(tables.table_rows, header_line=number, delimiter=delimiter)
                return Format(rows, tables.ROW_MARK)
    return None


def _document_rows(file: TextIO) -> Iterator[Row]:
    text = _FENCE.sub("", file.read()).replace("\N{NO-BREAK SPACE}", " ")  # as pasted from a web page
    if start := _DOCUMENT_START.search(text):  # a title goes, and its lines still count
        text = "\n" * text.count("\n", 0, start.start()) + text[start.start() :]
    if text.lstrip().startswith(("[", "{")):
        try:
            yield from json_rows(text)
            return
        except json.JSONDecodeError:
            pass  # YAML allows the single quotes, comments and last commas that JSON does not
    from tilewright.shapes.yaml_files import yaml_rows  # imports PyYAML, which only this format needs

    yield from yaml_rows(text)
