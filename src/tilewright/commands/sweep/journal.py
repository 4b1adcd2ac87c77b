"""Append to a results file that other processes append to as well, and that a kill may have cut short."""

from __future__ import annotations

import codecs
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO, NamedTuple

from filelock import FileLock

from tilewright.commands.sweep.results import Header, ResultsError, Row, position_of, read_results
from tilewright.shapes.reader import MAX_ROWS
from tilewright.storage.files import write_whole
from tilewright.storage.record import MALFORMED

_WAITING, _PASSED, _FAILED = range(3)
_IN_WORDS = {"changes": "choice of --dtype, --layout, --backend and scales", "calibration": "calibration record"}
_IN_WORDS |= {"kernels": "kernel generation"}
_ROW_START = b'{"index":'


class Line(NamedTuple):
    position: int
    text: str
    has_failures: bool

    @staticmethod
    def of(row: Row) -> Line:
        return Line(row.position, row.to_line(), bool(row.failures))


class Journal:
    """Before each write it reads what others have added, under a lock. So no row is ever there twice."""

    def __init__(self, path: Path, header: Header) -> None:
        self._path, self._lock = path, FileLock(f"{os.path.realpath(path)}.lock")
        self._done, self._read, self._lines = bytearray(MAX_ROWS), 0, 0
        if os.path.exists(path) and not os.path.isfile(path):
            raise ResultsError(path, "is not a file; name one")
        try:
            os.stat(os.path.dirname(self._lock.lock_file))  # or the lock would make a folder of a typing error
            with self._lock:
                if not path.exists() or not path.stat().st_size:
                    write_whole(path, header.to_line())
                self._check(header)
                self.append(())
        except OSError as error:
            cure = "name a file in a folder that you can write to"
            raise ResultsError(path, f"cannot be written ({error.strerror}); {cure}") from None

    def __contains__(self, position: int) -> bool:
        return self._done[position] != _WAITING

    def count_below(self, end: int) -> int:
        return end - self._done.count(_WAITING, 0, end)

    def failures_below(self, end: int) -> int:
        return self._done.count(_FAILED, 0, end)

    def append(self, lines: Iterable[Line]) -> None:
        try:
            with self._lock, self._path.open("r+b") as file:
                self._catch_up(file)
                for line in lines:
                    if line.position not in self:
                        file.write(line.text.encode())
                        self._done[line.position] = _FAILED if line.has_failures else _PASSED
                        self._lines += 1
                self._read = file.tell()
        except OSError as error:
            cure = "its rows are kept, and the same command continues once that is mended"
            raise ResultsError(self._path, f"cannot be written ({error.strerror}); {cure}") from None

    def _check(self, header: Header) -> None:
        cure = "name another file, or delete this one to begin again"
        try:
            found, _ = read_results(self._path)
        except ResultsError:
            raise ResultsError(self._path, f"is not a sweep that this release can continue; {cure}") from None
        with self._path.open("rb") as file:
            if file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
                raise ResultsError(self._path, "is in UTF-16, and rows are added in UTF-8; save it as that")
        then, now = found.identity, header.identity
        if other := next((name for name in now if then.get(name) != now[name]), None):
            difference = f"its {_IN_WORDS.get(other, other)} is {then.get(other)!r}, not {now[other]!r}"
            raise ResultsError(self._path, f"holds another sweep: {difference}; {cure}")

    def _catch_up(self, file: BinaryIO) -> None:
        """It leaves the file at its end, which is the end of a line."""
        file.seek(self._read)
        for line in iter(file.readline, b""):
            try:
                if line.strip() and "format" not in (found := json.loads(line)):
                    self._done[position_of(found)] = _FAILED if found.get("failures") else _PASSED
            except MALFORMED:
                if not _is_cut_row(line):
                    cure = "remove it, or save the file with a line feed after each row"
                    raise ResultsError(self._path, f"this is not a sweep's row; {cure}", self._lines + 1) from None
                file.truncate(file.seek(-len(line), os.SEEK_CUR))  # its writer was killed
                return
            self._lines += 1
            if not line.endswith(b"\n"):
                file.write(b"\n")


def _is_cut_row(line: bytes) -> bool:
    """Whether it is the start of one row, as a kill or a full disk leaves it. Nothing else may be removed."""
    start = line.rstrip(b"\0")[: len(_ROW_START)]  # after a crash of the machine, a file may end in zeros
    return not line.endswith(b"\n") and _ROW_START.startswith(start) and line.count(_ROW_START) <= 1
