"""The host's time for one eager call, on a product too small for the GPU to matter."""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch

import tilewright as tw
from tilewright.commands.bench.cases import Case
from tilewright.commands.bench.compiling import compile_ahead
from tilewright.commands.bench.contenders import ours
from tilewright.commands.bench.results import Figure
from tilewright.measure.timing import ROUNDS, Call, OperandSets, rotated

CASE = Case(64, 64, 64)
CALLS_PER_ROUND = 500
MAX_M = 4096


def repeated_shape(backend: str) -> Iterator[Figure]:
    operands = CASE.operands("cuda")
    calls: dict[str, Call] = {"torch": torch.mm}
    for name, choice in (("ours", backend), ("auto", "auto")):
        ours(CASE, choice).check(operands)
        calls[name] = functools.partial(tw.matmul, backend=choice)
    torch.mm(operands.a, operands.b)
    rounds = _time_rounds(calls, [[(operands.a, operands.b)] * CALLS_PER_ROUND] * ROUNDS)
    medians = {name: statistics.median(map(statistics.fmean, times)) for name, times in rounds.items()}
    yield from _figures("repeated shape", medians, f"median of {ROUNDS} rounds at {CASE}")


def new_m_each_call(backend: str) -> Iterator[Figure]:
    """Only odd M are timed, and each only once, so no cache has met them."""
    warm_up = [ours(replace(CASE, m=2**power), backend) for power in range(1, MAX_M.bit_length())]
    compile_ahead(warm_up)
    for contender in warm_up:
        contender.check(contender.case.operands("cuda"))
    a, b, *_ = replace(CASE, m=MAX_M).operands("cuda")
    for m in range(2, MAX_M + 1, 2):
        torch.mm(a[:m], b)  # cuBLAS loads each of its kernels on first use

    unseen = [(a[:m], b) for m in range(1, MAX_M, 2)]
    calls: dict[str, Call] = {"torch": torch.mm, "ours": functools.partial(tw.matmul, backend=backend)}
    rounds = _time_rounds(calls, [unseen[turn::ROUNDS] for turn in range(ROUNDS)])
    # The mean, since a median would hide planning that only some of the calls pay for.
    means = {name: statistics.fmean(us for each in times for us in each) for name, times in rounds.items()}
    yield from _figures("new M", means, f"mean over every odd M below {MAX_M}")


def _figures(prefix: str, times: Mapping[str, float], detail: str) -> Iterator[Figure]:
    for name, us in times.items():
        yield Figure(f"{prefix}: {name}", us, "us", detail)
    yield Figure(f"{prefix}: ours over torch", times["ours"] / times["torch"], "x", "lower is better")


def _time_rounds(calls: Mapping[str, Call], rounds: Sequence[OperandSets]) -> dict[str, list[list[float]]]:
    times: dict[str, list[list[float]]] = {name: [] for name in calls}
    for turn, operand_sets in enumerate(rounds):
        for name in rotated(list(calls), turn):
            torch.cuda.synchronize()
            times[name].append(_time_calls(calls[name], operand_sets))
    return times


def _time_calls(call: Call, operand_sets: OperandSets) -> list[float]:
    """The microseconds of each call, less any call that had to load a kernel: `startup` measures those."""
    from tilewright.runtime.compiler import compiled_count  # imports Triton, which only a GPU run needs

    times = []
    for operands in operand_sets:
        kernels = compiled_count()
        start = time.perf_counter_ns()
        call(*operands)
        elapsed = time.perf_counter_ns() - start
        if compiled_count() == kernels:
            times.append(elapsed / 1e3)
    return times
