"""What a tensor's strides let a pass do without a copy."""

from __future__ import annotations

import itertools

from torch import Tensor


def lie_end_to_end(tensor: Tensor, dims: range) -> bool:
    """Whether the dimensions can be viewed as one."""
    pairs = itertools.pairwise([dim for dim in dims if tensor.shape[dim] != 1])
    return all(tensor.stride(outer) == tensor.shape[inner] * tensor.stride(inner) for outer, inner in pairs)
