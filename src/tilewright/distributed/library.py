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
from tilewright.distributed.checks import Form, check_call, communication_of, share_of, with_size
from tilewright.distributed.groups import state_of
from tilewright.ops import gradients, operators
from tilewright.ops.auxiliary import passes_for
from tilewright.ops.registration import Gradient, define
from tilewright.spec.call import Call, Communication, Epilogue, Operand, unflatten
from tilewright.spec.plan import Request

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

Member = tuple[str, int, int]
"""The group's name, this rank, and the number of ranks."""
_MEMBER = "str group, int rank, int ranks"
_COMMUNICATION = "str collective, str method, int dim, SymInt? gathered_size, bool return_gathered"


def member_of(group: ProcessGroup) -> Member:
    return group.group_name, group.rank(), group.size()


def apply(member: Member, call: Call, tracked: str) -> tuple[Tensor, Tensor, Tensor]:
    """The result, the pre-activation and the gathered `a`, for a checked call. Unwanted ones are empty."""
    inputs, _, *rest = operators.encode(call)
    return _collective_matmul(inputs, *member, tracked, *communication_of(call), *rest)


def _decode(inputs: Any, name: str, rank: int, ranks: int, tracked: str, *rest: Any) -> tuple[Member, Call, str]:
    count = len(Communication._fields)
    call = operators.decode(inputs, *rest[count:])._replace(communication=Communication(*rest[:count]))
    return (name, rank, ranks), call, tracked


def _group_named(name: Any) -> ProcessGroup:
    return dist.distributed_c10d._resolve_process_group(name)


def _as_outputs(results: Results) -> tuple[Tensor, ...]:
    return tuple(results.out.new_empty(0) if result is None else result for result in results)


def _run(*arguments: Any) -> tuple[Tensor, ...]:
    member, call, tracked = _decode(*arguments)
    return _as_outputs(dispatch.run(_group_named(member[0]), call, tracked))


def _run_fake(*arguments: Any) -> tuple[Tensor, ...]:
    member, call, tracked = _decode(*arguments)
    form, returns_gathered = check_call(call, *member[1:]), communication_of(call).return_gathered
    _exempt_from_recomputing()
    return _as_outputs(new_results(call.a.values, None, form, returns_gathered, tracked))


def _multiply_adds(*arguments: Any) -> Any:
    """This rank's."""
    member, call, _ = _decode(*arguments)
    form = check_call(call, *member[1:])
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


def _setup_context(ctx: Any, arguments: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.member, call, tracked = _decode(arguments[1:], *arguments[0])
    (a, b, bias, _, _, _), (_, preact, gathered), asked = call.matrices, output, communication_of(call)
    ctx.metas = [None if each is None else gradients.meta_of(each) for each in call.matrices[:4]]
    ctx.call = call.with_matrices(*[None] * 6)
    ctx.needed = unflatten(ctx.needs_input_grad[1:], [-(each is not None) for each in ctx.metas])
    ctx.mark_non_differentiable(preact, *([] if asked.return_gathered else [gathered]))
    ctx.set_materialize_grads(False)
    needed = [name for name, need in zip(("a", "b", "bias"), ctx.needed, strict=False) if need]
    ctx.retracked = None if set(needed) <= set(tracked.split()) else " ".join(needed)
    if ctx.retracked:
        ctx.save_for_backward(a, b, bias)
        return
    whole_a = gathered if asked.collective == "all_gather" else a
    ctx.save_for_backward(whole_a if ctx.needed[1] else None, b if ctx.needed[0] else None, preact)


def _kept(ctx: Any) -> tuple[Tensor, ...]:
    """The whole of `a`, `b` and the pre-activation. A program traced without gradients kept none, so it runs again."""
    if not ctx.retracked:
        return ctx.saved_tensors
    a, b, bias = ctx.saved_tensors
    _, preact, gathered = apply(ctx.member, ctx.call.with_matrices(a, b, bias, None, None, None), ctx.retracked)
    return gathered if ctx.call.communication.collective == "all_gather" else a, b, preact


def _backward(ctx: Any, grad: Tensor | None, _: None, grad_gathered: Tensor | None) -> tuple[Tensor | None, ...]:
    if torch.is_grad_enabled():
        raise NotImplementedError(
            "tw.distributed has no second derivative, and no torch.func.grad; use backward() without create_graph"
        )
    if ctx.metas[0].dtype.itemsize == 1:
        raise NotImplementedError("an 8-bit product has no gradient; dequantise the operands to train through them")
    asked, request = ctx.call.communication, ctx.call.request
    grads = [None] * 4 if grad is None else _gradients(ctx, grad)
    if asked.return_gathered and grad_gathered is not None and ctx.needed[0]:
        share = _scatter_sum(grad_gathered, *ctx.member, asked.dim, request.sms, request.backend)
        grads[0] = share if grads[0] is None else grads[0] + share
    return None, *[each for each, meta in zip(grads, ctx.metas, strict=True) if meta is not None]


def _gradients(ctx: Any, grad: Tensor) -> list[Any]:
    """Of `a`, `b`, `bias` and `c`."""
    (whole_a, b, preact), (_, activation, _, alpha, beta, _) = _kept(ctx), ctx.call.epilogue
    of_a, of_b, of_bias, of_c = (meta if need else None for meta, need in zip(ctx.metas, ctx.needed, strict=True))
    request = gradients.inherited(ctx.call.request)
    passes = passes_for(grad, request)

    grad_c = of_c and gradients.addend_gradient(passes, grad, beta, of_c)
    if activation is not None and (of_a or of_b or of_bias):
        grad = passes.preact_gradient(grad, preact, activation)
    grad_bias = of_bias and gradients.sum_to(passes, grad, of_bias)
    if not (of_a or of_b):
        return [None, None, grad_bias, grad_c]

    grad, grad_a = passes.cast(grad, ctx.metas[0].dtype), None
    # With no gradient for `a`, only the gather is wanted.
    weight = b.mT if of_a else grad.new_empty(grad.shape[-1], 0)
    dual = dual_of(ctx.call, ctx.metas[0].shape, grad, weight, of_a is not None, of_b is not None)
    if dual is not None:
        grad_a, _, gathered = apply(ctx.member, dual, "")
        grad = gathered if communication_of(dual).return_gathered else grad
    products = gradients.DenseProducts(operators.multiply, passes, alpha, request)
    local_a, grad_b = products.of(whole_a, b, False, grad, of_a if dual is None else None, of_b)
    return [of_a and (local_a if dual is None else grad_a), grad_b, grad_bias, grad_c]


def dual_of(call: Call, a_shape: Any, grad: Tensor, weight: Tensor, needs_a: bool, needs_b: bool) -> Call | None:
    """The call that the backward pass makes with the result's gradient and `b.mT`, if it makes one."""
    collective, method, dim, _, _ = communication_of(call)
    if collective == "all_gather" and needs_a:
        dual = Communication("reduce_scatter", method, dim)
    elif collective == "reduce_scatter" and (needs_a or needs_b):
        dual = Communication("all_gather", method if needs_a else "unfused", dim, a_shape[dim], needs_b)
    else:
        return None
    epilogue, request = Epilogue(alpha=call.epilogue.alpha), gradients.inherited(call.request)
    return Call(Operand(grad), Operand(weight), epilogue, request, communication=dual)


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
_collective_matmul: Any = define(
    f"collective_matmul(Tensor[] inputs, {_MEMBER}, str tracked, {_COMMUNICATION}, {operators.SCHEMA})"
    " -> (Tensor, Tensor, Tensor)",
    _run,
    _run_fake,
    Gradient(_setup_context, _backward),
    multiply_adds=_multiply_adds,
    tags=_NOT_REPLAYED,
)
_scatter_sum = define(
    f"scatter_sum(Tensor grad, {_MEMBER}, int dim, SymInt? sms, str backend) -> Tensor",
    _run_scatter_sum,
    _new_share,
    tags=_NOT_REPLAYED,
)

# The compiler would otherwise drop a call whose result one rank does not use, and reorder calls as it sees fit.
_effects = torch.library.Library("tilewright", "FRAGMENT")
for _name in ("collective_matmul", "scatter_sum"):
    _effects._register_effectful_op(f"tilewright::{_name}", EffectType.ORDERED)
    if torch.__version__ < "2.16":  # which saves an ordered operator's results by itself
        _mode = torch.utils.checkpoint._CachingTorchDispatchMode
        torch.library.register_torch_dispatch(f"tilewright::{_name}", _mode, _run_checkpointed, lib=_effects)
