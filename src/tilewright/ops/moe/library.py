"""The expert layer and its halves as operators, for autograd, `torch.compile` and tensor subclasses."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilewright.lowering.moe_steps import Routing
from tilewright.ops import flops
from tilewright.ops.auxiliary import passes_for_backward
from tilewright.ops.bypass import is_tracked, is_transformed
from tilewright.ops.moe import halves, inference, second_order
from tilewright.ops.moe.definitions import (
    SETTINGS,
    SETTINGS_AT,
    decode_settings,
    define_half,
    encode_settings,
    fake_gradients,
    row_cost,
    save,
)
from tilewright.ops.moe.halves import Activation
from tilewright.ops.programs import run_lowered
from tilewright.ops.registration import Gradient, define, needed_gradients, refusing
from tilewright.spec.plan import Request


def _sort(expert_ids: Tensor, experts: int, *settings: Any) -> Any:
    return tuple(run_lowered(halves.sort, (expert_ids,), (experts, decode_settings(settings)[1]), by_token=(0,)))


def _sort_fake(expert_ids: Tensor, experts: int, *settings: Any) -> Any:
    shapes = (experts, expert_ids.numel(), expert_ids.numel(), expert_ids.shape)
    return tuple(expert_ids.new_empty(shape, dtype=torch.int32) for shape in shapes)


def _up_fake(x: Tensor, weight: Tensor, bias: Any, ups: Any, keeps_preact: bool, routing: Routing, *rest: Any) -> Any:
    return halves.up_outputs(x, weight, ups, keeps_preact, routing, rest[0])


def _up_backward_fake(grad: Tensor, *arguments: Any) -> Any:
    _, weight, bias, ups, needed, routing = arguments[:6]
    return fake_gradients(grad, (grad.new_empty(routing.rows.shape[0], weight.shape[2]), weight, bias, ups), needed)


def _down_fake(preact: Tensor, weight: Tensor, bias: Tensor | None, expert_weights: Tensor, *rest: Any) -> Any:
    return preact.new_empty(*expert_weights.shape[:-1], weight.shape[1])


def _down_backward_fake(grad: Tensor, *arguments: Any) -> Any:
    preact, weight, bias, expert_weights, needed = arguments[:5]
    contiguous = expert_weights.new_empty(expert_weights.shape)  # with three dimensions it is still no stack
    return fake_gradients(grad, (preact, weight, bias, contiguous), needed)


def _save_up(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, weight, bias, ups, keeps_preact = inputs[:5]
    # A program that was traced without gradients keeps no pre-activation. If it is trained, that is computed again.
    ctx.recomputes = not keeps_preact and decode_settings(inputs)[0] is not None
    ctx.mark_non_differentiable(output[0 if ctx.recomputes else 1])
    keeps_x = ctx.recomputes or ctx.needs_input_grad[1] or ctx.needs_input_grad[3]
    save(ctx, (x if keeps_x else None, weight, bias, ups), inputs)


def _differentiate_up(ctx: Any, grad: Tensor | None, grad_hidden: Tensor | None) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    if ctx.recomputes and grad_hidden is not None:
        preact = up(*saved[:4], True, *saved[4:], *ctx.settings)[0]
        activation, request = decode_settings(ctx.settings)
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
        settings = decode_settings(ctx.settings)
        grads = second_order.gradients(half, grad, inputs, needed[: len(inputs)], Routing(*routing), *settings)
    else:
        grads = operator(grad, *inputs, needed[: len(inputs)], *routing, *ctx.settings)
    return tuple(grads[index] if need else None for index, need in enumerate(needed))


def by_halves(
    tensors: tuple[Any, ...], fused: Activation, request: Request, between: Callable[[Tensor], Tensor] | None = None
) -> Tensor:
    """The layer by the operators that have gradients. `between` is an activation that is not fused."""
    x, gate_up, down_weight, expert_ids, expert_weights, gate_up_bias, down_bias, ups = tensors
    keeps_preact = is_tracked(x, gate_up, gate_up_bias, ups)
    x, expert_ids = halves.by_token(x, request), halves.by_token(expert_ids, request)
    settings = encode_settings(fused, request)
    routing = sort(expert_ids, gate_up.shape[0], *settings)
    preact, hidden = up(x, gate_up, gate_up_bias, ups, keeps_preact, *routing, *settings)
    if fused is not None and keeps_preact:
        return down(preact, down_weight, down_bias, expert_weights, hidden, *routing, *settings)

    if fused is None:
        hidden = preact if between is None else between(preact)
    del preact
    return down(hidden, down_weight, down_bias, expert_weights, None, *routing, *encode_settings(None, request))


def _infer(*arguments: Any) -> Any:
    tensors = (*arguments[:7], None, None, arguments[7])
    return run_lowered(inference.infer, tensors, decode_settings(arguments), by_token=inference.BY_TOKEN)


def _infer_fp8(*arguments: Any) -> Any:
    tensors = (*arguments[:SETTINGS_AT], None)
    return run_lowered(inference.infer, tensors, decode_settings(arguments), by_token=inference.BY_TOKEN)


def infer_multiply_adds(ups: Tensor | None, x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, *rest: Any) -> Any:
    rows = int(((ids >= 0) & (ids < down.shape[0])).sum()) if flops.holds_values(ids) else ids.numel()
    return rows * (row_cost(gate_up) + row_cost(ups) + row_cost(down))


_FINAL = refusing("tw.moe has no second derivative under torch.func; use torch.autograd.grad with create_graph=True")
_LAYER = (
    "Tensor x, Tensor gate_up, Tensor down, Tensor expert_ids, Tensor expert_weights, Tensor? gate_up_bias, "
    "Tensor? down_bias"
)
_WEIGHT = "Tensor weight, Tensor? bias"

sort: Any = define(
    f"moe_sort(Tensor expert_ids, SymInt experts, {SETTINGS}) -> (Tensor, Tensor, Tensor, Tensor)",
    _sort,
    _sort_fake,
    _FINAL,
)
up: Any = define_half(
    f"moe_up(Tensor x, {_WEIGHT}, Tensor? ups, bool keeps_preact",
    "(Tensor, Tensor)",
    halves.up,
    _up_fake,
    lambda x, weight, bias, ups, keeps_preact: row_cost(weight) + row_cost(ups),
    Gradient(_save_up, _differentiate_up),
)
up_backward: Any = define_half(
    f"moe_up_backward(Tensor grad, Tensor? x, {_WEIGHT}, Tensor? ups, bool[] needed",
    "(Tensor, Tensor, Tensor, Tensor)",
    halves.up_backward,
    _up_backward_fake,
    lambda grad, x, weight, bias, ups, needs: (
        row_cost(weight, needs[0] + needs[1]) + row_cost(ups, needs[0] + needs[3])
    ),
    _FINAL,
)
down_backward = define_half(
    f"moe_down_backward(Tensor grad, Tensor preact, {_WEIGHT}, Tensor expert_weights, bool[] needed",
    "(Tensor, Tensor, Tensor, Tensor)",
    halves.down_backward,
    _down_backward_fake,
    lambda grad, preact, weight, bias, weights, needed: row_cost(weight, (needed[0] or needed[3]) + needed[1]),
    _FINAL,
)
down = define_half(
    f"moe_down(Tensor preact, {_WEIGHT}, Tensor expert_weights, Tensor? hidden",
    "Tensor",
    halves.down,
    _down_fake,
    lambda preact, weight, *rest: row_cost(weight),
    Gradient(
        lambda ctx, inputs, output: save(ctx, inputs[:4], inputs),
        lambda ctx, grad: _gradients(down_backward, second_order.down, ctx, ctx.saved_tensors, grad),
    ),
)
infer = define(
    f"moe_infer({_LAYER}, Tensor? ups, {SETTINGS}) -> Tensor",
    _infer,
    lambda x, *rest: x.new_empty(x.shape),
    # A program that was traced without gradients may be trained after all.
    lambda *arguments: by_halves(arguments[:SETTINGS_AT], *decode_settings(arguments)),
    multiply_adds=lambda *arguments: infer_multiply_adds(arguments[7], *arguments),
)
infer_fp8 = define(
    f"moe_fp8({_LAYER}, Tensor gate_up_scale, Tensor down_scale, {SETTINGS}) -> Tensor",
    _infer_fp8,
    lambda x, *rest: x.new_empty(x.shape),
    multiply_adds=lambda *arguments: infer_multiply_adds(None, *arguments),
)
