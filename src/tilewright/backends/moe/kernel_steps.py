"""The steps on our kernels. Nothing that follows the number of tokens is compiled in."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.backends.moe.steps import Routing, RowGradients
from tilewright.kernels.moe import backward, sort
from tilewright.kernels.moe.arguments import ActivationConfig, BlockConfig, Choices, Gating, Strided, TokenConfig
from tilewright.kernels.moe.tokens import combine_rows, spread_tokens
from tilewright.problem import Device, Gated, ceil_div, round_up
from tilewright.runtime import direct
from tilewright.runtime.launch import Constant, Integer, map_leaves


class Shape(NamedTuple):
    """A CTA's block, and its threads."""

    rows: int
    cols: int
    threads: int


COMPARE = Shape(8, 512, 256)
COUNT = Shape(1, 128, 128)
SCAN = Shape(256, 8, 256)
"""Its rows bound the number of chunks."""
PLACE = Shape(1, 256, 256)
TOKENS = Shape(8, 256, 256)
DIFFERENTIATE = Shape(8, 256, 256)
DIFFERENTIATE_PAIRS = Shape(4, 256, 256)
"""For interleaved gates and ups, where a row of a block takes twice the threads."""
COLUMN_SUMS = Shape(64, 64, 256)

MOST_COMPARED_SLOTS = 2048
"""Comparing takes quadratic time, and its keys, of up to (E + 1) times the slots, must fit 31 bits."""
MOST_TABLE_CELLS = 2**20
MOST_CHOICES_AT_ONCE = 8
DIFFERENTIATE_STAGES = 1
"""With more than one, blocks are loaded ahead, through shared memory."""
CTAS_PER_SM = 32
"""More than are resident, so that the hardware evens out the load."""
BUDGET_GROWTH = 2
"""Under a budget an SM has one CTA, which is this many times as tall, to keep more bytes in flight."""

_VECTOR = 8  # the most elements in an access of 16 bytes
_ABSENT = Strided(None, None, None)


class KernelSteps(NamedTuple):
    device: Device
    sms: int
    batch_invariant: bool

    def sort(self, expert_ids: Tensor, experts: int) -> Routing:
        count, top_k = expert_ids.shape
        slots = count * top_k
        ends = expert_ids.new_empty(experts, dtype=torch.int32)
        routing = Routing(ends, ends.new_empty(slots), ends.new_empty(slots), ends.new_empty(count, top_k))
        choices = Choices(_scalars(expert_ids), max(top_k, 1), slots, experts)
        if slots <= MOST_COMPARED_SLOTS:
            units = ceil_div(slots + experts, COMPARE.rows)
            self._launch(sort.sort_by_comparing, units, COMPARE, (ends, routing, choices))
            return routing

        most_chunks = min(SCAN.rows, MOST_TABLE_CELLS // (experts + 1))
        chunk_slots = round_up(ceil_div(slots, most_chunks), COUNT.cols)
        chunks = ceil_div(slots, chunk_slots)
        counts, lower = ends.new_empty(chunks, experts + 1), ends.new_empty(chunks, experts + 1)
        ranks = ends.new_empty(slots)
        self._launch(sort.count_chunks, chunks, COUNT, (counts, lower, ranks, choices, chunk_slots))
        self._launch(sort.scan_chunks, ceil_div(experts + 1, SCAN.cols), SCAN, (counts, lower, ends, chunks, experts))
        placing = (counts, ranks, routing, choices, chunk_slots)
        self._launch(sort.place_slots, ceil_div(slots, PLACE.cols), PLACE, placing)
        return routing

    def gather(self, tokens: Tensor, routing: Routing) -> Tensor:
        out = tokens.new_empty(routing.slots.shape[0], tokens.shape[1])
        self._walk_tokens(spread_tokens, routing, (_vectors(tokens), _vectors(out)), out.shape[1])
        return out

    def combine(self, rows: Tensor, routing: Routing, weights: Tensor | None) -> Tensor:
        out = rows.new_empty(routing.rows.shape[0], rows.shape[1])
        matrices = (_vectors(rows), _vectors(out), _scalars(weights))
        self._walk_tokens(combine_rows, routing, matrices, out.shape[1])
        return out

    def differentiate(self, job: RowGradients, routing: Routing, activation: str | Gated | None) -> None:
        rows, width = job.preact.shape
        shape, gating, kind = DIFFERENTIATE, Gating(None, None, None), (activation, False, False)
        if isinstance(activation, Gated):
            width //= 2
            shape = DIFFERENTIATE_PAIRS if activation.interleaved else DIFFERENTIATE
            gating, kind = _gating(activation), (activation.activation, True, activation.interleaved)
        matrices = map_leaves(_vectors, job)
        matrices = matrices._replace(weights=_scalars(job.weights), grad_weights=_scalars(job.grad_weights))
        widths = (_hinted(width), None if job.bias is None else _hinted(job.bias.shape[1]))
        arguments = (routing.slots, routing.experts, matrices, _choices(routing), *widths, gating)
        if not self.batch_invariant:  # the order of a row's sum follows the CTA's shape
            shape = self._grown(shape)
        config = (ActivationConfig, *kind, DIFFERENTIATE_STAGES)
        self._launch(backward.differentiate_rows, ceil_div(rows, shape.rows), shape, arguments, *config)

    def sum_by_expert(self, rows: Tensor, routing: Routing, weights: Tensor | None, out: Tensor) -> None:
        experts, width = out.shape
        matrices = (_vectors(rows), _vectors(out), _scalars(weights))
        arguments = (routing.ends, routing.slots, *matrices, _choices(routing), _hinted(width))
        self._launch(backward.sum_columns, experts * ceil_div(width, COLUMN_SUMS.cols), COLUMN_SUMS, arguments)

    def _walk_tokens(self, kernel: Any, routing: Routing, matrices: tuple[Any, ...], width: int) -> None:
        count, top_k = routing.rows.shape
        shape = self._grown(TOKENS)
        units = ceil_div(count, shape.rows) * ceil_div(width, shape.cols)
        at_once = min(_next_power_of_two(top_k), MOST_CHOICES_AT_ONCE)
        arguments = (routing.rows, *matrices, count, top_k, _hinted(width))
        self._launch(kernel, units, shape, arguments, TokenConfig, at_once)

    def _grown(self, shape: Shape) -> Shape:
        if self.sms == self.device.sms:
            return shape
        return Shape(shape.rows * BUDGET_GROWTH, shape.cols, shape.threads * BUDGET_GROWTH)

    def _launch(
        self, kernel: Any, units: int, shape: Shape, arguments: tuple[Any, ...], config: Any = BlockConfig, *fields: Any
    ) -> None:
        if not units:
            return
        unlimited, may_start_early = self.sms == self.device.sms, self.device.has_dependent_launch
        # A launch is bound for each size of grid, so there are few sizes. A CTA with no unit ends at once.
        ctas = min(_next_power_of_two(units), self.sms * CTAS_PER_SM if unlimited else self.sms)
        constant = _constant(config, shape.rows, shape.cols, may_start_early, *fields)
        direct.launch(kernel, ctas, shape.threads, (*arguments, constant), may_start_early and unlimited)


def _next_power_of_two(value: int) -> int:
    return 1 << max(value - 1, 0).bit_length()


@functools.cache
def _constant(config: Any, *fields: Any) -> Constant:
    return Constant(config(*fields))


@functools.lru_cache(maxsize=1024)
def _hinted(elements: int, bits: int = 32) -> Integer:
    """The compiler widens an access only as far as it knows that widths and pitches divide."""
    return Integer(elements, bits, math.gcd(elements, _VECTOR))


def _vectors(matrix: Tensor | None) -> Strided:
    """A matrix whose rows are read in vectors, if they are contiguous."""
    if matrix is None:
        return _ABSENT
    row_stride, col_stride = matrix.stride()
    if col_stride == 1:
        return Strided(matrix, _hinted(row_stride, 64), None)
    return Strided(matrix, row_stride, col_stride)


def _scalars(matrix: Tensor | None) -> Strided:
    """A matrix that is read by the element, so that one kernel serves all its layouts."""
    return _ABSENT if matrix is None else Strided(matrix, *matrix.stride())


def _choices(routing: Routing) -> Choices:
    return Choices(None, max(routing.rows.shape[1], 1), routing.slots.shape[0], routing.ends.shape[0])


def _gating(gated: Gated) -> Gating:
    return Gating(
        None if gated.limit is None else float(gated.limit),
        None if gated.gate_scale == 1 else float(gated.gate_scale),
        float(gated.up_offset) or None,
    )
