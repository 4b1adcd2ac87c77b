"""The expert layer from `torch._grouped_mm` and torch's operations, with no wait for the GPU."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tilewright.commands.bench.moe_cases import MoeTensors
from tilewright.spec.activations import gate_factor, up_factor
from tilewright.spec.problem import Gated


def torch_moe(inputs: MoeTensors, expert_ids: Tensor, gated: Gated, *, gathered_gradients: bool = False) -> Tensor:
    """With `gathered_gradients`, a hand-written backward gathers rows where autograd's would scatter and add."""
    x, gate_up, down, expert_weights, gate_up_bias, down_bias = inputs
    tokens, top_k = expert_ids.shape
    experts = torch.arange(len(gate_up), device=x.device)
    sorted_ids, slots = expert_ids.flatten().sort(stable=True)
    offs = torch.searchsorted(sorted_ids, experts, right=True, out_int32=True)
    places = torch.empty_like(slots).scatter_(0, slots, torch.arange(len(slots), device=x.device))
    # Indexing the biases would make their gradient a serial sum over each expert's rows, which is far slower.
    one_hot = None if gate_up_bias is None else (sorted_ids[:, None] == experts).to(x.dtype)

    def linear(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        product = torch._grouped_mm(rows, weight.mT, offs)
        return product if bias is None or one_hot is None else product.addmm_(one_hot, bias)

    def gather(rows: Tensor, sources: Tensor, copies: Tensor) -> Tensor:
        return _Gather.apply(rows, sources, copies) if gathered_gradients else rows[sources]

    # One name throughout, so that each step's input is freed unless the backward pass needs it.
    rows = gather(x, slots // top_k, places)
    rows = linear(rows, gate_up, gate_up_bias)
    rows = _activate(rows, gated)
    rows = linear(rows, down, down_bias)
    rows = gather(rows, places, slots)
    return (rows.view(tokens, top_k, -1) * expert_weights[..., None]).sum(1)


def _activate(preact: Tensor, gated: Gated) -> Tensor:
    # Each of these has one kernel for its backward. Two slices would each fill a whole gradient with zeros.
    gate, up = preact.unflatten(-1, (-1, 2)).unbind(-1) if gated.interleaved else preact.chunk(2, -1)
    return gate_factor(gate, gated) * up_factor(up, gated)


class _Gather(torch.autograd.Function):
    """`rows[sources]`, where every row is copied equally often and `copies` lists each row's destinations in turn."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, sources: Tensor, copies: Tensor) -> Tensor:
        ctx.save_for_backward(copies)
        ctx.copies_per_row = len(sources) // len(rows)
        return rows[sources]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (copies,) = ctx.saved_tensors
        grad = grad[copies]
        return grad if ctx.copies_per_row == 1 else grad.unflatten(0, (-1, ctx.copies_per_row)).sum(1), None, None
