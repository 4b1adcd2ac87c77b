"""The cache of all that a call prepares: its checks' results, its plans and its bound launches.

Each thread has its own, as a launch's parameters are patched in place on every call.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from tilewright.spec.quantized import Quantized, tensors_of

MOST_ENTRIES = 4096


class _OwnThread(threading.local):
    def __init__(self) -> None:
        self.entries: dict[Any, Any] = {}
        self.repeats: dict[Any, Any] = {}
        """These have a key for each exact shape and are cheap to make again, so they must not push out any plan."""


own = _OwnThread()


def recall(key: Any) -> Any:
    return own.entries.get(key)


def remember(key: Any, value: Any, entries: dict[Any, Any] | None = None) -> Any:
    """Returns `value`. In a full cache it takes the place of the oldest entry."""
    entries = own.entries if entries is None else entries
    entries[key] = value
    if len(entries) > MOST_ENTRIES:
        del entries[next(iter(entries))]
    return value


@contextlib.contextmanager
def set_aside() -> Iterator[None]:
    """A block in which this thread has an empty cache, which is then dropped."""
    entries, own.entries = own.entries, {}
    try:
        yield
    finally:
        own.entries = entries


def forget() -> None:
    own.entries.clear()
    own.repeats.clear()


def layout_of(tensor: Any) -> tuple[Any, ...] | None:
    """All that checks, plans and launches may depend on in a tensor, or in a `Quantized`."""
    if tensor is None:
        return None
    if type(tensor) is Quantized:
        return tensor.format, tensor.transposed, *map(layout_of, tensors_of(tensor))
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.data_ptr() % 16
