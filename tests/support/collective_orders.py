"""What each ticket of a fused collective does, found by running the kernel's own functions on its real arguments."""

import functools
import itertools
import types
from typing import NamedTuple

import numpy as np
import triton.language as tl
from fused_launches import H100, cut_with, launch_of
from simulator.source import simulated
from simulator.tensors import to_tensor

from tilewright.kernels.hopper import collective, collective_schedule
from tilewright.kernels.tiles import Unit, has_rows

SMALL_CARD = H100._replace(sms=4)
"""With so few SMs, a small all-reduce takes several rounds."""
LINE = 64
"""The 16-bit elements in a line. Memory is followed line by line, so that the layouts of two calls can collide."""


class Piece(NamedTuple):
    """Some lines of an arena, and a number for what belongs in each: its hop, its source and its place in the whole."""

    lines: np.ndarray
    contents: np.ndarray


class Share(NamedTuple):
    """A consumer's part of a unit."""

    reads: list[Piece]
    sends: Piece | None
    flag: int | None
    receivers: tuple[int, ...]
    output: tuple[int, int, int] | None
    """A lead, a row and a column."""


class Task(NamedTuple):
    unit: Unit
    awaits: list[int]
    shares: list[Share | None]


def _with_stand_ins(jitted, **stand_ins):
    function = simulated(jitted)
    return types.FunctionType(function.__code__, function.__globals__ | stand_ins)


def _in_registers(fields):
    return fields._make(to_tensor(each) if isinstance(each, int) else each for each in fields)


class Kernel:
    """One rank's launch."""

    def __init__(self, exchange, cut, rank, device=SMALL_CARD):
        launch = launch_of(exchange, cut, rank, device)
        arguments = dict(zip(launch.kernel.arg_names, launch.arguments, strict=True))
        self.exchange, self.cut, self.rank, self.ctas = exchange, cut, rank, launch.ctas
        self.comm, self.tiling = _in_registers(arguments["comm"]), _in_registers(arguments["tiling"])
        self.config = arguments["CONFIG"].value

    def unit(self, ticket):
        return simulated(collective_schedule.collective_unit)(self.comm, self.tiling, to_tensor(ticket), self.config)

    def awaits(self, unit):
        polled = []

        def await_words(comm, stamp, words, writers, wanted, if_late):
            polled.extend(words.data[wanted.data].tolist())

        _with_stand_ins(collective.await_pieces, await_words=await_words)(self.comm, None, unit, self.config)
        return polled

    def flag(self, unit, consumer):
        told = []
        fences = dict.fromkeys(("await_tma_writes", "fence_for_tma", "partition_barrier"), lambda: None)
        announce = _with_stand_ins(
            collective.raise_flag, signal_ranks=lambda comm, whom, word, _: told.append(word), **fences
        )
        announce(self.comm, None, unit, consumer, self.config)
        return int(*told)

    @functools.cached_property
    def tasks(self):
        """By ticket, up to the first that ends a CTA. None for those that are skipped."""
        units = itertools.takewhile(lambda unit: unit.end >= 0, map(self.unit, itertools.count()))
        return [self._task(unit) if unit.row < unit.stop else None for unit in units]

    def _task(self, unit):
        config = self.config
        shares = [
            self._share(unit, consumer) if simulated(has_rows)(unit, consumer * config.consumer_m, config) else None
            for consumer in range(config.consumers)
        ]
        return Task(unit._make(map(int, unit)), self.awaits(unit), shares)

    def _share(self, unit, consumer):
        ranks, slot, partials = self.exchange.ranks, int(unit.slot), int(unit.partials)
        row, col = int(unit.row) + consumer * self.config.consumer_m, int(unit.col)
        rows, cols = (
            range(row, min(row + self.config.consumer_m, int(unit.stop))),
            range(col, col + self.cut.piece_width),
        )
        if self.exchange.collective != "all_gather":
            plane = int(simulated(collective_schedule.plane_read)(unit, self.config))
            sources = [int(unit.outer)] if partials == 1 else range(partials)
            reads = [self._piece(unit, plane, source, rows, cols) for source in sources]
        elif slot < 0:
            reads = [self._piece(unit, 0, int(unit.outer), rows, range(self.cut.width))]
        else:
            reads = []
        if slot < 0:
            return Share(reads, None, None, (), (int(unit.inner), row, col))
        sent = self._piece(
            unit, int(simulated(collective_schedule.plane_written)(self.comm, unit)), self.rank, rows, cols
        )
        return Share(reads, sent, self.flag(unit, consumer), tuple(range(ranks)) if slot == ranks else (slot,), None)

    def _piece(self, unit, plane, source, rows, cols):
        exchange, pitch = self.exchange, self.cut.pitch
        arena = types.SimpleNamespace(dtype=tl.bfloat16, strides=(0, 0, pitch, 1))
        origin_of = _with_stand_ins(collective.in_arena, window_on=lambda arena, origin, *place: int(origin))
        origin = origin_of(arena, self.comm, unit, 0, plane, source, None, None)
        within = np.add.outer(np.array(rows) * pitch, np.arange(cols.start, min(cols.stop, pitch), LINE)).ravel()
        matrix = (plane * exchange.ranks + source) * exchange.leads + int(unit.inner)
        return Piece((origin + within) // LINE, (matrix * exchange.rows * pitch + within) // LINE)


@functools.cache
def kernels_of(exchange, tile):
    cut = cut_with(tile, exchange, SMALL_CARD)
    return [Kernel(exchange, cut, rank) for rank in range(exchange.ranks)]


def shares_of(kernel):
    """Each with its ticket."""
    return [(ticket, share) for ticket, task in enumerate(kernel.tasks) if task for share in task.shares if share]


def output_pieces(kernel):
    """The corners of the blocks that make up a rank's result, from the shapes alone."""
    exchange, config = kernel.exchange, kernel.config
    owners = [kernel.rank] if exchange.collective == "reduce_scatter" else range(exchange.ranks)
    rows = [
        owner * exchange.shard + row for owner in owners for row in range(0, exchange.rows_of(owner), config.consumer_m)
    ]
    return list(itertools.product(range(exchange.leads), rows, range(0, exchange.n, config.out_n)))
