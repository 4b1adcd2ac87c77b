"""The backward pass of `grouped_matmul`, written in terms of it, so that it can itself be differentiated."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.lowering.grouped_call import Matrices
from tilewright.ops import gradients as dense
from tilewright.ops.checks import Options
from tilewright.ops.grouped.arguments import Form, Grouping, Tensors, first, flatten, members, transposed, unflatten
from tilewright.ops.grouped.forms import listed_pieces, split, whole_shape
from tilewright.ops.grouped.sorting import sort_by_weight
from tilewright.ops.passes.choice import Passes, passes_for_backward

Multiply = Callable[[Tensors, Grouping, Form, float, Options], Tensor]
"""A differentiable grouped product, called with the inputs, their grouping and form, `alpha` and the options."""

_TRANSPOSED: dict[Form, Form] = {"rows": "columns", "columns": "rows", "depth": "depth", "slabs": "slabs"}
_ALIGNED_WIDTH = 8
"""One row of ones would do for a bias, but TMA could not address it, and its stride would change with M."""


class Input(NamedTuple):
    """What the gradient of an input must look like. It outlives the tensors, which the backward pass may not need."""

    whole: dense.Form
    """As one tensor, even for a list."""
    column_major: bool


class Call(NamedTuple):
    """The forward call, less its tensors."""

    form: Form
    wanted: tuple[Input | None, ...]
    """Of `a`, `b`, `bias` and `c`, those that need a gradient."""
    codes: Sequence[int]
    needed: Sequence[bool]
    """For each member of each input."""
    pieces: Sequence[int] | None
    weights: int
    alpha: float
    beta: float
    options: Options
    """With a resolved activation."""


def describe(
    tensors: Tensors,
    alpha: float,
    beta: float,
    options: Options,
    form: Form,
    needed: Sequence[bool],
) -> Call:
    codes = flatten(tensors[:4])[1]
    wanted = tuple(
        _describe_input(name, argument, form) if any(members(flags)) else None
        for name, argument, flags in zip(Tensors._fields, tensors, unflatten(needed, codes), strict=False)
    )
    listed = listed_pieces(tensors, form)
    stack = "a" if form == "columns" else "b"
    weights = whole_shape(stack, getattr(tensors, stack), form)[0]
    return Call(form, wanted, codes, needed, listed[0][1] if listed else None, weights, alpha, beta, options)


def to_save(call: Call, tensors: Tensors, preact: Tensor | None) -> tuple[Matrices | None, ...]:
    """Of `a`, `b`, `bias` and the pre-activation, those that `backward` reads."""
    if call.options.activation is not None:
        return tensors.a, tensors.b, tensors.bias, preact
    return tensors.a if call.wanted[1] else None, tensors.b if call.wanted[0] else None, None, None


def backward(multiply: Multiply, call: Call, saved: Sequence[Any], grouping: Grouping, grad: Tensor) -> list[Any]:
    """A gradient or None for each member of `a`, `b`, `bias` and `c`."""
    a, b, bias, preact = saved
    of_a, of_b, of_bias, of_c = call.wanted
    options = dense.inherited(call.options)
    passes = passes_for_backward(grad, options)
    grad_c = None if of_c is None else dense.addend_gradient(passes, grad, call.beta, of_c.whole)

    activation = call.options.activation
    if activation is not None and any(call.wanted[:3]):
        # The saved pre-activation has no history, so a second derivative needs it computed again.
        if preact is None or torch.is_grad_enabled():
            kept = options._replace(out_dtype=dense.preact_dtype(first(a).dtype, grad.dtype))
            preact = multiply(Tensors(a, b, bias), grouping, call.form, call.alpha, kept)
        if call.form == "columns":
            grad = passes.preact_gradient(grad.mT, preact.mT, activation).mT
        else:
            grad = passes.preact_gradient(grad, preact, activation)

    products = _Products(multiply, passes, grouping, call.weights, call.alpha, options)
    if call.form == "depth":
        grad_a, grad_b, grad_bias = products.of_depth(a, b, grad, of_a, of_b, of_bias)
    elif call.form == "columns":
        flipped = (transposed(b), transposed(a), grad.mT, _flipped(of_b), _flipped(of_a), of_bias)
        grad_b, grad_a, grad_bias = products.of_rows("rows", *flipped)
        grad_a, grad_b = transposed(grad_a), transposed(grad_b)
    else:
        grad_a, grad_b, grad_bias = products.of_rows(call.form, a, b, grad, of_a, of_b, of_bias)
    return _by_member(call, (grad_a, grad_b, grad_bias, grad_c))


class _Products(NamedTuple):
    """The backward products of one call. Each method returns the gradients of `a`, `b` and `bias`, whole."""

    multiply: Multiply
    passes: Passes
    grouping: Grouping
    weights: int
    alpha: float
    options: Options

    def of_depth(
        self, a: Any, b: Any, grad: Tensor, of_a: Input | None, of_b: Input | None, of_bias: Input | None
    ) -> tuple[Tensor | None, ...]:
        grad_a = grad_b = grad_bias = None
        if of_bias is not None:
            grad_bias = _sum_rows(self.passes, grad, of_bias)
        if of_a is not None:
            grad = self._cast(grad, of_a)
            grad_a = self._product("columns", grad, transposed(b), self.grouping, of_a.column_major)
        if of_b is not None:
            grad_b = self._product("rows", transposed(a), self._cast(grad, of_b), self.grouping, of_b.column_major)
        return grad_a, grad_b, grad_bias

    def of_rows(
        self, form: Form, a: Any, b: Any, grad: Tensor, of_a: Input | None, of_b: Input | None, of_bias: Input | None
    ) -> tuple[Tensor | None, ...]:
        """For ragged rows and for slabs."""
        grouping, grad_a, grad_b, grad_bias = self.grouping, None, None, None
        all_rows_count = grouping.bounds is None and grouping.weight_indices is None
        if of_a is not None:
            # Masks and indices apply to rows, so such slabs cannot be transposed. And the strides of a single row
            # say nothing, so a batch-invariant gradient must not depend on them.
            flip = of_a.column_major and (form == "rows" or all_rows_count) and not self.options.batch_invariant
            grad_a = self._product(form, self._cast(grad, of_a), transposed(b), grouping, flip)
        if of_b is None and of_bias is None:
            return grad_a, None, None

        if not all_rows_count and (form == "slabs" or grouping.weight_indices is not None):
            a, grad, grouping = sort_by_weight(self.passes, None if of_b is None else a, grad, grouping, self.weights)
        if of_bias is not None:
            grad_bias = (
                _sum_rows(self.passes, grad, of_bias) if all_rows_count else self._sum_groups(grad, grouping, of_bias)
            )
        if of_b is not None:
            form = "slabs" if all_rows_count else "depth"
            grad_b = self._product(form, transposed(a), self._cast(grad, of_b), grouping, of_b.column_major)
        return grad_a, grad_b, grad_bias

    def _cast(self, grad: Tensor, operand: Input) -> Tensor:
        return self.passes.cast(grad, operand.whole.dtype)

    def _product(self, form: Form, left: Matrices, right: Matrices, grouping: Grouping, column_major: bool) -> Tensor:
        if column_major:
            return self._product(_TRANSPOSED[form], transposed(right), transposed(left), grouping, False).mT
        return self.multiply(Tensors(left, right), grouping, form, self.alpha, self.options)

    def _sum_groups(self, grad: Tensor, grouping: Grouping, of_bias: Input) -> Tensor:
        """A product with ones sums each group's rows, and reads no others."""
        options = self.options._replace(out_dtype=torch.float32)
        ones = self.passes.full(grad, (grad.shape[0], _ALIGNED_WIDTH), grad.dtype, 1.0).mT
        sums = self.multiply(Tensors(ones, grad), grouping, "depth", 1.0, options)[:, 0]
        return self.passes.contiguous(dense.sum_to(self.passes, sums, of_bias.whole))


def _describe_input(name: str, argument: Any, form: Form) -> Input:
    # A member with one row or column, or none, does not show the layout of its list.
    column_major = name in ("a", "b") and any(dense.is_column_major(member) for member in members(argument))
    return Input(dense.Form(whole_shape(name, argument, form), first(argument).dtype), column_major)


def _flipped(operand: Input | None) -> Input | None:
    return None if operand is None else operand._replace(column_major=not operand.column_major)


def _sum_rows(passes: Passes, grad: Tensor, of_bias: Input) -> Tensor:
    shape, dtype = of_bias.whole
    return dense.sum_to(passes, grad, dense.Form((*shape[:-1], 1, shape[-1]), dtype)).squeeze(-2)


def _by_member(call: Call, wholes: Sequence[Tensor | None]) -> list[Tensor | None]:
    grads: list[Tensor | None] = []
    for name, whole, flags in zip(Tensors._fields, wholes, unflatten(call.needed, call.codes), strict=False):
        if whole is None:
            grads += [None] * len(members(flags))
        elif isinstance(flags, list):
            parts = split(whole, name, call.form, call.pieces)
            grads += [part if flag else None for part, flag in zip(parts, flags, strict=True)]
        else:
            grads.append(whole)
    return grads
