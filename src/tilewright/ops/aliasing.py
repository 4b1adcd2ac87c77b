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
from tilewright.spec.call import Call, Tensors, is_listed, members
from tilewright.spec.quantized import TENSOR_FIELDS, Quantized, tensors_of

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


def check_outputs(call: Call) -> None:
    """Raise if an output cannot be written, or overlaps another tensor, but for `c` being exactly `out`."""
    a, b, bias, c, out, preact_out = call.matrices
    if isinstance(b, Quantized):
        for name, output in (("out", out), ("preact_out", preact_out)):
            if output is not None:
                check_apart(name, output, tensors_of(b)[1:], tuple(f"b.{field}" for field in TENSOR_FIELDS[1:]))
        b = b.values
    tensors = Tensors(a, b, bias, None if call.epilogue.beta == 0 else c, out, preact_out)
    if call.grouping is not None and any(map(is_listed, tensors)):
        _check_lists(tensors)
    else:
        check_aliasing(*tensors)
    for name, output in (("out", out), ("preact_out", preact_out)) if call.a.scale is not None else ():
        for member in members(output):
            check_apart(name, member, (call.a.scale, call.b.scale), ("scale_a", "scale_b"))


def _check_lists(tensors: Tensors) -> None:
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
