"""What several adapters do with their peers' 8-bit arguments."""

from __future__ import annotations

import torch
from torch import Tensor

from tilewright.spec.problem import INPUT_DTYPES


def check_result_dtype(name: str, dtype: torch.dtype | None) -> None:
    """To the peers, None means the operands' 8 bits."""
    if dtype not in INPUT_DTYPES:
        meaning = ", which means an 8-bit result," if dtype is None else ""
        raise TypeError(f"{name}={dtype}{meaning} is not supported; use torch.bfloat16, torch.float16 or torch.float32")


def refuse_result_scale(name: str, scale: Tensor | None) -> None:
    if scale is not None:
        raise ValueError(f"{name} is given, but it scales an 8-bit result, which is not supported; pass None")


def for_all_ranks_rows(scale_a: Tensor, scale_b: Tensor) -> tuple[Tensor, Tensor]:
    """Scales by which this rank's one `scale_a` covers every gathered row. Ours would cover only its own shard."""
    return scale_a.new_ones(()), scale_b * scale_a.reshape(())
