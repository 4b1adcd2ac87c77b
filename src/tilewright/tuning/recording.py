"""`tw.record_shapes`."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Iterator
from pathlib import Path

from tilewright.files import obstacle_to_writing
from tilewright.ops import observing
from tilewright.records import store
from tilewright.shapes.writer import SUFFIXES, write_shapes


@contextlib.contextmanager
def record_shapes(path: str | os.PathLike[str]) -> Iterator[None]:
    """Write the block's calls of tilewright to a shape file, for `tilewright tune --shapes`.

    It sees all threads, so the backward pass too, and compiled code; but not the replay of a CUDA graph. Calls that one
    record would serve make one row. The file is replaced as the block ends, also by an error. If there was no call,
    it stays as it is, with a warning.

    Args:
        path: Its suffix gives the format: `.csv`, `.tsv`, `.json`, `.jsonl` or `.yaml`.
    """
    target, owner = _checked(path), object()
    observing.logs[owner] = {}
    store.plan_afresh()  # or calls that were prepared before would pass unseen
    try:
        yield
    finally:
        if shapes := list(observing.logs.pop(owner).values()):
            write_shapes(target, shapes)
    if not shapes:
        cure = "torch's own products are not seen, so run the model through tw.matmul or tw.linear"
        warnings.warn(f"{str(path)!r} was not written, as the block made no call of tilewright; {cure}", stacklevel=3)


def _checked(path: object) -> Path:
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"path={path!r} is not a path; pass a file's name, such as 'shapes.csv'")
    target = Path(path).absolute()
    if target.suffix.lower() not in SUFFIXES:
        raise ValueError(f"path={str(path)!r} names no format; end it in one of {', '.join(SUFFIXES)}")
    if obstacle := obstacle_to_writing(target):
        raise ValueError(f"path={str(path)!r} {obstacle}")
    return target
