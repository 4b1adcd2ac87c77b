"""A checked call on real tensors, in the one shape that every route takes."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from tilewright.distributed.channel import OPERATION, CallKey
from tilewright.distributed.checks import DIM_NAMES, FUNCTION_NAMES, Form, check_call, communication_of
from tilewright.lowering.fused_call import as_bytes
from tilewright.ops import eager, requests
from tilewright.ops.aliasing import check_outputs
from tilewright.ops.auxiliary import Passes, passes_for
from tilewright.ops.registration import encode_activation
from tilewright.planning import planner
from tilewright.runtime import cache
from tilewright.spec.call import Call
from tilewright.spec.plan import Request
from tilewright.spec.problem import Device, EightBit, Exchange, Gated, Problem, ceil_div, dtype_name
from tilewright.spec.scaling import UNSCALED, Scales, arranged, eight_bit_of


class RankCall(NamedTuple):
    """One rank's part of a call, as every route takes it.

    The tensors but `b` and `bias` are `[leads, rows, columns]`, with this rank's rows where they are shared out.
    With 8 bits, `a` and `gathered` are bytes.
    """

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
    scales: Scales
    """Expanded: `[leads, rows, 1]` for the rows of `a`, and `[1, N]`."""

    def as_operand(self, rows: Tensor) -> Tensor:
        """Rows of `a`, in the dtype that the caller gave."""
        return rows if self.exchange.eight_bit is None else rows.view(self.exchange.dtype)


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
    call_key: CallKey
    device: Device
    request: Request
    passes: Passes
    is_bare: bool
    """Its whole route is a product of matrices and a collective, with no padding, copy or later epilogue."""


def setting_of(call: Call, tracked: str, rank: int, ranks: int) -> Setting:
    """Check a call, once for each key."""
    (a, b, bias, c, out, _), (_, _, _, alpha, beta, _) = call.matrices, call.epilogue
    try:
        key = (eager.key_of(call)[0], alpha, beta, tracked, rank, ranks)  # the ranks compare the factors too
        setting = cache.recall(key)
    except (TypeError, AttributeError, RuntimeError):
        check_call(call, rank, ranks)  # names the argument at fault
        raise
    if setting is not None:
        return setting
    form = check_call(call, rank, ranks)
    device, request = requests.settle_on(a.device, form.request)
    eight_bit = eight_bit_of(a.dtype, b.dtype, ("row", "row") if call.scales.given else None, call.fast_accum)
    # This must not raise once the peers go ahead.
    planner.kernel_backend(Problem(1, 1, 1, dtype=a.dtype, eight_bit=eight_bit), device, request)
    exchange, call_key = exchange_of(form, a.dtype, ranks, eight_bit), _call_key_of(form, call, tracked, eight_bit)
    if form.collective == "all_gather":
        needs_no_more = a.is_contiguous() and eight_bit is None
    else:
        needs_no_more = bias is None and form.activation is None and alpha == 1
    even = form.collective == "all_reduce" or exchange.rows % ranks == 0
    is_matrix = a.dim() == 2 and 0 not in (*form.whole, form.n)
    is_bare = is_matrix and even and needs_no_more and c is None and out is None and not tracked
    return cache.remember(key, Setting(form, exchange, call_key, device, request, passes_for(a, request), is_bare))


def rank_call_of(call: Call, results: Results, setting: Setting) -> tuple[RankCall, bool]:
    """This rank's part of a call, and whether its `out` is a view of the result. If not, it must be copied there."""
    (a, b, bias, c, out, _), (_, _, _, alpha, beta, _) = call.matrices, call.epilogue
    form, exchange, _, device, request, passes, _ = setting
    c = None if beta == 0 else c
    if out is not None:
        check_outputs(call)
        torch.autograd.graph.increment_version(out)

    def stacked(tensor: Tensor) -> Tensor:
        view = _view_as_stack(tensor, exchange.leads)
        return passes.contiguous(tensor).view(_stack_shape(tensor, exchange.leads)) if view is None else view

    gathered, scales = results.gathered, UNSCALED
    if exchange.eight_bit is not None:
        a, gathered = as_bytes(a), None if gathered is None else as_bytes(gathered)
        scales = arranged(call.scales)
        if scales.given:
            scales = scales._replace(a=stacked(scales.a.expand(*a.shape[:-1], 1)), b=scales.b.expand(1, form.n))
    view = _view_as_stack(results.out, exchange.leads)
    own = RankCall(
        exchange,
        stacked(a),
        b,
        bias,
        None if c is None else stacked(c.expand(form.shape)),
        stacked(results.out.new_empty(form.shape)) if view is None else view,
        None if results.preact is None else stacked(results.preact),
        None if gathered is None else stacked(gathered),
        alpha,
        beta,
        form.activation,
        device,
        request,
        passes,
        scales,
    )
    return own, view is not None


def _view_as_stack(tensor: Tensor, leads: int) -> Tensor | None:
    if tensor.dim() == 2:
        return tensor.unsqueeze(0)
    try:
        return tensor.view(_stack_shape(tensor, leads))
    except RuntimeError:
        return None


def _stack_shape(tensor: Tensor, leads: int) -> tuple[int, int, int]:
    return leads, math.prod(tensor.shape[:-1]) // max(leads, 1), tensor.shape[-1]


def exchange_of(form: Form, dtype: torch.dtype, ranks: int, eight_bit: EightBit | None = None) -> Exchange:
    *outer, k = form.whole
    leads, size, inner = math.prod(outer[: form.dim]), outer[form.dim], math.prod(outer[form.dim + 1 :])
    if leads == 0:
        size = 0
    elif form.collective == "all_reduce":
        size, inner = size * inner, 1
    shard, gated = ceil_div(size, ranks) * inner, isinstance(form.activation, Gated)
    return Exchange(form.collective, ranks, leads, size * inner, shard, form.n, k, dtype, form.dtype, gated, eight_bit)


def _call_key_of(form: Form, call: Call, tracked: str, eight_bit: EightBit | None) -> CallKey:
    tensors, (_, _, _, alpha, beta, _) = call.matrices, call.epilogue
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
        "method": repr(communication_of(call).method),
        "alpha": alpha,
        "requires_grad": f"set for {', '.join(tracked.split())}" if tracked else "unset",
    }
    if eight_bit is not None:
        values["the dtype of b"] = dtype_name(eight_bit.b_dtype)
        values["scale_a"] = "given" if eight_bit.scalings else "None"
        values["fast_accum"] = eight_bit.fast_accum
    # After a gather each rank has columns of its own, and so an epilogue of its own.
    if gathers:
        values["activation"] = "gated" if isinstance(form.activation, Gated) else "not gated"
    else:
        name, gating = encode_activation(form.activation)
        values["activation"] = repr(name) if gating is None else f"gated {name} {gating}"
        values["bias"] = "None" if tensors.bias is None else "given"
    if form.collective == "all_reduce":
        values["c"] = "unread" if tensors.c is None or beta == 0 else f"added with beta={beta}"
    return CallKey({name: str(value) for name, value in values.items()})
