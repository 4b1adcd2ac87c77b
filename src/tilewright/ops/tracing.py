"""The public trace of which SM ran what."""

from __future__ import annotations

import os
import threading
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from tilewright.kernels.arguments import TraceRecord
from tilewright.lowering.recorder import CAPACITY, Recorder, Run
from tilewright.runtime import recording
from tilewright.runtime.timeline import Bar, draw_timeline
from tilewright.spec.plan import counted

_recorder = Recorder()
_in_use = threading.Lock()


class Unit(NamedTuple):
    """What a CTA did between two times. A kernel that is not a product has one for each CTA, with no tile."""

    sm: int
    cta: int
    start_us: float
    end_us: float
    matrix: tuple[int, int] | None = None
    """The two batch indices; or the group and its weight."""
    corner: tuple[int, int] | None = None
    """The tile's first row and column in the output."""
    steps: range | None = None
    """Along K."""


@dataclass(frozen=True)
class Kernel:
    name: str
    ctas: int
    sms: frozenset[int]
    """The id of every SM that one of its CTAs ran on, even with nothing to do."""
    start_us: float
    end_us: float
    device: torch.device
    stream: int
    """As in `torch.cuda.Stream.cuda_stream`. For a graph, the stream of the capture."""
    units: tuple[Unit, ...] = field(repr=False)


class trace:
    """`with trace() as t:` records which SM runs each unit of tilewright's kernels, and when, in every thread.

    Inside, the kernels are variants that write a log, so they compile once more and run a little slower. Entering and
    leaving wait for the GPU. A CUDA graph is seen only if it was captured inside a trace.

    Example:
        >>> with trace() as t:
        ...     pass  # any code that calls tilewright
        >>> [(kernel.name, sorted(kernel.sms)) for kernel in t.kernels]
        []
    """

    def __init__(self) -> None:
        self._kernels: list[Kernel] | None = None
        self._torch_products = self._lost = 0

    def __enter__(self) -> trace:
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("tw.trace cannot start during a graph's capture; put the capture inside the trace")
        if not _in_use.acquire(blocking=False):
            raise RuntimeError("tw.trace is already on, and sees every thread; use that trace, or leave it first")
        try:
            _recorder.start()
        except BaseException:
            _in_use.release()
            raise
        self._kernels, recording.active = None, _recorder
        return self

    def __exit__(self, *exception: object) -> None:
        recording.active = None
        try:
            runs, self._lost = _recorder.stop()
            self._torch_products = _recorder.torch_products
        finally:
            _in_use.release()
        origins: dict[torch.device, int] = {}
        for launch, records in runs:
            first = min(record.started for record in records)
            origins[launch.place] = min(origins.get(launch.place, first), first)
        kernels = (_kernel(run, origins[run.launch.place]) for run in runs)
        self._kernels = sorted(kernels, key=lambda kernel: kernel.start_us)

    @property
    def kernels(self) -> list[Kernel]:
        """In the order in which they started. Times count from the first start on each device."""
        if self._kernels is None:
            raise RuntimeError("the trace has not ended; read it after its `with` block")
        if self._lost:
            raise RuntimeError(
                f"the trace needed {CAPACITY + self._lost} records, one for each unit and CTA, "
                f"and holds {CAPACITY}; trace fewer calls"
            )
        return self._kernels

    @property
    def torch_products(self) -> int:
        """How many products were handed to torch, whose kernels leave no record."""
        return self._torch_products

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw each SM's units against time, as .png, .svg or .pdf. This needs matplotlib."""
        kernels = self.kernels
        if not kernels:
            raise ValueError(f"there is nothing to draw, as {self._summary()}; name a backend other than torch")
        devices = list(dict.fromkeys(kernel.device for kernel in kernels))
        streams = list(dict.fromkeys((kernel.device, kernel.stream) for kernel in kernels))
        rows = 1 + max(max(kernel.sms) for kernel in kernels)
        bars = []
        for kernel in kernels:
            stream = f", stream {streams.index((kernel.device, kernel.stream))}" * (len(streams) > 1)
            first_row = rows * devices.index(kernel.device)
            bars += [
                Bar(first_row + unit.sm, unit.start_us, unit.end_us, kernel.name + stream) for unit in kernel.units
            ]
        row_label = "SM" if len(devices) == 1 else f"SM, in blocks of {rows} for {', '.join(map(str, devices))}"
        time_label = "ticks of the interpreter" if devices[0].type == "cpu" else "µs"
        draw_timeline(bars, path, title=self._summary(), row_label=row_label, time_label=time_label)

    def __str__(self) -> str:
        if self._kernels is None:
            return "a trace that has not ended"
        rows = (
            f"{kernel.start_us:10.1f} to {kernel.end_us:10.1f} us  {kernel.name}: "
            f"{counted(kernel.ctas, 'CTA')} on {counted(len(kernel.sms), 'SM')}"
            for kernel in self.kernels
        )
        return "\n".join([self._summary(), *rows])

    def _summary(self) -> str:
        unseen = f", and torch ran {counted(self._torch_products, 'product')} unseen" * bool(self._torch_products)
        return f"{counted(len(self.kernels), 'kernel')} of ours ran{unseen}"


def _kernel(run: Run, origin: int) -> Kernel:
    def unit(record: TraceRecord) -> Unit:
        when = (record.sm, record.cta, (record.started - origin) / 1e3, (record.ended - origin) / 1e3)
        if record.end < 0:
            return Unit(*when)
        return Unit(*when, (record.outer, record.inner), (record.row, record.col), range(record.begin, record.end))

    launch, everything = run.launch, sorted(map(unit, run.records), key=lambda each: each.start_us)
    return Kernel(
        launch.name,
        launch.ctas,
        frozenset(each.sm for each in everything),
        everything[0].start_us,
        max(each.end_us for each in everything),
        launch.place,
        launch.stream,
        tuple([each for each in everything if each.steps is not None] or everything),
    )
