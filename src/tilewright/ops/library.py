"""The operators through which autograd, `torch.compile`, functorch and tensor subclasses see a product."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from tilewright.ops import eager, flops, gradients
from tilewright.ops.aliasing import OverlapError
from tilewright.ops.bypass import needs_dispatcher
from tilewright.ops.checks import Options, check_matmul
from tilewright.ops.passes.choice import passes_for
from tilewright.ops.registration import NO_FORWARD_MODE, register, transform_differentiates
from tilewright.ops.settings import SCALES, SETTINGS, decode, encode, for_backward
from tilewright.spec.scaling import UNSCALED, Scales

_INPUTS = "Tensor a, Tensor b, Tensor? bias, Tensor? c"
_OUTPUTS = "Tensor(a!) out, Tensor(b!)? preact_out"


def _run(
    a: Tensor, b: Tensor, bias: Tensor | None, c: Tensor | None, preact_dtype: torch.dtype | None, *settings: Any
) -> tuple[Tensor, Tensor]:
    if preact_dtype is None:
        return eager.run(a, b, bias, c, None, None, *decode(settings)), a.new_empty(0)
    batch = a.shape[:-2] if b.dim() == 2 else torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    preact = a.new_empty((*batch, a.shape[-2], b.shape[-1]), dtype=preact_dtype)
    return eager.run(a, b, bias, c, None, preact, *decode(settings)), preact


def _run_fake(
    a: Tensor, b: Tensor, bias: Tensor | None, c: Tensor | None, preact_dtype: torch.dtype | None, *settings: Any
) -> tuple[Tensor, Tensor]:
    checked = check_matmul(a, b, bias, c, None, None, *decode(settings))
    preact = a.new_empty(0) if preact_dtype is None else a.new_empty(checked.preact_shape, dtype=preact_dtype)
    return a.new_empty(checked.shape, dtype=checked.dtype), preact


def _run_out(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    c: Tensor | None,
    out: Tensor,
    preact_out: Tensor | None,
    *settings: Any,
    scales: Scales = UNSCALED,
) -> None:
    try:
        eager.run(a, b, bias, c, out, preact_out, *decode(settings), scales)
    except OverlapError:
        # Inductor drops a caller's `out = a.clone()` when nothing reads `a` afterwards, and passes `a` for both.
        alpha, beta, options = decode(settings)
        passes = passes_for(out, options)
        bias, c, scale_a, scale_b = (None if each is None else passes.clone(each) for each in (bias, c, *scales[:2]))
        if a.dtype.itemsize > 1:  # otherwise it cannot stand in for an output
            a, b = passes.clone(a), passes.clone(b)
        eager.run(a, b, bias, c, out, preact_out, alpha, beta, options, scales._replace(a=scale_a, b=scale_b))


def _run_scaled(*arguments: Any) -> None:
    _run_out(*arguments[:6], *arguments[9:], scales=Scales(*arguments[6:9]))


def _run_scaled_fake(*arguments: Any) -> None:
    check_matmul(*arguments[:6], *decode(arguments[9:]), Scales(*arguments[6:9]))  # type: ignore[call-arg]


def _run_out_fake(
    a: Tensor, b: Tensor, bias: Tensor | None, c: Tensor | None, out: Tensor, preact_out: Tensor | None, *settings: Any
) -> None:
    check_matmul(a, b, bias, c, out, preact_out, *decode(settings))


def _run_batched(info: Any, dims: tuple[int | None, ...], *arguments: Any) -> tuple[tuple[Tensor, ...], Any]:
    """Under `vmap`, the mapped dimension becomes the outermost batch dimension."""
    tensors, rest = arguments[:4], arguments[4:]
    a_dim, b_dim, bias_dim, c_dim = dims[:4]
    if bias_dim is not None or (a_dim is None and b_dim is None):
        # One call has one bias, and takes its batch from the operands alone.
        calls = [
            apply(*(t if dim is None else t.select(dim, index) for t, dim in zip(tensors, dims, strict=False)), *rest)
            for index in range(info.batch_size)
        ]
        return tuple(torch.stack(outputs) for outputs in zip(*calls, strict=True)), (0, 0)

    a, b, bias, c = tensors
    rank = max(a.dim() - (a_dim is not None), b.dim() - (b_dim is not None))
    a, b, c = (
        t if dim is None else t.movedim(dim, 0)[(slice(None), *[None] * (rank + 1 - t.dim()))]
        for t, dim in ((a, a_dim), (b, b_dim), (c, c_dim))
    )
    return apply(a, b, bias, c, *rest), (0, None if rest[0] is None else 0)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    a, b, bias, c, preact_dtype = inputs[:5]
    ctx.call = gradients.describe(a, b, bias, c, *decode(for_backward(inputs[5:], output[0])))
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    if ctx.call.options.activation is not None:
        ctx.save_for_backward(a, b, bias, None if preact_dtype is None else output[1])
    else:
        ctx.save_for_backward(
            a if ctx.needs_input_grad[1] else None, b if ctx.needs_input_grad[0] else None, None, None
        )


def _backward(ctx: Any, grad: Tensor | None, _grad_preact: Tensor | None) -> tuple[Tensor | None, ...]:
    needed = ctx.needs_input_grad
    grads = () if grad is None else gradients.backward(_multiply, ctx.call, ctx.saved_tensors, needed[:4], grad)
    return grads + (None,) * (len(needed) - len(grads))


def _multiply(a: Tensor, b: Tensor, bias: Tensor | None, alpha: float, options: Options) -> Tensor:
    if not needs_dispatcher(a, b, bias):
        return eager.run(a, b, bias, None, None, None, alpha, 1.0, options)
    return apply(a, b, bias, None, None, *encode(alpha, 1.0, options))[0]


class _EagerMatmul(torch.autograd.Function):
    """The operator's kernel and gradient without the dispatcher's cost, for when only autograd watches."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        outputs = _run(*arguments)
        _setup_context(ctx, arguments, outputs)
        return outputs

    backward = staticmethod(_backward)


class _TransformableMatmul(torch.autograd.Function):
    """The operator with the same gradient, in the form that `torch.func` can transform."""

    forward = staticmethod(lambda *arguments: matmul(*arguments))
    setup_context = staticmethod(_setup_context)
    backward = staticmethod(_backward)
    vmap = staticmethod(_run_batched)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise NotImplementedError(NO_FORWARD_MODE)


def apply(*arguments: Any) -> tuple[Tensor, Tensor]:
    """Call the `matmul` operator, in the cheapest form that whatever watches the call can differentiate."""
    if not needs_dispatcher(*arguments[:4], ignore_autograd=True):
        return _EagerMatmul.apply(*arguments)
    if not torch.compiler.is_dynamo_compiling() and transform_differentiates():
        return _TransformableMatmul.apply(*arguments)
    return matmul(*arguments)


def _multiply_adds(a: Tensor, b: Tensor, *rest: Any) -> Any:
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return math.prod((*batch, *a.shape[-2:], b.shape[-1] if b.dim() > 1 else 1))


matmul: Any = register(
    f"matmul({_INPUTS}, ScalarType? preact_dtype, {SETTINGS}) -> (Tensor, Tensor)",
    _run,
    _run_fake,
    gradient=(_setup_context, _backward),
)
"""Returns the result and the pre-activation, which is empty without `preact_dtype` and is never differentiable.
Both operands need at least two dimensions."""
matmul_out = register(f"matmul_out({_INPUTS}, {_OUTPUTS}, {SETTINGS}) -> ()", _run_out, _run_out_fake)
"""Writes into `out` and `preact_out`, and has no gradient."""
scaled_matmul_out = register(
    f"scaled_matmul_out({_INPUTS}, {_OUTPUTS}, {SCALES}, {SETTINGS}) -> ()", _run_scaled, _run_scaled_fake
)
"""The same for 8-bit operands."""
torch.library.register_vmap(matmul, _run_batched)
for _name in ("matmul", "matmul_out", "scaled_matmul_out"):
    flops.count(_name, _multiply_adds)
