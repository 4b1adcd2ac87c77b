"""The two ways to multiply by a quantised weight, and what they cost beyond a 16-bit product.

Either kernel family decodes the weight *in place*, once for each row of tiles. Or a kernel *expands* it into scratch
memory, a slab at a time, for an ordinary product. A plan that repacks `b` does the second.

The constants are fitted to timings on an H200, but for the estimates `_PORTABLE_SLOWDOWN` and `_REORDER_US`.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from tilewright.planning.coefficients import Coefficients
from tilewright.planning.tiles import SLAB_GRAIN, KernelConfig, output_sizes, output_width, permutes_tokens
from tilewright.spec.plan import Request
from tilewright.spec.problem import CACHE_LINE, Coding, Device, Problem, ceil_div, round_up

MOST_EXPANDED_BYTES = 2**28
_PAIR_US = 6.06e-6
"""An SM's time for one instruction on one pair of values."""
_MULTIPLY_ADD_US = 2.55e-7
_MMA_INSTRUCTIONS = 0.57
"""What multiplying adds for a pair of decoded values."""
_ORDER_INSTRUCTIONS = 2
"""What it adds to pick pairs in the order of the tokens' columns. The products of 128 rows hide that."""
_FEW_TOKENS_INSTRUCTIONS = 3
"""All that either of the expert layer's paths adds to decoding a pair, for a few tokens."""
_START_US = 2.4
"""What a call takes beyond its steps and a 16-bit product's fixed costs."""
_PORTABLE_SLOWDOWN = 1.5
_TURNED_SLOWDOWN = 1.9
"""In its place, where decoded values must be transposed, which takes them through shared memory."""
_EXPANSION_EFFICIENCY = 0.85
_SLAB_US = 6.0
"""The expansion's launch, and the idle SMs at the end of each slab's product."""
_REORDER_US = 2.5


class Slab(NamedTuple):
    """The part of a product whose weights are expanded together: some columns, of some of a stack's members."""

    problem: Problem
    """The 16-bit product of those columns, for all groups."""
    first_col: int
    first_weight: int
    weights: int


def slabs_of(problem: Problem) -> list[Slab]:
    """As few as the scratch memory allows, and of nearly equal sizes, of which the first is the largest."""
    size, weights = problem.dtype.itemsize, problem.groups.weights if problem.groups else 1
    column_bytes = round_up(problem.k * size, CACHE_LINE)
    widest = max(MOST_EXPANDED_BYTES // column_bytes // SLAB_GRAIN, 1) * SLAB_GRAIN
    width = round_up(ceil_div(problem.n, ceil_div(problem.n, widest)), SLAB_GRAIN)
    count = ceil_div(weights, ceil_div(weights, max(MOST_EXPANDED_BYTES // (width * column_bytes), 1)))
    return [
        Slab(problem._replace(n=min(width, problem.n - col), coding=None), col, first, min(count, weights - first))
        for col in range(0, problem.n, width)
        for first in range(0, weights, count)
    ]


def obstacle_in_place(problem: Problem) -> str | None:
    """Why no mainloop can decode this weight; None if the portable kernel's can."""
    coding, gated = _coding(problem), problem.epilogue.gated
    if coding.ordered and (coding.turned or problem.groups or problem.batch * problem.repeats > 1):
        return "a weight with a k_order is read in place only along its lines, and by one matrix of tokens"
    if obstacle := obstacle_in_scales(coding):
        return obstacle
    if coding.turned and gated and not gated.interleaved:
        return "gates and ups that share the weight's lines are read only from an expanded copy"
    return None


def obstacle_in_scales(coding: Coding) -> str | None:
    if coding.block[1] == 1:  # a stage would hold as many scales as values, which leaves no room for a pipeline
        return "a weight with a scale for each element of a line is read only from an expanded copy"
    if coding.format == "int4" and not coding.block[1]:  # what lies past a line's end would be scaled too
        return "int4 whose lines are no multiple of 32 long is read only from an expanded copy"
    return None


def ways(problem: Problem, request: Request) -> tuple[bool, bool]:
    """Whether a call may decode in place, and whether it may expand. They sum in different orders."""
    # Only the portable kernel decodes at every size and alignment, as `batch_invariant` needs.
    in_place = obstacle_in_place(problem) is None and not (
        request.batch_invariant and request.named_backend == "hopper"
    )
    return in_place, not (in_place and request.batch_invariant)


def stored_bytes(coding: Coding) -> float:
    """For one element of the weight."""
    lines, cols = coding.block
    beside = coding.scale_dtype.itemsize + (coding.adjusted and coding.format == "int4")
    return coding.bits / 8 + (beside / (lines * cols) if lines * cols else 0)


def costs_in_place(problem: Problem, config: KernelConfig, costs: Coefficients) -> Coefficients:
    """A kernel family's constants, changed so that a 16-bit product's price becomes that of this one."""
    coding, (m, n, k) = _coding(problem), config.tile
    instructions = _instructions(coding, problem.dtype) + _MMA_INSTRUCTIONS
    if coding.bits == 4 and not permutes_tokens(problem, config):
        instructions += _ORDER_INSTRUCTIONS * max(1 - m / 128, 0)
    step = n * k * (instructions / 2 * _PAIR_US + m * _MULTIPLY_ADD_US)
    if config.backend == "triton":
        step *= _TURNED_SLOWDOWN if coding.turned else _PORTABLE_SLOWDOWN
    else:  # its one consumer finishes each tile, and nothing hides that
        costs = costs._replace(tile=0.73, tile_per_area=0.99, park_per_area=2.86)
    share, rows = stored_bytes(coding) / problem.dtype.itemsize, problem.m * problem.batch
    weight = problem.n * problem.k * problem.dtype.itemsize * _weights_in_use(problem)
    others = rows * (problem.k * problem.dtype.itemsize + output_width(problem, problem.n) * sum(output_sizes(problem)))
    return costs._replace(
        launch=costs.launch + _START_US + _REORDER_US * coding.ordered,
        step=step,
        multiply=0,
        throttle=0,
        feed_per_kb=0,
        shared_per_kb=0,
        fill_per_mb=0,
        fill_l2_per_mb=0,
        l2_per_mb=costs.l2_per_mb * (m + n * share) / (m + n),
        dram=costs.dram * (others + weight * share) / (others + weight),
        scattered=costs.scattered * share,
    )


def time_expanded(problem: Problem, device: Device, sms: int, first_slab_us: float) -> float:
    """The time of all expansions and products, from that of the first slab's product."""
    slabs, weights = slabs_of(problem), problem.groups.weights if problem.groups else 1
    moved = weights * problem.n * problem.k * (stored_bytes(_coding(problem)) + problem.dtype.itemsize)
    expansions = moved / (device.bandwidth_gb_s * _EXPANSION_EFFICIENCY * sms / device.sms) / 1e3
    return first_slab_us * problem.n / slabs[0].problem.n + problem.repeats * (expansions + len(slabs) * _SLAB_US)


def element_us(coding: Coding, dtype: torch.dtype, device: Device) -> float:
    """The time for one element of a weight and a few tokens."""
    instructions = _instructions(coding, dtype) + _FEW_TOKENS_INSTRUCTIONS
    return max(instructions / 2 * _PAIR_US / device.sms, stored_bytes(coding) / device.bandwidth_gb_s / 1e3)


def _instructions(coding: Coding, dtype: torch.dtype) -> float:
    """For a pair of values, in `kernels/decode.py`. Scales that the dtype does not hold are applied in fp32."""
    if coding.bits == 8:
        return 9
    is_narrow = coding.scale_dtype == dtype or (coding.format == "mxfp4" and dtype == torch.bfloat16)
    return (3.75 if coding.format == "int4" else 5.25) + 4.5 * (not is_narrow)


def _weights_in_use(problem: Problem) -> int:
    return min(problem.groups.weights, problem.m * problem.batch) if problem.groups else 1


def _coding(problem: Problem) -> Coding:
    assert problem.coding
    return problem.coding
