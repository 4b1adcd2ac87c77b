"""The expert layer in FP8 as operators: training's two passes, and the halves that run FP8 experts."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from tilewright.lowering.moe_steps import Routing
from tilewright.ops.bypass import is_tracked
from tilewright.ops.fp8 import operands
from tilewright.ops.fp8.checks import check_backward, refuse_transforms
from tilewright.ops.moe import fp8_halves, fp8_training, halves, library
from tilewright.ops.moe.definitions import define_half, encode_settings, fake_gradients, row_cost, save
from tilewright.ops.moe.fp8_training import Kept, Layer
from tilewright.ops.moe.halves import Activation
from tilewright.ops.registration import Gradient, needed_gradients
from tilewright.spec.plan import Request

_COUNT = len(Layer._fields)
_LAYER = "Tensor x, Tensor? gate_up, Tensor? gate_up_bias, Tensor? down, Tensor? down_bias, Tensor? expert_weights"
_KEPT = "Tensor preact, Tensor gate_up_values, Tensor gate_up_scale, Tensor down_values, Tensor down_scale"
_FP8_WEIGHT = "Tensor weight, Tensor scale, Tensor? bias"
_SIX_TENSORS = "(Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)"


def train(
    tensors: tuple[Any, ...], fused: Activation, request: Request, between: Callable[[Tensor], Tensor] | None
) -> Tensor:
    """The layer, from `tw.moe`'s tensors. `between` is an activation that is not fused."""
    refuse_transforms()
    x, gate_up, down, expert_ids, expert_weights, gate_up_bias, down_bias = tensors
    x, settings = halves.by_token(x, request), encode_settings(fused, request)
    routing = library.sort(halves.by_token(expert_ids, request), gate_up.shape[0], *settings)

    def apply(*layer: Any) -> Tensor:
        keeps = _needed_for(Layer(*layer), [is_tracked(each) for each in layer])
        return _forward(*layer, list(keeps), *routing, *settings)[0]

    if between is None:
        return apply(x, gate_up, gate_up_bias, down, down_bias, expert_weights)
    hidden = between(apply(x, gate_up, gate_up_bias, None, None, None))
    return apply(hidden, None, None, down, down_bias, expert_weights)


def _needed_for(layer: Layer, gradients: Any) -> Kept:
    """Which of the forward pass's tensors these gradients need."""
    needed, has_gate_up, has_down = Layer(*gradients), layer.gate_up is not None, layer.down is not None
    reaches_hidden = needed.x or needed.gate_up or needed.gate_up_bias or needed.expert_weights
    return Kept(has_gate_up and has_down and any(needed), has_gate_up and needed.x, has_down and reaches_hidden)


def _forward_fake(*arguments: Any) -> tuple[Tensor, ...]:
    *tensors, flags, routing, _, _ = arguments
    (x, gate_up, _, down, _, weights), keeps = tensors, Kept(*flags)
    rows = None if gate_up is None else x.new_empty(routing.slots.shape[0], gate_up.shape[1])
    out = rows if down is None else x.new_empty(*weights.shape[:-1], down.shape[1])
    columns = [
        operands.nothing(x) if weight is None else operands.of_weight(weight, (False, is_kept), None).columns
        for weight, is_kept in ((gate_up, keeps.gate_up), (down, keeps.down))
    ]
    outputs: Any = out, rows if keeps.preact else x.new_empty(0), *columns[0], *columns[1]
    return outputs


def _backward_fake(grad: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    *others, weights = arguments[:_COUNT]
    contiguous = None if weights is None else weights.new_empty(weights.shape)  # with three dimensions it is no stack
    return fake_gradients(grad, (*others, contiguous), arguments[-4])


def _save(ctx: Any, inputs: tuple[Any, ...], outputs: tuple[Tensor, ...]) -> None:
    ctx.kept = inputs[_COUNT]
    ctx.mark_non_differentiable(*outputs[1:])
    save(ctx, (*inputs[:_COUNT], *outputs[1:]), inputs)


def _differentiate(ctx: Any, grad: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    needed = needed_gradients(ctx)
    if grad is None:
        return (None,) * len(needed)
    saved, at = ctx.saved_tensors, -len(Routing._fields)
    check_backward(*zip(_needed_for(Layer(*saved[:_COUNT]), needed[:_COUNT]), ctx.kept, strict=True))
    grads = _backward(grad, *saved[:at], needed[:_COUNT], *saved[at:], *ctx.settings)
    return tuple(grads[index] if need else None for index, need in enumerate(needed))


def _forward_cost(x: Tensor, gate_up: Any, gate_up_bias: Any, down: Any, *rest: Any) -> int:
    return row_cost(gate_up) + row_cost(down)


def _backward_cost(grad: Tensor, *arguments: Any) -> int:
    layer, needed = Layer(*arguments[:_COUNT]), Layer(*arguments[-1])
    reads = _needed_for(layer, needed)
    on_gate_up, on_down = reads.gate_up + needed.gate_up, reads.down + needed.down
    return row_cost(layer.gate_up, on_gate_up) + row_cost(layer.down, on_down)


_forward = define_half(
    f"moe_in_fp8({_LAYER}, bool[] keeps",
    _SIX_TENSORS,
    fp8_training.forward,
    _forward_fake,
    _forward_cost,
    Gradient(_save, _differentiate),
)
_backward = define_half(
    f"moe_in_fp8_backward(Tensor grad, {_LAYER}, {_KEPT}, bool[] needed",
    _SIX_TENSORS,
    fp8_training.backward,
    _backward_fake,
    _backward_cost,
)
up = define_half(
    f"moe_fp8_up(Tensor x, {_FP8_WEIGHT}",
    "Tensor",
    fp8_halves.up,
    lambda x, weight, scale, bias, routing, *_: x.new_empty(routing.slots.shape[0], weight.shape[1]),
    lambda x, weight, *rest: row_cost(weight),
)
down = define_half(
    f"moe_fp8_down(Tensor hidden, {_FP8_WEIGHT}, Tensor expert_weights",
    "Tensor",
    fp8_halves.down,
    lambda hidden, weight, scale, bias, weights, *_: hidden.new_empty(weights.shape[0], weight.shape[1]),
    lambda hidden, weight, *rest: row_cost(weight),
)
