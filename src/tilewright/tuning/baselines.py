"""A product as one would write it in eager torch. It may round more often than tilewright, and knows no budget."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from tilewright.measure.timing import waits_for_gpu
from tilewright.spec.activations import activate
from tilewright.spec.problem import TMA_ALIGNMENT, Gated
from tilewright.tuning.products import Product
from tilewright.tuning.stand_ins import StandIns, weight_indices


class Baseline(NamedTuple):
    name: str
    run: Callable[[StandIns], Tensor]


def baseline_for(product: Product, tensors: StandIns) -> Baseline:
    """It may run on `tensors`, to see what torch accepts."""
    shape = product.shape
    if shape.is_eight_bit:
        return _eight_bit_baseline(product, tensors)
    epilogue = " and an eager epilogue" if product.activation or (shape.bias and shape.residual) else ""
    if not shape.groups:
        name = ("mm", "addmm", "bmm", "baddbmm")[2 * (shape.batch > 1) + bool(shape.bias or shape.residual)]
        return Baseline(f"torch.{name}{epilogue}", lambda each: _dense(*each[:5], product.alpha, product.activation))
    grouped = functools.partial(_grouped, product)
    if tensors.a.is_cuda and suits_grouped_mm(product, tensors) and _runs(grouped, tensors):
        return Baseline(f"torch._grouped_mm{epilogue}", grouped)
    return Baseline(f"a loop of torch.mm{epilogue}", functools.partial(_loop, product, weight_indices(shape)))


def scaled_mm_baseline(product: Product) -> Baseline:
    """torch's FP8 product, with the same scales and accumulation. It raises if torch refuses them."""
    name, run = ("_scaled_grouped_mm", _scaled_grouped_mm) if product.shape.groups else ("_scaled_mm", _scaled_mm)
    return Baseline(f"torch.{name}{_eager_epilogue(product)}", functools.partial(run, product))


def _eight_bit_baseline(product: Product, tensors: StandIns) -> Baseline:
    shape = product.shape
    if shape.dtype == "int8":
        direct = Baseline(f"torch._int_mm{_eager_epilogue(product)}", functools.partial(_int_mm, product))
        suits = not shape.groups
    else:
        direct = scaled_mm_baseline(product)
        suits = not shape.groups or (shape.scale_a == shape.scale_b == "row" and suits_grouped_mm(product, tensors))
    if tensors.a.is_cuda and suits and _runs(direct.run, tensors):
        return direct

    def widened(each: StandIns) -> StandIns:
        wide = product.dequantized(each)
        return wide._replace(a=wide.a.bfloat16(), b=wide.b.bfloat16())

    name, run = baseline_for(replace(product, shape=shape._replace(dtype="bf16")), widened(tensors))
    return Baseline(f"dequantising, then {name}", lambda each: run(widened(each)))


def _eager_epilogue(product: Product) -> str:
    """Its name, if torch's 8-bit product leaves anything to do."""
    shape = product.shape
    has_steps = shape.bias or shape.activation or shape.residual or shape.scaled
    return " and an eager epilogue" if has_steps or (shape.dtype == "int8" and shape.scale_a) else ""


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
    except (RuntimeError, ValueError):  # it refuses unaligned matrices, and over 1,024 groups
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


def _scaled_mm(product: Product, tensors: StandIns) -> Tensor:
    a, b, _, _, out = tensors[:5]
    scale_a, scale_b = tensors.scale_a, tensors.scale_b
    if scale_a is None or scale_b is None:
        scale_a = scale_b = _one(a.device)
    target = out if out.is_contiguous() and not _eager_epilogue(product) else None
    fast_accum = product.shape.fast_accum
    result = torch._scaled_mm(a, b, scale_a, scale_b, out_dtype=out.dtype, use_fast_accum=fast_accum, out=target)
    return _with_epilogue(result, product, tensors)


def _scaled_grouped_mm(product: Product, tensors: StandIns) -> Tensor:
    """Only for scales by row."""
    assert tensors.scale_a is not None and tensors.scale_b is not None
    scales = tensors.scale_a.squeeze(-1), tensors.scale_b.squeeze(-2)
    result = torch._scaled_grouped_mm(
        tensors.a, tensors.b, *scales, tensors.bounds, out_dtype=torch.bfloat16, use_fast_accum=product.shape.fast_accum
    )
    return _with_epilogue(result, product, tensors)


def _int_mm(product: Product, tensors: StandIns) -> Tensor:
    result = torch._int_mm(tensors.a, tensors.b)
    if tensors.scale_a is not None and tensors.scale_b is not None:
        result = result * tensors.scale_a * tensors.scale_b
    return _with_epilogue(result.float() if product.activation else result, product, tensors)


@functools.cache
def _one(place: torch.device) -> Tensor:
    return torch.ones((), dtype=torch.float32, device=place)


def _with_epilogue(result: Tensor, product: Product, tensors: StandIns) -> Tensor:
    result = _scaled(result, product.alpha)
    preact = result if tensors.bias is None else result + tensors.bias
    return _finished(preact, tensors.c, tensors.out.dtype, product.activation)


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
