"""CSV and TSV, and tables set out with spaces."""

from __future__ import annotations

import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tilewright.shapes.cells import NO_FIELD, NO_PROBLEM, Notes, Refusal, quoted
from tilewright.shapes.fields import SIZES, TextRow, field_named, places_of_fields

SUFFIXES = (".csv", ".tsv")
_LONGEST_HEADER = 100_000
_SIZE = re.compile(r"\b[mnk]\b", re.IGNORECASE)
_BEFORE_NAMES = re.compile(r"^(#[# ]*|\s*\[\d+\]:?)")  # hipBLASLt numbers its headers
_COMMENT = re.compile(r"(^|\s)#")
_SPREADSHEET_ERROR = re.compile(r"#(N/A|[A-Z/0]+[!?])")
_TOTALS = re.compile(r"(grand |sub)?totals?|sum|average|mean", re.IGNORECASE)
_TOTAL = "not read, as they are labelled like totals: {}; rename any that is a problem"
_COMMENTED = "not read, as # makes them comments: {}; remove it from any that is a problem"
_THREE_NUMBERS = re.compile(r"\d[\s,;|x×]+\d+[\s,;|x×]+\d")
_THOUSANDS = re.compile(r"(^|,)[1-9]\d{0,2},\d{3}(,|$)")
_TEXT_COLUMN = re.compile(r"note|comment|remark|desc|name|label|tag|source", re.IGNORECASE)
_TAKES_A_NUMBER = re.compile(r"layer|block|expert|stage|step|case|shape|gemm", re.IGNORECASE)


class Header(NamedTuple):
    """Where a table's header is, and what divides its cells."""

    line: int
    delimiter: str
    is_certain: bool
    """False if it is behind a `#` or short of a size, and so could be a remark in a file of another format."""


def find_header(head: str) -> Header | None:
    """The first of the lines that look most like a header."""
    best, header = (len(SIZES) - 1, False, False), None
    for line, text in enumerate(head.split("\n"), 1):
        for delimiter in ",;\t " if _SIZE.search(text) else "":
            cells = next(csv.reader([text[:_LONGEST_HEADER]], delimiter=delimiter, skipinitialspace=True))
            likeness = (_sizes_named(cells), not text.lstrip().startswith("#"), delimiter != " ")
            if likeness > best:
                best, header = likeness, Header(line, delimiter, likeness >= (len(SIZES), True))
        if best == (len(SIZES), True, True):
            break
    return header


def rows(lines: Iterator[str], header: Header, notes: Notes) -> Iterator[TextRow]:
    """The rows of a table. Files may be joined end to end, each with its own header."""
    for line, title in enumerate(itertools.islice(lines, header.line - 1), 1):
        if title.partition("#")[0].strip(f'\n "{header.delimiter}') and not title.startswith("```"):
            notes.add(NO_PROBLEM, title, line)
    split = _split(lines, header.line, header.delimiter)
    table = _Table(*next(split), header.delimiter, notes)
    for line, text, cells in split:
        if table.ends_at(cells):
            table = _Table(line, text, cells, header.delimiter, notes)
        elif row := table.row(line, text, cells):
            yield line, row


def _sizes_named(cells: list[str]) -> int:
    return len({field_named(_BEFORE_NAMES.sub("", cell)) for cell in cells}.intersection(SIZES))


class _Table:
    def __init__(self, line: int, text: str, names: list[str], delimiter: str, notes: Notes) -> None:
        self._header, self._delimiter, self._notes = text.rstrip(), delimiter, notes
        names[0] = _BEFORE_NAMES.sub("", names[0])
        self._names = names = [name for name in names if name or delimiter != " "]
        self._places = places_of_fields(names, line, notes)
        if missing := [name for name in SIZES if name not in self._places]:
            raise Refusal(f"the header has no column {missing[0]}; name the columns m, n and k", line)
        self._named = max(place for place, name in enumerate(names, 1) if name.strip())
        self._unnamed = [place for place, name in enumerate(names) if not name.strip()]
        first, *_, last = sorted(self._places[name] for name in SIZES)
        self._sizes = slice(first, last + 1)
        self._is_ragged, self._doubt = False, (0, "")

    def ends_at(self, cells: list[str]) -> bool:
        """Whether the cells are another header. A comment is one only if this header is a comment too."""
        if not cells or any(map(str.isdecimal, cells)) or (cells[0].startswith("#") and self._header[0] != "#"):
            return False
        return _sizes_named(cells) == len(SIZES)

    def row(self, line: int, text: str, cells: list[str]) -> dict[str, str] | None:
        """The text of each field, unless the line is no problem."""
        whole, cells = cells, self._without_comment(cells)
        if cells == [""] and self._has_sizes(whole):  # the `#` could be part of a label
            self._notes.add(_COMMENTED, text, line)
        filled = [cell for cell in cells if cell.strip()]
        if not filled or text.startswith("```"):
            return None
        if _TOTALS.fullmatch(cells[0].strip(": ")):
            self._notes.add(_TOTAL, text, line)
            return None
        if len(filled) == 1 and any(map(str.isalpha, filled[0])) and not _THREE_NUMBERS.search(text):
            self._notes.add(NO_PROBLEM, text, line)
            return None
        if extra := "".join(cells[len(self._names) :]).strip():
            cure = f"write numbers with digits alone, and quote a cell that holds {self._delimiter!r}"
            raise Refusal(f"{quoted(extra)} lies beyond the header's {self._named} columns; {cure}", line)
        if self._delimiter == ",":
            self._check_commas(line, cells)
        elif self._delimiter == " ":
            self._check_spaces(line, text, filled)
        cells += [""] * (len(self._names) - len(cells))
        for place in self._unnamed:
            if cells[place].strip():
                self._notes.add(NO_FIELD, f"column {place + 1}", line)
        return {field: cells[place] for field, place in self._places.items()}

    def _has_sizes(self, cells: list[str]) -> bool:
        places = [self._places[name] for name in SIZES]
        return all(place < len(cells) and cells[place].strip()[:1].isdecimal() for place in places)

    def _check_commas(self, line: int, cells: list[str]) -> None:
        """Refuse a comma between thousands, which pushes digits into a column where they are out of place."""
        after = self._sizes.stop
        if after in self._places.values() or after == len(self._names):
            return
        self._is_ragged |= len(cells) <= after or len(cells) > len(self._names)
        if "".join(cells[after : after + 1]).isdecimal() and _THOUSANDS.search(",".join(cells[self._sizes])):
            self._doubt = line, ",".join(cells[self._sizes.start : after + 1])
        if self._doubt[0] and (self._is_ragged or after >= self._named or _TEXT_COLUMN.match(self._names[after])):
            cure = "write numbers with digits alone, or divide cells by semicolons"
            raise Refusal(f"{quoted(self._doubt[1])} may have a comma between thousands; {cure}", self._doubt[0])

    def _check_spaces(self, line: int, text: str, cells: list[str]) -> None:
        if len(SIZES) < len(cells) < self._named:
            raise Refusal("spaces cannot show which cell is blank; write none in it, or divide cells by commas", line)
        first = self._sizes.start
        if first and first - 1 not in self._places.values() and self._sizes.stop < len(cells) and cells[-1].isdecimal():
            ends_early = "  " in text.strip() and len(text.rstrip()) <= self._header.rfind("  ")
            if ends_early or _TEXT_COLUMN.match(self._names[-1]) or _TAKES_A_NUMBER.fullmatch(cells[first - 1]):
                label = quoted(" ".join(cells[first - 1 : first + 1]))
                raise Refusal(f"{label} may be one label, with the last cell blank; divide cells by commas", line)

    def _without_comment(self, cells: list[str]) -> list[str]:
        """The cells up to a comment. In a column that we ignore `#` is text, unless it opens the line as a remark."""
        for place, cell in enumerate(cells if "#" in "".join(cells) else ()):
            is_read = place in self._places.values() or place >= len(self._names)
            is_remark = place == 0 and cell.startswith("#") and not cell[1:2].isdecimal()
            if (is_read or is_remark) and (mark := _COMMENT.search(cell)) and not _SPREADSHEET_ERROR.fullmatch(cell):
                return [*cells[:place], cell[: mark.start()]]
        return cells


def _split(lines: Iterable[str], first_line: int, delimiter: str) -> Iterator[tuple[int, str, list[str]]]:
    """Each row's line, the text of its last line, and its cells."""
    # Only a strict reader notices an open quote, which would swallow rows. But it allows no space after a closed one.
    padded_quote = re.compile(rf'" +(?={delimiter}|$)')
    tidy = ((text := padded_quote.sub('"', each) if '" ' in each else each) for each in lines)
    reader = csv.reader(tidy, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = first_line
    try:
        for cells in reader:
            yield line, text, cells
            line = first_line + reader.line_num
    except csv.Error as error:
        raise Refusal(f"the row cannot be split ({str(error)!r}); close each quote at its cell's end", line) from None
