"""The public dense products."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled

from tilewright.lowering.grouped_call import Indices, Matrices
from tilewright.ops import as_operators, eager
from tilewright.ops.aliasing import check_memory
from tilewright.ops.autocast import autocast
from tilewright.ops.bypass import needs_dispatcher
from tilewright.ops.checks import Options, as_factor, check_matmul
from tilewright.ops.grouped.arguments import Operand, Tensors, is_listed
from tilewright.ops.grouped.bounds import grouping_of
from tilewright.ops.grouped.matmul import explain_grouped
from tilewright.ops.quantized_operands import refuse_turnable_scale, take_apart
from tilewright.spec.plan import Grid, Plan
from tilewright.spec.problem import Device, Gated
from tilewright.spec.quantized import Quantized, check_quantized
from tilewright.spec.scaling import Scales, scales_of


def matmul(
    a: Tensor | Quantized,
    b: Tensor | Quantized,
    *,
    bias: Tensor | None = None,
    activation: str | Gated | None = None,
    c: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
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
            `torch.matmul`.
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
    options = Options(activation, out_dtype, sms, schedule, batch_invariant, backend)
    alpha, beta = as_factor("alpha", alpha), as_factor("beta", beta)
    if isinstance(a, Quantized) or isinstance(b, Quantized):
        a, b, scale_a, scale_b = take_apart(a, b, scale_a, scale_b, options)
    if out is None and _is_any_autocast_enabled():
        a, b, bias = autocast(a, options), autocast(b, options), autocast(bias, options)
    scales = scales_of(scale_a, scale_b, fast_accum)
    if needs_dispatcher(a, b, bias, c, out, preact_out, scale_a, scale_b):
        return as_operators.run(a, b, bias, c, out, preact_out, alpha, beta, options, scales)
    return eager.run(a, b, bias, c, out, preact_out, alpha, beta, options, scales)


def linear(
    x: Tensor | Quantized,
    weight: Tensor | Quantized,
    bias: Tensor | None = None,
    *,
    activation: str | Gated | None = None,
    c: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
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
    """`matmul(x, weight.mT, bias=bias, ...)`, for a weight of shape `[N, K]` as `torch.nn.Linear` keeps it.

    Nothing is copied, and the weight's gradient has the weight's layout. The keywords are those of `matmul`, whose
    errors call `x` and `weight.mT` by the names `a` and `b`. Pass an 8-bit weight as a `Quantized`. A bare `scale_b`
    lies as `weight.mT` does, and is refused if it would also fit `weight`.
    """
    if scale_b is not None:
        refuse_turnable_scale(weight, scale_b)
    return matmul(
        x,
        _transposed(weight),
        bias=bias,
        activation=activation,
        c=c,
        alpha=alpha,
        beta=beta,
        out=out,
        out_dtype=out_dtype,
        preact_out=preact_out,
        scale_a=scale_a,
        scale_b=scale_b,
        fast_accum=fast_accum,
        sms=sms,
        schedule=schedule,
        batch_invariant=batch_invariant,
        backend=backend,
    )


def _transposed(weight: Any) -> Any:
    """Anything but matrices is left as it is, for `matmul` to take or to name."""
    if isinstance(weight, Quantized):
        check_quantized("weight", weight)
        return weight.mT if weight.values.dim() > 1 else weight
    try:
        return weight.mT if isinstance(weight, Tensor) and weight.dim() > 1 else weight
    except RuntimeError:
        check_memory("weight", weight)
        raise


def explain(
    a: Operand,
    b: Operand,
    *,
    device: str | Device | torch.device | None = None,
    offs: Indices | np.ndarray | None = None,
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
    options = Options(activation, out_dtype, sms, schedule, batch_invariant, backend)
    alpha, beta = as_factor("alpha", alpha), as_factor("beta", beta)
    given: tuple[Any, ...] = (a, b, bias, c, out, preact_out)
    grouping = grouping_of(offs, sizes, weight_indices)
    if any(map(_lists_matrices, given)) or grouping.bounds is not None or grouping.weight_indices is not None:
        return explain_grouped(Tensors(*given), grouping, alpha, beta, options, (scale_a, scale_b, fast_accum), device)
    a, b, scale_a, scale_b = take_apart(a, b, scale_a, scale_b, options)
    return _explain_dense((a, b, *given[2:]), alpha, beta, options, scales_of(scale_a, scale_b, fast_accum), device)


def _lists_matrices(argument: Any) -> bool:
    is_list = is_listed(argument) and not isinstance(argument, Quantized)
    return is_list and any(isinstance(member, (Tensor, Quantized)) for member in argument)


def _explain_dense(
    tensors: tuple[Any, ...],
    alpha: float,
    beta: float,
    options: Options,
    scales: Scales,
    device: str | Device | torch.device | None,
) -> Plan:
    a, b, bias, c, out, preact_out = tensors
    if out is None and _is_any_autocast_enabled():
        a, b, bias = autocast(a), autocast(b), autocast(bias)
    checked = check_matmul(a, b, bias, c, out, preact_out, alpha, beta, options, scales)
    preact = as_operators.second_output((a, b, bias, c), preact_out, checked)
    call = eager.call_of((a, b, bias, c, out, preact), alpha, beta, checked, scales)
    return eager.plan_for(call, checked.request, device)
