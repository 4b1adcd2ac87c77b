"""The arguments of Flux's ops, and their checks in Flux's names.

None of the transport options has any effect: `profiling` chooses how a call travels.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from tilewright.compat.common import check_result_dtype, refuse_result_scale
from tilewright.distributed.groups import check_group
from tilewright.nn.options import check_sizes
from tilewright.ops.checks import OPERAND_DTYPES, check_tensor
from tilewright.ops.eight_bit import check_depth
from tilewright.spec.problem import FP8_DTYPES, dtype_name

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class RingMode(IntEnum):
    All2All = 0
    Ring1D = 1
    Ring2D = 2


class AGRingMode(IntEnum):
    All2All = 0
    Ring1D = 1
    Ring2D = 2


@dataclass(slots=True)
class ReduceScatterOption:
    use_barrier_queue: bool | None = None
    use_1d_ring: bool | None = None
    use_p2p_read: bool | None = None
    use_cudaMemcpyAsync: bool | None = None
    use_gemmk: bool | None = None
    per_tile_flags: bool | None = None
    n_split: int | None = None
    num_blocks: int | None = None
    ring_mode: RingMode | None = None


@dataclass(slots=True)
class AllGatherOption:
    input_buffer_copied: bool | None = None
    use_read: bool | None = None
    mode: AGRingMode | None = None
    fuse_sync: bool | None = None
    use_cuda_core_local: bool | None = None
    use_cuda_core_ag: bool | None = None


class OpSpec(NamedTuple):
    """What a `GemmRS` or an `AGKernel` was built for, against which its calls are checked."""

    group: ProcessGroup
    nnodes: int
    n: int
    input_dtype: torch.dtype
    output_dtype: torch.dtype

    @property
    def is_8_bit(self) -> bool:
        return self.input_dtype.itemsize == 1

    @property
    def is_fp8(self) -> bool:
        return self.input_dtype in FP8_DTYPES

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
        check_depth(input, input.shape[1])
        return weight if transpose_weight else weight.mT

    def keywords(
        self,
        input: Tensor,
        input_scale: Tensor | None,
        weight_scale: Tensor | None,
        output_scale: Tensor | None,
        fast_accum: bool,
    ) -> dict[str, Any]:
        """Our keywords for the scales and the result's dtype. As in Flux, a scale that is missing counts as 1."""
        refuse_result_scale("output_scale", output_scale)
        keywords: dict[str, Any] = {"out_dtype": self.output_dtype, "fast_accum": bool(fast_accum)}
        if input_scale is None and weight_scale is None:
            return keywords
        scale_a = self._scale("input_scale", input_scale, (len(input), 1), input)
        return keywords | {"scale_a": scale_a, "scale_b": self._scale("weight_scale", weight_scale, (1, self.n), input)}

    def bias_vector(self, input: Tensor, bias: Tensor | None) -> Tensor | None:
        """The bias of an 8-bit product, as `[N]`."""
        if bias is None:
            return None
        check_tensor("bias", bias, (self.output_dtype,), input, "input")
        if bias.shape not in ((self.n,), (1, self.n)):
            raise ValueError(f"bias has shape {list(bias.shape)}; with 8-bit inputs, pass shape [1, {self.n}]")
        return bias.flatten()

    def check_like_result(self, input: Tensor, m: int, **tensors: Tensor | None) -> None:
        for name, tensor in tensors.items():
            check_matrix(name, tensor, (m, self.n), self.output_dtype, input)

    def _scale(self, name: str, scale: Tensor | None, by_line: tuple[int, int], input: Tensor) -> Tensor:
        if scale is None:
            return input.new_ones(1, dtype=torch.float32)
        if not self.is_8_bit:
            raise ValueError(f"{name} is given, but it scales 8-bit inputs, not {dtype_name(input.dtype)}; pass None")
        check_tensor(name, scale, (torch.float32,), input, "input")
        if scale.numel() != 1 and (self.is_fp8 or scale.shape not in (by_line, (by_line[0] * by_line[1],))):
            accepted = "one element" if self.is_fp8 else f"shape {list(by_line)}"
            raise ValueError(f"{name} has shape {list(scale.shape)}; with {dtype_name(input.dtype)}, pass {accepted}")
        return scale


def spec_of(
    tp_group: ProcessGroup, nnodes: int, n_dim: int, input_dtype: torch.dtype, output_dtype: torch.dtype | None
) -> OpSpec:
    group, output_dtype = check_group(tp_group), input_dtype if output_dtype is None else output_dtype
    check_sizes(nnodes=nnodes)
    if group.size() % nnodes:
        raise ValueError(f"nnodes={nnodes} does not divide the group's {group.size()} ranks; pass the number of hosts")
    if input_dtype not in OPERAND_DTYPES:
        raise TypeError(f"input_dtype={input_dtype} is not supported; use one of {', '.join(map(str, OPERAND_DTYPES))}")
    check_result_dtype("output_dtype", output_dtype)
    return OpSpec(group, nnodes, n_dim, input_dtype, output_dtype)


def check_extents(**sizes: int) -> None:
    """Check an op's sizes, which may be 0."""
    check_sizes(**{name: size for name, size in sizes.items() if size != 0})


def check_matrix(name: str, matrix: Tensor | None, shape: tuple[int, int], dtype: torch.dtype, input: Tensor) -> None:
    if matrix is not None:
        check_tensor(name, matrix, (dtype,), input, "input")
        if matrix.shape != shape:
            raise ValueError(f"{name} has shape {list(matrix.shape)}; pass all ranks' rows, as shape {list(shape)}")
