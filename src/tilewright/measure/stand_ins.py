"""Stand-in tensors: how one is described, allocated and filled with random values."""

from __future__ import annotations

import itertools
import random
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.shapes.shape import DTYPES, Shape
from tilewright.spec.problem import SCALE_BLOCK, TMA_ALIGNMENT, Scaling, ceil_div, round_up
from tilewright.spec.scaling import Scales, dequantized, matrix_shapes, of_group

COLLECTIVE_DTYPE = "fp16"
"""Of a collective whose shape names none, as in Flux."""
LOAD_SIGMA = 0.8
_PEAK_SIGMAS = 4.0
"""About the greatest of the normal values that share a scale."""
_DENSEST_EXACT_DEPTH = 2**16
"""Tensor cores keep 13 bits of an FP8 sum. That is 16 standard deviations of so many products of -2 to 2."""


class StandIns(NamedTuple):
    """The tensors of one call. In a workload that is `listed`, `a`, `b`, `c` and `out` are lists of matrices."""

    a: Tensor
    b: Any
    """A `Quantized` if the shape has a quantised weight beside 16 bits."""
    bias: Tensor | None
    c: Tensor | None
    out: Tensor
    preact_out: Tensor | None
    bounds: Tensor | None = None
    """Where each group ends, or how many rows of each slab count."""
    weight_indices: Tensor | None = None
    scale_a: Tensor | None = None
    scale_b: Tensor | None = None
    scale_a_for_torch: Tensor | None = None
    """A copy of scales of 1×128 that runs along M, as torch demands. Ours lie as `tw.quantize` gives them."""


class TensorSpec(NamedTuple):
    """The sizes, dtype and layout of a tensor that is yet to be allocated."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    order: str = "row"
    """Whether the rows of its matrices are contiguous, or (`col`) the columns."""
    alignment: int | None = None
    """The bytes that divide the start of every run, if the tensor is not simply contiguous."""

    @property
    def mT(self) -> TensorSpec:
        """The spec of the transposed view of such a tensor."""
        *stack, rows, columns = self.shape
        return self._replace(shape=(*stack, columns, rows), order="col" if self.order == "row" else "row")

    def empty(self, place: torch.device | str) -> Tensor:
        if self.order != "row":
            return self.mT.empty(place).mT
        if self.alignment is None:
            return torch.empty(self.shape, dtype=self.dtype, device=place)
        *runs, length = self.shape
        grain = max(self.alignment // self.dtype.itemsize, 1)
        start = grain if self.alignment < TMA_ALIGNMENT else 0  # a lone run has no pitch to be unaligned by
        pitch = round_up(start + length + grain, 2 * grain) - grain  # an odd count of grains
        return torch.empty(*runs, pitch, dtype=self.dtype, device=place)[..., start : start + length]


Allocator = Callable[[str, TensorSpec], Tensor]
"""Makes the tensor of this name. It must keep the spec's shape and dtype, and may choose another layout."""


def scale_spec(lines: TensorSpec, scaling: Scaling, restarts: int) -> TensorSpec:
    """The scale of an operand that is seen as lines along K, with the strides that `torch._scaled_mm` demands.

    Blocks restart `restarts` times along K, once at each group after the first.
    """
    rows, blocks = matrix_shapes(*lines.shape[-2:])[scaling]
    blocks += restarts if scaling in ("1x128", "128x128") else 0
    stack = () if scaling == "tensor" else lines.shape[:-2]
    return TensorSpec((*stack, rows, blocks), torch.float32, "col" if scaling == "1x128" else "row")


def fill_operand(lines: Tensor, scale: Tensor | None, std: float, generator: torch.Generator, exact: bool) -> None:
    """Fill an operand that is seen as lines along K, and its scale, so that the scaled values have about this `std`.

    8-bit values are quantised normal ones, as power and so speed depend on the bits. With `exact` they are small
    integers, which the tensor cores sum exactly. Without a scale, they ignore `std`.
    """
    if lines.dtype.itemsize > 1:
        lines.normal_(std=std, generator=generator)
        return
    is_integer = lines.dtype == torch.int8
    largest = 127 if is_integer else torch.finfo(lines.dtype).max
    spread = largest / _PEAK_SIGMAS if (scale is not None or is_integer) and not exact else 1.0
    drawn = torch.empty(lines.shape, dtype=torch.float16, device=lines.device)
    if exact:
        drawn.random_(-2, 3, generator=generator)
        if lines.shape[-1] > _DENSEST_EXACT_DEPTH:
            drawn *= torch.empty_like(drawn).bernoulli_(
                (_DENSEST_EXACT_DEPTH / lines.shape[-1]) ** 0.5, generator=generator
            )
    else:
        drawn.normal_(std=spread, generator=generator).clamp_(-largest, largest)
    lines.copy_(drawn.round_() if is_integer else drawn)
    if scale is not None:
        scale.uniform_(0.5 * std / spread, 1.5 * std / spread, generator=generator)


def dequantized_in_groups(a: Tensor, b: Tensor, scales: Scales, depths: Sequence[int] | None) -> tuple[Tensor, Tensor]:
    """8-bit operands times their scales, in float64. Groups of these `depths`, if any, share out K."""
    if depths is None or not scales.given:
        return dequantized(a, b, scales)
    left, right = (torch.zeros_like(each, dtype=torch.float64) for each in (a, b))
    start = block = 0
    for group, depth in enumerate(depths):
        span = slice(start, start + depth)
        own = Scales(of_group(scales.a, group, block, depth), of_group(scales.b.mT, group, block, depth).mT)
        left[:, span], right[span] = dequantized(a[:, span], b[span], own)
        start, block = span.stop, block + ceil_div(depth, SCALE_BLOCK)
    return left, right


def log_normal_sizes(groups: int, rows: int, seed: int = 0) -> tuple[int, ...]:
    """Skewed group sizes that sum to `rows`. They are multiples of nothing, and a light one may be zero."""
    generator = random.Random(seed)
    totals = list(itertools.accumulate(generator.lognormvariate(0, LOAD_SIGMA) for _ in range(groups)))
    ends = [round(rows * total / totals[-1]) for total in totals]
    return tuple(end - start for start, end in itertools.pairwise([0, *ends]))


def typical_sizes(shape: Shape) -> tuple[int, ...]:
    """The group sizes to use when a shape's own are unknown. Masked slabs are about half full."""
    if shape.groups is None or shape.pass_name == "slabs":
        return (shape.m,) * (shape.groups or 0)
    if shape.pass_name == "masked":
        return tuple(min(size, shape.m) for size in log_normal_sizes(shape.groups, (shape.groups * shape.m + 1) // 2))
    return log_normal_sizes(shape.groups, shape.m)


def weight_indices(shape: Shape) -> list[int]:
    """Which weight each group multiplies by."""
    groups = shape.groups or 0
    return random.Random(0).choices(range(shape.weights), k=groups) if shape.weights else list(range(groups))


def dtype_of(shape: Shape, field: bool | str | None = None) -> torch.dtype:
    """The dtype that one of the shape's fields names, or else that of its operands."""
    name = field if isinstance(field, str) else shape.dtype or (COLLECTIVE_DTYPE if shape.is_collective else "bf16")
    return torch.float32 if name == "tf32" else DTYPES[name]


def float_dtype_of(shape: Shape, field: bool | str | None) -> torch.dtype:
    """The dtype of a bias, a `c` or a float output, which never has 8 bits."""
    return torch.bfloat16 if shape.is_eight_bit and not isinstance(field, str) else dtype_of(shape, field)


def out_dtype_of(shape: Shape) -> torch.dtype:
    return torch.int32 if shape.has_integer_result else float_dtype_of(shape, shape.out_dtype)
