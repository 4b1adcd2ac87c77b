"""The casts, copies, sums and activation gradients round a product, on torch's kernels or, under a budget, on ours.

Ours also take an activation where they save several of torch's. They are operators that end with the budget, and
import Triton only when they run.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tilewright.lowering.views import lie_end_to_end
from tilewright.ops import requests
from tilewright.ops.bypass import PLAIN_TYPES, is_transformed
from tilewright.ops.programs import run_lowered
from tilewright.ops.registration import ACTIVATION, Gradient, decode_activation, define, encode_activation
from tilewright.planning import planner
from tilewright.runtime import budgets
from tilewright.runtime.devices import obstacle_to_kernels
from tilewright.spec.activation_table import ACTIVATIONS
from tilewright.spec.activations import (
    activate,
    gate_factor,
    hidden_width,
    join_gate_and_up,
    split_gate_and_up,
    up_factor,
)
from tilewright.spec.plan import Plan, Request, grid_of
from tilewright.spec.problem import Gated

if TYPE_CHECKING:
    from tilewright.lowering.launcher import Launcher


class TorchPasses(NamedTuple):
    """The work round a product in torch's own operations, which can be differentiated again."""

    batch_invariant: bool

    def cast(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        return tensor if tensor.dtype is dtype else tensor.to(dtype)

    def clone(self, tensor: Tensor) -> Tensor:
        return tensor.clone()

    def contiguous(self, tensor: Tensor) -> Tensor:
        return tensor.contiguous()

    def flatten(self, tensor: Tensor, first: int, last: int) -> Tensor:
        """A view if there is one."""
        return _flatten(tensor, first, last)

    def copy_into(self, target: Tensor, source: Tensor) -> None:
        """The shapes are equal, and no gradient flows."""
        target.copy_(source)

    def full(self, like: Tensor, shape: Sequence[int], dtype: torch.dtype, value: float) -> Tensor:
        return like.new_full(shape, value, dtype=dtype)

    def sum(self, tensor: Tensor, dims: list[int], dtype: torch.dtype, scale: float) -> Tensor:
        """`scale` times the sum along `dims`, which may be none, and are kept with size 1. It is rounded once."""
        if scale != 1:
            tensor = tensor.float() * scale
        if dims:
            # torch sums 16-bit values in fp32 by itself, but rounds the total unless it is asked for a wider one.
            tensor = tensor.sum(dims, keepdim=True, dtype=torch.promote_types(tensor.dtype, dtype))
        return tensor.to(dtype)

    def activate(self, preact: Tensor, activation: str | Gated) -> Tensor:
        return _elementwise(activate, (preact,), activation, self.batch_invariant)

    def preact_gradient(self, grad: Tensor, preact: Tensor, activation: str | Gated) -> Tensor:
        """From the gradient of an activation, and its argument, to the gradient of that, in its dtype."""
        return preact_gradient(grad, preact, activation, self.batch_invariant)

    def differentiate(
        self, grad: Tensor, preact: Tensor, activation: str | Gated, wants_hidden: bool, bias_dtype: torch.dtype | None
    ) -> tuple[Tensor, Any, Any]:
        """`preact_gradient`; the activation of a matrix, if it is wanted; and with a dtype, the bias's gradient."""
        grad = self.preact_gradient(grad, preact, activation)
        total = bias_dtype and self.sum(grad, list(range(grad.dim() - 1)), bias_dtype, 1.0).view(grad.shape[-1])
        return grad, self.activate(preact, activation) if wants_hidden else None, total


def _flatten(tensor: Tensor, first: int, last: int) -> Tensor:
    """`Tensor.flatten`, which has no rule for the gradients of `is_grads_batched`."""
    shape, first, end = tensor.shape, first % tensor.dim(), last % tensor.dim() + 1
    return tensor if end == first + 1 else tensor.reshape(*shape[:first], math.prod(shape[first:end]), *shape[end:])


def preact_gradient(grad: Tensor, preact: Tensor, activation: str | Gated, batch_invariant: bool) -> Tensor:
    return _elementwise(_activation_backward, (grad.to(preact.dtype), preact), activation, batch_invariant)


def _activation_backward(grad: Tensor, preact: Tensor, activation: str | Gated) -> Tensor:
    if isinstance(activation, Gated):
        return _gated_backward(grad, preact, activation)
    return ACTIVATIONS[activation].backward(grad, preact)


def _gated_backward(grad: Tensor, preact: Tensor, gated: Gated) -> Tensor:
    gate, up = split_gate_and_up(preact, gated)
    argument = gate if gated.gate_scale == 1 else gate * gated.gate_scale
    grad_gate = _activation_backward(grad * up_factor(up, gated), argument, gated.activation)
    grad_up = grad * gate_factor(gate, gated)
    if gated.limit is not None:
        grad_gate = grad_gate.masked_fill(gate > gated.limit, 0)
        grad_up = grad_up.masked_fill(up.abs() > gated.limit, 0)
    return join_gate_and_up(grad_gate, grad_up, gated)


def _elementwise(
    function: Callable[..., Tensor], tensors: Sequence[Tensor], activation: str | Gated, batch_invariant: bool
) -> Tensor:
    """On a CPU, an element's last bit depends on whether it falls in the vectorised body of a tensor or in its tail."""
    lead = tensors[0]
    if not (batch_invariant and lead.is_cpu and type(lead) is Tensor and lead.numel() > 0):
        return function(*tensors, activation)
    rows = zip(*[each.flatten(0, -2).contiguous() for each in tensors], strict=True)
    return torch.stack([function(*row, activation) for row in rows]).view(*lead.shape[:-1], -1)


def launcher_for(tensor: Tensor, sms: int | None) -> Launcher:
    device, request = requests.settle_on(tensor.device, Request(sms, backend="triton"))
    from tilewright.lowering.launcher import Launcher

    return Launcher(device, planner.budget(device, request))


def copy(target: Tensor, source: Tensor, sms: int | None) -> Tensor:
    from tilewright.lowering import passes

    passes.copy(launcher_for(target, sms), target, source)
    return target


def fill(target: Tensor, value: float, sms: int | None) -> Tensor:
    from tilewright.lowering import passes

    passes.fill(launcher_for(target, sms), target, value)
    return target


def _copy_into(target: Tensor, source: Tensor, sms: int | None) -> None:
    torch.autograd.graph.increment_version(copy(target, source, sms))


def _new_converted(source: Tensor, dtype: torch.dtype, contiguous: bool, sms: int | None) -> Tensor:
    return source.new_empty(source.shape, dtype=dtype) if contiguous else torch.empty_like(source, dtype=dtype)


def _convert(source: Tensor, dtype: torch.dtype, contiguous: bool, sms: int | None) -> Tensor:
    return copy(_new_converted(source, dtype, contiguous, sms), source, sms)


def _save_conversion(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.set_materialize_grads(False)
    ctx.dtype, ctx.sms = inputs[0].dtype, inputs[-1]


def _convert_back(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
    if grad is not None and grad.dtype != ctx.dtype:
        grad = grad.to(ctx.dtype) if is_transformed() else _convert_operator(grad, ctx.dtype, False, ctx.sms)
    return grad, None, None, None


def _new_full(like: Tensor, shape: Sequence[int], dtype: torch.dtype, value: float, sms: int | None) -> Tensor:
    return like.new_empty(shape, dtype=dtype)


def _full(like: Tensor, shape: Sequence[int], dtype: torch.dtype, value: float, sms: int | None) -> Tensor:
    return fill(_new_full(like, shape, dtype, value, sms), value, sms)


def _new_sum(source: Tensor, dims: Sequence[int], dtype: torch.dtype, scale: float, sms: int | None) -> Tensor:
    if not dims:
        return torch.empty_like(source, dtype=dtype)
    return source.new_empty([1 if dim in dims else size for dim, size in enumerate(source.shape)], dtype=dtype)


def _sum(source: Tensor, dims: Sequence[int], dtype: torch.dtype, scale: float, sms: int | None) -> Tensor:
    from tilewright.lowering import passes

    total = _new_sum(source, dims, dtype, scale, sms)
    passes.sum_into(launcher_for(source, sms), total, source, scale)
    return total


def _new_activation_pass(
    preact: Tensor, grad: Tensor | None, activation: str | Gated, wants_hidden: bool, bias_dtype: Any, *_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """For a matrix: its gradient, which lies as it does, the activation, and the gradient of its bias.

    What is not wanted is empty, as an operator must return a tensor.
    """
    (rows, width), is_turned = preact.shape, grad is not None and preact.stride(0) == 1 != preact.stride(1)
    target = preact.new_empty(width, rows).mT if is_turned else preact.new_empty(0 if grad is None else (rows, width))
    hidden = preact.new_empty((rows, hidden_width(width, activation)) if wants_hidden else 0)
    return target, hidden, preact.new_empty(0 if bias_dtype is None else width, dtype=bias_dtype)


def _activation_pass(
    preact: Tensor, grad: Tensor | None, activation: str | Gated, wants_hidden: bool, bias_dtype: Any, sms: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    from tilewright.lowering.passes import differentiate

    target, hidden, total = _new_activation_pass(preact, grad, activation, wants_hidden, bias_dtype)
    others = (hidden if wants_hidden else None, bias_dtype and total.unsqueeze(0))
    differentiate(launcher_for(preact, sms), None if grad is None else target, grad, preact, activation, *others)
    return target, hidden, total


_convert_operator = define(
    "convert(Tensor source, ScalarType dtype, bool contiguous, SymInt? sms) -> Tensor",
    _convert,
    _new_converted,
    Gradient(_save_conversion, _convert_back),
)
_copy_into_operator = define(
    "copy_into(Tensor(a!) target, Tensor source, SymInt? sms) -> ()", _copy_into, lambda *arguments: None
)
_full_operator = define(
    "full(Tensor like, SymInt[] shape, ScalarType dtype, float value, SymInt? sms) -> Tensor", _full, _new_full
)
_scaled_sum_operator = define(
    "scaled_sum(Tensor source, int[] dims, ScalarType dtype, float scale, SymInt? sms) -> Tensor", _sum, _new_sum
)
_activation_operator = define(
    f"activation_pass(Tensor preact, Tensor? grad, {ACTIVATION}, bool wants_hidden, ScalarType? bias_dtype, "
    "SymInt? sms) -> (Tensor, Tensor, Tensor)",
    lambda preact, grad, name, gating, *rest: run_lowered(
        _activation_pass, (preact, grad), (decode_activation(name, gating), *rest), by_token=(0, 1)
    ),
    lambda preact, grad, name, gating, *rest: _new_activation_pass(
        preact, grad, decode_activation(name, gating), *rest
    ),
)


class KernelPasses(NamedTuple):
    """The same work on our kernels, which keep to a budget."""

    sms: int | None
    """An enclosing budget and the stream's partition are added when a kernel runs."""

    def cast(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        return tensor if tensor.dtype == dtype else _convert_operator(tensor, dtype, False, self.sms)

    def clone(self, tensor: Tensor) -> Tensor:
        return _convert_operator(tensor, tensor.dtype, False, self.sms)

    def contiguous(self, tensor: Tensor) -> Tensor:
        return tensor if tensor.is_contiguous() else _convert_operator(tensor, tensor.dtype, True, self.sms)

    def flatten(self, tensor: Tensor, first: int, last: int) -> Tensor:
        dims = range(first % tensor.dim(), last % tensor.dim() + 1)
        return _flatten(tensor if lie_end_to_end(tensor, dims) else self.contiguous(tensor), first, last)

    def copy_into(self, target: Tensor, source: Tensor) -> None:
        if not torch.compiler.is_dynamo_compiling() and target.is_neg():  # torch has a rule for `copy_` alone
            target.copy_(source)
        else:
            _copy_into_operator(target, source, self.sms)

    def full(self, like: Tensor, shape: Sequence[int], dtype: torch.dtype, value: float) -> Tensor:
        return _full_operator(like, list(shape), dtype, value, self.sms)

    def sum(self, tensor: Tensor, dims: list[int], dtype: torch.dtype, scale: float) -> Tensor:
        if not dims and scale == 1:
            return self.cast(tensor, dtype)
        return _scaled_sum_operator(tensor, dims, dtype, scale, self.sms)

    def activate(self, preact: Tensor, activation: str | Gated) -> Tensor:
        """Of a matrix."""
        return _activation_operator(preact, None, *encode_activation(activation), True, None, self.sms)[1]

    def preact_gradient(self, grad: Tensor, preact: Tensor, activation: str | Gated) -> Tensor:
        return self.differentiate(grad, preact, activation, False, None)[0]

    def differentiate(
        self, grad: Tensor, preact: Tensor, activation: str | Gated, wants_hidden: bool, bias_dtype: torch.dtype | None
    ) -> tuple[Tensor, Any, Any]:
        matrices, wanted = (self.flatten(preact, 0, -2), self.flatten(grad, 0, -2)), (wants_hidden, bias_dtype)
        grad, hidden, total = _activation_operator(*matrices, *encode_activation(activation), *wanted, self.sms)
        return grad.view(preact.shape), hidden if wants_hidden else None, bias_dtype and total


Passes = TorchPasses | KernelPasses

_ON_TORCH, _ON_TORCH_INVARIANT = TorchPasses(False), TorchPasses(True)


def passes_for(tensor: Tensor, asked: Request, fuses: bool = False) -> Passes:
    """Ours where the products run on ours, and there is a budget or the bits must not depend on one.

    `fuses` says that one of ours would stand for several of torch's. Ours then also run for a named backend, and on
    Hopper, the one kind of card on which they were timed.
    """
    grid = grid_of(asked.schedule)
    sms = asked.sms if grid is None else budgets.least(asked.sms, grid.ctas)
    # A budget that encloses the tracing of a graph, whose tensors are of other types, must not be baked into it.
    is_real = type(tensor) in PLAIN_TYPES and not is_dynamo_compiling()
    limit: Any = budgets.least(sms, budgets.enclosing()) if is_real else sms
    fuses = fuses and not is_dynamo_compiling()
    is_bound = limit is not None or asked.batch_invariant
    if not (is_bound or fuses) or not _runs_our_kernels(tensor.device, asked) or is_transformed():
        return _on_torch(asked)
    if fuses and (asked.named_backend != "auto" or requests.device_of(tensor.device).is_hopper):
        return KernelPasses(sms)
    if not is_bound or (is_real and not asked.batch_invariant and limit >= requests.device_of(tensor.device).sms):
        return _ON_TORCH
    return KernelPasses(sms)


def passes_for_backward(grad: Tensor, asked: Request, fuses: bool = False) -> Passes:
    """Only torch's formulas can be differentiated again, or take a sparse gradient."""
    needs_torch = torch.is_grad_enabled() or grad.layout != torch.strided
    return _on_torch(asked) if needs_torch else passes_for(grad, asked, fuses)


def _on_torch(asked: Request) -> TorchPasses:
    return _ON_TORCH_INVARIANT if asked.batch_invariant else _ON_TORCH


def _runs_our_kernels(place: torch.device, asked: Request) -> bool:
    backend = asked.schedule.backend if isinstance(asked.schedule, Plan) else asked.backend
    if backend == "torch" or (backend == "auto" and place.type != "cuda"):
        return False
    # Dynamo cannot look for Triton. The operators raise if it turns out to be missing.
    return is_dynamo_compiling() or obstacle_to_kernels(place) is None
