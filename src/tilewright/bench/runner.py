"""Run suites: compile, check every contender against float64, then race those that passed."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch

from tilewright.bench.cases import Case, Operands
from tilewright.bench.compiling import compile_ahead
from tilewright.bench.contenders import Contender
from tilewright.bench.results import Row, SuiteResult, Timing
from tilewright.bench.suites import Race, Suite
from tilewright.bench.timing import race


def compile_suites(suites: Iterable[Suite], backend: str) -> None:
    contenders: list[Contender] = []
    for suite in (each for each in suites if isinstance(each, Race)):
        for case in suite.cases:
            with contextlib.suppress(ValueError):  # the case's own row will report it
                contenders += suite.contenders(case, backend)
    compile_ahead(contenders)


def step_count(suite: Suite) -> int:
    return len(suite.cases if isinstance(suite, Race) else suite.probes)


def run_suite(suite: Suite, backend: str, result: SuiteResult, after_step: Callable[[], None]) -> None:
    """Fill `result` as the suite goes. A failure is recorded there, and ends the suite only if it broke the GPU."""
    try:
        for _ in _steps(suite, backend, result):
            after_step()
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
    except RuntimeError as error:
        result.errors.append(f"the GPU can run nothing more in this process: {_one_line(error)}")
    else:
        result.complete = True


def race_case(suite: Race, case: Case, backend: str) -> Row:
    row = Row(case)
    with recording_failure(row.errors):
        contenders = suite.contenders(case, backend)
        operands = {
            each: [each.operands("cuda", seed) for seed in range(case.operand_sets)]
            for each in dict.fromkeys(contender.case for contender in contenders)
        }
        accurate = []
        for contender in contenders:
            with recording_failure(row.errors, f"{contender.name}: "):
                contender.check(operands[contender.case][0])
                accurate.append(contender)
        if accurate:
            calls = {each.name: functools.partial(_call_on_set, each, operands[each.case]) for each in accurate}
            times = race(calls, [(index,) for index in range(case.operand_sets)])
            row.timings = {each.name: _timing(each, times[each.name]) for each in accurate}
    return row


@contextlib.contextmanager
def recording_failure(errors: list[str], prefix: str = "") -> Iterator[None]:
    """One failure must not cost the rest of a long run."""
    try:
        yield
    except Exception as error:
        errors.append(prefix + _one_line(error))


def _steps(suite: Suite, backend: str, result: SuiteResult) -> Iterator[None]:
    if isinstance(suite, Race):
        for case in suite.cases:
            result.rows.append(race_case(suite, case, backend))
            yield
    else:
        for probe in suite.probes:
            with recording_failure(result.errors):
                result.figures.extend(probe(backend))
            yield


def _call_on_set(contender: Contender, operand_sets: Sequence[Operands], index: int) -> None:
    contender(operand_sets[index])


def _timing(contender: Contender, us: float) -> Timing:
    plan = contender.plan(torch.device("cuda"))
    return Timing(contender.role, us) if plan is None else Timing(contender.role, us, plan.summary, plan.predicted_us)


def _one_line(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"
