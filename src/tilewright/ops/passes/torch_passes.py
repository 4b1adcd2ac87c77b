"""The passes in torch's own operations, which can be differentiated again."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tilewright.spec.activation_table import ACTIVATIONS
from tilewright.spec.activations import gate_factor, join_gate_and_up, split_gate_and_up, up_factor
from tilewright.spec.problem import Gated


class TorchPasses(NamedTuple):
    batch_invariant: bool

    def cast(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        return tensor.to(dtype)

    def clone(self, tensor: Tensor) -> Tensor:
        return tensor.clone()

    def contiguous(self, tensor: Tensor) -> Tensor:
        return tensor.contiguous()

    def flatten(self, tensor: Tensor, first: int, last: int) -> Tensor:
        """A view if there is one."""
        return tensor.flatten(first, last)

    def copy_into(self, target: Tensor, source: Tensor) -> None:
        """The shapes are equal, and no gradient flows."""
        target.copy_(source)

    def full(self, like: Tensor, shape: Sequence[int], dtype: torch.dtype, value: float) -> Tensor:
        return like.new_full(shape, value, dtype=dtype)

    def sum(self, tensor: Tensor, dims: list[int], dtype: torch.dtype, scale: float) -> Tensor:
        """`scale` times the sum along `dims`, which may be none, and are kept with size 1. It is rounded once."""
        if scale != 1:
            tensor = tensor.float() * scale
        if dims:
            # torch sums 16-bit values in fp32 by itself, but rounds the total unless it is asked for a wider one.
            tensor = tensor.sum(dims, keepdim=True, dtype=torch.promote_types(tensor.dtype, dtype))
        return tensor.to(dtype)

    def preact_gradient(self, grad: Tensor, preact: Tensor, activation: str | Gated) -> Tensor:
        """From the gradient of an activation, and its argument, to the gradient of that, in its dtype."""
        return preact_gradient(grad, preact, activation, self.batch_invariant)


def preact_gradient(grad: Tensor, preact: Tensor, activation: str | Gated, batch_invariant: bool) -> Tensor:
    by_row = batch_invariant and grad.is_cpu and type(grad) is Tensor and grad.numel() > 0
    return (_activation_backward_by_row if by_row else _activation_backward)(grad.to(preact.dtype), preact, activation)


def _activation_backward(grad: Tensor, preact: Tensor, activation: str | Gated) -> Tensor:
    if isinstance(activation, Gated):
        return _gated_backward(grad, preact, activation)
    return ACTIVATIONS[activation].backward(grad, preact)


def _gated_backward(grad: Tensor, preact: Tensor, gated: Gated) -> Tensor:
    gate, up = split_gate_and_up(preact, gated)
    argument = gate if gated.gate_scale == 1 else gate * gated.gate_scale
    grad_gate = _activation_backward(grad * up_factor(up, gated), argument, gated.activation)
    grad_up = grad * gate_factor(gate, gated)
    if gated.limit is not None:
        grad_gate = grad_gate.masked_fill(gate > gated.limit, 0)
        grad_up = grad_up.masked_fill(up.abs() > gated.limit, 0)
    return join_gate_and_up(grad_gate, grad_up, gated)


def _activation_backward_by_row(grad: Tensor, preact: Tensor, activation: str | Gated) -> Tensor:
    """On a CPU, an element's last bit depends on whether it falls in the vectorised body of a tensor or in its tail."""
    rows = zip(grad.flatten(0, -2).contiguous(), preact.flatten(0, -2), strict=True)
    return torch.stack([_activation_backward(*row, activation) for row in rows]).view(preact.shape)
