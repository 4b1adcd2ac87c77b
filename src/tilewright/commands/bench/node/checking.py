"""Hold a rank's result to float64."""

from __future__ import annotations

import math

import torch
import torch.distributed as dist
from torch import Tensor

from tilewright.commands.bench.collective_cases import CollectiveCase
from tilewright.commands.bench.node.ways import Inputs, Way, collective
from tilewright.commands.bench.node.world import Seat
from tilewright.measure.accuracy import epsilon

_MOST_ROWS_IN_FULL = 1024
_ROW_STEP = 31
"""It visits every tile, and in time each row within one."""
_SPLIT_K_ROUNDINGS = 4
"""cuBLAS may round parts of a sum to 16 bits, and those are of the typical size even where the sum is small."""


def find_error(case: CollectiveCase, seat: Seat, way: Way, inputs: Inputs, generator: torch.Generator) -> str | None:
    """Run it on new values of `a`, or what an earlier call left in memory would look right. All ranks must call it."""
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
    dtype, a, b = whole_a.dtype, whole_a[: case.m : step].double(), inputs.b.double()
    tf32 = a.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"
    exact, terms = a @ b, 1 if case.gathers else case.ranks
    rounded = (terms + 1) / 2 * exact.abs() + _SPLIT_K_ROUNDINGS * math.sqrt(case.k)
    bound = epsilon(dtype, case.k, tf32=tf32) * (a.abs_() @ b.abs_()) + torch.finfo(dtype).eps * rounded
    if not case.gathers:
        dist.all_reduce(exact)
        dist.all_reduce(bound)
    return exact, bound
