"""Bring together the rows that met each weight, so that its gradient is one group of a ragged-K product.

Groups that share a weight are then summed in order, in the product's own fp32 accumulator, and memory grows with the
rows and not with the number of groups. Rows in no group come last, where the product never reads them.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from tilewright.backends.grouped_call import Indices, Matrices
from tilewright.ops.grouped.arguments import GROUPING_SCHEMA, Grouping, decode_grouping, encode_grouping
from tilewright.runtime.devices import obstacle_to_kernels

# An operator, because a compiled graph can neither upload the host's integers nor read a CPU tensor's.
_library = torch.library.Library("tilewright", "FRAGMENT")
_library.define(
    f"order_by_weight(Tensor grad, SymInt weights, {GROUPING_SCHEMA}) -> (Tensor, Tensor)",
    tags=(torch.Tag.pt2_compliant_tag,),
)
order_by_weight = torch.ops.tilewright.order_by_weight.default
"""Returns a permutation of the rows of `grad`, a matrix or slabs, and where each weight's rows end in it."""


def sort_by_weight(a: Matrices | None, grad: Tensor, grouping: Grouping, weights: int) -> tuple[Any, Tensor, Grouping]:
    """Copies of `a` and `grad` as sorted matrices, and the grouping that has one group for each weight."""
    order, ends = order_by_weight(grad.detach(), weights, *encode_grouping(grouping))
    if a is not None:
        a = (a.flatten(0, -2) if isinstance(a, Tensor) else torch.cat(list(a))).index_select(0, order)
    return a, grad.flatten(0, -2).index_select(0, order), Grouping(ends, cumulative=True)


def _order(grad: Tensor, weights: int, *encoded: Any) -> tuple[Tensor, Tensor]:
    bounds, cumulative, indices = decode_grouping(*encoded)
    place, extent = grad.device, grad.shape[-2]
    rows, numbers = torch.arange(extent, device=place), torch.arange(weights, device=place)
    owners = numbers if indices is None else _on_device(indices, place).clamp(-1, weights)
    owners = owners.masked_fill(owners < 0, weights)  # one past the last weight stands for none

    if bounds is None:
        owner_of_row = owners[:, None].expand(-1, extent)
    else:
        clamped = _on_device(bounds, place).clamp(0, extent)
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


def _on_device(indices: Indices, place: torch.device) -> Tensor:
    if isinstance(indices, Tensor) and indices.device == place:
        return indices.long()
    values = indices.tolist() if isinstance(indices, Tensor) else indices
    if place.type != "cuda" or obstacle_to_kernels(place) is not None:
        return torch.tensor(values, dtype=torch.int64, device=place)
    # This imports Triton, which the torch backend does without.
    from tilewright.backends.upload import upload

    return upload(values, place)


_library.impl("order_by_weight", _order, "CompositeExplicitAutograd")
torch.library.register_fake(order_by_weight, _order_fake, lib=_library)
