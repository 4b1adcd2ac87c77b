"""Find the rows in what a JSON or YAML file holds."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from tilewright.shapes.errors import Refusal, quoted
from tilewright.shapes.fields import SIZES, Row, field_named, other_names, places_of_fields

ROW_MARK = re.compile(r"""\b[mM]["']?[ \t]*:""")


class Record(NamedTuple):
    """A mapping. Its values are text, lists and records."""

    line: int
    pairs: list[tuple[str, Any]]


def tree_rows(tree: Any, line: int, shared: dict[str, str] | None = None) -> Iterator[Row]:
    """`tree` is a problem, a list of them, or a mapping to such lists, whose own fields they share."""
    if isinstance(tree, Record) and (lists := _lists_of_problems(tree)):
        for problems in lists:
            yield from tree_rows(problems, tree.line, _cells(tree))
        return
    for item in tree if isinstance(tree, list) else [tree]:
        if isinstance(item, Record):
            line = item.line
            yield line, (shared or {}) | _cells(item), other_names(key for key, _ in item.pairs)
        elif item != "":
            found = quoted(item) if isinstance(item, str) else "a list"
            raise Refusal(f'{found} stands, here or next, in place of a shape; write {{"m": 8, "n": 8, "k": 8}}', line)


def _lists_of_problems(record: Record) -> list[list[Any]]:
    if all(name in map(field_named, dict(record.pairs)) for name in SIZES):
        return []
    return [value for _, value in record.pairs if isinstance(value, list) and any(map(_has_a_size, value))]


def _has_a_size(item: Any) -> bool:
    return isinstance(item, Record) and any(field_named(key) in SIZES for key, _ in item.pairs)


def _cells(record: Record) -> dict[str, str]:
    for key, value in record.pairs:
        if key.isdecimal() and value == "":  # `{m: 4,096}` is valid YAML, in which m is 4
            raise Refusal(f"{quoted(key)} stands alone after a comma; write numbers with digits alone", record.line)
    places = places_of_fields((key for key, _ in record.pairs), record.line)
    cells = {field: record.pairs[place][1] for field, place in places.items()}
    for field, value in cells.items():
        if not isinstance(value, str):
            raise Refusal(f"{field} is a list or a mapping; give it one value in each problem", record.line)
    return cells
