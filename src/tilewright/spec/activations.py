"""Applying an activation or a `Gated` in torch, for the torch backend, the gradients and the reference."""

from __future__ import annotations

import torch
from torch import Tensor

from tilewright.spec.activation_table import ACTIVATIONS, GATES_IN_CALLS
from tilewright.spec.problem import Gated

_NAMED_GATES = {name: Gated(activation) for name, activation in GATES_IN_CALLS.items()}


def resolve(activation: str | Gated | None) -> str | Gated | None:
    """Turn a name such as `swiglu` into its `Gated`, and leave any other activation as it is."""
    return _NAMED_GATES.get(activation, activation) if isinstance(activation, str) else activation


def activate(preact: Tensor, activation: str | Gated | None) -> Tensor:
    """Apply a resolved activation along the last dimension."""
    if activation is None:
        return preact
    if isinstance(activation, Gated):
        gate, up = split_gate_and_up(preact, activation)
        return gate_factor(gate, activation) * up_factor(up, activation)
    return ACTIVATIONS[activation].forward(preact)


def hidden_width(preact_width: int, activation: str | Gated | None) -> int:
    """The columns that a resolved activation leaves."""
    return preact_width // 2 if isinstance(activation, Gated) else preact_width


def split_gate_and_up(columns: Tensor, gated: Gated) -> tuple[Tensor, Tensor]:
    """Views of the gate columns and of the up columns."""
    if gated.interleaved:
        return columns[..., 0::2], columns[..., 1::2]
    half = columns.shape[-1] // 2
    return columns[..., :half], columns[..., half:]


def join_gate_and_up(gate: Tensor, up: Tensor, gated: Gated) -> Tensor:
    """The inverse of `split_gate_and_up`."""
    return torch.stack((gate, up), -1).flatten(-2) if gated.interleaved else torch.cat((gate, up), -1)


def gate_factor(gate: Tensor, gated: Gated) -> Tensor:
    if gated.limit is not None:
        gate = _clamp(gate, None, gated.limit)
    if gated.gate_scale == 1:
        return activate(gate, gated.activation)
    return activate(gate * gated.gate_scale, gated.activation) / gated.gate_scale


def up_factor(up: Tensor, gated: Gated) -> Tensor:
    if gated.limit is not None:
        up = _clamp(up, -gated.limit, gated.limit)
    return up if gated.up_offset == 0 else up + gated.up_offset


def _clamp(values: Tensor, least: float | None, most: float) -> Tensor:
    """A clamp whose gradient passes at the limit itself, as in our kernels. Releases of torch differ there."""
    clamped = values.clamp(least, most)
    return torch.where(clamped == values, values, clamped) if values.requires_grad else clamped
