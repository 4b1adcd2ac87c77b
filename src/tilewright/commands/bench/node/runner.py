"""Run the suite on every rank: compile, race each case, then stress."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterator, Sequence

import torch

from tilewright.commands.bench.collective_cases import CollectiveCase
from tilewright.commands.bench.compiling import compile_ahead
from tilewright.commands.bench.contenders import ours
from tilewright.commands.bench.node.racing import CaseRace
from tilewright.commands.bench.node.stress import stress
from tilewright.commands.bench.node.world import Failure, Seat, World
from tilewright.commands.bench.results import AUTO, Figure, NodeResult, NodeRow, Row
from tilewright.runtime.devices import has_triton


def default_backend(seat: Seat) -> str:
    """That of the unfused routes' GEMMs. Where timings mean nothing, they are not worth compiling."""
    return "torch" if seat.shares_gpu else "auto"


def run_suite(
    world: World, cases: Sequence[CollectiveCase], backend: str, result: NodeResult, after_step: Callable[[], None]
) -> None:
    """Fill `result` as the suite goes, alike on every rank. There is a step for each case, and one more."""
    seat, doing = world.seat, "compiling"
    try:
        world.together(lambda: _compile(seat, cases, backend))
        for case in cases:
            row, doing = NodeRow(case), str(case)
            result.rows.append(row)
            CaseRace(world, case, backend, row).run()
            if seat.has_link:  # symmetric memory cannot draw on torch's cache
                world.together(torch.cuda.empty_cache)
            world.together(after_step)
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
