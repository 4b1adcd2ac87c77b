"""The scales of 8-bit operands: what their shapes mean, and what they come to."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.spec.problem import SCALE_BLOCK, EightBit, Scaling, ceil_div


class Scales(NamedTuple):
    """A call's 8-bit keywords. There are both tensors or neither.

    Below `ops/` they have been `arranged`. Each is then a matrix, or a stack that broadcasts to its operand's, and lies
    as its operand does: `a` is `[..., 1 or M or M/128, 1 or K/128]`, and `b` is `[..., 1 or K/128, 1 or N or N/128]`.
    """

    a: Any = None
    b: Any = None
    fast_accum: bool = False

    @property
    def given(self) -> bool:
        return self.a is not None

    def transposed(self) -> Scales:
        """Those of `b.mT @ a.mT`."""
        return Scales(self.b.mT, self.a.mT, self.fast_accum) if self.given else self


UNSCALED = Scales()


def matrix_shapes(lines: int, depth: int) -> dict[Scaling, tuple[int, int]]:
    """Of each scaling, for an operand seen as `lines` along K."""
    blocks = ceil_div(depth, SCALE_BLOCK)
    in_blocks = ceil_div(lines, SCALE_BLOCK)
    return {"tensor": (1, 1), "row": (lines, 1), "1x128": (lines, blocks), "128x128": (in_blocks, blocks)}


def scaling_of(shape: Sequence[int], lines: int) -> Scaling:
    """That of an arranged scale, seen as lines along K. A shape that fits several is the first, which is cheapest."""
    rows, blocks = shape[-2:]
    if blocks == 1 and rows in (1, lines):
        return "tensor" if rows == 1 else "row"
    return "1x128" if rows == lines else "128x128"


def eight_bit_of(
    a_dtype: torch.dtype, b_dtype: torch.dtype, scalings: tuple[Scaling, Scaling] | None, fast_accum: bool
) -> EightBit | None:
    if a_dtype.itemsize != 1:
        return None
    found = EightBit(b_dtype, scalings)
    return found._replace(fast_accum=fast_accum and found.promotes and not found.has_blocks)


def by_line(scale: Tensor, lines: int) -> Tensor:
    """An arranged scale, seen as lines along K, with a row for each line."""
    if scale.shape[-2] in (1, lines):
        return scale.expand(*scale.shape[:-2], lines, -1)
    return scale.repeat_interleave(SCALE_BLOCK, -2)[..., :lines, :]


def dequantized(a: Tensor, b: Tensor, scales: Scales) -> tuple[Tensor, Tensor]:
    """In float64, which holds each exactly, and every sum of int8 products too."""
    if not scales.given:
        return a.double(), b.double()
    left = _times(torch.atleast_2d(a), scales.a)
    right = _times(b[None] if b.dim() == 1 else b.mT, scales.b.mT).mT
    return left.reshape(a.shape), right.reshape(b.shape)


def _times(values: Tensor, scale: Tensor) -> Tensor:
    lines, depth = values.shape[-2:]
    scale = by_line(scale, lines)
    if scale.shape[-1] != 1:
        scale = scale.repeat_interleave(SCALE_BLOCK, -1)[..., :depth]
    return values.double().mul_(scale)


def of_group(scale: Tensor, group: int, first_block: int, depth: int) -> Tensor:
    """The part of an arranged scale, seen as lines along K, that belongs to a group of K."""
    scale = scale if scale.dim() == 2 else scale[group if len(scale) > 1 else 0]
    return scale if scale.shape[1] == 1 else scale[:, first_block : first_block + ceil_div(depth, SCALE_BLOCK)]


def check_blocks_suffice(scales: Scales, sizes: Sequence[int]) -> None:
    """For arranged scales, and groups of K whose sizes the host knows."""
    needed = sum(ceil_div(size, SCALE_BLOCK) for size in sizes)
    for name, blocks in zip(("scale_a", "scale_b"), (scales.a.shape[-1], scales.b.shape[-2]), strict=True):
        if 1 < blocks < needed:
            raise ValueError(
                f"{name} has {blocks} blocks along K, and the groups need {needed}, as blocks restart at each; "
                "quantise each group by itself, and join the scales with torch.cat"
            )


def arranged(scales: Scales, a_rank: int = 2, b_rank: int = 2) -> Scales:
    """Views of a dense call's scales, with the dimensions that the caller may leave out."""
    if not scales.given:
        return scales
    # A vector of scales runs across a matrix's lines, but along the K of a vector.
    a, b = _as_matrix(scales.a, is_row=a_rank == 1), _as_matrix(scales.b, is_row=b_rank != 1)
    return Scales(a, b, scales.fast_accum)


def _as_matrix(scale: Tensor, is_row: bool) -> Tensor:
    if scale.numel() == 1:
        return scale[(0,) * scale.dim()][None, None]
    return scale.unsqueeze(0 if is_row else 1) if scale.dim() == 1 else scale


def arranged_in_groups(scales: Scales, a_shape: Sequence[int], b_shape: Sequence[int], groups: int) -> Scales:
    """The same for a grouped call, which also takes the shapes of `torch._scaled_grouped_mm`."""
    if not scales.given:
        return scales
    cuts_k = groups if len(a_shape) == len(b_shape) == 2 else None
    a = _in_groups(scales.a, a_shape[-2], a_shape[0] if len(a_shape) == 3 else None, cuts_k, flipped=False)
    b = _in_groups(scales.b, b_shape[-1], b_shape[0] if len(b_shape) == 3 else None, cuts_k, flipped=True)
    return Scales(a, b, scales.fast_accum)


def _in_groups(scale: Tensor, lines: int, stacked: int | None, groups_of_k: int | None, flipped: bool) -> Tensor:
    if scale.numel() == 1:
        return _as_matrix(scale, flipped)
    if scale.dim() == 1 and groups_of_k is not None and scale.shape[0] == groups_of_k * lines:
        scale = scale.unflatten(0, (groups_of_k, lines))
    elif scale.dim() == 1 and stacked is not None:
        scale = scale[:, None]
    elif scale.dim() != 1 and not (scale.dim() == 2 and stacked is not None):
        return scale
    return scale.unsqueeze(-2 if flipped else -1)
