"""How the ranks of a group keep in step on the host.

Each call is a numbered step, at which every rank posts a digest of its call's key, and a small payload. Ranks that all
wait for each other's posts raise together if the digests differ, and are still in step. Otherwise a failure leaves them
out of step, so it sounds an alarm, and every later call raises. Posts go to a mailbox on the host, and use none of the
group's collectives.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import mmap
import os
import secrets
import time
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

if TYPE_CHECKING:
    from torch.distributed import Store

DIGEST_BITS = 40
OPERATION = "the operation"
_REFUSAL = "refusal"
SLOTS = 4096
"""A shared mailbox keeps each rank's last so many posts."""
SHARED_FOLDER = "/dev/shm"
_WORD_BYTES = 8
_ALARM_BYTES = 2048
_PHASE_BITS = 8
POST_BITS = 8 * _WORD_BYTES - _PHASE_BITS
MAX_PAYLOAD = 0x7FFF
_WENT_ON = MAX_PAYLOAD + 1
"""Marks the post of a rank that did not wait."""
_DIGEST_SHIFT = POST_BITS - DIGEST_BITS
_LEAD = SLOTS // 4
_SPIN_S, _LONGEST_NAP_S = 300e-6, 5e-3
_LAST_STEP = 2**63
_CURE = "to go on with this group, call tw.distributed.configure on every rank"

Value = TypeVar("Value")


class CallKey:
    """What all ranks must have in common at one step, by the names that an error gives them, and a digest of it."""

    def __init__(self, values: dict[str, str]) -> None:
        self.values = values
        self.digest = int.from_bytes(
            hashlib.blake2b(repr(values).encode(), digest_size=DIGEST_BITS // 8).digest(), "big"
        )

    @classmethod
    def refusing(cls, error: Exception) -> CallKey:
        """The key of a rank that cannot make its call."""
        return cls({_REFUSAL: str(error) or type(error).__name__})


def name_ranks(ranks: Iterable[int]) -> str:
    *others, last = map(str, ranks)
    return f"ranks {', '.join(others)} and {last}" if others else f"rank {last}"


def by_value(values: Sequence[str | None]) -> list[tuple[str, str]]:
    """Each value, with the ranks that hold it."""
    distinct = dict.fromkeys(value for value in values if value is not None)
    return [(value, name_ranks(rank for rank, held in enumerate(values) if held == value)) for value in distinct]


def describe_differences(keys: Sequence[dict[str, str]]) -> str:
    """Say where the ranks' calls differ, given the values of each one's key."""
    if refusals := by_value([values.get(_REFUSAL) for values in keys]):
        return "; ".join(f"{ranks} could not make the call: {reason}" for reason, ranks in refusals)
    differences = []
    for name in keys[0]:
        found = by_value([values.get(name) for values in keys])
        if len(found) > 1:
            differences.append(f"{name} is " + " but ".join(f"{value} on {ranks}" for value, ranks in found))
            if name == OPERATION:
                break
    return f"the ranks' calls differ: {'; '.join(differences)}; make the same calls in the same order on every rank"


class SharedMailbox:
    """A mailbox in shared memory, for ranks on one host.

    It holds rows with a word for each rank: `SLOTS` of posts, and one of alarms. The alarms' texts follow. Each word
    has one writer, and a post is one word, so nothing needs a lock.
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
        self._posts[step % SLOTS * self._ranks + self._rank] = word << _PHASE_BITS | _phase(step)

    def read(self, step: int, each: bool = True) -> list[int | None]:
        """Each rank's post at this step; None for those that have not come so far."""
        start, phase, mask = step % SLOTS * self._ranks, _phase(step), (1 << _PHASE_BITS) - 1
        return [
            word >> _PHASE_BITS if word & mask == phase else None for word in self._posts[start : start + self._ranks]
        ]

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


def _phase(step: int) -> int:
    """The tag that tells a post from those that its slot held on earlier rounds."""
    return (step // SLOTS + 1) % (1 << _PHASE_BITS)


class StoreMailbox:
    """A mailbox in the group's store, for ranks anywhere. Every post must be awaited, as old ones are deleted."""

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
    """Read the store without waiting. While any key is missing all are None, unless `each` asks for them singly."""
    if store.check(keys):
        return store.multi_get(keys)
    return [store.get(key) if each and store.check([key]) else None for key in keys]


class OutOfStep(RuntimeError):
    """The ranks are out of step, and the group fails every call until it is configured again."""


class Stranded(OutOfStep):
    """A peer has launched a kernel, and this rank will launch none to match it."""

    def __init__(self, text: str, peer: int) -> None:
        super().__init__(text)
        self.peer = peer


class Channel:
    """One rank's end of the exchange by which a group's ranks compare their calls."""

    def __init__(self, store: Store, rank: int, ranks: int, timeout: float) -> None:
        self.rank, self.ranks, self.timeout = rank, ranks, timeout
        self.failure: str | None = None
        self.familiar: dict[int, CallKey] = {}
        """By their digests, the keys that need not be awaited. All ranks keep the same ones."""
        self._store, self._step, self._openings = store, 0, 0
        self._mailbox: Mailbox | None = None
        self._prefix, self._last_shared = "", ""

    @property
    def is_local(self) -> bool:
        """Whether the ranks share memory."""
        return isinstance(self._mailbox, SharedMailbox)

    def open(self) -> None:
        """Start afresh, at the same step as every peer."""
        self._mailbox, self.failure, self._step, self.familiar = None, None, 0, {}
        greeting, name = f"tilewright/open/{self._openings}", secrets.token_hex(16)
        mailbox: Mailbox | None = None
        try:
            # The store's entries are named for this opening alone, as a store may outlive a group.
            name = self._share(greeting, name)[0]
            self._prefix = f"tilewright/{name}"
            # The file exists only once all have come, so that a rank that is killed as it waits leaves none.
            is_whole = False
            if self.rank == 0:
                with contextlib.suppress(OSError):  # a full folder leaves the file short
                    SharedMailbox.create(_path_of(name), self.ranks)
                    is_whole = True
            if any(self._share(f"{self._prefix}/created", is_whole)):
                with contextlib.suppress(OSError):
                    mailbox = SharedMailbox(_path_of(name), self.rank, self.ranks)
            if not all(self._share(f"{self._prefix}/opened", mailbox is not None)):
                mailbox = None
        finally:
            with contextlib.suppress(OSError):
                os.unlink(_path_of(name))
            with contextlib.suppress(RuntimeError):
                self._store.delete_key(f"{greeting}/{self.rank}")
        self._mailbox = mailbox or StoreMailbox(self._store, self._prefix, self.rank, self.ranks)
        self._openings += 1

    def agree(self, key: CallKey, payload: int = 0) -> list[int]:
        """Wait for every rank to post the same key. Returns their payloads."""
        mailbox = self._next_step()
        step = self._step
        try:
            mailbox.post(step, key.digest << _DIGEST_SHIFT | payload)
        except RuntimeError as error:
            self._lose_store(error)
        posts = self._await(lambda each: mailbox.read(step, each))
        if any(post >> _DIGEST_SHIFT != key.digest for post in posts):
            self._disagree(key, posts)
        return [post & MAX_PAYLOAD for post in posts]

    def announce(self, key: CallKey) -> None:
        """Post a familiar key, and wait only if a peer has already posted another."""
        mailbox, step = self._mailbox, self._step + 1
        assert isinstance(mailbox, SharedMailbox)
        if any(post is not None and post >> _DIGEST_SHIFT != key.digest for post in mailbox.read(step)):
            self.agree(key)
            return
        self._next_step()
        if text := mailbox.alarm(step):
            self.fail(text)
        if step % _LEAD == 0 and step > _LEAD:  # so that no post is overwritten before it is read
            self._await(lambda each: mailbox.read(step - _LEAD))
        mailbox.post(step, key.digest << _DIGEST_SHIFT | _WENT_ON)

    def gather(self, topic: str, value: Any = None) -> list[Any]:
        """Every rank's value, through JSON. If all are None it is as quick as `agree`."""
        if not any(self.agree(CallKey({OPERATION: topic}), value is not None)):
            return [None] * self.ranks
        return self._share(f"{self._prefix}/{self._step}", value)

    def refuse(self, error: Exception) -> None:
        """Take this rank's step with the reason why it cannot make its call, so that its peers raise too."""
        self.agree(CallKey.refusing(error))

    def fail(self, text: str) -> NoReturn:
        """Give up at the step that is under way."""
        self.break_off(text, within_step=True)
        raise OutOfStep(f"{self.failure}; {_CURE}") from None

    def break_off(self, text: str, within_step: bool = False) -> None:
        """Make the ranks' calls raise from the next step on, or from the one that is under way."""
        if self.failure is None:
            self.failure = text
            if self._mailbox is not None:
                self._mailbox.sound_alarm(max(self._step + (not within_step), 1), text)

    def check(self, fault: str | None = None) -> None:
        """Raise if any rank has given up, or else for a fault that a kernel reports."""
        if self.failure is None and self._mailbox is not None:
            try:
                fault = self._mailbox.alarm(_LAST_STEP) or fault
            except RuntimeError as error:
                self._lose_store(error)
        if fault is not None:
            self.break_off(fault)
        if self.failure is not None:
            self.fail(self.failure)

    def _next_step(self) -> Mailbox:
        if self.failure is not None:
            self.fail(self.failure)
        if self._mailbox is None:
            self.open()
        assert self._mailbox is not None
        self._step += 1
        return self._mailbox

    def _disagree(self, key: CallKey, posts: list[int]) -> NoReturn:
        gone_on = {rank: self.familiar[post >> _DIGEST_SHIFT] for rank, post in enumerate(posts) if post & _WENT_ON}
        text = describe_differences(self._share(f"{self._prefix}/{self._step}", key.values, gone_on))
        if not gone_on:
            raise RuntimeError(text)
        self.break_off(text)
        raise Stranded(f"{text}; {_CURE}", min(gone_on))

    def _share(self, name: str, value: Any, known: dict[int, CallKey] | None = None) -> list[Any]:
        """Swap values through the store, among all ranks but those whose keys are `known`."""
        known, own = known or {}, f"{name}/{self.rank}"
        others = [rank for rank in range(self.ranks) if rank not in known]

        def read(each: bool) -> list[str | bytes | None]:
            found = dict(zip(others, read_keys(self._store, [f"{name}/{rank}" for rank in others], each), strict=True))
            return [json.dumps(known[rank].values) if rank in known else found[rank] for rank in range(self.ranks)]

        try:
            self._store.set(own, json.dumps(value))
        except RuntimeError as error:
            self._lose_store(error)
        values = [json.loads(text) for text in self._await(read)]
        # Whoever has written this value has read the last.
        if self._last_shared not in ("", own):
            with contextlib.suppress(RuntimeError):
                self._store.delete_key(self._last_shared)
        self._last_shared = own
        return values

    def _await(self, read: Callable[[bool], Sequence[Value | None]]) -> list[Value]:
        start, waited = time.monotonic(), 0.0
        while True:
            overdue = waited > self.timeout
            try:
                values = read(overdue)
                # A rank that has given up left its post behind.
                alarm = self._mailbox and self._mailbox.alarm(self._step)
            except RuntimeError as error:
                self._lose_store(error)
            if alarm:
                self.fail(alarm)
            if None not in values:
                return values  # type: ignore[return-value]
            if overdue:
                missing = name_ranks(rank for rank, value in enumerate(values) if value is None)
                self.fail(
                    f"{missing} did not make the call within the timeout of rank {self.rank}, {self.timeout:g} s, "
                    "being late or gone"
                )
            if waited < _SPIN_S and self.is_local:
                os.sched_yield()
            else:
                time.sleep(min(waited / 32, _LONGEST_NAP_S))
            waited = time.monotonic() - start

    def _lose_store(self, error: RuntimeError) -> NoReturn:
        self.fail(f"rank {self.rank} lost the group's store, so its host, often rank 0, may be gone: {error}")


def _path_of(name: str) -> str:
    return os.path.join(SHARED_FOLDER, f"tilewright-{name}")
