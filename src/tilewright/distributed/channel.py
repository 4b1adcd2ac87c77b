"""How the ranks of a group keep in step on the host.

Each call is a numbered step, at which every rank posts a digest of its terms, and a vote. Ranks that all wait for each
other's posts raise together if those differ, and are still in step. Otherwise a failure leaves them out of step, so
it sounds an alarm, and every later call raises.
"""

from __future__ import annotations

import contextlib
import json
import os
import secrets
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from tilewright.distributed import mailboxes
from tilewright.distributed.mailboxes import Mailbox, SharedMailbox, StoreMailbox, read_keys
from tilewright.distributed.terms import DIGEST_BITS, OPERATION, Terms, describe_differences, name_ranks

if TYPE_CHECKING:
    from torch.distributed import Store

MOST_VOTE = 0x7FFF
_WENT_ON = MOST_VOTE + 1
"""Marks the post of a rank that did not wait."""
_DIGEST_SHIFT = mailboxes.POST_BITS - DIGEST_BITS
_LEAD = mailboxes.SLOTS // 4
_SPIN_S, _LONGEST_NAP_S = 300e-6, 5e-3
_LAST_STEP = 2**63
_CURE = "to go on with this group, call tw.distributed.configure on every rank"

Value = TypeVar("Value")


class OutOfStep(RuntimeError):
    """The group fails every call until it is configured again."""


class Stranded(OutOfStep):
    """A peer has launched a kernel, and this rank will launch none to match it."""

    def __init__(self, text: str, peer: int) -> None:
        super().__init__(text)
        self.peer = peer


class Channel:
    def __init__(self, store: Store, rank: int, ranks: int, timeout: float) -> None:
        self.rank, self.ranks, self.timeout = rank, ranks, timeout
        self.failure: str | None = None
        self.familiar: dict[int, Terms] = {}
        """By their digests, the terms that need not be awaited. All ranks keep the same ones."""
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
            # Keys are named for this opening alone, as a store may outlive a group.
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

    def agree(self, terms: Terms, vote: int = 0) -> list[int]:
        """Wait for every rank to post the same terms. Returns their votes."""
        mailbox = self._next_step()
        step = self._step
        try:
            mailbox.post(step, terms.digest << _DIGEST_SHIFT | vote)
        except RuntimeError as error:
            self._lose_store(error)
        posts = self._await(lambda each: mailbox.read(step, each))
        if any(post >> _DIGEST_SHIFT != terms.digest for post in posts):
            self._disagree(terms, posts)
        return [post & MOST_VOTE for post in posts]

    def announce(self, terms: Terms) -> None:
        """Post familiar terms, and wait only if a peer has already posted others."""
        mailbox, step = self._mailbox, self._step + 1
        assert isinstance(mailbox, SharedMailbox)
        if any(post is not None and post >> _DIGEST_SHIFT != terms.digest for post in mailbox.read(step)):
            self.agree(terms)
            return
        self._next_step()
        if text := mailbox.alarm(step):
            self.fail(text)
        if step % _LEAD == 0 and step > _LEAD:  # so that no post is overwritten before it is read
            self._await(lambda each: mailbox.read(step - _LEAD))
        mailbox.post(step, terms.digest << _DIGEST_SHIFT | _WENT_ON)

    def gather(self, topic: str, value: Any = None) -> list[Any]:
        """Every rank's value, through JSON. If all are None it is as quick as `agree`."""
        if not any(self.agree(Terms({OPERATION: topic}), value is not None)):
            return [None] * self.ranks
        return self._share(f"{self._prefix}/{self._step}", value)

    def refuse(self, error: Exception) -> None:
        """Take this rank's step with the reason why it cannot make its call, so that its peers raise too."""
        self.agree(Terms.refusing(error))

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

    def _disagree(self, terms: Terms, posts: list[int]) -> NoReturn:
        gone_on = {rank: self.familiar[post >> _DIGEST_SHIFT] for rank, post in enumerate(posts) if post & _WENT_ON}
        text = describe_differences(self._share(f"{self._prefix}/{self._step}", terms.values, gone_on))
        if not gone_on:
            raise RuntimeError(text)
        self.break_off(text)
        raise Stranded(f"{text}; {_CURE}", min(gone_on))

    def _share(self, name: str, value: Any, known: dict[int, Terms] | None = None) -> list[Any]:
        """Swap values through the store, among all ranks but those whose terms are `known`."""
        known, key = known or {}, f"{name}/{self.rank}"
        others = [rank for rank in range(self.ranks) if rank not in known]

        def read(each: bool) -> list[str | bytes | None]:
            found = dict(zip(others, read_keys(self._store, [f"{name}/{rank}" for rank in others], each), strict=True))
            return [json.dumps(known[rank].values) if rank in known else found[rank] for rank in range(self.ranks)]

        try:
            self._store.set(key, json.dumps(value))
        except RuntimeError as error:
            self._lose_store(error)
        values = [json.loads(text) for text in self._await(read)]
        # Whoever has written this value has read the last.
        if self._last_shared not in ("", key):
            with contextlib.suppress(RuntimeError):
                self._store.delete_key(self._last_shared)
        self._last_shared = key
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
    return os.path.join(mailboxes.SHARED_FOLDER, f"tilewright-{name}")
