"""How a shape file is refused, and how what was not read is reported."""

from __future__ import annotations

import os
from collections.abc import Iterator

_LONGEST_QUOTE = 40
_LONGEST_LIST = 500

NO_FIELD = "ignored, as no field has such a name: {}; rename any that is meant as a field"
NO_PROBLEM = "not read as problems: {}; write any that is one like the others, or put # before it"


class ShapeFileError(ValueError):
    """The message is one line. It names the file and, if one is to blame, the line, and gives the cure."""

    def __init__(self, path: str | os.PathLike[str], message: str, line: int | None = None) -> None:
        super().__init__(f"{os.fspath(path)!r}{f', line {line}:' if line else ''} {message}")


class Refusal(Exception):
    """Raised by code that does not know the file's name."""

    def __init__(self, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.line = line


class Notes:
    """The parts of a file that were not read as they stand, gathered into one sentence for each reason."""

    def __init__(self) -> None:
        self._parts: dict[str, dict[str, int]] = {}

    def add(self, sentence: str, part: str, line: int) -> None:
        """`sentence` has `{}` where its parts go."""
        parts, part = self._parts.setdefault(sentence, {}), quoted(part.strip())
        if part not in parts and "more" not in parts:
            parts[part if sum(map(len, parts)) < _LONGEST_LIST else "more"] = line

    def __iter__(self) -> Iterator[str]:
        for sentence, parts in self._parts.items():
            lines = {line: [part for part in parts if parts[part] == line] for line in sorted(parts.values())}
            yield sentence.format(", ".join(f"{', '.join(each)} (line {line})" for line, each in lines.items()))


def quoted(text: str) -> str:
    """Short, and with nothing that a terminal would act on."""
    return repr(text[:_LONGEST_QUOTE]) + "..." * (len(text) > _LONGEST_QUOTE)
