"""Read text as people save it, and write a file so that a reader, or a kill, never meets half of it."""

from __future__ import annotations

import codecs
import os
import secrets
from pathlib import Path
from typing import TextIO

UNFINISHED = ".unfinished"


def open_text(path: str | os.PathLike[str]) -> TextIO:
    """Every word that we read is ASCII, so an encoding other than UTF-8 or UTF-16 can spoil only what we ignore."""
    is_utf16 = False
    if os.path.isfile(path):  # a pipe cannot be read twice
        with open(path, "rb") as file:
            is_utf16 = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    return open(path, encoding="utf-16" if is_utf16 else "utf-8-sig", errors="replace")


def write_whole(path: Path, text: str) -> None:
    """Of many writers, the last one wins."""
    if path.exists() and not path.is_file():  # a pipe or a terminal, which must not be replaced
        path.write_text(text, encoding="utf-8", newline="")
        return
    path = Path(os.path.realpath(path))
    draft = path.with_name(f".{secrets.token_hex(8)}{UNFINISHED}")
    try:
        draft.write_text(text, encoding="utf-8", newline="")
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def obstacle_to_writing(path: Path) -> str | None:
    """Why `path` cannot be written, and the cure; None if it can. Nothing is changed."""
    if os.path.isdir(path):
        return "is a folder; name a file"
    existed = os.path.lexists(path)
    try:
        path.open("a").close()
    except OSError as error:
        return f"cannot be written ({error.strerror}); name a file in a folder you can write to"
    if not existed:
        path.unlink(missing_ok=True)
    return None
