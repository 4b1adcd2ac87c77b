"""CSV and TSV."""

from __future__ import annotations

import csv
import itertools
import re
from collections.abc import Iterable, Iterator

from tilewright.shapes.errors import Refusal, quoted
from tilewright.shapes.fields import SIZES, Row, field_named, other_names, places_of_fields

ROW_MARK = re.compile(r"\n[^\n\d]*\d")
_LONGEST_HEADER = 100_000
_NUMBERED = re.compile(r"#\d+")
_COMMENT = re.compile(r"(^|\s)#")
_SPREADSHEET_ERROR = re.compile(r"#(N/A|[A-Z/0]+[!?])")
_TOTALS = ("total", "totals", "grand total", "sum", "average", "mean")


def sizes_named(line: str, delimiter: str) -> int:
    """How many of m, n and k the line names, if read as a header."""
    cells = next(csv.reader([line[:_LONGEST_HEADER].lstrip("# ")], delimiter=delimiter, skipinitialspace=True), [])
    return len({field_named(cell) for cell in cells}.intersection(SIZES))


def table_rows(lines: Iterable[str], header_line: int, delimiter: str) -> Iterator[Row]:
    """Files may be joined end to end, each with its own header."""
    rows = _split(itertools.islice(lines, header_line - 1, None), header_line, delimiter)
    header = _Header(*next(rows), delimiter)
    for line, cells in rows:
        if header.gives_way_to(cells):
            header = _Header(line, cells, delimiter)
        elif "".join(cells).strip() and not _is_remark(cells[0], 0 in header.places.values()):
            yield header.row(line, cells)


class _Header:
    def __init__(self, line: int, names: list[str], delimiter: str) -> None:
        self._is_commented = names[0].startswith("#")
        if names[0].strip() != "#" or delimiter == " ":
            names[0] = names[0].lstrip("# ")
        if delimiter == " ":
            names = [name for name in names if name]
        self.places, self._others, self._delimiter = places_of_fields(names, line), other_names(names), delimiter
        if missing := [name for name in SIZES if name not in self.places]:
            raise Refusal(f"the header has no column {missing[0]}; name the columns m, n and k", line)
        self._cells = len(names)
        self._named = max(place for place, name in enumerate(names, 1) if name.strip())

    def gives_way_to(self, cells: list[str]) -> bool:
        """Whether they are another header. A comment is one only if this header is a comment too."""
        if not cells or any(map(str.isdecimal, cells)) or (cells[0].startswith("#") and not self._is_commented):
            return False
        return set(SIZES) <= {field_named(cell.lstrip("#")) for cell in cells}

    def row(self, line: int, cells: list[str]) -> Row:
        cells = self._without_comment(cells)
        if len(cells) > self._named:
            # A column with no name may hold remarks, but digits there may be what a comma has pushed out.
            unnamed = [cell for cell in cells[self._named : self._cells] if self._delimiter == "," and cell.isdecimal()]
            if extra := "".join([*unnamed, *cells[self._cells :]]).strip():
                cure = f"write numbers with digits alone, and quote a cell that holds {self._delimiter!r}"
                raise Refusal(f"{quoted(extra)} lies beyond the header's {self._named} columns; {cure}", line)
        if self._delimiter == " " and len(SIZES) < sum(map(bool, cells)) < self._named:
            raise Refusal("spaces cannot show which cell is blank; write none in it, or divide cells by commas", line)
        cells += [""] * (self._named - len(cells))
        return line, {field: cells[place] for field, place in self.places.items()}, self._others

    def _without_comment(self, cells: list[str]) -> list[str]:
        """In a column that we ignore, `#` is text."""
        for place, cell in enumerate(cells if "#" in "".join(cells) else ()):
            is_read = place in self.places.values() or place >= self._cells
            if is_read and (comment := _COMMENT.search(cell)) and not _SPREADSHEET_ERROR.fullmatch(cell):
                return [*cells[:place], cell[: comment.start()]]
        return cells


def _is_remark(first_cell: str, is_field: bool) -> bool:
    """A comment, a Markdown fence or a spreadsheet's totals. In a column that we ignore, `#3` begins a label."""
    if first_cell.startswith("#"):
        return not _SPREADSHEET_ERROR.fullmatch(first_cell) and (is_field or not _NUMBERED.match(first_cell))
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
