"""What several adapters share: the contexts that they put round a call, and their checks of operands and scales."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tilewright.distributed.groups import state_of
from tilewright.ops.checks import check_same_dtype, check_tensor
from tilewright.spec.problem import FP8_DTYPES, INPUT_DTYPES

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


def without_autocast(operand: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Switch autocast off, for the other libraries' products that keep their operands' dtype under it."""
    if torch._C._is_any_autocast_enabled() and not operand.is_meta:
        return torch.autocast(operand.device.type, enabled=False)
    return contextlib.nullcontext()


@contextlib.contextmanager
def refusing_together(group: ProcessGroup) -> Iterator[None]:
    """Tell the other ranks if the block's checks fail, or they would pair their call with this rank's next."""
    try:
        yield
    except (TypeError, ValueError) as error:
        if not torch.compiler.is_compiling():
            state_of(group).refuse(error)
        raise


@contextlib.contextmanager
def as_extension(input: Tensor) -> Iterator[None]:
    """Hide the block from autograd and autocast, as Flux's and FlashInfer's kernels are. Callers rely on that."""
    with torch.no_grad(), without_autocast(input):
        yield


def check_result_dtype(name: str, dtype: torch.dtype | None) -> None:
    """Refuse an 8-bit result, which is also what None means to the other libraries."""
    if dtype not in INPUT_DTYPES:
        meaning = ", which means an 8-bit result," if dtype is None else ""
        raise TypeError(f"{name}={dtype}{meaning} is not supported; use torch.bfloat16, torch.float16 or torch.float32")


def refuse_result_scale(name: str, scale: Tensor | None) -> None:
    if scale is not None:
        raise ValueError(f"{name} is given, but it scales an 8-bit result, which is not supported; pass None")


def for_all_ranks_rows(scale_a: Tensor, scale_b: Tensor) -> tuple[Tensor, Tensor]:
    """Scales by which this rank's one `scale_a` covers every gathered row. Ours would cover only its own shard."""
    return scale_a.new_ones(()), scale_b * scale_a.reshape(())


def check_operands(left_name: str, left: Tensor, right_name: str, right: Tensor, right_dims: int = 2) -> None:
    """Check a matrix and its right operand, under the names that the caller knows."""
    for name, operand, dims in ((left_name, left, 2), (right_name, right, right_dims)):
        check_tensor(name, operand, (*INPUT_DTYPES, *FP8_DTYPES), left, left_name)
        if operand.dim() != dims:
            raise ValueError(f"{name} has shape {list(operand.shape)}; pass a tensor of {dims} dimensions")
    check_same_dtype(left_name, left, right_name, right)
