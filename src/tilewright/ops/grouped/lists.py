"""A result as a list of views, whose gradients our kernels join. torch would join them with `cat`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.ops.grouped.arguments import Form
from tilewright.ops.grouped.forms import CUT_DIMS, split
from tilewright.ops.passes import operators
from tilewright.ops.passes.choice import Passes
from tilewright.ops.passes.kernel_passes import KernelPasses
from tilewright.ops.registration import define_composite, define_without_gradient

Parts = Sequence[Tensor | None]


def as_list(passes: Passes, result: Tensor, form: Form, pieces: Sequence[int] | None) -> list[Tensor]:
    if isinstance(passes, KernelPasses) and result.requires_grad:
        return list(split_result(result, form, pieces, passes.sms))
    return split(result, "out", form, pieces)


class _Split(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, form: Form, pieces: Any, sms: int | None) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.cut, ctx.sms = (list(result.shape), form, pieces), sms
        return tuple(split(result, "out", form, pieces))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if all(grad is None for grad in grads):
            return None, None, None, None
        on_torch = torch.is_grad_enabled() or operators.is_transformed()
        return _join_on_torch(grads, *ctx.cut) if on_torch else join(list(grads), *ctx.cut, ctx.sms), None, None, None


def _new_whole(parts: Parts, shape: Sequence[int], *_rest: Any) -> Tensor:
    return next(part for part in parts if part is not None).new_empty(shape)


def _join(parts: Parts, shape: Sequence[int], form: Form, pieces: Any, sms: int | None) -> Tensor:
    whole = _new_whole(parts, shape)
    for target, part in zip(split(whole, "out", form, pieces), parts, strict=True):
        if part is None:
            operators.fill(target, 0.0, sms)
        else:
            operators.copy(target, part, sms)
    return whole


def _join_on_torch(parts: Parts, shape: Sequence[int], form: Form, pieces: Any) -> Tensor:
    zeros = split(_new_whole(parts, ()).zero_().expand(shape), "out", form, pieces)
    filled = [zero if part is None else part for zero, part in zip(zeros, parts, strict=True)]
    dim = CUT_DIMS[form].get("out")
    return torch.stack(filled) if dim is None else torch.cat(filled, dim)


_CUT = "str form, SymInt[]? pieces, SymInt? sms"
split_result = define_composite(f"split_result(Tensor(a -> *) result, {_CUT}) -> Tensor(a)[]", _Split.apply)
join = define_without_gradient(f"join(Tensor?[] parts, SymInt[] shape, {_CUT}) -> Tensor", _join, _new_whole)
