"""Two streams, and graphs on them. On a CPU the same calls run in turn."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from contextlib import AbstractContextManager

import torch

from tilewright.commands.soak.setups import Results

LANES = 2
_HOLD_CYCLES = 4_000_000
"""About 2 ms, in which the host queues the calls of a turn."""

Launch = Callable[[], Results]


class Lanes:
    def hold(self) -> None:
        """Start both lanes at one moment, a little after all that the current stream has queued."""

    def is_held(self) -> bool:
        return False

    def on(self, lane: int) -> AbstractContextManager[object]:
        return contextlib.nullcontext()

    def capture(self, lane: int, launch: Launch) -> Launch:
        """The graphs of a lane share memory, so replay them on it, and in the order of their capture."""
        return launch

    def drain(self) -> None:
        """Wait for all work."""


class CudaLanes(Lanes):
    def __init__(self) -> None:
        self._streams = [torch.cuda.Stream() for _ in range(LANES)]
        self._release = torch.cuda.Event()
        self._pools = [torch.cuda.graph_pool_handle() for _ in range(LANES)]
        self._last_graphs: dict[int, torch.cuda.CUDAGraph] = {}
        """A pool cannot be used again once its last graph is gone."""

    def hold(self) -> None:
        # Without a backlog, each call would finish before the next is issued.
        torch.cuda._sleep(_HOLD_CYCLES)
        self._release.record()
        for stream in self._streams:
            stream.wait_event(self._release)

    def is_held(self) -> bool:
        return not self._release.query()

    def on(self, lane: int) -> AbstractContextManager[object]:
        return torch.cuda.stream(self._streams[lane])

    def capture(self, lane: int, launch: Launch) -> Launch:
        graph = torch.cuda.CUDAGraph()
        # The bare calls, since `torch.cuda.graph` would empty the allocator's cache each time.
        with self.on(lane):
            graph.capture_begin(self._pools[lane])
            try:
                results = launch()
            finally:
                graph.capture_end()
                self._last_graphs[lane] = graph

        def replay() -> Results:
            graph.replay()
            return results

        return replay

    def drain(self) -> None:
        torch.cuda.synchronize()


def lanes_on(place: torch.device) -> Lanes:
    return CudaLanes() if place.type == "cuda" else Lanes()
