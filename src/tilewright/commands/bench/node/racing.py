"""Check and time one case on all ranks, and say what limits it. Each decision rests on what all have gathered."""

from __future__ import annotations

import functools
import itertools
import math
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

import tilewright as tw
from tilewright.commands.bench.cases import CollectiveCase
from tilewright.commands.bench.lone_rank import LoneRank
from tilewright.commands.bench.node import ways
from tilewright.commands.bench.node.ways import Inputs
from tilewright.commands.bench.results import (
    AUTO,
    COLLECTIVE,
    FUSED_WAY,
    GEMM,
    LATENCY,
    NO_LINK,
    PAIR,
    PIPELINED,
    TORCH_FUSED,
    NodeRow,
)
from tilewright.distributed.routes import FUSED, WHOLE, Route
from tilewright.distributed.tuning import choose
from tilewright.measure.results import Measurement, Role
from tilewright.measure.timing import REPLAY_US, elapsed_on_host_us, elapsed_us, in_turns
from tilewright.tuning.world import Failure, World

ROUNDS = 12
_ROUNDS_ON_GLOO = 3
_MOST_CALLS_IN_A_RUN = 64
_UNUSED_SEEDS = 2**24
_ROLES: dict[str, Role] = {
    PAIR: "baseline",
    AUTO: "ours",
    PIPELINED: "extra",
    FUSED_WAY: "extra",
    TORCH_FUSED: "reference",
}

Call = Callable[[Inputs], object]


class CaseRace:
    """One case's race. A wrong result goes into the row; `Failure` means that the ranks must stop."""

    def __init__(self, world: World, case: CollectiveCase, backend: str, row: NodeRow) -> None:
        self._world, self._seat, self._case, self._backend, self._row = world, world.seat, case, backend, row
        self._calls: dict[str, Call] = {}
        self._routes: dict[str, Route] = {}
        self._inputs: list[Inputs] = []
        self._lone_rank = LoneRank(NO_LINK, "component", case)
        self._generator = torch.Generator(world.seat.place).manual_seed(_UNUSED_SEEDS + world.seat.rank)

    def run(self) -> None:
        self._world.together(self._prepare)
        self._admit(PAIR, ways.plain_pair(self._case))
        self._admit_ours(AUTO, WHOLE)
        self._admit_pipelined()
        self._admit_fused()
        self._admit_torch_fused()
        us = time_on_all_ranks(self._world, self._calls, self._inputs)
        self._world.together(tw.distributed.check)  # after a fault, a fused kernel would have looked fast
        if NO_LINK in us and not self._checks_without_link():
            del us[NO_LINK]
        self._conclude(us)

    def _prepare(self) -> None:
        case, seat = self._case, self._seat
        self._inputs = [ways.inputs_of(case, seat, index) for index in range(case.operand_sets)]
        self._calls = {GEMM: ways.gemm_alone, COLLECTIVE: ways.collective_alone(case, seat)}
        if seat.ranks > 1:
            self._calls[LATENCY] = ways.collective_alone(replace(case, m=seat.ranks, n=8, k=8), seat)

    def _admit(self, name: str, way: ways.Way) -> None:
        def check() -> str | None:
            error = ways.find_error(self._case, self._seat, way, self._inputs[0], self._generator)
            if name in self._routes:
                ways.assert_took(self._routes[name])
                tw.distributed.check()
            return error

        if error := self._world.pool(self._world.together(check)):
            self._row.errors.append(f"{name}: {error}")
        else:
            self._calls[name] = way

    def _admit_ours(self, name: str, route: Route) -> None:
        call, self._routes[name] = ways.ours(self._case, route, self._backend), route
        self._admit(name, lambda inputs: call(inputs.a, inputs.b))

    def _admit_pipelined(self) -> None:
        """Admit the fastest of the pipelines that `tune` tries."""
        if self._seat.ranks == 1:
            self._row.obstacles[PIPELINED] = "one rank has no transfer to overlap"
            return
        (function, keywords), inputs = ways.our_function(self._case), self._inputs[0]
        keywords |= {"method": "unfused", "backend": self._backend, "save": False}
        tuning = self._world.together(lambda: tw.distributed.tune(function, inputs.a, inputs.b, **keywords))
        trials = [trial for trial in tuning.trials if trial.route.kind == "pipelined"]
        self._row.errors += [f"{trial.route}: {trial.objection}" for trial in trials if trial.objection]
        if sound := [trial for trial in trials if not trial.objection]:
            self._admit_ours(PIPELINED, min(sound, key=lambda trial: trial.time_us or math.inf).route)

    def _admit_fused(self) -> None:
        case, inputs = self._case, self._inputs[0]
        if obstacle := self._world.together(lambda: ways.obstacle_to_fusing(case, inputs.a, inputs.b)):
            self._row.obstacles[FUSED_WAY] = obstacle
            return
        self._admit_ours(FUSED_WAY, FUSED)
        if case.m % case.ranks == 0 and self._checks_without_link():
            lone_rank = self._lone_rank  # a cycle through `self` would keep gigabytes alive
            self._calls[NO_LINK] = lambda inputs: lone_rank(inputs.product)

    def _checks_without_link(self) -> bool:
        """Check the lone rank. Its peers are in each GPU's own memory, so a failure leaves the ranks in step."""
        try:
            self._world.together(lambda: self._lone_rank.check(self._inputs[0].product))
        except Failure as failure:
            if str(failure).startswith("OutOfMemoryError"):
                self._row.obstacles[NO_LINK] = "every rank's arena does not fit on one GPU"
            else:
                self._row.errors.append(f"{NO_LINK}: {failure}")
            return False
        return True

    def _admit_torch_fused(self) -> None:
        if obstacle := ways.obstacle_to_torch_fused(self._case, self._seat):
            self._row.obstacles[TORCH_FUSED] = obstacle
            return
        try:
            way = self._world.together(lambda: ways.torch_fused(self._case))
            self._world.together(lambda: way(self._inputs[0]))
        except Failure as failure:
            self._row.obstacles[TORCH_FUSED] = str(failure)
        else:
            self._admit(TORCH_FUSED, way)

    def _conclude(self, us: dict[str, float]) -> None:
        row, sent_bytes = self._row, self._case.sent_bytes
        for name, time_us in us.items():
            route = self._routes.get(name)
            row.timings[name] = Measurement(_ROLES.get(name, "component"), time_us, plan=str(route) if route else None)
        if self._seat.ranks == 1:
            return
        if AUTO in us:
            row.kept = str(choose({route: us[name] for name, route in self._routes.items() if name in us}).best)
        row.link_gb_s = sent_bytes / us[COLLECTIVE] / 1e3
        row.hidden_share, row.limit = hidden_share(us), limit(us, sent_bytes)


def time_on_all_ranks(
    world: World, calls: Mapping[str, Callable[[Any], object]], inputs: Sequence[Any]
) -> dict[str, float]:
    """Time all ways in turns. Each timed run follows an untimed one, which brings the ranks into line."""
    elapsed = elapsed_us if world.seat.on_gpu else elapsed_on_host_us
    rounds = ROUNDS if world.seat.backend == "nccl" else _ROUNDS_ON_GLOO
    rotation = itertools.cycle(inputs)

    def slowest(counts: dict[str, int], rounds: int) -> dict[str, float]:
        runs = {name: functools.partial(_repeat, calls[name], rotation, counts[name]) for name in calls}
        by_rank = world.gather(world.together(lambda: in_turns(runs, rounds, lambda name, turn: elapsed(runs[name]))))
        return {name: slowest_median([each[name] for each in by_rank]) / counts[name] for name in calls}

    roughly = slowest(dict.fromkeys(calls, 1), 1)
    counts = {name: min(math.ceil(REPLAY_US / max(us, 1.0)), _MOST_CALLS_IN_A_RUN) for name, us in roughly.items()}
    # Equal runs, or the chip would be hotter for the longer one.
    counts |= dict.fromkeys(calls.keys() & _ROLES.keys(), counts.get(PAIR, 1))
    return slowest(counts, rounds)


def slowest_median(samples_by_rank: list[list[float]]) -> float:
    return statistics.median(map(max, zip(*samples_by_rank, strict=True)))


def _repeat(call: Call, rotation: Iterator[Inputs], count: int) -> None:
    for inputs in itertools.islice(rotation, count):
        call(inputs)


Times = Mapping[str, float]
"""Microseconds, by candidate."""


def hidden_share(us: Times) -> float | None:
    """What the faster overlapping route saves on the faster plain one, as a share of the collective alone."""
    overlapped = [us[name] for name in (PIPELINED, FUSED_WAY) if name in us]
    if not overlapped or PAIR not in us:
        return None
    return min(max((min(us[PAIR], us.get(AUTO, us[PAIR])) - min(overlapped)) / us[COLLECTIVE], 0.0), 1.0)


def limit(us: Times, sent_bytes: int) -> str:
    """One sentence on what limits a case that sends some bytes, from measured times alone."""
    gemm, transfer = us[GEMM], us[COLLECTIVE]
    most = f"so overlap can save {min(gemm, transfer) / (gemm + transfer):.0%} at most"
    if gemm >= transfer:
        cause = f"The GEMM limits it: it takes {gemm:.0f} us and the collective {transfer:.0f}, {most}"
    elif _is_mostly_latency(us):
        cause = (
            f"Latency limits it: the collective takes {transfer:.0f} us, and {us[LATENCY]:.0f} with almost no data, "
            "so there is little transfer to hide"
        )
    else:
        cause = (
            f"The link limits it: the collective takes {transfer:.0f} us at {_rate(sent_bytes, transfer)} and the "
            f"GEMM {gemm:.0f}, {most}"
        )
    return f"{cause}; {_of_fused(us, sent_bytes)}." if FUSED_WAY in us and PAIR in us else f"{cause}."


def _of_fused(us: Times, sent_bytes: int) -> str:
    fused, pair, unlinked = us[FUSED_WAY], us[PAIR], us.get(NO_LINK)
    if fused <= pair:
        return f"fused saves {1 - fused / pair:.0%}"
    slower = f"fused is {fused / pair - 1:.0%} slower than the pair"
    if unlinked is None:
        return slower
    if unlinked >= pair:
        return f"{slower} because its kernel takes {unlinked:.0f} us even with no link"
    slower += f", though its kernel takes only {unlinked:.0f} us with no link, because"
    if _is_mostly_latency(us):
        return f"{slower} meeting its peers costs more than so small a transfer does"
    rates = f"{_rate(sent_bytes, fused)}, where the collective reaches {_rate(sent_bytes, us[COLLECTIVE])}"
    return f"{slower} it waits for the link or its peers: it sends {rates}"


def _is_mostly_latency(us: Times) -> bool:
    return us[LATENCY] >= us[COLLECTIVE] / 2


def _rate(nbytes: int, us: float) -> str:
    return f"{nbytes / us / 1e3:.3g} GB/s"
