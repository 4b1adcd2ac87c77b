"""`Call`: one value for all that a product is given, whether it is dense, grouped or joined to a collective.

Each public function builds one. The checks, the cache, the operators and the backward pass all take it whole, so a new
argument is added here, and to those of them that it concerns.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from tilewright.spec.plan import Request
from tilewright.spec.problem import Collective, Gated
from tilewright.spec.quantized import Quantized, tensors_of
from tilewright.spec.scaling import Scales

Matrices = Tensor | Sequence[Tensor]
"""One tensor, or its parts at separate addresses: the members of a stack, or the pieces of a matrix that groups cut."""
Indices = Tensor | Sequence[int]
"""A vector of int32 or int64, or Python integers."""
GroupLayout = Literal["rows", "depth", "columns", "slabs"]
"""What the groups share out: M, K or N; or nothing, as each has a matrix of its own."""

_ABSENT, _SINGLE = 0, -1


class Operand(NamedTuple):
    """The values of `a` or `b`, and the format in which they are stored."""

    values: Any
    """Beside a 16-bit `a`, a quantised `b` stays a whole `Quantized`."""
    scale: Any = None
    """For 8-bit values. It lies as the operand does, and its shape says what shares a scale."""
    transposed: bool = False
    """The operand is `values.mT`, as a linear layer's weight is. That view costs time, and would outlive its base."""


class Epilogue(NamedTuple):
    """What turns a product into the result: `activation(alpha * product + bias) + beta * c`, in `dtype`."""

    bias: Any = None
    activation: str | Gated | None = None
    c: Any = None
    alpha: float = 1.0
    beta: float = 1.0
    dtype: torch.dtype | None = None


class Grouping(NamedTuple):
    """Where a grouped product's groups lie. The values are not yet checked."""

    bounds: Indices | None = None
    cumulative: bool = False
    """`bounds` holds where each group ends, and not how long it is."""
    weight_indices: Indices | None = None
    layout: GroupLayout | None = None
    """None until the checks have found it. It is then kept, as lists of equal matrices may fit several."""
    zero_spare: bool = True
    """Whether rows in no group are written."""

    @property
    def vectors(self) -> tuple[Indices | None, Indices | None]:
        return self.bounds, self.weight_indices

    @property
    def bounds_name(self) -> str:
        return "offs" if self.cumulative else "sizes"


class Communication(NamedTuple):
    """The collective that goes with a product."""

    collective: Collective
    method: str = "auto"
    dim: int = 0
    """The dimension of `a` that the ranks share out."""
    gathered_size: int | None = None
    return_gathered: bool = False


class Tensors(NamedTuple):
    """A call's matrices, by the names of their arguments."""

    a: Any
    b: Any
    bias: Any = None
    c: Any = None
    out: Any = None
    preact_out: Any = None


class Call(NamedTuple):
    """A product, as its caller gave it. With a `grouping`, any matrix may be a list."""

    a: Operand
    b: Operand
    epilogue: Epilogue = Epilogue()
    request: Request = Request()
    grouping: Grouping | None = None
    out: Any = None
    preact_out: Any = None
    fast_accum: bool = False
    communication: Communication | None = None

    @property
    def matrices(self) -> Tensors:
        a, b, epilogue, _, _, out, preact_out, _, _ = self
        return pack(Tensors, (a[0], b[0], epilogue[0], epilogue[2], out, preact_out))

    @property
    def scales(self) -> Scales:
        return Scales(self.a.scale, self.b.scale, self.fast_accum)

    @property
    def tensors(self) -> Sequence[Any]:
        """All that the call reads or writes, with or without Nones."""
        (a, scale_a, _), (b, scale_b, _), (bias, _, c, _, _, _), _, grouping, out, preact_out, _, _ = self
        given: Any = (a, b, bias, c, out, preact_out, scale_a, scale_b)
        if type(b) is Quantized:
            given = (a, *given[2:], *tensors_of(b))
        if grouping is None:
            return given
        tensors: list[Any] = []
        for each in given:
            if each is not None:
                tensors += each if isinstance(each, (list, tuple)) else (each,)
        for each in (grouping[0], grouping[2]):
            if isinstance(each, Tensor):
                tensors.append(each)
        return tensors

    def with_matrices(self, a: Any, b: Any, bias: Any, c: Any, out: Any, preact_out: Any) -> Call:
        operands = Operand(a, *self.a[1:]), Operand(b, *self.b[1:])
        epilogue = Epilogue(bias, self.epilogue.activation, c, *self.epilogue[3:])
        return Call(*operands, epilogue, self.request, self.grouping, out, preact_out, *self[7:])

    def with_outputs(self, out: Any, preact_out: Any) -> Call:
        return Call(*self[:5], out, preact_out, *self[7:])

    def oriented(self) -> Call:
        """The same call, in which `b.values` is the operand itself."""
        if not self.b.transposed:
            return self
        return Call(self.a, Operand(self.b.values.mT, self.b.scale), *self[2:])


pack: Any = tuple.__new__
"""`pack(Call, fields)` is `Call(*fields)` in half the time, for the paths that every call takes."""


def is_listed(argument: object) -> bool:
    return isinstance(argument, (list, tuple))


def members(argument: Any) -> Sequence[Any]:
    return () if argument is None else argument if isinstance(argument, (list, tuple)) else (argument,)


def first(argument: Any) -> Any:
    """A tensor with the argument's dtype and device, or None."""
    return argument[0] if isinstance(argument, (list, tuple)) else argument


def transposed(matrices: Any) -> Any:
    if matrices is None:
        return None
    return [matrix.mT for matrix in matrices] if is_listed(matrices) else matrices.mT


def flatten(arguments: Sequence[Any]) -> tuple[list[Tensor], list[int]]:
    """Tensors, lists of them and Nones as one list, and the codes by which `unflatten` restores them."""
    tensors = [tensor for argument in arguments for tensor in members(argument)]
    return tensors, [_ABSENT if each is None else len(each) if is_listed(each) else _SINGLE for each in arguments]


def unflatten(tensors: Sequence[Any], codes: Sequence[int]) -> list[Any]:
    arguments: list[Any] = []
    start = 0
    for code in codes:
        if code == _ABSENT:
            arguments.append(None)
        else:
            arguments.append(tensors[start] if code == _SINGLE else list(tensors[start : start + code]))
            start += abs(code)
    return arguments
