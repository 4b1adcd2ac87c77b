"""The expert layer on tensors or placeholders, forward and backward, in two halves that meet at the activation.

`up` takes tokens to sorted rows, and `down` takes those back to tokens. A fused activation is computed by `up`, in its
product, and differentiated by `down`, in its product or in a pass, either of which also serves the routing weights.
Any other activation is left to autograd between the two. An output that is not wanted is an empty tensor, as an
operator must return one. All the operators end in the same arguments, so each half takes `activation`, whether it
reads it or not. With `ups`, the first weight holds only the gates, and its bias still holds both.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.lowering.grouped_call import Gather, GroupedCall, RowBackward
from tilewright.lowering.moe_steps import Routing, RowGradients, Steps, TorchSteps
from tilewright.ops import grouped_programs, pairs
from tilewright.ops.auxiliary import passes_for, preact_gradient
from tilewright.ops.gradients import is_column_major
from tilewright.ops.layer_products import can_stage
from tilewright.ops.programs import launcher_beside_products
from tilewright.runtime.placeholders import Placeholder, need_tensors
from tilewright.spec.activations import hidden_width
from tilewright.spec.plan import Request
from tilewright.spec.problem import BACKWARD_SLICE, Cut, Gated, ceil_div

Activation = str | Gated | None


def steps_for(like: Tensor, request: Request) -> Steps:
    """Our kernels where the products run on ours. It raises if the request cannot be met."""
    launcher = launcher_beside_products(like, request)
    if launcher is None:
        return TorchSteps(preact_gradient, request.batch_invariant)
    # This imports Triton, which the torch backend does without.
    from tilewright.lowering.moe_kernels import KernelSteps

    return KernelSteps(launcher)


def by_token(tensor: Tensor, request: Request) -> Tensor:
    """`[..., n]` as a matrix."""
    if tensor.dim() <= 2:
        return tensor if tensor.dim() == 2 else tensor.unsqueeze(0)
    if isinstance(tensor, Placeholder):
        return tensor.view(math.prod(tensor.shape[:-1]), tensor.shape[-1])
    return passes_for(tensor, request).flatten(tensor, 0, -2)


def infer(
    x: Tensor,
    gate_up: Tensor,
    down_weight: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    ups: Tensor | None,
    activation: Activation,
    request: Request,
) -> Tensor:
    """The whole forward pass, when nothing is kept."""
    steps, tokens = steps_for(x, request), by_token(x, request)
    routing = steps.sort(by_token(expert_ids, request), gate_up.shape[0])
    hidden = x.new_empty(routing.slots.shape[0], down_weight.shape[2])
    _gather_and_multiply(steps, tokens, (gate_up, gate_up_bias, ups), hidden, None, routing, activation, request)
    rows = _multiply_rows(hidden, down_weight.mT, down_bias, routing, request)
    del hidden
    return reshaped(steps.combine(rows, routing, by_token(expert_weights, request)), x.shape)


def sort(expert_ids: Tensor, experts: int, request: Request) -> Routing:
    return steps_for(expert_ids, request).sort(expert_ids, experts)


def up(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    ups: Tensor | None,
    keeps_preact: bool,
    routing: Routing,
    activation: Activation,
    request: Request,
) -> tuple[Tensor, Tensor]:
    """The activation's argument and its result. With no activation there is only the first."""
    preact, hidden = up_outputs(x, weight, ups, keeps_preact, routing, activation)
    outputs = (preact, None) if activation is None else (hidden, preact if keeps_preact else None)
    _gather_and_multiply(steps_for(x, request), x, (weight, bias, ups), *outputs, routing, activation, request)
    return preact, hidden


def up_outputs(
    x: Tensor, weight: Tensor, ups: Tensor | None, keeps_preact: bool, routing: Routing, activation: Activation
) -> tuple[Tensor, Tensor]:
    rows, width = routing.slots.shape[0], weight.shape[1] * (1 if ups is None else 2)
    preact = x.new_empty((rows, width) if keeps_preact or activation is None else 0)
    return preact, x.new_empty(0 if activation is None else (rows, hidden_width(width, activation)))


def down(
    preact: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    expert_weights: Tensor,
    hidden: Tensor | None,
    routing: Routing,
    activation: Activation,
    request: Request,
) -> Tensor:
    """`hidden` is the activation of `preact`, or None if there is no activation.

    The result has the leading dimensions of `expert_weights`. Autograd would copy the gradient of a later view with a
    kernel that keeps to no budget.
    """
    rows = _multiply_rows(preact if hidden is None else hidden, weight.mT, bias, routing, request)
    out = steps_for(rows, request).combine(rows, routing, by_token(expert_weights, request))
    return reshaped(out, (*expert_weights.shape[:-1], out.shape[1]))


def down_backward(
    grad: Tensor,
    preact: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    expert_weights: Tensor,
    needed: Sequence[bool],
    routing: Routing,
    activation: Activation,
    request: Request,
) -> tuple[Tensor, ...]:
    """The gradients of `preact`, `weight`, `bias` and `expert_weights`.

    The routing weights are applied after the product with `weight`. So their own gradient is a dot product with the
    activation, and the experts' outputs need not be kept.
    """
    steps, grad, weights = steps_for(grad, request), by_token(grad, request), by_token(expert_weights, request)
    inputs = zip((preact, weight, bias, weights), needed, strict=True)
    grad_preact, grad_weight, grad_bias, grad_weights = [
        new_gradient(tensor) if need and tensor is not None else None for tensor, need in inputs
    ]
    if needed[0] or needed[1] or needed[3]:
        # It holds the product with `weight`, and then the weighted activation.
        hidden = preact.new_empty(preact.shape[0], weight.shape[2])
        given = (preact, weights, grad, hidden if needed[0] or needed[3] else None, bias if needed[3] else None)
        job = RowGradients(*given, grad_preact, hidden if needed[1] else None, grad_weights)
        _through_down(steps, job, weight, grad_weight, routing, activation, request)
    if grad_bias is not None:
        steps.sum_by_expert(grad, routing, weights, grad_bias)
    if grad_weights is not None:
        grad_weights = grad_weights.view(expert_weights.shape)
    return or_empty(grad, grad_preact, grad_weight, grad_bias, grad_weights)


def _through_down(
    steps: Any,
    job: RowGradients,
    weight: Tensor,
    grad_weight: Tensor | None,
    routing: Routing,
    activation: Activation,
    request: Request,
) -> None:
    """Fill the job's outputs, and the weight's gradient. Both products read the result's gradient by token."""
    tokens: Any = job.grad_tokens
    first = second = None
    if job.grad_hidden is not None:
        plain = _product("rows", tokens, weight, job.grad_hidden, routing)
        first = _with_backward_epilogue(plain, job, routing, activation, request) or plain
    if grad_weight is not None:
        second = _product("depth", tokens.mT, job.weighted, grad_weight, routing)
    first, second = _on_sorted_rows(steps, tokens, (first, second), routing, request)
    _run(first, request)
    if first is None or first.backward is None:
        steps.differentiate(job, routing, activation)
    elif job.grad_weights is not None:
        steps.add_dots(job, first.backward.dots, routing)
    _run(second, request)


def _with_backward_epilogue(
    plain: GroupedCall, job: RowGradients, routing: Routing, activation: Activation, request: Request
) -> GroupedCall | None:
    """The product with an epilogue that does the job, if that is the faster way."""
    preact, hidden = job.preact, job.grad_hidden
    if hidden is None or job.grad_preact is None or not hidden.numel():
        return None
    if not (can_stage(preact) and job.weights.is_contiguous()):
        return None
    dots = hidden.new_empty(ceil_div(hidden.shape[1], BACKWARD_SLICE), hidden.shape[0], dtype=torch.float32)
    backward = RowBackward(activation, routing.slots, job.weights, dots)
    call = plain._replace(c=preact, preact_out=job.grad_preact, backward=backward)
    return call if grouped_programs.gains_by_differentiating(_gathering(call, routing), request) else None


def up_backward(
    grad: Tensor,
    x: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    ups: Tensor | None,
    needed: Sequence[bool],
    routing: Routing,
    activation: Activation,
    request: Request,
) -> tuple[Tensor, ...]:
    """The gradients of `x`, `weight`, `bias` and `ups`, from that of the activation's argument."""
    steps, width = steps_for(grad, request), weight.shape[1]
    of_weight, of_ups = grad, None
    if ups is not None:
        need_tensors(grad)  # a placeholder has no views that begin inside it
        of_weight, of_ups = grad[:, :width], grad[:, width:]
    grad_x = grad_bias = None
    if needed[0]:
        rows = _multiply_rows(of_weight, weight, None, routing, request)
        if ups is not None:
            grouped_programs.run(_product("rows", of_ups, ups, rows, routing, c=rows), 1.0, 1.0, request)
        grad_x = steps.combine(rows, routing, None)
        del rows
    if bias is not None and needed[2]:
        grad_bias = new_gradient(bias)
        steps.sum_by_expert(grad, routing, None, grad_bias)
    # These come last, as they are the largest.
    grad_weight = new_gradient(weight) if needed[1] else None
    grad_ups = new_gradient(ups) if ups is not None and needed[3] else None
    if x is not None and (needed[1] or needed[3]):
        parts = ((of_weight, grad_weight), (of_ups, grad_ups))
        calls = [_product("depth", x.mT, part, out.mT, routing) for part, out in parts if out is not None]
        for call in _on_sorted_rows(steps, x, calls, routing, request):
            _run(call, request)
    return or_empty(grad, grad_x, grad_weight, grad_bias, grad_ups)


def new_gradient(tensor: Tensor) -> Tensor:
    """A stack of weights gets its own layout, which autograd would otherwise copy the gradient into."""
    if tensor.dim() == 3 and is_column_major(tensor):
        return tensor.new_empty(tensor.mT.shape).mT
    return tensor.new_empty(tensor.shape)


def reshaped(result: Tensor, shape: Sequence[int]) -> Tensor:
    """A new, contiguous result in another shape. It is no view, which autograd would treat apart."""
    return result.view(shape) if isinstance(result, Placeholder) else result.resize_(shape)


def or_empty(like: Tensor, *gradients: Tensor | None) -> tuple[Tensor, ...]:
    return tuple(like.new_empty(0) if gradient is None else gradient for gradient in gradients)


def _gather_and_multiply(
    steps: Steps,
    x: Tensor,
    gate_up: tuple[Tensor, Tensor | None, Tensor | None],
    out: Tensor,
    preact_out: Tensor | None,
    routing: Routing,
    activation: Activation,
    request: Request,
) -> None:
    weight, bias, ups = gate_up
    if ups is not None and ups.stride() != weight.stride():
        need_tensors(ups)
        weight, ups = pairs.join(weight, ups, 1, request), None
    call = _product("rows", x, weight.mT, out, routing, bias=bias, preact_out=preact_out, activation=activation)
    call = call if ups is None else call._replace(ups=ups.mT)
    _run(_on_sorted_rows(steps, x, [call], routing, request)[0], request)


def _multiply_rows(rows: Tensor, matrices: Tensor, bias: Tensor | None, routing: Routing, request: Request) -> Tensor:
    out = rows.new_empty(rows.shape[0], matrices.shape[2])
    _run(_product("rows", rows, matrices, out, routing, bias=bias), request)
    return out


def _product(cut: Cut, a: Any, b: Any, out: Tensor, routing: Routing, **epilogue: Any) -> GroupedCall:
    return GroupedCall(cut, a, b, None, None, out, None, routing.ends, True, None, None)._replace(**epilogue)


def _run(call: GroupedCall | None, request: Request) -> None:
    if call is not None:
        grouped_programs.run(call, 1.0, 0.0, request)


def _gathering(call: GroupedCall, routing: Routing) -> GroupedCall:
    return call._replace(gather=Gather(routing.slots, max(routing.rows.shape[1], 1)))


def _on_sorted_rows(steps: Steps, tokens: Tensor, calls: Sequence[Any], routing: Routing, request: Request) -> Any:
    """Make products whose `a` is the tokens, or their transpose, read those by sorted row. A None stays one.

    They gather if all of them gain by it. Otherwise the tokens are copied now, once for all.
    """
    gathering: Any = [call and _gathering(call, routing) for call in calls]
    if all(call.out.numel() and grouped_programs.gains_by_gathering(call, request) for call in gathering if call):
        return gathering
    rows = steps.gather(tokens, routing)
    return [call and _on_copy(call, rows) for call in calls]


def _on_copy(call: Any, rows: Tensor) -> GroupedCall:
    """Only a gather needs the tokens on the left. So a weight's gradient is turned to be stored along its rows."""
    if call.cut == "rows":
        return call._replace(a=rows)
    return call._replace(a=rows.mT) if call.out.is_contiguous() else call._replace(a=call.b.mT, b=rows, out=call.out.mT)
