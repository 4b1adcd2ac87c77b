"""The backward pass of a product, written in terms of products, so that it can itself be differentiated.

The epilogue's gradient comes first, and is the same for all. Then each kind of call has its two dual products.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.ops import repeats
from tilewright.ops.auxiliary import Passes, passes_for_backward
from tilewright.ops.group_gradients import sort_by_weight
from tilewright.ops.group_layouts import listed_pieces, split, whole_shape
from tilewright.ops.repeats import Multiply
from tilewright.runtime.budgets import least
from tilewright.spec.call import (
    Call,
    Epilogue,
    Grouping,
    GroupLayout,
    Operand,
    Tensors,
    first,
    flatten,
    members,
    pack,
    transposed,
    unflatten,
)
from tilewright.spec.plan import Grid, Plan, Request
from tilewright.spec.problem import Gated
from tilewright.spec.quantized import Quantized

_TRANSPOSED: dict[Any, GroupLayout] = {"rows": "columns", "columns": "rows", "depth": "depth", "slabs": "slabs"}
_ALIGNED_WIDTH = 8
"""One row of ones would do for a bias, but TMA could not address it, and its stride would change with M."""


class TensorMeta(NamedTuple):
    """What a gradient must look like. It outlives the tensor, which the backward pass may not need."""

    shape: Sequence[int]
    """As one tensor, even for a list."""
    dtype: torch.dtype
    column_major: bool = False

    def turned(self) -> TensorMeta:
        return TensorMeta((*self.shape[:-2], self.shape[-1], self.shape[-2]), self.dtype, not self.column_major)


class ForwardCall(NamedTuple):
    """The forward call, less its tensors."""

    metas: tuple[TensorMeta | None, ...]
    """Of `a`, `b`, `bias` and `c`, those that need a gradient."""
    codes: Sequence[int]
    """By which `unflatten` tells the members of those four apart."""
    has_lists: bool
    needed: Sequence[bool]
    """Which of those members need a gradient."""
    transposed: bool
    epilogue: Epilogue
    request: Request
    """That of the backward products."""
    grouping: Grouping | None
    pieces: Sequence[int] | None = None
    weights: int = 0


def describe(call: Call, needed: Sequence[bool], request: Request) -> ForwardCall:
    """`needed` has a flag for each member of `a`, `b`, `bias` and `c`, and `request` is that of the forward product."""
    tensors, grouping = call.matrices, call.grouping
    codes, layout = flatten(tensors[:4])[1], grouping and grouping.layout
    metas = tuple(
        [
            _meta(name, given, layout) if any(members(flags)) else None
            for name, given, flags in zip(Tensors._fields, tensors, unflatten(needed, codes), strict=False)
        ]
    )
    if isinstance(call.b.values, Quantized) and metas[0] is not None:  # a product by columns would make it `a`
        metas = (metas[0]._replace(column_major=False), *metas[1:])
    _, activation, _, alpha, beta, _ = call.epilogue
    epilogue, has_lists = Epilogue(None, activation, None, alpha, beta), max(codes) > 0
    described = (metas, codes, has_lists, list(needed), call.b.transposed, epilogue, inherited(request))
    if grouping is None or not layout:
        return ForwardCall(*described, None)
    bounds, indices = (None if each is None or isinstance(each, Tensor) else list(each) for each in grouping.vectors)
    on_host = Grouping(bounds, grouping.cumulative, indices, layout)
    listed, stack = listed_pieces(tensors, layout), "a" if layout == "columns" else "b"
    weights = whole_shape(stack, getattr(tensors, stack), layout)[0]
    return ForwardCall(*described, on_host, listed[0][1] if listed else None, weights)


def tensors_to_save(
    forward: ForwardCall, a: Any, b: Any, bias: Any, preact: Tensor | None, bounds: Any = None, indices: Any = None
) -> Sequence[Any]:
    """The same six, or None for each that the backward pass does not need, or that `forward` holds."""
    if (on_host := forward.grouping) is not None:
        bounds, indices = (
            bounds if on_host.bounds is None else None,
            indices if on_host.weight_indices is None else None,
        )
    if forward.epilogue.activation is not None:
        return a, b, bias, preact, bounds, indices
    return forward.metas[1] and a, forward.metas[0] and b, None, None, bounds, indices


def backward(
    multiply: Multiply, forward: ForwardCall, saved: Sequence[Any], needed: Sequence[bool], grad: Tensor
) -> list[Tensor | None]:
    """A gradient or None for each member of `a`, `b`, `bias` and `c`. `needed` has a flag for each."""
    (a, b, bias, preact, bounds, indices), (_, activation, _, alpha, beta, _) = saved, forward.epilogue
    grouping, request, (of_a, of_b, of_bias, of_c) = forward.grouping, forward.request, forward.metas
    if needed != forward.needed:
        pairs = zip(forward.metas, unflatten(needed, forward.codes), strict=True)
        of_a, of_b, of_bias, of_c = [meta if any(members(flags)) else None for meta, flags in pairs]
    if grouping is not None:
        on_host, cumulative, host_indices, layout, _ = grouping
        bounds, indices = on_host if bounds is None else bounds, host_indices if indices is None else indices
        grouping = pack(Grouping, (bounds, cumulative, indices, layout, True))
    grad_c = of_c and addend_gradient(passes_for_backward(grad, request), grad, beta, of_c)

    grad_bias = None
    if activation is not None and (of_a or of_b or of_bias):
        # The saved pre-activation has no history, so a second derivative needs it computed again.
        if preact is None or torch.is_grad_enabled():
            linear = Epilogue(bias, None, None, alpha, 1.0, preact_dtype(first(a).dtype, grad.dtype))
            preact = multiply(Call(Operand(a), Operand(b, None, forward.transposed), linear, request, grouping))
        bias_dtype = of_bias.dtype if of_bias and grouping is None else None
        passes = passes_for_backward(grad, request, fuses=isinstance(activation, Gated) or bias_dtype is not None)
        if grouping is not None and grouping.layout == "columns":
            grad = passes.preact_gradient(grad.mT, preact.mT, activation).mT
        else:
            grad, _, grad_bias = passes.differentiate(grad, preact, activation, False, bias_dtype)
    elif of_bias and grouping is None:
        grad_bias = sum_to(passes_for_backward(grad, request), grad, of_bias)

    repeat = repeats.NEVER
    if alpha == 1 and indices is None and not torch.is_grad_enabled():
        options = (request, forward.transposed, of_a, of_b, grouping and (cumulative, layout, of_bias))
        repeat = repeats.find(options, grad, a, b, bounds)
    if repeat.run is not None:
        grads = repeat.run(grad, a, b, bounds)
    else:
        products = functools.partial(_products, forward, grouping, a, b, grad, of_a, of_b, of_bias)
        grads = repeats.learn_gradients(repeat, (grad, a, b, bounds), products, multiply)
    if grouping is None:
        grads = (*grads, grad_bias)
    if forward.has_lists:
        return _by_member(forward, unflatten(needed, forward.codes), (*grads, grad_c))
    return list(itertools.compress((*grads, grad_c), forward.codes))


def _products(
    forward: ForwardCall,
    grouping: Grouping | None,
    a: Any,
    b: Any,
    grad: Tensor,
    of_a: TensorMeta | None,
    of_b: TensorMeta | None,
    of_bias: TensorMeta | None,
    multiply: Multiply,
) -> repeats.Gradients:
    """The gradients of `a` and `b`; and under groups that of the bias, which takes a product too.

    With an alpha of 1 it must change no product's result in place, as a repeat would leave that out.
    """
    how = (multiply, passes_for_backward(grad, forward.request), forward.epilogue.alpha, forward.request)
    if grouping is None:
        return DenseProducts(*how).of(a, b, forward.transposed, grad, of_a, of_b)
    return _GroupedProducts(*how, grouping, forward.weights).of(a, b, grad, of_a, of_b, of_bias)


def preact_dtype(operands: torch.dtype, result: torch.dtype) -> torch.dtype:
    """The dtype in which the activation's argument is kept for the backward pass."""
    return operands if operands == result else torch.float32


def inherited(request: Request) -> Request:
    """The request of the backward products.

    A plan or a grid was made for the forward shape. Only the one's backend and the other's count of CTAs carry over.
    """
    schedule = request.schedule
    if isinstance(schedule, Plan):
        return request._replace(schedule="auto", backend=schedule.backend)
    if isinstance(schedule, Grid):
        return request._replace(schedule="auto", sms=least(request.sms, schedule.ctas))
    return request


def is_column_major(matrix: Tensor) -> bool:
    return bool(matrix.stride(-2) == 1 and matrix.stride(-1) != 1)


def meta_of(tensor: Tensor) -> TensorMeta:
    return TensorMeta(tensor.shape, tensor.dtype, tensor.dim() > 1 and is_column_major(tensor))


def addend_gradient(passes: Passes, grad: Tensor, beta: float, meta: TensorMeta) -> Tensor:
    return passes.full(grad, meta.shape, meta.dtype, 0.0) if beta == 0 else sum_to(passes, grad, meta, beta)


def sum_to(passes: Passes, grad: Tensor, meta: TensorMeta, scale: float = 1.0) -> Tensor:
    """The gradient of a tensor that was broadcast."""
    spare = grad.dim() - len(meta.shape)
    dims = [dim for dim in range(grad.dim()) if dim < spare or (meta.shape[dim - spare] == 1 and grad.shape[dim] != 1)]
    total = passes.sum(grad, dims, meta.dtype, scale)
    return total.reshape(meta.shape) if dims else total


class DenseProducts(NamedTuple):
    """The two products of a dense call's backward pass."""

    multiply: Multiply
    passes: Passes
    alpha: float
    request: Request

    def of(
        self, a: Any, b: Any, is_transposed: bool, grad: Tensor, of_a: TensorMeta | None, of_b: TensorMeta | None
    ) -> tuple[Tensor | None, Tensor | None]:
        """The gradients of `a` and `b`. With `is_transposed`, the product was `a @ b.mT`."""
        grad_a = grad_b = None
        if of_a is not None:
            grad = self.passes.cast(grad, of_a.dtype)
            # The strides of a single row say nothing, so a batch-invariant gradient must not depend on them.
            by_column = of_a.column_major and not self.request.batch_invariant
            if b.dim() == 2 and not by_column:  # torch folds a batch into the rows only beside a plain matrix
                grad_a = self._product(grad, b, not is_transposed)
            else:
                grad_a = self._contract(grad.mT, b if is_transposed else b.mT, of_a.shape, by_column)
        if of_b is not None:
            grad = self.passes.cast(grad, of_b.dtype)
            left, right = (grad, a) if is_transposed else (a, grad)
            grad_b = self._contract(left, right, of_b.shape, of_b.column_major)
        return grad_a, grad_b

    def _product(self, left: Tensor, right: Tensor, is_transposed: bool = False) -> Tensor:
        return self.multiply(_bare_call(left, right, is_transposed, self.alpha, None, self.request, None))

    def _contract(self, left: Tensor, right: Tensor, shape: Sequence[int], by_column: bool) -> Tensor:
        """`alpha * (left.mT @ right)`, summed over the batch dimensions along which the operand was broadcast.

        Those dimensions join K, so the sum is one product that is rounded once.
        """
        rank = max(left.dim(), right.dim())
        if rank > 2:
            batch = (1,) * (rank - len(shape)) + tuple(shape[:-2])
            summed = [dim for dim, size in enumerate(batch) if size == 1]
            kept = [dim for dim in range(rank - 2) if dim not in summed]
            left, right = (
                self.passes.flatten(each[(None,) * (rank - each.dim())].permute(*kept, *summed, -2, -1), len(kept), -2)
                for each in (left, right)
            )
        product = self._product(right.mT, left).mT if by_column else self._product(left.mT, right)
        return product.reshape(shape) if rank > 2 else product


class _GroupedProducts(NamedTuple):
    """The products of a grouped call's backward pass."""

    multiply: Multiply
    passes: Passes
    alpha: float
    request: Request
    grouping: Grouping
    weights: int

    def of(self, a: Any, b: Any, grad: Tensor, of_a: Any, of_b: Any, of_bias: Any) -> tuple[Tensor | None, ...]:
        """The gradients of `a`, `b` and `bias`, each as one tensor."""
        if self.grouping.layout == "depth":
            return self._of_depth(a, b, grad, of_a, of_b, of_bias)
        if self.grouping.layout != "columns":
            return self._of_rows(self.grouping.layout, a, b, grad, of_a, of_b, of_bias)
        turned = (transposed(b), transposed(a), grad.mT, of_b and of_b.turned(), of_a and of_a.turned(), of_bias)
        grad_b, grad_a, grad_bias = self._of_rows("rows", *turned)
        return transposed(grad_a), transposed(grad_b), grad_bias

    def _of_depth(self, a: Any, b: Any, grad: Tensor, of_a: Any, of_b: Any, of_bias: Any) -> tuple[Tensor | None, ...]:
        grad_a = grad_b = None
        grad_bias = of_bias and self._sum_rows(grad, of_bias)
        if of_a is not None:
            grad = self.passes.cast(grad, of_a.dtype)
            grad_a = self._product("columns", grad, transposed(b), self.grouping, of_a.column_major)
        if of_b is not None:
            grad = self.passes.cast(grad, of_b.dtype)
            grad_b = self._product("rows", transposed(a), grad, self.grouping, of_b.column_major)
        return grad_a, grad_b, grad_bias

    def _of_rows(
        self, layout: Any, a: Any, b: Any, grad: Tensor, of_a: Any, of_b: Any, of_bias: Any
    ) -> tuple[Tensor | None, ...]:
        """For ragged rows and for slabs."""
        grouping, grad_a, grad_b, grad_bias = self.grouping, None, None, None
        all_rows_count = grouping.bounds is None and grouping.weight_indices is None
        if of_a is not None:
            # Masks and indices apply to rows, so such slabs cannot be transposed. And the strides of a single row
            # say nothing, so a batch-invariant gradient must not depend on them.
            flip = of_a.column_major and (layout == "rows" or all_rows_count) and not self.request.batch_invariant
            grad_a = self._product(layout, self.passes.cast(grad, of_a.dtype), transposed(b), grouping, flip)
        if of_b is None and of_bias is None:
            return grad_a, None, None

        if not all_rows_count and (layout == "slabs" or grouping.weight_indices is not None):
            a, grad, grouping = sort_by_weight(self.passes, None if of_b is None else a, grad, grouping, self.weights)
        if of_bias is not None:
            grad_bias = self._sum_rows(grad, of_bias) if all_rows_count else self._sum_groups(grad, grouping, of_bias)
        if of_b is not None:
            layout, grad = "slabs" if all_rows_count else "depth", self.passes.cast(grad, of_b.dtype)
            grad_b = self._product(layout, transposed(a), grad, grouping, of_b.column_major)
        return grad_a, grad_b, grad_bias

    def _product(self, layout: GroupLayout, left: Any, right: Any, grouping: Grouping, by_column: bool) -> Tensor:
        if by_column:
            return self._product(_TRANSPOSED[layout], transposed(right), transposed(left), grouping, False).mT
        return self._run(left, right, self.alpha, None, grouping, layout)

    def _run(self, left: Any, right: Any, alpha: float, dtype: Any, grouping: Grouping, layout: GroupLayout) -> Tensor:
        grouping = pack(Grouping, (*grouping[:3], layout, True))
        return self.multiply(_bare_call(left, right, False, alpha, dtype, self.request, grouping))

    def _sum_groups(self, grad: Tensor, grouping: Grouping, of_bias: TensorMeta) -> Tensor:
        """A product with ones sums each group's rows, and reads no others."""
        ones = self.passes.full(grad, (grad.shape[0], _ALIGNED_WIDTH), grad.dtype, 1.0).mT
        sums = self._run(ones, grad, 1.0, torch.float32, grouping, "depth")[:, 0]
        return self.passes.contiguous(sum_to(self.passes, sums, of_bias))

    def _sum_rows(self, grad: Tensor, of_bias: TensorMeta) -> Tensor:
        shape = (*of_bias.shape[:-1], 1, of_bias.shape[-1])
        return sum_to(self.passes, grad, TensorMeta(shape, of_bias.dtype)).squeeze(-2)


def _bare_call(a: Any, b: Any, is_transposed: bool, alpha: float, dtype: Any, request: Request, grouping: Any) -> Call:
    """A product with no scales, addends, activation or outputs."""
    operands = pack(Operand, (a, None, False)), pack(Operand, (b, None, is_transposed))
    epilogue = pack(Epilogue, (None, None, None, alpha, 1.0, dtype))
    return pack(Call, (*operands, epilogue, request, grouping, None, None, False, None))


def _meta(name: str, given: Any, layout: Any) -> TensorMeta:
    if isinstance(given, Tensor):
        return meta_of(given)
    # A member with one row or column, or none, does not show the layout of its list.
    column_major = name in ("a", "b") and any(is_column_major(member) for member in given)
    return TensorMeta(whole_shape(name, given, layout), given[0].dtype, column_major)


def _by_member(forward: ForwardCall, flags: list[Any], wholes: Sequence[Tensor | None]) -> list[Tensor | None]:
    assert forward.grouping and forward.grouping.layout
    grads: list[Tensor | None] = []
    for name, whole, wanted in zip(Tensors._fields, wholes, flags, strict=False):
        if whole is None:
            grads += [None] * len(members(wanted))
        elif isinstance(wanted, list):
            parts = split(whole, name, forward.grouping.layout, forward.pieces)
            grads += [part if flag else None for part, flag in zip(parts, wanted, strict=True)]
        else:
            grads.append(whole)
    return grads
