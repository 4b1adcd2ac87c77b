"""Multiply FP8 groups of K that already fill whole blocks.

A grouped product copies such operands, to pad each group with zeros. These lie as that copy would, and are read in place.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tilewright.lowering.grouped_call import GroupedCall, GroupedForm, form_of
from tilewright.lowering.grouped_operands import HostWords, describe_grouped
from tilewright.ops import grouped_programs, programs, requests
from tilewright.runtime import cache
from tilewright.runtime.placeholders import Placeholder
from tilewright.spec.plan import Request
from tilewright.spec.problem import Storage
from tilewright.spec.quantized import Quantized
from tilewright.spec.scaling import Scales

_FACTORS = (1.0, 0.0)


def multiply(out: Tensor, a: Quantized, b: Quantized, ends: Tensor, request: Request) -> None:
    """`out[g] = a[:, s] @ b[:, s].T` for each group's span `s`. Both are new, contiguous and scaled in 1×128 blocks."""
    call = GroupedCall("depth", a.values, b.values.mT, None, None, out, None, ends, True, None, None)
    call, place, program = call._replace(scales=Scales(a.scale, b.scale.mT)), out.device, None
    if out.numel() and a.values.numel():
        form, depth = form_of(call, scaled=False, tf32=False)
        key = (multiply, form, depth, request, place, requests.surroundings(place))
        (program,) = cache.recall(key) or cache.remember(key, [_prepare(form, depth, request, place)])
    buffers: list[Any] = [*call.matrices, *call.scales[:2], ends, None]
    if program is None:
        grouped_programs.run(call, *_FACTORS, request)
    elif isinstance(out, Placeholder):
        grouped_programs._add_step(out, program, buffers, depth, _FACTORS)
    else:
        program(buffers, depth, _FACTORS)


def _prepare(form: GroupedForm, depth: int, request: Request, place: torch.device) -> Any:
    operands = describe_grouped(form, HostWords())
    a, b = (view._replace(cols=depth, ragged=None, windowed=False) for view in (operands.a, *operands.bs))
    assert a.multipliable and b.multipliable
    problem = operands.problem._replace(a=Storage("row"), b=Storage("column"))
    operands = operands._replace(problem=problem, a=a, bs=(b,))
    return programs.prepare(operands, *requests.settle_on(place, request), place)
