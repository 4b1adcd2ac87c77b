"""The expert layer's steps other than its products: what a backend must do, and how torch does it.

T tokens each choose k of E experts. A slot is one choice, numbered `token * k + j`. Sorting the slots by expert gives
each a row, and each expert a group of rows. A slot whose id names no expert is dropped: its row is in no group.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.lowering import torch_quantize
from tilewright.spec.activations import activate
from tilewright.spec.problem import Gated

ROW_DTYPE = torch.float8_e4m3fn
QuantizedRows = tuple[Tensor, Tensor]
"""Rows in `ROW_DTYPE`, and the scales of their 1×128 blocks."""


class Routing(NamedTuple):
    """Contiguous int32 tensors."""

    ends: Tensor
    """[E]: where each expert's rows end."""
    experts: Tensor
    """[T k]: each row's expert, or E if it is dropped."""
    slots: Tensor
    """[T k]: each row's slot, dropped or not."""
    rows: Tensor
    """[T, k]: each slot's row, or -1 if it is dropped."""


class RowGradients(NamedTuple):
    """The backward pass through `weights * (activation(preact) @ down + bias)`, less its products.

    Outputs that are not wanted are None, as are the inputs that only those need.
    """

    preact: Tensor
    weights: Tensor
    """[T, k]."""
    grad_tokens: Tensor | None
    """[T, H]: the gradient of the layer's result."""
    grad_hidden: Tensor | None
    """For each row, its token's gradient times `down`, not yet weighted."""
    bias: Tensor | None
    grad_preact: Tensor | None
    """Output; zero in dropped rows."""
    weighted: Tensor | None
    """Output: `weights * activation(preact)`, undefined in dropped rows. It may be `grad_hidden`."""
    grad_weights: Tensor | None
    """Output; zero for dropped slots."""


class Steps(Protocol):
    """Sums are in fp32, and are rounded once."""

    def sort(self, expert_ids: Tensor, experts: int) -> Routing:
        """An expert's rows are in the order of their slots."""

    def gather(self, tokens: Tensor, routing: Routing) -> Tensor:
        """Each row's token. Dropped rows are undefined."""

    def gather_quantized(self, tokens: Tensor, routing: Routing) -> QuantizedRows:
        """`quantize(gather(tokens, routing))`, with each token quantised once."""

    def quantize(self, rows: Tensor) -> QuantizedRows:
        """As `tw.quantize` does."""

    def combine(self, rows: Tensor, routing: Routing, weights: Tensor | None) -> Tensor:
        """Each token's sum over its rows, in the order of its choices."""

    def differentiate(self, job: RowGradients, routing: Routing, activation: str | Gated | None) -> None:
        """Fill the job's outputs."""

    def sum_by_expert(self, rows: Tensor, routing: Routing, weights: Tensor | None, out: Tensor) -> None:
        """Each expert's sum over its rows. With `weights`, `rows` holds tokens, which it gathers and weights."""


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

    def gather_quantized(self, tokens: Tensor, routing: Routing) -> QuantizedRows:
        values, scale = self.quantize(tokens)
        return self.gather(values.view(torch.uint8), routing).view(ROW_DTYPE), self.gather(scale, routing)

    def quantize(self, rows: Tensor) -> QuantizedRows:
        return torch_quantize.quantize(rows, "1x128", ROW_DTYPE)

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
            if job.bias is not None and job.grad_tokens is not None:
                grad = job.grad_tokens.index_select(0, routing.slots[rows] // max(routing.rows.shape[1], 1))
                bias = job.bias.index_select(0, routing.experts[rows].clamp(max=experts - 1))
                sums[rows] += (grad.float() * bias.float()).sum(1, keepdim=True)
            if job.weighted is not None:
                job.weighted[rows] = hidden * weights[rows]
        if job.grad_weights is not None:
            job.grad_weights.copy_(sums.view(-1)[routing.rows].masked_fill_(routing.rows < 0, 0))

    def sum_by_expert(self, rows: Tensor, routing: Routing, weights: Tensor | None, out: Tensor) -> None:
        rows = rows if weights is None else self.gather(rows, routing)
        if rows.numel() == 0:
            out.zero_()
            return
        terms = rows.float() if weights is None else rows.float() * _by_row(weights, routing)
        # Unlike index_add_, this adds in a fixed order on a GPU too.
        out.copy_(torch.segment_reduce(terms, "sum", offsets=F.pad(routing.ends, (1, 0)), initial=0, unsafe=True))


def _by_row(weights: Tensor, routing: Routing) -> Tensor:
    return weights.flatten().index_select(0, routing.slots).float()[:, None]
