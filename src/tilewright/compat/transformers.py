"""Importing this makes `experts_implementation="tilewright"` run a transformers model's experts through `tw.moe`.

With that keyword, `from_pretrained` also keeps a quantised checkpoint's weights as they are stored, for our products.
"""

from __future__ import annotations

import ast
import functools
import inspect
import warnings
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import tilewright as tw
from tilewright.nn.experts import IMPLEMENTATION, bypasses_interface, runs_elsewhere
from tilewright.nn.options import Keywords, describe
from tilewright.nn.projection import check_torch_will_do, held_for_pipelines, is_plain, steps_aside
from tilewright.nn.quantized import stored_weight, takes_quantized
from tilewright.nn.whole_sums import TransformedProducts
from tilewright.spec.problem import SCALE_BLOCK

try:
    from transformers import PreTrainedModel, activations, modeling_utils
    from transformers.integrations import finegrained_fp8
    from transformers.integrations import moe as library

    from tilewright.compat import quantized_checkpoints as checkpoints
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

_KNOWN_ATTRIBUTES = {
    *("has_gate", "has_bias", "is_transposed", "has_post_expert_norm"),
    *("gate_up_proj", "gate_up_proj_bias", "up_proj", "up_proj_bias", "down_proj", "down_proj_bias"),
    *("act_fn", "_apply_gate", "_apply_post_expert_norm"),
    # These change nothing here: the gate knows its own layout, and `tw.moe` always drops sentinels.
    *("config", "forward", "num_experts", "is_concatenated", "_is_expert_parallel"),
}
_LIBRARY_DEFAULT = "auto" if "auto" in library.ALL_EXPERTS_FUNCTIONS else "grouped_mm"
_warned: set[str] = set()


def _find_unknown_options() -> dict[str, Any]:
    """The attributes of the installed experts interface that we do not know, each with its value on plain experts.

    The interface has no list of them. They are what its decorator sets, and what its own implementations read.
    """

    @library.use_experts_implementation
    class Plain(nn.Module):
        def __init__(self, config: None) -> None:
            super().__init__()

    plain = Plain(None)
    names = set(dir(plain))
    for forward in (library.batched_mm_experts_forward, library.grouped_mm_experts_forward):
        for node in ast.walk(ast.parse(inspect.getsource(forward))):
            match node:
                case ast.Attribute(ast.Name("self"), name) | ast.Call(
                    _, [ast.Name("self"), ast.Constant(str(name)), *_]
                ):
                    names.add(name)
    return {name: _option_of(plain, name) for name in sorted(names - _KNOWN_ATTRIBUTES - set(dir(nn.Module())))}


def _option_of(experts: Any, name: str) -> Any:
    """A method counts as its function, which is the same for all modules that have not replaced it."""
    value = getattr(experts, name, None)
    return value.__func__ if isinstance(value, MethodType) else value


def _run_experts(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, *more: Any, **named: Any
) -> Tensor:
    """Nothing is cached on `experts`, as sharding and offloading swap its weights between calls."""
    keywords = getattr(experts, "_matmul_keywords", {})
    unknown = [name for name, plain in _UNKNOWN_OPTIONS.items() if _differs(_option_of(experts, name), plain)]
    up_name = "gate_up_proj" if experts.has_gate else "up_proj"
    stored = stored_weight(experts, up_name), stored_weight(experts, "down_proj")
    is_quantized = stored[0] is not None or stored[1] is not None
    if unknown or more or named:
        options = ", ".join([*unknown, *named, *["a further argument" for _ in more]])
        obstacle = f"{type(experts).__name__} uses {options}, which tilewright does not know"
        if is_quantized:
            raise ValueError(f"{obstacle}, and its weights are quantised; {checkpoints.OTHERWISE}")
        check_torch_will_do(hidden_states, keywords, obstacle)
        _warn_once(f"{obstacle}, so it runs on experts_implementation='{_LIBRARY_DEFAULT}'")
        forward = library.ALL_EXPERTS_FUNCTIONS[_LIBRARY_DEFAULT]
        return forward(experts, hidden_states, top_k_index, top_k_weights, *more, **named)

    if not is_quantized:
        up = getattr(experts, up_name)
        _refuse_8_bits(experts, up)
        if steps_aside(hidden_states, {up_name: up, "down_proj": experts.down_proj}, keywords):
            return _implementation_for(up)(experts, hidden_states, top_k_index, top_k_weights)

    is_kept = stored[0] is not None and stored[1] is not None and takes_quantized(hidden_states, keywords)
    weights = (
        stored
        if is_kept
        else [_as_tensor(experts, *each, hidden_states) for each in zip((up_name, "down_proj"), stored, strict=True)]
    )
    run = _moe_with_norm if getattr(experts, "has_post_expert_norm", False) else _moe
    out = held_for_pipelines(run(experts, weights, hidden_states, top_k_index, top_k_weights, keywords))
    return out if out.dtype == hidden_states.dtype else out.to(hidden_states.dtype)


def _as_tensor(experts: Any, name: str, stored: tw.Quantized | None, tokens: Tensor) -> Tensor:
    """A weight as `[E, N, K]`."""
    if stored is not None:
        return stored.dequantize(tokens.dtype)
    return getattr(experts, name).mT if experts.is_transposed else getattr(experts, name)


def _run_fp8_experts(experts: Any, *arguments: Any, **named: Any) -> Tensor:
    """For the modules of transformers' own FP8 quantiser, as on a model that is switched after it was loaded."""
    blocks, width = tuple(experts.block_size or ()), experts.intermediate_dim
    if blocks != (SCALE_BLOCK, SCALE_BLOCK) or width % SCALE_BLOCK or experts.down_proj.dtype == torch.int8:
        raise ValueError(
            f"FP8Experts has block_size={experts.block_size}, a width of {width} and {experts.down_proj.dtype}; pass "
            "experts_implementation='tilewright' to from_pretrained on an FP8 checkpoint, or choose another"
        )
    return _run_experts(experts, *arguments, **named)


def _implementation_for(weight: Tensor) -> Callable[..., Tensor]:
    """The implementation of transformers that can do what `tw.moe` cannot."""
    if not is_plain(weight):  # a subclass is written for the default one
        return library.ALL_EXPERTS_FUNCTIONS[_LIBRARY_DEFAULT]
    if torch.compiler.is_compiling() or torch._C._is_tracing() or _is_mapped():
        # It copies a weight for each choice, but no shape in it depends on the routing.
        return library.batched_mm_experts_forward
    return _eager_forward


def _eager_forward(experts: Any, *arguments: Any) -> Tensor:
    """The model's own loop over its experts, which the interface's decorator has wrapped."""
    for kind in type(experts).__mro__:
        forward: Any = vars(kind).get("forward")
        while hasattr(forward, "__wrapped__"):
            if forward.__code__.co_filename == library.__file__:
                with TransformedProducts():
                    return forward.__wrapped__(experts, *arguments)
            forward = forward.__wrapped__
    return library.batched_mm_experts_forward(experts, *arguments)


def _is_mapped() -> bool:
    transforms = torch._C._functorch.get_interpreter_stack() or ()
    return any(each.key() == torch._C._functorch.TransformType.Vmap for each in transforms)


def _differs(value: Any, plain: Any) -> bool:
    return type(value) is not type(plain) or value != plain


def _moe_with_norm(
    experts: Any, matrices: Any, hidden_states: Tensor, ids: Tensor, weights: Tensor, keywords: Keywords
) -> Tensor:
    """The norm comes before the weighted sum, so each choice runs as a token of its own, with a weight of 1."""
    choices, tokens = ids.reshape(-1, 1), hidden_states.repeat_interleave(ids.shape[1], dim=0)
    rows = _moe(experts, matrices, tokens, choices, weights.new_ones(choices.shape), keywords)
    valid_ids = ids.clamp(0, matrices[1].shape[0] - 1)
    rows = experts._apply_post_expert_norm(rows, valid_ids.flatten()).unflatten(0, ids.shape)
    weights = weights.float().masked_fill(valid_ids != ids, 0)
    # In the order of the choices. The order in which `sum` adds may depend on the number of tokens.
    terms = [row * weight[:, None] for row, weight in zip(rows.unbind(1), weights.unbind(1), strict=True)]
    return functools.reduce(torch.add, terms)


def _moe(
    experts: Any, matrices: Any, hidden_states: Tensor, ids: Tensor, weights: Tensor, keywords: Keywords
) -> Tensor:
    """An expert-parallel sentinel is an id past the last expert, which `tw.moe` drops by itself."""
    activation = _gate_of(experts) if experts.has_gate else _name_of(experts.act_fn) or experts.act_fn
    (up, down), up_bias, down_bias = matrices, None, None
    if experts.has_bias:
        up_bias = experts.gate_up_proj_bias if experts.has_gate else experts.up_proj_bias
        down_bias = experts.down_proj_bias

    fits = isinstance(up, tw.Quantized) or hidden_states.dtype == up.dtype
    tokens = hidden_states if fits else _cast_for_weights(hidden_states, up.dtype)
    return tw.moe(
        tokens, up, down, ids, weights, activation=activation, gate_up_bias=up_bias, down_bias=down_bias, **keywords
    )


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


def _refuse_8_bits(experts: Any, weight: Tensor) -> None:
    dtype = weight.dtype
    if dtype.itemsize == 1 and is_plain(weight):
        raise TypeError(
            f"{type(experts).__name__} has weights of dtype {dtype}, and experts_implementation='tilewright' knows no "
            "scales for them; load the model in bf16, fp16 or fp32, or choose another implementation"
        )


def _cast_for_weights(hidden_states: Tensor, dtype: torch.dtype) -> Tensor:
    # Under autocast, `tw.moe` casts both the tokens and the weights.
    return hidden_states if torch.is_autocast_enabled(hidden_states.device.type) else hidden_states.to(dtype)


@torch.compiler.assume_constant_result  # Dynamo calls it while it traces, and does not break the graph
def _warn_once(text: str) -> None:
    if text not in _warned:
        warnings.warn(text, stacklevel=2)
        _warned.add(text)


def _warn_of_experts_left_alone(model: Any, asked: str | dict[str, str]) -> None:
    """A dictionary names an implementation for each submodel, so only a string must reach all experts."""
    if IMPLEMENTATION not in (asked.values() if isinstance(asked, dict) else [asked]):
        return
    left = [module for name, module in model.named_modules() if bypasses_interface(name, module)]
    if asked == IMPLEMENTATION:
        left += filter(runs_elsewhere, model.modules())
    if kinds := ", ".join(sorted({type(module).__name__ for module in left})):
        _warn_once(f"experts_implementation='tilewright' left {kinds} alone: transformers cannot switch these experts")


def _warn_of_unused_keywords(model: Any) -> None:
    for experts in filter(runs_elsewhere, model.modules()):
        if keywords := getattr(experts, "_matmul_keywords", {}):
            _warn_once(
                f"tw.nn.convert gave {type(experts).__name__} {describe(keywords)}, which hold only on "
                "experts_implementation='tilewright'"
            )


def _refuse_to_leave_quantized_experts(model: Any, asked: str | dict[str, str]) -> None:
    is_ours = isinstance(getattr(model, "hf_quantizer", None), checkpoints.CheckpointQuantizer)
    stays = IMPLEMENTATION in (asked.values() if isinstance(asked, dict) else [asked])
    if is_ours and not stays and any(stored_weight(each, "down_proj") for each in model.modules()):
        raise ValueError(
            f"experts_implementation={asked!r} cannot read experts that tilewright keeps quantised; pass it to "
            "from_pretrained instead"
        )


def _watch_loads() -> None:
    """transformers picks a quantiser by the checkpoint alone, so the function that does so is wrapped."""
    usual = modeling_utils.get_hf_quantizer

    @functools.wraps(usual)
    def get_quantizer(config: Any, asked: Any, device_map: Any, *more: Any, **named: Any) -> Any:
        text = config.get_text_config(decoder=True)
        stored = getattr(config, "quantization_config", None) or getattr(text, "quantization_config", None) or {}
        stored = stored if isinstance(stored, dict) else stored.to_dict()
        is_wanted = IMPLEMENTATION in (config._experts_implementation, text._experts_implementation) and asked is None
        if is_wanted and stored.get("quant_method") in checkpoints.METHODS and not stored.get("dequantize"):
            if (obstacle := checkpoints.obstacle_to(stored)) is None:
                config.quantization_config = checkpoints.CheckpointConfig(**stored)
                return checkpoints.CheckpointQuantizer(config.quantization_config), config, device_map
            _warn_once(f"the checkpoint has {obstacle}, which tilewright does not know, so transformers loads it")
        return usual(config, asked, device_map, *more, **named)

    modeling_utils.get_hf_quantizer = get_quantizer  # type: ignore[assignment]


def _watch_switches() -> None:
    """transformers takes any registered name for any model, and calls no hook, so two of its methods are wrapped."""
    post_init, set_implementation = PreTrainedModel.post_init, PreTrainedModel.set_experts_implementation

    @functools.wraps(post_init)
    def post_init_and_warn(model: Any, *more: Any, **named: Any) -> None:
        post_init(model, *more, **named)
        _warn_of_experts_left_alone(model, {"": model.config._experts_implementation})

    @functools.wraps(set_implementation)
    def set_and_warn(model: Any, experts_implementation: str | dict[str, str], *more: Any, **named: Any) -> None:
        _refuse_to_leave_quantized_experts(model, experts_implementation)
        set_implementation(model, experts_implementation, *more, **named)
        _warn_of_experts_left_alone(model, experts_implementation)
        _warn_of_unused_keywords(model)

    PreTrainedModel.post_init = post_init_and_warn  # type: ignore[assignment]
    PreTrainedModel.set_experts_implementation = set_and_warn  # type: ignore[assignment]


_UNKNOWN_OPTIONS = _find_unknown_options()
library.ALL_EXPERTS_FUNCTIONS.register(IMPLEMENTATION, _run_experts)
finegrained_fp8.ALL_FP8_EXPERTS_FUNCTIONS.register(IMPLEMENTATION, _run_fp8_experts)
_watch_switches()
_watch_loads()
