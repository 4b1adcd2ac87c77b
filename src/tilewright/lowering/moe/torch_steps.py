"""The steps in torch's own operations. Dropped slots are masked, not filtered out, so no shape depends on the ids."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.lowering.moe.steps import ROW_DTYPE, Quantized, Routing, RowGradients
from tilewright.lowering.quantize import on_torch
from tilewright.spec.activations import activate
from tilewright.spec.problem import Gated


class TorchSteps(NamedTuple):
    preact_gradient: Callable[[Tensor, Tensor, str | Gated, bool], Tensor]
    """From the gradient of an activation, and its argument, to the gradient of that."""
    batch_invariant: bool

    def sort(self, expert_ids: Tensor, experts: int) -> Routing:
        ids = expert_ids.flatten()
        routed = (ids >= 0) & (ids < experts)
        by_row, slots = ids.where(routed, experts).int().sort(stable=True)
        ends = torch.searchsorted(by_row, torch.arange(experts, device=ids.device), right=True, out_int32=True)
        rows = torch.empty_like(by_row).scatter_(0, slots, torch.arange(len(ids), device=ids.device).int())
        return Routing(ends, by_row, slots.int(), rows.where(routed, -1).view(expert_ids.shape))

    def gather(self, tokens: Tensor, routing: Routing) -> Tensor:
        return tokens.index_select(0, routing.slots // max(routing.rows.shape[1], 1))

    def gather_quantized(self, tokens: Tensor, routing: Routing) -> Quantized:
        values, scale = self.quantize(tokens)
        return self.gather(values.view(torch.uint8), routing).view(ROW_DTYPE), self.gather(scale, routing)

    def quantize(self, rows: Tensor) -> Quantized:
        return on_torch.quantize(rows, "1x128", ROW_DTYPE)

    def combine(self, rows: Tensor, routing: Routing, weights: Tensor | None) -> Tensor:
        total = rows.new_zeros(routing.rows.shape[0], rows.shape[1], dtype=torch.float32)
        for choice, chosen in enumerate(routing.rows.unbind(1)):
            term = rows.index_select(0, chosen.clamp(min=0)).float()
            if weights is not None:
                term *= weights[:, choice, None].float()
            total += term.masked_fill_(chosen[:, None] < 0, 0)
        return total.to(rows.dtype)

    def differentiate(self, job: RowGradients, routing: Routing, activation: str | Gated | None) -> None:
        count, experts = len(routing.slots), len(routing.ends)
        dropped = routing.experts[:, None] == experts
        weights = _by_row(job.weights, routing)
        sums = weights.new_zeros(count, 1)
        # On a CPU, an element's last bit depends on whether it falls in the vectorised body of a tensor or in its tail.
        for rows in [slice(row, row + 1) for row in range(count)] if self.batch_invariant else [slice(None)]:
            preact = job.preact[rows].float()
            hidden = activate(preact, activation)
            if job.grad_hidden is not None:
                grad = job.grad_hidden[rows].float()
                sums[rows] = (grad * hidden).sum(1, keepdim=True)
                if job.grad_preact is not None:
                    grad = grad * weights[rows]
                    grad = grad if activation is None else self.preact_gradient(grad, preact, activation, False)
                    job.grad_preact[rows] = grad.masked_fill(dropped[rows], 0)
            if job.bias is not None and job.grad_rows is not None:
                bias = job.bias.index_select(0, routing.experts[rows].clamp(max=experts - 1))
                sums[rows] += (job.grad_rows[rows].float() * bias.float()).sum(1, keepdim=True)
            if job.weighted is not None:
                job.weighted[rows] = hidden * weights[rows]
        if job.grad_weights is not None:
            job.grad_weights.copy_(sums.view(-1)[routing.rows].masked_fill_(routing.rows < 0, 0))

    def sum_by_expert(self, rows: Tensor, routing: Routing, weights: Tensor | None, out: Tensor) -> None:
        if rows.numel() == 0:
            out.zero_()
            return
        terms = rows.float() if weights is None else rows.float() * _by_row(weights, routing)
        # Unlike index_add_, this adds in a fixed order on a GPU too.
        out.copy_(torch.segment_reduce(terms, "sum", offsets=F.pad(routing.ends, (1, 0)), initial=0, unsafe=True))


def _by_row(weights: Tensor, routing: Routing) -> Tensor:
    return weights.flatten().index_select(0, routing.slots).float()[:, None]
