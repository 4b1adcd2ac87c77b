"""Stand-ins for a quantised weight beside 16-bit tokens: its tensors, and their random values."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from tilewright.measure.stand_ins import TensorSpec, dtype_of, fill_operand
from tilewright.shapes.shape import DTYPES, USUAL_GROUP, Shape
from tilewright.spec.four_bit import FORMATS
from tilewright.spec.quantized import TENSOR_FIELDS, Quantized, assembled
from tilewright.spec.scaling import matrix_shapes

NAMES = tuple(f"b.{field}" for field in TENSOR_FIELDS)
_CODE_STD = {"mxfp4": 2.9, "nvfp4": 2.9, "int4": 4.6}
"""Of a code that is drawn uniformly."""
_NVFP4_SCALE = 128.0


def weight_specs(shape: Shape, b: TensorSpec) -> dict[str, TensorSpec]:
    """The tensors of the weight that stands for `b`, as they are stored, under their `NAMES`."""
    *stack, lines, length = (b if b.order == "row" else b.mT).shape
    assert shape.b_dtype
    if shape.b_dtype not in FORMATS:
        assert shape.scale_b
        scale = TensorSpec((*stack, *matrix_shapes(lines, length)[shape.scale_b]), DTYPES[shape.scale_dtype or "fp32"])
        return {"b.values": TensorSpec((*stack, lines, length), DTYPES[shape.b_dtype]), "b.scale": scale}
    form, is_int4 = FORMATS[shape.b_dtype], shape.b_dtype == "int4"
    groups = length // ((shape.group_size or USUAL_GROUP) if is_int4 else form.groups[0])
    scale = TensorSpec((*stack, lines, groups), dtype_of(shape, shape.scale_dtype) if is_int4 else form.scales[0])
    specs = {"b.values": TensorSpec((*stack, lines, length // form.per_word), form.values), "b.scale": scale}
    if shape.zero_point:
        specs["b.zero_point"] = scale._replace(dtype=torch.uint8)
    if shape.b_dtype == "nvfp4":
        specs["b.global_scale"] = TensorSpec((*stack, 1, 1), torch.float32)
    if shape.act_order:
        specs["b.k_order"] = TensorSpec((*stack, length), torch.int32)
    return specs


def weight_from(shape: Shape, tensors: Mapping[str, Tensor]) -> Quantized:
    """The operand `b`, from the tensors that were allocated for `weight_specs`."""
    stored = assembled(
        [tensors.get(name) for name in NAMES], shape.b_dtype if shape.b_dtype in FORMATS else None, False
    )
    return stored if (shape.layout or shape.usual_layout).endswith("row") else stored.mT


def fill_weight(weight: Quantized, std: float, generator: torch.Generator) -> None:
    """Give it random codes and scales, in place, so that its elements have about this `std`."""
    values, scale = weight
    if weight.format is None:
        fill_operand(values, scale, std, generator, exact=False)
        return
    values.view(torch.uint8).random_(256, generator=generator)
    typical = std / _CODE_STD[weight.format]
    if weight.global_scale is not None:
        weight.global_scale.uniform_(0.5, 1.5, generator=generator).mul_(typical / _NVFP4_SCALE)
        typical = _NVFP4_SCALE
    if weight.format == "mxfp4":
        exponent = 127 + round(math.log2(typical))
        scale.random_(exponent - 1, exponent + 2, generator=generator)
    else:
        scale.copy_(torch.empty_like(scale, dtype=torch.float32).uniform_(0.5, 1.5, generator=generator) * typical)
    if weight.zero_point is not None:
        weight.zero_point.random_(6, 11, generator=generator)
    if weight.k_order is not None:
        weight.k_order.copy_(torch.rand(weight.k_order.shape, generator=generator, device=values.device).argsort())
