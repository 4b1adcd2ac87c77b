"""The `host` suite: the host's time for one call, on products too small for the GPU to matter."""

from __future__ import annotations

import contextlib
import functools
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

import tilewright as tw
from tilewright.commands.bench.candidates import ENABLED, Candidate, enabled, ours
from tilewright.commands.bench.cases import PASSES, Case, GroupedCase
from tilewright.commands.bench.results import Figure
from tilewright.measure.accuracy import assert_near
from tilewright.measure.timing import ROUNDS, Call, OperandSets, in_turns

CASE = Case(64, 64, 64)
GROUPED_CASE = GroupedCase(64, 64, 64, (16, 16, 16, 16))
CALLS_PER_ROUND = 500
LAYER_CALLS_PER_ROUND = 200
MAX_M = 4096

Mode = Literal["eager", "backward", "compiled"]
_SUFFIXES: dict[Mode, str] = {"eager": "", "backward": " with backward", "compiled": " compiled"}


def products(backend: str) -> list[Candidate]:
    """Every product that the probes make."""
    cases: list[Case | GroupedCase] = [
        *(replace(CASE, layout=layout) for layout in ("row-col", "row-row", "col-row")),
        *(replace(GROUPED_CASE, pass_name=name) for name in PASSES),
    ]
    return [*(ours(case, choice) for case in cases for choice in (backend, "auto")), *_each_range_of_m(backend)]


def repeated_shape(backend: str) -> Iterator[Figure]:
    operands = CASE.operands("cuda")
    calls: dict[str, Call] = {"torch": torch.mm}
    for name, choice in (("ours", backend), ("auto", "auto")):
        ours(CASE, choice).check(operands)
        calls[name] = functools.partial(tw.matmul, backend=choice)
    torch.mm(operands.a, operands.b)
    medians = _repeated_us(calls, (operands.a, operands.b), CALLS_PER_ROUND)
    yield from _figures("repeated shape", medians, f"median of {ROUNDS} rounds at {CASE}")


def new_m_each_call(backend: str) -> Iterator[Figure]:
    """Time calls whose M no cache has met: only odd M are timed, and each only once."""
    for candidate in _each_range_of_m(backend):
        candidate.check(candidate.case.operands("cuda"))
    a, b, *_ = replace(CASE, m=MAX_M).operands("cuda")
    for m in range(2, MAX_M + 1, 2):
        torch.mm(a[:m], b)  # cuBLAS loads each of its kernels on first use

    unseen = [(a[:m], b) for m in range(1, MAX_M, 2)]
    calls: dict[str, Call] = {"torch": torch.mm, "ours": functools.partial(tw.matmul, backend=backend)}
    rounds = _time_rounds(calls, [unseen[turn::ROUNDS] for turn in range(ROUNDS)])
    # The mean, since a median would hide planning that only some of the calls pay for.
    means = {name: statistics.fmean(us for each in times for us in each) for name, times in rounds.items()}
    yield from _figures("new M", means, f"mean over every odd M below {MAX_M}")


def linear(mode: Mode, backend: str) -> Iterator[Figure]:
    """Time `tw.linear` against `F.linear`."""
    operands = CASE.operands("cuda")
    layers: dict[str, Call] = {
        "torch": lambda x, weight: F.linear(x, weight),
        "ours": lambda x, weight: tw.linear(x, weight, backend=backend),
        "auto": lambda x, weight: tw.linear(x, weight),
    }
    yield from _layer_figures("linear", mode, layers, (operands.a, operands.b.mT), CASE)


def grouped(mode: Mode, backend: str) -> Iterator[Figure]:
    """Time `tw.grouped_matmul` against `torch._grouped_mm`."""
    operands = GROUPED_CASE.operands("cuda")
    offs = operands.bounds
    layers: dict[str, Call] = {
        "torch": lambda a, b: torch._grouped_mm(a, b, offs),
        "ours": lambda a, b: tw.grouped_matmul(a, b, offs, backend=backend),
        "auto": lambda a, b: tw.grouped_matmul(a, b, offs),
    }
    yield from _layer_figures("grouped", mode, layers, (operands.a, operands.b), GROUPED_CASE)


def under_enable(backend: str) -> Iterator[Figure]:
    """Time what `tw.enable` adds to products that it leaves with torch."""
    a, b, *_ = CASE.operands("cuda")
    cases: dict[str, tuple[Call, tuple[Tensor, ...]]] = {
        "mm": (torch.mm, (a, b)),
        "linear with a bias": (F.linear, (a, b.mT, a[0])),
    }
    for name, (call, arguments) in cases.items():

        def mean_us(is_enabled: bool, turn: int, call: Call = call, arguments: Any = arguments) -> float:
            with enabled() if is_enabled else contextlib.nullcontext():
                call(*arguments)
                return statistics.fmean(_time_calls(call, [arguments] * CALLS_PER_ROUND))

        without, within = map(statistics.median, in_turns((False, True), ROUNDS, mean_us).values())
        prefix = f"{name} under {ENABLED}"
        yield from _figures(prefix, {"torch": without, "ours": within}, f"median of {ROUNDS} rounds at {CASE}")
        yield Figure(f"{prefix}: added", within - without, "us", "the product stays with torch")


PROBES: tuple[Callable[[str], Iterator[Figure]], ...] = (
    repeated_shape,
    new_m_each_call,
    *(functools.partial(probe, mode) for mode in ("eager", "backward") for probe in (linear, grouped)),
    functools.partial(linear, "compiled"),
    under_enable,
)


def _each_range_of_m(backend: str) -> list[Candidate]:
    return [ours(replace(CASE, m=2**power), backend) for power in range(1, MAX_M.bit_length())]


def _layer_figures(
    layer: str, mode: Mode, calls: Mapping[str, Call], inputs: Sequence[Tensor], case: Case | GroupedCase
) -> Iterator[Figure]:
    """Check our results and gradients against torch's, then time all in turns."""
    if mode == "compiled":
        calls = {name: torch.compile(call, fullgraph=True, dynamic=False) for name, call in calls.items()}
    elif mode == "backward":
        inputs = [*(each.detach().requires_grad_() for each in inputs), torch.randn(case.m, case.n).to(inputs[0])]
        calls = {name: functools.partial(_gradients, call) for name, call in calls.items()}
    results: Any = {name: call(*inputs) if mode == "backward" else [call(*inputs)] for name, call in calls.items()}
    for name in ("ours", "auto"):
        for found, expected in zip(results[name], results["torch"], strict=True):
            assert_near([(found, expected.double())])
    us, prefix = _repeated_us(calls, inputs, LAYER_CALLS_PER_ROUND), layer + _SUFFIXES[mode]
    yield from (Figure(f"{prefix}: {name}", us[name], "us", f"median of {ROUNDS} rounds at {case}") for name in us)
    for name in ("ours", "auto"):
        yield Figure(f"{prefix}: torch over {name}", us["torch"] / us[name], "x", "higher is better")


def _gradients(layer: Callable[..., Any], x: Tensor, weight: Tensor, out_grad: Tensor) -> tuple[Tensor, ...]:
    return torch.autograd.grad(layer(x, weight), (x, weight), out_grad)


def _figures(prefix: str, times: Mapping[str, float], detail: str) -> Iterator[Figure]:
    for name, us in times.items():
        yield Figure(f"{prefix}: {name}", us, "us", detail)
    yield Figure(f"{prefix}: ours over torch", times["ours"] / times["torch"], "x", "lower is better")


def _repeated_us(calls: Mapping[str, Call], arguments: Sequence[Tensor], calls_per_round: int) -> dict[str, float]:
    """The median over the rounds of one call's mean time."""
    rounds = _time_rounds(calls, [[arguments] * calls_per_round] * ROUNDS)
    return {name: statistics.median(map(statistics.fmean, times)) for name, times in rounds.items()}


def _time_rounds(calls: Mapping[str, Call], rounds: Sequence[OperandSets]) -> dict[str, list[list[float]]]:
    return in_turns(calls, len(rounds), lambda name, turn: _time_calls(calls[name], rounds[turn]))


def _time_calls(call: Call, operand_sets: OperandSets) -> list[float]:
    """The microseconds of each call, less any call that had to load a kernel: `startup` measures those."""
    from tilewright.runtime.compiler import compiled_count  # imports Triton, which only a GPU run needs

    times = []
    torch.cuda.synchronize()
    for operands in operand_sets:
        kernels = compiled_count()
        start = time.perf_counter_ns()
        call(*operands)
        elapsed = time.perf_counter_ns() - start
        if compiled_count() == kernels:
            times.append(elapsed / 1e3)
    return times
