"""A quantised weight as a kernel's argument, and the launches that expand it or reorder its tokens."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import torch

from tilewright.kernels.arguments import CodedMatrix, CodingConfig, ExpandConfig, Matrix, Region
from tilewright.kernels.expand import expand, reorder
from tilewright.lowering.coded import CodedWeight, describe_weight, expanded_pitch, with_weight_apart
from tilewright.lowering.operands import Operands, halves, with_columns
from tilewright.lowering.views import View
from tilewright.planning.decoding import Slab
from tilewright.runtime.launch import Constant, Integer, Launch, Pointer, TensorMap, map_leaves
from tilewright.spec.plan import Tile
from tilewright.spec.problem import BYTE_FORMATS, SCALE_BLOCK, TMA_ALIGNMENT, Coding, Device, Storage, ceil_div
from tilewright.spec.quantized import Quantized

_EXPANDED_BLOCK, _REORDERED_BLOCK = (32, 256), (4, 256)
_THREADS, _CTAS_PER_SM = 256, 32
_BUDGETED_LINES, _BUDGETED_THREADS = 128, 512
"""Under a budget an SM has one CTA, so a block is all that it has in flight."""


def coding_config(coding: Coding, device: Device) -> CodingConfig:
    is_exponent = coding.scale_dtype in (torch.uint8, torch.float8_e8m0fnu)
    scales = "e8m0" if is_exponent else BYTE_FORMATS.get(coding.scale_dtype, "float")
    card = (device.capability >= 80, device.capability >= 89, 80 <= device.capability < 100)
    return CodingConfig(coding.format, scales, coding.block[1], coding.adjusted, coding.ordered, *card)


def codes_by_tma(weight: CodedWeight, tile: Tile, parts: int) -> TensorMap:
    """A descriptor of the weight's bytes, whose box is one step. In it, the lines of gates and ups take turns."""
    coding, codes = weight.coding, weight.values
    lines, cols = (tile.k, tile.n) if coding.turned else (tile.n, tile.k)
    whole = codes.as_tensor_map(lines, cols * coding.bits // 8)
    if parts == 1:
        return whole
    (_, members, height, width), (_, stack_stride, pitch, _) = whole.shape, whole.strides
    strides = (stack_stride, pitch, pitch * height // 2, 1)
    return TensorMap(codes.base, (members, height // 2, 2, width), strides, (1, lines // 2, 2, whole.block[3]))


def codes_in_words(weight: CodedWeight) -> View:
    """The aligned codes as the Hopper kernel takes them: those of 4 bits in words, and others in bytes."""
    codes = weight.values
    if weight.coding.bits == 8:
        return codes
    base, (_, stack_stride) = dataclasses.replace(codes.base, dtype=torch.int32), codes.batch_strides
    return View(base, codes.batch, (0, stack_stride // 4), codes.rows, codes.cols // 4, codes.row_stride // 4, 1)


def coded_matrix(weight: CodedWeight) -> CodedMatrix:
    coding, values, scales, *others = weight
    shift = SCALE_BLOCK.bit_length() - 1 if coding.block[0] == SCALE_BLOCK else 0
    return CodedMatrix(_matrix(values), _matrix(scales), shift, *[each and _matrix(each) for each in others])


def on_tensors(weight: Quantized) -> CodedMatrix:
    """A stack of `[E, N, K]` as the argument of a direct launch, which takes tensors, and 32-bit `Integer`s."""
    buffers = with_weight_apart((None, weight))

    def bound(leaf: Any) -> Any:
        if isinstance(leaf, Pointer):
            return buffers[leaf.buffer].view(leaf.dtype)
        return Integer(leaf) if isinstance(leaf, int) else leaf

    return map_leaves(bound, coded_matrix(describe_weight(weight.mT)))


def _matrix(view: View) -> Matrix:
    """The view with the hints that let the compiler load along its rows asynchronously, which takes 4 bytes or more."""
    size, has_gaps = view.base.dtype.itemsize, view.col_stride != 1
    common = math.gcd(view.base.alignment, size * math.gcd(view.cols, view.row_stride, *view.batch_strides))
    vector = 1 if has_gaps or common < 4 else (common if common == TMA_ALIGNMENT else max(4, size)) // size
    base = dataclasses.replace(view.base, alignment=vector * size)
    strides = [Integer(stride, 64, vector) for stride in (*view.batch_strides, view.row_stride)]
    across = Integer(view.col_stride, 64) if has_gaps else None
    return Matrix._make((base, view.rows, Integer(view.cols, 32, vector), *strides, across, None, None, None))


def expanded_elements(operands: Operands, slab: Slab) -> int:
    """The scratch memory that a slab takes."""
    return sum(view.batch[1] * _area(view) for view in _targets(operands, slab, operands.bs[0].base))


def expansion(
    operands: Operands, slab: Slab, space: Pointer, device: Device, sms: int
) -> tuple[Operands, list[Launch]]:
    """The ordinary product of one slab, and the launches that first expand its part of the weight into `space`."""
    weight, problem = operands.coded, operands.problem
    assert weight
    targets = tuple(_targets(operands, slab, space))
    # Gates and ups that lie in halves are expanded apart.
    firsts = [slab.first_col // len(targets) + part * problem.n // 2 for part in range(len(targets))]
    launches = [
        _expand_launch(weight, target, slab.first_weight, first, device, sms)
        for target, first in zip(targets, firsts, strict=True)
    ]
    part = with_columns(operands._replace(bs=()), slab.first_col, slab.problem.n)
    biases = tuple(each.shifted(slab.first_weight * each.batch_strides[1]) for each in part.biases)
    part = part._replace(problem=slab.problem, bs=targets, biases=biases, coded=None)
    if part.sizes and problem.groups and slab.weights < problem.groups.weights:
        zero_spare = part.sizes.zero_spare and slab.first_weight == 0
        window = (slab.first_weight, slab.weights)
        part = part._replace(sizes=part.sizes._replace(zero_spare=zero_spare, window=window))
    return part, launches


def _targets(operands: Operands, slab: Slab, space: Pointer) -> Iterator[View]:
    """Where each part of the slab's weight goes, seen as N×K."""
    problem = operands.problem
    assert problem.coding
    parts = 2 if halves(problem.epilogue.gated) else 1
    width, is_turned = slab.problem.n // parts, problem.coding.turned
    pitch = expanded_pitch(width if is_turned else problem.k, problem.dtype)
    view = View(space, (1, slab.weights), (0, 0), width, problem.k, *((1, pitch) if is_turned else (pitch, 1)))
    view = view._replace(batch_strides=(0, _area(view) * (slab.weights > 1)))
    return (view.shifted(part * slab.weights * _area(view)) for part in range(parts))


def _area(view: View) -> int:
    return max(view.rows * view.row_stride, view.cols * view.col_stride)


def _expand_launch(
    weight: CodedWeight, target: View, first_weight: int, first: int, device: Device, sms: int
) -> Launch:
    """`first` is the product's first column that `target` holds."""
    is_turned, (lines, cols), threads = weight.coding.turned, _EXPANDED_BLOCK, _THREADS
    if sms < device.sms and not weight.coding.ordered:  # a scattered element takes registers for its address
        lines, threads = _BUDGETED_LINES, _BUDGETED_THREADS
    target, first_line, first_col = (target.transpose(), 0, first) if is_turned else (target, first, 0)
    # The columns of a weight with an order of its own may be stored anywhere.
    begin, end = (0, weight.k_order.cols) if weight.k_order else (first_col, first_col + target.cols)
    blocks_across = ceil_div(end, cols) - begin // cols
    hinted = Integer(first_col, 32, 1 if first_col % 8 else 8)
    region = Region(first_weight, Integer(target.batch[1], 64), first_line, hinted, begin // cols, blocks_across)
    config = ExpandConfig(lines, cols, device.has_dependent_launch, coding_config(weight.coding, device))
    arguments = (coded_matrix(weight), _matrix(target), region, Constant(config))
    return _launch(
        expand, target.batch[1] * ceil_div(target.rows, lines) * blocks_across, threads, arguments, device, sms
    )


def reordering(operands: Operands, space: Pointer, device: Device, sms: int) -> tuple[Operands, Launch]:
    """The product on a copy of `a` whose columns lie as the weight's are stored, and the launch that makes the copy."""
    a, weight = operands.a, operands.coded
    assert weight and weight.k_order
    copy = View(space, (1, 1), (0, 0), a.rows, a.cols, expanded_pitch(a.cols, space.dtype), 1)
    rows, cols = _REORDERED_BLOCK
    config = Constant(ExpandConfig(rows, cols, device.has_dependent_launch, None))
    arguments = (Matrix(*a.as_fields()), _matrix(weight.k_order), Matrix(*copy.as_fields()), config)
    launch = _launch(reorder, ceil_div(a.rows, rows) * ceil_div(a.cols, cols), _THREADS, arguments, device, sms)
    problem = operands.problem._replace(a=Storage("row"))
    return operands._replace(problem=problem, a=copy, coded=weight._replace(k_order=None)), launch


def _launch(kernel: Any, blocks: int, threads: int, arguments: tuple[Any, ...], device: Device, sms: int) -> Launch:
    ctas = min(blocks, sms * _CTAS_PER_SM if sms == device.sms else sms)
    return Launch(kernel, ctas, arguments, {"num_warps": threads // device.warp_size})
