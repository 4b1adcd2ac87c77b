"""Run a script on two streams: several setups at a time, whose calls are in flight together and then checked."""

from __future__ import annotations

import contextlib
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

import torch

from tilewright.commands.soak import memory
from tilewright.commands.soak.arena import POISON, bits, poison
from tilewright.commands.soak.draws import Results, Setup
from tilewright.commands.soak.script import CALLS_PER_SETUP, KernelCount, Scene, Script, rehearse
from tilewright.commands.soak.watchdog import Watchdog
from tilewright.runtime.workers import one_line

SCENES_AT_ONCE = 12
MOST_REPORTED = 8
STREAMS = 2
_HOLD_CYCLES = 4_000_000
"""About 2 ms, in which the host queues the calls of a turn."""

Launch = Callable[[], Results]


class Streams:
    """Two streams, and graphs on them. This base is for a CPU, where the same calls run in turn."""

    def hold(self) -> None:
        """Start both streams at one moment, a little after all that the current stream has queued."""

    def is_held(self) -> bool:
        return False

    def on(self, stream: int) -> AbstractContextManager[object]:
        return contextlib.nullcontext()

    def capture(self, stream: int, launch: Launch) -> Launch:
        """Capture a graph. Those of a stream share memory, so replay them on it, in the order of capture."""
        return launch

    def drain(self) -> None:
        """Wait for all work."""


class CudaStreams(Streams):
    def __init__(self) -> None:
        self._streams = [torch.cuda.Stream() for _ in range(STREAMS)]
        self._release = torch.cuda.Event()
        self._pools = [torch.cuda.graph_pool_handle() for _ in range(STREAMS)]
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

    def on(self, stream: int) -> AbstractContextManager[object]:
        return torch.cuda.stream(self._streams[stream])

    def capture(self, stream: int, launch: Launch) -> Launch:
        graph = torch.cuda.CUDAGraph()
        # The bare calls, since `torch.cuda.graph` would empty the allocator's cache each time.
        with self.on(stream):
            graph.capture_begin(self._pools[stream])
            try:
                results = launch()
            finally:
                graph.capture_end()
                self._last_graphs[stream] = graph

        def replay() -> Results:
            graph.replay()
            return results

        return replay

    def drain(self) -> None:
        torch.cuda.synchronize()


def streams_on(place: torch.device) -> Streams:
    return CudaStreams() if place.type == "cuda" else Streams()


@dataclass
class Tally:
    families: Counter[str] = field(default_factory=Counter)
    backends: Counter[str] = field(default_factory=Counter)
    replayed: int = 0
    backlogged: int = 0
    """The calls that were queued before either stream started on their turn."""
    failures: int = 0
    kernels: KernelCount = field(default_factory=KernelCount)
    readings: list[memory.Reading] = field(default_factory=list)
    compiling_s: float = 0.0
    calling_s: float = 0.0

    @property
    def calls(self) -> int:
        return self.families.total()


class _DeviceFault(Exception):
    """An error of the GPU, after which nothing more can run in this process."""


class Soak:
    """One run of a script. `report` is given each of the first few failures, as it happens."""

    def __init__(self, script: Script, report: Callable[[str], None]) -> None:
        self.tally = Tally()
        self._script, self._report = script, report
        self._streams, self._watchdog = streams_on(script.site.place), Watchdog()

    def run(self, calls: range, seconds: float = math.inf, progress: Callable[[], None] = lambda: None) -> Tally:
        """Make `calls`, which start at a setup's first. None begins after `seconds`, which include compiling."""
        tally, start = self.tally, time.monotonic()
        scenes = range(calls.start // CALLS_PER_SETUP, math.ceil(calls.stop / CALLS_PER_SETUP))
        with contextlib.ExitStack() as stack:
            if self._script.site.place.type == "cuda":
                for fault in rehearse(self._script, scenes):
                    self._fail(f"while compiling ahead: {fault}")
                stack.enter_context(tally.kernels.counting())
            tally.compiling_s = time.monotonic() - start
            stack.enter_context(self._watchdog)
            try:
                self._run_scenes(scenes, calls, start + seconds, progress)
            except _DeviceFault as fault:
                tally.failures += 1
                self._report(f"FAILED, and the run ends: {fault}")
        for leak in memory.leaks(tally.readings):
            tally.failures += 1
            self._report(f"FAILED with seed {self._script.seed}: {leak}")
        tally.calling_s = time.monotonic() - start - tally.compiling_s
        return tally

    def _run_scenes(self, scenes: range, calls: range, deadline: float, progress: Callable[[], None]) -> None:
        start, readings = time.monotonic(), self.tally.readings
        for first in range(0, len(scenes), SCENES_AT_ONCE):
            self._run_together([self._script.scene(each) for each in scenes[first : first + SCENES_AT_ONCE]], calls)
            progress()
            done = max(self.tally.calls / len(calls), (time.monotonic() - start) / max(deadline - start, 1e-9))
            has_met_every_kind = first + SCENES_AT_ONCE >= len(self._script.kinds)
            if has_met_every_kind and done * memory.READINGS >= len(readings) + 1:
                readings.append(memory.read_memory(self._script.site.place, self.tally.kernels.used))
            if done >= 1:
                return

    def _run_together(self, scenes: Sequence[Scene], calls: range) -> None:
        launches: dict[int, Launch] = {scene.number: scene.setup.run for scene in scenes}
        for turn in range(CALLS_PER_SETUP):
            scenes = [scene for scene in scenes if scene.call_number(turn) in calls]
            for scene in scenes:
                if scene.is_replayed and turn == 1:
                    with self._attempting(scene, turn):
                        launches[scene.number] = self._streams.capture(_stream_of(scene, turn), scene.setup.run)
            for scene, results in self._launch_all(scenes, launches, turn):
                with self._attempting(scene, turn):
                    _check(scene.setup, results)

    def _launch_all(
        self, scenes: Sequence[Scene], launches: dict[int, Launch], turn: int
    ) -> list[tuple[Scene, Results]]:
        """Run each scene's call on new data, and wait for them all."""
        streams, tally, launched = self._streams, self.tally, []
        with self._awaiting_device(scenes, turn):
            for scene in scenes:
                self._script.fill(scene, turn)
            streams.hold()
            for scene in scenes:
                with self._attempting(scene, turn), streams.on(_stream_of(scene, turn)):
                    launched.append((scene, launches[scene.number]()))
                tally.families[scene.kind.family] += 1
                tally.backends[scene.kind.backend] += 1
                tally.replayed += launches[scene.number] != scene.setup.run
                tally.backlogged += streams.is_held()
            streams.drain()
        return launched

    @contextlib.contextmanager
    def _attempting(self, scene: Scene, turn: int) -> Iterator[None]:
        try:
            with self._watchdog.watching(lambda: self._script.describe(scene, turn)):
                yield
        except Exception as error:
            reason = str(error) if isinstance(error, AssertionError) and error.args else one_line(error)
            self._fail(f"{self._script.describe(scene, turn)}\n  {reason}")

    @contextlib.contextmanager
    def _awaiting_device(self, scenes: Sequence[Scene], turn: int) -> Iterator[None]:
        """Blame a fault of the GPU on all calls in flight. Events would tell which, but might keep them apart."""

        def in_flight() -> str:
            return "\n".join(["one of the calls in flight", *(self._script.describe(each, turn) for each in scenes)])

        try:
            with self._watchdog.watching(in_flight, on_device=True):
                yield
        except RuntimeError as error:
            raise _DeviceFault(f"{one_line(error)}, in {in_flight()}") from None

    def _fail(self, description: str) -> None:
        self.tally.failures += 1
        if self.tally.failures <= MOST_REPORTED:
            self._report(f"FAILED {description}")


def _stream_of(scene: Scene, turn: int) -> int:
    """The stream of a call. A prepared call changes streams each time, and a graph keeps to its own."""
    return (scene.number + (0 if scene.is_replayed else turn)) % STREAMS


def _check(setup: Setup, results: Results) -> None:
    faults = []
    try:
        setup.check(results)
    except AssertionError as error:
        is_unwritten = any(each.is_floating_point() and (bits(each) == POISON).any() for each in results.values())
        faults.append(f"{'unwritten' if is_unwritten else 'wrong'} element: {error}")
    try:
        setup.arena.assert_only_outputs_changed()
    except AssertionError as error:
        faults.append(str(error))
    for name, result in results.items():
        if name not in setup.arena.tensors:  # a replay, and likely the next call, gets this memory again
            poison(result)
    if faults:
        raise AssertionError("; ".join(faults))
