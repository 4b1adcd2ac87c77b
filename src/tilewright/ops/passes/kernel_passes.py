"""The passes on our kernels. `TorchPasses` says what each does."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tilewright.lowering.passes.strides import lie_end_to_end
from tilewright.ops.passes import operators
from tilewright.ops.settings import encode_activation
from tilewright.spec.problem import Gated


class KernelPasses(NamedTuple):
    sms: int | None
    """An enclosing budget and the stream's partition are added when a kernel runs."""

    def cast(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        return tensor if tensor.dtype == dtype else operators.convert(tensor, dtype, False, self.sms)

    def clone(self, tensor: Tensor) -> Tensor:
        return operators.convert(tensor, tensor.dtype, False, self.sms)

    def contiguous(self, tensor: Tensor) -> Tensor:
        return tensor if tensor.is_contiguous() else operators.convert(tensor, tensor.dtype, True, self.sms)

    def flatten(self, tensor: Tensor, first: int, last: int) -> Tensor:
        dims = range(first % tensor.dim(), last % tensor.dim() + 1)
        if len(dims) == 1:
            return tensor
        return (tensor if lie_end_to_end(tensor, dims) else self.contiguous(tensor)).flatten(first, last)

    def copy_into(self, target: Tensor, source: Tensor) -> None:
        if not torch.compiler.is_dynamo_compiling() and target.is_neg():  # torch has a rule for `copy_` alone
            target.copy_(source)
        else:
            operators.copy_into(target, source, self.sms)

    def full(self, like: Tensor, shape: Sequence[int], dtype: torch.dtype, value: float) -> Tensor:
        return operators.full(like, list(shape), dtype, value, self.sms)

    def sum(self, tensor: Tensor, dims: list[int], dtype: torch.dtype, scale: float) -> Tensor:
        if not dims and scale == 1:
            return self.cast(tensor, dtype)
        return operators.scaled_sum(tensor, dims, dtype, scale, self.sms)

    def preact_gradient(self, grad: Tensor, preact: Tensor, activation: str | Gated) -> Tensor:
        matrices = self.flatten(grad, 0, -2), self.flatten(preact, 0, -2)
        return operators.preact_gradient(*matrices, *encode_activation(activation), self.sms).view(preact.shape)
