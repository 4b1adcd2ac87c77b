"""A checked call on real tensors, in the one shape that every route takes."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from tilewright.distributed.checks import DIM_NAMES, FUNCTION_NAMES, Asked, Form, Tensors, check_call
from tilewright.distributed.terms import OPERATION, Terms
from tilewright.ops import eager, requests
from tilewright.ops.aliasing import check_aliasing
from tilewright.ops.passes.choice import Passes, passes_for
from tilewright.ops.settings import encode_activation
from tilewright.plan import Request
from tilewright.planning import planner
from tilewright.problem import Device, Exchange, Gated, Problem, ceil_div, dtype_name


class Call(NamedTuple):
    """The tensors but `b` and `bias` are `[leads, rows, columns]`, with this rank's rows where they are shared out."""

    exchange: Exchange
    a: Tensor
    b: Tensor
    bias: Tensor | None
    c: Tensor | None
    """None if it is not read."""
    out: Tensor
    preact: Tensor | None
    gathered: Tensor | None
    """These two are further outputs, and contiguous."""
    alpha: float
    beta: float
    activation: str | Gated | None
    device: Device
    request: Request
    """Settled, so `sms` is the least of all limits."""
    passes: Passes


class Results(NamedTuple):
    """In the caller's shapes."""

    out: Tensor
    preact: Tensor | None
    gathered: Tensor | None


def new_results(a: Tensor, out: Tensor | None, form: Form, return_gathered: bool, tracked: str) -> Results:
    """`tracked` names those of `a`, `b` and `bias` that need gradients, for which more is kept."""
    return Results(
        a.new_empty(form.shape, dtype=form.dtype) if out is None else out,
        a.new_empty((*form.shape[:-1], form.n), dtype=form.dtype) if keeps_preact(form, tracked) else None,
        a.new_empty(form.whole) if keeps_gathered(form, return_gathered, tracked) else None,
    )


def keeps_preact(form: Form, tracked: str) -> bool:
    return bool(tracked) and form.activation is not None


def keeps_gathered(form: Form, return_gathered: bool, tracked: str) -> bool:
    return return_gathered or (form.collective == "all_gather" and "b" in tracked.split())


class Setting(NamedTuple):
    """What all calls of one form have in common."""

    form: Form
    exchange: Exchange
    terms: Terms
    device: Device
    request: Request
    passes: Passes
    is_bare: bool
    """Its whole route is a product of matrices and a collective, with no padding, copy or later epilogue."""


def setting_of(tensors: Tensors, asked: Asked, tracked: str, rank: int, ranks: int) -> Setting:
    """A call is checked once for each form."""
    a, b, bias, c, out = tensors
    try:
        key = (
            (a.shape, a.is_contiguous(), a.dtype, a.device, b.shape, b.dtype, b.device),
            (eager.form_of(bias), eager.form_of(c), eager.form_of(out), tracked, rank, ranks),
            # 1.0 and True equal 1, but are not valid everywhere that it is.
            (asked, *map(type, asked), type(asked.options.sms)),
            requests.surroundings(a.device),
        )
        setting = eager.recall(key)
    except (TypeError, AttributeError, RuntimeError):
        check_call(tensors, asked, rank, ranks)  # names the argument at fault
        raise
    if setting is not None:
        return setting
    form = check_call(tensors, asked, rank, ranks)
    device, request = eager.settle_on(a.device, form.request)
    planner.kernel_backend(Problem(1, 1, 1, dtype=a.dtype), device, request)  # it must not raise once peers go ahead
    exchange, terms = exchange_of(form, a.dtype, ranks), _terms_of(form, tensors, asked, tracked)
    if form.collective == "all_gather":
        needs_no_more = a.is_contiguous()
    else:
        needs_no_more = bias is None and form.activation is None and asked.alpha == 1
    even = form.collective == "all_reduce" or exchange.rows % ranks == 0
    is_matrix = a.dim() == 2 and 0 not in (*form.whole, form.n)
    is_bare = is_matrix and even and needs_no_more and c is None and out is None and not tracked
    return eager.remember(key, Setting(form, exchange, terms, device, request, passes_for(a, request), is_bare))


def call_of(tensors: Tensors, results: Results, asked: Asked, setting: Setting) -> tuple[Call, bool]:
    """Also whether its `out` is a view of the result. If not, it must be copied there."""
    a, b, bias, c, out = tensors
    form, exchange, _, device, request, passes, _ = setting
    c = None if asked.beta == 0 else c
    if out is not None:
        check_aliasing(a, b, bias, c, out, None)
        torch.autograd.graph.increment_version(out)

    def stacked(tensor: Tensor) -> Tensor:
        view = _view_as_stack(tensor, exchange.leads)
        return passes.contiguous(tensor).view(_stack_shape(tensor, exchange.leads)) if view is None else view

    view = _view_as_stack(results.out, exchange.leads)
    call = Call(
        exchange,
        stacked(a),
        b,
        bias,
        None if c is None else stacked(c.expand(form.shape)),
        stacked(results.out.new_empty(form.shape)) if view is None else view,
        None if results.preact is None else stacked(results.preact),
        None if results.gathered is None else stacked(results.gathered),
        float(asked.alpha),
        float(asked.beta),
        form.activation,
        device,
        request,
        passes,
    )
    return call, view is not None


def _view_as_stack(tensor: Tensor, leads: int) -> Tensor | None:
    if tensor.dim() == 2:
        return tensor.unsqueeze(0)
    try:
        return tensor.view(_stack_shape(tensor, leads))
    except RuntimeError:
        return None


def _stack_shape(tensor: Tensor, leads: int) -> tuple[int, int, int]:
    return leads, math.prod(tensor.shape[:-1]) // max(leads, 1), tensor.shape[-1]


def exchange_of(form: Form, dtype: torch.dtype, ranks: int) -> Exchange:
    *outer, k = form.whole
    leads, size, inner = math.prod(outer[: form.dim]), outer[form.dim], math.prod(outer[form.dim + 1 :])
    if leads == 0:
        size = 0
    elif form.collective == "all_reduce":
        size, inner = size * inner, 1
    shard, gated = ceil_div(size, ranks) * inner, isinstance(form.activation, Gated)
    return Exchange(form.collective, ranks, leads, size * inner, shard, form.n, k, dtype, form.dtype, gated)


def _terms_of(form: Form, tensors: Tensors, asked: Asked, tracked: str) -> Terms:
    gathers = form.collective == "all_gather"
    whole = "the gathered shape of a (unequal shards need gathered_size)" if gathers else "the shape of a"
    values = {
        OPERATION: FUNCTION_NAMES[form.collective],
        whole: list(form.whole),
        DIM_NAMES.get(form.collective, "the dimension"): form.dim,
        "N": form.n,
        "the dtype of a": dtype_name(tensors.a.dtype),
        "the result's dtype": dtype_name(form.dtype),
        "the device": tensors.a.device.type,
        "method": repr(asked.method),
        "alpha": float(asked.alpha),
        "requires_grad": f"set for {', '.join(tracked.split())}" if tracked else "unset",
    }
    # After a gather each rank has columns of its own, and so an epilogue of its own.
    if gathers:
        values["activation"] = "gated" if isinstance(form.activation, Gated) else "not gated"
    else:
        name, gating = encode_activation(form.activation)
        values["activation"] = repr(name) if gating is None else f"gated {name} {gating}"
        values["bias"] = "None" if tensors.bias is None else "given"
    if form.collective == "all_reduce":
        values["c"] = "unread" if tensors.c is None or asked.beta == 0 else f"added with beta={float(asked.beta)}"
    return Terms({name: str(value) for name, value in values.items()})
