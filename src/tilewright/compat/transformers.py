"""Importing this makes `experts_implementation="tilewright"` run a transformers model's experts through `tw.moe`."""

from __future__ import annotations

from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import tilewright as tw

try:
    from transformers import activations
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
except ImportError as error:
    raise ImportError(
        "tilewright.compat.transformers needs transformers 5.17 or later; run `pip install 'transformers>=5.17'`"
    ) from error

__all__: list[str] = []

# A subclass may compute anything, so only these very classes and functions are fused.
_ACTIVATION_NAMES: dict[Any, str] = {
    F.silu: "silu",
    nn.SiLU: "silu",
    nn.ReLU: "relu",
    activations.SiLUActivation: "silu",
    activations.GELUActivation: "gelu",
    activations.GELUTanh: "gelu_tanh",
    activations.NewGELUActivation: "gelu_tanh",
}
_PLAIN_GATES = {name: tw.Gated(name) for name in _ACTIVATION_NAMES.values()}
# By name, which spares importing the model, and is not fooled by a class that was patched before this was imported.
_DEFAULT_GATE = "transformers.integrations.moe._default_apply_gate"
_GPT_OSS_GATE = "transformers.models.gpt_oss.modeling_gpt_oss._apply_gate"


def _run_experts(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Nothing is cached on `experts`, as sharding and offloading swap its weights between calls.

    An expert-parallel sentinel is an id past the last expert, which `tw.moe` drops by itself.
    """
    activation: str | tw.Gated | Callable[[Tensor], Tensor]
    if experts.has_gate:
        up, activation = experts.gate_up_proj, _gate_of(experts)
    else:
        up, activation = experts.up_proj, _name_of(experts.act_fn) or experts.act_fn
    down, up_bias, down_bias = experts.down_proj, None, None
    if experts.has_bias:
        up_bias = experts.gate_up_proj_bias if experts.has_gate else experts.up_proj_bias
        down_bias = experts.down_proj_bias
    if experts.is_transposed:
        up, down = up.mT, down.mT

    dtype = hidden_states.dtype
    tokens = hidden_states if dtype == up.dtype else _cast_for_weights(hidden_states, up.dtype, experts)
    out = tw.moe(
        tokens, up, down, top_k_index, top_k_weights, activation=activation, gate_up_bias=up_bias, down_bias=down_bias
    )
    return out if out.dtype == dtype else out.to(dtype)


def _gate_of(experts: Any) -> tw.Gated | Callable[[Tensor], Tensor]:
    """A `Gated` if the module's gate is one that we know, and otherwise the gate itself, to run unfused."""
    gate = type(experts)._apply_gate
    # A wrapper takes the name of what it wraps.
    if isinstance(gate, FunctionType) and not hasattr(gate, "__wrapped__") and "_apply_gate" not in experts.__dict__:
        origin = f"{gate.__module__}.{gate.__name__}"  # Dynamo misreads `__qualname__`
        if origin == _DEFAULT_GATE and (name := _name_of(experts.act_fn)):
            return _PLAIN_GATES[name]
        if origin == _GPT_OSS_GATE:
            return tw.Gated(interleaved=True, limit=experts.limit, gate_scale=experts.alpha, up_offset=1.0)
    return experts._apply_gate


def _name_of(act_fn: Any) -> str | None:
    """None unless we have the same function, and nobody would miss the call."""
    if not isinstance(act_fn, nn.Module):
        return _ACTIVATION_NAMES.get(act_fn)
    hooked = act_fn._forward_hooks or act_fn._forward_pre_hooks or act_fn._backward_hooks or act_fn._backward_pre_hooks
    return None if hooked or "forward" in act_fn.__dict__ else _ACTIVATION_NAMES.get(type(act_fn))


def _cast_for_weights(hidden_states: Tensor, dtype: torch.dtype, experts: Any) -> Tensor:
    if dtype.itemsize == 1:
        raise TypeError(
            f"{type(experts).__name__} has weights of dtype {dtype}, and experts_implementation='tilewright' takes no "
            "8-bit ones; load the model in bf16, fp16 or fp32, or choose another implementation"
        )
    # Under autocast, `tw.moe` casts both the tokens and the weights.
    return hidden_states if torch.is_autocast_enabled(hidden_states.device.type) else hidden_states.to(dtype)


ALL_EXPERTS_FUNCTIONS.register("tilewright", _run_experts)
