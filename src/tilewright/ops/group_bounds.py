"""Read and check `offs`, `sizes` and `weight_indices`."""

from __future__ import annotations

import itertools
import os
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tilewright.ops.bypass import needs_dispatcher
from tilewright.ops.checks import check_tensor
from tilewright.spec.call import Grouping, GroupLayout, Indices, pack
from tilewright.spec.problem import MAX_GROUPS

_INDEX_DTYPES = (torch.int32, torch.int64)
# `os.environ.get` raises and catches twice for a name that is unset, which every grouped call would pay for.
_ENVIRONMENT = os.environ._data  # type: ignore[attr-defined]
_CHECK, _ON = os.environ.encodekey("TILEWRIGHT_CHECK"), os.environ.encodevalue("1")
_EXTENTS = {"rows": "M", "depth": "K", "columns": "N"}


def grouping_of(offs: Any, sizes: Any, weight_indices: Any, zero_spare: Any = True) -> Grouping:
    """The caller's arguments, each as None, a tensor or a list of Python integers."""
    if offs is not None and sizes is not None:
        raise ValueError("offs and sizes say the same thing twice; pass the groups' ends as offs, or their sizes")
    if not isinstance(zero_spare, bool):
        raise TypeError(f"zero_spare={zero_spare!r} is not a bool; pass True or False")
    bounds = _indices("sizes", sizes) if offs is None else _indices("offs", offs)
    indices = None if weight_indices is None else _indices("weight_indices", weight_indices)
    if isinstance(indices, list):  # Python's integers may exceed 64 bits
        indices = [-1 if type(index) is int and not 0 <= index < MAX_GROUPS else index for index in indices]
    return pack(Grouping, (bounds, offs is not None, indices, None, zero_spare))


def check_indices(name: str, indices: Indices | None, a: Tensor) -> None:
    if isinstance(indices, Tensor):
        check_tensor(name, indices, _INDEX_DTYPES, indices if indices.is_cpu else a)
        if indices.dim() != 1:
            raise ValueError(f"{name} has shape {list(indices.shape)}; pass a vector with one entry for each group")


def count_of(indices: Indices) -> int:
    """`len` would turn a symbolic size into a constant."""
    return indices.shape[0] if isinstance(indices, Tensor) else len(indices)


def is_on_device(indices: Indices | None) -> bool:
    return isinstance(indices, Tensor) and not indices.is_cpu


def host_values(indices: Indices | None) -> Sequence[int] | None:
    """The values, if they can be had with no sync and without leaving a trace."""
    if not isinstance(indices, Tensor):
        return indices
    return None if is_on_device(indices) or needs_dispatcher(indices) else indices.tolist()


def counts_of(bounds: Sequence[int], cumulative: bool) -> list[int]:
    return [end - start for start, end in itertools.pairwise([0, *bounds])] if cumulative else list(bounds)


def stays_on_device(indices: Indices | None) -> bool:
    """The host reads a device's values only if `TILEWRIGHT_CHECK=1` asks for the sync, which no capture allows."""
    if not isinstance(indices, Tensor) or indices.is_cpu:
        return False
    return _ENVIRONMENT.get(_CHECK) != _ON or (indices.is_cuda and torch.cuda.is_current_stream_capturing())


def values_to_check(bounds: Indices | None) -> Sequence[int] | None:
    if not isinstance(bounds, Tensor):
        return bounds
    return None if stays_on_device(bounds) else bounds.tolist()


def check_values(values: Sequence[int], grouping: Grouping, layout: GroupLayout, extent: int) -> None:
    name, start = grouping.bounds_name, 0
    for group, value in enumerate(values):
        end = value if grouping.cumulative else start + value
        if end < start:
            cure = "pass cumulative ends that start at 0 or more and never fall"
            raise ValueError(
                f"{name}[{group}]={value} gives group {group} a size of {end - start}; "
                f"{cure if grouping.cumulative else 'pass sizes of 0 or more'}"
            )
        if end > extent:
            limit = f"a slab's {extent} rows" if layout == "slabs" else f"{_EXTENTS[layout]} = {extent}"
            raise ValueError(f"{name}[{group}]={value} ends group {group} at {end}, past {limit}; keep it inside")
        if layout != "slabs":
            start = end


def _indices(name: str, given: Any) -> Indices | None:
    if given is None or isinstance(given, Tensor):
        return given
    if isinstance(given, np.ndarray):
        if torch.compiler.is_dynamo_compiling():
            return torch.as_tensor(given)  # Dynamo holds an array's values no more than a tensor's
        given = given.tolist()
    if not isinstance(given, (list, tuple, range)):
        raise TypeError(f"{name} has type {type(given).__name__}; pass an integer tensor, or a list of integers")
    if len(given) > MAX_GROUPS:
        raise ValueError(f"{name} has {len(given)} entries; split the call, so that it has at most {MAX_GROUPS} groups")
    return [value if type(value) is int else _integer(name, group, value) for group, value in enumerate(given)]


def _integer(name: str, group: int, value: Any) -> Any:
    if isinstance(value, bool) or not isinstance(value, (Integral, torch.SymInt)):
        raise TypeError(f"{name}[{group}] has type {type(value).__name__}; pass an integer for group {group}")
    return value if isinstance(value, torch.SymInt) else int(value)
