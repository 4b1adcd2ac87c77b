"""Write a file so that a reader, or a kill, never meets half of it."""

from __future__ import annotations

import os
import secrets
from pathlib import Path

UNFINISHED = ".unfinished"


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
