"""Argument checks. They read metadata only, so they also run on fake tensors and under Dynamo."""

from __future__ import annotations

from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.ops.call_check import check, check_pair, result_dtype
from tilewright.ops.checks import (
    ADDEND_DTYPES,
    OPERAND_DTYPES,
    are_concrete,
    check_addend,
    check_choice,
    check_output,
    check_tensor,
)
from tilewright.ops.dtensors.sharding import is_dtensor
from tilewright.spec.call import Call, Communication, Epilogue, Tensors
from tilewright.spec.plan import Request
from tilewright.spec.problem import INPUT_DTYPES, Collective, Gated
from tilewright.spec.scaling import Scales, arranged

METHODS = ("auto", "fused", "unfused")
FUNCTION_NAMES = {
    "reduce_scatter": "matmul_reduce_scatter",
    "all_gather": "all_gather_matmul",
    "all_reduce": "matmul_all_reduce",
}
DIM_NAMES = {"reduce_scatter": "scatter_dim", "all_gather": "gather_dim"}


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


def communication_of(call: Call) -> Communication:
    assert call.communication is not None
    return call.communication


def check_call(call: Call, rank: int, ranks: int) -> Form:
    """Raise ValueError or TypeError for a call that is wrong whatever the peers pass."""
    (a, b, bias, c, out, _), scales, asked = call.matrices, call.scales, communication_of(call)
    for name, tensor in zip((*Tensors._fields, "scale_a", "scale_b"), call.tensors, strict=True):
        if is_dtensor(tensor):
            raise TypeError(f"{name} is a DTensor; pass this rank's part of it, {name}.to_local()")
    check_tensor("a", a, OPERAND_DTYPES, a)
    check_tensor("b", b, OPERAND_DTYPES, a)
    if a.dim() < 2:
        raise ValueError(f"a has shape {list(a.shape)}; pass rows of K values, as [M, K] or [..., S, K]")
    if b.dim() != 2:
        raise ValueError(f"b has shape {list(b.shape)}; pass one matrix, [K, N]")
    check_pair(a, b, scales)
    _check_scale_shapes(scales, a, b)
    if out is not None:
        check_tensor("out", out, INPUT_DTYPES, a)
    dtype = result_dtype(a, out, call.epilogue.dtype, scales)
    if dtype == torch.int32:
        raise TypeError(
            f"out_dtype={call.epilogue.dtype} gives int32 for int8 without scales, which a collective cannot "
            "return; pass scale_a and scale_b, or a float out_dtype"
        )
    _, activation, _, alpha, beta, _ = call.epilogue
    epilogue = Epilogue(bias, activation, None, alpha, beta, dtype)
    product = check(Call(call.a, call.b, epilogue, call.request, None, None, None, call.fast_accum))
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
        check_output("out", out, shape)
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


def _check_scale_shapes(scales: Scales, a: Tensor, b: Tensor) -> None:
    if not scales.given:
        return
    found = arranged(scales)
    for name, given, shape, full, line in (
        ("scale_a", scales.a, found.a.shape, (*a.shape[:-1], 1), "row of a"),
        ("scale_b", scales.b, found.b.shape, (1, b.shape[1]), "column of b"),
    ):
        spare = len(full) - len(shape)
        if spare < 0 or any(size != 1 and size != most for size, most in zip(shape, full[spare:], strict=True)):
            raise ValueError(
                f"{name} has shape {list(given.shape)}; pass one element, or {list(full)} for each {line} on this "
                "rank, as a collective takes no scales in blocks"
            )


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
