"""Run a `Call` that autograd, `torch.compile`, `torch.func` or a tensor subclass must see.

Two operators serve dense and grouped products alike. `matmul` returns the result and the pre-activation, which is empty
without `preact_dtype` and is never differentiable. `matmul_out` writes into its outputs, and has no gradient.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from tilewright.ops import eager, eight_bit, flops, gradients, repeats, requests, weight_only
from tilewright.ops.aliasing import OverlapError, check_outputs
from tilewright.ops.auxiliary import passes_for
from tilewright.ops.bypass import AUTOGRAD, NOTHING, is_transformed, watcher_of
from tilewright.ops.call_check import Checked, check
from tilewright.ops.group_layouts import split
from tilewright.ops.registration import (
    ACTIVATION,
    REQUEST,
    Gradient,
    decode_activation,
    decode_grouping,
    decode_request,
    define,
    encode_activation,
    encode_grouping,
    encode_request,
    for_backward,
    needed_gradients,
    refuse_compiled_tangents,
)
from tilewright.spec.call import (
    Call,
    Epilogue,
    Grouping,
    Operand,
    Tensors,
    first,
    flatten,
    members,
    pack,
    unflatten,
)
from tilewright.spec.quantized import TENSOR_FIELDS, Quantized, as_tensors, from_tensors, tensors_of

SCHEMA = (
    "int[] codes, str? layout, SymInt[]? host_bounds, bool cumulative, SymInt[]? host_indices, bool zero_spare, "
    f"bool transposed, bool fast_accum, float alpha, float beta, ScalarType? out_dtype, {ACTIVATION}, {REQUEST}"
)
"""A call but for its tensors, which travel as one list with `codes`: a schema has no type for a tensor or a list.

A `Quantized` weight has its values in the place of `b`, its other tensors as a list for `scale_b`, and a further code.
"""
_ARGUMENTS = 10
"""The arguments that have a code each."""
_PLAIN_CODES = [flatten((..., ..., bias, *[None] * 7))[1] for bias in (None, ...)]
"""Those of a call whose only tensors are `a`, `b` and perhaps a bias."""


def run(call: Call, watched: bool) -> tuple[Any, Checked]:
    """The counterpart of `eager.run` for a call that autograd must see, or if it is `watched`, the dispatcher."""
    a, b, out, preact_out = first(call.a.values), first(call.b.values), call.out, call.preact_out
    has_outputs = out is not None or preact_out is not None
    if watched:  # checking here keeps the errors ours: a schema or a fake kernel would turn them into RuntimeErrors
        checked = check(call)
    else:
        prepared, rows = eager.prepare(call)
        checked = prepared.checked
    if isinstance(b, Quantized):
        weight_only.check_frozen("b", b)
    if not (watched or has_outputs) and checked.activation is None and a.dtype.itemsize > 1 and a.dim() > 1 < b.dim():
        return _record_eagerly(call, prepared, rows, None), checked
    has_8_bits = a.dtype.itemsize == 1
    differentiable = check_derivatives(call) if has_outputs or watched or has_8_bits else True
    call = _as_recorded(call, checked)

    # Transforms have rules for `copy_`, but none for an operator that mutates.
    if has_8_bits or (has_outputs and not differentiable and (is_dynamo_compiling() or not is_transformed())):
        if out is None:
            out = a.new_empty(check(call).shape, dtype=checked.dtype)
        _write_outputs(call.with_outputs(out, preact_out))
        return out, checked

    if has_outputs and not watched:
        check_outputs(call)
    preact_dtype = second_dtype(call, checked, differentiable)
    inputs = call.with_outputs(None, None) if has_outputs else call
    has_vector = call.grouping is None and (a.dim() == 1 or b.dim() == 1)
    result, preact = _record(_on_matrices(inputs) if has_vector else inputs, preact_dtype, watched)
    if has_vector:
        result = result.view(checked.shape)
    if preact_out is not None:
        _copy(call, checked, preact.view(checked.preact_shape), preact_out)
    if out is not None:
        _copy(call, checked, result, out)
    return result if out is None else out, checked


def multiply(call: Call) -> Tensor:
    """A product of the backward pass, which can itself be differentiated. It has no outputs, vectors or activation."""
    watcher = watcher_of(call.tensors)
    return eager.run(call) if watcher == NOTHING else _record(call, None, watcher != AUTOGRAD)[0]


def second_dtype(call: Call, checked: Checked, differentiable: bool) -> torch.dtype | None:
    """The dtype of the operator's second output, which serves the caller, the backward pass, or both."""
    a, wanted = first(call.a.values), None if call.preact_out is None else first(call.preact_out).dtype
    if not differentiable or checked.activation is None or a.dtype.itemsize == 1:
        return wanted
    kept = gradients.preact_dtype(a.dtype, checked.dtype)
    return kept if wanted is None or wanted == kept else torch.float32


def check_derivatives(call: Call) -> bool:
    """Raise where a derivative would be lost. Returns whether autograd records the call."""
    if call.grouping is not None and forward_ad._current_level >= 0:
        raise NotImplementedError("grouped_matmul has no forward-mode derivative; use backward or torch.autograd.grad")
    if call.grouping is not None and not is_dynamo_compiling() and torch._C._are_functorch_transforms_active():
        raise NotImplementedError(
            "grouped_matmul does not run under torch.func's transforms; "
            "use torch.autograd.grad for gradients, and more groups in place of vmap"
        )
    named = _named(call)
    if first(call.a.values).dtype.itemsize == 1:
        eight_bit.refuse_derivatives(named)
    refuse_compiled_tangents()
    tracked = [name for name, tensor in named if tensor.requires_grad] if torch.is_grad_enabled() else []
    if tracked and call.out is not None:
        raise ValueError(
            f"out cannot be used when a gradient is needed, and {tracked[0]} has requires_grad=True; "
            "leave out unset, or call under torch.no_grad()"
        )
    if "preact_out" in tracked:
        raise ValueError("preact_out has requires_grad=True, but no gradient flows through it; pass a detached buffer")
    return len(tracked) > 0


def _named(call: Call) -> list[tuple[str, Tensor]]:
    """Its matrices and scales, each with its argument's name."""
    arguments = (
        *zip(Tensors._fields, call.matrices, strict=True),
        ("scale_a", call.a.scale),
        ("scale_b", call.b.scale),
    )
    named = [(name, each) for name, given in arguments for each in members(given) if not isinstance(each, Quantized)]
    if isinstance(call.b.values, Quantized):
        fields = zip(TENSOR_FIELDS, tensors_of(call.b.values), strict=True)
        named += [(f"b.{field}", each) for field, each in fields if each is not None]
    return named


def _as_recorded(call: Call, checked: Checked) -> Call:
    """The call with all that its check found, and with the enclosing budget, so that its backward pass keeps both."""
    (bias, _, c, alpha, beta, _), grouping = call.epilogue, call.grouping
    if grouping is not None and checked.groups is not None:
        bounds, cumulative, indices, _, zero_spare = grouping
        # The backward products lack the list. And bounds that a trace cannot read may fit any dimension of two lists.
        are_both_lists = not isinstance(call.a.values, Tensor) and not isinstance(call.b.values, Tensor)
        if checked.groups.pieces is not None and (bounds is None or are_both_lists):
            bounds, cumulative = checked.groups.pieces, False
        grouping = Grouping(bounds, cumulative, indices, checked.groups.layout, zero_spare)
    epilogue = Epilogue(bias, checked.activation, c, alpha, beta, checked.dtype)
    return Call(call.a, call.b, epilogue, requests.to_record(checked.request), grouping, *call[5:])


def _write_outputs(call: Call) -> None:
    """The operator cannot write a lazily negated view. A copy stands in, with the values that spare rows may keep."""
    inputs, outputs, *rest = encode(call)
    written = outputs if is_dynamo_compiling() else [each.resolve_neg() if each.is_neg() else each for each in outputs]
    _matmul_out(inputs, written, *rest)
    for output, stand_in in zip(outputs, written, strict=True):
        if stand_in is not output:
            output.copy_(stand_in)


def _on_matrices(call: Call) -> Call:
    """Give a vector its missing dimension, so that gradients and batching rules see only matrices."""
    a, b, bias, c, _, _ = call.matrices
    if b.dim() == 1:
        b, c = b.unsqueeze(1), None if c is None else c.unsqueeze(-1)
    if a.dim() == 1:
        a, c = a.unsqueeze(0), c if c is None or c.dim() == 0 else c.unsqueeze(-2)
    return call.with_matrices(a, b, bias, c, None, None)


def _copy(call: Call, checked: Checked, whole: Tensor, target: Any) -> None:
    groups = checked.groups
    parts = (
        [whole] if groups is None or isinstance(target, Tensor) else split(whole, "out", groups.layout, groups.pieces)
    )
    for member, part in zip(members(target), parts, strict=True):
        passes_for(whole, call.request).copy_into(member, part)


def _record(call: Call, preact_dtype: torch.dtype | None, watched: bool) -> tuple[Tensor, Any]:
    if watched:
        inputs, _, *rest = encode(call)
        return _matmul(inputs, preact_dtype, *rest)
    results = _record_eagerly(call, *eager.prepare(call), preact_dtype)
    return (results, None) if preact_dtype is None else results


def _record_eagerly(call: Call, prepared: eager.Prepared, rows: int, preact_dtype: torch.dtype | None) -> Any:
    inputs = [member for each in call.matrices[:4] if each is not None for member in members(each)]
    return _apply_recorded(functools.partial(_compute_and_save, call, prepared, rows, preact_dtype), *inputs)


def encode(call: Call) -> tuple[Any, ...]:
    """The inputs, the outputs and the arguments of `SCHEMA`, for a call whose activation and request are checked."""
    groups = call.grouping or Grouping()
    bounds, host_bounds, cumulative, indices, host_indices = encode_grouping(groups)
    (a, b, bias, c, _, _), scale_b = call.matrices, call.b.scale
    outputs, output_codes = flatten((call.out, call.preact_out))
    if isinstance(b, Quantized):
        (b, *scale_b), code = as_tensors(b)
        output_codes.append(code)
    inputs, codes = flatten((a, b, bias, c, call.a.scale, scale_b, bounds, indices))
    _, activation, _, alpha, beta, dtype = call.epilogue
    grouping = (groups.layout, host_bounds, cumulative, host_indices, groups.zero_spare)
    options = (call.b.transposed, call.fast_accum, float(alpha), float(beta), dtype)
    settings = (*encode_activation(activation), *encode_request(call.request))
    return inputs, outputs, codes + output_codes, *grouping, *options, *settings


def decode(tensors: Sequence[Any], codes: Sequence[int], *rest: Any) -> Call:
    a, b, bias, c, scale_a, scale_b, bounds, indices, out, preact_out = unflatten(tensors, codes[:_ARGUMENTS])
    if len(codes) > _ARGUMENTS:
        b, scale_b = from_tensors((b, *scale_b), codes[_ARGUMENTS]), None
    layout, host_bounds, cumulative, host_indices, zero_spare = rest[:5]
    transposed, fast_accum, alpha, beta, dtype, *settings = rest[5:]
    grouping = layout and decode_grouping(bounds, host_bounds, cumulative, indices, host_indices, layout, zero_spare)
    epilogue = pack(Epilogue, (bias, decode_activation(*settings[:2]), c, alpha, beta, dtype))
    operands = pack(Operand, (a, scale_a, False)), pack(Operand, (b, scale_b, transposed))
    return pack(Call, (*operands, epilogue, decode_request(*settings[2:]), grouping, out, preact_out, fast_accum, None))


def _compute(call: Call, prepared: eager.Prepared, rows: int, preact_dtype: torch.dtype | None) -> tuple[Tensor, Any]:
    if preact_dtype is None:
        return prepared.runner(prepared, call, rows), None
    a = first(call.a.values)
    preact = a.new_empty(eager.with_rows(prepared.checked.preact_shape, a, rows), dtype=preact_dtype)
    return eager.run(call.with_outputs(None, preact)), preact


def _run(inputs: list[Tensor], preact_dtype: torch.dtype | None, *rest: Any) -> tuple[Tensor, Tensor]:
    repeat = repeats.NEVER
    if preact_dtype is None and rest[0] in _PLAIN_CODES:
        a, b, bias = inputs[0], inputs[1], inputs[2] if len(inputs) > 2 else None
        repeat = repeats.find(rest[1:], a, b, bias)
        if repeat.run is not None:
            result = repeat.run(a, b, bias)
            return result, result.new_empty(0)
    call = decode(inputs, *rest)
    prepared, rows = eager.prepare(call)
    result, preact = _compute(call, prepared, rows, preact_dtype)
    if repeat.is_new:
        repeat.learn(repeats.product(call, prepared, rows, result))
    return result, result.new_empty(0) if preact is None else preact


def _run_fake(inputs: list[Tensor], preact_dtype: torch.dtype | None, *rest: Any) -> tuple[Tensor, Tensor]:
    checked = check(decode(inputs, *rest))
    result = inputs[0].new_empty(checked.shape, dtype=checked.dtype)
    return result, result.new_empty(0 if preact_dtype is None else checked.preact_shape, dtype=preact_dtype)


def _run_out(inputs: list[Tensor], outputs: list[Tensor], *rest: Any) -> None:
    call = decode(inputs + outputs, *rest)
    try:
        eager.run(call)
    except OverlapError:
        # Inductor drops a caller's `out = a.clone()` when nothing reads `a` afterwards, and passes `a` for both.
        passes = passes_for(outputs[0], call.request)
        copies = [passes.clone(each) if each.is_floating_point() and each.itemsize > 1 else each for each in inputs]
        eager.run(decode(copies + outputs, *rest))


def _run_out_fake(inputs: list[Tensor], outputs: list[Tensor], *rest: Any) -> None:
    check(decode(inputs + outputs, *rest))


def _run_batched(info: Any, dims: tuple[Any, ...], rest: tuple[Any, ...], *inputs: Tensor) -> Any:
    """Under `vmap`, the mapped dimension of a dense product becomes its outermost batch dimension."""
    dims, codes = dims[1:], rest[1]
    a_dim, b_dim, bias_dim, _ = unflatten(dims, codes[:4])
    if bias_dim is not None or (a_dim is None and b_dim is None) or rest[2] is not None or len(codes) > _ARGUMENTS:
        # One call has one bias and one quantised weight, and takes its batch from the operands alone.
        calls = [
            _matmul(
                [each if dim is None else each.select(dim, at) for each, dim in zip(inputs, dims, strict=True)], *rest
            )
            for at in range(info.batch_size)
        ]
        return tuple(torch.stack(outputs) for outputs in zip(*calls, strict=True)), (0, 0)
    rank = max(inputs[0].dim() - (a_dim is not None), inputs[1].dim() - (b_dim is not None))
    moved = [
        each if dim is None else each.movedim(dim, 0)[(slice(None), *[None] * (rank + 1 - each.dim()))]
        for each, dim in zip(inputs, dims, strict=True)
    ]
    return _matmul(moved, *rest), (0, None if rest[0] is None else 0)


def _save(ctx: Any, forward: gradients.ForwardCall, *tensors: Any) -> None:
    ctx.forward_call, kept = forward, gradients.tensors_to_save(forward, *tensors)
    ctx.set_materialize_grads(False)
    ctx.weight_code = None
    if forward.has_lists:
        kept, ctx.codes = flatten(kept)
    elif isinstance(kept[1], Quantized):
        weight, ctx.weight_code = as_tensors(kept[1])
        kept = (kept[0], None, *kept[2:], *weight)
    ctx.save_for_backward(*kept)


def _differentiate(ctx: Any, grad: Tensor | None, _preact_grad: Any = None) -> tuple[Tensor | None, ...]:
    """One argument comes before the tensors."""
    if grad is None:
        return (None,) * len(ctx.needs_input_grad)
    forward, saved = ctx.forward_call, ctx.saved_tensors
    if forward.has_lists:
        saved = unflatten(saved, ctx.codes)
    elif ctx.weight_code is not None:
        saved = (saved[0], from_tensors(saved[6:], ctx.weight_code), *saved[2:6])
    needed = needed_gradients(ctx)[1 : len(forward.needed) + 1]
    grads = gradients.backward(multiply, forward, saved, needed, grad)
    return (None, *grads, *[None] * (len(ctx.needs_input_grad) - 1 - len(grads)))


def _setup_context(ctx: Any, arguments: tuple[Any, ...], outputs: tuple[Tensor, Tensor]) -> None:
    (preact_dtype, *rest), *inputs = arguments
    call = decode(inputs, *rest)
    if isinstance(call.b.values, Quantized):  # a program that was traced without gradients has not checked this
        with torch.enable_grad():
            weight_only.check_frozen("b", call.b.values)
    ctx.mark_non_differentiable(outputs[1])
    forward = gradients.describe(call, ctx.needs_input_grad[1:], for_backward(call.request, outputs[0]))
    _save(ctx, forward, *call.matrices[:3], preact_dtype and outputs[1], *(call.grouping or Grouping()).vectors)


def _compute_and_save(
    call: Call, prepared: eager.Prepared, rows: int, preact_dtype: torch.dtype | None, ctx: Any, *inputs: Tensor
) -> Any:
    result, preact = _compute(call, prepared, rows, preact_dtype)
    needed, groups = ctx.needs_input_grad, call.grouping
    on_host = groups and [tuple(each) for each in groups.vectors if isinstance(each, (list, tuple))]
    beyond_key = (needed, inputs[0].shape, call.epilogue[3:5], on_host)
    known, forward = prepared.recorded
    if known != beyond_key:
        recorded = _as_recorded(call, prepared.checked)
        forward = gradients.describe(recorded, needed[1:], recorded.request)
        prepared.recorded = beyond_key, forward
    _save(ctx, forward, *call.matrices[:3], preact, *(groups.vectors if groups else ()))
    if preact is None:
        return result
    ctx.mark_non_differentiable(preact)
    return result, preact


class _Recorded(torch.autograd.Function):
    """The operator `matmul` and its gradient without the dispatcher's cost, for when only autograd watches."""

    @staticmethod
    def forward(ctx: Any, run_and_save: Callable[..., Any], *inputs: Tensor | None) -> Any:
        return run_and_save(ctx, *inputs)

    backward = staticmethod(_differentiate)


# `Function.apply` first prepares for `torch.func`, under which calls go to the dispatcher.
_apply_recorded: Any = super(torch.autograd.Function, _Recorded).apply


_matmul = define(
    f"matmul(Tensor[] inputs, ScalarType? preact_dtype, {SCHEMA}) -> (Tensor, Tensor)",
    _run,
    _run_fake,
    Gradient(_setup_context, _differentiate, _run_batched),
    multiply_adds=lambda inputs, _, *rest: flops.multiply_adds_of(decode(inputs, *rest)),
    named=lambda inputs, _, *rest: _named(decode(inputs, *rest)),
)
_matmul_out = define(
    f"matmul_out(Tensor[] inputs, Tensor(a!)[] outputs, {SCHEMA}) -> ()",
    _run_out,
    _run_out_fake,
    multiply_adds=lambda inputs, outputs, *rest: flops.multiply_adds_of(decode(inputs + outputs, *rest)),
    named=lambda inputs, outputs, *rest: _named(decode(inputs + outputs, *rest)),
)
