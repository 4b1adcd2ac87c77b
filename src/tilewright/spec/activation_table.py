"""All that the host knows of each activation. Its device code is in `kernels/activations.py`, which needs Triton."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class ActivationDefinition(NamedTuple):
    """One activation's row in `ACTIVATIONS`."""

    forward: Callable[[Tensor], Tensor]
    backward: Callable[[Tensor, Tensor], Tensor]
    """From the result's gradient, and the argument, to the argument's gradient. It must itself be differentiable."""
    gated_name: str
    """What a `Gated` with this activation is called."""
    steepest_slope: float
    """The error bound multiplies the argument's error by it."""
    cost: float
    """For the planner: what it adds to the epilogue of a 128×256 tile, in microseconds."""
    exact: bool = False
    """The device code adds no error. Otherwise it may add 2**-19 of the argument."""
    gated_name_in_calls: bool = True
    """Whether `activation=` takes `gated_name`. Otherwise only shape files do."""


def _silu_backward(grad: Tensor, x: Tensor) -> Tensor:
    if not torch.is_grad_enabled():
        return torch.ops.aten.silu_backward(grad, x)
    sigmoid = x.sigmoid()  # torch's fused kernel has no derivative
    return grad * sigmoid * (1 + x * (1 - sigmoid))


ACTIVATIONS = {
    "relu": ActivationDefinition(
        F.relu,
        lambda grad, x: torch.ops.aten.threshold_backward(grad, x, 0),
        gated_name="reglu",
        steepest_slope=1.0,
        cost=0.2,
        exact=True,
        gated_name_in_calls=False,
    ),
    "gelu": ActivationDefinition(
        F.gelu,
        lambda grad, x: torch.ops.aten.gelu_backward(grad, x),
        gated_name="geglu",
        steepest_slope=1.13,
        cost=2.5,
    ),
    "gelu_tanh": ActivationDefinition(
        lambda x: F.gelu(x, approximate="tanh"),
        lambda grad, x: torch.ops.aten.gelu_backward(grad, x, approximate="tanh"),
        gated_name="geglu_tanh",
        steepest_slope=1.13,
        cost=2.5,
    ),
    "silu": ActivationDefinition(F.silu, _silu_backward, gated_name="swiglu", steepest_slope=1.1, cost=2.0),
}

GATES = {definition.gated_name: name for name, definition in ACTIVATIONS.items()}
"""From each gated name to the activation of its gate."""
GATES_IN_CALLS = {gated_name: name for gated_name, name in GATES.items() if ACTIVATIONS[name].gated_name_in_calls}
ACTIVATION_NAMES = (*ACTIVATIONS, *GATES_IN_CALLS)
"""The strings that `activation=` takes."""
