"""Whether an output of a grouped call shares memory with another of its tensors, of which lists hold thousands."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from torch import Tensor

from tilewright.ops.aliasing import check_aliasing, check_neighbours, check_writable
from tilewright.ops.grouped.arguments import Tensors, is_listed, members

_OUTPUTS = ("out", "preact_out")


class _Span(NamedTuple):
    """The addresses from a tensor's first element to its last."""

    start: int
    end: int
    name: str
    position: int | None
    """In its list."""
    tensor: Tensor

    @property
    def label(self) -> str:
        return self.name if self.position is None else f"{self.name}[{self.position}]"


def check_grouped_aliasing(tensors: Tensors) -> None:
    """Raise if an output overlaps another tensor, but for `c` being exactly `out`, member by member."""
    if not any(map(is_listed, tensors)):
        singles: Any = tensors
        check_aliasing(*singles)
        return
    # In order of address, a tensor can overlap only those that have begun and not yet ended.
    inputs: list[_Span] = []
    outputs: list[_Span] = []
    for span in sorted(_spans(tensors), key=lambda span: span.start):
        outputs = [other for other in outputs if other.end > span.start]
        for other in outputs:
            _check_pair(other, span)
        if span.name in _OUTPUTS:
            check_writable(span.label, span.tensor)
            inputs = [other for other in inputs if other.end > span.start]
            for other in inputs:
                _check_pair(span, other)
        (outputs if span.name in _OUTPUTS else inputs).append(span)


def _spans(tensors: Tensors) -> list[_Span]:
    spans = []
    for name, argument in zip(Tensors._fields, tensors, strict=True):
        if name == "c" and argument is tensors.out:
            continue
        listed = is_listed(argument)
        for position, tensor in enumerate(members(argument)):
            start, length = tensor.data_ptr(), _reach(tensor.shape, tensor.stride()) * tensor.element_size()
            if length > 0:
                spans.append(_Span(start, start + length, name, position if listed else None, tensor))
    return spans


@functools.lru_cache(maxsize=1024)
def _reach(sizes: tuple[int, ...], strides: tuple[int, ...]) -> int:
    return 0 if 0 in sizes else 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))


def _check_pair(output: _Span, other: _Span) -> None:
    may_coincide = (output.name, other.name) == ("out", "c") and output.position == other.position
    check_neighbours(output.label, output.tensor, other.label, other.tensor, may_coincide)
