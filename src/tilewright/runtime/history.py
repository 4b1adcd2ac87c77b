"""The forms of the calls that this process has made, from which `tw.warm_up` binds them at other counts of rows.

A note is a function that binds a call's launches without running them, and its arguments. Tensors among those are kept
as layouts, and come back as meta tensors. So a note holds no memory, and calls that differ only in rows share one.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree

from tilewright.runtime import cache
from tilewright.spec.problem import TMA_ALIGNMENT
from tilewright.spec.quantized import Quantized

ROWS = object()
"""An argument that comes back as the count of rows."""

_notes: dict[tuple[Any, ...], None] = {}
_lock = threading.Lock()


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    misalignment: int
    open_dim: int | None = None
    """The dimension that follows the rows. Its size is then that for one row."""
    beyond: tuple[int, ...] = ()
    """The dimensions that step over all of that one, so that their strides too are those for one row."""

    def at(self, rows: int) -> Tensor:
        shape = [size * rows if dim == self.open_dim else size for dim, size in enumerate(self.shape)]
        strides = [stride * rows if dim in self.beyond else stride for dim, stride in enumerate(self.strides)]
        offset = self.misalignment // self.dtype.itemsize
        span = 1 + sum(size * stride for size, stride in zip(shape, strides, strict=True))
        return torch.empty(offset + span, dtype=self.dtype, device="meta").as_strided(shape, strides, offset)


class _Whole(NamedTuple):
    """A `Quantized`, taken apart."""

    spec: Any
    leaves: tuple[Any, ...]


def layout_of(tensor: Tensor) -> Layout:
    return Layout(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.data_ptr() % TMA_ALIGNMENT)


def along(tensor: Tensor, dim: int, for_each_row: int = 1) -> Layout:
    """The layout of a tensor whose size in one dimension is in proportion to the rows."""
    shape, strides, dtype, misalignment, _, _ = layout_of(tensor)
    dim, span = dim % len(shape), shape[dim] * strides[dim]
    if shape[dim] == 1:  # its stride says nothing, and rows usually lie end to end
        span = max(strides[dim], math.prod(shape[dim + 1 :]))
    pitch = span // max(shape[dim], 1)
    beyond = tuple(at for at, stride in enumerate(strides) if at != dim and 0 < span <= stride)
    own = [stride * for_each_row // shape[dim] if at in beyond else stride for at, stride in enumerate(strides)]
    own[dim] = pitch
    return Layout((*shape[:dim], for_each_row, *shape[dim + 1 :]), tuple(own), dtype, misalignment, dim, beyond)


def by_token(tensor: Tensor, tokens: int) -> Layout:
    """The layout of a vector or of `[..., n]`, whose leading dimensions together are in proportion to the tokens."""
    if tensor.dim() == 1:
        return along(tensor, 0, len(tensor) // tokens)
    *leading, width = tensor.shape
    if tensor.dim() == 2:
        return along(tensor, 0, leading[0] // tokens)
    pitch, ones, each = max(tensor.stride(-2), width), len(leading) - 1, math.prod(leading) // tokens
    shape, strides = (*[1] * ones, each, width), (*[each * pitch] * ones, pitch, tensor.stride(-1))
    return Layout(shape, strides, tensor.dtype, layout_of(tensor).misalignment, ones, tuple(range(ones)))


def note(bind: Callable[..., object], *arguments: Any) -> None:
    """Keep a call for `replays`. Arguments are `Layout`s, `ROWS`, tensors of a fixed size, or else hashable."""
    with _lock:
        cache.remember((bind, *map(_kept, arguments)), None, _notes)


def replays(counts: list[int]) -> Iterator[tuple[Callable[..., object], list[Any]]]:
    """Each note's function, with its arguments for each count of rows."""
    with _lock:
        notes = list(_notes)
    for bind, *arguments in notes:
        for rows in counts:
            yield bind, [_restored(each, rows) for each in arguments]


def forget() -> None:
    with _lock:
        _notes.clear()


def _kept(argument: Any) -> Any:
    if isinstance(argument, Quantized):
        leaves, spec = _pytree.tree_flatten(argument)
        return _Whole(spec, tuple(map(_kept, leaves)))
    return layout_of(argument) if isinstance(argument, Tensor) else argument


def _restored(argument: Any, rows: int) -> Any:
    if isinstance(argument, _Whole):
        return _pytree.tree_unflatten([_restored(each, rows) for each in argument.leaves], argument.spec)
    return argument.at(rows) if isinstance(argument, Layout) else rows if argument is ROWS else argument
