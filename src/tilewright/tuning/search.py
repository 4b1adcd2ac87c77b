"""Find the fastest plans of one workload: screen the openings, vary the leaders, then race the finalists with care."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

from tilewright.measure.results import Measurement
from tilewright.measure.workload import Workload
from tilewright.planning import evidence, planner, tuned
from tilewright.planning.space import Space
from tilewright.planning.work import at_capacity
from tilewright.spec.plan import Plan, Request
from tilewright.spec.problem import EpilogueTypes, Problem
from tilewright.tuning.ranking import Failure, Ranking, Time
from tilewright.tuning.trials import SCREENING, THOROUGH, Method
from tilewright.tuning.worker import CannotRace, Outcome, TuningWorker

_LEAST_FINALISTS = 6


class Effort(NamedTuple):
    """How widely a search looks."""

    exhaustive: bool
    leaders: int
    """The fastest kernels, whose other choices are then varied."""
    climbs: int


PRUNED, EXHAUSTIVE = Effort(False, leaders=2, climbs=1), Effort(True, leaders=5, climbs=3)
Progress = Callable[[str], None]
T = TypeVar("T")
_Steps = Generator[list[Plan], dict[Plan, str], T]
"""A search as a coroutine. It pauses with plans to compile, and resumes with the faults of those that did not."""


class Found(NamedTuple):
    problem: Problem
    request: Request
    plans: list[Plan]
    """The finalists that passed, the fastest first, each with its measured time."""
    untuned: Plan
    """With the call's own backend, so it may be torch."""
    finals: Outcome
    failures: dict[Plan, str]
    tried: int
    notes: tuple[str, ...]


def search(
    worker: TuningWorker,
    workload: Workload,
    effort: Effort = PRUNED,
    top: int = 5,
    progress: Progress = lambda step: None,
) -> Found:
    """Search one workload's plans. Raises ValueError if the call itself would, and CannotRace."""
    ((_, found),) = search_abreast(worker, [workload], effort, top, progress)
    if isinstance(found, CannotRace):
        raise found
    return found


def search_abreast(
    worker: TuningWorker,
    workloads: Sequence[Workload],
    effort: Effort,
    top: int = 5,
    progress: Progress = lambda step: None,
) -> Iterator[tuple[int, Found | CannotRace]]:
    """Search several in step, as one has too few new kernels to fill the cores. Yields each index and result."""
    searches = [_steps(worker, workload, effort, top, progress) for workload in workloads]
    wanted = {place: next(steps) for place, steps in enumerate(searches)}
    while wanted:
        candidates = [(workloads[place], plans) for place, plans in wanted.items()]
        broken = worker.compile(candidates, progress)
        for place, failures in zip(list(wanted), broken, strict=True):
            try:
                wanted[place] = searches[place].send(failures)
            except (StopIteration, CannotRace) as end:
                del wanted[place]
                yield place, end.value if isinstance(end, StopIteration) else end


def _steps(worker: TuningWorker, workload: Workload, effort: Effort, top: int, progress: Progress) -> _Steps[Found]:
    device = worker.device
    problem, request = workload.problem_on(device), workload.request_on(device)
    space = Space(at_capacity(problem), device, request, tuned.model_for(device))
    untuned = planner.choose(problem, device, request, space.model)
    torch_plan = planner.torch_plan(problem, device, space.model)
    races, notes = _Races(worker, workload, progress), []
    if planner.kernel_backend(problem, device, request) is None:
        finalists = [] if problem.groups and device.is_gpu else [torch_plan]
    else:
        openings = space.openings(effort.exhaustive)
        yield from races.screen(openings)
        for _ in range(effort.climbs):
            leaders = races.leaders(effort.leaders)
            if others := [each for plan in leaders for each in space.variations(plan) if each not in races.tried]:
                yield from races.screen([*leaders, *others])
        finalists = [openings[0], *races.fastest()[: max(top, _LEAST_FINALISTS)], *[torch_plan] * space.admits_torch]
        if not space.admits_torch:
            obstacle = evidence.obstacle_to_torch(problem, device, request._replace(backend="auto"))
            notes.append(f"torch is timed, but cannot take this call: {obstacle}")

    finals = yield from races.race(finalists, THOROUGH, with_baseline=True)
    is_plain = problem.epilogue == EpilogueTypes() and not problem.eight_bit and evidence.fits_library(problem, device)
    if torch_plan in finals.times and device.is_gpu and is_plain:
        finals = finals._replace(baseline_time=finals.times[torch_plan])  # they are the same kernel
    if request.backend not in ("auto", "torch") and torch_plan in finals.times:
        notes.append(f"torch is ranked too, but a call with backend={request.backend!r} takes the best of ours")
    ranked = [replace(plan, source="tuned", measured_us=time.alone_us) for plan, time in _by_time(finals.times)]
    return Found(problem, request, ranked, untuned, finals, races.failures, len(races.tried), tuple(notes))


def keep(found: Found, worker: TuningWorker) -> bool:
    """Make the winner the plan of such calls. False if later processes will not see it."""
    return tuned.save(found.problem, worker.device, found.request, found.plans)


def ranking_of(found: Found, workload: Workload, saved: bool) -> Ranking:
    finals = found.finals
    entries = tuple(
        Measurement.of_plan(plan, *finals.times[plan], is_untuned=plan == found.untuned) for plan in found.plans
    )
    failures = tuple(Failure(plan.description, reason) for plan, reason in found.failures.items())
    shape, baseline = workload.shape, (finals.baseline, finals.baseline_time)
    return Ranking(shape, workload.flops, entries, *baseline, found.tried, failures, found.notes, saved)


def _by_time(times: dict[Plan, Time]) -> list[tuple[Plan, Time]]:
    return sorted(times.items(), key=lambda pair: pair[1].us)


class _Races:
    """The races of one search, and what they have found so far."""

    def __init__(self, worker: TuningWorker, workload: Workload, progress: Progress) -> None:
        self._worker, self._workload, self._progress = worker, workload, progress
        self._times: dict[Plan, Time] = {}
        self.tried: set[Plan] = set()
        self.failures: dict[Plan, str] = {}

    def race(self, plans: Iterable[Plan], method: Method, with_baseline: bool) -> _Steps[Outcome]:
        plans = list(dict.fromkeys(plans))
        new = [plan for plan in plans if plan not in self.tried]
        self.tried.update(new)
        self.failures |= yield new
        plans = [plan for plan in plans if plan not in self.failures]
        self._progress(f"timing {len(plans)} plans")
        outcome = self._worker.race(self._workload, plans, method, with_baseline)
        self.failures |= outcome.failures
        return outcome

    def screen(self, plans: list[Plan]) -> _Steps[None]:
        """Race plans quickly. Clocks drift, so earlier times are rescaled by the plans that ran both times."""
        times = (yield from self.race(plans, SCREENING, with_baseline=False)).times
        drifts = sorted(time.us / self._times[plan].us for plan, time in times.items() if plan in self._times)
        drift = drifts[len(drifts) // 2] if drifts else 1.0
        self._times = {plan: Time(time.us * drift) for plan, time in self._times.items()} | times

    def fastest(self) -> list[Plan]:
        return [plan for plan, _ in _by_time(self._times) if plan not in self.failures]

    def leaders(self, count: int) -> list[Plan]:
        """The fastest plan of each of the fastest tiles."""
        by_tile: dict[object, Plan] = {}
        for plan in self.fastest():
            by_tile.setdefault((plan._kernel, plan.repack), plan)
        return list(by_tile.values())[:count]
