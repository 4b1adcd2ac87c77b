"""How a shape file is refused."""

from __future__ import annotations

import os

_LONGEST_QUOTE = 40


class ShapeFileError(ValueError):
    """The message is one line. It names the file and, if one is to blame, the line, and gives the cure."""

    def __init__(self, path: str | os.PathLike[str], message: str, line: int | None = None) -> None:
        super().__init__(f"{os.fspath(path)!r}{f', line {line}:' if line else ''} {message}")


class Refusal(Exception):
    """Raised by code that does not know the file's name."""

    def __init__(self, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.line = line


def quoted(text: str) -> str:
    """Short, and with nothing that a terminal would act on."""
    return repr(text[:_LONGEST_QUOTE]) + "..." * (len(text) > _LONGEST_QUOTE)
