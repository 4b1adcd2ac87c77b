"""`tw.record_shapes`."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch.distributed as dist

from tilewright.ops import programs
from tilewright.shapes import Shape, read_shapes
from tilewright.shapes.files import RECORDING, SUFFIXES, text_of
from tilewright.storage import store
from tilewright.storage.files import RunOutput, has_content, obstacle_to_writing


@contextlib.contextmanager
def record_shapes(path: str | os.PathLike[str]) -> Iterator[None]:
    """Write the block's calls of tilewright to a shape file, for `tilewright tune --shapes`.

    It sees all threads, so the backward pass too, and compiled code; but not the replay of a CUDA graph. Calls that one
    record would serve make one row. The file is written as the block ends. It replaces an earlier recording, unless
    the block raised: the new rows then go to `path` + `.partial`, with a warning. A block with no call writes nothing.
    Ranks that record at the same time may share a path, which then gets the rows of all.

    Args:
        path: Its suffix gives the format: `.csv`, `.tsv`, `.json`, `.jsonl` or `.yaml`.

    Raises:
        ValueError: Before the block runs, if `path` cannot be written or holds anything but a recording.
    """
    target, owner = _checked(path), object()
    earlier, is_complete = _stamp(target), False
    programs.shape_logs[owner] = {}
    store.plan_afresh()  # or calls that were prepared before would pass unseen
    try:
        yield
        is_complete = True
    finally:
        if shapes := list(programs.shape_logs.pop(owner).values()):
            _save(target, shapes, earlier, is_complete)
    if not shapes:
        cure = "torch's own products are not seen, so run the model through tw.matmul or tw.linear"
        warnings.warn(f"{str(path)!r} was not written, as the block made no call of tilewright; {cure}", stacklevel=3)


def _save(path: Path, shapes: list[Shape], earlier: tuple[int, int] | None, is_complete: bool) -> None:
    with _one_rank_at_a_time(path):
        if _stamp(path) not in (None, earlier):  # another rank has written it since this block began
            shapes = list(dict.fromkeys(shape._replace(line=0) for shape in (*read_shapes(path), *shapes)))
        with RunOutput(path, lambda: text_of(shapes, path.suffix), warnings.warn) as output:
            output.is_complete = is_complete
            output.save()


def _stamp(path: Path) -> tuple[int, int] | None:
    """A value that changes whenever the file is written."""
    return (path.stat().st_ino, path.stat().st_mtime_ns) if has_content(path) else None


def _one_rank_at_a_time(path: Path) -> contextlib.AbstractContextManager[Any]:
    if not (dist.is_available() and dist.is_initialized()):
        return contextlib.nullcontext()
    from filelock import FileLock  # it is slow to import

    return FileLock(f"{os.path.realpath(path)}.lock")


def _checked(path: object) -> Path:
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"path={path!r} is not a path; pass a file's name, such as 'shapes.csv'")
    target = Path(path).absolute()
    if target.suffix.lower() not in SUFFIXES:
        raise ValueError(f"path={str(path)!r} names no format; end it in one of {', '.join(SUFFIXES)}")
    if (obstacle := obstacle_to_writing(target, None)) is None:  # the lock needs a folder that can be written
        with _one_rank_at_a_time(target):
            obstacle = obstacle_to_writing(target, RECORDING)
    if obstacle:
        raise ValueError(f"path={str(path)!r} {obstacle}")
    return target
