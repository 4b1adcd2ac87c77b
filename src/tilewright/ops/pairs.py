"""A layer's gates and ups as a pair of weights: its checks, and the passes for where no product takes it whole.

The passes have gradients, and keep to any budget.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import ParameterList

from tilewright.ops.auxiliary import TorchPasses, passes_for, passes_for_backward
from tilewright.ops.bypass import is_transformed
from tilewright.ops.checks import check_same_dtype
from tilewright.ops.registration import (
    ACTIVATION,
    REQUEST,
    Gradient,
    decode_activation,
    decode_request,
    define,
    encode_activation,
    encode_request,
    for_backward,
)
from tilewright.spec.plan import Request
from tilewright.spec.problem import Gated

_PAIRS = (tuple, list, ParameterList)


def parts_of(gate_up: Any, bias: Any) -> tuple[Any, Any, Any, Any]:
    """The gate's weight, the up's, and their biases. Unless they are a pair, the up's are None."""
    if type(gate_up) not in _PAIRS:  # a `Quantized` is a tuple of another type
        if type(bias) in _PAIRS:
            raise TypeError("gate_up_bias is a pair and gate_up is not; pass both as pairs, or each as one tensor")
        return gate_up, None, bias, None
    if bias is not None and type(bias) not in _PAIRS:
        raise TypeError("gate_up is a pair and gate_up_bias is not; pass (gate_bias, up_bias), such as bias.chunk(2)")
    for name, pair in (("gate_up", gate_up), ("gate_up_bias", bias)):
        if pair is not None and len(pair) != 2:
            raise ValueError(f"{name} has {len(pair)} members; pass two, as (gate, up), or one tensor")
    if gate_up[1] is None:
        raise TypeError("gate_up[1] is None; pass two weights, or pass the one by itself")
    return gate_up[0], gate_up[1], *((None, None) if bias is None else bias)


def check_pair(weights: tuple[Any, Any], biases: tuple[Any, Any], activation: Any, fused: str | Gated | None) -> None:
    """The members, which have each passed alone, match each other and the activation."""
    for name, (gate, up) in (("gate_up", weights), ("gate_up_bias", biases)):
        if gate is not None and up is not None and up.shape != gate.shape:
            raise ValueError(f"{name}[1] has shape {list(up.shape)}; pass that of {name}[0], {list(gate.shape)}")
        if isinstance(gate, Tensor) and isinstance(up, Tensor):
            check_same_dtype(f"{name}[0]", gate, f"{name}[1]", up)
    if not (callable(activation) or (isinstance(fused, Gated) and not fused.interleaved)):
        raise ValueError(
            f"gate_up is a pair, which activation={activation!r} cannot take; pass a gated activation that is not "
            "interleaved, such as 'swiglu', or pass one weight"
        )


def join(gate: Tensor, up: Tensor, dim: int, request: Request) -> Tensor:
    """`torch.cat` of two tensors of one shape."""
    if isinstance(passes_for(gate, request), TorchPasses):
        return torch.cat((gate, up), dim)
    return _join(gate, up, dim, *encode_request(request))


def activate(preact: Tensor, activation: str | Gated, request: Request) -> Tensor:
    """Apply a gated activation."""
    if is_transformed():
        return passes_for(preact, request).activate(preact, activation)
    return _activate(preact, *encode_activation(activation), *encode_request(request))


def _new_joined(gate: Tensor, up: Tensor, dim: int, *_: Any) -> Tensor:
    shape = list(gate.shape)
    shape[dim] *= 2
    return gate.new_empty(shape)


def _run_join(gate: Tensor, up: Tensor, dim: int, *request: Any) -> Tensor:
    joined, passes = _new_joined(gate, up, dim), passes_for(gate, decode_request(*request))
    for half, source in zip(joined.tensor_split(2, dim), (gate, up), strict=True):
        passes.copy_into(half, source)
    return joined


def _save_dim(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.dim = inputs[2]


def _part(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    size = grad.shape[ctx.dim] // 2
    return grad.narrow(ctx.dim, 0, size), grad.narrow(ctx.dim, size, size), *[None] * (len(ctx.needs_input_grad) - 2)


def _run_activate(preact: Tensor, name: str, gating: Any, *request: Any) -> Tensor:
    passes = passes_for(preact, decode_request(*request), fuses=True)
    hidden = passes.activate(passes.flatten(preact[None], 0, -2), decode_activation(name, gating))
    return hidden.view(*preact.shape[:-1], hidden.shape[1]).detach()


def _save_preact(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0])
    ctx.activation, ctx.request = decode_activation(*inputs[1:3]), for_backward(decode_request(*inputs[3:]), output)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    passes, (preact,) = passes_for_backward(grad, ctx.request, fuses=True), ctx.saved_tensors
    grad = passes.preact_gradient(grad[None], preact[None], ctx.activation)[0]
    return grad, *[None] * (len(ctx.needs_input_grad) - 1)


_join = define(
    f"join_pair(Tensor gate, Tensor up, int dim, {REQUEST}) -> Tensor",
    _run_join,
    _new_joined,
    Gradient(_save_dim, _part),
)
_activate = define(
    f"gate_pair(Tensor preact, {ACTIVATION}, {REQUEST}) -> Tensor",
    _run_activate,
    lambda preact, *_: preact.new_empty(*preact.shape[:-1], preact.shape[-1] // 2),
    Gradient(_save_preact, _differentiate),
)
