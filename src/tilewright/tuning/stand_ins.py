"""Random tensors with the sizes, layouts and alignment that a shape describes."""

from __future__ import annotations

import itertools
import random
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tilewright.shapes.shape import DTYPES, Shape
from tilewright.spec.activation_table import GATES
from tilewright.spec.problem import TMA_ALIGNMENT, Scaling, round_up
from tilewright.tuning import eight_bit

LOAD_SIGMA = 0.8


class StandIns(NamedTuple):
    a: Tensor
    b: Tensor
    bias: Tensor | None
    c: Tensor | None
    out: Tensor
    preact_out: Tensor | None
    bounds: Tensor | None = None
    """Where each group ends, or how many rows of each slab count."""
    weight_indices: Tensor | None = None
    scale_a: Tensor | None = None
    scale_b: Tensor | None = None


def log_normal_sizes(groups: int, rows: int, seed: int = 0) -> tuple[int, ...]:
    """Skewed loads that sum to `rows`. They are multiples of nothing, and a light one may be zero."""
    generator = random.Random(seed)
    totals = list(itertools.accumulate(generator.lognormvariate(0, LOAD_SIGMA) for _ in range(groups)))
    ends = [round(rows * total / totals[-1]) for total in totals]
    return tuple(end - start for start, end in itertools.pairwise([0, *ends]))


def typical_sizes(shape: Shape) -> tuple[int, ...]:
    """Of the groups. Masked slabs are about half full."""
    if shape.groups is None or shape.pass_name == "slabs":
        return (shape.m,) * (shape.groups or 0)
    if shape.pass_name == "masked":
        return tuple(min(size, shape.m) for size in log_normal_sizes(shape.groups, (shape.groups * shape.m + 1) // 2))
    return log_normal_sizes(shape.groups, shape.m)


def weight_indices(shape: Shape) -> list[int]:
    groups = shape.groups or 0
    return random.Random(0).choices(range(shape.weights), k=groups) if shape.weights else list(range(groups))


def dtype_of(shape: Shape, field: bool | str | None = None) -> torch.dtype:
    """That which one of the shape's fields names, or else that of its operands."""
    name = field if isinstance(field, str) else shape.dtype or ("fp16" if shape.is_collective else "bf16")
    return torch.float32 if name == "tf32" else DTYPES[name]


def float_dtype_of(shape: Shape, field: bool | str | None) -> torch.dtype:
    """The same for what lies beside the operands, which never has 8 bits."""
    return torch.bfloat16 if shape.is_eight_bit and not isinstance(field, str) else dtype_of(shape, field)


def out_dtype_of(shape: Shape) -> torch.dtype:
    return torch.int32 if shape.has_integer_result else float_dtype_of(shape, shape.out_dtype)


def stand_ins(
    shape: Shape, sizes: Sequence[int], place: torch.device | str, seed: int = 0, exact: bool = False
) -> StandIns:
    """The product's elements are of order 1, where an activation bends, unless 8-bit operands have no scales.

    With `exact`, 8-bit operands hold values that the tensor cores sum exactly. The outputs are not filled.
    """
    generator = None if place == "meta" else torch.Generator(place).manual_seed(seed)
    (m, n, k), (a_order, b_order) = shape.product, (shape.layout or shape.usual_layout).split("-")
    out_n, dtype = n // 2 if shape.activation in GATES else n, dtype_of(shape)
    a_stack, b_stack, out_stack, bias_stack = _stacks(shape)

    def normal(tensor: Tensor, std: float = 1.0) -> Tensor:
        return tensor if generator is None else tensor.normal_(std=std, generator=generator)

    def operand(values: Tensor, scaling: Scaling | None, std: float) -> Tensor | None:
        """Fill an operand that is seen as lines along K, and give its scale."""
        if not shape.is_eight_bit:
            normal(values, std)
            return None
        spread = eight_bit.fill(values, generator, exact, has_scale=scaling is not None)
        restarts = len(sizes) - 1 if shape.pass_name == "wgrad" else 0
        return scaling and eight_bit.scale_for(values, scaling, std / spread, restarts, generator)

    def like_out(width: int, dtype: torch.dtype) -> Tensor:
        return _matrix(out_stack, m, width, shape.out_layout, shape.out_align, dtype, place)

    def integers(values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=place)

    bounds = sizes if shape.pass_name == "masked" else list(itertools.accumulate(sizes))
    a = _matrix(a_stack, m, k, a_order, shape.a_align, dtype, place)
    b = _matrix(b_stack, k, n, b_order, shape.b_align, dtype_of(shape, shape.b_dtype), place)
    scale_a, scale_b = operand(a, shape.scale_a, 1.0), operand(b.mT, shape.scale_b, k**-0.5)
    bias_dtype, c_dtype, preact_dtype = (
        float_dtype_of(shape, field) for field in (shape.bias, shape.residual, shape.preact)
    )
    return StandIns(
        a,
        b,
        normal(torch.empty(*bias_stack, n, dtype=bias_dtype, device=place)) if shape.bias else None,
        normal(like_out(out_n, c_dtype)) if shape.residual else None,
        like_out(out_n, out_dtype_of(shape)),
        like_out(n, preact_dtype) if shape.preact else None,
        integers(bounds) if shape.groups and shape.pass_name != "slabs" else None,
        integers(weight_indices(shape)) if shape.weights else None,
        scale_a,
        None if scale_b is None else scale_b.mT,
    )


def _stacks(shape: Shape) -> tuple[tuple[int, ...], ...]:
    """The leading dimension, if any, of `a`, `b`, the outputs and the bias."""
    if shape.groups is None:
        batch = (shape.batch,) if shape.batch > 1 else ()
        return batch, batch, batch, ()
    groups, weights = (shape.groups,), (shape.weights or shape.groups,)
    if shape.pass_name == "wgrad":
        return (), (), groups, groups
    slabs = groups if shape.pass_name in ("slabs", "masked") else ()
    return slabs, weights, slabs, weights


def _matrix(
    stack: tuple[int, ...],
    rows: int,
    cols: int,
    order: str,
    alignment: int | None,
    dtype: torch.dtype,
    place: torch.device | str,
) -> Tensor:
    runs, length = (rows, cols) if order == "row" else (cols, rows)
    if alignment is None:
        matrix = torch.empty(*stack, runs, length, dtype=dtype, device=place)
    else:
        grain = max(alignment // dtype.itemsize, 1)
        start = grain if alignment < TMA_ALIGNMENT else 0  # a lone run has no pitch to be unaligned by
        pitch = round_up(start + length + grain, 2 * grain) - grain  # an odd count of grains
        matrix = torch.empty(*stack, runs, pitch, dtype=dtype, device=place)[..., start : start + length]
    return matrix if order == "row" else matrix.mT
