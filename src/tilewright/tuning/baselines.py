"""A product as one would write it in eager torch. It may round more often than tilewright, and knows no budget."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from tilewright.activations import activate
from tilewright.problem import TMA_ALIGNMENT, Gated
from tilewright.timing import waits_for_gpu
from tilewright.tuning.products import Product
from tilewright.tuning.stand_ins import StandIns, weight_indices


class Baseline(NamedTuple):
    name: str
    run: Callable[[StandIns], Tensor]


def baseline_for(product: Product, tensors: StandIns) -> Baseline:
    """It may run on `tensors`, to see what torch accepts."""
    shape = product.shape
    epilogue = " and an eager epilogue" if product.activation or (shape.bias and shape.residual) else ""
    if not shape.groups:
        name = ("mm", "addmm", "bmm", "baddbmm")[2 * (shape.batch > 1) + bool(shape.bias or shape.residual)]
        return Baseline(f"torch.{name}{epilogue}", lambda each: _dense(*each[:5], product.alpha, product.activation))
    grouped = functools.partial(_grouped, product)
    if tensors.a.is_cuda and suits_grouped_mm(product, tensors) and _runs(grouped, tensors):
        return Baseline(f"torch._grouped_mm{epilogue}", grouped)
    return Baseline(f"a loop of torch.mm{epilogue}", functools.partial(_loop, product, weight_indices(shape)))


def suits_grouped_mm(product: Product, tensors: StandIns) -> bool:
    """A group that starts off 16 bytes fails an assertion on the GPU, which the process does not survive."""
    shape, (a, b) = product.shape, tensors[:2]
    if shape.bias or shape.weights or shape.pass_name == "masked":
        return False
    if shape.pass_name == "wgrad":
        cuts_runs = a.stride(-1) == 1 or b.stride(-1) != 1
    else:
        cuts_runs = a.dim() == 2 and a.stride(-1) != 1
    return not cuts_runs or all(size * a.element_size() % TMA_ALIGNMENT == 0 for size in product.sizes)


def _runs(call: Callable[[StandIns], Tensor], tensors: StandIns) -> bool:
    try:
        return not waits_for_gpu(functools.partial(call, tensors))
    except RuntimeError:  # it refuses unaligned matrices, and over 1,024 groups
        return False


def _dense(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    c: Tensor | None,
    out: Tensor,
    alpha: float,
    activation: str | Gated | None,
) -> Tensor:
    """As much as possible is left to the vendor library."""
    product, product_plus = (torch.mm, torch.addmm) if a.dim() == 2 else (torch.bmm, torch.baddbmm)
    addend, later = (bias, c) if bias is not None or activation is not None else (c, None)
    if addend is not None and addend.dtype != a.dtype and addend is c:
        addend, later = None, c
    target = out if activation is None and later is None and out.dtype == a.dtype else None
    if addend is not None:
        result = product_plus(addend.to(a.dtype), a, b, alpha=alpha, out=target)
    elif alpha != 1 and target is not None:
        result = product_plus(target, a, b, beta=0, alpha=alpha, out=target)
    else:
        result = _scaled(product(a, b, out=target), alpha)
    return result if target is not None else _finished(result, later, out.dtype, activation)


def _grouped(product: Product, tensors: StandIns) -> Tensor:
    result = _scaled(torch._grouped_mm(tensors.a, tensors.b, tensors.bounds), product.alpha)
    return _finished(result, tensors.c, tensors.out.dtype, product.activation)


def _loop(product: Product, weights: list[int], tensors: StandIns) -> Tensor:
    """The host is told the sizes for free."""
    a, b, bias, c, out = tensors[:5]
    starts = itertools.accumulate(product.sizes, initial=0)
    for group, (start, size, weight) in enumerate(zip(starts, product.sizes, weights, strict=False)):
        span = slice(start, start + size)
        part: tuple[int | slice, ...] = (group, slice(size)) if out.dim() == 3 else (span,)
        if product.shape.pass_name == "wgrad":
            left, right, part = a[:, span], b[span], (group,)
        else:
            left, right = a[part], b[weight]
        if (target := out[part]).numel():
            addends = None if bias is None else bias[weight], None if c is None else c[part]
            result = _dense(left, right, *addends, target, product.alpha, product.activation)
            if result is not target:
                target.copy_(result)
    return out


def _scaled(product: Tensor, alpha: float) -> Tensor:
    return product if alpha == 1 else product * alpha


def _finished(preact: Tensor, c: Tensor | None, dtype: torch.dtype, activation: str | Gated | None) -> Tensor:
    result = activate(preact, activation)
    return (result if c is None else result + c).to(dtype)
