"""YAML. Only PyYAML's parser runs: it constructs no object, and its events can be counted as they come."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import yaml

from tilewright.shapes.errors import Refusal, quoted
from tilewright.shapes.fields import Row, field_named
from tilewright.shapes.trees import Record, tree_rows

_DEEPEST = 32
_FREE_ALIASED_NODES = 100_000
_ALIASED_NODES_PER_WRITTEN = 100
_PLAIN_TAGS = {
    None,
    "!",
    *(f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null", "seq", "map")),
}


def yaml_rows(text: str) -> Iterator[Row]:
    events = yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    builder = _Builder(events)
    try:
        for event in events:
            if isinstance(event, yaml.SequenceStartEvent):  # the outermost list is never held whole
                _check_tag(event)
                for start in builder.children():
                    yield from tree_rows([builder.tree(start)], _line(start))
            elif isinstance(event, yaml.NodeEvent):
                yield from tree_rows(builder.tree(event), _line(event))
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        begun = f" in what begins on line {error.context_mark.line + 1}" if error.context_mark else ""
        cure = "check the brackets, commas, quotes and indentation"
        raise Refusal(f"this is not YAML or JSON ({error.problem!r}{begun}); {cure}", mark and mark.line + 1) from None
    except yaml.YAMLError:
        raise Refusal("holds a control character, which YAML forbids; save it as plain text") from None


class _Builder:
    def __init__(self, events: Iterator[Any]) -> None:
        self._events = events
        self._anchors: dict[str, tuple[Any, int]] = {}
        self._written = self._aliased = 0

    def children(self) -> Iterator[Any]:
        """The first event of each member of the open collection."""
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def tree(self, event: Any, depth: int = 0) -> Any:
        if isinstance(event, yaml.AliasEvent):
            return self._follow(event)
        if depth > _DEEPEST:
            raise Refusal(f"this nests more than {_DEEPEST} deep; write a flat list of problems", _line(event))
        _check_tag(event)
        nodes_before = self._written + self._aliased
        self._written += 1
        if isinstance(event, yaml.ScalarEvent):
            tree = event.value
        else:
            tree = [self.tree(child, depth + 1) for child in self.children()]
            if isinstance(event, yaml.MappingStartEvent):
                tree = _record(tree, _line(event))
        if event.anchor:
            self._anchors[event.anchor] = tree, self._written + self._aliased - nodes_before
        return tree

    def _follow(self, alias: Any) -> Any:
        name = quoted(alias.anchor)
        if alias.anchor not in self._anchors:
            raise Refusal(f"alias {name} has no finished anchor above it; write the value out", _line(alias))
        tree, nodes = self._anchors[alias.anchor]
        self._written += 1
        self._aliased += nodes
        if self._aliased > _FREE_ALIASED_NODES + _ALIASED_NODES_PER_WRITTEN * self._written:
            raise Refusal(f"alias {name} expands the file too far; write the problems out", _line(alias))
        return tree


def _record(members: list[Any], line: int) -> Record:
    """A mapping's own keys come before those that it merges with `<<`."""
    pairs = [(key, value) for key, value in zip(members[::2], members[1::2], strict=True) if isinstance(key, str)]
    own = [pair for pair in pairs if pair[0] != "<<"]
    for merged in (value for key, value in pairs if key == "<<"):
        for source in merged if isinstance(merged, list) else [merged]:
            if not isinstance(source, Record):
                raise Refusal("<< merges what is no mapping; give it the alias of one", line)
            taken = {field_named(key) or key for key, _ in own}
            own += [(key, value) for key, value in source.pairs if (field_named(key) or key) not in taken]
    return Record(line, own)


def _check_tag(event: Any) -> None:
    if event.tag not in _PLAIN_TAGS:
        tag = quoted(event.tag.replace("tag:yaml.org,2002:", "!!"))
        raise Refusal(f"tag {tag} is not plain data; remove it", _line(event))


def _line(event: Any) -> int:
    return event.start_mark.line + 1
