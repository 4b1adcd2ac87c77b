"""torch's grouped product, and the two products with a collective of `torch.ops.symm_mem`."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from tilewright import grouped_matmul, matmul
from tilewright.compat.contexts import refusing_together, without_autocast
from tilewright.distributed import all_gather_matmul, matmul_reduce_scatter
from tilewright.ops.checks import check_choice, check_same_dtype, check_tensor
from tilewright.problem import INPUT_DTYPES

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

__all__ = ["fused_all_gather_matmul", "fused_matmul_reduce_scatter", "grouped_mm"]


def grouped_mm(
    mat_a: Tensor,
    mat_b: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """In place of `torch.nn.functional.grouped_mm`, and of `torch._grouped_mm`, which takes `offs` by position.

    The four forms, and `bias` and `out_dtype`, which torch refuses, are those of `tw.grouped_matmul`.

    Example:
        >>> grouped_mm(torch.randn(10, 8), torch.randn(3, 8, 6), offs=torch.tensor([7, 7, 10])).shape
        torch.Size([10, 6])
    """
    check_tensor("mat_a", mat_a, INPUT_DTYPES, mat_a)
    check_tensor("mat_b", mat_b, INPUT_DTYPES, mat_a, "mat_a")
    # Where the groups cut K, torch lets either operand be padded past the last one.
    if mat_a.dim() == mat_b.dim() == 2 and mat_a.shape[1] != mat_b.shape[0]:
        depth = min(mat_a.shape[1], mat_b.shape[0])
        mat_a, mat_b = mat_a[:, :depth], mat_b[:depth]
    with without_autocast(mat_a):
        return grouped_matmul(mat_a, mat_b, offs, bias=bias, out_dtype=out_dtype)


def fused_matmul_reduce_scatter(
    A: Tensor, B: Tensor, reduce_op: str, scatter_dim: int, group_name: str | ProcessGroup
) -> Tensor:
    """Reduce `A @ B` over the ranks, and keep this rank's shard. Every rank must call it.

    It runs `tw.distributed.matmul_reduce_scatter`, and so fuses only where `tw.distributed.tune` has chosen that.

    Args:
        A: `[..., K]`, with two or more dimensions.
        B: `[K, N]`.
        reduce_op: `sum` or `avg`.
        scatter_dim: The dimension of the product to share out, which may be its last.
        group_name: A process group's `group_name`, or the group.
    """
    group = _group_of(group_name)
    with refusing_together(group):
        check_choice("reduce_op", reduce_op, ("sum", "avg"))
        dim = _check_dim_of(A, "scatter_dim", scatter_dim)
        _check_weight("B", B, A, A.shape[-1])
    alpha = 1 / group.size() if reduce_op == "avg" else 1.0
    with without_autocast(A):
        if dim < A.dim() - 1:
            return matmul_reduce_scatter(A, B, group, scatter_dim=dim, alpha=alpha)
        # The product's columns are the rows of its transpose.
        columns = matmul_reduce_scatter(_rows_at(dim, B.mT), A.flatten(0, -2).mT, group, scatter_dim=dim, alpha=alpha)
    return columns.flatten(0, dim).mT.contiguous().unflatten(0, A.shape[:-1])


def fused_all_gather_matmul(
    A: Tensor, Bs: Sequence[Tensor], gather_dim: int, group_name: str | ProcessGroup, *, return_A: bool = True
) -> tuple[Tensor | None, list[Tensor]]:
    """Join the ranks' shards of `A`, and multiply the whole by each of `Bs`. Every rank must call it.

    The first product runs in `tw.distributed.all_gather_matmul`, and the others on what that has gathered.

    Args:
        A: This rank's shard, with two or more dimensions.
        Bs: Matrices of shape `[K, N]`, each with an N of its own.
        gather_dim: The dimension of `A` that is shared out, which may be K.
        group_name: A process group's `group_name`, or the group.

    Returns:
        The whole of `A`, or None without `return_A`; and the products.
    """
    group = _group_of(group_name)
    with refusing_together(group):
        dim = _check_dim_of(A, "gather_dim", gather_dim)
        gathers_depth = dim == A.dim() - 1
        if not isinstance(Bs, (list, tuple)):
            raise TypeError(f"Bs has type {type(Bs).__name__}; pass a list of matrices, such as [B]")
        for place, B in enumerate(Bs):
            _check_weight(f"Bs[{place}]", B, A, A.shape[-1] * (group.size() if gathers_depth else 1))

    with without_autocast(A):
        if gathers_depth or len(Bs) == 0:
            whole, products = _gather(A, dim, group), []
        elif return_A or len(Bs) > 1:
            first, whole = all_gather_matmul(A, Bs[0], group, gather_dim=dim, return_gathered=True)
            products = [first]
        else:
            return None, [all_gather_matmul(A, Bs[0], group, gather_dim=dim)]
        products += [matmul(whole, B) for B in Bs[len(products) :]]
    return whole if return_A else None, products


def _gather(shard: Tensor, dim: int, group: ProcessGroup) -> Tensor:
    """Beside a product of no columns, so that the ranks compare their calls and the gradient flows as in any other."""
    rows = _rows_at(dim, shard.movedim(dim, 0))
    _, whole = all_gather_matmul(rows, rows.new_empty(rows.shape[-1], 0), group, gather_dim=dim, return_gathered=True)
    return whole.flatten(0, dim).movedim(0, dim).contiguous()


def _rows_at(dim: int, rows: Tensor) -> Tensor:
    """Behind dimensions of size 1, so that the ranks compare the `dim` that their callers named."""
    return rows[(None,) * dim]


def _group_of(name: Any) -> ProcessGroup:
    if isinstance(name, dist.ProcessGroup):
        return name
    if not isinstance(name, str):
        raise TypeError(f"group_name={name!r} is not a name; pass group.group_name, or the group")
    # Dynamo can trace this search, but not torch's own look-up.
    for group, known in dist.distributed_c10d._world.pg_names.items():
        if known == name:
            return group
    raise ValueError(f"group_name={name!r} names no group of this process; pass group.group_name")


def _check_dim_of(A: Tensor, dim_name: str, dim: int) -> int:
    """Returns `dim`, counted from the front."""
    check_tensor("A", A, INPUT_DTYPES, A)
    if A.dim() < 2:
        raise ValueError(f"A has shape {list(A.shape)}; pass rows of K values, as [M, K] or [..., S, K]")
    if isinstance(dim, bool) or not isinstance(dim, (int, Integral)):
        raise TypeError(f"{dim_name}={dim!r} is not an integer; pass a dimension of A")
    if not -A.dim() <= dim < A.dim():
        raise ValueError(f"{dim_name}={dim} is outside A, which has shape {list(A.shape)}; pass 0 to {A.dim() - 1}")
    return int(dim) % A.dim()


def _check_weight(name: str, B: Tensor, A: Tensor, depth: int) -> None:
    check_tensor(name, B, INPUT_DTYPES, A, "A")
    check_same_dtype("A", A, name, B)
    if B.dim() != 2 or B.shape[0] != depth:
        raise ValueError(f"{name} has shape {list(B.shape)} and A has {list(A.shape)}; pass a matrix of {depth} rows")
