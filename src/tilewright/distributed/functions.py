"""The public products with a collective."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal, overload

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled

from tilewright.distributed import dispatch, library
from tilewright.distributed.checks import Asked, Tensors, check_call
from tilewright.distributed.groups import check_group, state_of
from tilewright.ops import eight_bit, requests
from tilewright.ops.aliasing import check_aliasing
from tilewright.ops.as_operators import check_derivatives
from tilewright.ops.autocast import autocast
from tilewright.ops.bypass import needs_dispatcher
from tilewright.ops.checks import Options, as_factor
from tilewright.ops.passes.choice import passes_for
from tilewright.ops.quantized_operands import take_apart
from tilewright.spec.problem import Gated
from tilewright.spec.quantized import Quantized

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

Operand = Tensor | Quantized


def matmul_reduce_scatter(
    a: Operand,
    b: Operand,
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
    options = Options(activation, out_dtype, sms, backend=backend)
    asked = Asked("reduce_scatter", method, alpha, beta, options, scatter_dim, None, False, fast_accum)
    return _call(group, (a, b, bias, c, out, scale_a, scale_b), asked)[0]


@overload
def all_gather_matmul(
    a: Operand, b: Operand, group: ProcessGroup | None = None, *, return_gathered: Literal[True], **options: Any
) -> tuple[Tensor, Tensor]: ...


@overload
def all_gather_matmul(
    a: Operand,
    b: Operand,
    group: ProcessGroup | None = None,
    *,
    return_gathered: Literal[False] = False,
    **options: Any,
) -> Tensor: ...


@overload
def all_gather_matmul(
    a: Operand, b: Operand, group: ProcessGroup | None = None, *, return_gathered: bool, **options: Any
) -> Tensor | tuple[Tensor, Tensor]: ...


def all_gather_matmul(  # type: ignore[misc]
    a: Operand,
    b: Operand,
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
    options = Options(activation, out_dtype, sms, backend=backend)
    asked = Asked("all_gather", method, alpha, beta, options, gather_dim, gathered_size, return_gathered, fast_accum)
    result, gathered = _call(group, (a, b, bias, c, out, scale_a, scale_b), asked)
    return (result, gathered) if return_gathered else result


def matmul_all_reduce(
    a: Operand,
    b: Operand,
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
    options = Options(activation, out_dtype, sms, backend=backend)
    asked = Asked("all_reduce", method, alpha, beta, options, 0, None, False, fast_accum)
    return _call(group, (a, b, bias, c, out, scale_a, scale_b), asked)[0]


def _call(group: ProcessGroup | None, given: tuple[Any, ...], asked: Asked) -> tuple[Tensor, Any]:
    group = check_group(group)
    try:
        tensors, asked = normalized(given, asked)
        watched = needs_dispatcher(*tensors)
        if watched:
            asked, tracked = to_record(tensors, asked, group.rank(), group.size())
    except (TypeError, ValueError, NotImplementedError) as error:
        if not torch.compiler.is_compiling():
            state_of(group).refuse(error)
        raise
    if not watched:
        results = dispatch.run(group, tensors, asked)
        return results.out, results.gathered
    result, gathered = library.apply(library.member_of(group), tensors, asked, tracked)
    if tensors.out is None:
        return result, gathered
    passes_for(result, asked.options).copy_into(tensors.out, result)
    return tensors.out, gathered


def normalized(given: tuple[Any, ...], asked: Asked) -> tuple[Tensors, Asked]:
    """The call with no `Quantized`, with Python floats for factors, and after autocast. `given` is as in `Tensors`."""
    a, b, bias, c, out, scale_a, scale_b = given
    alpha, beta, options = as_factor("alpha", asked.alpha), as_factor("beta", asked.beta), asked.options
    a, b, scale_a, scale_b = take_apart(a, b, scale_a, scale_b, options)
    if out is None and _is_any_autocast_enabled():
        a, b, bias = autocast(a, options), autocast(b, options), autocast(bias, options)
    return Tensors(a, b, bias, c, out, scale_a, scale_b), Asked(asked.collective, asked.method, alpha, beta, *asked[4:])


def to_record(tensors: Tensors, asked: Asked, rank: int, ranks: int) -> tuple[Asked, str]:
    """The keywords as an operator takes them, and the names of those of `a`, `b` and `bias` that need gradients."""
    # Checking here keeps the errors ours: a schema or a fake kernel would turn them into RuntimeErrors.
    form = check_call(tensors, asked, rank, ranks)
    a, b, bias, c, out, scale_a, scale_b = tensors
    named = (("a", a), ("b", b), ("bias", bias), ("c", c), ("out", out))
    if a.dtype.itemsize == 1:
        eight_bit.refuse_derivatives((*named, ("scale_a", scale_a), ("scale_b", scale_b)))
    differentiable = check_derivatives(named, has_out=out is not None)
    if out is not None and not needs_dispatcher(a, b, bias, c, out, ignore_autograd=True):
        check_aliasing(a, b, bias, None if asked.beta == 0 else c, out, None)
    tracked = [name for name, tensor in named[:3] if differentiable and tensor is not None and tensor.requires_grad]
    options = Options(form.activation, form.dtype, *requests.to_record(form.request))
    size = None if asked.gathered_size is None else form.whole[form.dim]
    recorded = Asked(*asked[:4], options, form.dim, size, asked.return_gathered, asked.fast_accum)
    return recorded, " ".join(tracked)
