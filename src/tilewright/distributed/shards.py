"""Rows as a collective moves them: a padded shard for each rank, as `[ranks, leads * shard, columns]`."""

from __future__ import annotations

from collections.abc import Iterator

from torch import Tensor

from tilewright.ops.auxiliary import Passes
from tilewright.spec.problem import Exchange


def view_by_rank(stack: Tensor, exchange: Exchange) -> Tensor | None:
    """A whole `[leads, rows, columns]` viewed as shards; None if its rows lie in another order, or need padding."""
    if exchange.leads != 1 or exchange.rows != exchange.ranks * exchange.shard:
        return None
    return stack.view(exchange.ranks, exchange.shard, stack.shape[2])


def by_rank(passes: Passes, stack: Tensor, exchange: Exchange) -> Tensor:
    view = view_by_rank(stack, exchange)
    if view is not None:
        return view
    shards = new_by_rank(stack, exchange)
    if exchange.rows != exchange.ranks * exchange.shard:
        shards = passes.full(stack, shards.shape, stack.dtype, 0.0)
    for rows, shard_rows in _counterparts(stack, shards, exchange):
        passes.copy_into(shard_rows, rows)
    return shards


def new_by_rank(like: Tensor, exchange: Exchange) -> Tensor:
    return like.new_empty(exchange.ranks, exchange.leads * exchange.shard, like.shape[2])


def copy_from_ranks(passes: Passes, stack: Tensor, shards: Tensor, exchange: Exchange) -> None:
    for rows, shard_rows in _counterparts(stack, shards, exchange):
        passes.copy_into(rows, shard_rows)


def padded(passes: Passes, own: Tensor, exchange: Exchange) -> Tensor:
    """One rank's `[leads, rows, columns]` as a contiguous shard."""
    if own.shape[1] == exchange.shard:
        return passes.contiguous(own).flatten(0, 1)
    shard = passes.full(own, (exchange.leads, exchange.shard, own.shape[2]), own.dtype, 0.0)
    passes.copy_into(shard[:, : own.shape[1]], own)
    return shard.flatten(0, 1)


def _counterparts(stack: Tensor, shards: Tensor, exchange: Exchange) -> Iterator[tuple[Tensor, Tensor]]:
    """Views of the same rows in both: the full shards, then a short one."""
    if not stack.numel():
        return
    full, rest = divmod(exchange.rows, exchange.shard)
    shards = shards.unflatten(1, (exchange.leads, exchange.shard))
    yield stack[:, : full * exchange.shard].unflatten(1, (full, exchange.shard)).transpose(0, 1), shards[:full]
    if rest:
        yield stack[:, -rest:], shards[full, :, :rest]
