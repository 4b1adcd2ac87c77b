"""Bring together the rows that met each weight, so that its gradient is one group of a ragged-K product.

Groups that share a weight are then summed in order, in the product's own fp32 accumulator, and memory grows with the
rows and not with the number of groups. Rows in no group come last, where the product never reads them.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from tilewright.lowering.grouped_call import Indices, Matrices
from tilewright.ops.grouped.arguments import GROUPING_SCHEMA, Grouping, decode_grouping, encode_grouping, members
from tilewright.ops.passes.choice import Passes
from tilewright.ops.passes.kernel_passes import KernelPasses
from tilewright.ops.passes.operators import launcher_for
from tilewright.ops.registration import define_without_gradient
from tilewright.runtime.devices import obstacle_to_kernels

# An operator, because a compiled graph can neither upload the host's integers nor read a CPU tensor's.
_library = torch.library.Library("tilewright", "FRAGMENT")
_library.define(
    f"order_by_weight(Tensor grad, SymInt weights, {GROUPING_SCHEMA}) -> (Tensor, Tensor)",
    tags=(torch.Tag.pt2_compliant_tag,),
)
order_by_weight = torch.ops.tilewright.order_by_weight.default
"""Returns a permutation of the rows of `grad`, a matrix or slabs, and where each weight's rows end in it."""


def sort_by_weight(
    passes: Passes, a: Matrices | None, grad: Tensor, grouping: Grouping, weights: int
) -> tuple[Any, Tensor, Grouping]:
    """Copies of `a` and `grad` as sorted matrices, and the grouping that has one group for each weight."""
    if isinstance(passes, KernelPasses):
        pieces = [passes.flatten(piece, 0, -2) for piece in members(a)]
        rows, grad, ends = sort_rows(pieces, grad, weights, *encode_grouping(grouping), passes.sms)
        return None if a is None else rows, grad, Grouping(ends, cumulative=True)
    order, ends = order_by_weight(grad.detach(), weights, *encode_grouping(grouping))
    if a is not None:
        a = (a.flatten(0, -2) if isinstance(a, Tensor) else torch.cat(list(a))).index_select(0, order)
    return a, grad.flatten(0, -2).index_select(0, order), Grouping(ends, cumulative=True)


def _order(grad: Tensor, weights: int, *encoded: Any) -> tuple[Tensor, Tensor]:
    bounds, cumulative, indices = decode_grouping(*encoded)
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
    from tilewright.lowering.moe.kernel_steps import KernelSteps
    from tilewright.lowering.passes.owners import owners_of_rows

    *encoded, sms = rest
    grouping, steps = decode_grouping(*encoded), KernelSteps(launcher_for(grad, sms))
    bounds, indices = (None if each is None else _on_device(each, grad.device) for each in grouping[::2])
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


_library.impl("order_by_weight", _order, "CompositeExplicitAutograd")
torch.library.register_fake(order_by_weight, _order_fake, lib=_library)

sort_rows = define_without_gradient(
    f"sort_rows(Tensor[] pieces, Tensor grad, SymInt weights, {GROUPING_SCHEMA}, SymInt? sms)"
    " -> (Tensor, Tensor, Tensor)",
    _sort_rows,
    _sort_rows_fake,
)
"""On our kernels: the sorted rows of the pieces together, those of `grad`, and where each weight's rows end. The rows
after the last weight's are undefined."""
