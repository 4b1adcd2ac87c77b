"""The ways in which a rank can run a case, its parts alone, and the check of their results."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

import tilewright as tw
from tilewright.commands.bench.cases import CollectiveCase
from tilewright.distributed import probes
from tilewright.distributed.arenas import CannotFuse
from tilewright.distributed.checks import FUNCTION_NAMES
from tilewright.distributed.routes import FUSED, WHOLE, Route
from tilewright.distributed.unfused import ALL_GATHER, REDUCE_SCATTER
from tilewright.measure.accuracy import epsilon, product_reference
from tilewright.measure.stand_ins import StandIns
from tilewright.measure.timing import MAX_OPERAND_SETS
from tilewright.tuning.world import Seat

_MOST_ROWS_IN_FULL = 1024
_ROW_STEP = 31
"""Between the rows that are checked. It visits every tile, and in time each row within one."""
_SPLIT_K_ROUNDINGS = 4
"""cuBLAS may round parts of a sum to 16 bits. In a workload those are of order 1, even where the sum is small."""


class Inputs(NamedTuple):
    """One rank's operands. They are cut beforehand, so that no timing includes that."""

    a: Tensor
    """As `tw.distributed` takes it."""
    padded_a: Tensor
    """With spare rows that make the shards equal, as torch needs them."""
    b: Tensor
    product: StandIns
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
    """The group's own collective, on equal shards."""
    shard, rows = case.shard, case.shard * case.ranks
    reduce_scatter, all_gather = getattr(dist, REDUCE_SCATTER), getattr(dist, ALL_GATHER)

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
    """The collective with no product, on zeros, which repeated sums cannot overflow."""
    shape = (case.shard, case.k) if case.gathers else (case.shard * case.ranks, case.n)
    move, message = collective(case), torch.zeros(shape, dtype=case.exchange.dtype, device=seat.place)
    return lambda inputs: move(message)


def plain_pair(case: CollectiveCase) -> Way:
    move = collective(case)
    if case.gathers:
        return lambda inputs: torch.mm(move(inputs.padded_a), inputs.b)
    return lambda inputs: move(torch.mm(inputs.padded_a, inputs.b))


def our_function(case: CollectiveCase) -> tuple[Callable[..., Tensor], dict[str, Any]]:
    """The function of `tw.distributed` for a case, and the keywords that it needs."""
    return getattr(tw.distributed, FUNCTION_NAMES[case.collective]), {"gathered_size": case.m} if case.gathers else {}


def ours(case: CollectiveCase, route: Route, backend: str) -> Callable[[Tensor, Tensor], Tensor]:
    """Our call by one route. The whole one is asked for as `auto`, which takes it when there is no record."""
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
    """Why the fused kernel cannot run, alike on all ranks. It tries, and so sets up the arena and compiles."""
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


def obstacle_to_torch_fused(case: CollectiveCase, seat: Seat) -> str | None:
    if not (seat.has_link and seat.is_local):
        return "it needs NCCL and several GPUs of one host"
    if case.collective == "all_reduce":
        return "torch has no fused all-reduce"
    return "it needs equal shards" if case.m % case.ranks else None


def torch_fused(case: CollectiveCase) -> Way:
    """Set up torch's own fused operator, which is private.

    This is what may fail on one rank alone, so it comes before any kernel that would wait for that rank.
    """
    import torch.distributed._symmetric_memory as symm_mem

    name, operators = dist.distributed_c10d._get_default_group().group_name, torch.ops.symm_mem
    symm_mem.get_symm_mem_workspace(name, case.message_bytes)
    if case.gathers:
        gather = operators.fused_all_gather_matmul
        return lambda inputs: gather(inputs.a, [inputs.b], 0, name, return_A=False)[1][0]
    scatter = operators.fused_matmul_reduce_scatter
    return lambda inputs: scatter(inputs.a, inputs.b, "sum", 0, name)


def find_error(case: CollectiveCase, seat: Seat, way: Way, inputs: Inputs, generator: torch.Generator) -> str | None:
    """What is wrong with a way's result beside float64's, if anything. All ranks must call it.

    It runs on new values of `a`, or what an earlier call left in memory would look right.
    """
    inputs.product.a.normal_(generator=generator)
    result = way(inputs)
    step = 1 if case.m <= _MOST_ROWS_IN_FULL else _ROW_STEP
    exact, bound = _reference(case, inputs, step)

    first, rows = 0, case.m
    if case.collective == "reduce_scatter":
        first, rows = seat.rank * case.shard, case.exchange.rows_of(seat.rank)
    if len(result) < rows or result.shape[1:] != (case.n,):
        return f"the result has shape {list(result.shape)}, not {[rows, case.n]}"
    if not result[:rows].isfinite().all():
        return "the result has NaN or infinity"
    sampled = result[-first % step : rows : step]
    own = slice(math.ceil(first / step), math.ceil(first / step) + len(sampled))
    wrong = int(((sampled - exact[own]).abs_() > bound[own]).sum())
    return f"{wrong} of {sampled.numel()} elements are further from float64 than rounding allows" if wrong else None


def _reference(case: CollectiveCase, inputs: Inputs, step: int) -> tuple[Tensor, Tensor]:
    """Every `step`th row of the whole result, and how far it may be off, in whatever order the ranks add."""
    whole_a = collective(case)(inputs.padded_a) if case.gathers else inputs.a
    tf32 = whole_a.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"
    exact, bound = product_reference(whole_a[: case.m : step], inputs.b, epsilon(whole_a.dtype, case.k, tf32=tf32))
    terms = 1 if case.gathers else case.ranks
    bound += torch.finfo(whole_a.dtype).eps * ((terms + 1) / 2 * exact.abs() + _SPLIT_K_ROUNDINGS)
    if not case.gathers:
        dist.all_reduce(exact)
        dist.all_reduce(bound)
    return exact, bound
