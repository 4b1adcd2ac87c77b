"""JSON, JSON Lines and YAML: the problems in a tree of lists and mappings."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tilewright.shapes.cells import NO_PROBLEM, Notes, Refusal, folded, quoted
from tilewright.shapes.fields import SIZES, TextRow, field_named, places_of_fields

SUFFIXES = (".json", ".jsonl", ".ndjson", ".yaml", ".yml")
MARK = re.compile(r"""\A\s*[\[{]|(^|[{,-])[ \t"']*[mnk][ \t"']*:""", re.IGNORECASE | re.MULTILINE)
_FENCE = re.compile(r"^```.*", re.MULTILINE)
_START = re.compile(r"^[ \t]*(-\s|---|[\[{]|%YAML|[^#\s][^:\n]*:(\s|$))", re.MULTILINE)
_STRING_BRACE_OR_BREAK = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"|[{}\n]')
_VISIBLE = re.compile(r"[^\s\ufeff]")
_PLAIN_TAG = re.compile(r"tag:yaml.org,2002:(str|int|float|bool|null|seq|map)")
_DEEPEST, _FREE_NODES, _NODES_PER_EVENT = 32, 100_000, 100
_OPERAND_TYPES = {"dtype", "a_type"}
"""Two names of one field, so that either replaces a shared one."""
_LABEL = "taken as labels, which set no field: {}; write a dtype or the like beside the sizes, or under defaults"
_TEMPLATE = "read only where << merges them: {}; merge them into each problem that they hold for"
_CURE = 'write each problem as {"m": 8, "n": 8, "k": 8}'


@dataclass
class _Mapping:
    """A JSON object or a YAML mapping. Its values are text, lists and mappings."""

    line: int
    pairs: list[tuple[str, Any]]
    is_merged: bool = False


def rows(text: str, notes: Notes) -> Iterator[TextRow]:
    text = _FENCE.sub("", text).replace("\N{NO-BREAK SPACE}", " ")  # as pasted from a web page
    if not (start := _START.search(text)):
        raise Refusal("is not JSON or YAML; give a table the suffix .csv, and a log .log")
    *titles, _ = text[: start.start()].split("\n")
    for line, title in enumerate(titles, 1):
        if title.partition("#")[0].strip():
            notes.add(NO_PROBLEM, title, line)
    text = "\n" * len(titles) + text[start.start() :]
    try:
        yield from _tree_rows(_json_trees(text) or _yaml_trees(text), len(titles) + 1, {}, notes)
    except RecursionError:
        raise Refusal("nests too deeply; write a flat list of problems") from None


def _tree_rows(tree: Any, line: int, shared: dict[str, str], notes: Notes) -> Iterator[TextRow]:
    """The rows of a problem, or of a list or mapping of them. They inherit such a mapping's fields and `defaults`."""
    if isinstance(tree, list):
        for item in tree:
            line = item.line if isinstance(item, _Mapping) else line
            yield from _tree_rows(item, line, shared, notes)
    elif isinstance(tree, _Mapping):
        yield from _mapping_rows(tree, shared, notes)
    elif tree:
        raise Refusal(f"{quoted(tree)} stands, here or next, in place of a shape; {_CURE}", line)


def _mapping_rows(mapping: _Mapping, shared: dict[str, str], notes: Notes) -> Iterator[TextRow]:
    sizes, own, held = _sizes(mapping), [], []
    is_problem = bool(sizes) and sizes | shared.keys() >= set(SIZES)
    for key, value in mapping.pairs:
        is_defaults = isinstance(value, _Mapping) and folded(key) == "defaults"
        if isinstance(value, _Mapping) and value.is_merged and (is_defaults or _sizes(value) < set(SIZES)):
            notes.add(_TEMPLATE, key, value.line)
        elif is_defaults:
            own += value.pairs
        elif not is_problem and _has_sizes(value):
            held.append((key, value))
        else:
            own.append((key, value))
    cells = _cells(own, mapping.line, notes)
    if not _OPERAND_TYPES.isdisjoint(cells):
        shared = {field: text for field, text in shared.items() if field not in _OPERAND_TYPES}
    cells = shared | cells
    if not held:
        if cells.keys().isdisjoint(SIZES):
            raise Refusal(f"this mapping has no m, n or k; {_CURE}", mapping.line)
        yield mapping.line, cells
    for key, value in held:
        if folded(key) != "shapes":
            notes.add(_LABEL, key, mapping.line)
        yield from _tree_rows(value, mapping.line, cells, notes)


def _sizes(mapping: _Mapping) -> set[str]:
    return set(SIZES).intersection(field_named(key) for key, _ in mapping.pairs)


def _has_sizes(tree: Any) -> bool:
    if isinstance(tree, _Mapping):
        return any(field_named(key) in SIZES or _has_sizes(value) for key, value in tree.pairs)
    return isinstance(tree, list) and any(map(_has_sizes, tree))


def _cells(pairs: list[tuple[str, Any]], line: int, notes: Notes) -> dict[str, str]:
    for key, value in pairs:
        if key.isdecimal() and value == "":  # `{m: 4,096}` is valid YAML, in which m is 4
            raise Refusal(f"{quoted(key)} stands alone after a comma; write numbers with digits alone", line)
    places = places_of_fields([key for key, _ in pairs], line, notes)
    cells = {field: pairs[place][1] for field, place in places.items()}
    for field, value in cells.items():
        if not isinstance(value, str):
            raise Refusal(f"{field} is a list or a mapping; give it one value in each problem", line)
    return cells


def _json_trees(text: str) -> list[Any]:
    """The text's JSON values; none if the first is not JSON. It may be YAML, with comments and last commas."""
    lines = _lines_of_objects(text)

    def mapping(pairs: list[tuple[str, Any]]) -> _Mapping:
        return _Mapping(next(lines), [(key, _as_text(value)) for key, value in pairs])

    decoder = json.JSONDecoder(object_pairs_hook=mapping, parse_int=str, parse_float=str, parse_constant=str)
    trees, end = list[Any](), 0
    try:
        while (following := _VISIBLE.search(text, end)) and (trees or following[0] in "[{"):
            tree, end = decoder.raw_decode(text, following.start())
            trees.append(_as_text(tree))
    except json.JSONDecodeError as error:
        if trees:
            raise Refusal(f"this is not JSON ({error.msg}); correct or remove it", error.lineno) from None
    return trees


def _as_text(value: Any) -> Any:
    if isinstance(value, list):
        return [_as_text(item) for item in value]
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


def _yaml_trees(text: str) -> list[Any]:
    """The text's YAML documents. PyYAML only composes nodes here, and constructs no object."""
    import yaml  # only this format needs it

    loader, depth, budget = getattr(yaml, "CBaseLoader", yaml.BaseLoader), 0, _FREE_NODES
    mappings: dict[Any, _Mapping] = {}  # an alias gives the same mapping as its anchor

    def tree(node: Any) -> Any:
        nonlocal budget
        line, budget = node.start_mark.line + 1, budget - 1
        if budget < 0:
            raise Refusal("an alias of this expands the file too far; write the problems out", line)
        if not _PLAIN_TAG.fullmatch(node.tag):
            raise Refusal(f"tag {quoted(node.tag.rpartition('2002:')[2])} is not plain data; remove it", line)
        if not isinstance(node, yaml.MappingNode):
            return node.value if isinstance(node, yaml.ScalarNode) else [*map(tree, node.value)]
        return mappings.setdefault(node, _merged([(tree(key), tree(value)) for key, value in node.value], line))

    try:
        for event in yaml.parse(text, loader):  # first, as deep nesting would overflow the C composer's stack
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            budget += _NODES_PER_EVENT
            if depth > _DEEPEST:
                raise RecursionError
        return [*map(tree, yaml.compose_all(text, loader))]
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        begun = f" in what begins on line {error.context_mark.line + 1}" if error.context_mark else ""
        cure = "check the brackets, commas, quotes and indentation"
        raise Refusal(f"this is not YAML or JSON ({error.problem!r}{begun}); {cure}", mark and mark.line + 1) from None
    except yaml.YAMLError:
        raise Refusal("holds a control character, which YAML forbids; save it as plain text") from None


def _merged(pairs: list[tuple[Any, Any]], line: int) -> _Mapping:
    """A mapping with its `<<` merges applied. Its own keys win."""
    if not all(isinstance(key, str) for key, _ in pairs):
        raise Refusal("a list or a mapping stands in place of a key; check the brackets and colons", line)
    own = [pair for pair in pairs if pair[0] != "<<"]
    for merged in (value for key, value in pairs if key == "<<"):
        for source in merged if isinstance(merged, list) else [merged]:
            if not isinstance(source, _Mapping):
                raise Refusal("<< merges what is no mapping; give it the alias of one", line)
            source.is_merged = True
            taken = {field_named(key) or key for key, _ in own}
            own += [(key, value) for key, value in source.pairs if (field_named(key) or key) not in taken]
    return _Mapping(line, own)
