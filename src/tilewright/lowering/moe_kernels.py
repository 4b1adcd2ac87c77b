"""The expert layer's steps on our kernels. Nothing that follows the number of tokens is compiled in."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.kernels.moe import sort
from tilewright.kernels.moe.arguments import Choices, QuantizedTokenConfig, TokenConfig
from tilewright.kernels.moe.tokens import combine_rows, differentiate_rows, spread_quantized, spread_tokens, sum_columns
from tilewright.lowering import quantize as on_kernels
from tilewright.lowering.launcher import (
    BlockShape,
    Launcher,
    activation_arguments,
    fills_vectors,
    hinted,
    next_power_of_two,
    scalars,
    vectors,
)
from tilewright.lowering.moe_steps import ROW_DTYPE, QuantizedRows, Routing, RowGradients
from tilewright.runtime.launch import map_leaves
from tilewright.spec.problem import SCALE_BLOCK, Gated, ceil_div, round_up

COMPARE = BlockShape(8, 512, 256)
COUNT = BlockShape(1, 128, 128)
SCAN = BlockShape(256, 8, 256)
"""Its rows bound the number of chunks."""
PLACE = BlockShape(1, 256, 256)
TOKENS = BlockShape(2, 1024, 256)
"""Few rows, so that a few tokens are spread over the card."""
TOKENS_BY_ELEMENT = BlockShape(8, 256, 256)
QUANTIZED_TOKENS = BlockShape(32, SCALE_BLOCK, 128)
DIFFERENTIATE = BlockShape(16, 256, 512)
DIFFERENTIATE_PAIRS = BlockShape(8, 256, 512)
"""For interleaved gates and ups, where a row of a block takes twice the threads."""
ADD_DOTS = BlockShape(64, 32, 256)
COLUMN_SUMS = BlockShape(64, 64, 256)

MOST_COMPARED_SLOTS = 2048
"""Comparing takes quadratic time, and its keys, of up to (E + 1) times the slots, must fit 31 bits."""
MOST_TABLE_CELLS = 2**20
MOST_CHOICES_AT_ONCE = 8


class KernelSteps(NamedTuple):
    launcher: Launcher

    def sort(self, expert_ids: Tensor, experts: int) -> Routing:
        count, top_k = expert_ids.shape
        slots = count * top_k
        ends = expert_ids.new_empty(experts, dtype=torch.int32)
        routing = Routing(ends, ends.new_empty(slots), ends.new_empty(slots), ends.new_empty(count, top_k))
        choices = Choices(scalars(expert_ids), max(top_k, 1), slots, experts)
        if slots <= MOST_COMPARED_SLOTS:
            units = ceil_div(slots + experts, COMPARE.rows)
            self.launcher.launch(sort.sort_by_comparing, units, COMPARE, (ends, routing, choices))
            return routing

        most_chunks = min(SCAN.rows, MOST_TABLE_CELLS // (experts + 1))
        chunk_slots = round_up(ceil_div(slots, most_chunks), COUNT.cols)
        chunks = ceil_div(slots, chunk_slots)
        counts, lower = ends.new_empty(chunks, experts + 1), ends.new_empty(chunks, experts + 1)
        ranks = ends.new_empty(slots)
        self.launcher.launch(sort.count_chunks, chunks, COUNT, (counts, lower, ranks, choices, chunk_slots))
        self.launcher.launch(
            sort.scan_chunks, ceil_div(experts + 1, SCAN.cols), SCAN, (counts, lower, ends, chunks, experts)
        )
        placing = (counts, ranks, routing, choices, chunk_slots)
        self.launcher.launch(sort.place_slots, ceil_div(slots, PLACE.cols), PLACE, placing)
        return routing

    def gather(self, tokens: Tensor, routing: Routing) -> Tensor:
        out = tokens.new_empty(routing.slots.shape[0], tokens.shape[1])
        self.spread(tokens, routing.rows, out)
        return out

    def spread(self, tokens: Tensor, rows: Tensor, out: Tensor) -> None:
        """`gather` for some of the tokens, given their part of a routing's `rows`."""
        self._walk_tokens(spread_tokens, rows, (vectors(tokens), vectors(out)), out.shape[1])

    def gather_quantized(self, tokens: Tensor, routing: Routing) -> QuantizedRows:
        (count, top_k), width = routing.rows.shape, tokens.shape[1]
        values = tokens.new_empty(count * top_k, width, dtype=ROW_DTYPE)
        scale = tokens.new_empty(count * top_k, ceil_div(width, SCALE_BLOCK), dtype=torch.float32)
        shape = on_kernels.fitted(QUANTIZED_TOKENS, tokens)
        units = ceil_div(count, shape.rows) * scale.shape[1]
        arguments = (
            routing.rows,
            on_kernels.stack_of(tokens.unsqueeze(0)),
            values.view(torch.uint8),
            scale,
            top_k,
            units,
        )
        fields = (*on_kernels.format_fields(self.launcher.device, ROW_DTYPE), _choices_at_once(top_k))
        self.launcher.launch(spread_quantized, units, shape, arguments, QuantizedTokenConfig, *fields)
        return values, scale

    def quantize(self, rows: Tensor) -> QuantizedRows:
        return on_kernels.quantize(self.launcher, rows, "1x128", ROW_DTYPE)

    def combine(self, rows: Tensor, routing: Routing, weights: Tensor | None) -> Tensor:
        out = rows.new_empty(routing.rows.shape[0], rows.shape[1])
        matrices = (vectors(rows), vectors(out), scalars(weights))
        self._walk_tokens(combine_rows, routing.rows, matrices, out.shape[1])
        return out

    def differentiate(self, job: RowGradients, routing: Routing, activation: str | Gated | None) -> None:
        width, shape = job.preact.shape[1], DIFFERENTIATE
        if isinstance(activation, Gated):
            width //= 2
            shape = DIFFERENTIATE_PAIRS if activation.interleaved else DIFFERENTIATE
        self._differentiate(job, routing, activation, width, shape.fitted(width, job.preact))

    def add_dots(self, job: RowGradients, dots: Tensor, routing: Routing) -> None:
        """Fill only the job's `grad_weights`, from the `dots` of a backward epilogue, which has done the rest."""
        rest: Any = dict.fromkeys(("preact", "grad_preact", "weighted"))
        shape = ADD_DOTS if job.bias is None else DIFFERENTIATE.fitted(job.bias.shape[1], dots)
        self._differentiate(job._replace(grad_hidden=dots.mT, **rest), routing, None, dots.shape[0], shape)

    def _differentiate(
        self, job: RowGradients, routing: Routing, activation: str | Gated | None, width: int, shape: BlockShape
    ) -> None:
        gating, *config = activation_arguments(activation)
        matrices = map_leaves(vectors, job)
        matrices = matrices._replace(weights=scalars(job.weights), grad_weights=scalars(job.grad_weights))
        widths = (hinted(width), None if job.bias is None else hinted(job.bias.shape[1]))
        arguments = (routing.slots, routing.experts, matrices, _choices(routing), *widths, gating)
        units = ceil_div(routing.slots.shape[0], shape.rows)
        self.launcher.launch(differentiate_rows, units, shape, arguments, *config)

    def sum_by_expert(self, rows: Tensor, routing: Routing, weights: Tensor | None, out: Tensor) -> None:
        experts, width = out.shape
        matrices = (vectors(rows), vectors(out), scalars(weights))
        arguments = (routing.ends, routing.slots, *matrices, _choices(routing), hinted(width))
        self.launcher.launch(sum_columns, experts * ceil_div(width, COLUMN_SUMS.cols), COLUMN_SUMS, arguments)

    def _walk_tokens(self, kernel: Any, rows: Tensor, matrices: tuple[Any, ...], width: int) -> None:
        count, top_k = rows.shape
        shape = TOKENS if fills_vectors(width, matrices[0].base) else TOKENS_BY_ELEMENT
        units = ceil_div(count, shape.rows) * ceil_div(width, shape.cols)
        arguments = (rows, *matrices, count, top_k, hinted(width))
        self.launcher.launch(kernel, units, shape, arguments, TokenConfig, _choices_at_once(top_k))


def _choices_at_once(top_k: int) -> int:
    return min(next_power_of_two(top_k), MOST_CHOICES_AT_ONCE)


def _choices(routing: Routing) -> Choices:
    return Choices(None, max(routing.rows.shape[1], 1), routing.slots.shape[0], routing.ends.shape[0])
