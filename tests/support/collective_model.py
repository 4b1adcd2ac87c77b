"""The protocol of the fused collectives, under random timing: tickets, flags, the entry barrier and epochs.

Each host, CTA, peer storer and store is a generator, which yields what it waits for. It has none of the kernel's
arithmetic, so it can try many more schedules than the simulator. It has no timeouts either: a deadlock is final.
"""

import collections
import enum
import heapq
import itertools
import random
from types import SimpleNamespace

import numpy as np
from collective_orders import LINE, output_pieces

from tilewright.kernels.arguments import ArenaWord

_CALL_SHIFT = 40


class Flaw(enum.Enum):
    """Each breaks one rule of the protocol, to show that the model notices."""

    WEAK_WAIT = "a flag is raised once the stores have left, and not once they have landed"
    NO_ENTRY_BARRIER = "a CTA does not wait at the entry barrier"
    FROZEN_EPOCH = "every call has the same epoch, as if the host had passed it to a graph"
    STATIC_STRIDING = "units are dealt round the grid, and not drawn"
    ROLES_BY_PROGRAM_ID = "the first CTA of the grid takes the units that wait for nothing, and the others the rest"
    SUMS_FIRST = "the units that wait come first"


class WrongData(AssertionError):
    pass


class Deadlock(AssertionError):
    pass


class Rank:
    def __init__(self, lines, pick):
        self.words = collections.defaultdict(int)
        self.contents, self.reads_due = np.full(lines, -1), np.zeros(lines, int)
        self.epoch = self.unlanded = self.calls_ended = 0
        self.resident = pick.randint(1, 3)
        self.pace = pick.choice([1, 1, 3, 20])
        self.waiting = []


class Model:
    """`calls` has each call's kernels, by rank."""

    def __init__(self, calls, seed, flaw=None):
        self.calls, self.flaw, self.pick = calls, flaw, random.Random(seed)
        lines = max(kernels[0].cut.data_bytes for kernels in calls) // (2 * LINE)
        self.ranks = [Rank(lines, self.pick) for _ in calls[0]]
        self.latency = self.pick.choice([0.1, 1, 10])
        self.now, self.agenda, self.serial = 0.0, [], itertools.count()

    def run(self):
        for number, rank in enumerate(self.ranks):
            self._schedule(rank, self._host(rank, [kernels[number] for kernels in self.calls]))
        while self.agenda:
            self.now, _, rank, actor = heapq.heappop(self.agenda)
            if (condition := next(actor, None)) is not None:
                rank.waiting.append((condition, actor))
            self._wake(rank)
        if any(rank.calls_ended < len(self.calls) for rank in self.ranks):
            raise Deadlock(f"the ranks ended {[rank.calls_ended for rank in self.ranks]} calls")

    def _schedule(self, rank, actor, pace=None):
        delay = (pace or rank.pace) * self.pick.paretovariate(1.5) * self.pick.random()  # now and then, very long
        heapq.heappush(self.agenda, (self.now + delay, next(self.serial), rank, actor))

    def _wake(self, rank):
        waiting, rank.waiting = rank.waiting, []
        for condition, actor in waiting:
            if condition():
                self._schedule(rank, actor)
            else:
                rank.waiting.append((condition, actor))

    def _host(self, rank, kernels):
        for call, kernel in enumerate(kernels):
            launch = SimpleNamespace(
                call=call, kernel=kernel, running=0, left=0, outputs=[], queues=self._queues(kernel)
            )
            for program_id in self.pick.sample(range(kernel.ctas), kernel.ctas):
                yield lambda launch=launch: launch.running < rank.resident
                launch.running += 1
                self._schedule(rank, self._cta(rank, launch, program_id))
            yield lambda launch=launch: not (launch.running or rank.unlanded)
            if sorted(launch.outputs) != output_pieces(kernel):
                raise WrongData(f"rank {kernel.rank} did not write each piece of call {call} once")
            rank.calls_ended += 1

    def _queues(self, kernel):
        """For each CTA. Those that draw from one counter share an iterator."""
        tasks, ctas = list(filter(None, kernel.tasks)), kernel.ctas
        free, waiting = [task for task in tasks if not task.awaits], [task for task in tasks if task.awaits]
        if self.flaw is Flaw.STATIC_STRIDING:
            return [filter(None, kernel.tasks[cta::ctas]) for cta in range(ctas)]
        if self.flaw is Flaw.ROLES_BY_PROGRAM_ID:
            return [iter(free), *[iter(waiting)] * (ctas - 1)]
        return [iter(waiting + free if self.flaw is Flaw.SUMS_FIRST else tasks)] * ctas

    def _cta(self, rank, launch, program_id):
        """Its loader. It draws the next unit as soon as the peer storers have taken the last."""
        kernel, epoch = launch.kernel, rank.epoch + 1
        inboxes = [[] for _ in range(kernel.config.consumers)]
        for inbox in inboxes:
            self._schedule(rank, self._peer_storer(rank, launch, epoch, inbox))

        def raised(words):
            return lambda: all(rank.words[word] >= epoch for word in words)

        def taken():
            return not any(inboxes)

        for peer in self.ranks:
            self._push(rank, peer, _raise_word, ArenaWord.ENTRY_BARRIER + kernel.rank, epoch)
        if self.flaw is not Flaw.NO_ENTRY_BARRIER:
            yield raised([ArenaWord.ENTRY_BARRIER + peer for peer in range(len(self.ranks))])
        for task in launch.queues[program_id]:
            yield raised(task.awaits)
            for inbox, share in zip(inboxes, task.shares, strict=True):
                inbox.extend([share] if share else [])
            yield taken
        for inbox in inboxes:
            inbox.append(None)
        yield taken

        launch.running -= 1
        launch.left += 1
        if launch.left == kernel.ctas and self.flaw is not Flaw.FROZEN_EPOCH:
            rank.epoch += 1

    def _peer_storer(self, rank, launch, epoch, inbox):
        kernel, of_this_call = launch.kernel, launch.call << _CALL_SHIFT
        readers = int(kernel.tiling.cols) if kernel.exchange.collective == "all_gather" else 1
        while True:
            yield lambda: inbox
            if (share := inbox.pop()) is None:
                return
            yield lambda: True
            for piece in share.reads:
                if (rank.contents[piece.lines] != piece.contents + of_this_call).any():
                    raise WrongData(f"rank {kernel.rank} read stale data in call {launch.call}")
                rank.reads_due[piece.lines] -= 1
            if share.output:
                launch.outputs.append(share.output)
                continue
            peers = [self.ranks[receiver] for receiver in share.receivers]
            stores = [self._push(rank, peer, _land, share.sends, of_this_call, readers) for peer in peers]
            if self.flaw is not Flaw.WEAK_WAIT:
                yield lambda stores=stores: all(store.landed for store in stores)
            for peer in peers:
                self._push(rank, peer, _raise_word, share.flag, epoch)

    def _push(self, sender, receiver, write, *arguments):
        """Stores land in any order, but before their kernel ends."""
        store = SimpleNamespace(landed=False)

        def travel():
            write(receiver, *arguments)
            store.landed = True
            sender.unlanded -= 1
            self._wake(sender)
            yield None

        sender.unlanded += 1
        self._schedule(receiver, travel(), self.latency)
        return store


def _raise_word(rank, word, epoch):
    rank.words[word] = epoch


def _land(rank, piece, of_this_call, readers):
    if rank.reads_due[piece.lines].any():
        raise WrongData(f"call {of_this_call >> _CALL_SHIFT} overwrote unread data")
    rank.contents[piece.lines], rank.reads_due[piece.lines] = piece.contents + of_this_call, readers
