"""CSV and TSV."""

from __future__ import annotations

import csv
import itertools
import re
from collections.abc import Iterable, Iterator

from tilewright.shapes.errors import Refusal, quoted
from tilewright.shapes.fields import SIZES, Row, field_named, places_of_fields

ROW_MARK = re.compile(r"\n[^\n\d]*\d")
_LONGEST_HEADER = 100_000
_NUMBERED = re.compile(r"#\d+")
_SPREADSHEET_ERROR = re.compile(r"#(N/A|[A-Z/0]+[!?])")
_TOTALS = ("total", "totals", "grand total", "sum", "average", "mean")


def sizes_named(line: str, delimiter: str) -> int:
    """How many of m, n and k the line names, if read as a header."""
    cells = next(csv.reader([line[:_LONGEST_HEADER].lstrip("# ")], delimiter=delimiter, skipinitialspace=True), [])
    return len({field_named(cell) for cell in cells}.intersection(SIZES))


def table_rows(lines: Iterable[str], header_line: int, delimiter: str) -> Iterator[Row]:
    rows = _split(itertools.islice(lines, header_line - 1, None), header_line, delimiter)
    _, header = next(rows)
    if header[0].strip() != "#" or delimiter == " ":
        header[0] = header[0].lstrip("# ")
    if delimiter == " ":
        header = [name for name in header if name]
    places = places_of_fields(header, header_line)
    if missing := [name for name in SIZES if name not in places]:
        raise Refusal(f"the header has no column {missing[0]}; name the columns m, n and k", header_line)
    width = len(header)
    while not header[width - 1].strip():
        width -= 1
    for line, cells in rows:
        if not "".join(cells).strip() or _is_remark(cells[0], 0 in places.values()):
            continue
        if len(cells) > width and (extra := "".join(cells[len(header) :]).strip()):
            raise Refusal(
                f"{quoted(extra)} lies beyond the header's {width} columns; "
                f"write numbers with digits alone, and quote a cell that holds {delimiter!r}",
                line,
            )
        cells += [""] * (width - len(cells))
        if cells[places["m"]] != header[places["m"]] or cells[places["n"]] != header[places["n"]]:  # joined files
            yield line, {field: cells[place] for field, place in places.items()}


def _is_remark(first_cell: str, is_field: bool) -> bool:
    """A comment, a Markdown fence or a spreadsheet's totals. In a column that we ignore, `#3` is a label."""
    if first_cell.startswith("#"):
        return not _SPREADSHEET_ERROR.fullmatch(first_cell) and (is_field or not _NUMBERED.fullmatch(first_cell))
    return first_cell.startswith("```") or first_cell.strip(": ").lower() in _TOTALS


def _split(lines: Iterable[str], first_line: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    # Only a strict reader notices an open quote, which would swallow rows. But it allows no space after a closed one.
    padded_quote = re.compile(rf'" +(?={delimiter}|$)')
    tidy = (padded_quote.sub('"', text) if '" ' in text else text for text in lines)
    reader = csv.reader(tidy, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = first_line
    try:
        for cells in reader:
            yield line, cells
            line = first_line + reader.line_num
    except csv.Error as error:
        raise Refusal(f"the row cannot be split ({str(error)!r}); close each quote at its cell's end", line) from None
