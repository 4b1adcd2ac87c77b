"""The rows that a grouped product's backward pass moves: sorting them by weight, and joining a list's gradients."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.ops.auxiliary import KernelPasses, Passes, copy, fill, launcher_for
from tilewright.ops.bypass import is_transformed
from tilewright.ops.group_layouts import CUT_DIMS, split
from tilewright.ops.registration import GROUPING, decode_grouping, define, define_composite, encode_grouping
from tilewright.runtime.devices import obstacle_to_kernels
from tilewright.spec.call import Grouping, GroupLayout, Indices, Matrices, members


def sort_by_weight(
    passes: Passes, a: Matrices | None, grad: Tensor, grouping: Grouping, weights: int
) -> tuple[Any, Tensor, Grouping]:
    """Copies of `a` and `grad` with the rows that met each weight together, and the grouping that then holds.

    A weight's gradient is so one group of a ragged-K product. Groups that share a weight are summed in order, in its
    own fp32 accumulator, and memory grows with the rows and not with the groups. Rows in no group come last.
    """
    if isinstance(passes, KernelPasses):
        pieces = [passes.flatten(piece, 0, -2) for piece in members(a)]
        rows, grad, ends = sort_rows(pieces, grad, weights, *encode_grouping(grouping), passes.sms)
        return None if a is None else rows, grad, Grouping(ends, cumulative=True)
    order, ends = order_by_weight(grad.detach(), weights, *encode_grouping(grouping))
    if a is not None:
        a = (a.flatten(0, -2) if isinstance(a, Tensor) else torch.cat(list(a))).index_select(0, order)
    return a, grad.flatten(0, -2).index_select(0, order), Grouping(ends, cumulative=True)


def _order(grad: Tensor, weights: int, *encoded: Any) -> tuple[Tensor, Tensor]:
    bounds, cumulative, indices, *_ = decode_grouping(*encoded)
    place, extent = grad.device, grad.shape[-2]
    rows, numbers = torch.arange(extent, device=place), torch.arange(weights, device=place)
    owners = numbers if indices is None else _on_device(indices, place).long().clamp(-1, weights)
    owners = owners.masked_fill(owners < 0, weights)  # one past the last weight stands for none

    if bounds is None:
        owner_of_row = owners[:, None].expand(-1, extent)
    else:
        clamped = _on_device(bounds, place).long().clamp(0, extent)
        if grad.dim() == 3:
            owner_of_row = torch.where(rows < clamped[:, None], owners[:, None], weights)
        else:
            ends = clamped.cummax(0).values if cumulative else clamped.cumsum(0)
            owners = torch.cat((owners, owners.new_full((1,), weights)))
            owner_of_row = owners.index_select(0, torch.searchsorted(ends, rows, right=True))
    ordered, order = owner_of_row.flatten().sort(stable=True)
    return order, torch.searchsorted(ordered, numbers, right=True)


def _order_fake(grad: Tensor, weights: int, *_encoded: Any) -> tuple[Tensor, Tensor]:
    return grad.new_empty(math.prod(grad.shape[:-1]), dtype=torch.int64), grad.new_empty(weights, dtype=torch.int64)


def _sort_rows(pieces: list[Tensor], grad: Tensor, weights: int, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    """To the expert layer's kernels, a row is a token that makes one choice."""
    # These import Triton, which the torch backend does without.
    from tilewright.lowering.moe_kernels import KernelSteps
    from tilewright.lowering.passes import owners_of_rows

    *encoded, sms = rest
    grouping, steps = decode_grouping(*encoded), KernelSteps(launcher_for(grad, sms))
    bounds, indices = (None if each is None else _on_device(each, grad.device) for each in grouping.vectors)
    routing = steps.sort(owners_of_rows(steps.launcher, grad, weights, bounds, grouping.cumulative, indices), weights)
    rows, start = _new_rows(pieces, grad), 0
    for piece in pieces:
        steps.spread(piece, routing.rows[start : start + len(piece)], rows)
        start += len(piece)
    return rows, steps.gather(KernelPasses(sms).flatten(grad, 0, -2), routing), routing.ends


def _sort_rows_fake(pieces: list[Tensor], grad: Tensor, weights: int, *_rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    return _new_rows(pieces, grad), _new_rows([grad], grad), grad.new_empty(weights, dtype=torch.int32)


def _new_rows(pieces: list[Tensor], grad: Tensor) -> Tensor:
    return pieces[0].new_empty(math.prod(grad.shape[:-1]), pieces[0].shape[-1]) if pieces else grad.new_empty(0)


def _on_device(indices: Indices, place: torch.device) -> Tensor:
    if isinstance(indices, Tensor) and indices.device == place:
        return indices
    values = indices.tolist() if isinstance(indices, Tensor) else indices
    if place.type != "cuda" or obstacle_to_kernels(place) is not None:
        return torch.tensor(values, dtype=torch.int64, device=place)
    # This imports Triton, which the torch backend does without.
    from tilewright.lowering.upload import upload

    return upload(values, place)


# An operator, because a compiled graph can neither upload the host's integers nor read a CPU tensor's.
order_by_weight = define(
    f"order_by_weight(Tensor grad, SymInt weights, {GROUPING}) -> (Tensor, Tensor)", _order, _order_fake
)
"""Returns a permutation of the rows of `grad`, a matrix or slabs, and where each weight's rows end in it."""
sort_rows = define(
    f"sort_rows(Tensor[] pieces, Tensor grad, SymInt weights, {GROUPING}, SymInt? sms) -> (Tensor, Tensor, Tensor)",
    _sort_rows,
    _sort_rows_fake,
)
"""On our kernels: the sorted rows of the pieces together, those of `grad`, and where each weight's rows end. The rows
after the last weight's are undefined."""


Parts = Sequence[Tensor | None]


def as_list(passes: Passes, result: Tensor, layout: GroupLayout, pieces: Sequence[int] | None) -> list[Tensor]:
    """A result as a list of views. Under a budget our kernels join their gradients, which torch would do with `cat`."""
    if isinstance(passes, KernelPasses) and result.requires_grad:
        return list(split_result(result, layout, pieces, passes.sms))
    return split(result, "out", layout, pieces)


class _Split(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, layout: GroupLayout, pieces: Any, sms: int | None) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.cut, ctx.sms = (list(result.shape), layout, pieces), sms
        return tuple(split(result, "out", layout, pieces))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if all(grad is None for grad in grads):
            return None, None, None, None
        on_torch = torch.is_grad_enabled() or is_transformed()
        return _join_on_torch(grads, *ctx.cut) if on_torch else join(list(grads), *ctx.cut, ctx.sms), None, None, None


def _new_whole(parts: Parts, shape: Sequence[int], *_rest: Any) -> Tensor:
    return next(part for part in parts if part is not None).new_empty(shape)


def _join(parts: Parts, shape: Sequence[int], layout: GroupLayout, pieces: Any, sms: int | None) -> Tensor:
    whole = _new_whole(parts, shape)
    for target, part in zip(split(whole, "out", layout, pieces), parts, strict=True):
        if part is None:
            fill(target, 0.0, sms)
        else:
            copy(target, part, sms)
    return whole


def _join_on_torch(parts: Parts, shape: Sequence[int], layout: GroupLayout, pieces: Any) -> Tensor:
    zeros = split(_new_whole(parts, ()).zero_().expand(shape), "out", layout, pieces)
    filled = [zero if part is None else part for zero, part in zip(zeros, parts, strict=True)]
    dim = CUT_DIMS[layout].get("out")
    return torch.stack(filled) if dim is None else torch.cat(filled, dim)


_CUT = "str layout, SymInt[]? pieces, SymInt? sms"
split_result = define_composite(f"split_result(Tensor(a -> *) result, {_CUT}) -> Tensor(a)[]", _Split.apply)
join = define(f"join(Tensor?[] parts, SymInt[] shape, {_CUT}) -> Tensor", _join, _new_whole)
