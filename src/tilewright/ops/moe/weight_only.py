"""The expert layer on frozen, quantised experts and 16-bit tokens.

It is the ordinary layer's two halves. Only the operators differ, as each weight travels as its tensors and its format.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from tilewright.lowering.moe_steps import Routing
from tilewright.ops.auxiliary import passes_for_backward
from tilewright.ops.bypass import is_tracked
from tilewright.ops.moe import halves, inference, library
from tilewright.ops.moe.definitions import (
    SETTINGS,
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
from tilewright.spec.quantized import TENSOR_FIELDS, Quantized, as_tensors, assembled, from_tensors, tensors_of

_WEIGHT = (
    "Tensor values, Tensor scale, Tensor? zero_point, Tensor? global_scale, Tensor? k_order, "
    "str? format, bool transposed"
)
"""It follows an operator's other tensors."""
_FIELDS = len(TENSOR_FIELDS)


def _flat(weight: Quantized) -> tuple[Any, ...]:
    """The arguments of `_WEIGHT`."""
    return *tensors_of(weight), weight.format, weight.transposed


def by_halves(
    tensors: Sequence[Any], fused: Activation, request: Request, between: Callable[[Tensor], Tensor] | None
) -> Tensor:
    """The layer by the operators that have gradients. `between` is an activation that is not fused."""
    x, gate_up, down_weight, expert_ids, expert_weights, gate_up_bias, down_bias = tensors
    keeps_preact, settings = is_tracked(x, gate_up_bias), encode_settings(fused, request)
    routing = library.sort(halves.by_token(expert_ids, request), gate_up.shape[0], *settings)
    preact, hidden = up(halves.by_token(x, request), gate_up_bias, *_flat(gate_up), keeps_preact, *routing, *settings)
    if fused is not None and keeps_preact:
        return down(preact, down_bias, expert_weights, hidden, *_flat(down_weight), *routing, *settings)

    if fused is None:
        hidden = preact if between is None else between(preact)
    del preact
    return down(hidden, down_bias, expert_weights, None, *_flat(down_weight), *routing, *encode_settings(None, request))


def infer(tensors: Sequence[Any], fused: Activation, request: Request) -> Tensor:
    """The layer by one operator, which keeps nothing."""
    x, gate_up, down_weight, *others = tensors
    (first, first_code), (second, second_code) = as_tensors(gate_up), as_tensors(down_weight)
    return _infer(x, *others, first, first_code, second, second_code, *encode_settings(fused, request))


def _layer_of(arguments: Sequence[Any]) -> tuple[Any, ...]:
    """The tensors that `infer` was given, from its operator's arguments."""
    return arguments[0], from_tensors(*arguments[5:7]), from_tensors(*arguments[7:9]), *arguments[1:5]


def _define(head: str, tail: str, results: str, *functions: Any, gradient: Gradient) -> Callable[..., Any]:
    """`define_half` for the arguments `head`, a weight and `tail`. The three `functions` get the weight whole."""
    count = head.count("Tensor")

    def with_weight(function: Callable[..., Any]) -> Callable[..., Any]:
        def whole(*arguments: Any) -> Any:
            form, transposed, *rest = arguments[count + _FIELDS :]
            return function(*arguments[:count], assembled(arguments[count : count + _FIELDS], form, transposed), *rest)

        return whole

    half, fake, cost = map(with_weight, functions)
    return define_half(f"{head}, {_WEIGHT}{tail}", results, half, fake, cost, gradient)


def _up_backward(grad: Tensor, bias: Any, weight: Any, needed: Sequence[bool], *rest: Any) -> tuple[Tensor, ...]:
    return halves.up_backward(grad, None, weight, bias, None, (needed[0], False, needed[1], False), *rest)[::2]


def _up_backward_fake(grad: Tensor, bias: Any, weight: Quantized, needed: Any, routing: Routing, *_: Any) -> Any:
    return fake_gradients(grad, (grad.new_empty(routing.rows.shape[0], weight.shape[2]), bias), needed)


def _down_backward(
    grad: Tensor, preact: Tensor, bias: Any, weights: Tensor, weight: Any, needed: Any, *rest: Any
) -> Any:
    grads = halves.down_backward(grad, preact, weight, bias, weights, (needed[0], False, *needed[1:]), *rest)
    return grads[0], *grads[2:]


def _down_backward_fake(
    grad: Tensor, preact: Tensor, bias: Any, weights: Tensor, _: Any, needed: Any, *rest: Any
) -> Any:
    return fake_gradients(grad, (preact, bias, weights.new_empty(weights.shape)), needed)


def _save_up(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.form, keeps_preact = inputs[2 + _FIELDS : 4 + _FIELDS], inputs[4 + _FIELDS]
    # A program that was traced without gradients keeps no pre-activation. If it is trained, that is computed again.
    ctx.recomputes = not keeps_preact and decode_settings(inputs)[0] is not None
    ctx.mark_non_differentiable(output[0 if ctx.recomputes else 1])
    save(ctx, (inputs[0] if ctx.recomputes else None, *inputs[1 : 2 + _FIELDS]), inputs)


def _differentiate_up(ctx: Any, grad: Tensor | None, grad_hidden: Tensor | None) -> tuple[Tensor | None, ...]:
    x, *saved = ctx.saved_tensors
    if ctx.recomputes and grad_hidden is not None:
        preact = up(x, *saved[: 1 + _FIELDS], *ctx.form, True, *saved[1 + _FIELDS :], *ctx.settings)[0]
        activation, request = decode_settings(ctx.settings)
        assert activation is not None
        grad = passes_for_backward(grad_hidden, request).preact_gradient(grad_hidden, preact, activation)
    return _gradients(up_backward, 2, ctx, saved, grad)


def _save_down(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.form = inputs[4 + _FIELDS : 6 + _FIELDS]
    save(ctx, (*inputs[:3], *inputs[4 : 4 + _FIELDS]), inputs)


def _gradients(operator: Any, count: int, ctx: Any, saved: Sequence[Any], grad: Tensor | None) -> tuple[Any, ...]:
    """Those of a half's first `count` inputs."""
    needed = needed_gradients(ctx)
    if grad is None:
        return (None,) * len(needed)
    tensors, routing = saved[: -len(Routing._fields)], saved[-len(Routing._fields) :]
    if any(each is not None and each.requires_grad for each in tensors[-_FIELDS:]):
        raise ValueError("the experts' scales have requires_grad=True, but quantised experts are frozen; detach them")
    grads = operator(grad, *tensors, *ctx.form, needed[:count], *routing, *ctx.settings)
    return tuple(grads[index] if need and index < count else None for index, need in enumerate(needed))


_FINAL = refusing("tw.moe has no second derivative through quantised experts; dequantise them for that")

up: Any = _define(
    "moe_up_quantized(Tensor x, Tensor? bias",
    ", bool keeps_preact",
    "(Tensor, Tensor)",
    lambda x, bias, weight, *rest: halves.up(x, weight, bias, None, *rest),
    lambda x, bias, weight, *rest: halves.up_outputs(x, weight, None, *rest[:3]),
    lambda x, bias, weight, keeps_preact: row_cost(weight),
    gradient=Gradient(_save_up, _differentiate_up),
)
up_backward: Any = _define(
    "moe_up_quantized_backward(Tensor grad, Tensor? bias",
    ", bool[] needed",
    "(Tensor, Tensor)",
    _up_backward,
    _up_backward_fake,
    lambda grad, bias, weight, needed: row_cost(weight, needed[0]),
    gradient=_FINAL,
)
down_backward: Any = _define(
    "moe_down_quantized_backward(Tensor grad, Tensor preact, Tensor? bias, Tensor expert_weights",
    ", bool[] needed",
    "(Tensor, Tensor, Tensor)",
    _down_backward,
    _down_backward_fake,
    lambda grad, preact, bias, weights, weight, needed: row_cost(weight, needed[0] or needed[2]),
    gradient=_FINAL,
)
down: Any = _define(
    "moe_down_quantized(Tensor preact, Tensor? bias, Tensor expert_weights, Tensor? hidden",
    "",
    "Tensor",
    lambda preact, bias, weights, hidden, weight, *rest: halves.down(preact, weight, bias, weights, hidden, *rest),
    lambda preact, bias, weights, hidden, weight, *_: preact.new_empty(*weights.shape[:-1], weight.shape[1]),
    lambda preact, bias, weights, hidden, weight: row_cost(weight),
    gradient=Gradient(_save_down, lambda ctx, grad: _gradients(down_backward, 3, ctx, ctx.saved_tensors, grad)),
)
_infer = define(
    "moe_infer_quantized(Tensor x, Tensor expert_ids, Tensor expert_weights, Tensor? gate_up_bias, Tensor? down_bias, "
    f"Tensor[] gate_up, int gate_up_code, Tensor[] down, int down_code, {SETTINGS}) -> Tensor",
    lambda *arguments: run_lowered(
        inference.infer,
        (*_layer_of(arguments), None, None, None),
        decode_settings(arguments),
        by_token=inference.BY_TOKEN,
    ),
    lambda x, *rest: x.new_empty(x.shape),
    # A program that was traced without gradients may be trained after all.
    lambda *arguments: by_halves(_layer_of(arguments), *decode_settings(arguments), None),
    multiply_adds=lambda *arguments: library.infer_multiply_adds(None, *_layer_of(arguments)),
)
