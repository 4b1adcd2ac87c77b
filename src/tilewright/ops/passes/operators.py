"""The passes on our kernels, as operators. Each ends with the budget, and imports Triton only when it runs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from tilewright.ops import eager
from tilewright.ops.registration import define, define_without_gradient
from tilewright.ops.settings import ACTIVATION, decode_activation
from tilewright.planning import planner
from tilewright.spec.plan import Request

if TYPE_CHECKING:
    from tilewright.lowering.passes.launcher import Launcher


def is_transformed() -> bool:
    """These operators have no rules for `torch.func` or for forward mode."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def launcher_for(tensor: Tensor, sms: int | None) -> Launcher:
    device, request = eager.settle_on(tensor.device, Request(sms, backend="triton"))
    from tilewright.lowering.passes.launcher import Launcher

    return Launcher(device, planner.budget(device, request))


def copy(target: Tensor, source: Tensor, sms: int | None) -> Tensor:
    from tilewright.lowering.passes import blocks

    blocks.copy(launcher_for(target, sms), target, source)
    return target


def fill(target: Tensor, value: float, sms: int | None) -> Tensor:
    from tilewright.lowering.passes import blocks

    blocks.fill(launcher_for(target, sms), target, value)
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
        grad = grad.to(ctx.dtype) if is_transformed() else convert(grad, ctx.dtype, False, ctx.sms)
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
    from tilewright.lowering.passes import blocks

    total = _new_sum(source, dims, dtype, scale, sms)
    blocks.sum_into(launcher_for(source, sms), total, source, scale)
    return total


def _new_preact_gradient(grad: Tensor, preact: Tensor, *settings: Any) -> Tensor:
    return torch.empty_like(preact)


def _preact_gradient(grad: Tensor, preact: Tensor, name: str, gating: Any, sms: int | None) -> Tensor:
    from tilewright.lowering.passes.activations import differentiate

    target = _new_preact_gradient(grad, preact)
    differentiate(launcher_for(grad, sms), target, grad, preact, decode_activation(name, gating))
    return target


convert = define(
    "convert(Tensor source, ScalarType dtype, bool contiguous, SymInt? sms) -> Tensor",
    _convert,
    _new_converted,
    _save_conversion,
    _convert_back,
)
copy_into = define_without_gradient(
    "copy_into(Tensor(a!) target, Tensor source, SymInt? sms) -> ()", _copy_into, lambda *arguments: None
)
full = define_without_gradient(
    "full(Tensor like, SymInt[] shape, ScalarType dtype, float value, SymInt? sms) -> Tensor", _full, _new_full
)
scaled_sum = define_without_gradient(
    "scaled_sum(Tensor source, int[] dims, ScalarType dtype, float scale, SymInt? sms) -> Tensor", _sum, _new_sum
)
preact_gradient = define_without_gradient(
    f"preact_gradient(Tensor grad, Tensor preact, {ACTIVATION}, SymInt? sms) -> Tensor",
    _preact_gradient,
    _new_preact_gradient,
)
