"""The arguments of a grouped product, of which any matrix may be a list."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from torch import Tensor

from tilewright.lowering.grouped_call import Indices, Matrices
from tilewright.spec.quantized import Quantized

Operand = Matrices | Quantized | Sequence[Quantized]
Form = Literal["rows", "depth", "columns", "slabs"]
"""What the groups share out: M, K or N; or nothing, as each has a matrix of its own."""

GROUPING_SCHEMA = "Tensor? bounds, SymInt[]? host_bounds, bool cumulative, Tensor? indices, SymInt[]? host_indices"
_ABSENT, _SINGLE = 0, -1


class Tensors(NamedTuple):
    a: Matrices
    b: Matrices
    bias: Matrices | None = None
    c: Matrices | None = None
    out: Matrices | None = None
    preact_out: Matrices | None = None


class Grouping(NamedTuple):
    """As in a `GroupedCall`, but a tensor may also lie on the CPU, and the values are not yet checked."""

    bounds: Indices | None = None
    cumulative: bool = False
    weight_indices: Indices | None = None

    @property
    def bounds_name(self) -> str:
        return "offs" if self.cumulative else "sizes"

    @property
    def tensors(self) -> list[Tensor]:
        return [each for each in (self.bounds, self.weight_indices) if isinstance(each, Tensor)]


def is_listed(argument: object) -> bool:
    return isinstance(argument, (list, tuple))


def members(argument: Any) -> Sequence[Any]:
    return () if argument is None else argument if is_listed(argument) else (argument,)


def first(argument: Any) -> Any:
    """A tensor with the argument's dtype and device, or None."""
    return argument[0] if is_listed(argument) else argument


def transposed(matrices: Any) -> Any:
    if matrices is None:
        return None
    return matrices.mT if isinstance(matrices, Tensor) else [matrix.mT for matrix in matrices]


def flatten(arguments: Sequence[Any]) -> tuple[list[Tensor], list[int]]:
    """Tensors, lists of them and Nones as one list, and the codes by which `unflatten` restores them."""
    tensors = [tensor for argument in arguments for tensor in members(argument)]
    return tensors, [_ABSENT if each is None else len(each) if is_listed(each) else _SINGLE for each in arguments]


def unflatten(tensors: Sequence[Any], codes: Sequence[int]) -> list[Any]:
    arguments, start = [], 0
    for code in codes:
        end = start + abs(code)
        arguments.append(None if code == _ABSENT else tensors[start] if code == _SINGLE else list(tensors[start:end]))
        start = end
    return arguments


def encode_grouping(grouping: Grouping) -> tuple[Any, ...]:
    """The operator arguments that `GROUPING_SCHEMA` declares."""
    bounds, cumulative, indices = grouping
    return *_tensor_or_integers(bounds), cumulative, *_tensor_or_integers(indices)


def decode_grouping(
    bounds: Tensor | None, host_bounds: Any, cumulative: bool, indices: Tensor | None, host_indices: Any
) -> Grouping:
    return Grouping(host_bounds if bounds is None else bounds, cumulative, host_indices if indices is None else indices)


def _tensor_or_integers(indices: Indices | None) -> tuple[Tensor | None, Sequence[int] | None]:
    return (indices, None) if isinstance(indices, Tensor) else (None, indices)
