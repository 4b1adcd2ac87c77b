"""The shapes of the suite."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.commands.bench.cases import Case
from tilewright.commands.bench.collective_cases import COLLECTIVES, FLUX_SHAPES, WEIGHT_LAYOUTS, CollectiveCase
from tilewright.commands.bench.node.world import Seat

NAME = "collective"
DESCRIPTION = "products with a collective, against torch.mm and the group's own collective"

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
