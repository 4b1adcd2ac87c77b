"""Run suites: compile, check every contender against float64, then race those that passed."""

from __future__ import annotations

import contextlib
import functools
import gc
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from tilewright.commands.bench.cases import AnyCase
from tilewright.commands.bench.compiling import compile_ahead
from tilewright.commands.bench.contenders import Contender, describe_plans
from tilewright.commands.bench.grouped_cases import GroupedCase
from tilewright.commands.bench.models.agreement import assert_agree
from tilewright.commands.bench.models.cases import ModelCase
from tilewright.commands.bench.models.entrants import Entrant, switched_twins, time_in_turns
from tilewright.commands.bench.models.products import products_of
from tilewright.commands.bench.models.tasks import TASKS
from tilewright.commands.bench.results import Row, SuiteResult
from tilewright.commands.bench.suites import ModelRace, Race, Suite, Survey
from tilewright.measure.results import Measurement
from tilewright.measure.timing import peak_bytes, race, race_eagerly, waits_for_gpu
from tilewright.runtime.workers import one_line
from tilewright.storage.files import DISK_FULL


def compile_suites(suites: Iterable[Suite], backend: str) -> None:
    contenders: list[Contender] = []
    for suite in suites:
        if isinstance(suite, Race):
            for case in suite.cases:
                with contextlib.suppress(ValueError):  # the case's own row will report it
                    contenders += suite.contenders(case, backend)
        elif isinstance(suite, ModelRace):
            for model_case in suite.cases:
                contenders += products_of(model_case, model_case.build("meta"))
    compile_ahead(contenders)


def for_card(suite: Suite, sms: int) -> Suite:
    """Without the cases that need a larger card."""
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
    with recording_failure(row.errors), suite.venue(case) as venue:
        contenders = suite.contenders(case, backend)
        seeds = range(case.operand_sets)
        operands = {
            each: [each.operands("cuda", seed) for seed in seeds]
            for each in dict.fromkeys(contender.case for contender in contenders)
        }
        fit = []
        for contender in contenders:
            with recording_failure(row.errors, f"{contender.name}: "):
                _admit(contender, operands[contender.case][0], row)
                fit.append(contender)
        if fit:
            calls = {each.name: functools.partial(_call_on_set, each, operands[each.case]) for each in fit}
            indices = [(index,) for index in seeds]
            run_race = functools.partial(race_eagerly if row.eager else race, operand_sets=indices, venue=venue)
            bursts = run_race(calls)
            lasting = {each.name: calls[each.name] for each in fit if each.role in ("baseline", "ours")}
            sustained = run_race(lasting, sustained=True) if suite.sustained and not venue.is_brief else {}
            for each in fit:
                if suite.checks_twice:
                    each.check(operands[each.case][-1])
                timing = _timing(suite, each, operands[each.case][0], bursts[each.name])
                row.timings[each.name] = replace(timing, sustained_us=sustained.get(each.name))
    return row


def race_models(case: ModelCase) -> Row:
    row = Row(case)
    with recording_failure(row.errors):
        stock, tokens = case.operands("cuda")
        task = TASKS[case.task](case, stock, tokens)
        expected, fit = task.results(stock), [Entrant("stock", "baseline", stock)]
        for entrant in switched_twins(case, stock):
            with recording_failure(row.errors, f"{entrant.name}: "):
                assert_agree(task.results(entrant.model), expected)
                fit.append(entrant)
        del expected  # to make room for the optimiser
        row.timings |= time_in_turns(case, task, fit)
    return row


@contextlib.contextmanager
def recording_failure(errors: list[str], prefix: str = "") -> Iterator[None]:
    """One failure must not cost the rest of a long run. A full disk is no fault of the case, and ends the run."""
    try:
        yield
    except Exception as error:
        if isinstance(error, OSError) and error.errno in DISK_FULL:
            raise
        errors.append(prefix + one_line(error))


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


def _admit(contender: Contender, operands: Any, row: Row) -> None:
    """Raise unless `contender` is accurate and can be timed. Only a baseline or ours may make the row eager."""
    contender.check(operands)
    if not row.eager and waits_for_gpu(functools.partial(contender, operands)):
        if contender.role not in ("baseline", "ours"):
            raise RuntimeError("it waits for the GPU, so no graph can capture it")
        row.eager = True


def _call_on_set(contender: Contender, operand_sets: Sequence[Any], index: int) -> None:
    contender(operand_sets[index])


def _timing(suite: Race, contender: Contender, operands: Any, us: float) -> Measurement:
    case, plans = contender.case, contender.plans(torch.device("cuda"))
    return Measurement(
        contender.role,
        us,
        plan=describe_plans(plans) or None,
        predicted_us=sum(plan.predicted_us for plan in plans.values()) if plans else None,
        peak_bytes=peak_bytes(functools.partial(contender, operands)) if suite.peak_memory else None,
        weight_gb_s=case.weight_bytes / us / 1e3 if suite.weight_bandwidth and isinstance(case, GroupedCase) else None,
        sms=getattr(contender, "options", {}).get("sms"),
    )
