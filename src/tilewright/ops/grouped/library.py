"""The operators through which autograd, `torch.compile` and tensor subclasses see a grouped product."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.lowering.grouped_call import clamped_sizes
from tilewright.ops import flops
from tilewright.ops.aliasing import OverlapError
from tilewright.ops.bypass import needs_dispatcher
from tilewright.ops.checks import Options
from tilewright.ops.grouped import calls, gradients
from tilewright.ops.grouped.arguments import (
    GROUPING_SCHEMA,
    Form,
    Grouping,
    Tensors,
    decode_grouping,
    encode_grouping,
    first,
    flatten,
    unflatten,
)
from tilewright.ops.grouped.checks import check_grouped
from tilewright.ops.grouped.forms import listed_pieces, whole_shape
from tilewright.ops.passes.choice import passes_for
from tilewright.ops.registration import register
from tilewright.ops.settings import SCALES, SETTINGS, decode, encode, for_backward
from tilewright.spec.scaling import UNSCALED, Scales

# A schema has no type for "a tensor or a list", so the tensors travel as one list, with the codes of `flatten`.
_REST = f"int[] codes, str form, {GROUPING_SCHEMA}, {SETTINGS}"
_WRITING = "Tensor[] inputs, Tensor(a!)[] outputs"


class _Arguments(NamedTuple):
    """In the order in which the checks take them."""

    tensors: Tensors
    grouping: Grouping
    alpha: float
    beta: float
    options: Options
    form: Form


def apply(
    tensors: Tensors,
    grouping: Grouping,
    form: Form,
    preact_dtype: torch.dtype | None,
    alpha: float,
    beta: float,
    options: Options,
) -> tuple[Tensor, Tensor]:
    """Call `grouped_matmul`, in the cheapest form that whatever watches the call can differentiate."""
    inputs, codes = flatten(tensors)
    if needs_dispatcher(*inputs, *grouping.tensors, ignore_autograd=True):
        settings = encode(alpha, beta, options)
        return grouped_matmul(inputs, preact_dtype, codes, form, *encode_grouping(grouping), *settings)
    return _EagerGrouped.apply(_Arguments(tensors, grouping, alpha, beta, options, form), preact_dtype, *inputs)


def write(
    tensors: Tensors, grouping: Grouping, form: Form, alpha: float, beta: float, options: Options, scales: Scales
) -> None:
    """Call `grouped_matmul_out`, or its counterpart for 8-bit operands."""
    (inputs, input_codes), (outputs, output_codes) = flatten(tensors[:4]), flatten(tensors[4:])
    rest = (input_codes + output_codes, form, *encode_grouping(grouping), *encode(alpha, beta, options))
    if inputs[0].dtype.itemsize == 1:
        scaled_grouped_matmul_out(inputs, outputs, *scales, *rest)
    else:
        grouped_matmul_out(inputs, outputs, *rest)


def _decode(tensors: Sequence[Tensor], codes: Sequence[int], form: Form, *rest: Any) -> _Arguments:
    return _Arguments(Tensors(*unflatten(tensors, codes)), decode_grouping(*rest[:5]), *decode(rest[5:]), form)


def _compute(arguments: _Arguments, preact_dtype: torch.dtype | None) -> tuple[Tensor, Tensor]:
    tensors, grouping, alpha, beta = arguments[:4]
    checked = calls.check(*arguments)
    if preact_dtype is None:
        return calls.run(tensors, grouping, alpha, beta, checked), first(tensors.a).new_empty(0)
    preact = first(tensors.a).new_empty(checked.shapes.preact, dtype=preact_dtype)
    return calls.run(tensors._replace(preact_out=preact), grouping, alpha, beta, checked), preact


def _run(inputs: list[Tensor], preact_dtype: torch.dtype | None, *rest: Any) -> tuple[Tensor, Tensor]:
    return _compute(_decode(inputs, *rest), preact_dtype)


def _run_fake(inputs: list[Tensor], preact_dtype: torch.dtype | None, *rest: Any) -> tuple[Tensor, Tensor]:
    checked, a = check_grouped(*_decode(inputs, *rest)), inputs[0]
    preact = a.new_empty(0) if preact_dtype is None else a.new_empty(checked.shapes.preact, dtype=preact_dtype)
    return a.new_empty(checked.shapes.result, dtype=checked.dtype), preact


def _run_out(inputs: list[Tensor], outputs: list[Tensor], *rest: Any, scales: Scales = UNSCALED) -> None:
    def run(sources: list[Tensor], scales: Scales) -> None:
        arguments = _decode([*sources, *outputs], *rest)
        calls.run(*arguments[:4], calls.check(*arguments, scales), scales)

    try:
        run(inputs, scales)
    except OverlapError:
        # Inductor drops a caller's `out = a.clone()` when nothing reads `a` afterwards, and passes `a` for both.
        passes = passes_for(outputs[0], _decode([*inputs, *outputs], *rest).options)
        if scales.given:
            scales = scales._replace(a=passes.clone(scales.a), b=passes.clone(scales.b))
        run([passes.clone(tensor) if tensor.dtype.itemsize > 1 else tensor for tensor in inputs], scales)


def _run_scaled(inputs: list[Tensor], outputs: list[Tensor], *rest: Any) -> None:
    _run_out(inputs, outputs, *rest[3:], scales=Scales(*rest[:3]))


def _run_scaled_fake(inputs: list[Tensor], outputs: list[Tensor], *rest: Any) -> None:
    check_grouped(*_decode([*inputs, *outputs], *rest[3:]), Scales(*rest[:3]))


def _run_out_fake(inputs: list[Tensor], outputs: list[Tensor], *rest: Any) -> None:
    check_grouped(*_decode([*inputs, *outputs], *rest))


def _remember(ctx: Any, arguments: _Arguments, needed: Sequence[bool], preact: Tensor, has_preact: bool) -> None:
    """`needed` has an entry for each tensor among the inputs."""
    tensors, grouping, alpha, beta, options, form = arguments
    ctx.call = gradients.describe(tensors, alpha, beta, options, form, needed)
    ctx.mark_non_differentiable(preact)
    ctx.set_materialize_grads(False)
    bounds, ctx.host_bounds, ctx.cumulative, indices, ctx.host_indices = encode_grouping(grouping)
    kept = gradients.to_save(ctx.call, tensors, preact if has_preact else None)
    saved, ctx.codes = flatten((*kept, bounds, indices))
    ctx.save_for_backward(*saved)


def _differentiate(ctx: Any, grad: Tensor | None) -> list[Tensor | None]:
    if grad is None:
        return [None] * len(ctx.call.needed)
    *kept, bounds, indices = unflatten(ctx.saved_tensors, ctx.codes)
    grouping = decode_grouping(bounds, ctx.host_bounds, ctx.cumulative, indices, ctx.host_indices)
    return gradients.backward(_multiply, ctx.call, kept, grouping, grad)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    tensors, preact_dtype, *rest = inputs
    # torch takes an empty list of integers for one of tensors, and wants the like among the gradients.
    ctx.no_grads = [[] if isinstance(each, list) and not each else None for each in inputs[1:]]
    needed = [tensor.requires_grad for tensor in tensors]
    _remember(ctx, _decode(tensors, *for_backward(rest, output[0])), needed, output[1], preact_dtype is not None)


def _backward(ctx: Any, grad: Tensor | None, _grad_preact: Tensor | None) -> tuple[Any, ...]:
    return _differentiate(ctx, grad), *ctx.no_grads


def _multiply(tensors: Tensors, grouping: Grouping, form: Form, alpha: float, options: Options) -> Tensor:
    if needs_dispatcher(*flatten(tensors)[0], *grouping.tensors):
        return apply(tensors, grouping, form, None, alpha, 1.0, options)[0]
    return calls.run(tensors, grouping, alpha, 1.0, calls.check(tensors, grouping, alpha, 1.0, options, form))


class _EagerGrouped(torch.autograd.Function):
    """The operator's kernel and gradient without the dispatcher's cost, for when only autograd watches."""

    @staticmethod
    def forward(
        ctx: Any, arguments: _Arguments, preact_dtype: torch.dtype | None, *_inputs: Tensor
    ) -> tuple[Tensor, Tensor]:
        result, preact = _compute(arguments, preact_dtype)
        _remember(ctx, arguments, ctx.needs_input_grad[2:], preact, preact_dtype is not None)
        return result, preact

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        return None, None, *_differentiate(ctx, grads[0])


def _multiply_adds(arguments: _Arguments) -> Any:
    """Rows in no group cost nothing. Sizes on the GPU are read, which syncs."""
    tensors, (bounds, cumulative, indices), *_, form = arguments
    a, b = whole_shape("a", tensors.a, form), whole_shape("b", tensors.b, form)
    extent = {"rows": a[-2], "slabs": a[-2], "depth": a[-1], "columns": b[-1]}[form]
    weights = a[0] if form == "columns" else b[0]
    groups = len(indices) if indices is not None else a[0]
    pieces = listed_pieces(tensors, form)
    if pieces:
        bounds, cumulative = pieces[0][1], False
    if any(isinstance(each, Tensor) and not flops.holds_values(each) for each in (bounds, indices)):
        used = extent * groups if form == "slabs" else extent
    else:
        sizes = [extent] * groups if bounds is None else clamped_sizes(bounds, cumulative, extent, form == "slabs")
        used = sum(size for at, size in enumerate(sizes) if indices is None or 0 <= indices[at] < weights)
    others = {"rows": a[-1] * b[-1], "slabs": a[-1] * b[-1], "depth": a[-2] * b[-1], "columns": a[-2] * a[-1]}
    return used * others[form]


grouped_matmul = register(
    f"grouped_matmul(Tensor[] inputs, ScalarType? preact_dtype, {_REST}) -> (Tensor, Tensor)",
    _run,
    _run_fake,
    gradient=(_setup_context, _backward),
)
"""Returns the result and the pre-activation, each as one tensor. The latter is empty without `preact_dtype`, and is
never differentiable."""
grouped_matmul_out = register(f"grouped_matmul_out({_WRITING}, {_REST}) -> ()", _run_out, _run_out_fake)
"""Writes into `out` and `preact_out`, and has no gradient."""
scaled_grouped_matmul_out = register(
    f"scaled_grouped_matmul_out({_WRITING}, {SCALES}, {_REST}) -> ()", _run_scaled, _run_scaled_fake
)
"""The same for 8-bit operands."""
flops.count("grouped_matmul", lambda inputs, _, *rest: _multiply_adds(_decode(inputs, *rest)))
flops.count("grouped_matmul_out", lambda inputs, outputs, *rest: _multiply_adds(_decode(inputs + outputs, *rest)))
flops.count(
    "scaled_grouped_matmul_out", lambda inputs, outputs, *rest: _multiply_adds(_decode(inputs + outputs, *rest[3:]))
)
