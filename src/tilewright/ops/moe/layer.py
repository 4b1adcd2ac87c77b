"""The public mixture-of-experts layer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled
from torch.autograd import forward_ad

from tilewright.ops import replays, requests
from tilewright.ops.autocast import autocast
from tilewright.ops.bypass import needs_dispatcher
from tilewright.ops.checks import Options, check_activation, check_request
from tilewright.ops.eight_bit import refuse_derivatives
from tilewright.ops.moe import fp8_library, halves, library
from tilewright.ops.moe.checks import check_hidden, check_layer, check_precision, check_scale, check_widths
from tilewright.ops.moe.fp8 import Projection
from tilewright.ops.passes.choice import passes_for
from tilewright.ops.quantized_operands import refuse_joinable_scale, values_and_scale
from tilewright.ops.registration import NO_FORWARD_MODE
from tilewright.spec.plan import Request
from tilewright.spec.problem import Gated
from tilewright.spec.quantized import Quantized

Unfused = Callable[[Tensor], Tensor]

_FP8_ARGUMENTS = ("x", "expert_weights", "gate_up", "gate_up_scale", "gate_up_bias", "down", "down_scale", "down_bias")
_MOST_REPLAYED_BYTES = 2**23
"""Of a matrix of sorted rows. A replay holds all of them at once, and a larger call does not wait for the host."""


def moe(
    x: Tensor,
    gate_up: Tensor | Quantized,
    down: Tensor | Quantized,
    expert_ids: Tensor,
    expert_weights: Tensor,
    *,
    activation: str | Gated | Unfused | None = "swiglu",
    gate_up_bias: Tensor | None = None,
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
        gate_up: `[E, 2I, H]`, or `[E, I, H]` with an ungated activation, in the dtype of `x`; or a `Quantized` in FP8.
        down: `[E, H, I]`, of the same kind as `gate_up`.
        expert_ids: `[..., k]`, in int32 or int64. An id outside `[0, E)` contributes nothing.
        expert_weights: `[..., k]`, in any float dtype.
        activation: One of `matmul`'s, which is fused; or a function from rows of the first product to rows of width I.
        gate_up_bias: `[E, 2I]` or `[E, I]`, in any float dtype.
        down_bias: `[E, H]`, in any float dtype.
        gate_up_scale, down_scale: For bare FP8 weights, the factor that dequantises each 128×128 block:
            `[E, ceil(rows / 128), ceil(columns / 128)]`, in any float dtype. They imply `precision="fp8"`.
        precision: `fp8` runs FP8 experts, and is for inference only. The rows of both products are then quantised as
            by `quantize(rows, (1, 128))`.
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
    options = Options(None, None, sms, "auto", batch_invariant, backend)
    if _is_any_autocast_enabled():
        x, gate_up, down = autocast(x, options), autocast(gate_up, options), autocast(down, options)
        gate_up_bias, down_bias = autocast(gate_up_bias, options), autocast(down_bias, options)
    bare = (gate_up_scale is not None, down_scale is not None)
    if precision is not None or isinstance(gate_up, Quantized) or isinstance(down, Quantized):
        check_precision(precision, gate_up, down)
        gate_up, gate_up_scale = _apart("gate_up", gate_up, gate_up_scale, options)
        down, down_scale = _apart("down", down, down_scale, options)
    weights: tuple[Any, Any] = (gate_up, down)
    tensors = (x, *weights, expert_ids, expert_weights, gate_up_bias, down_bias, gate_up_scale, down_scale)
    if callable(activation) or needs_dispatcher(*tensors):
        return _check_and_run(*tensors, bare, activation, sms, batch_invariant, backend)
    return replays.run(_check_and_run, tensors, (bare, activation, sms, batch_invariant, backend), _is_replayable)


def _apart(name: str, weight: Any, scale: Tensor | None, options: Options) -> tuple[Tensor, Tensor | None]:
    if not isinstance(weight, Quantized):
        return weight, scale
    values, scale = values_and_scale(name, weight, -1, (f"{name}_scale", scale), options)
    return values, scale.reshape(1, 1, 1) if scale.numel() == 1 else scale


def _is_replayable(tensors: tuple[Any, ...]) -> bool:
    """The call is small, and torch has no tokens to copy into a matrix and no scale to cast."""
    x, gate_up, _, ids, weights, _, _, *scales = tensors
    return (
        ids.numel() * max(gate_up.shape[1:]) * x.itemsize <= _MOST_REPLAYED_BYTES
        and all(tensor.dim() <= 2 or tensor.is_contiguous() for tensor in (x, ids, weights))
        and all(scale is None or scale.dtype == torch.float32 for scale in scales)
    )


def _check_and_run(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    gate_up_scale: Tensor | None,
    down_scale: Tensor | None,
    bare: tuple[bool, bool],
    activation: str | Gated | Unfused | None,
    sms: int | None,
    batch_invariant: bool,
    backend: str,
) -> Tensor:
    """`bare` says of each scale whether the caller gave it apart from its weight."""
    given: Any = activation
    fused, unfused = (None, given) if callable(given) and given is not Gated else (check_activation(given), None)
    check_layer(x, gate_up, down, expert_ids, expert_weights, gate_up_bias, down_bias)
    check_scale("gate_up", gate_up, gate_up_scale, bare[0], x)
    check_scale("down", down, down_scale, bare[1], x)
    if unfused is None:
        check_widths(gate_up, down, fused)
    if bare[0] and gate_up.shape[1] == 2 * down.shape[2] and not (isinstance(fused, Gated) and fused.interleaved):
        refuse_joinable_scale(gate_up)
    request = check_request(Options(None, None, sms, "auto", batch_invariant, backend), x.device)

    if gate_up_scale is not None and down_scale is not None:
        first, second = Projection(gate_up, gate_up_scale, gate_up_bias), Projection(down, down_scale, down_bias)
        return _on_fp8(x, first, second, expert_ids, expert_weights, fused, unfused, requests.to_record(request))
    tensors = (x, gate_up, down, expert_ids, expert_weights, gate_up_bias, down_bias)
    if unfused is not None or needs_dispatcher(*tensors):
        return _by_operators(*tensors, fused, unfused, requests.to_record(request))
    if x.dim() == 2:
        return halves.infer(*tensors, fused, request)
    request = requests.to_record(request)
    tokens, ids, weights = [halves.by_token(tensor, request) for tensor in (x, expert_ids, expert_weights)]
    return halves.infer(tokens, gate_up, down, ids, weights, gate_up_bias, down_bias, fused, request).view(x.shape)


def _by_operators(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    fused: str | Gated | None,
    unfused: Unfused | None,
    request: Request,
) -> Tensor:
    # An eager call learns of tangents from autograd. An operator in a compiled graph would drop them unasked.
    if forward_ad._current_level >= 0 and torch.compiler.is_dynamo_compiling():
        raise NotImplementedError(NO_FORWARD_MODE)
    tracked = [tensor is not None and tensor.requires_grad for tensor in (x, gate_up, gate_up_bias)]
    keeps_preact = torch.is_grad_enabled() and any(tracked)

    x, expert_ids = halves.by_token(x, request), halves.by_token(expert_ids, request)
    settings = library.settings_of(fused, request)
    routing = library.sort(expert_ids, gate_up.shape[0], *settings)
    preact, hidden = library.up(x, gate_up, gate_up_bias, keeps_preact, *routing, *settings)
    if fused is not None and keeps_preact:
        return library.down(preact, down, down_bias, expert_weights, hidden, *routing, *settings)

    if unfused is not None:
        hidden = _activate(preact, unfused, down, request)
    elif fused is None:
        hidden = preact
    del preact
    return library.down(hidden, down, down_bias, expert_weights, None, *routing, *library.settings_of(None, request))


def _on_fp8(
    x: Tensor,
    gate_up: Projection,
    down: Projection,
    expert_ids: Tensor,
    expert_weights: Tensor,
    fused: str | Gated | None,
    unfused: Unfused | None,
    request: Request,
) -> Tensor:
    refuse_derivatives(zip(_FP8_ARGUMENTS, (x, expert_weights, *gate_up, *down), strict=True))
    gate_up, down = _with_fp32_scale(gate_up, request), _with_fp32_scale(down, request)
    tokens, ids, weights = [halves.by_token(tensor, request) for tensor in (x, expert_ids, expert_weights)]
    settings = library.settings_of(fused, request)
    if unfused is None:
        return fp8_library.infer(tokens, ids, weights, *gate_up, *down, *settings).view(x.shape)
    routing = library.sort(ids, gate_up.weight.shape[0], *settings)
    hidden = _activate(fp8_library.up(tokens, *gate_up, *routing, *settings), unfused, down.weight, request)
    refuse_derivatives([("activation(...)", hidden)])
    return fp8_library.down(hidden, weights, *down, *routing, *settings).view(x.shape)


def _with_fp32_scale(projection: Projection, request: Request) -> Projection:
    weight, scale, bias = projection
    if scale.dtype == torch.float32:
        return projection
    return Projection(weight, passes_for(scale, request).cast(scale, torch.float32), bias)


def _activate(preact: Tensor, unfused: Unfused, down: Tensor, request: Request) -> Tensor:
    hidden = unfused(preact)
    check_hidden(hidden, preact, down)
    return passes_for(hidden, request).cast(hidden, preact.dtype)
