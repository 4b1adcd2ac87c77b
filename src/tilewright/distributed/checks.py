"""Argument checks. They read metadata only, so they also run on fake tensors and under Dynamo."""

from __future__ import annotations

from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.ops.checks import (
    ADDEND_DTYPES,
    Options,
    are_concrete,
    check_addend,
    check_choice,
    check_matmul,
    check_output,
    check_tensor,
    result_dtype,
)
from tilewright.plan import Request
from tilewright.problem import INPUT_DTYPES, Collective, Gated

METHODS = ("auto", "fused", "unfused")
FUNCTION_NAMES = {
    "reduce_scatter": "matmul_reduce_scatter",
    "all_gather": "all_gather_matmul",
    "all_reduce": "matmul_all_reduce",
}
DIM_NAMES = {"reduce_scatter": "scatter_dim", "all_gather": "gather_dim"}


class Tensors(NamedTuple):
    a: Tensor
    b: Tensor
    bias: Tensor | None = None
    c: Tensor | None = None
    out: Tensor | None = None


class Asked(NamedTuple):
    """The caller's keywords, as given."""

    collective: Collective
    method: str
    alpha: float
    beta: float
    options: Options
    dim: int = 0
    gathered_size: int | None = None
    return_gathered: bool = False


class Form(NamedTuple):
    """What follows from a valid call."""

    collective: Collective
    whole: tuple[int, ...]
    """The shape of `a`, once it is gathered."""
    dim: int
    n: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    """Both of this rank's result."""
    activation: str | Gated | None
    request: Request


def check_call(tensors: Tensors, asked: Asked, rank: int, ranks: int) -> Form:
    """Raise ValueError or TypeError for a call that is wrong whatever the peers pass."""
    a, b, bias, c, out = tensors
    for name, tensor in zip(Tensors._fields, tensors, strict=True):
        if type(tensor).__name__ == "DTensor":
            raise TypeError(f"{name} is a DTensor; pass this rank's part of it, {name}.to_local()")
    check_tensor("a", a, INPUT_DTYPES, a)
    check_tensor("b", b, INPUT_DTYPES, a)
    if a.dim() < 2:
        raise ValueError(f"a has shape {list(a.shape)}; pass rows of K values, as [M, K] or [..., S, K]")
    if b.dim() != 2:
        raise ValueError(f"b has shape {list(b.shape)}; pass one matrix, [K, N]")
    product = check_matmul(a, b, bias, None, None, None, asked.alpha, asked.beta, asked.options)
    check_choice("method", asked.method, METHODS)
    if not isinstance(asked.return_gathered, bool):
        raise TypeError(f"return_gathered={asked.return_gathered!r} is not a bool; pass True or False")

    whole, shape, dim = tuple(a.shape), product.shape, 0
    if asked.collective != "all_reduce":
        dim = _check_dim(DIM_NAMES[asked.collective], asked.dim, a)
    if asked.collective == "reduce_scatter":
        shape = with_size(shape, dim, share_of(whole[dim], rank, ranks))
    elif asked.collective == "all_gather":
        size = _check_gathered_size(asked.gathered_size, a, dim, rank, ranks)
        whole, shape = with_size(whole, dim, size), with_size(shape, dim, size)

    if c is not None:
        check_tensor("c", c, ADDEND_DTYPES, a)
        check_addend(c, shape)
    if out is not None:
        check_tensor("out", out, INPUT_DTYPES, a)
        check_output("out", out, shape)
    dtype = result_dtype(a, out, asked.options.out_dtype)
    return Form(asked.collective, whole, dim, b.shape[1], shape, dtype, product.activation, product.request)


def with_size(shape: tuple[int, ...], dim: int, size: int) -> tuple[int, ...]:
    return (*shape[:dim], size, *shape[dim + 1 :])


def share_of(size: Any, rank: int, ranks: int) -> Any:
    """A rank's part of a size, which may be symbolic."""
    shard = (size + ranks - 1) // ranks
    if rank == 0:
        return shard
    if isinstance(size, torch.SymInt):  # `min` would add a guard. Dynamo adds none, and takes no constants in these
        return torch.sym_min(torch.sym_max(size - rank * shard, 0), shard)
    return min(max(size - rank * shard, 0), shard)


def _check_dim(name: str, dim: Any, a: Tensor) -> int:
    if isinstance(dim, bool) or not isinstance(dim, (int, Integral)):
        raise TypeError(f"{name}={dim!r} is not an integer; pass a dimension of a")
    index = int(dim) + a.dim() if dim < 0 else int(dim)
    if not 0 <= index < a.dim() - 1:
        raise ValueError(
            f"{name}={dim} is not among the rows of a, which has shape {list(a.shape)}; "
            f"pass a dimension from 0 to {a.dim() - 2}"
        )
    return index


def _check_gathered_size(size: Any, a: Tensor, dim: int, rank: int, ranks: int) -> int:
    if size is None:
        return a.shape[dim] * ranks
    if isinstance(size, bool) or not isinstance(size, (int, Integral, torch.SymInt)):
        raise TypeError(f"gathered_size={size!r} is not an integer; pass the total size, or None for equal shards")
    total: Any = size if isinstance(size, (int, torch.SymInt)) else int(size)
    if are_concrete(a.shape, (total,)):
        if total < 0:
            raise ValueError(f"gathered_size={total} is negative; pass the total size, or None for equal shards")
        if (share := share_of(total, rank, ranks)) != a.shape[dim]:
            raise ValueError(
                f"gathered_size={total} gives rank {rank} of {ranks} a share of {share}, and a has shape "
                f"{list(a.shape)}; cut dimension {dim} into shards of {share_of(total, 0, ranks)}, or fewer at the end"
            )
    return total
