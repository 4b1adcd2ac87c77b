"""The expert layer and its halves as operators, for autograd, `torch.compile` and tensor subclasses.

All end with the activation and the request. The halves have a `Routing`'s tensors before those.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilewright.lowering.moe_steps import Routing
from tilewright.ops import flops
from tilewright.ops.auxiliary import passes_for_backward
from tilewright.ops.bypass import is_transformed
from tilewright.ops.moe import halves, inference, second_order
from tilewright.ops.moe.halves import Activation
from tilewright.ops.programs import run_lowered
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
    needed_gradients,
)
from tilewright.spec.plan import Request

NO_SECOND_DERIVATIVE = (
    "tw.moe has no second derivative under torch.func; use torch.autograd.grad with create_graph=True"
)

_SETTINGS = f"{ACTIVATION}, {REQUEST}"
_SETTINGS_AT = -len(_SETTINGS.split(","))
_ROUTING_AT = _SETTINGS_AT - len(Routing._fields)


def encode_settings(activation: Activation, request: Request) -> tuple[Any, ...]:
    return *encode_activation(activation), *encode_request(request)


def _decode_settings(arguments: tuple[Any, ...]) -> tuple[Activation, Request]:
    """From an operator's last arguments."""
    settings = arguments[_SETTINGS_AT:]
    return decode_activation(*settings[:2]), decode_request(*settings[2:])


def _define_half(
    head: str,
    results: str,
    half: Callable[..., Any],
    fake: Callable[..., Any],
    products: Callable[..., tuple[Tensor, int]],
    gradient: Gradient | None = None,
) -> Callable[..., Any]:
    """`head` has the operator's name and its own arguments: tensors, and then at most one set of flags.

    `half` and `fake` take those, the routing, the activation and the request. `products` takes only those, and returns
    the weights and how many products run on them.
    """
    count = head.count("Tensor")

    def decoded(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        routing = Routing(*arguments[_ROUTING_AT:_SETTINGS_AT])
        return *arguments[:_ROUTING_AT], routing, *_decode_settings(arguments)

    def on_tensors(*given: Any) -> Any:
        """`half`, with all its tensors first."""
        *flags, activation, request = given[count + len(Routing._fields) :]
        return half(*given[:count], *flags, Routing(*given[count : count + len(Routing._fields)]), activation, request)

    def run(*arguments: Any) -> Any:
        tensors = (*arguments[:count], *arguments[_ROUTING_AT:_SETTINGS_AT])
        flags = [tuple(each) if isinstance(each, list) else each for each in arguments[count:_ROUTING_AT]]
        return run_lowered(on_tensors, tensors, (*flags, *_decode_settings(arguments)))

    def multiply_adds(*arguments: Any) -> Any:
        *own, routing, _, _ = decoded(arguments)
        weight, number = products(*own)
        rows = int(routing.ends[-1]) if flops.holds_values(routing.ends) else routing.slots.shape[0]
        return number * rows * weight.shape[1] * weight.shape[2]

    schema = f"{head}, Tensor ends, Tensor experts, Tensor slots, Tensor rows, {_SETTINGS}) -> {results}"
    return define(schema, run, lambda *arguments: fake(*decoded(arguments)), gradient, multiply_adds=multiply_adds)


def _sort(expert_ids: Tensor, experts: int, *settings: Any) -> Any:
    return tuple(run_lowered(halves.sort, (expert_ids,), (experts, _decode_settings(settings)[1])))


def _sort_fake(expert_ids: Tensor, experts: int, *settings: Any) -> Any:
    shapes = (experts, expert_ids.numel(), expert_ids.numel(), expert_ids.shape)
    return tuple(expert_ids.new_empty(shape, dtype=torch.int32) for shape in shapes)


def _up_fake(x: Tensor, weight: Tensor, bias: Any, keeps_preact: bool, routing: Routing, *settings: Any) -> Any:
    return halves.up_outputs(x, weight, keeps_preact, routing, settings[0])


def _up_backward_fake(grad: Tensor, x: Any, weight: Tensor, bias: Any, needed: Any, routing: Routing, *_: Any) -> Any:
    return _fake_gradients(grad, (grad.new_empty(routing.rows.shape[0], weight.shape[2]), weight, bias), needed)


def _down_fake(preact: Tensor, weight: Tensor, bias: Tensor | None, expert_weights: Tensor, *rest: Any) -> Any:
    return preact.new_empty(*expert_weights.shape[:-1], weight.shape[1])


def _down_backward_fake(grad: Tensor, *arguments: Any) -> Any:
    preact, weight, bias, expert_weights, needed = arguments[:5]
    contiguous = expert_weights.new_empty(expert_weights.shape)  # with three dimensions it is still no stack
    return _fake_gradients(grad, (preact, weight, bias, contiguous), needed)


def _fake_gradients(grad: Tensor, inputs: tuple[Any, ...], needed: list[bool]) -> Any:
    pairs = zip(inputs, needed, strict=True)
    return tuple(halves.new_gradient(tensor) if need else grad.new_empty(0) for tensor, need in pairs)


def _save_up(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, weight, bias, keeps_preact = inputs[:4]
    # A program that was traced without gradients keeps no pre-activation. If it is trained, that is computed again.
    ctx.recomputes = not keeps_preact and _decode_settings(inputs)[0] is not None
    ctx.mark_non_differentiable(output[0 if ctx.recomputes else 1])
    _save(ctx, (x if ctx.recomputes or ctx.needs_input_grad[1] else None, weight, bias), inputs)


def _save(ctx: Any, differentiable: tuple[Any, ...], inputs: tuple[Any, ...]) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*differentiable, *inputs[_ROUTING_AT:_SETTINGS_AT])
    activation, request = _decode_settings(inputs)
    ctx.settings = encode_settings(activation, for_backward(request, inputs[_ROUTING_AT]))


def _differentiate_up(ctx: Any, grad: Tensor | None, grad_hidden: Tensor | None) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    if ctx.recomputes and grad_hidden is not None:
        preact = up(*saved[:3], True, *saved[3:], *ctx.settings)[0]
        activation, request = _decode_settings(ctx.settings)
        assert activation is not None
        grad = passes_for_backward(grad_hidden, request).preact_gradient(grad_hidden, preact, activation)
    return _gradients(up_backward, second_order.up, ctx, saved, grad)


def _gradients(
    operator: Any, half: Any, ctx: Any, saved: tuple[Any, ...], grad: Tensor | None
) -> tuple[Tensor | None, ...]:
    needed = needed_gradients(ctx)
    if grad is None:
        return (None,) * len(needed)
    inputs, routing = saved[: -len(Routing._fields)], saved[-len(Routing._fields) :]
    if (
        torch.is_grad_enabled()
        and not is_transformed()
        and not torch._C._functorch.is_functorch_wrapped_tensor(inputs[1])
    ):
        settings = _decode_settings(ctx.settings)
        grads = second_order.gradients(half, grad, inputs, needed[: len(inputs)], Routing(*routing), *settings)
    else:
        grads = operator(grad, *inputs, needed[: len(inputs)], *routing, *ctx.settings)
    return tuple(grads[index] if need else None for index, need in enumerate(needed))


def _refuse(ctx: Any, *grads: Any) -> Any:
    raise NotImplementedError(NO_SECOND_DERIVATIVE)


def is_tracked(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def by_halves(
    tensors: tuple[Any, ...], fused: Activation, request: Request, between: Callable[[Tensor], Tensor] | None = None
) -> Tensor:
    """The layer by the operators that have gradients. `between` is an activation that is not fused."""
    x, gate_up, down_weight, expert_ids, expert_weights, gate_up_bias, down_bias = tensors
    keeps_preact = is_tracked(x, gate_up, gate_up_bias)
    x, expert_ids = halves.by_token(x, request), halves.by_token(expert_ids, request)
    settings = encode_settings(fused, request)
    routing = sort(expert_ids, gate_up.shape[0], *settings)
    preact, hidden = up(x, gate_up, gate_up_bias, keeps_preact, *routing, *settings)
    if fused is not None and keeps_preact:
        return down(preact, down_weight, down_bias, expert_weights, hidden, *routing, *settings)

    if fused is None:
        hidden = preact if between is None else between(preact)
    del preact
    return down(hidden, down_weight, down_bias, expert_weights, None, *routing, *encode_settings(None, request))


def _infer(*arguments: Any) -> Any:
    return run_lowered(inference.infer, arguments[:_SETTINGS_AT], _decode_settings(arguments))


def _infer_multiply_adds(x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, *rest: Any) -> Any:
    rows = int(((ids >= 0) & (ids < len(down))).sum()) if flops.holds_values(ids) else ids.numel()
    return rows * x.shape[-1] * (gate_up.shape[1] + down.shape[2])


_FINAL = Gradient(lambda ctx, inputs, output: None, _refuse)
_LAYER = (
    "Tensor x, Tensor gate_up, Tensor down, Tensor expert_ids, Tensor expert_weights, Tensor? gate_up_bias, "
    "Tensor? down_bias"
)
_WEIGHT = "Tensor weight, Tensor? bias"
_FP8_WEIGHT = "Tensor weight, Tensor scale, Tensor? bias"

sort: Any = define(
    f"moe_sort(Tensor expert_ids, SymInt experts, {_SETTINGS}) -> (Tensor, Tensor, Tensor, Tensor)",
    _sort,
    _sort_fake,
    _FINAL,
)
up: Any = _define_half(
    f"moe_up(Tensor x, {_WEIGHT}, bool keeps_preact",
    "(Tensor, Tensor)",
    halves.up,
    _up_fake,
    lambda x, weight, *rest: (weight, 1),
    Gradient(_save_up, _differentiate_up),
)
up_backward: Any = _define_half(
    f"moe_up_backward(Tensor grad, Tensor? x, {_WEIGHT}, bool[] needed",
    "(Tensor, Tensor, Tensor)",
    halves.up_backward,
    _up_backward_fake,
    lambda grad, x, weight, bias, needed: (weight, needed[0] + needed[1]),
    _FINAL,
)
down_backward = _define_half(
    f"moe_down_backward(Tensor grad, Tensor preact, {_WEIGHT}, Tensor expert_weights, bool[] needed",
    "(Tensor, Tensor, Tensor, Tensor)",
    halves.down_backward,
    _down_backward_fake,
    lambda grad, preact, weight, bias, weights, needed: (weight, (needed[0] or needed[3]) + needed[1]),
    _FINAL,
)
down = _define_half(
    f"moe_down(Tensor preact, {_WEIGHT}, Tensor expert_weights, Tensor? hidden",
    "Tensor",
    halves.down,
    _down_fake,
    lambda preact, weight, *rest: (weight, 1),
    Gradient(
        lambda ctx, inputs, output: _save(ctx, inputs[:4], inputs),
        lambda ctx, grad: _gradients(down_backward, second_order.down, ctx, ctx.saved_tensors, grad),
    ),
)
infer = define(
    f"moe_infer({_LAYER}, {_SETTINGS}) -> Tensor",
    lambda *arguments: _infer(*arguments[:_SETTINGS_AT], None, None, *arguments[_SETTINGS_AT:]),
    lambda x, *rest: x.new_empty(x.shape),
    # A program that was traced without gradients may be trained after all.
    lambda *arguments: by_halves(arguments[:_SETTINGS_AT], *_decode_settings(arguments)),
    multiply_adds=_infer_multiply_adds,
)
infer_fp8 = define(
    f"moe_fp8({_LAYER}, Tensor gate_up_scale, Tensor down_scale, {_SETTINGS}) -> Tensor",
    _infer,
    lambda x, *rest: x.new_empty(x.shape),
    multiply_adds=_infer_multiply_adds,
)
up_fp8 = _define_half(
    f"moe_fp8_up(Tensor x, {_FP8_WEIGHT}",
    "Tensor",
    halves.up_fp8,
    lambda x, weight, scale, bias, routing, *_: x.new_empty(routing.slots.shape[0], weight.shape[1]),
    lambda x, weight, *rest: (weight, 1),
)
down_fp8 = _define_half(
    f"moe_fp8_down(Tensor hidden, {_FP8_WEIGHT}, Tensor expert_weights",
    "Tensor",
    halves.down_fp8,
    lambda hidden, weight, scale, bias, weights, *_: hidden.new_empty(weights.shape[0], weight.shape[1]),
    lambda hidden, weight, *rest: (weight, 1),
)
