"""Race the routes of one product on all ranks, and record the fastest."""

from __future__ import annotations

import inspect
import itertools
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from tilewright.distributed import dispatch, functions, fusing
from tilewright.distributed.arenas import CannotFuse, is_capturing
from tilewright.distributed.calls import RankCall, setting_of
from tilewright.distributed.channel import OPERATION, CallKey, name_ranks
from tilewright.distributed.checks import DIM_NAMES, FUNCTION_NAMES, communication_of
from tilewright.distributed.groups import GroupState, check_group, state_of, survey
from tilewright.distributed.library import dual_of
from tilewright.distributed.records import route_key
from tilewright.distributed.routes import WHOLE, Choice, Route, pipelined
from tilewright.measure.stand_ins import fill_operand
from tilewright.measure.timing import in_turns, race
from tilewright.runtime.devices import synchronize
from tilewright.spec.call import Call, Communication, Epilogue, Operand
from tilewright.spec.plan import Request
from tilewright.spec.problem import Exchange, dtype_name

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
"""The baseline may be so many times further off, as it rounds after each step of the epilogue."""
_FP8_NAN = 0x7F

Baseline = Callable[[RankCall, "ProcessGroup"], Tensor]
Runner = Route | str
"""A route, or `BASELINE`."""


class Outcome(NamedTuple):
    """What a race of routes found, which is the same on every rank."""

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
        """Whether any fused tile failed. All share one protocol, so the others may have passed by luck."""
        return any(route.is_fused for route in self.faults)

    @property
    def choice(self) -> Choice:
        return choose({route: us for route, us in self.us.items() if not (route.is_fused and self.distrusts_fused)})


class RankTimer:
    """Times the ways to make one call, on all ranks together. A subclass says how to run one."""

    def __init__(self, state: GroupState, place: torch.device, plainest: Any) -> None:
        self._state, self._place, self._plainest = state, place, plainest

    def time(self, runners: Sequence[Any]) -> dict[Any, list[float]]:
        """One call's microseconds on the slowest rank, in each round."""
        slowest = max(self._settle("sizing the timings", self._seconds(self._plainest, 1)))
        repeats = min(math.ceil(_ROUND_S / slowest), _MOST_REPEATS)
        own = in_turns(runners, _ROUNDS, lambda runner, turn: 1e6 * self._seconds(runner, repeats))
        by_rank = self._settle("sharing the timings", list(own.values()))
        return dict(
            zip(runners, torch.tensor(by_rank, dtype=torch.float64, device="cpu").amax(0).tolist(), strict=True)
        )

    def _run(self, runner: Any) -> Tensor:
        raise NotImplementedError

    def _settle(self, topic: str, value: Any = None) -> list[Any]:
        synchronize(self._place)
        self._state.raise_any_fault()
        return self._state.channel.gather(topic, value)

    def _seconds(self, runner: Any, repeats: int) -> float:
        self._settle("starting a timing")
        start = time.perf_counter()
        for _ in range(repeats):
            self._run(runner)
        synchronize(self._place)
        return (time.perf_counter() - start) / repeats


class RouteRace(RankTimer):
    """Checks and times every route of one call, on the group itself.

    Every rank takes the same steps, as each decision rests on values that all have gathered.
    """

    def __init__(self, group: ProcessGroup, like: Call, tracked: str, *, save: bool, exhaustive: bool) -> None:
        state = state_of(group)
        super().__init__(state, like.a.values.device, WHOLE)
        self._group, self._saves, self._is_exhaustive = group, save, exhaustive
        self._tries_fused = communication_of(like).method != "unfused"
        self._baseline: Baseline | None = None
        self.under_way: Runner | None = None
        """What is to blame if `decide` raises."""
        with state.refusing():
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
            self._key = route_key(setting, like, tracked)
        self.shape = results.out.shape
        asked = {
            OPERATION: f"tuning {setting.call_key.values[OPERATION]}",
            "save": str(save),
            "exhaustive": str(exhaustive),
        }
        self._call_key = CallKey(setting.call_key.values | asked)

    def decide(self, failed: Mapping[Route, str] | None = None, baseline: Baseline | None = None) -> Outcome:
        """Race the routes, but not those that `failed` before. The whole route is checked against any baseline."""
        self._state.channel.agree(self._call_key)
        routes, failed, obstacles = self._routes(), dict(failed or {}), dict[Route, str]()
        self._baseline = baseline

        def fault_of(runner: Runner) -> str | None:
            if not isinstance(runner, Route) or runner == WHOLE:  # they have been compared with each other
                return None
            try:
                wrong = self._ranks_that_differ(runner)
            except CannotFuse as error:
                obstacles[runner] = str(error)
                return "it cannot run"
            return wrong and f"its result differs from the plain pair's on {wrong}"

        if baseline and (wrong := self._ranks_that_differ(BASELINE)):
            self.under_way = WHOLE
            raise RuntimeError(f"its result differs from torch's on {wrong}")
        runners: list[Runner] = [*(route for route in routes if route not in failed), *[BASELINE] * bool(baseline)]
        samples, found = race(runners, fault_of, self.time, checks_twice=True)
        self.under_way = None
        sound = {route: samples[route] for route in routes if route in samples}
        faults = failed | {route: found[route] for route in routes if route in found and route not in obstacles}
        return Outcome(routes, sound, faults, obstacles, samples.get(BASELINE))

    def keep(self, outcome: Outcome) -> bool:
        """Record the choice, if that was asked. Returns whether later processes will find it."""
        if not self._saves:
            return False
        state, place, saved = self._state, self._key.place, False
        state.records.topologies[place] = survey(state.channel, self._group, place)
        with state.refusing():
            if state.channel.rank == 0:
                saved = state.records.save(self._key, outcome.choice, outcome.us, self._tries_fused)
        return state.channel.gather("keeping a route", saved)[0]

    def _routes(self) -> tuple[Route, ...]:
        """The routes to try, the whole one first. Ranks may differ in their cards, so all take rank 0's list."""
        call, exhaustive = self.call, self._is_exhaustive
        routes = unfused_routes(exhaustive, call.a.is_cuda)
        if self._tries_fused:
            routes += fusing.routes_for(call)[: None if exhaustive else _FUSED_TILES]
        votes = self._state.channel.gather("listing the routes", [route.code for route in routes])[0]
        return tuple(map(Route.of_code, votes))

    def _fill(self, operand: Tensor, scale: Tensor | None, std: float = 1.0) -> None:
        # The tensor cores sum small integers exactly, so 8-bit routes differ by no more than 16-bit ones.
        fill_operand(operand, scale, std, self._generator, exact=True)

    def _run(self, runner: Runner) -> Tensor:
        """Make the call, with the same steps on the host as when a record sends it this way."""
        self.under_way = runner
        if not isinstance(runner, Route):
            assert self._baseline
            return self._baseline(self.call, self._group)
        self._state.channel.agree(self._call_key)
        dispatch.take(self._state, self._group, self.call, self._call_key, runner, insists=True)
        return self.call.out

    def _ranks_that_differ(self, runner: Runner) -> str | None:
        """The ranks whose result is not the whole route's. The inputs are new, or stale data would look right."""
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


def unfused_routes(exhaustive: bool, on_gpu: bool) -> list[Route]:
    """Those that are worth a race, the whole one first."""
    pipelines = _ALL_PIPELINES if exhaustive else _PIPELINES
    return [WHOLE, *dict.fromkeys(pipelined(chunks, spare * on_gpu) for chunks, spare in pipelines)]


def choose(times: Mapping[Route, float]) -> Choice:
    """The fastest routes, where a simpler one wins unless it loses by more than `LEAST_GAIN`."""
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
    """Whether two routes differ only by their rounding. A lost, stale or doubled tile is off by far more."""
    if not (result.numel() and result.is_floating_point()):
        return torch.equal(result, expected)
    rounding = slack * max(torch.finfo(result.dtype).eps, torch.finfo(torch.float16).eps)
    rounding *= 4 if call.exchange.gated else 1  # a large gate magnifies the error of its up value
    size = expected.abs().float()
    # An element may be small only because its terms cancel.
    size += torch.linalg.vector_norm(size) / math.sqrt(size.numel())
    allowed = size.mul_(rounding * 2 * math.sqrt(call.exchange.ranks))
    return bool((result.float() - expected).abs_().le(allowed).all())


class Trial(NamedTuple):
    route: Any
    time_us: float | None
    """Of one call on the slowest rank; None if it did not run, or was wrong."""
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
    saved: bool = False
    """Later processes will find its record."""

    def __str__(self) -> str:
        exchange = self.exchange
        title = (
            f"{FUNCTION_NAMES[exchange.collective]} {exchange.leads * exchange.rows}x{exchange.n}x{exchange.k} "
            f"{dtype_name(exchange.dtype)} on {exchange.ranks} rank{'s' * (exchange.ranks > 1)}"
        )
        return table_of(title, self.trials, self.choice) + (f"\nbackward: {self.backward}" if self.backward else "")


def table_of(title: str, trials: Sequence[Trial], choice: object) -> str:
    lines, width = [title], max(len(str(trial.route)) for trial in trials)
    for route, time_us, objection in trials:
        outcome = objection or f"{time_us:10.1f} us{'  <- chosen' * (route == choice)}"
        lines.append(f"  {route!s:{width}}  {outcome}")
    return "\n".join(lines)


def check_tuning(save: object, exhaustive: object, place: torch.device) -> None:
    for name, value in (("save", save), ("exhaustive", exhaustive)):
        if not isinstance(value, bool):
            raise TypeError(f"{name}={value!r} is not a bool; pass True or False")
    if is_capturing(place):
        raise RuntimeError("tw.distributed.tune waits for the GPU; call it before the graph's capture begins")


def tune_product(
    function: Callable[..., Any],
    a: functions.Matrix,
    b: functions.Matrix,
    group: ProcessGroup | None = None,
    *,
    save: bool,
    exhaustive: bool,
    **options: Any,
) -> Tuning:
    group = check_group(group)
    state = state_of(group)
    state.raise_any_fault()
    with state.refusing():
        call, tracked = parse(function, a, b, group, options)
        check_tuning(save, exhaustive, call.a.values.device)
    with torch.no_grad(), state.in_step():
        forward = RouteRace(group, call, tracked, save=save, exhaustive=exhaustive)
        found = _tuning_of(forward)
        (a, b), needs = call.matrices[:2], [name in tracked.split() for name in "ab"]
        dual = dual_of(call, a.shape, a.new_empty((*forward.shape[:-1], b.shape[1])), b.mT, *needs)
        if dual is None or not needs[0]:
            return found
        return replace(found, backward=_tuning_of(RouteRace(group, dual, "", save=save, exhaustive=exhaustive)))


def parse(
    function: Callable[..., Any],
    a: functions.Matrix,
    b: functions.Matrix,
    group: ProcessGroup,
    options: dict[str, Any],
) -> tuple[Call, str]:
    """A public function's arguments, as it would pass them on."""
    collective: Any = next((key for key, name in FUNCTION_NAMES.items() if function is getattr(functions, name)), None)
    if collective is None:
        names = ", ".join(FUNCTION_NAMES.values())
        raise TypeError(f"function={function!r} has no routes; pass one of tw.distributed's {names}, moe")
    bound = inspect.signature(function).bind(a, b, **options)
    bound.apply_defaults()
    given = bound.arguments
    dim = given.get(DIM_NAMES.get(collective, ""), 0)
    gathering = (given.get("gathered_size"), given.get("return_gathered", False))
    call = Call(
        Operand(a, given["scale_a"]),
        Operand(b, given["scale_b"]),
        Epilogue(*(given[name] for name in ("bias", "activation", "c", "alpha", "beta", "out_dtype"))),
        Request(given["sms"], backend=given["backend"]),
        out=given["out"],
        fast_accum=given["fast_accum"],
        communication=Communication(collective, given["method"], dim, *gathering),
    )
    return functions.to_record(functions.normalized(call), group.rank(), group.size())


def _tuning_of(routes: RouteRace) -> Tuning:
    outcome = routes.decide()
    objections = outcome.faults | {route: f"cannot run: {why}" for route, why in outcome.obstacles.items()}
    if outcome.distrusts_fused:
        objections |= {route: "the kernel failed with another tile" for route in outcome.us if route.is_fused}
    trials = tuple(Trial(route, outcome.us.get(route), objections.get(route)) for route in outcome.routes)
    return Tuning(routes.call.exchange, trials, outcome.choice.best, saved=routes.keep(outcome))
