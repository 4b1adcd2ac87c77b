"""The public mixture-of-experts layer."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled

from tilewright.ops import pairs, requests
from tilewright.ops.autocast import autocast
from tilewright.ops.auxiliary import passes_for
from tilewright.ops.bypass import is_tracked, needs_dispatcher
from tilewright.ops.checks import check_activation, check_hidden, check_request, is_function
from tilewright.ops.dtensors import layers as on_dtensors
from tilewright.ops.dtensors.sharding import holds_dtensor
from tilewright.ops.eight_bit import refuse_derivatives
from tilewright.ops.moe import fp8_library, halves, inference, library, weight_only
from tilewright.ops.moe.checks import (
    check_layer,
    check_quantized_experts,
    check_scale,
    check_widths,
    checked_as_one,
    has_wide_weights,
    refuse_bare_scales,
)
from tilewright.ops.moe.definitions import encode_settings
from tilewright.ops.programs import run_lowered
from tilewright.ops.quantized_operands import in_fp32, refuse_joinable_scale, values_and_scale
from tilewright.ops.registration import refuse_compiled_tangents
from tilewright.ops.weight_only import check_frozen, stand_in
from tilewright.runtime.placeholders import need_tensors
from tilewright.spec.plan import Request
from tilewright.spec.problem import Gated
from tilewright.spec.quantized import Quantized, tensors_of

Unfused = Callable[[Tensor], Tensor]

_TENSOR_NAMES = (
    "x",
    "gate_up",
    "down",
    "expert_ids",
    "expert_weights",
    "gate_up_bias",
    "down_bias",
    "gate_up_scale",
    "down_scale",
)


def moe(
    x: Tensor,
    gate_up: Tensor | Quantized | Sequence[Tensor],
    down: Tensor | Quantized,
    expert_ids: Tensor,
    expert_weights: Tensor,
    *,
    activation: str | Gated | Unfused | None = "swiglu",
    gate_up_bias: Tensor | Sequence[Tensor] | None = None,
    down_bias: Tensor | None = None,
    gate_up_scale: Tensor | None = None,
    down_scale: Tensor | None = None,
    precision: str | None = None,
    sms: int | None = None,
    batch_invariant: bool = False,
    backend: str = "auto",
) -> Tensor:
    """Run each token through the experts that it chose, and sum their weighted outputs in the order of its choices.

    Expert e computes `activation(x @ gate_up[e].T + gate_up_bias[e]) @ down[e].T + down_bias[e]`. Gradients flow to
    every float tensor. Under autocast, all of them but `expert_weights` are cast first. Any strides will do.

    Args:
        x: `[..., H]`, in bf16, fp16 or fp32.
        gate_up: `[E, 2I, H]`, or `[E, I, H]` with an ungated activation, in the dtype of `x`; a pair `(gate, up)`
            of `[E, I, H]` each; or a frozen `Quantized` of 4 or 8 bits. With no `precision`, that stands for
            `gate_up.dequantize(x.dtype)`, and `x` has 16 bits.
        down: `[E, H, I]`, of the same kind as `gate_up`.
        expert_ids: `[..., k]`, in int32 or int64. An id outside `[0, E)` contributes nothing.
        expert_weights: `[..., k]`, in any float dtype.
        activation: One of `matmul`'s, which is fused; or a function from rows of the first product to rows of width I.
        gate_up_bias: `[E, 2I]` or `[E, I]`, in any float dtype; a pair if `gate_up` is one.
        down_bias: `[E, H]`, in any float dtype.
        gate_up_scale, down_scale: For bare FP8 weights, the factor that dequantises each 128×128 block:
            `[E, ceil(rows / 128), ceil(columns / 128)]`, in any float dtype. They imply `precision="fp8"`.
        precision: `fp8` runs every product in FP8, with rows quantised as by `quantize(rows, (1, 128))`. FP8 experts
            are for inference only. Others, of any float dtype, are quantised in each call and can be trained.
        sms: Use at most this many SMs. None, 0 or more than the card has means all.
        batch_invariant: Make the bits of a token's result, and of its gradients in `x` and `expert_weights`,
            independent of the other tokens and of `sms`.
        backend: `auto`, `hopper`, `triton` or `torch`. A named backend runs or raises.

    Returns:
        A new contiguous tensor with the shape and dtype of `x`.

    Raises:
        TypeError, ValueError: For a wrong argument, before anything is launched.

    Example:
        >>> x, gate_up, down = torch.randn(5, 8), torch.randn(4, 32, 8), torch.randn(4, 8, 16)
        >>> weights, ids = torch.randn(5, 4).softmax(-1).topk(2)
        >>> moe(x, gate_up, down, ids, weights).shape
        torch.Size([5, 8])
    """
    if holds_dtensor(x, down):
        given = (x, gate_up, down, (expert_ids, expert_weights), (gate_up_bias, down_bias), (gate_up_scale, down_scale))
        asked = {"precision": precision, "sms": sms, "batch_invariant": batch_invariant, "backend": backend}
        return on_dtensors.moe(moe, *given, activation=activation, **asked)
    request = Request(sms, "auto", batch_invariant, backend)
    first, ups, first_bias, ups_bias = pairs.parts_of(gate_up, gate_up_bias)
    if precision is None and (isinstance(first, Quantized) or isinstance(down, Quantized)) and ups is None:
        refuse_bare_scales(gate_up_scale, down_scale)
        return _on_quantized((x, first, down, expert_ids, expert_weights, first_bias, down_bias), activation, request)
    trains_in_fp8 = precision is not None and has_wide_weights(precision, first, down)
    if _is_any_autocast_enabled():
        x = autocast(x, request)
        if not trains_in_fp8:  # which quantises the weights from their own values
            cast = [autocast(each, request) for each in (first, ups, down, first_bias, ups_bias, down_bias)]
            first, ups, down, first_bias, ups_bias, down_bias = cast
    bare = (gate_up_scale is not None, down_scale is not None)
    if isinstance(first, Quantized) or isinstance(down, Quantized):
        first, gate_up_scale = _apart("gate_up", first, gate_up_scale, request)
        down, down_scale = _apart("down", down, down_scale, request)
    layer: Any = (x, first, down, expert_ids, expert_weights, first_bias, down_bias)
    tensors = (*layer, gate_up_scale, down_scale, ups, ups_bias)
    settings = (bare, trains_in_fp8, activation, sms, batch_invariant, backend)
    if not (trains_in_fp8 or callable(activation) or ups_bias is not None or needs_dispatcher(*tensors)):
        return run_lowered(_infer, tensors, settings, _check, inference.BY_TOKEN)

    fused, request = _check(*tensors, *settings)
    request = requests.to_record(request)
    between = functools.partial(_activate, activation, down, request) if callable(activation) else None
    if gate_up_scale is not None:
        return _on_fp8(tensors[:9], fused, between, request)
    if ups is not None:
        first_bias = None if ups_bias is None else pairs.join(first_bias, ups_bias, 1, request)
        if trains_in_fp8 or between is not None:  # only a 16-bit product that gates takes two weights
            first, ups = pairs.join(first, ups, 1, request), None
        layer = (x, first, down, expert_ids, expert_weights, first_bias, down_bias)
    if trains_in_fp8:
        return fp8_library.train(layer, fused, request, between)
    refuse_compiled_tangents()
    if between is not None or is_tracked(*layer, ups):
        return library.by_halves((*layer, ups), fused, request, between)
    return library.infer(*layer, ups, *encode_settings(fused, request))


def _on_quantized(layer: tuple[Any, ...], activation: Any, request: Request) -> Tensor:
    """The layer on quantised experts, whose tokens keep their 16 bits."""
    x, gate_up, down, *others = layer
    if _is_any_autocast_enabled():
        x, others[2:] = autocast(x, request), [autocast(each, request) for each in others[2:]]
    layer, settings = (x, gate_up, down, *others), (activation, *request)
    is_usual = isinstance(gate_up, Quantized) and isinstance(down, Quantized) and not callable(activation)
    if is_usual and not needs_dispatcher(x, *others, *tensors_of(gate_up), *tensors_of(down)):
        return run_lowered(_infer_on_quantized, layer, settings, _check_quantized, inference.BY_TOKEN)

    fused, request = _check_quantized(*layer, *settings)
    check_frozen("gate_up", gate_up)
    check_frozen("down", down)
    refuse_compiled_tangents()
    request = requests.to_record(request)
    between = functools.partial(_activate, activation, down, request) if callable(activation) else None
    if between is not None or is_tracked(x, *others):
        return weight_only.by_halves(layer, fused, request, between)
    return weight_only.infer(layer, fused, request)


def _check_quantized(x: Tensor, gate_up: Any, down: Any, *rest: Any) -> tuple[str | Gated | None, Request]:
    *others, activation, sms, _, batch_invariant, backend = rest
    check_quantized_experts(x, gate_up, down)
    tensors = (x, stand_in(gate_up, x), stand_in(down, x), *others, None, None, None, None)
    return _check(*tensors, (False, False), False, activation, sms, batch_invariant, backend)


def _infer_on_quantized(*arguments: Any) -> Tensor:
    *tensors, fused, request = arguments
    return inference.infer(*tensors, None, None, None, fused, requests.to_record(request))  # type: ignore[call-arg]


def _apart(name: str, weight: Any, scale: Tensor | None, request: Request) -> tuple[Tensor, Tensor | None]:
    if not isinstance(weight, Quantized):
        return weight, scale
    values, scale = values_and_scale(name, weight, -1, (f"{name}_scale", scale), request)
    return values, scale.reshape(1, 1, 1) if scale.numel() == 1 else scale


def _check(*arguments: Any) -> tuple[str | Gated | None, Request]:
    """The activation that is fused, and the request. `bare` says which scales came apart from their weights."""
    x, gate_up, down, expert_ids, expert_weights, bias, down_bias, gate_up_scale, down_scale, *rest = arguments
    ups, ups_bias, bare, trains_in_fp8, activation, sms, batch_invariant, backend = rest
    is_fused = not is_function(activation)
    fused = check_activation(activation) if is_fused else None
    if ups is not None:
        gate_up, bias = checked_as_one((gate_up, ups), (bias, ups_bias), x, down, activation, fused)
    check_layer(x, gate_up, down, expert_ids, expert_weights, bias, down_bias, trains_in_fp8)
    check_scale("gate_up", gate_up, gate_up_scale, bare[0], x)
    check_scale("down", down, down_scale, bare[1], x)
    if is_fused:
        check_widths(gate_up, down, fused)
    if bare[0] and gate_up.shape[1] == 2 * down.shape[2] and not (isinstance(fused, Gated) and fused.interleaved):
        refuse_joinable_scale(gate_up)
    return fused, check_request(Request(sms, "auto", batch_invariant, backend), x.device)


def _infer(*arguments: Any) -> Tensor:
    """The layer, where nothing watches it."""
    *tensors, gate_up_scale, down_scale, ups, _, fused, request = arguments
    request = requests.to_record(request)
    if gate_up_scale is not None and not gate_up_scale.dtype == down_scale.dtype == torch.float32:
        need_tensors(down_scale)
        gate_up_scale, down_scale = in_fp32(gate_up_scale, request), in_fp32(down_scale, request)
    return inference.infer(*tensors, gate_up_scale, down_scale, ups, fused, request)  # type: ignore[call-arg]


def _on_fp8(tensors: tuple[Any, ...], fused: str | Gated | None, between: Unfused | None, request: Request) -> Tensor:
    refuse_derivatives(zip(_TENSOR_NAMES, tensors, strict=True))
    x, gate_up, down, expert_ids, expert_weights, gate_up_bias, down_bias = tensors[:7]
    gate_up_scale, down_scale = in_fp32(tensors[7], request), in_fp32(tensors[8], request)
    settings = encode_settings(fused, request)
    if between is None:
        return library.infer_fp8(*tensors[:7], gate_up_scale, down_scale, *settings)
    tokens, ids, weights = [halves.by_token(tensor, request) for tensor in (x, expert_ids, expert_weights)]
    routing = library.sort(ids, gate_up.shape[0], *settings)
    preact = fp8_library.up(tokens, gate_up, gate_up_scale, gate_up_bias, *routing, *settings)
    hidden = between(preact)
    refuse_derivatives([("activation(...)", hidden)])
    return fp8_library.down(hidden, down, down_scale, down_bias, weights, *routing, *settings).view(x.shape)


def _activate(unfused: Unfused, down: Any, request: Request, preact: Tensor) -> Tensor:
    hidden = unfused(preact)
    check_hidden(hidden, preact, down)
    return passes_for(hidden, request).cast(hidden, preact.dtype)
