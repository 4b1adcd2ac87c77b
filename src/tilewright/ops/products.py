"""The public products. Each builds one `Call`, and runs it eagerly or through the operators.

A plain call first looks for a shorter way.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled
from torch.compiler import is_dynamo_compiling
from torch.nn import ParameterList

from tilewright.ops import eager, operators, plain, repeats, requests
from tilewright.ops.autocast import autocast
from tilewright.ops.auxiliary import passes_for
from tilewright.ops.bypass import DISPATCHER, watcher_of
from tilewright.ops.call_check import check, check_lengths
from tilewright.ops.checks import as_factor
from tilewright.ops.dtensors import products as on_dtensors
from tilewright.ops.dtensors.sharding import holds_dtensor
from tilewright.ops.fp8 import linear as in_fp8
from tilewright.ops.fp8.checks import check_precision_name
from tilewright.ops.group_bounds import grouping_of
from tilewright.ops.group_gradients import as_list
from tilewright.ops.quantized_operands import holds_quantized, refuse_turnable_scale, without_quantized
from tilewright.ops.repeats import NEVER
from tilewright.ops.weight_only import is_weight_only
from tilewright.spec.call import Call, Epilogue, Indices, Matrices, Operand, is_listed, pack
from tilewright.spec.plan import Grid, Plan, Request
from tilewright.spec.problem import Device, Gated
from tilewright.spec.quantized import Quantized, check_quantized

GroupedOperand = Matrices | Quantized | Sequence[Quantized]
_ONE = 1.0
"""The default factor, which is known by its identity. Any other goes through the checks."""
_LISTS = (list, tuple, ParameterList)


def matmul(
    a: Tensor | Quantized,
    b: Tensor | Quantized,
    *,
    bias: Tensor | None = None,
    activation: str | Gated | None = None,
    c: Tensor | None = None,
    alpha: float = _ONE,
    beta: float = _ONE,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    preact_out: Tensor | None = None,
    scale_a: Tensor | None = None,
    scale_b: Tensor | None = None,
    fast_accum: bool = False,
    sms: int | None = None,
    schedule: str | Grid | Plan = "auto",
    batch_invariant: bool = False,
    backend: str = "auto",
) -> Tensor:
    """Compute `activation(alpha * (a @ b) + bias) + beta * c` in fp32, and round it once.

    Gradients flow to `a`, `b`, `bias` and `c`, and their products keep `backend`, `sms`, `batch_invariant` and a named
    `schedule`. Under autocast, `a`, `b` and `bias` are cast first, unless `out` is given. A budget covers those casts
    and the whole backward pass, but only the products of one that `create_graph` or `torch.func` records.

    Args:
        a: `[..., M, K]` or `[K]`, in bf16, fp16, fp32, FP8 (e4m3fn or e5m2) or int8, with any strides. fp32 follows
            torch's TF32 setting. An 8-bit operand is a `Quantized`, or bare values; its product has no gradient.
        b: `[..., K, N]` or `[K]`, in the dtype of `a`, or in the other FP8. Batch dimensions broadcast as in
            `torch.matmul`. Beside a 16-bit `a` it may be one `Quantized` matrix of 4 or 8 bits: the product is then
            that with `b.dequantize(a.dtype)`, and `b` is frozen.
        bias: `[N]`, in any float dtype.
        activation: `relu`, `gelu`, `gelu_tanh` or `silu`; or a gated one, which leaves N/2 columns: `swiglu`,
            `geglu`, `geglu_tanh` (gate columns first), or a `Gated`.
        c: An addend in any float dtype that broadcasts to the result. It may be `out`.
        alpha: Scales the product.
        beta: Scales `c`. With 0, `c` is not read.
        out: Receives the result and sets its dtype. Any strides will do that overlap neither themselves nor an input.
            It cannot be used when a gradient is needed.
        out_dtype: bf16, fp16 or fp32; by default the dtype of `a`, and bf16 for 8-bit operands. int8 without scales
            gives exact int32 by default, which takes no epilogue.
        preact_out: Receives `alpha * (a @ b) + bias`, for a hand-written backward. No gradient flows through it.
        scale_a: fp32 factors that dequantise a bare 8-bit `a`, with any strides. The shape gives the kind: one element;
            `[..., M, 1]` or `[M]`; or for FP8 in blocks, `[..., M, K/128]` or `[..., M/128, K/128]`, rounded up.
        scale_b: Likewise: one element, `[..., 1, N]` or `[N]`, `[..., K/128, N/128]` or `[..., K/128, N]`.
        fast_accum: Leave the whole of an FP8 sum to the tensor cores, which keep about 14 bits. By default it moves
            to fp32 every 128 of K, as it always does with scales in blocks.
        sms: Use at most this many SMs. None, 0 or more than the card has means all. An enclosing `sm_budget` and the
            stream's partition limit the call too.
        schedule: `auto`, `data_parallel`, `split_k`, `stream_k` or `dynamic`; a `Grid`; or a `Plan` from `explain`,
            to pin it.
        batch_invariant: Make the bits of each row of the result, and of the gradient of `a`, independent of the
            other rows and of `sms`.
        backend: `auto`, `hopper`, `triton` or `torch`. A named backend runs or raises.

    Returns:
        `out`, or a new contiguous tensor.

    Raises:
        TypeError, ValueError: For a wrong argument, before anything is launched.

    Example:
        >>> x, w = torch.randn(4, 8), torch.randn(8, 6)
        >>> matmul(x, w, activation="swiglu").shape
        torch.Size([4, 3])
    """
    repeat = NEVER
    if c is out is preact_out is scale_a is scale_b is None:
        options: tuple[Any, ...] = ("matmul", backend, schedule)
        if not (activation is out_dtype is sms is None and fast_accum is batch_invariant is False):
            options += _typed(activation, out_dtype, fast_accum, sms, batch_invariant)
        if not is_dynamo_compiling():
            if alpha is beta is _ONE and (repeat := repeats.find(options, a, b, bias)).run:
                return repeat.run(a, b, bias)
        elif (result := plain.in_graph(options, a, b, bias, alpha, beta)) is not None:
            return result
    epilogue = pack(Epilogue, (bias, activation, c, as_factor("alpha", alpha), as_factor("beta", beta), out_dtype))
    request = pack(Request, (sms, schedule, batch_invariant, backend))
    operands = pack(Operand, (a, scale_a, False)), pack(Operand, (b, scale_b, False))
    call = pack(Call, (*operands, epilogue, request, None, out, preact_out, fast_accum, None))
    if holds_dtensor(a, b, bias, c):
        return on_dtensors.product(call, _run_dense)
    return _run_dense(call, repeat)


def linear(
    x: Tensor | Quantized,
    weight: Tensor | Quantized,
    bias: Tensor | None = None,
    *,
    activation: str | Gated | None = None,
    c: Tensor | None = None,
    alpha: float = _ONE,
    beta: float = _ONE,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    preact_out: Tensor | None = None,
    scale_a: Tensor | None = None,
    scale_b: Tensor | None = None,
    fast_accum: bool = False,
    precision: str | None = None,
    sms: int | None = None,
    schedule: str | Grid | Plan = "auto",
    batch_invariant: bool = False,
    backend: str = "auto",
) -> Tensor:
    """`matmul(x, weight.mT, bias=bias, ...)`, for a weight of shape `[N, K]` as `torch.nn.Linear` keeps it.

    Nothing is copied, and the weight's gradient has the weight's layout. The keywords are those of `matmul`, whose
    errors call `x` and `weight.mT` by the names `a` and `b`. Pass a quantised weight as a `Quantized`. A bare `scale_b`
    lies as `weight.mT` does, and is refused if it would also fit `weight`.

    Args:
        precision: `fp8` quantises `x` on the way, in blocks of 1×128, and a weight that is not in FP8 already, in
            blocks of 128×128. Both backward products run in FP8 too. The weight is one matrix, and may differ from
            `x` in dtype. The result has the dtype of `x` or of autocast, and each gradient that of its tensor.
    """
    repeat = NEVER
    if c is out is preact_out is scale_a is scale_b is precision is None:
        options: tuple[Any, ...] = ("linear", backend, schedule)
        if not (activation is out_dtype is sms is None and fast_accum is batch_invariant is False):
            options += _typed(activation, out_dtype, fast_accum, sms, batch_invariant)
        if not is_dynamo_compiling():
            if alpha is beta is _ONE and (repeat := repeats.find(options, x, weight, bias)).run:
                return repeat.run(x, weight, bias)
        elif (result := plain.in_graph(options, x, weight, bias, alpha, beta)) is not None:
            return result
    epilogue = pack(Epilogue, (bias, activation, c, as_factor("alpha", alpha), as_factor("beta", beta), out_dtype))
    request = pack(Request, (sms, schedule, batch_invariant, backend))
    if scale_b is not None:
        refuse_turnable_scale(weight, scale_b)
    if precision is None and is_weight_only(x, weight):
        b = pack(Operand, (weight, scale_b, True))
    elif isinstance(weight, Quantized):
        check_quantized("weight", weight)
        b = Operand(weight.mT if weight.values.dim() > 1 else weight, scale_b)
    else:
        b = pack(Operand, (weight, scale_b, isinstance(weight, Tensor) and weight.dim() > 1))
    a = pack(Operand, (x, scale_a, False))
    call = pack(Call, (a, b, epilogue, request, None, out, preact_out, fast_accum, None))
    if precision is not None:
        check_precision_name(precision)
    quantizes_x = precision is not None and in_fp8.quantizes_x(x)
    if holds_dtensor(x, weight, bias, c):
        return on_dtensors.product(call, in_fp8.linear if quantizes_x else _run_dense)
    return in_fp8.linear(call) if quantizes_x else _run_dense(call, repeat)


def grouped_matmul(
    a: GroupedOperand,
    b: GroupedOperand,
    offs: Indices | np.ndarray | None = None,
    *,
    sizes: Indices | np.ndarray | None = None,
    weight_indices: Indices | np.ndarray | None = None,
    zero_spare: bool = True,
    bias: Matrices | None = None,
    activation: str | Gated | None = None,
    c: Matrices | None = None,
    alpha: float = _ONE,
    beta: float = _ONE,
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
        zero_spare: With False, rows in no group keep what `out` and `preact_out` held, whatever `c` is, and cost no
            work. It needs `out`.
        bias: `[N]`, or a row for each weight: `[W, N]`, `[G, N]` under ragged K, and only `[W, M]` under ragged
            columns.
        activation: As in `matmul`, but not a gated one under ragged columns.
        a, b: 8-bit ones may be `Quantized`, or lists of such. Over a ragged K, scales in blocks need lists.
            Beside a 16-bit `a`, a stack `b` may be a frozen `Quantized` of 4 or 8 bits; nothing is then a list.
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
    repeat = NEVER
    if not is_dynamo_compiling() and c is out is preact_out is scale_a is scale_b is None and alpha is beta is _ONE:
        options: tuple[Any, ...] = ("sizes" if offs is None else "offs", backend, schedule)
        if not (activation is out_dtype is sms is None and fast_accum is batch_invariant is False):
            options += _typed(activation, out_dtype, fast_accum, sms, batch_invariant)
        if weight_indices is None and zero_spare is True and (offs is None) != (sizes is None):
            bounds = sizes if offs is None else offs
            if (repeat := repeats.find(options, a, b, bias, bounds)).run:
                return repeat.run(a, b, bias, bounds)
    epilogue = pack(Epilogue, (bias, activation, c, as_factor("alpha", alpha), as_factor("beta", beta), out_dtype))
    request = pack(Request, (sms, schedule, batch_invariant, backend))
    grouping = grouping_of(offs, sizes, weight_indices, zero_spare)
    operands = pack(Operand, (a, scale_a, False)), pack(Operand, (b, scale_b, False))
    call = pack(Call, (*operands, epilogue, request, grouping, out, preact_out, fast_accum, None))
    if holds_dtensor(a, b, bias, c):
        return on_dtensors.product(call, _run_grouped)
    return _run_grouped(call, repeat)


def _run_grouped(call: Call, repeat: repeats.Repeat = NEVER) -> Any:
    (a, b, bias, c, out, preact_out), request = call.matrices, call.request
    is_plain = isinstance(a, Tensor) and isinstance(b, Tensor) and bias is c is out is preact_out is None
    has_lists = not is_plain and any(isinstance(each, _LISTS) for each in call.matrices)
    if has_lists:
        call = _with_plain_lists(call)
    elif not is_plain:
        call = _as_run(call)
    if out is None and _is_any_autocast_enabled():
        call = _after_autocast(call, request)
    if watcher := watcher_of(call.tensors):
        result, checked = operators.run(call, watcher == DISPATCHER)
    elif has_lists:
        result, checked = eager.run(call), eager.prepare(call)[0].checked
    else:
        result = eager.run(call)
    if repeat.is_new:
        repeat.learn(plain.repeater(call, result))
    if not has_lists:
        return result
    assert checked.groups is not None
    layout, pieces = checked.groups.layout, checked.groups.pieces
    if out is None and is_listed(call.b.values if layout == "columns" else call.a.values):
        return as_list(passes_for(result, requests.to_record(checked.request)), result, layout, pieces)
    return result


def explain(
    a: GroupedOperand,
    b: GroupedOperand,
    *,
    device: str | Device | torch.device | None = None,
    offs: Indices | np.ndarray | None = None,
    sizes: Indices | np.ndarray | None = None,
    weight_indices: Indices | np.ndarray | None = None,
    zero_spare: bool = True,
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
) -> Plan:
    """The plan by which `matmul` would run these arguments. Nothing is computed, so meta tensors will do.

    `str(plan)` gives the reasons and the runners-up, and `matmul(..., schedule=plan)` pins it. With `offs`, `sizes`,
    `weight_indices` or a list of matrices, the plan is that of `grouped_matmul`.

    Args:
        device: The card to plan for: a name such as `h100`, which needs no GPU, or a torch device. By default, that
            of the tensors. The other arguments are those of `matmul`.

    Example:
        >>> a = torch.empty(1100, 4096, dtype=torch.bfloat16, device="meta")
        >>> b = torch.empty(4096, 4096, dtype=torch.bfloat16, device="meta")
        >>> explain(a, b, device="h100", schedule="stream_k").backend
        'hopper'
    """
    epilogue = pack(Epilogue, (bias, activation, c, as_factor("alpha", alpha), as_factor("beta", beta), out_dtype))
    request = pack(Request, (sms, schedule, batch_invariant, backend))
    grouping = grouping_of(offs, sizes, weight_indices, zero_spare)
    call = Call(Operand(a, scale_a), Operand(b, scale_b), epilogue, request, grouping, out, preact_out, fast_accum)
    if any(map(_lists_matrices, call.matrices)) or grouping.bounds is not None or grouping.weight_indices is not None:
        call = _with_plain_lists(call)
    else:
        call = _as_run(call._replace(grouping=None))
    if out is None and _is_any_autocast_enabled():
        call = _after_autocast(call, None)
    checked = check(call)
    if torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in call.tensors):
        dtype = operators.second_dtype(call, checked, differentiable=True)
        call = call._replace(preact_out=dtype and torch.empty(checked.preact_shape, dtype=dtype, device="meta"))
    return eager.plan_for(call, checked, device)


def normalized(call: Call) -> Call:
    """A call without groups, with no `Quantized` and after autocast."""
    if isinstance(call.a.values, Quantized) or isinstance(call.b.values, Quantized):
        call = without_quantized(call)
    return _after_autocast(call, call.request) if call.out is None and _is_any_autocast_enabled() else call


def _typed(*options: Any) -> tuple[Any, ...]:
    """For a key, in which 1.0 and True would equal 1, though they may be invalid."""
    return (*options, *[type(each) for each in options])


def _run_dense(call: Call, repeat: repeats.Repeat = NEVER) -> Tensor:
    if isinstance(call.a.values, Quantized) or isinstance(call.b.values, Quantized):
        call = _as_run(call)
    if call.out is None and _is_any_autocast_enabled():
        call = _after_autocast(call, call.request)
    watcher = watcher_of(call.tensors)
    result = operators.run(call, watcher == DISPATCHER)[0] if watcher else eager.run(call)
    if repeat.is_new:
        repeat.learn(plain.repeater(call, result))
    return result


def _with_plain_lists(call: Call) -> Call:
    """A grouped call as it is run, with no `ParameterList`."""
    call = call.with_matrices(*[list(each) if isinstance(each, ParameterList) else each for each in call.matrices])
    call = _as_run(call)
    check_lengths(call.matrices)
    return call


def _as_run(call: Call) -> Call:
    """The call with each `Quantized` taken apart, unless it is a weight beside 16-bit tokens."""
    a, b = call.a.values, call.b.values
    return without_quantized(call) if (holds_quantized(a) or holds_quantized(b)) and not is_weight_only(a, b) else call


def _after_autocast(call: Call, request: Request | None) -> Call:
    a, b, bias, *others = call.matrices
    cast = [
        [autocast(member, request) for member in each] if is_listed(each) else autocast(each, request)
        for each in (a, b, bias)
    ]
    return call.with_matrices(*cast, *others)


def _lists_matrices(argument: Any) -> bool:
    return isinstance(argument, _LISTS) and any(isinstance(member, (Tensor, Quantized)) for member in argument)
