"""Run suites: compile ahead, then race each case's candidates, with further ones for a tuned plan and for peers."""

from __future__ import annotations

import contextlib
import functools
import gc
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from tilewright.commands.bench.candidates import Candidate, compile_ahead, describe_plans
from tilewright.commands.bench.cases import AnyCase, GroupedCase
from tilewright.commands.bench.layer_suites import floor_us
from tilewright.commands.bench.models.cases import ModelCase, products_of
from tilewright.commands.bench.models.tasks import TASKS, ModelCandidate, assert_agree, switched_twins, time_in_turns
from tilewright.commands.bench.moe import MoeCase
from tilewright.commands.bench.peers import Glue, Peer
from tilewright.commands.bench.rehearsal import rehearse
from tilewright.commands.bench.results import Row, SuiteResult
from tilewright.commands.bench.suites import ModelRace, Race, Suite, Survey
from tilewright.measure.results import Measurement
from tilewright.measure.timing import (
    Conditions,
    lead_in_us,
    peak_bytes,
    race,
    time_eagerly,
    time_graphs,
    waits_for_gpu,
)
from tilewright.runtime.workers import one_line
from tilewright.spec.plan import Plan
from tilewright.storage import store
from tilewright.storage.files import DISK_FULL


def compile_suites(suites: Iterable[Suite], backend: str) -> None:
    candidates: list[Candidate] = []
    racers: list[Candidate] = []
    for suite in suites:
        if isinstance(suite, Race):
            for case in suite.cases:
                with contextlib.suppress(Exception):  # the case's own row will report it
                    racers += suite.candidates(case, backend)
        elif isinstance(suite, ModelRace):
            for model_case in suite.cases:
                candidates += products_of(model_case, model_case.build("meta"))
        else:
            candidates += suite.products(backend)
    compile_ahead(candidates + racers)
    rehearse(racers)


def for_card(suite: Suite, sms: int) -> Suite:
    """The suite without the cases that need a larger card."""
    if not isinstance(suite, Race):
        return suite
    return suite._replace(cases=tuple(case for case in suite.cases if suite.fits(case, sms)))


def step_count(suite: Suite) -> int:
    return len(suite.probes if isinstance(suite, Survey) else suite.cases)


def run_suite(suite: Suite, backend: str, result: SuiteResult, after_step: Callable[[], None]) -> None:
    """Fill `result` as the suite goes. A failure is recorded there, and ends the suite only if it broke the GPU."""
    try:
        for _ in _steps(suite, backend, result):
            after_step()
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
    except RuntimeError as error:
        result.errors.append(f"the GPU can run nothing more in this process: {one_line(error)}")
    else:
        result.complete = True


def race_case(suite: Race, case: AnyCase, backend: str) -> Row:
    row = Row(case)
    with recording_failure(row.errors), suite.conditions(case) as conditions:
        _race_candidates(suite, {each.name: each for each in suite.candidates(case, backend)}, conditions, row)
        row.floor_us = floor_us(case) if isinstance(case, MoeCase) else None
    return row


def _race_candidates(suite: Race, candidates: Mapping[str, Candidate], conditions: Conditions, row: Row) -> None:
    assert not isinstance(row.case, ModelCase)
    seeds = range(row.case.operand_sets)
    cases = dict.fromkeys(each.case for each in candidates.values())
    by_case = {case: [case.operands("cuda", seed) for seed in seeds] for case in cases}
    sets = {name: by_case[each.case] for name, each in candidates.items()}
    bursts: dict[str, float] = {}

    def fault_of(name: str) -> str | None:
        return _recorded(row, name, lambda: _admit(candidates[name], sets[name], -1 if bursts else 0, row))

    def time_all(names: list[str]) -> dict[str, float | None]:
        """Fills `bursts`, and returns the sustained times."""
        calls = {name: functools.partial(_call_on_set, candidates[name], sets[name]) for name in names}
        indices = [(index,) for index in seeds]
        timer = functools.partial(
            time_eagerly if row.eager else time_graphs, operand_sets=indices, conditions=conditions
        )
        torch.cuda.empty_cache()  # a capture could not free what the checks have left
        bursts.update(timer(calls) if calls else {})
        lasting = {name: calls[name] for name in names if candidates[name].role in ("baseline", "ours")}
        sustained = timer(lasting, sustained=True) if lasting and suite.sustained and not conditions.is_brief else {}
        return {name: sustained.get(name) for name in names}

    passed, _ = race(candidates, fault_of, time_all, suite.checks_twice)
    before_us = lead_in_us(conditions) if passed else 0.0
    for name, sustained_us in passed.items():
        times = Measurement(candidates[name].role, bursts[name], sustained_us=sustained_us, lead_in_us=before_us)
        row.timings[name] = _described(times, suite, candidates[name], sets[name][0])


def race_models(case: ModelCase) -> Row:
    row = Row(case)
    with recording_failure(row.errors):
        stock, tokens = case.operands("cuda")
        task = TASKS[case.task](case, stock, tokens)
        expected = dict(task.results(stock))
        models = {
            each.name: each for each in (ModelCandidate("stock", "baseline", stock), *switched_twins(case, stock))
        }

        def fault_of(name: str) -> str | None:
            _, role, model, setting = models[name]
            if role == "baseline":
                return None
            with setting():
                return _recorded(row, name, lambda: assert_agree(task.results(model), expected))

        def time_all(names: list[str]) -> dict[str, Measurement]:
            expected.clear()  # to make room for the optimiser
            return time_in_turns(case, task, [models[name] for name in names])

        row.timings |= race(models, fault_of, time_all)[0]
    return row


@contextlib.contextmanager
def recording_failure(errors: list[str], prefix: str = "") -> Iterator[None]:
    """Note an exception and go on, so that it does not cost the rest of a long run. A full disk ends the run."""
    try:
        yield
    except Exception as error:
        if isinstance(error, OSError) and error.errno in DISK_FULL:
            raise
        errors.append(prefix + one_line(error))


def _recorded(row: Row, name: str, check: Callable[[], None]) -> str | None:
    """Why a candidate fails its check, if it does. The row has it at once, in case the timing then fails too."""
    with recording_failure(row.errors, f"{name}: "):
        check()
        return None
    return row.errors[-1]


def _steps(suite: Suite, backend: str, result: SuiteResult) -> Iterator[None]:
    if isinstance(suite, Race):
        for case in suite.cases:
            result.rows.append(race_case(suite, case, backend))
            yield
    elif isinstance(suite, ModelRace):
        for model_case in suite.cases:
            result.rows.append(race_models(model_case))
            gc.collect()  # a cycle of references must not keep one model's weights beside the next one's
            yield
    else:
        for probe in suite.probes:
            with recording_failure(result.errors):
                result.figures.extend(probe(backend))
            yield


def _admit(candidate: Candidate, operand_sets: Sequence[Any], checked: int, row: Row) -> None:
    """Raise unless `candidate` is accurate and can be timed. Only a baseline or ours may make the row eager."""
    candidate.check(operand_sets[checked])
    if isinstance(candidate, Peer):
        candidate.adopt(operand_sets)
    if not row.eager and waits_for_gpu(functools.partial(candidate, operand_sets[checked])):
        if candidate.role not in ("baseline", "ours"):
            raise RuntimeError("it waits for the GPU, so no graph can capture it")
        row.eager = True


def _call_on_set(candidate: Candidate, operand_sets: Sequence[Any], index: int) -> None:
    candidate(operand_sets[index])


def _described(times: Measurement, suite: Race, candidate: Candidate, operands: Any) -> Measurement:
    case, plans, us = candidate.case, candidate.plans(torch.device("cuda")), times.alone_us
    trains = isinstance(case, MoeCase) and case.backward
    return replace(
        times,
        plan=describe_plans(plans) or None,
        predicted_us=sum(plan.predicted_us for plan in plans.values()) if plans else None,
        peak_bytes=peak_bytes(functools.partial(candidate, operands)) if trains else None,
        weight_gb_s=case.weight_bytes / us / 1e3 if suite.weight_bandwidth and isinstance(case, GroupedCase) else None,
        sms=getattr(candidate, "options", {}).get("sms"),
    )


def with_peers(suite: Suite, peers: Sequence[Glue]) -> Suite:
    """The suite with a column for each way in which a peer can run a case."""
    if not isinstance(suite, Race) or not suite.admits_peers:
        return suite
    usual = suite.candidates

    def candidates(case: Any, backend: str) -> list[Candidate]:
        return [*usual(case, backend), *(peer for glue in peers for peer in glue.peers(case))]

    return suite._replace(candidates=candidates)


def with_tuned_plans(suite: Suite, backend: str) -> Suite:
    """The suite with a `tuned` column for each product that has a record. Call it where records count."""
    if not isinstance(suite, Race) or not os.path.isdir(store.folder()):
        return suite
    usual_candidates, plans = suite.candidates, {case: _tuned_plan(suite, case, backend) for case in suite.cases}

    def candidates(case: Any, backend: str) -> list[Candidate]:
        usual = usual_candidates(case, backend)
        if plans[case] is None:
            return usual
        auto = _as_auto(usual)
        return [*usual, replace(auto, name="tuned", role="extra", options=auto.options | {"schedule": plans[case]})]

    return suite._replace(candidates=candidates)


def _tuned_plan(suite: Race, case: Any, backend: str) -> Plan | None:
    with contextlib.suppress(ValueError):  # the case's own row will report it
        if auto := _as_auto(suite.candidates(case, backend)):
            plan = auto.plans(torch.device("cuda")).get("")
            return plan if plan and plan.source == "tuned" else None
    return None


def _as_auto(candidates: list[Candidate]) -> Any:
    """The candidate that leaves all choices to tilewright, if there is one."""
    return next((each for each in candidates if getattr(each, "options", None) == {"backend": "auto"}), None)
