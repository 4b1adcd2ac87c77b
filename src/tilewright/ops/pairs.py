"""A layer's gates and ups as a pair of weights: its checks, and how it is joined where no product takes two."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import ParameterList

from tilewright.ops.autocast import autocast_dtype
from tilewright.ops.auxiliary import TorchPasses, passes_for
from tilewright.ops.checks import ADDEND_DTYPES, check_same_dtype, check_tensor
from tilewright.ops.registration import (
    REQUEST,
    Gradient,
    decode_request,
    define,
    encode_request,
)
from tilewright.spec.plan import Request
from tilewright.spec.problem import FP8_DTYPES, Gated
from tilewright.spec.quantized import Quantized

_PAIRS = (tuple, list, ParameterList)


def parts_of(gate_up: Any, bias: Any) -> tuple[Any, Any, Any, Any]:
    """The gate's weight, the up's, and their biases. Unless they are a pair, the up's are None."""
    if type(gate_up) not in _PAIRS:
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


def check_pair(
    weights: tuple[Any, Any], biases: tuple[Any, Any], x: Tensor, activation: Any, fused: str | Gated | None
) -> None:
    """The members match each other and the activation. The layer checks the first of each against all else."""
    if any(isinstance(each, Quantized) or getattr(each, "dtype", None) in FP8_DTYPES for each in weights):
        raise TypeError(
            "gate_up is a pair of quantised weights, whose scales no product can take apart; join the gates and the "
            "ups once, as you load them, and pass one tw.Quantized"
        )
    has_biases = biases[0] is not None or biases[1] is not None
    for name, (gate, up) in [("gate_up", weights), *[("gate_up_bias", biases)] * has_biases]:
        check_tensor(f"{name}[0]", gate, ADDEND_DTYPES, x, "x")
        check_tensor(f"{name}[1]", up, ADDEND_DTYPES, x, "x")
        check_same_dtype(f"{name}[0]", gate, f"{name}[1]", up)
        if up.shape != gate.shape:
            raise ValueError(f"{name}[1] has shape {list(up.shape)}; pass that of {name}[0], {list(gate.shape)}")
    if not (callable(activation) or (isinstance(fused, Gated) and not fused.interleaved)):
        raise ValueError(
            f"gate_up is a pair, which activation={activation!r} cannot take; pass a gated activation that is not "
            "interleaved, such as 'swiglu', or pass one weight"
        )


def join(gate: Tensor, up: Tensor, dim: int, request: Request) -> Tensor:
    """`torch.cat` of two tensors of one shape, within any budget."""
    # A CPU's autocast makes `cat` refuse the other 16-bit dtype, which FP8 training leaves uncast.
    if isinstance(passes_for(gate, request), TorchPasses) and autocast_dtype(gate) == gate.dtype:
        return torch.cat((gate, up), dim)
    return _join(gate, up, dim, *encode_request(request))


def _new_joined(gate: Tensor, up: Tensor, dim: int, *_: Any) -> Tensor:
    shape = list(gate.shape)
    shape[dim] *= 2
    return gate.new_empty(shape)


def _run_join(gate: Tensor, up: Tensor, dim: int, *request: Any) -> Tensor:
    joined, passes = _new_joined(gate, up, dim), passes_for(gate, decode_request(*request))
    for half, source in enumerate((gate, up)):
        passes.copy_into(joined.narrow(dim, half * gate.shape[dim], gate.shape[dim]), source)
    return joined


def _save_dim(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.dim = inputs[2]


def _part(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    size = grad.shape[ctx.dim] // 2
    return grad.narrow(ctx.dim, 0, size), grad.narrow(ctx.dim, size, size), *[None] * (len(ctx.needs_input_grad) - 2)


_join = define(
    f"join_pair(Tensor gate, Tensor up, int dim, {REQUEST}) -> Tensor",
    _run_join,
    _new_joined,
    Gradient(_save_dim, _part),
)
