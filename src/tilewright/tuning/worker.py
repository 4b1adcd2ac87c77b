"""The tuning worker, which races plans in a child process, so that one that crashes or hangs costs only itself."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from tilewright.measure.workload import Workload
from tilewright.runtime.devices import device_of, synchronize
from tilewright.runtime.workers import Pool, Worker, WorkerLost
from tilewright.shapes import Shape
from tilewright.spec.plan import Plan
from tilewright.spec.problem import Device
from tilewright.tuning import trials
from tilewright.tuning.ranking import Time
from tilewright.tuning.trials import BASELINE, Method

TIMEOUT_S = 30.0
_SLOWEST_CALLS = 100
"""A step may also take the predicted time of so many calls, as a check against float64 does on some cards."""
_MOST_LOSSES = 8


class CannotRace(RuntimeError):
    """A race failed, and no one plan is to blame: the operands do not fit in memory, say."""


class Outcome(NamedTuple):
    times: dict[Plan, Time]
    failures: dict[Plan, str]
    baseline: str
    """What torch ran, or why it could not."""
    baseline_time: Time | None


class TuningWorker:
    """Compiles and races plans on one device, in child processes."""

    def __init__(self, place: torch.device, timeout_s: float = TIMEOUT_S) -> None:
        self.place, self.timeout_s = place, timeout_s
        self._worker, self._compilers = Worker(), Pool()

    def __enter__(self) -> TuningWorker:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @functools.cached_property
    def device(self) -> Device:
        return device_of(self.place)

    def compile(
        self, candidates: Sequence[tuple[Workload, Sequence[Plan]]], progress: Callable[[str], None]
    ) -> list[dict[Plan, str]]:
        """Compile on all cores. Returns, for each workload, the plans that do not compile, and why."""
        failures: list[dict[Plan, str]] = [{} for _ in candidates]
        if self.place.type != "cuda":
            return failures
        from tilewright.measure.precompile import Job, compile_jobs  # it imports Triton

        self._worker.start()
        jobs, users = [], []
        for (workload, plans), failed in zip(candidates, failures, strict=True):
            operands, request = workload.described(self.device), workload.request_on(self.device)
            by_kernel: dict[Plan, list[Plan]] = {}
            for plan in (each for each in plans if each.tile):
                by_kernel.setdefault(_compiled_part(plan), []).append(plan)
            jobs += [Job(operands, alike[0], self.device, request) for alike in by_kernel.values()]
            users += [(failed, alike) for alike in by_kernel.values()]
        faults = compile_jobs(
            jobs, self._compilers, lambda done, total: progress(f"compiled {done} of {total} kernels")
        )
        for index, fault in faults.items():
            failed, alike = users[index]
            failed.update(dict.fromkeys(alike, f"it does not compile: {fault}"))
        return failures

    def race(self, workload: Workload, plans: Sequence[Plan], method: Method, with_baseline: bool = True) -> Outcome:
        """Check and time plans. One that takes the process down is left out, and the others run again in a new one."""
        failures: dict[Plan, str] = {}
        baseline = "not timed"
        timeout_s = self.timeout_s + _SLOWEST_CALLS * max((plan.predicted_us for plan in plans), default=0) / 1e6
        for _ in range(_MOST_LOSSES + 1):
            left = [plan for plan in plans if plan not in failures]
            running: list[int | None] = [None]
            try:
                arguments = (workload, self.place, left, with_baseline, method)
                found = self._worker.run(trials.run_trials, *arguments, timeout_s=timeout_s, on_report=running.append)
            except WorkerLost as loss:
                if (suspect := running[-1]) is None:
                    raise CannotRace(str(loss)) from None
                if suspect == BASELINE:
                    with_baseline, baseline = False, f"torch failed: {loss}"
                else:
                    failures[left[suspect]] = str(loss)
                continue
            failures |= {left[index]: fault for index, fault in found.faults.items()}
            times = {index: Time.of(samples, found.lead_in_us) for index, samples in found.samples_us.items()}
            baseline_time = times.pop(BASELINE, None)
            by_plan = {left[index]: time for index, time in times.items()}
            return Outcome(by_plan, failures, found.baseline or baseline, baseline_time)
        raise CannotRace(f"over {_MOST_LOSSES} plans took the worker down; the last: {[*failures.values()][-1]}")

    def general_fault(self) -> str | None:
        """Why not even torch can be timed on a tiny product, in which case no failure is its shape's own."""
        try:
            outcome = self.race(Workload(Shape(0, 8, 8, 8, "fp32")), [], trials.QUICK)
        except CannotRace as error:
            return str(error)
        return None if outcome.baseline_time else outcome.baseline

    def release_memory(self) -> None:
        if self._worker.is_running:
            self._worker.run(trials.release_memory, timeout_s=self.timeout_s)

    def close(self) -> None:
        self._worker.close()
        self._compilers.close()


def _compiled_part(plan: Plan) -> Plan:
    """A plan without the choices that reach its kernel as arguments."""
    grid = plan.grid and replace(plan.grid, m=1, n=1, k=min(plan.grid.k, 2))
    return replace(plan, ctas=0, band=0, splits=0, grid=grid)


IDLE_S = 30.0
"""How long `tw.tune` keeps its worker for the next call. A start takes seconds, but a worker holds GPU memory."""


class _IdleWorker:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.worker: TuningWorker | None = None
        self.timer: threading.Timer | None = None


_by_process: dict[int, _IdleWorker] = {}
"""A forked child must not use its parent's worker."""


@contextlib.contextmanager
def shared_worker(place: torch.device) -> Iterator[TuningWorker]:
    """Lend the worker of `tw.tune` to one thread at a time, as two would spoil each other's timings."""
    idle = _by_process.setdefault(os.getpid(), _IdleWorker())
    with idle.lock:
        if idle.timer is not None:
            idle.timer.cancel()
        if idle.worker is None or idle.worker.place != place:
            close_idle_worker()
            idle.worker = TuningWorker(place)
        synchronize(place)  # the caller's own work would be timed too
        try:
            yield idle.worker
            idle.worker.release_memory()
        finally:
            idle.timer = threading.Timer(IDLE_S, close_idle_worker)
            idle.timer.daemon = True
            idle.timer.start()


def close_idle_worker() -> None:
    idle = _by_process.setdefault(os.getpid(), _IdleWorker())
    with idle.lock:
        if idle.worker is not None:
            idle.worker.close()
        idle.worker = None
