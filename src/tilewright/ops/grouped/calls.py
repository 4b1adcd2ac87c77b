"""Turn real tensors into a `GroupedCall` and run it, with no dispatcher and no autograd."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.lowering.grouped_call import GroupedCall, Indices, Matrices
from tilewright.ops import eight_bit, replays
from tilewright.ops.checks import Options
from tilewright.ops.grouped import bounds, dispatch
from tilewright.ops.grouped.aliasing import check_grouped_aliasing
from tilewright.ops.grouped.arguments import Form, Grouping, Tensors, first, is_listed, members, transposed
from tilewright.ops.grouped.checks import Checked, check_grouped
from tilewright.spec.scaling import UNSCALED, Scales, arranged_in_groups, check_blocks_suffice

_MOST_SIGNATURES = 1024
_passed: dict[Any, Checked] = {}


def check(
    tensors: Tensors,
    grouping: Grouping,
    alpha: float,
    beta: float,
    options: Options,
    form: Form | None = None,
    scales: Scales = UNSCALED,
) -> Checked:
    """`check_grouped`, which a call without pieces has to pass only once for each signature."""
    try:
        signature = (
            *map(_tensor_signature, tensors),
            (_index_signature(grouping.bounds), grouping.cumulative, _index_signature(grouping.weight_indices)),
            # 1.0 and True equal 1, but are not valid everywhere that it is.
            (options, type(options.sms), type(options.batch_invariant), form),
            (alpha == 1, beta == 0, scales is UNSCALED or _scales_signature(scales)),
        )
        checked = _passed.get(signature)
    except (TypeError, AttributeError, RuntimeError):  # an argument that the checks will name
        return check_grouped(tensors, grouping, alpha, beta, options, form, scales)
    if checked is None:
        checked = check_grouped(tensors, grouping, alpha, beta, options, form, scales)
        if len(_passed) >= _MOST_SIGNATURES:
            _passed.clear()
        if checked.shapes.pieces is None:  # pieces are checked against the bounds' values, which a signature lacks
            _passed[signature] = checked
    return checked


def run(
    tensors: Tensors, grouping: Grouping, alpha: float, beta: float, checked: Checked, scales: Scales = UNSCALED
) -> Any:
    """Returns `out`, or the whole result as one new tensor."""
    a, b, bias, c, out, preact_out = tensors
    shapes = checked.shapes
    values = bounds.values_to_check(grouping.bounds)
    if values is not None:
        bounds.check_values(values, grouping, shapes.form, shapes.extent)
    if beta == 0:
        c = None
    if out is not None or preact_out is not None:
        check_grouped_aliasing(Tensors(a, b, bias, c, out, preact_out))
        if scales.given:
            named = [
                (name, each) for name, output in (("out", out), ("preact_out", preact_out)) for each in members(output)
            ]
            eight_bit.check_scales_apart(scales, named)
        torch.autograd.graph.increment_version([*members(out), *members(preact_out)])
    if out is None:
        out = first(a).new_empty(*shapes.result, dtype=checked.dtype)
    call = call_of(Tensors(a, b, bias, c, out, preact_out), grouping, checked, scales)
    check_blocks_of_k(call, values)
    dispatch.run(call, alpha, beta, checked.request)
    return out


def run_plain(tensors: Tensors, grouping: Grouping, alpha: float, beta: float, options: Options) -> Tensor:
    """`check` and `run` for a call on `a`, `b` and `bias` alone, with no lists and with its groups on the device."""
    inputs = (*tensors[:3], grouping.bounds, grouping.weight_indices)
    return replays.run(_check_and_run, inputs, (alpha, beta, grouping.cumulative, *options))


def check_blocks_of_k(call: GroupedCall, values: Sequence[int] | None) -> None:
    """`values` are those of the bounds, if the host knows them. The sizes of pieces it always knows."""
    if call.scales.given and call.cut == "depth":
        known = call.bounds if isinstance(call.bounds, (list, tuple)) else values
        if known is not None:
            check_blocks_suffice(call.scales, bounds.counts_of(known, call.cumulative))


def call_of(tensors: Tensors, grouping: Grouping, checked: Checked, scales: Scales) -> GroupedCall:
    """`tensors` has an `out`, and a `c` only if it is read."""
    a, b, bias, c, out, preact_out = tensors
    assert out is not None
    form, shape, _, weights, _, pieces, a_shape, b_shape = checked.shapes
    scales = arranged_in_groups(scales, a_shape, b_shape, weights)
    if isinstance(bias, Tensor) and bias.dim() == 1:
        bias = bias.expand(weights, -1)
    if isinstance(c, Tensor) and c.shape != shape:
        c = c.expand(shape)
    if form == "columns":
        form, (b, a, c, out, preact_out) = "rows", map(transposed, (a, b, c, out, preact_out))
        scales = scales.transposed()

    sizes, cumulative = (_for_backend(grouping.bounds, a), grouping.cumulative) if pieces is None else (pieces, False)
    indices = _for_backend(grouping.weight_indices, a)
    return GroupedCall(
        form, a, b, bias, c, out, preact_out, sizes, cumulative, indices, checked.activation, None, scales
    )


def _check_and_run(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    ends_or_sizes: Tensor,
    weight_indices: Tensor | None,
    alpha: float,
    beta: float,
    cumulative: bool,
    *options: Any,
) -> Any:
    arguments = (Tensors(a, b, bias), Grouping(ends_or_sizes, cumulative, weight_indices), alpha, beta)
    return run(*arguments, check(*arguments, Options(*options)))


def _for_backend(indices: Indices | None, a: Matrices) -> Indices | None:
    return indices.tolist() if isinstance(indices, Tensor) and indices.is_cpu and not first(a).is_cpu else indices


def _tensor_signature(tensor: Any) -> tuple[Any, ...] | None:
    if tensor is None:
        return None
    if is_listed(tensor):
        return tuple([(member.shape, member.stride(), member.dtype, member.device) for member in tensor])
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def _scales_signature(scales: Scales) -> tuple[Any, ...]:
    return _tensor_signature(scales.a), _tensor_signature(scales.b), scales.fast_accum, type(scales.fast_accum)


def _index_signature(indices: Any) -> Any:
    return len(indices) if is_listed(indices) else _tensor_signature(indices)
