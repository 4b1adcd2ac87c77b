"""The product that an op was built for, and the checks of a call against it, in Flux's names."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from tilewright.compat.contexts import without_autocast
from tilewright.distributed.groups import check_group
from tilewright.nn.options import check_sizes
from tilewright.ops.checks import check_tensor
from tilewright.problem import INPUT_DTYPES

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class Product(NamedTuple):
    group: ProcessGroup
    nnodes: int
    n: int
    input_dtype: torch.dtype
    output_dtype: torch.dtype

    def right_operand(self, input: Tensor, weight: Tensor, transpose_weight: bool) -> Tensor:
        """The weight as `[K, N]`, once both operands are checked."""
        for name, operand in (("input", input), ("weight", weight)):
            check_tensor(name, operand, (self.input_dtype,), input, "input")
        if input.dim() != 2:
            raise ValueError(f"input has shape {list(input.shape)}; pass a matrix, such as input.flatten(0, -2)")
        shape = (input.shape[1], self.n) if transpose_weight else (self.n, input.shape[1])
        if weight.shape != shape:
            raise ValueError(
                f"weight has shape {list(weight.shape)}; with n_dim={self.n}, transpose_weight={transpose_weight} and "
                f"an input of shape {list(input.shape)}, pass shape {list(shape)}"
            )
        return weight if transpose_weight else weight.mT

    def check_like_result(self, input: Tensor, m: int, **tensors: Tensor | None) -> None:
        for name, tensor in tensors.items():
            check_matrix(name, tensor, (m, self.n), self.output_dtype, input)


def product_of(
    tp_group: ProcessGroup, nnodes: int, n_dim: int, input_dtype: torch.dtype, output_dtype: torch.dtype | None
) -> Product:
    group, output_dtype = check_group(tp_group), input_dtype if output_dtype is None else output_dtype
    check_sizes(nnodes=nnodes)
    if group.size() % nnodes:
        raise ValueError(f"nnodes={nnodes} does not divide the group's {group.size()} ranks; pass the number of hosts")
    for name, dtype in (("input_dtype", input_dtype), ("output_dtype", output_dtype)):
        if dtype not in INPUT_DTYPES:
            raise TypeError(f"{name}={dtype} is not supported; use torch.bfloat16, torch.float16 or torch.float32")
    return Product(group, nnodes, n_dim, input_dtype, output_dtype)


def check_extents(**sizes: int) -> None:
    """An op may be built for an empty product."""
    check_sizes(**{name: size for name, size in sizes.items() if size != 0})


def check_matrix(name: str, matrix: Tensor | None, shape: tuple[int, int], dtype: torch.dtype, input: Tensor) -> None:
    if matrix is not None:
        check_tensor(name, matrix, (dtype,), input, "input")
        if matrix.shape != shape:
            raise ValueError(f"{name} has shape {list(matrix.shape)}; pass all ranks' rows, as shape {list(shape)}")


def refuse_scales(input_scale: Tensor | None, weight_scale: Tensor | None, output_scale: Tensor | None) -> None:
    for name, scale in (("input_scale", input_scale), ("weight_scale", weight_scale), ("output_scale", output_scale)):
        if scale is not None:
            raise ValueError(f"{name} is given, but it scales 8-bit inputs, which are not supported; pass None")


@contextlib.contextmanager
def as_extension(input: Tensor) -> Iterator[None]:
    """Flux's ops are C++ extensions, which neither autograd nor autocast sees."""
    with torch.no_grad(), without_autocast(input):
        yield
