"""The backward pass of `matmul`, written in terms of `matmul`, so that it can itself be differentiated."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tilewright.activations import gate_factor, join_gate_and_up, split_gate_and_up, up_factor
from tilewright.ops.checks import Options
from tilewright.plan import Plan, grid_of
from tilewright.problem import Gated
from tilewright.runtime.budgets import least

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
    grad_a = grad_b = grad_bias = grad_c = None

    if c_form is not None:
        grad_c = addend_gradient(grad, call.beta, c_form)

    activation = call.options.activation
    if activation is not None and any(needed[:3]):
        # The saved pre-activation has no history, so a second derivative needs it computed again.
        if preact is None or torch.is_grad_enabled():
            preact = multiply(a, b, bias, call.alpha, options._replace(out_dtype=preact_dtype(a.dtype, grad.dtype)))
        grad = preact_gradient(grad, preact, activation, options.batch_invariant)

    if bias_form is not None:
        grad_bias = sum_to(grad, bias_form)
    if a_form is not None:
        grad = grad.to(a_form.dtype)
        grad_a = _contract(multiply, grad.mT, b.mT, a_form, call.column_major[0], call.alpha, options)
    if b_form is not None:
        grad_b = _contract(multiply, a, grad.to(b_form.dtype), b_form, call.column_major[1], call.alpha, options)
    return grad_a, grad_b, grad_bias, grad_c


def addend_gradient(grad: Tensor, beta: float, form: Form) -> Tensor:
    if beta == 0:
        return grad.new_zeros(form.shape, dtype=form.dtype)
    return sum_to(grad if beta == 1 else grad.float() * beta, form)


def preact_gradient(grad: Tensor, preact: Tensor, activation: str | Gated, batch_invariant: bool) -> Tensor:
    by_row = batch_invariant and grad.is_cpu and type(grad) is Tensor and grad.numel() > 0
    return (_activation_backward_by_row if by_row else _activation_backward)(grad.to(preact.dtype), preact, activation)


def is_column_major(matrix: Tensor) -> bool:
    return bool(matrix.stride(-2) == 1 and matrix.stride(-1) != 1)


def inherited(options: Options) -> Options:
    """The options of the backward products.

    A plan or a grid was made for the forward shape. Only the one's backend and the other's count of CTAs carry over.
    """
    schedule, grid = options.schedule, grid_of(options.schedule)
    if isinstance(schedule, Plan):
        options = options._replace(schedule="auto", backend=schedule.backend)
    if grid is not None:
        options = options._replace(schedule="auto", sms=least(options.sms, grid.ctas))
    return options._replace(activation=None, out_dtype=None)


def sum_to(grad: Tensor, form: Form) -> Tensor:
    spare = grad.dim() - len(form.shape)
    dims = [dim for dim in range(grad.dim()) if dim < spare or (form.shape[dim - spare] == 1 and grad.shape[dim] != 1)]
    if dims:
        # torch sums 16-bit values in fp32 by itself, but rounds the total unless it is asked for a wider one.
        grad = grad.sum(dims, dtype=torch.promote_types(grad.dtype, form.dtype)).reshape(form.shape)
    return grad.to(form.dtype)


def _contract(
    multiply: Multiply, left: Tensor, right: Tensor, form: Form, column_major: bool, alpha: float, options: Options
) -> Tensor:
    """`alpha * (left.mT @ right)`, summed over the batch dimensions along which the operand was broadcast.

    Those dimensions join K, so the sum is one product that is rounded once.
    """
    rank = max(left.dim(), right.dim())
    if rank > 2:
        batch = (1,) * (rank - len(form.shape)) + tuple(form.shape[:-2])
        summed = [dim for dim, size in enumerate(batch) if size == 1]
        kept = [dim for dim in range(rank - 2) if dim not in summed]
        left, right = (
            factor[(None,) * (rank - factor.dim())].permute(*kept, *summed, -2, -1).flatten(len(kept), -2)
            for factor in (left, right)
        )
    if column_major:
        product = multiply(right.mT, left, None, alpha, options).mT
    else:
        product = multiply(left.mT, right, None, alpha, options)
    return product.reshape(form.shape) if rank > 2 else product


def _activation_backward(grad: Tensor, preact: Tensor, activation: str | Gated) -> Tensor:
    if isinstance(activation, Gated):
        return _gated_backward(grad, preact, activation)
    if activation == "relu":
        return torch.ops.aten.threshold_backward(grad, preact, 0)
    if activation != "silu":
        return torch.ops.aten.gelu_backward(grad, preact, approximate="tanh" if activation == "gelu_tanh" else "none")
    if not torch.is_grad_enabled():
        return torch.ops.aten.silu_backward(grad, preact)
    sigmoid = preact.sigmoid()  # torch's fused kernel has no derivative
    return grad * sigmoid * (1 + preact * (1 - sigmoid))


def _gated_backward(grad: Tensor, preact: Tensor, gated: Gated) -> Tensor:
    gate, up = split_gate_and_up(preact, gated)
    argument = gate if gated.gate_scale == 1 else gate * gated.gate_scale
    grad_gate = _activation_backward(grad * up_factor(up, gated), argument, gated.activation)
    grad_up = grad * gate_factor(gate, gated)
    if gated.limit is not None:
        grad_gate = grad_gate.masked_fill(gate > gated.limit, 0)
        grad_up = grad_up.masked_fill(up.abs() > gated.limit, 0)
    return join_gate_and_up(grad_gate, grad_up, gated)


def _activation_backward_by_row(grad: Tensor, preact: Tensor, activation: str | Gated) -> Tensor:
    """On a CPU, an element's last bit depends on whether it falls in the vectorised body of a tensor or in its tail."""
    rows = zip(grad.flatten(0, -2).contiguous(), preact.flatten(0, -2), strict=True)
    return torch.stack([_activation_backward(*row, activation) for row in rows]).view(preact.shape)
