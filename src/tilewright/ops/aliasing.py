"""Whether a call's tensors have memory, and whether an output may be written and shares none with another tensor."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tilewright.ops.bypass import PLAIN_TYPES

_SEARCH_LIMIT: Any = 100_000  # NumPy takes any count here, but its stubs allow only two
"""The most candidates that the exact test may try. Views made by slicing need a handful."""


class OverlapError(ValueError):
    """An output shares memory with another tensor of the call."""


class _Layout(NamedTuple):
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int


def check_aliasing(
    a: Tensor, b: Tensor, bias: Tensor | None, c: Tensor | None, out: Tensor | None, preact_out: Tensor | None
) -> None:
    """Raise if an output overlaps another tensor, but for `c` being exactly `out`."""
    if out is not None:
        check_writable("out", out)
        check_apart("out", out, (a, b, bias, None if c is out else c, preact_out))
    if preact_out is not None:
        check_writable("preact_out", preact_out)
        check_apart("preact_out", preact_out, (a, b, bias, c))


def check_memory(name: str, tensor: Tensor) -> None:
    """Raise if the tensor's storage was freed, as sharding and offloading tools do between uses."""
    is_plain = type(tensor) in PLAIN_TYPES and torch._C._has_storage(tensor)
    if is_plain and not tensor.untyped_storage().nbytes() and tensor.numel() and not tensor._is_zerotensor():
        raise ValueError(
            f"{name} has shape {list(tensor.shape)}, but its storage was freed; restore it before the call"
        )


def check_writable(name: str, output: Tensor) -> None:
    if output.is_inference() and not torch.is_inference_mode_enabled():
        raise ValueError(
            f"{name} was made in inference mode, and cannot be written outside it; "
            f"call under torch.inference_mode(), or pass {name}.clone()"
        )


def overlaps_itself(sizes: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether two indices of a strided tensor reach the same element."""
    if 0 in sizes:
        return False
    dims = sorted((stride, size) for stride, size in zip(strides, sizes, strict=True) if size > 1)
    reach = 0
    for count, (stride, size) in enumerate(dims):
        if stride <= reach:
            # This dimension steps into the span of the finer ones, and may still fall into their gaps.
            finer_strides, finer_sizes = (tuple(dim[field] for dim in dims[:count]) for field in (0, 1))
            first = _Layout(finer_sizes, finer_strides, 1)
            rest = _Layout((size - 1, *finer_sizes), (stride, *finer_strides), 1)
            if _intersect(first, rest, stride):
                return True
        reach += stride * (size - 1)
    return False


def check_apart(
    name: str,
    output: Tensor,
    others: tuple[Tensor | None, ...],
    other_names: tuple[str, ...] = ("a", "b", "bias", "c", "preact_out"),
) -> None:
    storage = output.untyped_storage()
    start = storage.data_ptr()
    end = start + storage.nbytes()
    for index, other in enumerate(others):
        if other is not None:
            storage = other.untyped_storage()
            other_start = storage.data_ptr()
            if other_start < end and start < other_start + storage.nbytes():
                other_name = other_names[index]
                check_neighbours(name, output, other_name, other, may_coincide=(name, other_name) == ("out", "c"))


def check_neighbours(name: str, output: Tensor, other_name: str, other: Tensor, may_coincide: bool) -> None:
    """The exact test, for two views of one buffer."""
    distance = other.data_ptr() - output.data_ptr()
    same_start = distance == 0 and other.dtype == output.dtype
    if may_coincide and same_start and _layout(other.expand_as(output)) == _layout(output):
        return
    if _intersect(_layout(output), _layout(other), distance):
        cure = (
            "pass out itself as c, or a copy" if may_coincide else f"pass a separate buffer, or a copy of {other_name}"
        )
        raise OverlapError(f"{name} ({_describe(output)}) overlaps {other_name} ({_describe(other)}); {cure}")


def _layout(tensor: Tensor) -> _Layout:
    sizes = tuple(tensor.shape)
    strides = tuple(stride if size > 1 else 0 for size, stride in zip(sizes, tensor.stride(), strict=True))
    return _Layout(sizes, strides, tensor.element_size())


def _describe(tensor: Tensor) -> str:
    return f"shape {list(tensor.shape)}, strides {list(tensor.stride())}, offset {tensor.storage_offset()}"


@functools.lru_cache(maxsize=1024)
def _intersect(first: _Layout, second: _Layout, distance: int) -> bool:
    """Whether two layouts share a byte when the second starts `distance` bytes after the first."""
    base = 1 + abs(distance)  # numpy refuses a null address
    try:
        return bool(np.shares_memory(_phantom(first, base), _phantom(second, base + distance), _SEARCH_LIMIT))
    except np.exceptions.TooHardError:
        return True


def _phantom(layout: _Layout, address: int) -> np.ndarray:
    """An array that describes memory without owning any. Its elements must never be read."""
    interface = {
        "version": 3,
        "data": (address, True),
        "typestr": f"|V{layout.itemsize}",
        "shape": layout.sizes,
        "strides": tuple(stride * layout.itemsize for stride in layout.strides),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
