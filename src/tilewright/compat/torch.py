"""torch's grouped and scaled products, and the products with a collective of `torch.ops.symm_mem`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from tilewright import grouped_matmul, matmul
from tilewright.compat.common import (
    check_result_dtype,
    for_all_ranks_rows,
    refuse_result_scale,
    refusing_together,
    without_autocast,
)
from tilewright.distributed import all_gather_matmul, matmul_all_reduce, matmul_reduce_scatter
from tilewright.ops.call_check import check
from tilewright.ops.checks import check_choice, check_same_dtype, check_tensor
from tilewright.spec.call import Call, Epilogue, Operand
from tilewright.spec.problem import FP8_DTYPES, INPUT_DTYPES
from tilewright.spec.scaling import Scales

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

__all__ = [
    "_scaled_grouped_mm",
    "_scaled_mm",
    "fused_all_gather_matmul",
    "fused_all_gather_scaled_matmul",
    "fused_matmul_reduce_scatter",
    "fused_scaled_matmul_reduce_scatter",
    "grouped_mm",
]

_Dtypes = tuple[torch.dtype, ...]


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


def _scaled_mm(
    input: Tensor,
    mat2: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """In place of `torch._scaled_mm`, with the scales of `tw.matmul`. The result cannot be FP8, so name `out_dtype`."""
    _check_fp8_operands(input, mat2, scale_result)
    check_result_dtype("out_dtype", out.dtype if out_dtype is None and isinstance(out, Tensor) else out_dtype)
    with without_autocast(input):
        return matmul(input, mat2, bias=bias, out=out, **_keywords(scale_a, scale_b, out_dtype, use_fast_accum))


def _scaled_grouped_mm(
    input: Tensor,
    mat2: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Tensor:
    """In place of `torch._scaled_grouped_mm`. It has the forms of `grouped_mm`, and by default gives bf16."""
    _check_fp8_operands(input, mat2, scale_result)
    with without_autocast(input):
        return grouped_matmul(input, mat2, offs, bias=bias, **_keywords(scale_a, scale_b, out_dtype, use_fast_accum))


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


def fused_scaled_matmul_reduce_scatter(
    A: Tensor,
    B: Tensor,
    A_scale: Tensor,
    B_scale: Tensor,
    reduce_op: str,
    orig_scatter_dim: int,
    scatter_dim_after_maybe_reshape: int,
    group_name: str | ProcessGroup,
    output_shape: Sequence[int] | None,
    bias: Tensor | None = None,
    result_scale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Tensor:
    """`fused_matmul_reduce_scatter` of `_scaled_mm`. Every rank must call it.

    Args:
        A_scale: One element, or one for each row of `A`.
        orig_scatter_dim: A dimension of `output_shape`, but not its last.
        scatter_dim_after_maybe_reshape: Unused, as it names the same rows.
        output_shape: Of the whole product. `A` may have its rows flattened.
        bias: Each rank's counts, as in torch. All ranks pass one, or none does.
    """
    group = _group_of(group_name)
    with refusing_together(group):
        check_choice("reduce_op", reduce_op, ("sum", "avg"))
        _check_rows(A, FP8_DTYPES)
        check_tensor("A_scale", A_scale, (torch.float32,), A, "A")
        _check_scaled_product("B", A, B, Scales(A_scale, B_scale, use_fast_accum), bias)
        check_result_dtype("out_dtype", out_dtype)
        refuse_result_scale("result_scale", result_scale)
        rows = tuple(A.shape if output_shape is None else output_shape)[:-1]
        if math.prod(rows) != math.prod(A.shape[:-1]):
            raise ValueError(f"output_shape={output_shape} lacks the rows of A, {list(A.shape)}; pass the product's")
        if A_scale.numel() != 1:
            _check_row_scales(A_scale, A.shape[:-1])
            A_scale = A_scale.reshape(*rows, 1)
        A = A.reshape(*rows, A.shape[-1])
        dim = _check_rows_dim_of(A, "orig_scatter_dim", orig_scatter_dim)
    alpha = 1 / group.size() if reduce_op == "avg" else 1.0
    with without_autocast(A):
        if bias is not None:  # ours is added once, after the sum
            bias = matmul_all_reduce(bias.new_ones(1, 1), bias[None], group, alpha=alpha, out_dtype=torch.float32)[0]
        keywords = _keywords(A_scale, B_scale, out_dtype, use_fast_accum)
        return matmul_reduce_scatter(A, B, group, scatter_dim=dim, bias=bias, alpha=alpha, **keywords)


def fused_all_gather_scaled_matmul(
    A: Tensor,
    Bs: Sequence[Tensor],
    A_scale: Tensor,
    B_scales: Sequence[Tensor],
    gather_dim: int,
    group_name: str | ProcessGroup,
    biases: Sequence[Tensor | None],
    result_scales: Sequence[Tensor | None],
    out_dtypes: Sequence[torch.dtype | None],
    use_fast_accum: Sequence[bool],
) -> tuple[Tensor, list[Tensor]]:
    """`fused_all_gather_matmul` of `_scaled_mm`. Every rank must call it. The lists have an entry for each of `Bs`.

    Args:
        A_scale: One element for all ranks' rows; or one for each row, of this rank's shard or of the whole.
        gather_dim: A dimension of `A`, but not its last.
    """
    group = _group_of(group_name)
    with refusing_together(group):
        dim = _check_rows_dim_of(A, "gather_dim", gather_dim)
        check_tensor("A_scale", A_scale, (torch.float32,), A, "A")
        is_sharded = A_scale.shape == (*A.shape[:-1], 1)
        is_shared = A_scale.numel() == 1 and not is_sharded
        own_scale, shard = A_scale, A.shape[dim]
        if not (is_sharded or is_shared):
            _check_row_scales(A_scale, (*A.shape[:dim], shard * group.size(), *A.shape[dim + 1 : -1]))
            own_scale = A_scale.narrow(dim, shard * group.rank(), shard)
        _check_lists(
            Bs=Bs,
            B_scales=B_scales,
            biases=biases,
            result_scales=result_scales,
            out_dtypes=out_dtypes,
            use_fast_accum=use_fast_accum,
        )
        for at, B in enumerate(Bs):
            _check_scaled_product(f"Bs[{at}]", A, B, Scales(own_scale, B_scales[at], use_fast_accum[at]), biases[at])
            check_result_dtype(f"out_dtypes[{at}]", out_dtypes[at])
            refuse_result_scale(f"result_scales[{at}]", result_scales[at])

    with without_autocast(A):
        if len(Bs) == 0:
            return _gather(A, dim, group), []
        scales = for_all_ranks_rows(A_scale, B_scales[0]) if is_shared else (own_scale, B_scales[0])
        keywords = _keywords(*scales, out_dtypes[0], use_fast_accum[0])
        first, whole = all_gather_matmul(
            A, Bs[0], group, gather_dim=dim, return_gathered=True, bias=biases[0], **keywords
        )
        whole_scale = _gather(A_scale, dim, group) if is_sharded and len(Bs) > 1 else A_scale
        products = [first]
        for at in range(1, len(Bs)):
            keywords = _keywords(whole_scale, B_scales[at], out_dtypes[at], use_fast_accum[at])
            products.append(matmul(whole, Bs[at], bias=biases[at], **keywords))
    return whole, products


def _keywords(scale_a: Tensor, scale_b: Tensor, out_dtype: torch.dtype | None, fast_accum: bool) -> dict[str, Any]:
    return {"scale_a": scale_a, "scale_b": scale_b, "out_dtype": out_dtype, "fast_accum": fast_accum}


def _gather(shard: Tensor, dim: int, group: ProcessGroup) -> Tensor:
    """All-gather beside a product of no columns, so that the ranks compare their calls and the gradient flows."""
    rows = _rows_at(dim, shard.movedim(dim, 0))
    _, whole = all_gather_matmul(rows, rows.new_empty(rows.shape[-1], 0), group, gather_dim=dim, return_gathered=True)
    return whole.flatten(0, dim).movedim(0, dim).contiguous()


def _rows_at(dim: int, rows: Tensor) -> Tensor:
    """Put the rows behind dimensions of size 1, so that the ranks compare the `dim` that their callers named."""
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


def _check_rows(A: Tensor, dtypes: _Dtypes) -> None:
    check_tensor("A", A, dtypes, A)
    if A.dim() < 2:
        raise ValueError(f"A has shape {list(A.shape)}; pass rows of K values, as [M, K] or [..., S, K]")


def _check_dim_of(A: Tensor, dim_name: str, dim: int, dtypes: _Dtypes = INPUT_DTYPES) -> int:
    """Check `A` and one of its dimensions. Returns that, counted from the front."""
    _check_rows(A, dtypes)
    if isinstance(dim, bool) or not isinstance(dim, (int, Integral)):
        raise TypeError(f"{dim_name}={dim!r} is not an integer; pass a dimension of A")
    if not -A.dim() <= dim < A.dim():
        raise ValueError(f"{dim_name}={dim} is outside A, which has shape {list(A.shape)}; pass 0 to {A.dim() - 1}")
    return int(dim) % A.dim()


def _check_rows_dim_of(A: Tensor, dim_name: str, dim: int) -> int:
    """`_check_dim_of` for FP8, whose last dimension cannot be shared out, as scales belong to whole rows."""
    index = _check_dim_of(A, dim_name, dim, FP8_DTYPES)
    if index == A.dim() - 1:
        raise ValueError(f"{dim_name}={dim} is the last dimension, which FP8 cannot share out; pass 0 to {index - 1}")
    return index


def _check_fp8_operands(input: Tensor, mat2: Tensor, scale_result: Tensor | None) -> None:
    check_tensor("input", input, FP8_DTYPES, input)
    check_tensor("mat2", mat2, FP8_DTYPES, input, "input")
    refuse_result_scale("scale_result", scale_result)


def _check_scaled_product(name: str, A: Tensor, B: Tensor, scales: Scales, bias: Tensor | None) -> None:
    _check_weight(name, B, A, A.shape[-1])
    check(Call(Operand(A, scales.a), Operand(B, scales.b), Epilogue(bias), fast_accum=scales.fast_accum))


def _check_row_scales(A_scale: Tensor, rows: Sequence[int]) -> None:
    if A_scale.shape != (*rows, 1):
        raise ValueError(f"A_scale has shape {list(A_scale.shape)}; pass one element, or {[*rows, 1]} for each row")


def _check_lists(**lists: Any) -> None:
    for name, entries in lists.items():
        if not isinstance(entries, (list, tuple)):
            raise TypeError(f"{name} has type {type(entries).__name__}; pass a list, with an entry for each product")
        if len(entries) != len(lists["Bs"]):
            raise ValueError(f"{name} is a list of {len(entries)}; pass {len(lists['Bs'])}, one for each of Bs")


def _check_weight(name: str, B: Tensor, A: Tensor, depth: int) -> None:
    check_tensor(name, B, FP8_DTYPES if A.dtype in FP8_DTYPES else INPUT_DTYPES, A, "A")
    if A.dtype not in FP8_DTYPES:
        check_same_dtype("A", A, name, B)
    if B.dim() != 2 or B.shape[0] != depth:
        raise ValueError(f"{name} has shape {list(B.shape)} and A has {list(A.shape)}; pass a matrix of {depth} rows")
