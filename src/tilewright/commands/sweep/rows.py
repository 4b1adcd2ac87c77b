"""A sweep's shapes, and how they become rows: by the cost model alone, or by timing."""

from __future__ import annotations

import collections
import hashlib
import itertools
import json
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from tilewright.commands.bench.drawn_cases import random_sizes
from tilewright.commands.sweep.results import EncodedRow, SweepRow
from tilewright.measure.results import Measurement
from tilewright.measure.workload import Workload
from tilewright.planning import cost, evidence, planner
from tilewright.planning.coefficients import Model
from tilewright.planning.space import Space
from tilewright.planning.work import at_capacity
from tilewright.runtime.workers import await_death_of, usable_cores
from tilewright.shapes import Shape, read_shapes
from tilewright.spec.plan import Plan
from tilewright.spec.problem import Device
from tilewright.tuning import search
from tilewright.tuning.ranking import Time
from tilewright.tuning.trials import QUICK
from tilewright.tuning.worker import CannotRace, Outcome, TuningWorker

PLANS = ("one", "menu", "exhaustive")
_MENU_PLANS, _HOPELESS = 16, 2.0
_SEARCHES_ABREAST = 25
"""How many exhaustive searches run at once. They end together, so a kill costs the work on all of them."""

Numbered = tuple[int, Shape]
_Outcomes = Iterator[tuple[SweepRow, Outcome | CannotRace]]
_MOST_CORES = 8


class Source(NamedTuple):
    """Where a sweep's shapes come from."""

    shapes: Callable[[], Iterable[Shape]]
    """Each call begins again, so that none has to be held in memory."""
    identity: dict[str, Any]
    """What a results file knows it by."""


def file_source(path: Path, note: Callable[[str], None]) -> Source:
    """A shape file, which is identified by its shapes and not by how it is saved."""
    digest = hashlib.sha256()
    for shape in read_shapes(path, note):
        digest.update(json.dumps(shape.fields(), sort_keys=True).encode())
    return Source(lambda: read_shapes(path), {"source": f"shapes {digest.hexdigest()[:16]}"})


def random_source(count: int, seed: int, multiple_of: int) -> Source:
    """Random shapes. The count is no part of their identity, so that a sweep can be extended."""

    def drawn() -> Iterator[Shape]:
        return (Shape(0, *sizes) for sizes in itertools.islice(random_sizes(seed, multiple_of), count))

    return Source(drawn, {"source": "random", "seed": seed, "multiple_of": multiple_of})


class _Planned(NamedTuple):
    row: SweepRow
    workload: Workload
    plans: list[Plan]


def predicted(numbered: Numbered, device: Device, model: Model) -> SweepRow:
    return _plan(numbered, device, model, "one").row


def measured(
    batch: Sequence[Numbered], worker: TuningWorker, model: Model, plans: str, progress: search.Progress
) -> Iterator[SweepRow]:
    """Time the shapes, and yield a row for each. Raises CannotRace once nothing at all can be timed."""
    planned = [_plan(numbered, worker.device, model, plans) for numbered in batch]
    yield from (each.row for each in planned if not each.plans)
    run = _searched if plans == "exhaustive" else _raced
    for row, outcome in run([each for each in planned if each.plans], worker, progress):
        row = (
            _with_times(row, outcome)
            if isinstance(outcome, Outcome)
            else row._replace(trials=(), failures=(str(outcome),))
        )
        if not (row.trials or row.baseline.us) and (fault := worker.general_fault()):
            raise CannotRace(fault)
        yield row


def _raced(planned: list[_Planned], worker: TuningWorker, progress: search.Progress) -> _Outcomes:
    """Race each shape's plans, having compiled them all on all cores."""
    broken = worker.compile([(each.workload, each.plans) for each in planned], progress)
    for (row, workload, raced), failures in zip(planned, broken, strict=True):
        try:
            outcome = worker.race(workload, [plan for plan in raced if plan not in failures], QUICK)
        except CannotRace as error:
            yield row, error
        else:
            yield row, outcome._replace(failures=failures | outcome.failures)


def _searched(planned: list[_Planned], worker: TuningWorker, progress: search.Progress) -> _Outcomes:
    for start in range(0, len(planned), _SEARCHES_ABREAST):
        rows, workloads, _ = zip(*planned[start : start + _SEARCHES_ABREAST], strict=True)
        for place, found in search.search_abreast(worker, workloads, search.EXHAUSTIVE, progress=progress):
            yield (
                rows[place],
                found if isinstance(found, CannotRace) else found.finals._replace(failures=found.failures),
            )


def _plan(numbered: Numbered, device: Device, model: Model, plans: str) -> _Planned:
    """Choose the plans to time. Tuning records are left out, as a sweep judges the planner."""
    position, shape = numbered
    workload = Workload(shape)
    try:
        problem, request = at_capacity(workload.problem_on(device)), workload.request_on(device)
        family = planner.kernel_backend(problem, device, request)
        if family is None:
            raise ValueError(f"no kernel of ours would run with backend={shape.backend!r} on {device.name}")
        space = Space(problem, device, request._replace(backend=family), model)
        raced = _worth_timing(space.menu()) if plans == "menu" else [planner.choose(*space)]
    except ValueError as error:
        return _Planned(SweepRow(position, shape, failures=(str(error),)), workload, [])
    trials = (Measurement.of_plan(raced[0], is_untuned=True),)
    row = SweepRow(position, shape, workload.flops, workload.bytes_moved, trials)
    if space.admits_torch:
        torch_us = cost.predict_torch(problem, device, model.torch)
        takes_torch = evidence.leaves_to_torch(problem, device, request._replace(backend="auto"))
        row = row._replace(auto_takes_torch=takes_torch, baseline=Measurement("baseline", predicted_us=torch_us))
    return _Planned(row, workload, raced)


def _worth_timing(menu: list[Plan]) -> list[Plan]:
    """The promising plans. Each kernel's best comes before any kernel's second, so that a fit sees every kernel."""
    hopeful = [plan for plan in menu if plan.predicted_us <= _HOPELESS * menu[0].predicted_us]
    firsts = {(plan._kernel, plan.repack): plan for plan in reversed(hopeful)}
    return sorted(hopeful, key=lambda plan: plan not in firsts.values())[:_MENU_PLANS]


def _with_times(row: SweepRow, outcome: Outcome) -> SweepRow:
    untuned, times = row.trials[0].chosen_plan, outcome.times
    others = [
        Measurement.of_plan(plan, *times[plan], is_untuned=False) for plan in times if plan.tile and plan != untuned
    ]
    return row._replace(
        trials=(replace(row.trials[0], **times[untuned]._asdict()), *others) if untuned in times else (),
        baseline=replace(row.baseline, plan=outcome.baseline, **(outcome.baseline_time or Time(0))._asdict()),
        failures=tuple(f"{plan.description}: {reason}" for plan, reason in outcome.failures.items()),
    )


def predicted_lines(
    batches: Iterator[Sequence[Numbered]], device: Device, model: Model, sharers: int
) -> Iterator[list[EncodedRow]]:
    """Predict the batches' rows on several cores, of which `sharers` processes on this host each take a share."""
    if first := next(batches, None):
        yield _lines(first, device, model)  # a short sweep ends here, and the others inherit warm caches
    cores = min(usable_cores() // sharers, _MOST_CORES)
    if cores < 2 or "fork" not in multiprocessing.get_all_start_methods():
        yield from (_lines(batch, device, model) for batch in batches)
        return
    # Forked processes share torch's memory, and never touch the GPU.
    with ProcessPoolExecutor(cores, multiprocessing.get_context("fork"), _follow, (os.getpid(),)) as pool:
        waiting: collections.deque[Future[list[EncodedRow]]] = collections.deque()
        for batch in batches:
            waiting.append(pool.submit(_lines, batch, device, model))
            if len(waiting) > cores:
                yield waiting.popleft().result()
        yield from (each.result() for each in waiting)


def _lines(batch: Sequence[Numbered], device: Device, model: Model) -> list[EncodedRow]:
    return [EncodedRow.of(predicted(numbered, device, model)) for numbered in batch]


def _follow(parent: int) -> None:
    """Make a worker leave Ctrl-C to its parent, and end with it, so that a kill leaves no orphans."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def end_with_it() -> None:
        await_death_of(parent)
        os._exit(1)

    threading.Thread(target=end_with_it, daemon=True).start()
