"""What all of FlashInfer's products have in common."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilewright.compat.contexts import without_autocast
from tilewright.ops.checks import check_same_dtype, check_tensor
from tilewright.spec.problem import FP8_DTYPES, INPUT_DTYPES


def check_operands(left_name: str, left: Tensor, right_name: str, right: Tensor, right_dims: int = 2) -> None:
    """Under the names that the caller knows. The left one is a matrix."""
    for name, operand, dims in ((left_name, left, 2), (right_name, right, right_dims)):
        check_tensor(name, operand, (*INPUT_DTYPES, *FP8_DTYPES), left, left_name)
        if operand.dim() != dims:
            raise ValueError(f"{name} has shape {list(operand.shape)}; pass a tensor of {dims} dimensions")
    check_same_dtype(left_name, left, right_name, right)


def run_as_bare_kernel(product: Callable[..., Tensor], a: Tensor, b: Tensor, **options: Any) -> Tensor:
    """Neither autograd nor autocast sees FlashInfer's kernels, and its callers rely on that."""
    with torch.no_grad(), without_autocast(a):
        return product(a, b, **options)
