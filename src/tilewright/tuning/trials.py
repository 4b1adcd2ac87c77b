"""Check some plans and time them beside torch. This is the part of tuning that touches the GPU."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tilewright.measure import timing
from tilewright.measure.baselines import baseline_for
from tilewright.measure.stand_ins import StandIns
from tilewright.measure.workload import Workload, blank_outputs, outputs_of
from tilewright.runtime import workers
from tilewright.spec.plan import Plan

BASELINE = -1
"""In place of a plan's index."""
_MOST_VERIFIED = 4
_OUTCLASSED, _HOST_SLACK_US = 2.0, 50.0
"""A screening does not race a plan whose one eager call takes so many times the best one's, and so much more."""


class Method(NamedTuple):
    """How much care a race takes."""

    rounds: int
    replay_us: float
    sampled: bool = False
    """Check only some rows."""
    screens: bool = False
    """Drop the plans that are far too slow, before any graph is captured."""
    warms_once: bool = False
    """Only the first round runs each plan before it times it."""


THOROUGH = Method(timing.ROUNDS, timing.REPLAY_US)
SCREENING = Method(2, 100.0, sampled=True, screens=True)
QUICK = Method(3, 250.0, sampled=True, warms_once=True)


class Trials(NamedTuple):
    """What a race found, by the index of each plan."""

    samples_us: dict[int, list[float]]
    """One call's time in each round, with the lead-in on a GPU."""
    faults: dict[int, str]
    baseline: str
    """What torch ran, if it was timed."""
    lead_in_us: float


def run_trials(
    workload: Workload, place: torch.device, plans: Sequence[Plan], with_baseline: bool, method: Method
) -> Trials:
    """Race plans in this process, which must not be used again if this raises, as the GPU may be broken.

    Before a candidate runs, its index is reported, so that the parent knows which one to blame for a crash.
    """
    on_gpu, baseline = place.type == "cuda", ""
    calls: dict[int, timing.Call] = {
        index: functools.partial(workload.run, schedule=plan) for index, plan in enumerate(plans)
    }
    expected_us = {index: plan.predicted_us for index, plan in enumerate(plans)}
    expected_us[BASELINE] = min(expected_us.values(), default=method.replay_us)

    def fault_of(index: int) -> str | None:
        workers.report(index)
        return checker.fault_of(calls[index])

    def time_all(passed: list[int]) -> dict[int, list[float]]:
        nonlocal baseline
        checker.release()
        timed = {index: calls[index] for index in passed}
        if method.screens and on_gpu:
            timed = _without_outclassed(timed, sets[0])
        if with_baseline:
            workers.report(BASELINE)
            baseline, timed[BASELINE] = baseline_for(workload, sets[0])
        return _time_in_turns(timed, sets, expected_us, method, on_gpu)

    with torch.cuda.device(place) if on_gpu else contextlib.nullcontext(), workload.precision(), torch.no_grad():
        if on_gpu:
            timing.free_memory_if_scarce()
        sets = [workload.operands(place, seed) for seed in range(workload.operand_sets if on_gpu else 1)]
        checker = _Checker(workload, workload.checkable(sets[0]), method.sampled)
        samples_us, faults = timing.race(calls, fault_of, time_all)
        workers.report(None)
        return Trials(samples_us, faults, baseline, timing.lead_in_us() if on_gpu else 0.0)


def release_memory() -> None:
    if torch.cuda.is_initialized():
        timing.free_memory()


def _without_outclassed(calls: dict[int, timing.Call], tensors: StandIns) -> dict[int, timing.Call]:
    """Drop the plans that are far too slow. It takes two slow calls, as one may have met a pause of the host."""

    def once_us(index: int) -> float:
        workers.report(index)
        return timing.elapsed_us(functools.partial(calls[index], tensors))

    first_us = {index: once_us(index) for index in calls}
    bound = _OUTCLASSED * min(first_us.values(), default=0) + _HOST_SLACK_US
    return {index: call for index, call in calls.items() if first_us[index] <= bound or once_us(index) <= bound}


def _time_in_turns(
    calls: dict[int, timing.Call], sets: list[StandIns], expected_us: dict[int, float], method: Method, on_gpu: bool
) -> dict[int, list[float]]:
    """The microseconds of one call in each round."""
    runs = {}
    for index, call in calls.items():
        workers.report(index)
        if on_gpu:
            runs[index] = timing.captured(call, [(each,) for each in sets], expected_us[index], method.replay_us)
        else:
            runs[index] = timing.Replay(functools.partial(call, sets[0]), 1)

    def sample(index: int, turn: int) -> float:
        workers.report(index)
        run, count = runs[index]
        if not on_gpu:
            return timing.elapsed_on_host_us(run) / count
        return timing.elapsed_us(run, timing.spin if turn and method.warms_once else None) / count

    return timing.in_turns(runs, method.rounds, sample)


class _Checker:
    """Checks each plan's result. Most sum in the same order, and bits that have passed need no second reference."""

    def __init__(self, workload: Workload, tensors: StandIns, sampled: bool) -> None:
        self._workload, self._tensors, self._sampled = workload, tensors, sampled
        self._verified: list[list[Tensor]] = []

    def release(self) -> None:
        """Free its tensors, to make room for the timing."""
        del self._tensors, self._verified

    def fault_of(self, call: Callable[[StandIns], object]) -> str | None:
        outputs = outputs_of(self._tensors)
        try:
            blank_outputs(self._tensors)
            call(self._tensors)
        except Exception as error:
            if outputs[0].is_cuda:
                torch.cuda.synchronize()  # raises again if the GPU is broken
            return workers.one_line(error)
        if any(all(map(torch.equal, outputs, known)) for known in self._verified):
            return None
        try:
            self._workload.check(self._tensors, self._sampled)
        except AssertionError as error:
            return f"its result is wrong: {error}"
        if self._verified and self._workload.shape.batch_invariant:
            return "its bits differ from those of the untuned plan, which batch_invariant=True forbids"
        if len(self._verified) < _MOST_VERIFIED:
            self._verified.append([output.clone() for output in outputs])
        return None
