"""From a row of a shape file to the call that one rank makes."""

from __future__ import annotations

import torch
from torch import Tensor

from tilewright.commands.bench.collective_cases import CollectiveCase
from tilewright.distributed.checks import check_call, share_of
from tilewright.shapes import Shape
from tilewright.shapes.shape import DTYPES
from tilewright.spec.activation_table import GATES
from tilewright.spec.call import Call, Communication, Epilogue, Operand
from tilewright.spec.plan import Request
from tilewright.tuning.products import Product

_LACKED = ("groups", "schedule", "batch_invariant", "a_align", "b_align", "out_align")


def with_defaults(shape: Shape) -> Shape:
    return shape._replace(dtype=shape.dtype or CollectiveCase.dtype)


def obstacle(shape: Shape) -> str | None:
    """Why a row cannot be tuned as a collective, and the cure; None if it can."""
    if shape.is_eight_bit:
        return f"dtype {shape.dtype!r} cannot be tuned from the command line in a collective; call tw.distributed.tune"
    for field in _LACKED:
        if (value := getattr(shape, field)) != Shape._field_defaults[field]:
            return f"{field} {value!r} cannot be tuned with a collective; leave it blank"
    if shape.preact and not shape.activation:
        return "preact is kept in a collective only for an activation's gradient; add one, or leave it blank"
    if conflict := shape.conflict:
        return conflict
    shape = with_defaults(shape)._replace(collective=shape.collective or "all_reduce", world_size=shape.world_size or 1)
    try:
        check_call(call_of(shape, 0, torch.device("meta")), 0, shape.world_size or 1)
    except (TypeError, ValueError) as error:
        return str(error)
    return None


def call_of(shape: Shape, rank: int, place: torch.device) -> Call:
    """The tensors hold no values, as a contest fills its own."""
    assert shape.collective and shape.world_size and shape.dtype
    dtype = DTYPES["fp32" if shape.dtype == "tf32" else shape.dtype]
    out_dtype = DTYPES[shape.out_dtype] if shape.out_dtype else dtype
    gathers, share = shape.collective == "all_gather", share_of(shape.m, rank, shape.world_size)
    product, leads = Product(shape), (shape.batch,) * (shape.batch > 1)
    columns = shape.n // 2 if shape.activation in GATES else shape.n
    result = (*leads, share if shape.collective == "reduce_scatter" else shape.m, columns)

    def matrix(sizes: tuple[int, ...], order: str, dtype: torch.dtype) -> Tensor:
        if order == "row":
            return torch.empty(sizes, dtype=dtype, device=place)
        return torch.empty(*sizes[:-2], sizes[-1], sizes[-2], dtype=dtype, device=place).mT

    def addend(presence: bool | str, *sizes: int) -> Tensor | None:
        own_dtype = DTYPES[presence] if isinstance(presence, str) else dtype
        return torch.empty(sizes, dtype=own_dtype, device=place) if presence else None

    a_order, b_order = (shape.layout or shape.usual_layout).split("-")
    a = matrix((*leads, share if gathers else shape.m, shape.k), a_order, dtype)
    bias, c = addend(shape.bias, shape.n), addend(shape.residual, *result)
    gathering = (shape.m, shape.keeps_gathered) if gathers else (None, False)
    dim = 0 if shape.collective == "all_reduce" else len(leads)
    return Call(
        Operand(a),
        Operand(matrix((shape.k, shape.n), b_order, dtype)),
        Epilogue(bias, product.activation, c, product.alpha, 1.0, out_dtype),
        Request(shape.sms, backend=shape.backend),
        out=None if shape.out_layout == "row" else matrix(result, shape.out_layout, out_dtype),
        communication=Communication(shape.collective, "auto", dim, *gathering),
    )
