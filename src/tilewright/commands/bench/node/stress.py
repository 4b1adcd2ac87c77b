"""Mix every operation and route, back to back, on inputs and shapes that keep changing and ranks that are out of step.

The operands are -1, 0 or 1 and the sums stay small, so every route must give float64's result exactly.
"""

from __future__ import annotations

import itertools
import random
import time
from collections import Counter
from typing import NamedTuple

import torch
from torch import Tensor

import tilewright as tw
from tilewright.commands.bench.cases import COLLECTIVES, DTYPES, CollectiveCase
from tilewright.commands.bench.node import ways
from tilewright.commands.bench.results import Figure
from tilewright.distributed.routes import FUSED, WHOLE, Route, pipelined
from tilewright.tuning.world import Seat, World

_MOST_TERMS = 2048
"""A sum of so many then has a deviation of 30, and bf16 holds whole numbers up to 256."""
_OFFSETS = 509
_SKEWED_SHARE = 0.25
_LONGEST_DELAY_S = 2e-3
_CYCLES_PER_S = 1.5e9


class _Size(NamedTuple):
    rows: tuple[int, ...]
    n: int
    passes: int
    """Over every combination of operation, route and rows."""


_FULL, _SMALL = _Size((5, 1000, 4096, 4099), 2048, 30), _Size((256, 131, 200), 256, 2)


class _Operands:
    """Every rank draws all ranks' operands, so it knows each result without being told."""

    def __init__(self, seat: Seat, size: _Size, dtype: str) -> None:
        self._rank, self.k = seat.rank, max(min(_MOST_TERMS // seat.ranks, 256) // 8, 1) * 8
        generator, kind = torch.Generator().manual_seed(0), DTYPES[dtype]

        def draw(rows: int) -> Tensor:
            return torch.randint(-1, 2, (rows, seat.ranks * self.k), generator=generator).to(seat.place).double()

        a, weight = draw(max(size.rows) + _OFFSETS), draw(size.n)
        own = slice(seat.rank * self.k, (seat.rank + 1) * self.k)
        self.b = weight[:, own].to(kind).mT
        self._summed = a[:, own].to(kind), (a @ weight.mT).to(kind)
        self._gathered = a[:, : self.k].to(kind), (a[:, : self.k] @ weight[:, own].mT).to(kind)

    def at(self, case: CollectiveCase, offset: int) -> tuple[Tensor, Tensor]:
        """This rank's `a`, in new memory, and the result that it must get."""
        a, expected = (each[offset:][: case.m] for each in (self._gathered if case.gathers else self._summed))
        shard = slice(self._rank * case.shard, (self._rank + 1) * case.shard)
        if case.gathers:
            return a[shard].clone(), expected
        return a.clone(), expected[shard] if case.collective == "reduce_scatter" else expected


def stress(world: World, dtype: str, backend: str) -> tuple[Figure, list[str]]:
    """What was run, and what was wrong."""
    seat = world.seat
    size = _FULL if seat.has_link else _SMALL
    operands = world.together(lambda: _Operands(seat, size, dtype))
    trials: list[tuple[CollectiveCase, Route]] = []
    for collective, m in itertools.product(COLLECTIVES, size.rows):
        case = CollectiveCase(m, size.n, operands.k, dtype=dtype, collective=collective, ranks=seat.ranks)
        trials += [(case, WHOLE), (case, pipelined(3, 16 * seat.has_link))]
        if _can_fuse(world, case, operands):
            trials.append((case, FUSED))
    trials *= size.passes
    random.Random(0).shuffle(trials)

    is_wrong = world.together(lambda: _run(seat, trials, operands, backend))
    wrong = [any(on_ranks) for on_ranks in zip(*world.gather(is_wrong), strict=True)]
    names = [f"{case.family}, {route.kind}" for case, route in trials]
    errors = [
        f"stress: {name}: {count} of {names.count(name)} calls were wrong"
        for name, count in Counter(itertools.compress(names, wrong)).items()
    ]
    routes = ", ".join(sorted({route.kind for _, route in trials}))
    how = f"of {len(trials)}, with changing inputs and shapes and skewed ranks; routes: {routes}"
    return Figure("stress: exact results", wrong.count(False), "calls", how), errors


def _can_fuse(world: World, case: CollectiveCase, operands: _Operands) -> bool:
    return not world.together(lambda: ways.obstacle_to_fusing(case, operands.at(case, 0)[0], operands.b))


def _run(seat: Seat, trials: list[tuple[CollectiveCase, Route]], operands: _Operands, backend: str) -> list[bool]:
    """Nothing here waits for the GPU before the end, so one rank may run far ahead of another."""
    offsets, delays = itertools.cycle(random.Random(0).sample(range(_OFFSETS), _OFFSETS)), random.Random(seat.rank)
    is_wrong = []
    for (case, route), offset in zip(trials, offsets, strict=False):
        if delays.random() < _SKEWED_SHARE:
            _delay(delays.uniform(0, _LONGEST_DELAY_S), on_gpu=seat.on_gpu and delays.random() < 0.5)
        a, expected = operands.at(case, offset)
        result = ways.ours(case, route, backend)(a, operands.b)
        ways.assert_took(route)
        is_wrong.append((result != expected).any())
    tw.distributed.check()
    return torch.stack(is_wrong).tolist()


def _delay(seconds: float, on_gpu: bool) -> None:
    if on_gpu:
        torch.cuda._sleep(int(seconds * _CYCLES_PER_S))
    else:
        time.sleep(seconds)
