"""The public grouped product."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled
from torch.nn import ParameterList

from tilewright.lowering.grouped_call import Indices, Matrices
from tilewright.ops import requests
from tilewright.ops.as_operators import second_dtype
from tilewright.ops.autocast import autocast
from tilewright.ops.bypass import needs_dispatcher
from tilewright.ops.checks import Options, as_factor
from tilewright.ops.grouped import as_operators, calls, dispatch
from tilewright.ops.grouped.arguments import Grouping, Operand, Tensors, first, flatten, is_listed, members
from tilewright.ops.grouped.bounds import check_values, grouping_of, host_values, stays_on_device
from tilewright.ops.grouped.checks import check_grouped, check_lengths
from tilewright.ops.grouped.lists import as_list
from tilewright.ops.grouped.quantized import holds_quantized, take_apart_in_groups
from tilewright.ops.grouped.shapes import Shapes
from tilewright.ops.passes.choice import passes_for
from tilewright.spec.plan import Grid, Plan
from tilewright.spec.problem import Device, Gated
from tilewright.spec.scaling import UNSCALED, Scales, scales_of

_LISTS = (list, tuple, ParameterList)


def grouped_matmul(
    a: Operand,
    b: Operand,
    offs: Indices | np.ndarray | None = None,
    *,
    sizes: Indices | np.ndarray | None = None,
    weight_indices: Indices | np.ndarray | None = None,
    bias: Matrices | None = None,
    activation: str | Gated | None = None,
    c: Matrices | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    out: Matrices | None = None,
    out_dtype: torch.dtype | None = None,
    preact_out: Matrices | None = None,
    scale_a: Tensor | None = None,
    scale_b: Tensor | None = None,
    fast_accum: bool = False,
    sms: int | None = None,
    schedule: str | Grid | Plan = "auto",
    batch_invariant: bool = False,
    backend: str = "auto",
) -> Any:
    """Compute `matmul` for each of G groups, of any sizes, at once. With `s` for the span of group g:

        a          b          result     group g
        [M, K]     [G, K, N]  [M, N]     out[s] = a[s] @ b[g]           ragged rows
        [M, K]     [K, N]     [G, M, N]  out[g] = a[:, s] @ b[s]        ragged K
        [G, M, K]  [K, N]     [M, N]     out[:, s] = a[g] @ b[:, s]     ragged columns
        [G, M, K]  [G, K, N]  [G, M, N]  out[g] = a[g] @ b[g]           slabs; `sizes[g]` rows of each count

    Rows and columns in no group are `beta * c`, or zero, and whatever `a` or the gradient holds there is ignored.
    `a`, `b`, `bias`, `c`, `out` and `preact_out` may each be a list: of the members of a stack, or of the pieces of a
    matrix that is cut. Pieces give the groups' sizes themselves, and `offs` or `sizes` can only repeat them. So slabs
    are masked only if `a` is one tensor, and a ragged K takes both operands as lists or neither. Beside a 3D `a`, a
    list `b` holds the slabs' weights, unless `offs` or `out` shows that it holds pieces of columns.

    Gradients flow to `a`, `b`, `bias` and `c`, in reverse mode and outside `torch.func`. With `weight_indices` or
    masked slabs, those of `b` and `bias` first sort copies of the rows. Keywords not described here are those of
    `matmul`.

    Args:
        offs: Where each group ends. An int32 or int64 tensor on the operands' GPU is never read by the host, unless
            `TILEWRIGHT_CHECK=1` is set or torch is the backend, and bad values in it are clamped. Bad values in a list,
            an array or a CPU tensor raise.
        sizes: The size of each group, in place of `offs`.
        weight_indices: The weight and bias of each group, which are then `[W, ...]`. An index outside `[0, W)` leaves
            its rows in no group. Under ragged columns the weights are in `a`; ragged K has none.
        bias: `[N]`, or a row for each weight: `[W, N]`, `[G, N]` under ragged K, and only `[W, M]` under ragged
            columns.
        activation: As in `matmul`, but not a gated one under ragged columns.
        a, b: 8-bit ones may be `Quantized`, or lists of such. Over a ragged K, scales in blocks need lists.
        scale_a: For a bare `a`, as in `matmul`, in one tensor. A stack's scales lead with its first dimension, as in
            `[G, 1, N]` or `[G, K/128, N/128]`; `[G]` and `[G, N]` will do too. Over a ragged K, blocks restart at each
            group and lie end to end, and other scales may be `[G, 1, 1]`, `[G, M, 1]` or `[G * M]`.
        scale_b: Likewise.

    Returns:
        `out`, or a new contiguous tensor. If the operand that carries the groups is a list, the result is a list of
        views of that tensor.

    Raises:
        TypeError, ValueError: For a wrong argument, before anything is launched.

    Example:
        >>> x, experts = torch.randn(10, 8), torch.randn(3, 8, 6)
        >>> grouped_matmul(x, experts, sizes=[7, 0, 3], activation="swiglu").shape
        torch.Size([10, 3])
    """
    options = Options(activation, out_dtype, sms, schedule, batch_invariant, backend)
    alpha, beta = as_factor("alpha", alpha), as_factor("beta", beta)
    tensors = Tensors(a, b, bias, c, out, preact_out)  # type: ignore[arg-type]
    grouping = grouping_of(offs, sizes, weight_indices)
    if holds_quantized(a) or holds_quantized(b):
        tensors, scale_a, scale_b = take_apart_in_groups(tensors, grouping, scale_a, scale_b, options)
    tensors, flat = _prepared(tensors, options)
    scales = scales_of(scale_a, scale_b, fast_accum)
    if needs_dispatcher(*flat, *grouping.tensors, scale_a, scale_b):
        checked, result = as_operators.run(tensors, grouping, alpha, beta, options, scales)
    elif flat is tensors and _is_plain(tensors, grouping, scales):  # only lists are flattened
        return calls.run_plain(tensors, grouping, alpha, beta, options)
    else:
        checked = calls.check(tensors, grouping, alpha, beta, options, None, scales)
        result = calls.run(tensors, grouping, alpha, beta, checked, scales)
    if out is None and _gives_list(tensors, checked.shapes):
        passes = passes_for(result, requests.to_record(checked.request))
        return as_list(passes, result, checked.shapes.form, checked.shapes.pieces)
    return result


def explain_grouped(
    tensors: Tensors,
    grouping: Grouping,
    alpha: float,
    beta: float,
    options: Options,
    eight_bit: tuple[Tensor | None, Tensor | None, bool],
    device: str | Device | torch.device | None,
) -> Plan:
    """`eight_bit` holds `scale_a`, `scale_b` and `fast_accum`."""
    tensors, scale_a, scale_b = take_apart_in_groups(tensors, grouping, *eight_bit[:2], options)
    scales = scales_of(scale_a, scale_b, eight_bit[2])
    tensors, flat = _prepared(tensors)
    checked = check_grouped(tensors, grouping, alpha, beta, options, None, scales)
    shapes, values = checked.shapes, host_values(grouping.bounds)
    if values is not None:
        check_values(values, grouping, shapes.form, shapes.extent)

    a, b, bias, c, out, preact_out = tensors
    if out is None:
        out = torch.empty(shapes.result, dtype=checked.dtype, device="meta")
    if torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in flat):
        dtype = second_dtype(first(a), first(preact_out), checked.activation, checked.dtype, differentiable=True)
        preact_out = None if dtype is None else torch.empty(shapes.preact, dtype=dtype, device="meta")
    call = calls.call_of(Tensors(a, b, bias, None if beta == 0 else c, out, preact_out), grouping, checked, scales)
    calls.check_blocks_of_k(call, values)
    return dispatch.plan_for(call, alpha, checked.request, device)


def _prepared(tensors: Tensors, options: Options | None = None) -> tuple[Tensors, Any]:
    """The arguments after autocast, and all that they hold, with or without Nones."""
    has_lists = any(isinstance(each, _LISTS) for each in tensors if each is not None)
    if has_lists:
        tensors = Tensors(*map(_plain, tensors))
        check_lengths(tensors)
    if tensors.out is None and _is_any_autocast_enabled():
        a, b, bias = (
            [autocast(member, options) for member in members(each)] if is_listed(each) else autocast(each, options)
            for each in tensors[:3]
        )
        tensors = Tensors(a, b, bias, tensors.c, None, tensors.preact_out)
    return tensors, flatten(tensors)[0] if has_lists else tensors


def _plain(argument: Any) -> Any:
    return list(argument) if isinstance(argument, ParameterList) else argument


def _is_plain(tensors: Tensors, grouping: Grouping, scales: Scales) -> bool:
    """Of a call with no lists: it has no addend, output or scale, and the host reads none of its values."""
    bounds, _, indices = grouping
    return (
        tensors.c is tensors.out is tensors.preact_out is None
        and scales is UNSCALED
        and stays_on_device(bounds)
        and (indices is None or stays_on_device(indices))
    )


def _gives_list(tensors: Tensors, shapes: Shapes) -> bool:
    return is_listed(tensors.b if shapes.form == "columns" else tensors.a)
