"""Inference on FP8 experts, on real tensors. Each product's rows are quantised in blocks of 1×128.

`infer` is the whole layer. An activation that is not fused runs between `up` and `down`. Tokens are a matrix.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.lowering.grouped_call import GroupedCall
from tilewright.lowering.moe.steps import ROW_DTYPE, Quantized, Routing, Steps
from tilewright.ops.grouped import dispatch
from tilewright.ops.moe.halves import Activation, hidden_width, steps_for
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
    gate_up: Projection,
    down: Projection,
    expert_ids: Tensor,
    expert_weights: Tensor,
    activation: Activation,
    request: Request,
) -> Tensor:
    steps = steps_for(x.device, request)
    routing = steps.sort(expert_ids, gate_up.weight.shape[0])
    hidden = _quantized_hidden(steps, x, gate_up, routing, activation, request)
    rows = _project(hidden, down, x.dtype, routing, request)
    del hidden
    return steps.combine(rows, routing, expert_weights)


def up(x: Tensor, projection: Projection, routing: Routing, request: Request) -> Tensor:
    tokens = steps_for(x.device, request).gather_quantized(x, routing)
    return _project(tokens, projection, x.dtype, routing, request)


def down(hidden: Tensor, projection: Projection, expert_weights: Tensor, routing: Routing, request: Request) -> Tensor:
    steps = steps_for(hidden.device, request)
    rows = _project(steps.quantize(hidden), projection, hidden.dtype, routing, request)
    return steps.combine(rows, routing, expert_weights)


def _quantized_hidden(
    steps: Steps, x: Tensor, gate_up: Projection, routing: Routing, activation: Activation, request: Request
) -> Quantized:
    """The activation's result, rounded to the dtype of `x` and then quantised. Either way gives the same bits."""
    call = _call(steps.gather_quantized(x, routing), gate_up, routing, activation, x.dtype)
    plan = dispatch.plan_that_quantizes(call, request) if x.dtype == torch.bfloat16 else None
    assert isinstance(call.out, Tensor)
    if plan is None:
        dispatch.run(call, 1.0, 0.0, request)
        return steps.quantize(call.out)
    (rows, width), call = call.out.shape, call._replace(out=())  # frees it
    values = x.new_empty(rows, width, dtype=ROW_DTYPE)
    scale = x.new_empty(rows, ceil_div(width, SCALE_BLOCK), dtype=torch.float32)
    dispatch.run(call._replace(out=values, out_scale=scale), 1.0, 0.0, request._replace(schedule=plan))
    return values, scale


def _project(rows: Quantized, projection: Projection, dtype: torch.dtype, routing: Routing, request: Request) -> Any:
    call = _call(rows, projection, routing, None, dtype)
    dispatch.run(call, 1.0, 0.0, request)
    return call.out


def _call(
    rows: Quantized, projection: Projection, routing: Routing, activation: Activation, dtype: torch.dtype
) -> GroupedCall:
    (values, row_scale), (weight, scale, bias) = rows, projection
    out = values.new_empty(values.shape[0], hidden_width(weight.shape[1], activation), dtype=dtype)
    call = GroupedCall("rows", values, weight.mT, bias, None, out, None, routing.ends, True, None, activation)
    return call._replace(scales=Scales(row_scale, scale.mT))
