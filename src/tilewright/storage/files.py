"""Read text as people save it, and write files without losing what was there.

Every writer first asks `obstacle_to_writing`, and then uses `write_whole` or, if it saves as it goes, a `RunOutput`.
"""

from __future__ import annotations

import codecs
import contextlib
import errno
import itertools
import os
import re
import secrets
import shutil
import stat
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, TextIO

UNFINISHED = ".unfinished"
DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
_HEAD_BYTES = 4096


def open_text(path: str | os.PathLike[str]) -> TextIO:
    """Open a file in UTF-8 or UTF-16. Every word that we read is ASCII, so another can spoil only what we ignore."""
    is_utf16 = False
    if os.path.isfile(path):  # a pipe cannot be read twice
        with open(path, "rb") as file:
            is_utf16 = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    return open(path, encoding="utf-16" if is_utf16 else "utf-8-sig", errors="replace")


class FileKind(NamedTuple):
    """What a writer makes, and so what it may replace."""

    name: str
    matches: Callable[[Path], bool]

    @staticmethod
    def starting_with(name: str, pattern: bytes) -> FileKind:
        def matches(path: Path) -> bool:
            with path.open("rb") as file:
                return re.match(pattern, file.read(_HEAD_BYTES), re.DOTALL) is not None

        return FileKind(name, matches)

    @staticmethod
    def of_json(name: str, format_name: str, version: int) -> FileKind:
        pattern = rf'\s*\{{\s*"format":\s*"{format_name}",\s*"version":\s*{version}\b'
        return FileKind.starting_with(name, pattern.encode())


def obstacle_to_writing(path: Path, kind: FileKind | None) -> str | None:
    """Why `path` must not be written, and the cure; None if it may. With no `kind`, any file may be replaced."""
    try:
        with contextlib.suppress(FileNotFoundError):
            mode = path.stat().st_mode
            if stat.S_ISDIR(mode):
                return "is a folder; name a file"
            if not stat.S_ISREG(mode):
                return None  # to open and close a pipe would end its reader
            path.open("r+b").close()  # renaming would get round a file's own permissions
        with _draft_beside(path) as draft:
            draft.touch()
        if kind and has_content(path) and not kind.matches(path):
            return f"would overwrite a file that is not {kind.name}; name another, or delete it first"
    except OSError as error:
        return f"cannot be written ({error.strerror}); name a file in a folder you can write to"
    return None


def has_content(path: Path) -> bool:
    return os.path.isfile(path) and os.path.getsize(path) > 0


def write_whole(path: Path, content: str | bytes) -> None:
    """Replace the file in one step, so that a failure or a kill leaves the old one. Of many writers, the last wins."""
    data = content.encode() if isinstance(content, str) else content
    try:
        if _is_stream(path):
            path.write_bytes(data)
            return
        with _draft_beside(path) as draft:
            with draft.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())  # or a crash of the machine could keep the new name and not the data
            put_in_place(draft, path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None


def put_in_place(draft: Path, path: Path) -> None:
    """Rename `draft` to `path`. A symbolic link stays one, and a file that was there keeps its permissions."""
    with contextlib.suppress(OSError):  # there is none, or its file system has no permissions
        shutil.copymode(path, draft)
    os.replace(draft, os.path.realpath(path))


class RunOutput:
    """A file that a run saves as it goes, without costing the user an earlier run's.

    If the file has content, saves go to a new one, `FILE.partial`, which takes its place only if the run is complete.
    """

    def __init__(self, path: Path | None, content: Callable[[], str | bytes], tell: Callable[[str], None]) -> None:
        self.is_complete = False
        self._path, self._content, self._tell = path, content, tell
        self._saved_to: Path | None = None

    def __enter__(self) -> RunOutput:
        return self

    def save(self) -> None:
        if self._path is not None:
            must_wait = has_content(self._path) and not self.is_complete
            target = self._saved_to or (_unused_partial(self._path) if must_wait else self._path)
            if not _is_stream(target):
                write_whole(target, self._content())
            self._saved_to = target

    def __exit__(self, *_: object) -> None:
        if self._path is None or self._saved_to is None:
            return
        if self._saved_to == self._path:
            if _is_stream(self._path):  # it cannot be rewritten, so it gets only the last state
                write_whole(self._path, self._content())
        elif self.is_complete:
            put_in_place(self._saved_to, self._path)
        else:
            kept, partial = str(self._path), str(self._saved_to)
            self._tell(f"this run is incomplete, so {kept!r} stays as it was, and the new results are in {partial!r}")


def _is_stream(path: Path) -> bool:
    """Whether the path is a pipe or a device, which must not be replaced."""
    return os.path.exists(path) and not os.path.isfile(path)


def _unused_partial(path: Path) -> Path:
    names = (f"{os.path.realpath(path)}.partial{number if number > 1 else ''}" for number in itertools.count(1))
    return Path(next(name for name in names if not os.path.lexists(name)))


@contextlib.contextmanager
def _draft_beside(path: Path) -> Iterator[Path]:
    draft = Path(os.path.realpath(path)).with_name(f".{secrets.token_hex(8)}{UNFINISHED}")
    try:
        yield draft
    finally:
        draft.unlink(missing_ok=True)
