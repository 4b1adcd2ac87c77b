"""Where ranks leave each other a word for each call. It is on the host, and uses none of the group's collectives."""

from __future__ import annotations

import contextlib
import mmap
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch.distributed import Store

SLOTS = 4096
"""A shared mailbox keeps each rank's last so many posts."""
SHARED_FOLDER = "/dev/shm"
_WORD_BYTES = 8
_ALARM_BYTES = 2048
_LAP_BITS = 8
POST_BITS = 8 * _WORD_BYTES - _LAP_BITS


class SharedMailbox:
    """For ranks on one host. Each word has one writer, and a post is one word, so nothing needs a lock.

    It holds rows with a word for each rank: `SLOTS` of posts, and one of alarms. The alarms' texts follow.
    """

    def __init__(self, path: str, rank: int, ranks: int) -> None:
        with open(path, "r+b") as file:
            memory = memoryview(mmap.mmap(file.fileno(), 0))
        self._rank, self._ranks = rank, ranks
        self._posts = memory[: SLOTS * ranks * _WORD_BYTES].cast("Q")
        self._alarms = memory[self._posts.nbytes :][: ranks * _WORD_BYTES].cast("Q")
        self._texts = memory[self._posts.nbytes + self._alarms.nbytes :]

    @staticmethod
    def create(path: str, ranks: int) -> None:
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(bytes(ranks * ((SLOTS + 1) * _WORD_BYTES + _ALARM_BYTES)))

    def post(self, step: int, word: int) -> None:
        self._posts[step % SLOTS * self._ranks + self._rank] = word << _LAP_BITS | _lap(step)

    def read(self, step: int, each: bool = True) -> list[int | None]:
        """None for the ranks that have not come so far."""
        start, lap, mask = step % SLOTS * self._ranks, _lap(step), (1 << _LAP_BITS) - 1
        return [word >> _LAP_BITS if word & mask == lap else None for word in self._posts[start : start + self._ranks]]

    def sound_alarm(self, step: int, text: str) -> None:
        start = self._rank * _ALARM_BYTES
        self._texts[start : start + _ALARM_BYTES] = text.encode()[:_ALARM_BYTES].ljust(_ALARM_BYTES)
        self._alarms[self._rank] = step

    def alarm(self, step: int) -> str | None:
        """Why a rank gave up, at this step or before it."""
        if not any(self._alarms):
            return None
        first, rank = min((since, rank) for rank, since in enumerate(self._alarms) if since)
        text = self._texts[rank * _ALARM_BYTES :][:_ALARM_BYTES]
        return bytes(text).decode(errors="replace").rstrip() if first <= step else None


def _lap(step: int) -> int:
    return (step // SLOTS + 1) % (1 << _LAP_BITS)


class StoreMailbox:
    """For ranks anywhere. Every post must be awaited, as the last but one is deleted."""

    def __init__(self, store: Store, prefix: str, rank: int, ranks: int) -> None:
        self._store, self._prefix, self._rank, self._ranks = store, prefix, rank, ranks

    def post(self, step: int, word: int) -> None:
        self._store.set(f"{self._prefix}/post/{step}/{self._rank}", str(word))
        self._store.delete_key(f"{self._prefix}/post/{step - 2}/{self._rank}")

    def read(self, step: int, each: bool = True) -> list[int | None]:
        keys = [f"{self._prefix}/post/{step}/{rank}" for rank in range(self._ranks)]
        return [None if value is None else int(value) for value in read_keys(self._store, keys, each)]

    def sound_alarm(self, step: int, text: str) -> None:
        with contextlib.suppress(RuntimeError):  # the store's own process may be the one that is gone
            self._store.compare_set(f"{self._prefix}/alarm", "", f"{step} {text}")

    def alarm(self, step: int) -> str | None:
        if not self._store.check([f"{self._prefix}/alarm"]):
            return None
        first, text = self._store.get(f"{self._prefix}/alarm").decode().split(" ", 1)
        return text if int(first) <= step else None


Mailbox = SharedMailbox | StoreMailbox


def read_keys(store: Store, keys: list[str], each: bool) -> Sequence[bytes | None]:
    """It does not wait. While any key is missing all are None, unless `each` is worth a request for every key."""
    if store.check(keys):
        return store.multi_get(keys)
    return [store.get(key) if each and store.check([key]) else None for key in keys]
