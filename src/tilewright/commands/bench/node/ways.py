"""The ways in which a rank can run a case, and its parts alone."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

import tilewright as tw
from tilewright.commands.bench.cases import Operands
from tilewright.commands.bench.collective_cases import CollectiveCase
from tilewright.commands.bench.node.world import Seat
from tilewright.distributed import probes
from tilewright.distributed.arenas import CannotFuse
from tilewright.distributed.checks import FUNCTION_NAMES
from tilewright.distributed.routes import FUSED, WHOLE, Route
from tilewright.measure.timing import MAX_OPERAND_SETS


class Inputs(NamedTuple):
    """Cut beforehand, so that no timing includes it."""

    a: Tensor
    """As `tw.distributed` takes it."""
    padded_a: Tensor
    """With spare rows that make the shards equal, as torch needs them."""
    b: Tensor
    product: Operands
    """Of the GEMM alone."""


Way = Callable[[Inputs], Tensor]


def inputs_of(case: CollectiveCase, seat: Seat, index: int) -> Inputs:
    padded = replace(case, m=case.shard * case.ranks)
    product = padded.operands(str(seat.place), seat.rank * MAX_OPERAND_SETS + index)
    if not case.gathers:
        return Inputs(product.a[: case.m], product.a, product.b, product)
    shard = product.a[seat.rank * case.shard :][: case.shard]
    return Inputs(shard[: case.exchange.rows_of(seat.rank)], shard, product.b, product)


def gemm_alone(inputs: Inputs) -> Tensor:
    return torch.mm(inputs.product.a, inputs.b)


def collective(case: CollectiveCase) -> Callable[[Tensor], Tensor]:
    """The group's own, on equal shards."""
    shard, rows = case.shard, case.shard * case.ranks
    # From torch 2.13 the older names warn.
    reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
    all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor

    def scatter(partial: Tensor) -> Tensor:
        total = partial.new_empty(shard, case.n)
        reduce_scatter(total, partial)
        return total

    def gather(own: Tensor) -> Tensor:
        whole = own.new_empty(rows, case.k)
        all_gather(whole, own.contiguous())
        return whole

    def reduce(partial: Tensor) -> Tensor:
        dist.all_reduce(partial)
        return partial

    return {"reduce_scatter": scatter, "all_gather": gather, "all_reduce": reduce}[case.collective]


def collective_alone(case: CollectiveCase, seat: Seat) -> Way:
    """On zeros, which repeated sums cannot overflow."""
    shape = (case.shard, case.k) if case.gathers else (case.shard * case.ranks, case.n)
    move, message = collective(case), torch.zeros(shape, dtype=case.exchange.dtype, device=seat.place)
    return lambda inputs: move(message)


def plain_pair(case: CollectiveCase) -> Way:
    move = collective(case)
    if case.gathers:
        return lambda inputs: torch.mm(move(inputs.padded_a), inputs.b)
    return lambda inputs: move(torch.mm(inputs.padded_a, inputs.b))


def our_function(case: CollectiveCase) -> tuple[Callable[..., Tensor], dict[str, Any]]:
    """With the keywords that the case needs."""
    return getattr(tw.distributed, FUNCTION_NAMES[case.collective]), {"gathered_size": case.m} if case.gathers else {}


def ours(case: CollectiveCase, route: Route, backend: str) -> Callable[[Tensor, Tensor], Tensor]:
    """The whole route is asked for as `auto`, which takes it when there is no record."""
    function, keywords = our_function(case)
    if route == FUSED:
        return lambda a, b: function(a, b, method="fused", **keywords)
    if route == WHOLE:
        return lambda a, b: function(a, b, backend=backend, **keywords)

    def pipelined(a: Tensor, b: Tensor) -> Tensor:
        with probes.forced(route):
            return function(a, b, method="unfused", backend=backend, **keywords)

    return pipelined


def obstacle_to_fusing(case: CollectiveCase, a: Tensor, b: Tensor) -> str | None:
    """Found by trying, so it sets up the arena and compiles. All ranks get the same answer."""
    try:
        ours(case, FUSED, "auto")(a, b)
    except RuntimeError as error:
        if not isinstance(error.__cause__, CannotFuse):
            raise
        return str(error.__cause__)
    return None


def assert_took(route: Route) -> None:
    if (taken := probes.last_route()) != route:
        raise AssertionError(f"the call ran as {taken}, not as {route}")
