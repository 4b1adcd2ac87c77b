"""The scales of 8-bit operands as a kernel's arguments."""

from __future__ import annotations

import dataclasses

import torch

from tilewright.kernels.arguments import BlockScale, BlockScales, Matrix
from tilewright.lowering.operands import Operands, column_parts
from tilewright.lowering.views import View
from tilewright.planning.tiles import late_scales, quantizes
from tilewright.runtime.launch import Buffer, Integer, Pointer
from tilewright.spec.problem import SCALE_BLOCK, ceil_div


def for_mainloop(operands: Operands) -> BlockScales | None:
    eight_bit = operands.problem.eight_bit
    if not (eight_bit and eight_bit.scalings and eight_bit.has_blocks):
        return None
    shifts = [SCALE_BLOCK.bit_length() - 1 if scaling == "128x128" else 0 for scaling in eight_bit.scalings]
    return BlockScales(*map(BlockScale, map(_by_element, operands.scales), shifts))


def for_epilogue(operands: Operands) -> tuple[Matrix | None, tuple[Matrix, ...] | None]:
    """Those of the rows, and those of each part's columns."""
    problem = operands.problem
    if (scaling := late_scales(problem)) is None:
        return None, None
    a, b = operands.scales
    rows = _by_element(a)
    if problem.groups and problem.groups.cut != "depth":
        rows = rows._replace(rows=None)
    parts = column_parts(b.transpose(), problem.epilogue.gated)
    return rows, tuple(_by_element(part) if scaling == "tensor" else Matrix(*part.as_fields()) for part in parts)


def of_result(operands: Operands) -> Matrix | None:
    if not quantizes(operands.problem):
        return None
    blocks = ceil_div(operands.outputs[0].cols, SCALE_BLOCK)
    view = View(Pointer(Buffer.OUT_SCALE, 0, torch.float32, 4), (1, 1), (0, 0), 0, blocks, blocks, 1)
    return _by_element(view)._replace(rows=None)


def _by_element(view: View) -> Matrix:
    """With no hints, so that one kernel serves all layouts."""
    base = dataclasses.replace(view.base, alignment=view.base.dtype.itemsize)
    strides = (Integer(stride, 64) for stride in (*view.batch_strides, view.row_stride, view.col_stride))
    return Matrix._make((base, view.rows, view.cols, *strides, None, None, None))
