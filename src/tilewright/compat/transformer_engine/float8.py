"""TransformerEngine's `Float8Tensor` and its storage class, read by their attributes: bytes, and one scale for all."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_DTYPES = {"kFloat8E4M3": torch.float8_e4m3fn, "kFloat8E5M2": torch.float8_e5m2}


def are_float8(tensors: object) -> bool:
    """Formats with scales in blocks have no `_scale_inv`."""
    return isinstance(tensors, (list, tuple)) and any(hasattr(tensor, "_scale_inv") for tensor in tensors)


def values_of(name: str, tensors: Any, depth_dim: int) -> list[Tensor]:
    """Where a tensor keeps both orders, the one that runs along K, which needs no copy."""
    if not are_float8(tensors):
        raise TypeError(f"{name} holds no Float8Tensor, and the other operand does; quantise both, or neither")
    return [_values(f"{name}[{group}]", tensor, depth_dim) for group, tensor in enumerate(tensors)]


def _values(name: str, tensor: Any, depth_dim: int) -> Tensor:
    if not hasattr(tensor, "_scale_inv"):
        raise TypeError(f"{name} is a {type(tensor).__name__} among Float8Tensors; quantise every group alike")
    has_transpose = tensor._transpose is not None and not tensor._transpose_invalid
    data = tensor._transpose.mT if has_transpose and (depth_dim == 0 or tensor._data is None) else tensor._data
    if data is None:
        raise ValueError(f"{name} has neither row-wise nor column-wise data; quantise it again")
    return data.view(_DTYPES[tensor._fp8_dtype.name])


def scales_of_groups(A: Sequence[Any], B: Sequence[Any], are_empty: Sequence[bool]) -> Tensor:
    """The product of each group's two scales, as `[G, 1, 1]`. Those of an empty group may never have been written."""
    one = A[0]._scale_inv.new_ones(1)
    pairs = [(one, one) if empty else (a._scale_inv, b._scale_inv) for a, b, empty in zip(A, B, are_empty, strict=True)]
    return torch.cat([scale.view(1) for pair in pairs for scale in pair]).view(-1, 2, 1).prod(1, keepdim=True)
