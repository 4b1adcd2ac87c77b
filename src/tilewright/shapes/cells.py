"""Read one cell of a shape file, and report what is wrong with a file or was not read.

The message of a cell's ValueError follows the field and its value, and gives the cure.
"""

from __future__ import annotations

import functools
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping
from decimal import Decimal
from typing import TypeVar

from tilewright.spec.problem import MAX_DIMENSION

_LONGEST_QUOTE = 40
_LONGEST_LIST = 500

NO_FIELD = "ignored, as no field has such a name: {}; rename any that is meant as a field"
NO_PROBLEM = "not read as problems: {}; write any that is one like the others, or put # before it"
T = TypeVar("T")

_NOT_A_WORD = re.compile(r"[\s_\-'\"\ufeff]")
_AMBIGUOUS = re.compile(r"[1-9]\d{0,2}(\.\d{3}|,000)")
_SCIENTIFIC = re.compile(r"\d[.,](\d+)E\+(\d\d)")
_CUT_OFF = re.compile(r"0\d\d")
_IN_THOUSANDS = re.compile(r"[1-9]\d{0,2}(?P<mark>[,.\s'’_])\d{3}((?P=mark)\d{3}){0,3}((?!(?P=mark))[.,]0+)?")
_DECIMAL = re.compile(r"[+-]?\d{1,20}([.,]\d{0,20})?([eE][+-]?\d{1,2})?")


class ShapeFileError(ValueError):
    """A shape file cannot be used. The message is one line, with the file, any line at fault, and the cure."""

    def __init__(self, path: str | os.PathLike[str], message: str, line: int | None = None) -> None:
        super().__init__(f"{os.fspath(path)!r}{f', line {line}:' if line else ''} {message}")


class Refusal(Exception):
    """A fault in a shape file, raised by code that does not know the file's name."""

    def __init__(self, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.line = line


class Notes:
    """The parts of a file that were not read as they stand, gathered into one sentence for each reason."""

    def __init__(self) -> None:
        self._parts: dict[str, dict[str, int]] = {}

    def add(self, sentence: str, part: str, line: int) -> None:
        """Note a part under a reason. `sentence` has `{}` where its parts go."""
        parts, part = self._parts.setdefault(sentence, {}), quoted(part.strip())
        if part not in parts and "more" not in parts:
            parts[part if sum(map(len, parts)) < _LONGEST_LIST else "more"] = line

    def __iter__(self) -> Iterator[str]:
        for sentence, parts in self._parts.items():
            lines = {line: [part for part in parts if parts[part] == line] for line in sorted(parts.values())}
            yield sentence.format(", ".join(f"{', '.join(each)} (line {line})" for line, each in lines.items()))


def quoted(text: str) -> str:
    """Text from a file as a message quotes it: short, and with nothing that a terminal would act on."""
    return repr(text[:_LONGEST_QUOTE]) + "..." * (len(text) > _LONGEST_QUOTE)


@functools.lru_cache(maxsize=256)
def folded(text: str) -> str:
    """What is left of a name without its letter case, spaces, quotes, hyphens and underscores."""
    return _NOT_A_WORD.sub("", text).lower()


def count(text: str, most: int = MAX_DIMENSION) -> int:
    is_plain = text.isdecimal() and len(text) < 20 and text[0] != "0"
    value = int(text) if is_plain else _whole_number(text.strip().strip("'\"").strip())
    if not 1 <= value <= most:
        raise ValueError(f"is out of range; write 1 to {most}")
    return value


def _whole_number(text: str) -> int:
    if _AMBIGUOUS.fullmatch(text):
        raise ValueError("could have decimals or thousands; write the digits alone, such as 4096")
    if _CUT_OFF.fullmatch(text):
        raise ValueError("looks like the end of a number that a comma has cut; write the digits alone, such as 4096")
    if (scientific := _SCIENTIFIC.fullmatch(text)) and len(scientific[1]) < int(scientific[2]):
        raise ValueError("may have been rounded by a spreadsheet; write all the digits, such as 4096")
    if thousands := _IN_THOUSANDS.fullmatch(text):
        text = text.replace(thousands["mark"], "")
    if _DECIMAL.fullmatch(text) and (value := Decimal(text.replace(",", "."))) == int(value):
        return int(value)
    raise ValueError("is not a whole number; write one such as 4096")


def number(text: str, accepts: Callable[[float], bool] = math.isfinite, cure: str = "write one such as 1.5") -> float:
    """Read a number, which may have a decimal comma."""
    text = text.strip().strip("'\"").strip()
    if not _DECIMAL.fullmatch(text):
        raise ValueError(f"is not a number; {cure}")
    if not accepts(value := float(text.replace(",", "."))):
        raise ValueError(f"is out of range; {cure}")
    return value


def choice(spellings: Mapping[T, str], cure: str = "") -> Callable[[str], T]:
    """A reader of the keys of `spellings`, each of which may also be written as any word of its value."""
    meanings = {folded(word): key for key, words in spellings.items() for word in (str(key), *words.split())}
    cure = cure or f"use one of {', '.join(map(str, spellings))}"

    def read(text: str) -> T:
        if (word := folded(text)) not in meanings:
            raise ValueError(f"is unknown; {cure}")
        return meanings[word]

    return read
