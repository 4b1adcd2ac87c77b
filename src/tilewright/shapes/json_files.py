"""JSON, and JSON Lines."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

from tilewright.shapes.errors import Refusal
from tilewright.shapes.fields import Row
from tilewright.shapes.trees import Record, tree_rows

_STRING_BRACE_OR_BREAK = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"|[{}\n]')
_VISIBLE = re.compile(r"\S")


def json_rows(text: str) -> Iterator[Row]:
    """Raises JSONDecodeError if the first value is not JSON, as it may still be YAML."""
    lines = _lines_of_objects(text)

    def record(pairs: list[tuple[str, Any]]) -> Record:
        return Record(next(lines), [(key, _as_text(value)) for key, value in pairs])

    decoder = json.JSONDecoder(object_pairs_hook=record, parse_int=str, parse_float=str, parse_constant=str)
    start, end, line = 0, 0, 1
    while following := _VISIBLE.search(text, end):
        line, start = line + text.count("\n", start, following.start()), following.start()
        try:
            tree, end = decoder.raw_decode(text, start)
        except RecursionError:
            raise Refusal("the JSON nests too deeply; write a flat list of problems", line) from None
        except json.JSONDecodeError as error:
            if not end:
                raise
            raise Refusal(f"this is not JSON ({error.msg}); correct or remove it", error.lineno) from None
        yield from tree_rows([_as_text(item) for item in tree] if isinstance(tree, list) else _as_text(tree), line)


def _as_text(value: Any) -> Any:
    return "" if value is None else json.dumps(value) if isinstance(value, bool) else value


def _lines_of_objects(text: str) -> Iterator[int]:
    """The line on which each object opens, in the order in which they close. The decoder tells no positions."""
    line, opened = 1, []
    for token in _STRING_BRACE_OR_BREAK.finditer(text):
        if token[0] == "\n":
            line += 1
        elif token[0] == "{":
            opened.append(line)
        elif token[0] == "}":
            yield opened.pop()
