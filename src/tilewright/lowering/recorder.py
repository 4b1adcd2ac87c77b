"""The host's side of tracing: a log on each device, and which launch each of its records belongs to."""

from __future__ import annotations

import itertools
import threading
from typing import NamedTuple

import torch
from torch import Tensor

from tilewright.kernels.arguments import Log, TraceRecord
from tilewright.runtime.devices import synchronize
from tilewright.runtime.launch import LAUNCH_NUMBER, LOG, Constant, Integer, Launch, Pointer, Word
from tilewright.spec.problem import Device

CAPACITY = 2**19


class Enrolled(NamedTuple):
    """A launch that is traced."""

    name: str
    ctas: int
    place: torch.device
    stream: int
    captured: bool


class Run(NamedTuple):
    """A launch, or one replay of it."""

    launch: Enrolled
    records: list[TraceRecord]


class Recorder:
    """The logs of a trace. They are never freed, as a graph that was captured in a trace writes on every replay."""

    def __init__(self) -> None:
        self.torch_products = 0
        self._logs: dict[torch.device, Tensor] = {}
        self._launches: dict[int, Enrolled] = {}
        self._numbers = itertools.count()
        self._lock = threading.Lock()

    def start(self) -> None:
        self.torch_products = 0
        if torch.cuda.is_initialized():  # now, as a capture could not allocate it
            self._log_on(torch.device("cuda", torch.cuda.current_device()))
        for log in list(self._logs.values()):
            _clear(log)

    def stop(self) -> tuple[list[Run], int]:
        """What has run since the start, and how many records did not fit."""
        records: list[TraceRecord] = []
        lost = 0
        for log in list(self._logs.values()):
            synchronize(log.device)
            count = int(log[0, 0].cpu())
            records += map(TraceRecord._make, log[1 : 1 + count].tolist())
            lost += max(count - CAPACITY, 0)
        launches = dict(self._launches)
        self._launches = {number: launch for number, launch in launches.items() if launch.captured}
        return _runs(records, launches), lost

    def instrument(self, launch: Launch, device: Device) -> Launch:
        from tilewright.kernels.tracing import recorded, recorded_in_gluon  # it imports Triton
        from tilewright.runtime.triton_versions import is_gluon

        if device.is_gpu and not device.capability:
            raise RuntimeError(f"tw.trace reads NVIDIA's SM ids, which {device.name} lacks; use torch.profiler")
        log = Log(Pointer(LOG, 0, torch.int64, 8), Integer(CAPACITY, 64), Word(LAUNCH_NUMBER))
        *arguments, config = launch.arguments
        if "log" in launch.kernel.arg_names:
            arguments[launch.kernel.arg_names.index("log")] = log
            return launch._replace(arguments=(*arguments, config))
        wrapper = recorded_in_gluon if is_gluon(launch.kernel) else recorded
        return launch._replace(kernel=wrapper, arguments=(log, tuple(arguments), Constant(launch.kernel), config))

    def enrol(self, launch: Launch, place: torch.device, stream: int) -> tuple[int, int]:
        log, number = self._log_on(place), next(self._numbers)
        self._launches[number] = Enrolled(launch.kernel.fn.__name__, launch.ctas, place, stream, _capturing(place))
        return log.data_ptr(), number

    def _log_on(self, place: torch.device) -> Tensor:
        with self._lock:
            if place not in self._logs:
                if _capturing(place):
                    raise RuntimeError(f"tw.trace has no log on {place} yet; trace one call there before the capture")
                with torch.inference_mode(False):
                    log = torch.empty(1 + CAPACITY, len(TraceRecord._fields), dtype=torch.int64, device=place)
                _clear(log)
                self._logs[place] = log
            return self._logs[place]


def _runs(records: list[TraceRecord], launches: dict[int, Enrolled]) -> list[Run]:
    """Sort records into runs. One is over when all of its CTAs have theirs, and any more belong to the next replay."""
    runs: list[Run] = []
    running: dict[int, tuple[Run, int]] = {}
    for record in records:
        if record.launch not in launches:  # another thread launched it just as the last trace ended
            continue
        run, ended = running.pop(record.launch, (Run(launches[record.launch], []), 0))
        if not run.records:
            runs.append(run)
        run.records.append(record)
        ended += record.end < 0
        if ended < run.launch.ctas:
            running[record.launch] = run, ended
    return runs


def _clear(log: Tensor) -> None:
    synchronize(log.device)
    log[0].copy_(torch.zeros(log.shape[1], dtype=log.dtype, device="cpu"))  # a copy needs no kernel
    synchronize(log.device)


def _capturing(place: torch.device) -> bool:
    return place.type == "cuda" and torch.cuda.is_current_stream_capturing()
