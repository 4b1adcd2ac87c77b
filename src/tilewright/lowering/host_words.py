"""What a grouped call knows only on the host: sizes given as Python integers, and where the matrices of a list lie.

Its place in the uploaded vector is settled once for each form, and the vector is filled on each call.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch

from tilewright.lowering.grouped_call import GroupedCall
from tilewright.lowering.grouped_forms import Layout
from tilewright.lowering.views import Members
from tilewright.runtime.launch import Buffer, Pointer, TensorList

_WORD_BYTES = 8


class Part(NamedTuple):
    """Some columns of a matrix: all, or its gates, or its ups."""

    first: int
    step: int
    cols: int


class HostWords:
    def __init__(self) -> None:
        self.count = 0
        self._writers: list[Callable[[GroupedCall], Sequence[int]]] = []
        self._starts: Pointer | None = None

    def values(self, call: GroupedCall) -> list[int]:
        return [value for writer in self._writers for value in writer(call)]

    def starts(self, groups: int) -> Pointer:
        """Where each group begins, then where the last one ends."""
        self._starts = self._starts or self._add(groups + 1, _starts)
        return self._starts

    def counts(self, groups: int) -> Pointer:
        return self._add(groups, lambda call: _on_host(call.bounds))

    def weight_indices(self, groups: int) -> Pointer:
        return self._add(groups, lambda call: _on_host(call.weight_indices))

    def members(self, buffer: Buffer, layout: Layout, ragged: int | None, part: Part, grain: int) -> Members:
        """Distances count `grain` elements, and lead to where index 0 of a ragged matrix would lie."""
        size = layout.dtype.itemsize

        def members_of(call: GroupedCall) -> Any:
            return call.matrices[buffer]

        def strides_of(call: GroupedCall) -> list[tuple[int, ...]]:
            if layout.regular:
                return [layout.strides] * layout.number
            return [(0, *member.stride())[-2:] for member in members_of(call)]

        def distances(call: GroupedCall) -> list[int]:
            members = members_of(call)
            anchor = TensorList(members).data_ptr()
            starts = [0] * layout.number if ragged is None else _starts(call)
            return [
                ((member.data_ptr() - anchor) // size - start * strides[ragged or 0] + part.first * strides[1]) // grain
                for member, start, strides in zip(members, starts, strides_of(call), strict=False)
            ]

        found = self._add(layout.number, distances)
        starts = None if ragged is None else self.starts(layout.number)
        if layout.regular:
            return Members(found, None, None, starts)
        row_strides = self._add(layout.number, lambda call: [strides[0] for strides in strides_of(call)])
        col_strides = self._add(layout.number, lambda call: [strides[1] * part.step for strides in strides_of(call)])
        return Members(found, row_strides, col_strides, starts)

    def _add(self, count: int, writer: Callable[[GroupedCall], Sequence[int]]) -> Pointer:
        pointer = Pointer(Buffer.HOST_WORDS, self.count * _WORD_BYTES, torch.int64, _WORD_BYTES)
        self.count += count
        self._writers.append(writer)
        return pointer


def _starts(call: GroupedCall) -> list[int]:
    bounds = _on_host(call.bounds)
    return [0, *(bounds if call.cumulative else accumulate(bounds))]


def _on_host(indices: Any) -> Sequence[int]:
    assert isinstance(indices, Sequence)
    return indices
