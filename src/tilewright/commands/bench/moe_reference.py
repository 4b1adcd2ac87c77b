"""Check an expert layer's result and gradients against a float64 loop over the experts."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.commands.bench.moe_cases import MoeOperands, MoeTensors
from tilewright.spec.activations import activate
from tilewright.spec.problem import Gated

ROW_TOLERANCE = 0.02
"""A row's error over its norm plus that of a typical row. The roundings between a bf16 layer's steps use about half."""

_PER_TOKEN = ("x", "expert_weights")


def assert_layer_accurate(out: Tensor, gradients: MoeTensors | None, operands: MoeOperands, gated: Gated) -> None:
    """Only one expert's float64 tensors are alive at a time, so every row can be checked even on a large layer."""
    inputs, expert_ids, out_grad = operands
    needs_grad = gradients is not None
    x, expert_weights = (_wide(getattr(inputs, name), needs_grad) for name in _PER_TOKEN)
    stacked = {name: each for name, each in inputs._asdict().items() if name not in _PER_TOKEN and each is not None}
    exact = torch.zeros_like(x)
    for expert in range(len(inputs.gate_up)):
        tokens, slots = (expert_ids == expert).nonzero(as_tuple=True)
        own = {name: _wide(each[expert], needs_grad) for name, each in stacked.items()}
        inner = activate(F.linear(x[tokens], own["gate_up"], own.get("gate_up_bias")), gated)
        share = F.linear(inner, own["down"], own.get("down_bias")) * expert_weights[tokens, slots, None]
        exact.index_add_(0, tokens, share.detach())
        if gradients is not None and out_grad is not None:
            share.backward(out_grad[tokens].double())
            for name, each in own.items():
                found = getattr(gradients, name)
                _assert_rows_near(
                    f"the gradient of {name}[{expert}]", None if found is None else found[expert], each.grad
                )
    _assert_rows_near("the result", out, exact)
    if gradients is not None:
        _assert_rows_near("the gradient of x", gradients.x, x.grad)
        _assert_rows_near("the gradient of expert_weights", gradients.expert_weights, expert_weights.grad)


def _wide(tensor: Tensor, needs_grad: bool) -> Tensor:
    return tensor.detach().double().requires_grad_(needs_grad)


def _assert_rows_near(name: str, found: Tensor | None, exact: Tensor | None) -> None:
    assert exact is not None
    if found is None or found.shape != exact.shape:
        raise AssertionError(f"{name} is not a tensor of shape {list(exact.shape)}")
    errors, norms = (torch.atleast_2d(each).norm(dim=-1) for each in (found - exact, exact))
    # A row that is small only because its terms cancel carries the error of an ordinary one.
    bounds = ROW_TOLERANCE * (norms + norms.square().mean().sqrt())
    ratios = (errors / bounds).masked_fill(errors == 0, 0).nan_to_num(nan=math.inf, posinf=math.inf)
    worst, row = ratios.max(0)
    if worst > 1:
        raise AssertionError(
            f"row {int(row)} of {name} is {float(errors[row]):.3g} away from float64's: "
            f"{float(worst):.3g} times the allowed error"
        )
