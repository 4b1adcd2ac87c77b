"""Check and time every route of one call, on the group itself."""

from __future__ import annotations

import itertools
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from tilewright.distributed import dispatch, fusing
from tilewright.distributed.arenas import CannotFuse, synchronize
from tilewright.distributed.calls import RankCall, setting_of
from tilewright.distributed.channel import OPERATION, CallKey, name_ranks
from tilewright.distributed.checks import communication_of
from tilewright.distributed.groups import state_of, survey
from tilewright.distributed.routes import WHOLE, Choice, Route, pipelined
from tilewright.distributed.subjects import subject_of
from tilewright.spec.call import Call, Operand

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

LEAST_GAIN = 0.05
"""A route replaces a simpler one only if it saves more than this share of the time."""
BASELINE = "the baseline"
_PIPELINES = ((2, 16), (4, 16), (4, 32), (8, 16))
"""Chunks, and SMs left free."""
_ALL_PIPELINES = tuple(itertools.product((2, 3, 4, 8, 16), (8, 16, 32)))
_FUSED_TILES = 2
_ROUNDS = 5
_ROUND_S = 0.01
_MOST_REPEATS = 50
_BASELINE_SLACK = 2
"""It rounds after each step of the epilogue."""
_FP8_NAN = 0x7F

Baseline = Callable[[RankCall, "ProcessGroup"], Tensor]
Runner = Route | str
"""A route, or `BASELINE`."""


class Outcome(NamedTuple):
    """The same on every rank."""

    routes: tuple[Route, ...]
    samples_us: dict[Route, list[float]]
    """Of the routes that passed both checks: in each round, one call's time on the slowest rank."""
    faults: dict[Route, str]
    """Of those that were wrong, or had failed before."""
    obstacles: dict[Route, str]
    """Of those that cannot run."""
    baseline_us: list[float] | None

    @property
    def us(self) -> dict[Route, float]:
        return {route: statistics.median(samples) for route, samples in self.samples_us.items()}

    @property
    def distrusts_fused(self) -> bool:
        """All tiles share one protocol, so a fault with one may be a race that the others have won by luck."""
        return any(route.is_fused for route in self.faults)

    @property
    def choice(self) -> Choice:
        return choose({route: us for route, us in self.us.items() if not (route.is_fused and self.distrusts_fused)})


class Contest:
    """Every rank takes the same steps, as each decision rests on values that all have gathered."""

    def __init__(self, group: ProcessGroup, like: Call, tracked: str, *, save: bool, exhaustive: bool) -> None:
        self._state = state = state_of(group)
        self._group, self._saves, self._is_exhaustive = group, save, exhaustive
        self._tries_fused = communication_of(like).method != "unfused"
        self._baseline: Baseline | None = None
        self.under_way: Runner | None = None
        """What is to blame if `decide` raises."""
        try:
            self._generator = torch.Generator(like.a.values.device)
            self._generator.manual_seed(state.channel.rank + 1)
            own = _with_new_tensors(like)
            self._scale_a = own.a.scale
            self._fill(own.a.values, own.a.scale)
            self._fill(own.b.values, own.b.scale, 1 / math.sqrt(max(len(own.b.values), 1)))
            for addend in (own.epilogue.bias, own.epilogue.c):  # the same on every rank
                if addend is not None:
                    addend.normal_(generator=torch.Generator(addend.device).manual_seed(0))
            setting = setting_of(own, tracked, state.channel.rank, state.channel.ranks)
            self.call, results, _ = dispatch.prepare(own, tracked, setting)
            self._subject = subject_of(setting, like, tracked)
        except Exception as error:
            state.refuse(error)
            raise
        self.shape = results.out.shape
        asked = {
            OPERATION: f"tuning {setting.terms.values[OPERATION]}",
            "save": str(save),
            "exhaustive": str(exhaustive),
        }
        self._terms = CallKey(setting.terms.values | asked)

    def decide(self, failed: Mapping[Route, str] | None = None, baseline: Baseline | None = None) -> Outcome:
        """The routes that `failed` are not run again. With a baseline, the whole route too is checked, against it."""
        self._state.channel.agree(self._terms)
        routes, faults, obstacles = self._routes(), dict(failed or {}), dict[Route, str]()
        self._baseline = baseline

        def check() -> list[Route]:
            for route in routes[1:]:
                try:
                    if route not in faults | obstacles and (wrong := self._ranks_that_differ(route)):
                        faults[route] = f"its result differs from the plain pair's on {wrong}"
                except CannotFuse as error:
                    obstacles[route] = str(error)
            return [route for route in routes if route not in faults | obstacles]

        if baseline and (wrong := self._ranks_that_differ(BASELINE)):
            self.under_way = WHOLE
            raise RuntimeError(f"its result differs from torch's on {wrong}")
        samples = self._time([*check(), *[BASELINE] * bool(baseline)])
        sound = {route: samples[route] for route in check()}
        self.under_way = None
        return Outcome(routes, sound, faults, obstacles, samples.get(BASELINE))

    def keep(self, outcome: Outcome) -> bool:
        """Record the choice, if that was asked. Returns whether later processes will find it."""
        if not self._saves:
            return False
        state, place, saved = self._state, self._subject.place, False
        state.records.topologies[place] = survey(state.channel, self._group, place)
        try:
            if state.channel.rank == 0:
                saved = state.records.save(self._subject, outcome.choice, outcome.us, self._tries_fused)
        except Exception as error:  # a warning may be one
            state.refuse(error)
            raise
        return state.channel.gather("keeping a route", saved)[0]

    def _routes(self) -> tuple[Route, ...]:
        """Whole comes first. Ranks may differ in their cards, so all take the list of rank 0."""
        call, exhaustive = self.call, self._is_exhaustive
        pipelines = _ALL_PIPELINES if exhaustive else _PIPELINES
        routes = [WHOLE, *dict.fromkeys(pipelined(chunks, spare * call.a.is_cuda) for chunks, spare in pipelines)]
        if self._tries_fused:
            routes += fusing.routes_for(call)[: None if exhaustive else _FUSED_TILES]
        votes = self._state.channel.gather("listing the routes", [route.code for route in routes])[0]
        return tuple(map(Route.of_code, votes))

    def _fill(self, operand: Tensor, scale: Tensor | None, deviation: float = 1.0) -> None:
        if operand.dtype.itemsize > 1:
            operand.normal_(0, deviation, generator=self._generator)
            return
        # The tensor cores sum small integers exactly, so routes differ by no more than they do in 16 bits.
        operand.copy_(torch.empty_like(operand, dtype=torch.int8).random_(-2, 3, generator=self._generator))
        if scale is not None:
            scale.uniform_(deviation / 2, deviation, generator=self._generator)

    def _run(self, runner: Runner) -> Tensor:
        """With the same steps on the host as a call that a record sends this way."""
        self.under_way = runner
        if not isinstance(runner, Route):
            assert self._baseline
            return self._baseline(self.call, self._group)
        self._state.channel.agree(self._terms)
        dispatch.take(self._state, self._group, self.call, self._terms, runner, insists=True)
        return self.call.out

    def _settle(self, topic: str, value: Any = None) -> list[Any]:
        synchronize(self.call.a.device)
        self._state.raise_any_fault()
        return self._state.channel.gather(topic, value)

    def _ranks_that_differ(self, runner: Runner) -> str | None:
        """From the whole route, on new inputs, or data that an earlier call left behind would look right."""
        call = self.call
        kept = () if runner == BASELINE else (call.preact, call.gathered)
        outputs = [output for output in (call.out, *kept) if output is not None]
        self._fill(call.as_operand(call.a), self._scale_a)
        self._run(WHOLE)
        expected = [output.clone() for output in outputs]
        self._settle("running the reference")
        for output in outputs:
            output.fill_(math.nan if output.is_floating_point() else _FP8_NAN)
        outputs[0] = self._run(runner)
        slack = _BASELINE_SLACK if runner == BASELINE else 1
        equal = all(_is_close(*pair, call, slack) for pair in zip(outputs, expected, strict=True))
        wrong = [rank for rank, same in enumerate(self._settle("comparing routes", equal)) if not same]
        return name_ranks(wrong) if wrong else None

    def _time(self, runners: Sequence[Runner]) -> dict[Runner, list[float]]:
        """They take turns, so that a drifting clock favours none."""
        slowest = max(self._settle("sizing the timings", self._seconds(WHOLE, 1)))
        repeats = min(math.ceil(_ROUND_S / slowest), _MOST_REPEATS)
        own = [[self._seconds(runner, repeats) for runner in runners] for _ in range(_ROUNDS)]
        rounds = torch.tensor(self._settle("sharing the timings", own), dtype=torch.float64, device="cpu").amax(0)
        return dict(zip(runners, (rounds.T * 1e6).tolist(), strict=True))

    def _seconds(self, runner: Runner, repeats: int) -> float:
        self._settle("starting a timing")
        start = time.perf_counter()
        for _ in range(repeats):
            self._run(runner)
        synchronize(self.call.a.device)
        return (time.perf_counter() - start) / repeats


def choose(times: Mapping[Route, float]) -> Choice:
    fastest = min((route for route in times if not route.is_fused), key=times.__getitem__)
    unfused = fastest if times[fastest] < (1 - LEAST_GAIN) * times[WHOLE] else WHOLE
    best = min(times, key=times.__getitem__)
    return Choice(best if times[best] < (1 - LEAST_GAIN) * times[fastest] else unfused, unfused)


def _with_new_tensors(call: Call) -> Call:
    """The same call on unfilled tensors of the same layouts."""
    a, b, bias, c, out, _, scale_a, scale_b = (
        None if each is None else torch.empty_like(each) for each in call.tensors
    )
    epilogue = call.epilogue._replace(bias=bias, c=c)
    return call._replace(a=Operand(a, scale_a), b=Operand(b, scale_b), epilogue=epilogue, out=out)


def _is_close(result: Tensor, expected: Tensor, call: RankCall, slack: float) -> bool:
    """The routes round their sums in different places. A lost, stale or doubled tile is off by far more."""
    if not (result.numel() and result.is_floating_point()):
        return torch.equal(result, expected)
    rounding = slack * max(torch.finfo(result.dtype).eps, torch.finfo(torch.float16).eps)
    rounding *= 4 if call.exchange.gated else 1  # a large gate magnifies the error of its up value
    size = expected.abs().float()
    # An element may be small only because its terms cancel.
    size += torch.linalg.vector_norm(size) / math.sqrt(size.numel())
    allowed = size.mul_(rounding * 2 * math.sqrt(call.exchange.ranks))
    return bool((result.float() - expected).abs_().le(allowed).all())
