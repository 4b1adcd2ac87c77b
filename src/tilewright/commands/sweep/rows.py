"""From shapes to a sweep's rows: by the cost model alone, or by timing."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tilewright.commands.sweep.results import Row, Trial
from tilewright.measure.workload import Workload
from tilewright.planning import cost, evidence, planner
from tilewright.planning.coefficients import Model
from tilewright.planning.space import Space
from tilewright.planning.work import at_capacity
from tilewright.shapes import Shape
from tilewright.spec.plan import Plan
from tilewright.spec.problem import Device
from tilewright.tuning import search
from tilewright.tuning.trials import QUICK
from tilewright.tuning.worker import CannotRace, Outcome, TuningWorker

PLANS = ("one", "menu", "exhaustive")
_MENU_PLANS, _HOPELESS = 16, 2.0
_SEARCHES_ABREAST = 25
"""They end together, so a kill costs the work on so many."""

Numbered = tuple[int, Shape]
_Outcomes = Iterator[tuple[Row, Outcome | CannotRace]]


class _Planned(NamedTuple):
    row: Row
    product: Workload
    plans: list[Plan]


def predicted(numbered: Numbered, device: Device, model: Model) -> Row:
    return _plan(numbered, device, model, "one").row


def measured(
    batch: Sequence[Numbered], referee: TuningWorker, model: Model, plans: str, progress: search.Progress
) -> Iterator[Row]:
    """Raises CannotRace once nothing at all can be timed."""
    planned = [_plan(numbered, referee.device, model, plans) for numbered in batch]
    yield from (each.row for each in planned if not each.plans)
    run = _searched if plans == "exhaustive" else _raced
    for row, outcome in run([each for each in planned if each.plans], referee, progress):
        row = (
            _with_times(row, outcome)
            if isinstance(outcome, Outcome)
            else row._replace(trials=(), failures=(str(outcome),))
        )
        if not (row.trials or row.torch_us) and (fault := referee.general_fault()):
            raise CannotRace(fault)
        yield row


def _raced(planned: list[_Planned], referee: TuningWorker, progress: search.Progress) -> _Outcomes:
    """All are compiled first, on all cores."""
    broken = referee.compile([(each.product, each.plans) for each in planned], progress)
    for (row, product, entrants), failures in zip(planned, broken, strict=True):
        try:
            outcome = referee.race(product, [plan for plan in entrants if plan not in failures], QUICK)
        except CannotRace as error:
            yield row, error
        else:
            yield row, outcome._replace(failures=failures | outcome.failures)


def _searched(planned: list[_Planned], referee: TuningWorker, progress: search.Progress) -> _Outcomes:
    for start in range(0, len(planned), _SEARCHES_ABREAST):
        rows, products, _ = zip(*planned[start : start + _SEARCHES_ABREAST], strict=True)
        for place, found in search.search_abreast(referee, products, search.EXHAUSTIVE, progress=progress):
            yield (
                rows[place],
                found if isinstance(found, CannotRace) else found.finals._replace(failures=found.failures),
            )


def _plan(numbered: Numbered, device: Device, model: Model, plans: str) -> _Planned:
    """Tuning records are left out: a sweep judges the planner."""
    position, shape = numbered
    product = Workload(shape)
    try:
        problem, request = at_capacity(product.problem_on(device)), product.request_on(device)
        family = planner.kernel_backend(problem, device, request)
        if family is None:
            raise ValueError(f"no kernel of ours would run with backend={shape.backend!r} on {device.name}")
        space = Space(problem, device, request._replace(backend=family), model)
        entrants = _worth_timing(space.menu()) if plans == "menu" else [planner.choose(*space)]
    except ValueError as error:
        return _Planned(Row(position, shape, failures=(str(error),)), product, [])
    trials = (Trial(entrants[0], entrants[0].predicted_us),)
    row = Row(position, shape, product.flops, product.bytes_moved, trials)
    if space.admits_torch:
        torch_us = cost.predict_torch(problem, device, model.torch)
        takes_torch = evidence.leaves_to_torch(problem, device, request._replace(backend="auto"))
        row = row._replace(auto_takes_torch=takes_torch, torch_predicted_us=torch_us)
    return _Planned(row, product, entrants)


def _worth_timing(menu: list[Plan]) -> list[Plan]:
    """Each kernel's best plan comes before any kernel's second, so that a calibration sees them all."""
    hopeful = [plan for plan in menu if plan.predicted_us <= _HOPELESS * menu[0].predicted_us]
    firsts = {(plan.tile, plan.swapped, plan.repack): plan for plan in reversed(hopeful)}
    return sorted(hopeful, key=lambda plan: plan not in firsts.values())[:_MENU_PLANS]


def _with_times(row: Row, outcome: Outcome) -> Row:
    untuned, times = row.trials[0].plan, outcome.times
    timed = [untuned, *(plan for plan in times if plan.tile and plan != untuned)] if untuned in times else []
    failures = [f"{plan.description}: {reason}" for plan, reason in outcome.failures.items()]
    return row._replace(
        trials=tuple(Trial(plan, plan.predicted_us, times[plan].us) for plan in timed),
        torch_us=outcome.baseline_time and outcome.baseline_time.us,
        torch=outcome.baseline,
        failures=tuple(failures),
    )
