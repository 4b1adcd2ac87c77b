"""Time every route on the group itself, and record the fastest that gives the right result."""

from __future__ import annotations

import inspect
import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from tilewright.distributed import dispatch, functions
from tilewright.distributed.arenas import CannotFuse, is_capturing, synchronize
from tilewright.distributed.calls import Call
from tilewright.distributed.checks import DIM_NAMES, FUNCTION_NAMES, Asked, Tensors
from tilewright.distributed.groups import GroupState, check_group, state_of
from tilewright.distributed.library import dual_of
from tilewright.distributed.routes import FUSED, WHOLE, Record, Route, pipelined
from tilewright.distributed.terms import OPERATION, Terms, name_ranks
from tilewright.ops.checks import Options
from tilewright.problem import Exchange, dtype_name

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

LEAST_GAIN = 0.05
"""A route replaces a simpler one only if it saves more than this share of the time."""
_PIPELINES = ((2, 16), (4, 16), (4, 32), (8, 16))
"""Chunks, and SMs left free."""
_ROUNDS = 5
_ROUND_S = 0.01
_MOST_REPEATS = 50


class Trial(NamedTuple):
    route: Route
    time_us: float | None
    """Of one call on the slowest rank; None if it was not timed."""
    objection: str | None = None
    """Why it cannot be chosen."""


@dataclass(frozen=True)
class Tuning:
    """What `tune` found, which is the same on every rank. `str` gives a table."""

    exchange: Exchange
    trials: tuple[Trial, ...]
    choice: Route
    backward: Tuning | None = None
    """Of the call that the backward pass makes."""

    def __str__(self) -> str:
        exchange, width = self.exchange, max(len(str(trial.route)) for trial in self.trials)
        lines = [
            f"{FUNCTION_NAMES[exchange.collective]} {exchange.leads * exchange.rows}x{exchange.n}x{exchange.k} "
            f"{dtype_name(exchange.dtype)} on {exchange.ranks} rank{'s' * (exchange.ranks > 1)}"
        ]
        for route, time_us, objection in self.trials:
            outcome = objection or f"{time_us:10.1f} us{'  <- chosen' * (route == self.choice)}"
            lines.append(f"  {route!s:{width}}  {outcome}")
        return "\n".join(lines) + (f"\nbackward: {self.backward}" if self.backward else "")


def tune(
    function: Callable[..., Any], a: Tensor, b: Tensor, group: ProcessGroup | None = None, **options: Any
) -> Tuning:
    """Time `function(a, b, group, **options)` by every route, so that later calls like it take the fastest.

    Every rank must call it, and it waits for the GPU. It runs on random tensors laid out like the arguments, which it
    neither reads nor writes. Fused is chosen only if it gives the plain pair's result and saves more than 5% on the
    slowest rank. If `a` or `b` needs a gradient, the backward pass's call is tuned too.

    The choice lasts as long as the group. It holds for these shapes and dtypes, this epilogue and this budget.

    Args:
        function: `matmul_reduce_scatter`, `all_gather_matmul` or `matmul_all_reduce`.
        options: That function's keywords. With `method="unfused"`, fused is not tried.

    Returns:
        The timings and the choice. Print it to see them.
    """
    group = check_group(group)
    state = state_of(group)
    state.raise_any_fault()
    try:
        tensors, asked, tracked = parse(function, a, b, group, options)
        if is_capturing(a.device):
            raise RuntimeError("tw.distributed.tune waits for the GPU; call it before the graph's capture begins")
    except (TypeError, ValueError, RuntimeError) as error:
        state.refuse(error)
        raise
    with torch.no_grad(), state.in_step():
        forward = _Contest(state, group, tensors, asked, tracked)
        trials, choice = forward.decide()
        backward = None
        dual = dual_of(asked, tensors.a.shape, "a" in tracked.split(), "b" in tracked.split())
        if dual is not None and "a" in tracked.split():
            grad = tensors.a.new_empty((*forward.shape[:-1], b.shape[1]))
            contest = _Contest(state, group, Tensors(grad, tensors.b.mT), dual, "")
            backward = Tuning(contest.call.exchange, *contest.decide())
    return Tuning(forward.call.exchange, trials, choice, backward)


def parse(
    function: Callable[..., Any], a: Tensor, b: Tensor, group: ProcessGroup, options: dict[str, Any]
) -> tuple[Tensors, Asked, str]:
    """A public function's arguments, as it would pass them on."""
    collective: Any = next((key for key, name in FUNCTION_NAMES.items() if function is getattr(functions, name)), None)
    if collective is None:
        names = ", ".join(FUNCTION_NAMES.values())
        raise TypeError(f"function={function!r} has no routes; pass one of tw.distributed's {names}")
    bound = inspect.signature(function).bind(a, b, **options)
    bound.apply_defaults()
    given = bound.arguments
    asked = Asked(
        collective,
        given["method"],
        given["alpha"],
        given["beta"],
        Options(given["activation"], given["out_dtype"], given["sms"], backend=given["backend"]),
        given.get(DIM_NAMES.get(collective, ""), 0),
        given.get("gathered_size"),
        given.get("return_gathered", False),
    )
    tensors = functions.with_autocast(Tensors(a, b, given["bias"], given["c"], given["out"]), asked)
    return tensors, *functions.to_record(tensors, asked, group.rank(), group.size())


class _Contest:
    """Every rank takes the same steps, as each decision rests on values that all have gathered."""

    def __init__(self, state: GroupState, group: ProcessGroup, like: Tensors, asked: Asked, tracked: str) -> None:
        self._state, self._group, self._tries_fused = state, group, asked.method != "unfused"
        try:
            self._generator = torch.Generator(like.a.device)
            self._generator.manual_seed(state.channel.rank + 1)
            a, b, bias, c, out = (None if tensor is None else torch.empty_like(tensor) for tensor in like)
            assert a is not None and b is not None
            self._fill(b, 1 / math.sqrt(max(len(b), 1)))
            for addend in (bias, c):  # the same on every rank
                if addend is not None:
                    addend.normal_(generator=torch.Generator(a.device).manual_seed(0))
            self.call, terms, results, _ = dispatch.prepare(state, Tensors(a, b, bias, c, out), asked, tracked)
        except Exception as error:
            state.refuse(error)
            raise
        self.shape = results.out.shape
        self._terms = Terms(terms.values | {OPERATION: f"tuning {terms.values[OPERATION]}"})

    def decide(self) -> tuple[tuple[Trial, ...], Route]:
        self._state.channel.agree(self._terms)
        on_gpu = self.call.a.is_cuda
        pipelines = dict.fromkeys(pipelined(chunks, spare_sms * on_gpu) for chunks, spare_sms in _PIPELINES)
        routes = [WHOLE, *pipelines, *[FUSED] * self._tries_fused]
        objections = self._objections(routes)
        times = self._time([route for route in routes if route not in objections])
        # Again with other inputs, or data that an earlier call left behind would look right.
        objections |= self._objections(list(times))
        trials = tuple(Trial(route, times.get(route), objections.get(route)) for route in routes)
        record = choose({route: time_us for route, time_us in times.items() if route not in objections})
        self._state.records[self.call.key] = record
        return trials, record.best

    def _fill(self, tensor: Tensor, deviation: float = 1.0) -> None:
        tensor.normal_(0, deviation, generator=self._generator)

    def _run(self, route: Route) -> None:
        dispatch.take(self._state, self._group, self.call, self._terms, route, insists=route == FUSED)

    def _settle(self, topic: str, value: Any = None) -> list[Any]:
        synchronize(self.call.a.device)
        self._state.raise_any_fault()
        return self._state.channel.gather(topic, value)

    def _objections(self, routes: list[Route]) -> dict[Route, str]:
        """The first route is the reference."""
        call, objections = self.call, {}
        outputs = [output for output in (call.out, call.preact, call.gathered) if output is not None]
        self._fill(call.a)
        self._run(routes[0])
        expected = [output.clone() for output in outputs]
        for route in routes[1:]:
            for output in outputs:
                output.fill_(math.nan)
            try:
                self._run(route)
            except CannotFuse as error:
                objections[route] = f"cannot run: {error}"
                continue
            equal = all(_is_close(*pair, call) for pair in zip(outputs, expected, strict=True))
            if wrong := [rank for rank, same in enumerate(self._settle("comparing routes", equal)) if not same]:
                objections[route] = f"its result differs from the plain pair's on {name_ranks(wrong)}"
        return objections

    def _time(self, routes: list[Route]) -> dict[Route, float]:
        """The routes take turns, so that a drifting clock favours none."""
        slowest = max(self._settle("sizing the timings", self._seconds(routes[0], 1)))
        repeats = min(math.ceil(_ROUND_S / slowest), _MOST_REPEATS)
        own = [[self._seconds(route, repeats) for route in routes] for _ in range(_ROUNDS)]
        rounds = torch.tensor(self._settle("sharing the timings", own), dtype=torch.float64, device="cpu").amax(0)
        return {route: statistics.median(times) * 1e6 for route, times in zip(routes, rounds.T.tolist(), strict=True)}

    def _seconds(self, route: Route, repeats: int) -> float:
        self._settle("starting a timing")
        start = time.perf_counter()
        for _ in range(repeats):
            self._run(route)
        synchronize(self.call.a.device)
        return (time.perf_counter() - start) / repeats


def choose(times: dict[Route, float]) -> Record:
    fastest = min((route for route in times if route != FUSED), key=times.__getitem__)
    unfused = fastest if times[fastest] < (1 - LEAST_GAIN) * times[WHOLE] else WHOLE
    return Record(FUSED if times.get(FUSED, math.inf) < (1 - LEAST_GAIN) * times[fastest] else unfused, unfused)


def _is_close(result: Tensor, expected: Tensor, call: Call) -> bool:
    """The routes round their sums in different places. A lost, stale or doubled tile is off by far more."""
    if not result.numel():
        return True
    rounding = max(torch.finfo(result.dtype).eps, torch.finfo(torch.float16).eps)
    rounding *= 4 if call.exchange.gated else 1  # a large gate magnifies the error of its up value
    size = expected.abs().float()
    # An element may be small only because its terms cancel.
    size += torch.linalg.vector_norm(size) / math.sqrt(size.numel())
    allowed = size.mul_(rounding * 2 * math.sqrt(call.exchange.ranks))
    return bool((result.float() - expected).abs_().le(allowed).all())
