"""Check some plans and time them beside torch. This is the part of tuning that touches the GPU."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tilewright.measure import timing
from tilewright.runtime.workers import one_line
from tilewright.spec.plan import Plan
from tilewright.tuning.baselines import baseline_for
from tilewright.tuning.products import Product, blank_outputs, outputs_of
from tilewright.tuning.stand_ins import StandIns

BASELINE = -1
"""In place of a plan's index."""
_MOST_VERIFIED = 4
_OUTCLASSED, _HOST_SLACK_US = 2.0, 50.0
"""A screening does not race a plan whose one eager call takes so many times the best one's, and so much more."""


class Method(NamedTuple):
    rounds: int
    replay_us: float
    sampled: bool = False
    """Check only some rows."""
    screens: bool = False
    warms_once: bool = False
    """Only the first round runs each plan before it times it."""


THOROUGH = Method(timing.ROUNDS, timing.REPLAY_US)
SCREENING = Method(2, 100.0, sampled=True, screens=True)
QUICK = Method(3, 250.0, sampled=True, warms_once=True)


class Running(NamedTuple):
    """If nothing follows this, the candidate at `place` is to blame."""

    place: int | None


class Rejected(NamedTuple):
    place: int
    reason: str


class Timed(NamedTuple):
    samples_us: dict[int, list[float]]
    baseline: str


Event = Running | Rejected | Timed


def run_trials(
    product: Product, place: torch.device, plans: Sequence[Plan], with_baseline: bool, method: Method
) -> Iterator[Event]:
    """What raises out of this may have broken the GPU, so the process must not be used again."""
    on_gpu = place.type == "cuda"
    with torch.cuda.device(place) if on_gpu else contextlib.nullcontext(), product.precision(), torch.no_grad():
        if on_gpu:
            timing.free_memory_if_scarce()
        sets = [product.operands(place, seed) for seed in range(product.operand_sets if on_gpu else 1)]
        calls: dict[int, timing.Call] = {}
        once_us: dict[int, float] = {}
        checker = _Checker(product, product.checkable(sets[0]), method.sampled)
        for index, plan in enumerate(plans):
            yield Running(index)
            call = functools.partial(product.run, schedule=plan)
            if fault := checker.fault_of(call):
                yield Rejected(index, fault)
                continue
            calls[index] = call
            if method.screens and on_gpu:
                once_us[index] = timing.elapsed_us(functools.partial(call, sets[0]))
        del checker

        calls = yield from _without_outclassed(calls, once_us, sets[0])
        expected_us = {index: plans[index].predicted_us for index in calls}
        name = ""
        if with_baseline:
            yield Running(BASELINE)
            name, calls[BASELINE] = baseline_for(product, sets[0])
            expected_us[BASELINE] = min((plan.predicted_us for plan in plans), default=method.replay_us)
        yield Timed((yield from _race(calls, sets, expected_us, method, on_gpu)), name)


def release_memory() -> Iterator[None]:
    if torch.cuda.is_initialized():
        timing.free_memory()
    yield None


def _without_outclassed(
    calls: dict[int, timing.Call], once_us: dict[int, float], tensors: StandIns
) -> Generator[Running, None, dict[int, timing.Call]]:
    """It takes two slow calls to drop a plan, as one may have met a pause of the host."""
    bound = _OUTCLASSED * min(once_us.values(), default=0) + _HOST_SLACK_US
    kept = dict(calls)
    for index in (index for index, us in once_us.items() if us > bound):
        yield Running(index)
        if timing.elapsed_us(functools.partial(calls[index], tensors)) > bound:
            del kept[index]
    return kept


def _race(
    calls: dict[int, timing.Call], sets: list[StandIns], expected_us: dict[int, float], method: Method, on_gpu: bool
) -> Generator[Running, None, dict[int, list[float]]]:
    """Returns the microseconds of one call in each round."""
    runs, elapsed_us = {}, timing.elapsed_us if on_gpu else timing.elapsed_on_host_us
    for index, call in calls.items():
        yield Running(index)
        if on_gpu:
            runs[index] = timing.captured(call, [(each,) for each in sets], expected_us[index], method.replay_us)
        else:
            runs[index] = timing.Replay(functools.partial(call, sets[0]), 1)
    samples: dict[int, list[float]] = {index: [] for index in runs}
    for turn in range(method.rounds if runs else 0):
        if turn == 1 and method.warms_once and on_gpu:
            elapsed_us = functools.partial(timing.elapsed_us, lead_in=timing.spin)
        for index in timing.rotated(list(runs), turn):
            yield Running(index)
            samples[index].append(elapsed_us(runs[index].run) / runs[index].calls)
    yield Running(None)
    return samples


class _Checker:
    """Most plans sum in the same order, and the very bits of a result that has passed need no second reference."""

    def __init__(self, product: Product, tensors: StandIns, sampled: bool) -> None:
        self._product, self._tensors, self._sampled = product, tensors, sampled
        self._verified: list[list[Tensor]] = []

    def fault_of(self, call: Callable[[StandIns], object]) -> str | None:
        outputs = outputs_of(self._tensors)
        try:
            blank_outputs(self._tensors)
            call(self._tensors)
        except Exception as error:
            if outputs[0].is_cuda:
                torch.cuda.synchronize()  # raises again if the GPU is broken
            return one_line(error)
        if any(all(map(torch.equal, outputs, known)) for known in self._verified):
            return None
        try:
            self._product.check(self._tensors, self._sampled)
        except AssertionError as error:
            return f"its result is wrong: {error}"
        if self._verified and self._product.shape.batch_invariant:
            return "its bits differ from those of the untuned plan, which batch_invariant=True forbids"
        if len(self._verified) < _MOST_VERIFIED:
            self._verified.append([output.clone() for output in outputs])
        return None
