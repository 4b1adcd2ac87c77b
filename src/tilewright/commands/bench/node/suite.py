"""The `collective` suite: its shapes, and the run on every rank, which compiles, races each case, then stresses."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterator, Sequence

import torch

from tilewright.commands.bench.candidates import compile_ahead, ours
from tilewright.commands.bench.cases import COLLECTIVES, Case, CollectiveCase
from tilewright.commands.bench.lone_rank import FLUX_SHAPES, WEIGHT_LAYOUTS
from tilewright.commands.bench.moe import MoeCase
from tilewright.commands.bench.node.experts import race_experts
from tilewright.commands.bench.node.racing import CaseRace
from tilewright.commands.bench.node.stress import stress
from tilewright.commands.bench.results import AUTO, Figure, NodeResult, NodeRow, Row
from tilewright.runtime.devices import has_triton
from tilewright.tuning.world import Failure, Seat, World

NAME = "collective"
DESCRIPTION = "products with a collective, against torch.mm and the group's own collective"
EXPERTS = "moe"
"""Beside the suite's name, it asks for the expert layer's cases."""
NodeCase = CollectiveCase | MoeCase

_FULL_SIZE = (
    *(Case(m, 8192, k) for k in (1024, 3584) for m in (64, 512, 2048)),
    *(Case(*shape, layout=layout) for shape in FLUX_SHAPES for layout in WEIGHT_LAYOUTS),
)
_SMALL = (Case(256, 256, 256),)


def cases_for(seat: Seat, given: Sequence[Case]) -> list[CollectiveCase]:
    """The shapes given, as they are. Otherwise the suite's, whose all-gathers swap N and K to move as many bytes."""
    shapes = given or (_FULL_SIZE if seat.backend == "nccl" else _SMALL)
    cases = []
    for collective in COLLECTIVES:
        for shape in shapes:
            n, k = (shape.k, shape.n) if collective == "all_gather" and not given else (shape.n, shape.k)
            cases.append(CollectiveCase(shape.m, n, k, layout=shape.layout, collective=collective, ranks=seat.ranks))
    return cases


def default_backend(seat: Seat) -> str:
    """The backend of the unfused routes' GEMMs. Where timings mean nothing, they are not worth compiling."""
    return "torch" if seat.shares_gpu else "auto"


def run_suite(
    world: World, given: Sequence[NodeCase], backend: str, result: NodeResult, after_step: Callable[[], None]
) -> None:
    """Fill `result` as the suite goes, alike on every rank. There is a step for each case, and one more."""
    seat, doing = world.seat, "compiling"
    cases = [case for case in given if isinstance(case, CollectiveCase)]
    try:
        world.together(lambda: _compile(seat, cases, backend))
        for case in cases:
            row, doing = NodeRow(case), str(case)
            result.rows.append(row)
            CaseRace(world, case, backend, row).run()
            if seat.has_link:  # symmetric memory cannot draw on torch's cache
                world.together(torch.cuda.empty_cache)
            world.together(after_step)
        for layer in (case for case in given if isinstance(case, MoeCase)):
            doing = str(layer)
            result.figures += race_experts(world, layer, backend)
            world.together(after_step)
        if cases:
            doing = "the stress test"
            figure, errors = stress(world, cases[0].dtype, backend if seat.has_link else "torch")
            result.figures.append(figure)
            result.errors += errors
        world.together(after_step)
    except Failure as failure:
        result.errors.append(f"every rank stopped at {doing}: {failure}")
    else:
        result.complete = True
    result.figures += _cost_of_auto(result.rows)


def _compile(seat: Seat, cases: Sequence[CollectiveCase], backend: str) -> None:
    if seat.on_gpu and seat.leads_host and backend != "torch" and has_triton():
        compile_ahead(ours(case, backend) for case in cases)


def _cost_of_auto(rows: Sequence[Row]) -> Iterator[Figure]:
    if ratios := [(1 / row.ratios[AUTO], str(row.case)) for row in rows if AUTO in row.ratios]:
        name, (worst, case) = "time, auto with no record over the pair", max(ratios)
        yield Figure(
            f"{name}: geomean", statistics.geometric_mean(ratio for ratio, _ in ratios), "x", "lower is better"
        )
        yield Figure(f"{name}: highest", worst, "x", f"at {case}")
