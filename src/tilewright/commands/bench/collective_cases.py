"""The cases of the `collective` and `collective-rank` suites: a product and the collective that goes with it."""

from __future__ import annotations

from dataclasses import dataclass

from tilewright.commands.bench.cases import DTYPES, Case
from tilewright.spec.problem import Collective, Exchange, ceil_div

COLLECTIVES: tuple[Collective, ...] = ("reduce_scatter", "all_gather", "all_reduce")
WEIGHT_LAYOUTS = ("row-col", "row-row")
FLUX_SHAPES = tuple((m, 8192, k) for k in (1024, 3584) for m in (8192, 16384, 32768))
"""Those for which `projection` has Flux's reported times."""


@dataclass(frozen=True, kw_only=True)
class CollectiveCase(Case):
    """M×N×K is the product that each rank computes: before it is summed, or after the rows of `a` are gathered."""

    collective: Collective
    ranks: int = 8
    dtype: str = "fp16"

    def __str__(self) -> str:
        return f"{super().__str__()} {self.family}"

    @property
    def family(self) -> str:
        return self.collective.replace("_", "-")

    @property
    def gathers(self) -> bool:
        return self.collective == "all_gather"

    @property
    def shard(self) -> int:
        return ceil_div(self.m, self.ranks)

    @property
    def exchange(self) -> Exchange:
        dtype = DTYPES[self.dtype]
        return Exchange(self.collective, self.ranks, 1, self.m, self.shard, self.n, self.k, dtype, dtype)

    @property
    def message_bytes(self) -> int:
        """Of the whole matrix that the collective moves."""
        return self.m * (self.k if self.gathers else self.n) * DTYPES[self.dtype].itemsize

    @property
    def sent_bytes(self) -> int:
        """By each rank, to the others. An all-reduce is a reduce-scatter and then an all-gather."""
        hops = 2 if self.collective == "all_reduce" else 1
        return hops * self.message_bytes * (self.ranks - 1) // self.ranks


ONE_RANK = (
    *(
        CollectiveCase(*shape, collective="reduce_scatter", layout=layout)
        for shape in FLUX_SHAPES
        for layout in WEIGHT_LAYOUTS
    ),
    *(
        CollectiveCase(*shape, collective="all_gather")
        for shape in ((8192, 7168, 8192), (8192, 1280, 8192), (2048, 7168, 8192))
    ),
    *(CollectiveCase(8192, 8192, k, collective="all_reduce") for k in (1024, 3584)),
)
