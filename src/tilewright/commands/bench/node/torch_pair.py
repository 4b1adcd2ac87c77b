"""A call as one would write it with torch alone: its product, the group's collective, and a kernel for each step."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from tilewright.distributed.calls import RankCall
from tilewright.spec.activations import activate

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

# From torch 2.13 the older names warn.
_REDUCE_SCATTER = "reduce_scatter_single" if hasattr(dist, "reduce_scatter_single") else "reduce_scatter_tensor"
_ALL_GATHER = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"


def run(call: RankCall, group: ProcessGroup) -> Tensor:
    """The result has the shape of `call.out`. torch shards the first dimension, so the rows are moved there."""
    exchange, a, bias, alpha = call.exchange, call.a.transpose(0, 1).flatten(0, 1), call.bias, call.alpha
    rows, shard = exchange.leads * exchange.rows, exchange.leads * exchange.shard
    padded_rows = exchange.ranks * shard
    if exchange.collective == "all_gather":
        whole = a.new_empty(padded_rows, exchange.k)
        getattr(dist, _ALL_GATHER)(whole, _padded(a, shard).contiguous(), group=group)
        if bias is not None and bias.dtype == a.dtype == exchange.out_dtype:
            total, bias, alpha = torch.addmm(bias, whole[:rows], call.b, alpha=alpha), None, 1.0
        else:
            total = _product(whole[:rows], call.b, exchange.out_dtype)
    elif exchange.collective == "all_reduce":
        total = _product(a, call.b, exchange.out_dtype)
        dist.all_reduce(total, group=group)
    else:
        total = call.out.new_empty(shard, exchange.n)
        getattr(dist, _REDUCE_SCATTER)(total, _product(_padded(a, padded_rows), call.b, total.dtype), group=group)
        total = total[: exchange.leads * call.out.shape[1]]
    if alpha != 1:
        total *= alpha
    if bias is not None:
        total += bias
    total = activate(total, call.activation).unflatten(0, (-1, exchange.leads)).transpose(0, 1)
    return total if call.c is None else total.add_(call.c, alpha=call.beta)


def _padded(matrix: Tensor, rows: int) -> Tensor:
    """torch's collectives take equal shards only."""
    return matrix if len(matrix) == rows else F.pad(matrix, (0, 0, 0, rows - len(matrix)))


def _product(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype == a.dtype or a.dtype == torch.float32:
        return torch.mm(a, b).to(dtype)
    return (torch.mm(a, b, out_dtype=torch.float32) if a.is_cuda else torch.mm(a.float(), b.float())).to(dtype)
