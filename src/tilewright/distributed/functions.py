"""The public products with a collective."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal, overload

import torch
from torch import Tensor

from tilewright.distributed import dispatch, library
from tilewright.distributed.checks import check_call, communication_of
from tilewright.distributed.groups import check_group, state_of
from tilewright.ops import products, requests
from tilewright.ops.aliasing import check_outputs
from tilewright.ops.auxiliary import passes_for
from tilewright.ops.bypass import DISPATCHER, needs_dispatcher, watcher_of
from tilewright.ops.checks import as_factor
from tilewright.ops.operators import check_derivatives
from tilewright.spec.call import Call, Communication, Epilogue, Operand
from tilewright.spec.plan import Request
from tilewright.spec.problem import Gated
from tilewright.spec.quantized import Quantized

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

Matrix = Tensor | Quantized


def matmul_reduce_scatter(
    a: Matrix,
    b: Matrix,
    group: ProcessGroup | None = None,
    *,
    scatter_dim: int = 0,
    bias: Tensor | None = None,
    activation: str | Gated | None = None,
    c: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    scale_a: Tensor | None = None,
    scale_b: Tensor | None = None,
    fast_accum: bool = False,
    sms: int | None = None,
    backend: str = "auto",
    method: str = "auto",
) -> Tensor:
    """Sum `a @ b` over the ranks, and keep this rank's shard of the rows. Every rank must call it.

    Each rank's product is rounded to the result's dtype. Then `activation(alpha * sum + bias) + beta * c` runs once.
    The keywords that are not listed here are those of `tw.matmul`.

    Args:
        a: `[M, K]` or `[..., S, K]`, of the same shape on every rank.
        b: `[K, N]`, likewise. Pass `weight.mT` for a weight of `[N, K]`.
        group: By default, the default group.
        scatter_dim: The dimension of `a` to share out. Shards hold `ceil(size / ranks)`, and the last ones fewer.
        bias: The same on every rank. Its gradient covers this rank's rows.
        c: It broadcasts to this rank's result.
        scale_a: This rank's own, for a bare 8-bit `a`: one element, or one for each row. It applies before the sum.
            A `Quantized` brings its own.
        scale_b: Likewise: one element, or one for each column.
        method: `fused` runs one kernel that sends each tile as it is finished, or raises. `unfused` runs the product
            and the group's own collective. `auto` is `fused` only where `tune` has found that faster.

    Raises:
        TypeError, ValueError: For a wrong argument. The other ranks then raise a RuntimeError that names this one.
        RuntimeError: If the ranks' calls differ, a peer is late or gone, or `method="fused"` cannot run.
    """
    epilogue, request = Epilogue(bias, activation, c, alpha, beta, out_dtype), Request(sms, backend=backend)
    communication = Communication("reduce_scatter", method, scatter_dim)
    call = Call(Operand(a, scale_a), Operand(b, scale_b), epilogue, request, None, out, None, fast_accum, communication)
    return _run(group, call)[0]


@overload
def all_gather_matmul(
    a: Matrix, b: Matrix, group: ProcessGroup | None = None, *, return_gathered: Literal[True], **options: Any
) -> tuple[Tensor, Tensor]: ...


@overload
def all_gather_matmul(
    a: Matrix,
    b: Matrix,
    group: ProcessGroup | None = None,
    *,
    return_gathered: Literal[False] = False,
    **options: Any,
) -> Tensor: ...


@overload
def all_gather_matmul(
    a: Matrix, b: Matrix, group: ProcessGroup | None = None, *, return_gathered: bool, **options: Any
) -> Tensor | tuple[Tensor, Tensor]: ...


def all_gather_matmul(  # type: ignore[misc]
    a: Matrix,
    b: Matrix,
    group: ProcessGroup | None = None,
    *,
    gather_dim: int = 0,
    gathered_size: int | None = None,
    return_gathered: bool = False,
    bias: Tensor | None = None,
    activation: str | Gated | None = None,
    c: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    scale_a: Tensor | None = None,
    scale_b: Tensor | None = None,
    fast_accum: bool = False,
    sms: int | None = None,
    backend: str = "auto",
    method: str = "auto",
) -> Tensor | tuple[Tensor, Tensor]:
    """Join the ranks' shards of `a`, and multiply them by this rank's `b`. Every rank must call it.

    The other arguments, and the errors, are those of `matmul_reduce_scatter`. Each rank has its own `bias`.

    Args:
        a: This rank's shard.
        b: `[K, N]`, of the same shape on every rank.
        gather_dim: The dimension of `a` that is shared out.
        gathered_size: The whole size of that dimension, which is needed if the shards are unequal. They must then be
            cut as `matmul_reduce_scatter` cuts them.
        return_gathered: Return `(result, gathered)`, with the whole of `a`. Gradients flow through both.
        scale_a: For this rank's shard. It travels with the rows, and is not returned.
    """
    epilogue, request = Epilogue(bias, activation, c, alpha, beta, out_dtype), Request(sms, backend=backend)
    communication = Communication("all_gather", method, gather_dim, gathered_size, return_gathered)
    call = Call(Operand(a, scale_a), Operand(b, scale_b), epilogue, request, None, out, None, fast_accum, communication)
    result, gathered = _run(group, call)
    return (result, gathered) if return_gathered else result


def matmul_all_reduce(
    a: Matrix,
    b: Matrix,
    group: ProcessGroup | None = None,
    *,
    bias: Tensor | None = None,
    activation: str | Gated | None = None,
    c: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    scale_a: Tensor | None = None,
    scale_b: Tensor | None = None,
    fast_accum: bool = False,
    sms: int | None = None,
    backend: str = "auto",
    method: str = "auto",
) -> Tensor:
    """Sum `a @ b` over the ranks, and give every rank all of it. Every rank must call it.

    The arguments and the errors are those of `matmul_reduce_scatter`, and every rank passes the same `c` too. The
    backward pass sends nothing: it takes all ranks to compute the same loss from the result.
    """
    epilogue, request = Epilogue(bias, activation, c, alpha, beta, out_dtype), Request(sms, backend=backend)
    communication = Communication("all_reduce", method)
    call = Call(Operand(a, scale_a), Operand(b, scale_b), epilogue, request, None, out, None, fast_accum, communication)
    return _run(group, call)[0]


def _run(group: ProcessGroup | None, call: Call) -> tuple[Tensor, Any]:
    group = check_group(group)
    try:
        call = normalized(call)
        watched = needs_dispatcher(*call.tensors)
        if watched:
            call, tracked = to_record(call, group.rank(), group.size())
    except (TypeError, ValueError, NotImplementedError) as error:
        if not torch.compiler.is_compiling():
            state_of(group).refuse(error)
        raise
    if not watched:
        results = dispatch.run(group, call)
        return results.out, results.gathered
    result, _, gathered = library.apply(library.member_of(group), call.with_outputs(None, None), tracked)
    if call.out is None:
        return result, gathered
    passes_for(result, call.request).copy_into(call.out, result)
    return call.out, gathered


def normalized(call: Call) -> Call:
    """The call with Python floats for factors, with no `Quantized`, and after autocast."""
    bias, activation, c, alpha, beta, dtype = call.epilogue
    epilogue = Epilogue(bias, activation, c, as_factor("alpha", alpha), as_factor("beta", beta), dtype)
    return products.normalized(Call(call.a, call.b, epilogue, *call[3:]))


def to_record(call: Call, rank: int, ranks: int) -> tuple[Call, str]:
    """The call as an operator takes it, and the names of those of `a`, `b` and `bias` that need gradients."""
    # Checking here keeps the errors ours: a schema or a fake kernel would turn them into RuntimeErrors.
    form, differentiable = check_call(call, rank, ranks), check_derivatives(call)
    if call.out is not None and watcher_of(call.tensors) != DISPATCHER:
        check_outputs(call)
    named = zip(("a", "b", "bias"), call.matrices, strict=False)
    tracked = [name for name, tensor in named if differentiable and tensor is not None and tensor.requires_grad]
    (bias, _, c, alpha, beta, _), given = call.epilogue, communication_of(call)
    size = None if given.gathered_size is None else form.whole[form.dim]
    communication = Communication(given.collective, given.method, form.dim, size, given.return_gathered)
    epilogue, request = Epilogue(bias, form.activation, c, alpha, beta, form.dtype), requests.to_record(form.request)
    return Call(call.a, call.b, epilogue, request, *call[4:8], communication), " ".join(tracked)
