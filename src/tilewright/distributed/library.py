"""The operators through which autograd and `torch.compile` see a call, and the backward pass, which calls them again.

They take the group by its name, and this rank too, as a compiled graph's shapes depend on it.
"""

from __future__ import annotations

import copy
import math
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._library.effects import EffectType
from torch.utils.checkpoint import CheckpointPolicy

from tilewright.distributed import dispatch, unfused
from tilewright.distributed.calls import Results, exchange_of, new_results
from tilewright.distributed.channel import OPERATION, CallKey
from tilewright.distributed.checks import Asked, Form, Tensors, check_call, share_of, with_size
from tilewright.distributed.groups import state_of
from tilewright.ops import as_operators, flops, gradients
from tilewright.ops.checks import Options
from tilewright.ops.passes.choice import passes_for
from tilewright.ops.registration import define, define_without_gradient
from tilewright.ops.settings import SCALES, SETTINGS, decode, encode
from tilewright.spec.plan import Request
from tilewright.spec.scaling import UNSCALED

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

Member = tuple[str, int, int]
"""The group's name, this rank, and the number of ranks."""
_MEMBER = "str group, int rank, int ranks"
_ASKED = f"str collective, str method, int dim, SymInt? gathered_size, bool return_gathered, {SETTINGS}"
_CALL = f"Tensor a, Tensor b, Tensor? bias, Tensor? c, {_MEMBER}, str tracked, {_ASKED}"


def member_of(group: ProcessGroup) -> Member:
    return group.group_name, group.rank(), group.size()


def apply(member: Member, tensors: Tensors, asked: Asked, tracked: str) -> tuple[Tensor, Tensor]:
    """The result and the gathered `a`, for checked keywords with a resolved activation."""
    arguments = _encode(member, tensors, asked, tracked)
    if tensors.a.dtype.itemsize == 1:
        out, _, gathered = _scaled_collective_matmul(*arguments, tensors.scale_a, tensors.scale_b, asked.fast_accum)
    else:
        out, _, gathered = _collective_matmul(*arguments)
    return out, gathered


def _encode(member: Member, tensors: Tensors, asked: Asked, tracked: str) -> tuple[Any, ...]:
    head = (asked.collective, asked.method, asked.dim, asked.gathered_size, asked.return_gathered)
    return *tensors[:4], *member, tracked, *head, *encode(asked.alpha, asked.beta, asked.options)


def _decode(arguments: tuple[Any, ...]) -> tuple[Member, Tensors, Asked, str]:
    a, b, bias, c, name, rank, ranks, tracked, collective, method, dim, size, return_gathered = arguments[:13]
    settings, scales = arguments[13:22], arguments[22:]
    scale_a, scale_b, fast_accum = scales or UNSCALED
    asked = Asked(collective, method, *decode(settings), dim, size, return_gathered, fast_accum)
    return (name, rank, ranks), Tensors(a, b, bias, c, None, scale_a, scale_b), asked, tracked


def _group_named(name: Any) -> ProcessGroup:
    return dist.distributed_c10d._resolve_process_group(name)


def _as_outputs(results: Results) -> tuple[Tensor, ...]:
    return tuple(results.out.new_empty(0) if result is None else result for result in results)


def _run(*arguments: Any) -> tuple[Tensor, ...]:
    member, tensors, asked, tracked = _decode(arguments)
    return _as_outputs(dispatch.run(_group_named(member[0]), tensors, asked, tracked))


def _run_fake(*arguments: Any) -> tuple[Tensor, ...]:
    member, tensors, asked, tracked = _decode(arguments)
    form = check_call(tensors, asked, *member[1:])
    _exempt_from_recomputing()
    return _as_outputs(new_results(tensors.a, None, form, asked.return_gathered, tracked))


def _multiply_adds(*arguments: Any) -> Any:
    """This rank's."""
    member, tensors, asked, _ = _decode(arguments)
    form = check_call(tensors, asked, *member[1:])
    return math.prod(form.whole) * form.n


def _exempt_from_recomputing() -> None:
    """The compiler fails if `checkpoint` has it repeat an ordered operator. It tags the node just after this runs."""
    tags = torch.fx.traceback.get_current_meta()
    if "recompute" in tags:
        tags["recompute"] = CheckpointPolicy.MUST_SAVE


def _run_checkpointed(mode: Any, operator: Any, types: Any, arguments: Any, keywords: Any) -> Any:
    """Save the results while a graph is traced. From torch 2.13 the checkpoint's policy overwrites the node's tag."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode  # slow to import

    if get_proxy_mode() is not None:
        mode = copy.copy(mode)
        mode.policy_fn = lambda *_, **__: CheckpointPolicy.MUST_SAVE
    return mode.__torch_dispatch__(operator, types, arguments, keywords)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.member, (a, b, bias, c, _, _, _), asked, tracked = _decode(inputs)
    ctx.asked, ctx.call = asked, gradients.describe(a, b, bias, c, asked.alpha, asked.beta, asked.options)
    _, preact, gathered = output
    ctx.mark_non_differentiable(preact, *([] if asked.return_gathered else [gathered]))
    ctx.set_materialize_grads(False)
    needed = [name for name, need in zip(("a", "b", "bias"), ctx.needs_input_grad, strict=False) if need]
    ctx.retracked = None if set(needed) <= set(tracked.split()) else " ".join(needed)
    if ctx.retracked:
        ctx.save_for_backward(a, b, bias)
        return
    whole_a = gathered if asked.collective == "all_gather" else a
    ctx.save_for_backward(whole_a if ctx.needs_input_grad[1] else None, b if ctx.needs_input_grad[0] else None, preact)


def _kept(ctx: Any) -> tuple[Tensor, ...]:
    """The whole of `a`, `b` and the pre-activation. A program traced without gradients kept none, so it runs again."""
    if not ctx.retracked:
        return ctx.saved_tensors
    a, b, bias = ctx.saved_tensors
    _, preact, gathered = _collective_matmul(*_encode(ctx.member, Tensors(a, b, bias), ctx.asked, ctx.retracked))
    return gathered if ctx.asked.collective == "all_gather" else a, b, preact


def _backward(ctx: Any, grad: Tensor | None, _: None, grad_gathered: Tensor | None) -> tuple[Tensor | None, ...]:
    if torch.is_grad_enabled():
        raise NotImplementedError(
            "tw.distributed has no second derivative, and no torch.func.grad; use backward() without create_graph"
        )
    needed, asked = ctx.needs_input_grad, ctx.asked
    grads = [None] * 4 if grad is None else _gradients(ctx, grad)
    if asked.return_gathered and grad_gathered is not None and needed[0]:
        share = _scatter_sum(grad_gathered, *ctx.member, asked.dim, asked.options.sms, asked.options.backend)
        grads[0] = share if grads[0] is None else grads[0] + share
    return (*grads, *[None] * (len(needed) - 4))


def _gradients(ctx: Any, grad: Tensor) -> list[Any]:
    """Of `a`, `b`, `bias` and `c`."""
    (whole_a, b, preact), asked, call = _kept(ctx), ctx.asked, ctx.call
    needs_a, needs_b, needs_bias, needs_c = ctx.needs_input_grad[:4]
    a_form, _, bias_form, c_form = call.forms
    options = gradients.inherited(asked.options)
    passes = passes_for(grad, options)
    grad_a = grad_b = grad_bias = grad_c = None

    if needs_c:
        grad_c = gradients.addend_gradient(passes, grad, asked.beta, c_form)
    if asked.options.activation is not None and (needs_a or needs_b or needs_bias):
        grad = passes.preact_gradient(grad, preact, asked.options.activation)
    if needs_bias:
        grad_bias = gradients.sum_to(passes, grad, bias_form)
    if not (needs_a or needs_b):
        return [None, None, grad_bias, grad_c]

    grad = passes.cast(grad, a_form.dtype)
    dual = dual_of(asked, a_form.shape, needs_a, needs_b)
    if dual is not None:
        # With no gradient for `a`, only the gather is wanted.
        weight = b.mT if needs_a else grad.new_empty(grad.shape[-1], 0)
        grad_a, gathered = apply(ctx.member, Tensors(grad, weight), dual, "")
        grad = gathered if dual.return_gathered else grad
    local = (needs_a and dual is None, needs_b, False, False)
    product = call._replace(options=options)
    local_a, grad_b = gradients.backward(_multiply, product, (whole_a, b, None, None), local, grad)[:2]  # type: ignore[arg-type]
    return [(local_a if dual is None else grad_a) if needs_a else None, grad_b, grad_bias, grad_c]


def dual_of(asked: Asked, a_shape: Any, needs_a: bool, needs_b: bool) -> Asked | None:
    """The call that the backward pass makes with the result's gradient and `b.mT`, if it makes one."""
    dual = Asked("reduce_scatter", asked.method, asked.alpha, 1.0, gradients.inherited(asked.options), asked.dim)
    if asked.collective == "all_gather" and needs_a:
        return dual
    if asked.collective == "reduce_scatter" and (needs_a or needs_b):
        method = asked.method if needs_a else "unfused"
        size = a_shape[asked.dim]
        return dual._replace(collective="all_gather", method=method, gathered_size=size, return_gathered=needs_b)
    return None


def _multiply(a: Tensor, b: Tensor, bias: Tensor | None, alpha: float, options: Options) -> Tensor:
    return as_operators.run(a, b, bias, None, None, None, alpha, 1.0, options)


def _new_share(grad: Tensor, name: str, rank: int, ranks: int, dim: int, *request: Any) -> Tensor:
    return grad.new_empty(with_size(tuple(grad.shape), dim, share_of(grad.shape[dim], rank, ranks)))


def _run_scatter_sum(grad: Tensor, name: str, rank: int, ranks: int, dim: int, sms: int | None, backend: str) -> Tensor:
    group, shape, request = _group_named(name), tuple(grad.shape), Request(sms, backend=backend)
    state, passes = state_of(group), passes_for(grad, request)
    state.raise_any_fault()
    with state.in_step():
        state.channel.agree(CallKey({OPERATION: "the gradient of a gathered input", "its shape": str(list(shape))}))
    share = with_size(shape, dim, share_of(shape[dim], rank, ranks))
    exchange = exchange_of(
        Form("reduce_scatter", shape, dim, shape[-1], share, grad.dtype, None, request), grad.dtype, ranks
    )
    stack = passes.contiguous(grad).view(exchange.leads, exchange.rows, exchange.k)
    return unfused.scatter_sum(passes, stack, exchange, group).view(share)


# Inductor decides on each rank by itself when to capture and when to replay, and ranks must do so together.
# In torch 2.11 it overlooks the tag, as the operators have effects.
_NOT_REPLAYED = (torch.Tag.cudagraph_unsafe,)
_collective_matmul = define(
    f"collective_matmul({_CALL}) -> (Tensor, Tensor, Tensor)", _run, _run_fake, _setup_context, _backward, _NOT_REPLAYED
)
_scaled_collective_matmul = define_without_gradient(
    f"scaled_collective_matmul({_CALL}, {SCALES}) -> (Tensor, Tensor, Tensor)", _run, _run_fake, _NOT_REPLAYED
)
_scatter_sum = define_without_gradient(
    f"scatter_sum(Tensor grad, {_MEMBER}, int dim, SymInt? sms, str backend) -> Tensor",
    _run_scatter_sum,
    _new_share,
    _NOT_REPLAYED,
)

flops.count("collective_matmul", _multiply_adds)
flops.count("scaled_collective_matmul", _multiply_adds)

# The compiler would otherwise drop a call whose result one rank does not use, and reorder calls as it sees fit.
_effects = torch.library.Library("tilewright", "FRAGMENT")
for _name in ("collective_matmul", "scaled_collective_matmul", "scatter_sum"):
    _effects._register_effectful_op(f"tilewright::{_name}", EffectType.ORDERED)
    if torch.__version__ < "2.16":  # which saves an ordered operator's results by itself
        _mode = torch.utils.checkpoint._CachingTorchDispatchMode
        torch.library.register_torch_dispatch(f"tilewright::{_name}", _mode, _run_checkpointed, lib=_effects)
