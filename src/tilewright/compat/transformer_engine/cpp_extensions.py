"""`general_grouped_gemm`, in a module of the name that TransformerEngine keeps it under."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

import tilewright as tw
from tilewright.compat.transformer_engine import float8
from tilewright.compat.transformer_engine import gemm_checks as checks
from tilewright.compat.transformer_engine.column_sums import column_sums
from tilewright.spec.problem import MAX_LISTED

__all__ = ["general_grouped_gemm"]

Tensors = Sequence[Tensor]


@torch.compiler.disable
@torch.no_grad()
def general_grouped_gemm(
    A: Tensors, B: Tensors, out: Tensors, *arguments: Any, **keywords: Any
) -> tuple[Tensors, Tensors, Tensors]:
    """Write one product for each group to `out`. The letters are those of column-major BLAS, so `B` is on the left:

        layout="TN"   B[i] @ A[i].T   forward
        layout="NN"   B[i] @ A[i]     the gradient of the input
        layout="NT"   B[i].T @ A[i]   the gradient of the weight

    After `out` come the arguments of any one release. Only `quantization_params` is read, and it must hold Nones.

        2.0 to 2.9    out_dtype, workspaces
        2.10          out_dtype
        from 2.11     quantization_params, out_dtype

    Then come `layout="TN", m_splits=None, gelu=False, grad=False, accumulate=False, bias=None, use_bias=False,
    use_split_accumulator=False, D_dtype=None, single_output=False`. The tensors give the sizes and the result's dtype.

    `A` and `B` may both hold `Float8Tensor`s, with one scale each. Their sums then keep only the tensor cores' 14 bits,
    unless `use_split_accumulator`.

    Returns:
        `out`; the biases, or with `grad` their gradients; and the GELU's arguments. A list that is not used holds an
        empty tensor for each group.

    Raises:
        TypeError, ValueError: For a wrong or unsupported argument, before anything is launched.
    """
    names = _leading_names(arguments)
    leading, rest = dict(zip(names, arguments, strict=False)), list(arguments[len(names) :])
    return _general_grouped_gemm(A, B, out, *rest, **leading | keywords)


def _leading_names(arguments: Sequence[Any]) -> tuple[str, ...]:
    """Of the positional arguments between `out` and `layout`, which their types tell apart."""
    first, second, *_ = (*arguments, None, None)
    if isinstance(first, (list, tuple)) or isinstance(second, torch.dtype):
        return "quantization_params", "out_dtype"
    return ("out_dtype",) if isinstance(second, str) else ("out_dtype", "workspaces")


def _general_grouped_gemm(
    A: Tensors,
    B: Tensors,
    out: Tensors,
    layout: str = "TN",
    m_splits: Sequence[int] | None = None,
    gelu: bool = False,
    grad: bool = False,
    accumulate: bool = False,
    bias: Any = None,
    use_bias: bool = False,
    use_split_accumulator: bool = False,
    D_dtype: Any = None,
    single_output: bool = False,
    *,
    quantization_params: Sequence[None] | None = None,
    out_dtype: torch.dtype | None = None,
    workspaces: Tensors | None = None,
) -> tuple[Tensors, Tensors, Tensors]:
    checks.check_options(layout, gelu, grad, accumulate, use_bias, quantization_params)
    quantized = (A, B) if float8.are_float8(A) or float8.are_float8(B) else None
    if quantized:
        if use_bias and grad:
            raise ValueError("use_bias=True with grad=True cannot sum FP8 gradients; sum them before you quantise them")
        A, B = map(float8.values_of, "AB", quantized, checks.depth_dims(layout))
    checks.check_operands(A, B, layout, quantized is not None)
    cuts_k, adds_bias = layout == "NT", use_bias and not grad
    lefts, rights = [b.mT for b in B] if cuts_k else B, [a.mT for a in A] if layout == "TN" else A
    shapes = [(left.shape[0], right.shape[1]) for left, right in zip(lefts, rights, strict=True)]
    checks.check_outputs(out, shapes, A[0], single_output, D_dtype)
    if adds_bias:
        checks.check_list("bias", bias, len(A), A[0])
        checks.check_shapes("bias", bias, [shape[1:] for shape in shapes])

    preact_dtype = bias[0].dtype if adds_bias else torch.bfloat16
    preacts = [each.new_empty(each.shape, dtype=preact_dtype) for each in out] if gelu else []
    bias_grads: list[Tensor] = []
    scales = float8.scales_of_groups(*quantized, [not b.numel() for b in B]) if quantized else None

    def results_of(buffers: Tensors, run: slice) -> Tensor | Tensors:
        return _span_of(buffers[0], shapes, run, cuts_k) if single_output else buffers[run]

    for run in _runs(shapes if cuts_k else [right.shape for right in rights]):
        target = results_of(out, run)
        tw.grouped_matmul(
            lefts[run],
            rights[run],
            bias=bias[run] if adds_bias else None,
            activation="gelu_tanh" if gelu else None,
            c=target if accumulate else None,
            out=target,
            preact_out=results_of(preacts, run) if gelu else None,
            scale_a=None if scales is None else scales.new_ones(1),
            scale_b=None if scales is None else scales[run],
            fast_accum=scales is not None and not use_split_accumulator,
        )
        if use_bias and grad:
            bias_grads += column_sums(B[run], [len(b) for b in B[run]], out[0].dtype)
    unused = [torch.empty(0)] * len(A)
    return out, bias if adds_bias else bias_grads or unused, preacts or unused


def _runs(weight_shapes: Sequence[tuple[int, ...]]) -> Iterator[slice]:
    """Neighbouring groups that one launch can take, as they differ in one dimension only. Usually that is all."""
    start = 0
    for _, alike in itertools.groupby(weight_shapes):
        end = start + len(list(alike))
        yield from (slice(first, min(first + MAX_LISTED, end)) for first in range(start, end, MAX_LISTED))
        start = end


def _span_of(single: Tensor, shapes: Sequence[tuple[int, int]], run: slice, cuts_k: bool) -> Tensor:
    """A run's results, as a stack or a matrix, in a tensor that holds all groups' back to back."""
    start, own = sum(rows * columns for rows, columns in shapes[: run.start]), shapes[run]
    height, width = sum(rows for rows, _ in own), own[0][1]
    span = single.view(-1)[start : start + height * width]
    return span.view(len(own), *own[0]) if cuts_k else span.view(height, width)
