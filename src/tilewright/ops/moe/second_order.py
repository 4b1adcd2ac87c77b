"""The expert layer's backward pass under `create_graph`, in operations that can be differentiated again."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.lowering.moe_steps import Routing
from tilewright.ops.moe.halves import Activation
from tilewright.ops.products import grouped_matmul
from tilewright.spec.activations import activate
from tilewright.spec.plan import Request


def gradients(
    half: Callable[..., Tensor], grad: Tensor, inputs: Sequence[Any], needed: Sequence[bool], *rest: Any
) -> Any:
    """Run `half` again on its saved inputs, and let autograd differentiate that."""
    # One input may be computed from another, as the routing weights are from the tokens. An alias has no other path.
    inputs = [each if each is None else each.view_as(each) for each in inputs]
    with torch._C._DisableAutocast():
        result, inputs = half(*inputs, *rest)
        wanted = [each for each, need in zip(inputs, needed, strict=True) if need]
        grads = iter(torch.autograd.grad(result, wanted, grad, create_graph=True))
    return [next(grads) if need else None for need in needed]


def up(x: Any, weight: Tensor, bias: Any, ups: Any, routing: Routing, activation: Activation, request: Request) -> Any:
    """The activation's argument, and the inputs. `x` is not saved for frozen weights, as no gradient then reads it."""
    tokens, choices = routing.rows.shape
    x = weight.new_zeros(tokens, weight.shape[2], requires_grad=True) if x is None else x
    whole = weight if ups is None else torch.cat((weight, ups), 1)
    return _multiply(x[routing.slots // choices], whole, bias, routing, request), (x, weight, bias, ups)


def down(
    preact: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    expert_weights: Tensor,
    routing: Routing,
    activation: Activation,
    request: Request,
) -> Any:
    """The layer's result, and the inputs."""
    hidden = activate(preact.masked_fill((routing.experts == len(weight))[:, None], 0).float(), activation)
    rows = _multiply(hidden.to(preact.dtype), weight, bias, routing, request)
    factors = expert_weights.reshape(routing.rows.shape).float().masked_fill(routing.rows < 0, 0)
    terms = rows[routing.rows.clamp(min=0)].masked_fill(routing.rows[..., None] < 0, 0) * factors[..., None]
    result = terms.sum(1).to(preact.dtype).view(*expert_weights.shape[:-1], weight.shape[1])
    return result, (preact, weight, bias, expert_weights)


def _multiply(rows: Tensor, weight: Tensor, bias: Tensor | None, routing: Routing, request: Request) -> Tensor:
    return grouped_matmul(rows, weight.mT, routing.ends, bias=bias, **request._asdict())
