"""Express a call as operators, for whatever records or transforms it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from tilewright.ops import eight_bit, gradients, library, requests
from tilewright.ops.aliasing import check_aliasing
from tilewright.ops.bypass import needs_dispatcher
from tilewright.ops.checks import Checked, Options, check_matmul
from tilewright.ops.passes.choice import passes_for
from tilewright.ops.registration import NO_FORWARD_MODE
from tilewright.ops.settings import encode
from tilewright.spec.problem import Gated
from tilewright.spec.scaling import UNSCALED, Scales


def run(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    c: Tensor | None,
    out: Tensor | None,
    preact_out: Tensor | None,
    alpha: float,
    beta: float,
    options: Options,
    scales: Scales = UNSCALED,
) -> Tensor:
    """The counterpart of `eager.run` that goes through the dispatcher."""
    # Checking here keeps the errors ours: a schema or a fake kernel would turn them into RuntimeErrors.
    checked = check_matmul(a, b, bias, c, out, preact_out, alpha, beta, options, scales)
    request = requests.to_record(checked.request)
    settings = encode(alpha, beta, Options(checked.activation, checked.dtype, *request))
    named = (("a", a), ("b", b), ("bias", bias), ("c", c), ("out", out), ("preact_out", preact_out))
    if a.dtype.itemsize == 1:
        eight_bit.refuse_derivatives((*named, ("scale_a", scales.a), ("scale_b", scales.b)))
        out = a.new_empty(checked.shape, dtype=checked.dtype) if out is None else out
        library.scaled_matmul_out(a, b, bias, c, out, preact_out, *scales, *settings)
        return out
    differentiable = check_derivatives(named, has_out=out is not None)

    has_outputs = out is not None or preact_out is not None
    if has_outputs and not differentiable and can_write_in_place(out, preact_out):
        if out is None:
            out = a.new_empty(checked.shape, dtype=checked.dtype)
        library.matmul_out(a, b, bias, c, out, preact_out, *settings)
        return out

    if has_outputs and not needs_dispatcher(a, b, bias, c, out, preact_out, ignore_autograd=True):
        check_aliasing(a, b, bias, None if beta == 0 else c, out, preact_out)
    preact_dtype = second_dtype(a, preact_out, checked.activation, checked.dtype, differentiable)
    result, preact = _apply_to_matrices(a, b, bias, c, preact_dtype, settings)
    if preact_out is not None:
        passes_for(a, request).copy_into(preact_out, preact.view(checked.preact_shape))
    if a.dim() == 1 or b.dim() == 1:
        result = result.view(checked.shape)
    if out is None:
        return result
    passes_for(a, request).copy_into(out, result)
    return out


def second_output(inputs: tuple[Any, ...], preact_out: Tensor | None, checked: Checked) -> Tensor | None:
    """Where the kernel would write the pre-activation, which autograd may want too; a meta tensor for a new one."""
    if not (torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in inputs)):
        return preact_out
    dtype = second_dtype(inputs[0], preact_out, checked.activation, checked.dtype, differentiable=True)
    return None if dtype is None else torch.empty(checked.preact_shape, dtype=dtype, device="meta")


def check_derivatives(named: Sequence[tuple[str, Tensor | None]], has_out: bool) -> bool:
    """Raise where a derivative would be lost. Returns whether autograd records the call."""
    # An eager call learns of tangents from autograd. An operator in a compiled graph would drop them unasked.
    if forward_ad._current_level >= 0 and torch.compiler.is_dynamo_compiling():
        raise NotImplementedError(NO_FORWARD_MODE)
    if not torch.is_grad_enabled():
        return False
    tracked = [name for name, tensor in named if tensor is not None and tensor.requires_grad]
    if tracked and has_out:
        raise ValueError(
            f"out cannot be used when a gradient is needed, and {tracked[0]} has requires_grad=True; "
            "leave out unset, or call under torch.no_grad()"
        )
    if "preact_out" in tracked:
        raise ValueError("preact_out has requires_grad=True, but no gradient flows through it; pass a detached buffer")
    return len(tracked) > 0


def can_write_in_place(*outputs: Tensor | None) -> bool:
    """Transforms and lazily negated views have rules for `copy_`, but none for an operator that mutates."""
    if torch.compiler.is_dynamo_compiling():
        return True
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return False
    return not any(output is not None and output.is_neg() for output in outputs)


def second_dtype(
    a: Tensor, preact_out: Tensor | None, activation: str | Gated | None, dtype: torch.dtype, differentiable: bool
) -> torch.dtype | None:
    """The dtype of the operator's second output, which serves the caller, the backward pass, or both."""
    wanted = None if preact_out is None else preact_out.dtype
    if not differentiable or activation is None or a.dtype.itemsize == 1:
        return wanted
    kept = gradients.preact_dtype(a.dtype, dtype)
    return kept if wanted is None or wanted == kept else torch.float32


def _apply_to_matrices(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    c: Tensor | None,
    preact_dtype: torch.dtype | None,
    settings: tuple[object, ...],
) -> tuple[Tensor, Tensor]:
    """Give a vector its missing dimension first, so that gradients and batching rules see only matrices."""
    if b.dim() == 1:
        b, c = b.unsqueeze(1), None if c is None else c.unsqueeze(-1)
    if a.dim() == 1:
        a, c = a.unsqueeze(0), c if c is None or c.dim() == 0 else c.unsqueeze(-2)
    return library.apply(a, b, bias, c, preact_dtype, *settings)
