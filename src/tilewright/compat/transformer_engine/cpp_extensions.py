"""`general_grouped_gemm`, in a module of the name that TransformerEngine keeps it under."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

import tilewright as tw
from tilewright.compat.transformer_engine.gradients import column_sums
from tilewright.ops.checks import check_same_dtype, check_tensor
from tilewright.spec.problem import FP8_DTYPES, INPUT_DTYPES, MAX_LISTED

__all__ = ["general_grouped_gemm"]

Tensors = Sequence[Tensor]
_ENUM_NAMES = {torch.bfloat16: "kBFloat16", torch.float16: "kFloat16", torch.float32: "kFloat32"}
_FLOAT8_DTYPES = {"kFloat8E4M3": torch.float8_e4m3fn, "kFloat8E5M2": torch.float8_e5m2}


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
    """The names of the positional arguments between `out` and `layout`, which their types tell apart."""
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
    _check_options(layout, gelu, grad, accumulate, use_bias, quantization_params)
    quantized = (A, B) if _are_float8(A) or _are_float8(B) else None
    if quantized:
        if use_bias and grad:
            raise ValueError("use_bias=True with grad=True cannot sum FP8 gradients; sum them before you quantise them")
        A, B = map(_float8_values, "AB", quantized, _depth_dims(layout))
    _check_operands(A, B, layout, quantized is not None)
    cuts_k, adds_bias = layout == "NT", use_bias and not grad
    lefts, rights = [b.mT for b in B] if cuts_k else B, [a.mT for a in A] if layout == "TN" else A
    shapes = [(left.shape[0], right.shape[1]) for left, right in zip(lefts, rights, strict=True)]
    _check_outputs(out, shapes, A[0], single_output, D_dtype)
    if adds_bias:
        _check_list("bias", bias, len(A), A[0])
        _check_shapes("bias", bias, [shape[1:] for shape in shapes])

    preact_dtype = bias[0].dtype if adds_bias else torch.bfloat16
    preacts = [each.new_empty(each.shape, dtype=preact_dtype) for each in out] if gelu else []
    bias_grads: list[Tensor] = []
    scales = _scales_of_groups(*quantized, [not b.numel() for b in B]) if quantized else None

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


def _check_options(layout: str, gelu: bool, grad: bool, accumulate: bool, use_bias: bool, quantizers: Any) -> None:
    if layout not in ("TN", "NN", "NT"):
        raise ValueError(f"layout={layout!r} is not supported; use 'TN', 'NN' or 'NT'")
    for group, quantizer in enumerate(quantizers or ()):
        if quantizer is not None:
            raise ValueError(
                f"quantization_params[{group}] is a {type(quantizer).__name__}, but 8-bit results are not supported; "
                "pass None for each group"
            )
    if gelu and grad:
        raise ValueError(
            "gelu=True with grad=True needs the saved pre-activations, which this call cannot take; "
            "pass gelu=False, and apply the GELU's derivative yourself"
        )
    if gelu and accumulate:
        raise ValueError(
            "gelu=True with accumulate=True is not supported; accumulate, and then apply the GELU yourself"
        )
    if use_bias and grad and layout != "NT":
        raise ValueError(
            f"use_bias=True with grad=True gives the bias gradient only under layout='NT', and layout={layout!r}; "
            "pass use_bias=False"
        )


def _depth_dims(layout: str) -> tuple[int, int]:
    """The dimensions of `A[i]` and `B[i]` that the product sums along."""
    return int(layout[0] == "T"), int(layout[1] == "N")


def _check_operands(A: Sequence[Tensor], B: Sequence[Tensor], layout: str, are_float8: bool) -> None:
    dtypes = FP8_DTYPES if are_float8 else INPUT_DTYPES
    _check_list("A", A, dtypes=dtypes)
    _check_list("B", B, len(A), A[0], dtypes)
    if not are_float8:
        check_same_dtype("A[0]", A[0], "B[0]", B[0])
    a_depth, b_depth = _depth_dims(layout)
    for group, (a, b) in enumerate(zip(A, B, strict=True)):
        if a.dim() != 2 or b.dim() != 2 or a.shape[a_depth] != b.shape[b_depth]:
            raise ValueError(
                f"A[{group}] has shape {list(a.shape)} and B[{group}] has {list(b.shape)}; under layout={layout!r}, "
                f"pass matrices with A[i].shape[{a_depth}] equal to B[i].shape[{b_depth}]"
            )


def _check_outputs(
    out: Sequence[Tensor], shapes: Sequence[tuple[int, int]], like: Tensor, single_output: bool, D_dtype: Any
) -> None:
    _check_list("out", out, 1 if single_output else len(shapes), like)
    if D_dtype is not None and getattr(D_dtype, "name", None) != _ENUM_NAMES[out[0].dtype]:
        raise ValueError(f"D_dtype={D_dtype} is not the dtype of out, {out[0].dtype}; pass None, as out sets the dtype")
    if not single_output:
        _check_shapes("out", out, shapes)
    elif not out[0].is_contiguous() or out[0].numel() < sum(rows * columns for rows, columns in shapes):
        raise ValueError(
            f"out[0] has shape {list(out[0].shape)} and strides {list(out[0].stride())}; with single_output=True, "
            f"pass a contiguous tensor of at least {sum(rows * columns for rows, columns in shapes)} elements"
        )


def _check_list(
    name: str,
    tensors: Any,
    length: int | None = None,
    like: Tensor | None = None,
    dtypes: tuple[torch.dtype, ...] = INPUT_DTYPES,
) -> None:
    """Check a list of tensors, which must have one dtype and lie on the device of `like`."""
    if not isinstance(tensors, (list, tuple)):
        raise TypeError(f"{name} has type {type(tensors).__name__}; pass a list of tensors")
    if not tensors or length not in (None, len(tensors)):
        raise ValueError(f"{name} is a list of {len(tensors)}; pass a list of {length or 'at least one'}")
    first = tensors[0]
    refuse_quantized(f"{name}[0]", first)
    check_tensor(f"{name}[0]", first, dtypes, first if like is None else like, "A[0]")
    for index, tensor in enumerate(tensors):
        check_tensor(f"{name}[{index}]", tensor, (first.dtype,), first, f"{name}[0]")


def refuse_quantized(name: str, tensor: object) -> None:
    """Refuse TransformerEngine's 8-bit tensors, which report the dtype that they stand for."""
    if hasattr(tensor, "_quantizer"):
        raise TypeError(f"{name} is a {type(tensor).__name__}, which is not supported here; pass its dequantize()")


def _check_shapes(name: str, tensors: Sequence[Tensor], shapes: Sequence[tuple[int, ...]]) -> None:
    for group, (tensor, shape) in enumerate(zip(tensors, shapes, strict=True)):
        if tensor.shape != shape:
            raise ValueError(f"{name}[{group}] has shape {list(tensor.shape)}; pass shape {list(shape)}")


def _are_float8(tensors: object) -> bool:
    """Whether a list has TransformerEngine's `Float8Tensor`s. Formats with scales in blocks have no `_scale_inv`."""
    return isinstance(tensors, (list, tuple)) and any(hasattr(tensor, "_scale_inv") for tensor in tensors)


def _float8_values(name: str, tensors: Any, depth_dim: int) -> list[Tensor]:
    """The FP8 values of `Float8Tensor`s. Of two stored orders, the one along K is taken, as it needs no copy."""
    if not _are_float8(tensors):
        raise TypeError(f"{name} holds no Float8Tensor, and the other operand does; quantise both, or neither")
    return [_float8_data(f"{name}[{group}]", tensor, depth_dim) for group, tensor in enumerate(tensors)]


def _float8_data(name: str, tensor: Any, depth_dim: int) -> Tensor:
    if not hasattr(tensor, "_scale_inv"):
        raise TypeError(f"{name} is a {type(tensor).__name__} among Float8Tensors; quantise every group alike")
    has_transpose = tensor._transpose is not None and not tensor._transpose_invalid
    data = tensor._transpose.mT if has_transpose and (depth_dim == 0 or tensor._data is None) else tensor._data
    if data is None:
        raise ValueError(f"{name} has neither row-wise nor column-wise data; quantise it again")
    return data.view(_FLOAT8_DTYPES[tensor._fp8_dtype.name])


def _scales_of_groups(A: Sequence[Any], B: Sequence[Any], are_empty: Sequence[bool]) -> Tensor:
    """The product of each group's two scales, as `[G, 1, 1]`. Those of an empty group may never have been written."""
    one = A[0]._scale_inv.new_ones(1)
    pairs = [(one, one) if empty else (a._scale_inv, b._scale_inv) for a, b, empty in zip(A, B, are_empty, strict=True)]
    return torch.cat([scale.view(1) for pair in pairs for scale in pair]).view(-1, 2, 1).prod(1, keepdim=True)
