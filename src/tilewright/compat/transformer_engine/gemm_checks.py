"""The checks of `general_grouped_gemm`, in TransformerEngine's names. All pass before the first launch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.ops.checks import check_same_dtype, check_tensor
from tilewright.spec.problem import FP8_DTYPES, INPUT_DTYPES

_ENUM_NAMES = {torch.bfloat16: "kBFloat16", torch.float16: "kFloat16", torch.float32: "kFloat32"}


def check_options(layout: str, gelu: bool, grad: bool, accumulate: bool, use_bias: bool, quantizers: Any) -> None:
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


def depth_dims(layout: str) -> tuple[int, int]:
    """Those of `A[i]` and `B[i]` that the product sums along."""
    return int(layout[0] == "T"), int(layout[1] == "N")


def check_operands(A: Sequence[Tensor], B: Sequence[Tensor], layout: str, are_float8: bool) -> None:
    dtypes = FP8_DTYPES if are_float8 else INPUT_DTYPES
    check_list("A", A, dtypes=dtypes)
    check_list("B", B, len(A), A[0], dtypes)
    if not are_float8:
        check_same_dtype("A[0]", A[0], "B[0]", B[0])
    a_depth, b_depth = depth_dims(layout)
    for group, (a, b) in enumerate(zip(A, B, strict=True)):
        if a.dim() != 2 or b.dim() != 2 or a.shape[a_depth] != b.shape[b_depth]:
            raise ValueError(
                f"A[{group}] has shape {list(a.shape)} and B[{group}] has {list(b.shape)}; under layout={layout!r}, "
                f"pass matrices with A[i].shape[{a_depth}] equal to B[i].shape[{b_depth}]"
            )


def check_outputs(
    out: Sequence[Tensor], shapes: Sequence[tuple[int, int]], like: Tensor, single_output: bool, D_dtype: Any
) -> None:
    check_list("out", out, 1 if single_output else len(shapes), like)
    if D_dtype is not None and getattr(D_dtype, "name", None) != _ENUM_NAMES[out[0].dtype]:
        raise ValueError(f"D_dtype={D_dtype} is not the dtype of out, {out[0].dtype}; pass None, as out sets the dtype")
    if not single_output:
        check_shapes("out", out, shapes)
    elif not out[0].is_contiguous() or out[0].numel() < sum(rows * columns for rows, columns in shapes):
        raise ValueError(
            f"out[0] has shape {list(out[0].shape)} and strides {list(out[0].stride())}; with single_output=True, "
            f"pass a contiguous tensor of at least {sum(rows * columns for rows, columns in shapes)} elements"
        )


def check_list(
    name: str,
    tensors: Any,
    length: int | None = None,
    like: Tensor | None = None,
    dtypes: tuple[torch.dtype, ...] = INPUT_DTYPES,
) -> None:
    """They have one dtype, and lie on the device of `like`."""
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
    """TransformerEngine's 8-bit tensors report the dtype that they stand for, so that does not give them away."""
    if hasattr(tensor, "_quantizer"):
        raise TypeError(f"{name} is a {type(tensor).__name__}, which is not supported here; pass its dequantize()")


def check_shapes(name: str, tensors: Sequence[Tensor], shapes: Sequence[tuple[int, ...]]) -> None:
    for group, (tensor, shape) in enumerate(zip(tensors, shapes, strict=True)):
        if tensor.shape != shape:
            raise ValueError(f"{name}[{group}] has shape {list(tensor.shape)}; pass shape {list(shape)}")
