"""A table of results, rendered for the terminal or as Markdown."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

import rich.table
from rich import box
from rich.console import Console

from tilewright.commands.terminal import printable

Item = TypeVar("Item")
Cells = Mapping[str, str]
"""A table's row, by the headers of its columns."""

_FIGURE = re.compile(r"([\d.,%]+( \S+)*)?")
_NO_LIMIT = 10_000


class _Column(NamedTuple):
    header: str
    cells: list[str]
    is_text: bool
    part: int


class Table(Generic[Item]):
    """A row for each item, and a column for each function of an item. A column with nothing in it is left out.

    The first column names the rows. Text is aligned left and may be folded; figures are aligned right, and never cut.
    """

    def __init__(self, items: Iterable[Item]) -> None:
        self._items = list(items)
        self._columns: list[_Column] = []
        self._part = 0

    @staticmethod
    def of_rows(rows: Sequence[Cells]) -> Table[Cells]:
        """A table of finished cells, with its columns in the order in which they are first met."""
        table = Table(rows)
        for header in dict.fromkeys(header for row in rows for header in row):
            cells = [row.get(header, "") for row in rows]
            table._add(header, cells, is_text=not all(map(_FIGURE.fullmatch, cells)))
        return table

    def figure(self, header: str, value: Callable[[Item], object], spec: str = "", missing: str = "") -> None:
        """Add a column of values in the format `spec`, with `missing` in place of None."""
        cells = [missing if each is None else format(each, spec) for each in map(value, self._items)]
        self._add(header, cells, is_text=False)

    def text(self, header: str, value: Callable[[Item], object]) -> None:
        self._add(header, [str(value(item) or "") for item in self._items], is_text=True)

    def allow_break(self) -> None:
        """Let a terminal that is too narrow show the next columns as another table, which repeats the first column."""
        self._part += 1

    def print(self, console: Console) -> None:
        if not self._columns:
            return
        first, *others = self._columns
        tables = [_for_terminal(self._columns)]
        if console.measure(tables[0], options=console.options.update_width(_NO_LIMIT)).maximum > console.width:
            parts = dict.fromkeys(column.part for column in others)
            tables = [
                _for_terminal([first, *(each for each in others if each.part == part)]) for part in parts
            ] or tables
        for table in tables:
            if console.is_terminal:
                console.print(table)
            else:  # no padding at the ends of lines
                for line in console.render_lines(table, pad=False):
                    console.print("".join(segment.text for segment in line).rstrip())
            console.print()

    def markdown(self) -> str:
        """The table in Markdown. Its cells are taken as Markdown too, so text from a file must be `escaped`."""
        rows = zip(*([column.header, *column.cells] for column in self._columns), strict=True)
        head, *body = (f"| {' | '.join(cells)} |" for cells in rows)
        rule = "".join("---|" if column.is_text else "--:|" for column in self._columns)
        return "\n".join([head, f"|{rule}", *body])

    def _add(self, header: str, cells: list[str], is_text: bool) -> None:
        if any(cells):
            self._columns.append(_Column(header, cells, is_text, self._part))


def markdown_rows(text: str) -> list[Cells]:
    """The rows of the one Markdown table in `text`, if there is one."""
    lines = [line for line in text.splitlines() if line.startswith("|")]
    split = [[cell.strip() for cell in re.findall(r"((?:\\.|[^\\|])*)\|", line[1:])] for line in lines]
    return [dict(zip(split[0], cells, strict=False)) for cells in split[2:]]


def escaped(text: str) -> str:
    """Text from a file, with nothing left in it that Markdown would act on."""
    return re.sub(r"[\\`*_~\[\]<>|&$]", r"\\\g<0>", printable(text))


def _for_terminal(columns: Sequence[_Column]) -> rich.table.Table:
    table = rich.table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
    for header, _, is_text, _ in columns:
        table.add_column(header, justify="left" if is_text else "right", overflow="fold", no_wrap=not is_text)
    for cells in zip(*(column.cells for column in columns), strict=True):
        table.add_row(*cells)
    return table
