"""The expert layer's forward pass on FP8 experts. Each product's rows are quantised in blocks of 1×128."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.lowering.grouped_call import GroupedCall
from tilewright.lowering.moe_steps import ROW_DTYPE, QuantizedRows, Routing, Steps
from tilewright.ops import grouped_programs
from tilewright.ops.moe.halves import Activation, by_token, reshaped, steps_for
from tilewright.spec.activations import hidden_width
from tilewright.spec.plan import Request
from tilewright.spec.problem import SCALE_BLOCK, ceil_div
from tilewright.spec.scaling import Scales


class Projection(NamedTuple):
    """One of the experts' two matrices, as checkpoints store it."""

    weight: Tensor
    """[E, N, K]."""
    scale: Tensor
    """In fp32. It lies as `weight` does, as in a `tw.Quantized`."""
    bias: Tensor | None


def infer(
    x: Tensor,
    gate_up: Tensor,
    down_weight: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    gate_up_scale: Tensor,
    down_scale: Tensor,
    activation: Activation,
    request: Request,
) -> Tensor:
    """The whole forward pass."""
    steps, first = steps_for(x, request), Projection(gate_up, gate_up_scale, gate_up_bias)
    routing = steps.sort(by_token(expert_ids, request), gate_up.shape[0])
    hidden = quantized_hidden(steps, by_token(x, request), first, routing, activation, request)
    rows = project(hidden, Projection(down_weight, down_scale, down_bias), x.dtype, routing, request)
    del hidden
    return reshaped(steps.combine(rows, routing, by_token(expert_weights, request)), x.shape)


def up(
    x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None, routing: Routing, _: Activation, request: Request
) -> Tensor:
    """The first product, for an activation that is not fused."""
    tokens = steps_for(x, request).gather_quantized(x, routing)
    return project(tokens, Projection(weight, scale, bias), x.dtype, routing, request)


def down(
    hidden: Tensor,
    weight: Tensor,
    scale: Tensor,
    bias: Tensor | None,
    expert_weights: Tensor,
    routing: Routing,
    _: Activation,
    request: Request,
) -> Tensor:
    steps = steps_for(hidden, request)
    rows = project(steps.quantize(hidden), Projection(weight, scale, bias), hidden.dtype, routing, request)
    return steps.combine(rows, routing, expert_weights)


def quantized_hidden(
    steps: Steps, x: Tensor, gate_up: Projection, routing: Routing, activation: Activation, request: Request
) -> QuantizedRows:
    """The activation's result, rounded to the dtype of `x` and then quantised. Either way gives the same bits."""
    call = product_of(steps.gather_quantized(x, routing), gate_up, routing, activation, x.dtype)
    plan = grouped_programs.plan_that_quantizes(call, request) if x.dtype == torch.bfloat16 else None
    out: Any = call.out
    if plan is None:
        grouped_programs.run(call, 1.0, 0.0, request)
        return steps.quantize(out)
    (rows, width), call = out.shape, call._replace(out=())
    del out
    values = x.new_empty(rows, width, dtype=ROW_DTYPE)
    scale = x.new_empty(rows, ceil_div(width, SCALE_BLOCK), dtype=torch.float32)
    grouped_programs.run(call._replace(out=values, out_scale=scale), 1.0, 0.0, request._replace(schedule=plan))
    return values, scale


def project(rows: QuantizedRows, projection: Projection, dtype: torch.dtype, routing: Routing, request: Request) -> Any:
    call = product_of(rows, projection, routing, None, dtype)
    grouped_programs.run(call, 1.0, 0.0, request)
    return call.out


def product_of(
    rows: QuantizedRows, projection: Projection, routing: Routing, activation: Activation, dtype: torch.dtype
) -> GroupedCall:
    (values, row_scale), (weight, scale, bias) = rows, projection
    out = values.new_empty(values.shape[0], hidden_width(weight.shape[1], activation), dtype=dtype)
    call = GroupedCall("rows", values, weight.mT, bias, None, out, None, routing.ends, True, None, activation)
    return call._replace(scales=Scales(row_scale, scale.mT))
