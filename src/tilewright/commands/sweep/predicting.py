"""Plan batches of shapes on several cores."""

from __future__ import annotations

import collections
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor

from tilewright.commands.sweep import rows
from tilewright.commands.sweep.journal import Line
from tilewright.planning.coefficients import Model
from tilewright.runtime.workers import await_death_of, usable_cores
from tilewright.spec.problem import Device

_MOST_CORES = 8


def predicted_lines(
    batches: Iterator[Sequence[rows.Numbered]], device: Device, model: Model, sharers: int
) -> Iterator[list[Line]]:
    """`sharers` processes, this one among them, do the same on this host."""
    if first := next(batches, None):
        yield _lines(first, device, model)  # a short sweep ends here, and the others inherit warm caches
    cores = min(usable_cores() // sharers, _MOST_CORES)
    if cores < 2 or "fork" not in multiprocessing.get_all_start_methods():
        yield from (_lines(batch, device, model) for batch in batches)
        return
    # Forked processes share torch's memory, and never touch the GPU.
    with ProcessPoolExecutor(cores, multiprocessing.get_context("fork"), _follow, (os.getpid(),)) as pool:
        waiting: collections.deque[Future[list[Line]]] = collections.deque()
        for batch in batches:
            waiting.append(pool.submit(_lines, batch, device, model))
            if len(waiting) > cores:
                yield waiting.popleft().result()
        yield from (each.result() for each in waiting)


def _lines(batch: Sequence[rows.Numbered], device: Device, model: Model) -> list[Line]:
    return [Line.of(rows.predicted(numbered, device, model)) for numbered in batch]


def _follow(parent: int) -> None:
    """The parent handles Ctrl-C, and a kill must leave no orphans."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def end_with_it() -> None:
        await_death_of(parent)
        os._exit(1)

    threading.Thread(target=end_with_it, daemon=True).start()
