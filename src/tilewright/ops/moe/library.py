"""The halves of the layer as operators, for autograd, `torch.compile` and tensor subclasses.

Each but `sort` ends with the same arguments: the tensors of a `Routing`, then the settings of a product.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilewright.lowering.moe.steps import Routing
from tilewright.ops import flops
from tilewright.ops.checks import Options
from tilewright.ops.moe import halves
from tilewright.ops.moe.halves import Activation
from tilewright.ops.passes.choice import passes_for_backward
from tilewright.ops.registration import define
from tilewright.ops.settings import SETTINGS, decode, encode, for_backward
from tilewright.spec.plan import Request

NO_SECOND_DERIVATIVE = "tw.moe has no second derivative; build the layer from tw.grouped_matmul if you need one"

SHARED = f"Tensor ends, Tensor experts, Tensor slots, Tensor rows, {SETTINGS}"
_SETTINGS_AT = -len(SETTINGS.split(","))
_ROUTING_AT = _SETTINGS_AT - len(Routing._fields)


def settings_of(activation: Activation, request: Request) -> tuple[Any, ...]:
    return encode(1.0, 1.0, Options(activation, None, *request))


def decode_settings(settings: tuple[Any, ...]) -> tuple[Activation, Request]:
    options = decode(settings)[2]
    return options.activation, Request(*options[2:])


def decode_arguments(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """An operator's own arguments, then the routing, the activation and the request."""
    routing = Routing(*arguments[_ROUTING_AT:_SETTINGS_AT])
    return *arguments[:_ROUTING_AT], routing, *decode_settings(arguments[_SETTINGS_AT:])


def _sort(expert_ids: Tensor, experts: int, *settings: Any) -> Any:
    return tuple(halves.sort(expert_ids, experts, decode_settings(settings)[1]))


def _sort_fake(expert_ids: Tensor, experts: int, *settings: Any) -> Any:
    shapes = (experts, expert_ids.numel(), expert_ids.numel(), expert_ids.shape)
    return tuple(expert_ids.new_empty(shape, dtype=torch.int32) for shape in shapes)


def _up(*arguments: Any) -> Any:
    return halves.up(*decode_arguments(arguments))


def _up_fake(*arguments: Any) -> Any:
    x, weight, _, keeps_preact, routing, activation, _ = decode_arguments(arguments)
    return halves.up_outputs(x, weight, keeps_preact, routing, activation)


def _up_backward(*arguments: Any) -> Any:
    return halves.up_backward(*decode_arguments(arguments))


def _up_backward_fake(*arguments: Any) -> Any:
    grad, _, weight, bias, needed, routing, _, _ = decode_arguments(arguments)
    return _fake_gradients(grad, (grad.new_empty(routing.rows.shape[0], weight.shape[2]), weight, bias), needed)


def _down(*arguments: Any) -> Any:
    return halves.down(*decode_arguments(arguments))


def _down_fake(preact: Tensor, weight: Tensor, bias: Tensor | None, expert_weights: Tensor, *rest: Any) -> Any:
    return preact.new_empty(*expert_weights.shape[:-1], weight.shape[1])


def _down_backward(*arguments: Any) -> Any:
    return halves.down_backward(*decode_arguments(arguments))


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
    ctx.recomputes = not keeps_preact and decode_settings(inputs[_SETTINGS_AT:])[0] is not None
    ctx.mark_non_differentiable(output[0 if ctx.recomputes else 1])
    _save(ctx, (x if ctx.recomputes or ctx.needs_input_grad[1] else None, weight, bias), inputs)


def _save_down(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _save(ctx, inputs[:4], inputs)


def _save(ctx: Any, differentiable: tuple[Any, ...], inputs: tuple[Any, ...]) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*differentiable, *inputs[_ROUTING_AT:_SETTINGS_AT])
    ctx.settings = for_backward(inputs[_SETTINGS_AT:], inputs[_ROUTING_AT])


def _differentiate_up(ctx: Any, grad: Tensor | None, grad_hidden: Tensor | None) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    if ctx.recomputes and grad_hidden is not None:
        preact = up(*saved[:3], True, *saved[3:], *ctx.settings)[0]
        options = decode(ctx.settings)[2]
        activation: Any = options.activation
        grad = passes_for_backward(grad_hidden, options).preact_gradient(grad_hidden, preact, activation)
    return _gradients(up_backward, ctx, saved, grad)


def _differentiate_down(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
    return _gradients(down_backward, ctx, ctx.saved_tensors, grad)


def _gradients(operator: Any, ctx: Any, saved: tuple[Any, ...], grad: Tensor | None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * len(ctx.needs_input_grad)
    *inputs, ends, experts, slots, rows = saved
    needed = list(ctx.needs_input_grad[: len(inputs)])
    grads = operator(grad, *inputs, needed, ends, experts, slots, rows, *ctx.settings)
    return tuple(grads[index] if need else None for index, need in enumerate(ctx.needs_input_grad))


def count_products(name: str, products: Callable[..., tuple[Tensor, int]]) -> None:
    """`products` takes the operator's own arguments, and returns its weights and how many products it runs on them."""

    def multiply_adds(*arguments: Any) -> Any:
        *own, routing, _, _ = decode_arguments(arguments)
        weight, count = products(*own)
        rows = int(routing.ends[-1]) if flops.holds_values(routing.ends) else routing.slots.shape[0]
        return count * rows * weight.shape[1] * weight.shape[2]

    flops.count(name, multiply_adds)


def _save_nothing(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    pass


def _refuse(ctx: Any, *grads: Any) -> Any:
    raise NotImplementedError(NO_SECOND_DERIVATIVE)


_FINAL = (_save_nothing, _refuse)

sort = define(
    f"moe_sort(Tensor expert_ids, SymInt experts, {SETTINGS}) -> (Tensor, Tensor, Tensor, Tensor)",
    _sort,
    _sort_fake,
    *_FINAL,
)
up_backward = define(
    f"moe_up_backward(Tensor grad, Tensor? x, Tensor weight, Tensor? bias, bool[] needed, {SHARED})"
    " -> (Tensor, Tensor, Tensor)",
    _up_backward,
    _up_backward_fake,
    *_FINAL,
)
down_backward = define(
    "moe_down_backward(Tensor grad, Tensor preact, Tensor weight, Tensor? bias, Tensor expert_weights, bool[] needed, "
    f"{SHARED}) -> (Tensor, Tensor, Tensor, Tensor)",
    _down_backward,
    _down_backward_fake,
    *_FINAL,
)
up = define(
    f"moe_up(Tensor x, Tensor weight, Tensor? bias, bool keeps_preact, {SHARED}) -> (Tensor, Tensor)",
    _up,
    _up_fake,
    _save_up,
    _differentiate_up,
)
down = define(
    f"moe_down(Tensor preact, Tensor weight, Tensor? bias, Tensor expert_weights, Tensor? hidden, {SHARED}) -> Tensor",
    _down,
    _down_fake,
    _save_down,
    _differentiate_down,
)
count_products("moe_up", lambda x, weight, *rest: (weight, 1))
count_products("moe_down", lambda preact, weight, *rest: (weight, 1))
count_products("moe_up_backward", lambda grad, x, weight, bias, needed: (weight, needed[0] + needed[1]))
count_products(
    "moe_down_backward",
    lambda grad, preact, weight, bias, weights, needed: (weight, (needed[0] or needed[3]) + needed[1]),
)
