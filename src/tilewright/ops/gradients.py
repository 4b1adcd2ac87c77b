"""The backward pass of `matmul`, written in terms of `matmul`, so that it can itself be differentiated."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tilewright.ops.checks import Options
from tilewright.ops.passes.choice import Passes, passes_for_backward
from tilewright.runtime.budgets import least
from tilewright.spec.plan import Grid, Plan

Multiply = Callable[[Tensor, Tensor, Tensor | None, float, Options], Tensor]
"""A differentiable `alpha * (a @ b) + bias`, called with `a`, `b`, `bias`, `alpha` and the options."""


class Form(NamedTuple):
    """What a gradient must look like. It outlives the tensor, which the backward pass may not need."""

    shape: Sequence[int]
    dtype: torch.dtype


class Call(NamedTuple):
    """The forward call, less its tensors. Both operands have at least two dimensions."""

    forms: tuple[Form | None, ...]
    """Of `a`, `b`, `bias` and `c`."""
    column_major: tuple[bool, bool]
    """Of `a` and `b`."""
    alpha: float
    beta: float
    options: Options
    """With a resolved activation."""


def describe(
    a: Tensor, b: Tensor, bias: Tensor | None, c: Tensor | None, alpha: float, beta: float, options: Options
) -> Call:
    forms = tuple(None if tensor is None else Form(tensor.shape, tensor.dtype) for tensor in (a, b, bias, c))
    # The strides of a single row say nothing, so a batch-invariant gradient must not depend on them.
    column_major = (not options.batch_invariant and is_column_major(a), is_column_major(b))
    return Call(forms, column_major, alpha, beta, options)


def preact_dtype(operands: torch.dtype, result: torch.dtype) -> torch.dtype:
    """The dtype in which the activation's argument is kept for the backward pass."""
    return operands if operands == result else torch.float32


def backward(
    multiply: Multiply, call: Call, saved: Sequence[Tensor], needed: Sequence[bool], grad: Tensor
) -> tuple[Tensor | None, ...]:
    """The gradients of `a`, `b`, `bias` and `c`. `saved` holds `a`, `b`, `bias` and the pre-activation, or Nones."""
    a, b, bias, preact = saved
    a_form, b_form, bias_form, c_form = (form if need else None for form, need in zip(call.forms, needed, strict=True))
    options = inherited(call.options)
    passes = passes_for_backward(grad, options)
    grad_a = grad_b = grad_bias = grad_c = None

    if c_form is not None:
        grad_c = addend_gradient(passes, grad, call.beta, c_form)

    activation = call.options.activation
    if activation is not None and any(needed[:3]):
        # The saved pre-activation has no history, so a second derivative needs it computed again.
        if preact is None or torch.is_grad_enabled():
            preact = multiply(a, b, bias, call.alpha, options._replace(out_dtype=preact_dtype(a.dtype, grad.dtype)))
        grad = passes.preact_gradient(grad, preact, activation)

    if bias_form is not None:
        grad_bias = sum_to(passes, grad, bias_form)
    if a_form is not None:
        grad = passes.cast(grad, a_form.dtype)
        grad_a = _contract(multiply, passes, grad.mT, b.mT, a_form, call.column_major[0], call.alpha, options)
    if b_form is not None:
        grad = passes.cast(grad, b_form.dtype)
        grad_b = _contract(multiply, passes, a, grad, b_form, call.column_major[1], call.alpha, options)
    return grad_a, grad_b, grad_bias, grad_c


def addend_gradient(passes: Passes, grad: Tensor, beta: float, form: Form) -> Tensor:
    return passes.full(grad, form.shape, form.dtype, 0.0) if beta == 0 else sum_to(passes, grad, form, beta)


def is_column_major(matrix: Tensor) -> bool:
    return bool(matrix.stride(-2) == 1 and matrix.stride(-1) != 1)


def inherited(options: Options) -> Options:
    """The options of the backward products.

    A plan or a grid was made for the forward shape. Only the one's backend and the other's count of CTAs carry over.
    """
    schedule = options.schedule
    if isinstance(schedule, Plan):
        options = options._replace(schedule="auto", backend=schedule.backend)
    elif isinstance(schedule, Grid):
        options = options._replace(schedule="auto", sms=least(options.sms, schedule.ctas))
    return options._replace(activation=None, out_dtype=None)


def sum_to(passes: Passes, grad: Tensor, form: Form, scale: float = 1.0) -> Tensor:
    spare = grad.dim() - len(form.shape)
    dims = [dim for dim in range(grad.dim()) if dim < spare or (form.shape[dim - spare] == 1 and grad.shape[dim] != 1)]
    total = passes.sum(grad, dims, form.dtype, scale)
    return total.reshape(form.shape) if dims else total


def _contract(
    multiply: Multiply,
    passes: Passes,
    left: Tensor,
    right: Tensor,
    form: Form,
    column_major: bool,
    alpha: float,
    options: Options,
) -> Tensor:
    """`alpha * (left.mT @ right)`, summed over the batch dimensions along which the operand was broadcast.

    Those dimensions join K, so the sum is one product that is rounded once.
    """
    if right.dim() == 2 and not column_major:  # torch folds a batch into the rows only beside a plain matrix
        return multiply(left.mT, right, None, alpha, options)
    rank = max(left.dim(), right.dim())
    if rank > 2:
        batch = (1,) * (rank - len(form.shape)) + tuple(form.shape[:-2])
        summed = [dim for dim, size in enumerate(batch) if size == 1]
        kept = [dim for dim in range(rank - 2) if dim not in summed]
        left, right = (
            passes.flatten(factor[(None,) * (rank - factor.dim())].permute(*kept, *summed, -2, -1), len(kept), -2)
            for factor in (left, right)
        )
    if column_major:
        product = multiply(right.mT, left, None, alpha, options).mT
    else:
        product = multiply(left.mT, right, None, alpha, options)
    return product.reshape(form.shape) if rank > 2 else product
