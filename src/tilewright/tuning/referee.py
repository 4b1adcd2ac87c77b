"""Race plans in a worker process, so that one that crashes or hangs costs only itself."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from tilewright.runtime.devices import device_of
from tilewright.runtime.workers import Pool, Worker, WorkerLost
from tilewright.shapes import Shape
from tilewright.spec.plan import Plan
from tilewright.spec.problem import Device
from tilewright.tuning import trials
from tilewright.tuning.products import Product
from tilewright.tuning.ranking import Time
from tilewright.tuning.trials import BASELINE, Method, Rejected, Running

TIMEOUT_S = 30.0
_SLOWEST_CALLS = 100
"""A step may also take the predicted time of so many calls, as a check against float64 does on some cards."""
_MOST_LOSSES = 8


class CannotRace(RuntimeError):
    """The fault is no one plan's: the operands do not fit in memory, say."""


class Outcome(NamedTuple):
    times: dict[Plan, Time]
    failures: dict[Plan, str]
    baseline: str
    """What torch ran, or why it could not."""
    baseline_time: Time | None


class Referee:
    def __init__(self, place: torch.device, timeout_s: float = TIMEOUT_S) -> None:
        self.place, self.timeout_s = place, timeout_s
        self._worker, self._compilers = Worker(), Pool()

    def __enter__(self) -> Referee:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @functools.cached_property
    def device(self) -> Device:
        return device_of(self.place)

    def compile(
        self, entrants: Sequence[tuple[Product, Sequence[Plan]]], progress: Callable[[str], None]
    ) -> list[dict[Plan, str]]:
        """On all cores. For each product, the plans that do not compile, and why."""
        failures: list[dict[Plan, str]] = [{} for _ in entrants]
        if self.place.type != "cuda":
            return failures
        from tilewright.lowering.precompile import Job, compile_jobs  # it imports Triton

        self._worker.start()
        jobs, users = [], []
        for (product, plans), failed in zip(entrants, failures, strict=True):
            operands, request = product.described(self.device), product.request_on(self.device)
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

    def race(self, product: Product, plans: Sequence[Plan], method: Method, with_baseline: bool = True) -> Outcome:
        """Whoever takes the worker down is left out, and the others run again in a new one."""
        failures: dict[Plan, str] = {}
        baseline = "not timed"
        timeout_s = self.timeout_s + _SLOWEST_CALLS * max((plan.predicted_us for plan in plans), default=0) / 1e6
        for _ in range(_MOST_LOSSES + 1):
            left, suspect = [plan for plan in plans if plan not in failures], None
            try:
                arguments = (product, self.place, left, with_baseline, method)
                for event in self._worker.run(trials.run_trials, *arguments, timeout_s=timeout_s):
                    if isinstance(event, Running):
                        suspect = event.place
                    elif isinstance(event, Rejected):
                        failures[left[event.place]] = event.reason
                    else:
                        timed = event
            except WorkerLost as loss:
                if suspect is None:
                    raise CannotRace(str(loss)) from None
                if suspect == BASELINE:
                    with_baseline, baseline = False, f"torch failed: {loss}"
                else:
                    failures[left[suspect]] = str(loss)
                continue
            times = {index: Time.of(samples) for index, samples in timed.samples_us.items()}
            baseline_time = times.pop(BASELINE, None)
            by_plan = {left[index]: time for index, time in times.items()}
            return Outcome(by_plan, failures, timed.baseline or baseline, baseline_time)
        raise CannotRace(f"over {_MOST_LOSSES} plans took the worker down; the last: {[*failures.values()][-1]}")

    def general_fault(self) -> str | None:
        """Why not even torch can be timed on a tiny product, in which case no failure is its shape's own."""
        try:
            outcome = self.race(Product(Shape(0, 8, 8, 8, "fp32")), [], trials.QUICK)
        except CannotRace as error:
            return str(error)
        return None if outcome.baseline_time else outcome.baseline

    def release_memory(self) -> None:
        if self._worker.is_running:
            list(self._worker.run(trials.release_memory, timeout_s=self.timeout_s))

    def close(self) -> None:
        self._worker.close()
        self._compilers.close()


def _compiled_part(plan: Plan) -> Plan:
    """Without the choices that reach a kernel as arguments."""
    grid = plan.grid and replace(plan.grid, m=1, n=1, k=min(plan.grid.k, 2))
    return replace(plan, ctas=0, band=0, splits=0, grid=grid)
