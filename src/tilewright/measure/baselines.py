"""Baselines: a workload as one would write it in eager torch, which rounds more often and knows no budget."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from tilewright.measure.stand_ins import StandIns
from tilewright.measure.timing import waits_for_gpu
from tilewright.measure.workload import Workload
from tilewright.spec.activations import activate
from tilewright.spec.problem import TMA_ALIGNMENT, Gated


class Baseline(NamedTuple):
    name: str
    run: Callable[[StandIns], Tensor]


def baseline_for(workload: Workload, tensors: StandIns) -> Baseline:
    """The best way that torch has to compute a workload. It may run on `tensors`, to see what torch accepts."""
    shape = workload.shape
    if shape.is_eight_bit:
        return _eight_bit_baseline(workload, tensors)
    if shape.is_weight_only:
        plain = replace(workload, shape=shape._replace(b_dtype=None, scale_b=None))
        name, run = baseline_for(plain, workload.dequantized(tensors))
        return Baseline(f"dequantising, then {name}", lambda each: run(workload.dequantized(each)))
    if not shape.groups:
        name = ("mm", "addmm", "bmm", "baddbmm")[2 * (shape.batch > 1) + bool(shape.bias or shape.residual)]
        return Baseline(
            f"torch.{name}{_eager_epilogue(workload)}",
            lambda each: _dense(*each[:5], workload.alpha, workload.activation),
        )
    grouped = grouped_mm_baseline(workload)
    if tensors.a.is_cuda and suits_grouped_mm(workload, tensors) and _runs(grouped.run, tensors):
        return grouped
    return loop_baseline(workload)


def grouped_mm_baseline(workload: Workload) -> Baseline:
    return Baseline(f"torch._grouped_mm{_eager_epilogue(workload)}", functools.partial(_grouped, workload))


def loop_baseline(workload: Workload) -> Baseline:
    """One `torch.mm` for each group. The host is told the sizes for free."""
    return Baseline(f"a loop of torch.mm{_eager_epilogue(workload)}", functools.partial(_loop, workload))


def scaled_mm_baseline(workload: Workload) -> Baseline:
    """torch's FP8 product, with the same scales and accumulation. It raises if torch refuses them."""
    name, run = ("_scaled_grouped_mm", _scaled_grouped_mm) if workload.shape.groups else ("_scaled_mm", _scaled_mm)
    return Baseline(f"torch.{name}{_eager_epilogue(workload)}", functools.partial(run, workload))


def _eight_bit_baseline(workload: Workload, tensors: StandIns) -> Baseline:
    shape = workload.shape
    if shape.dtype == "int8":
        direct = Baseline(f"torch._int_mm{_eager_epilogue(workload)}", functools.partial(_int_mm, workload))
        suits = not shape.groups
    else:
        direct = scaled_mm_baseline(workload)
        suits = not shape.groups or (shape.scale_a == shape.scale_b == "row" and suits_grouped_mm(workload, tensors))
    if tensors.a.is_cuda and suits and _runs(direct.run, tensors):
        return direct

    def widened(each: StandIns) -> StandIns:
        wide = workload.dequantized(each)
        return wide._replace(a=wide.a.bfloat16(), b=wide.b.bfloat16())

    name, run = baseline_for(replace(workload, shape=shape._replace(dtype="bf16", b_dtype=None)), widened(tensors))
    return Baseline(f"dequantising, then {name}", lambda each: run(widened(each)))


def _eager_epilogue(workload: Workload) -> str:
    """The end of a baseline's name, if torch's product leaves steps to further kernels."""
    shape = workload.shape
    if shape.is_eight_bit:
        has_steps = shape.bias or shape.residual or shape.scaled or (shape.dtype == "int8" and shape.scale_a)
    else:
        has_steps = shape.bias and shape.residual
    return " and an eager epilogue" if has_steps or shape.activation else ""


def suits_grouped_mm(workload: Workload, tensors: StandIns) -> bool:
    """Whether `torch._grouped_mm` can be tried safely.

    A group that starts off 16 bytes fails an assertion on the GPU, which the process does not survive.
    """
    shape, (a, b) = workload.shape, tensors[:2]
    if shape.bias or shape.weights or shape.pass_name == "masked":
        return False
    if shape.pass_name == "wgrad":
        cuts_runs = a.stride(-1) == 1 or b.stride(-1) != 1
    else:
        cuts_runs = a.dim() == 2 and a.stride(-1) != 1
    return not cuts_runs or all(size * a.element_size() % TMA_ALIGNMENT == 0 for size in workload.sizes)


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
    """A dense product and its epilogue, with as much as possible left to the vendor library."""
    b = b.expand(*a.shape[:-2], -1, -1) if b.dim() < a.dim() else b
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


def _grouped(workload: Workload, tensors: StandIns) -> Tensor:
    result = _scaled(torch._grouped_mm(tensors.a, tensors.b, tensors.bounds), workload.alpha)
    return _finished(result, tensors.c, tensors.out.dtype, workload.activation)


def _scaled_mm(workload: Workload, tensors: StandIns) -> Tensor:
    a, b, _, _, out = tensors[:5]
    scale_a = tensors.scale_a if tensors.scale_a_for_torch is None else tensors.scale_a_for_torch
    scale_b = tensors.scale_b
    if scale_a is None or scale_b is None:
        scale_a = scale_b = _one(a.device)
    target = out if out.is_contiguous() and not _eager_epilogue(workload) else None
    fast_accum = workload.shape.fast_accum
    result = torch._scaled_mm(a, b, scale_a, scale_b, out_dtype=out.dtype, use_fast_accum=fast_accum, out=target)
    return _with_epilogue(result, workload, tensors)


def _scaled_grouped_mm(workload: Workload, tensors: StandIns) -> Tensor:
    """torch's grouped FP8 product, which takes only scales by row."""
    assert tensors.scale_a is not None and tensors.scale_b is not None
    scales = tensors.scale_a.squeeze(-1), tensors.scale_b.squeeze(-2)
    result = torch._scaled_grouped_mm(
        tensors.a,
        tensors.b,
        *scales,
        tensors.bounds,
        out_dtype=torch.bfloat16,
        use_fast_accum=workload.shape.fast_accum,
    )
    return _with_epilogue(result, workload, tensors)


def _int_mm(workload: Workload, tensors: StandIns) -> Tensor:
    result = torch._int_mm(tensors.a, tensors.b)
    if tensors.scale_a is not None and tensors.scale_b is not None:
        result = result * tensors.scale_a * tensors.scale_b
    return _with_epilogue(result.float() if workload.activation else result, workload, tensors)


@functools.cache
def _one(place: torch.device) -> Tensor:
    return torch.ones((), dtype=torch.float32, device=place)


def _with_epilogue(result: Tensor, workload: Workload, tensors: StandIns) -> Tensor:
    result = _scaled(result, workload.alpha)
    preact = result if tensors.bias is None else result + tensors.bias
    return _finished(preact, tensors.c, tensors.out.dtype, workload.activation)


def _loop(workload: Workload, tensors: StandIns) -> Tensor:
    for part in workload.by_group(tensors):
        if part.out.numel() and (result := _dense(*part[:5], workload.alpha, workload.activation)) is not part.out:
            part.out.copy_(result)
    return tensors.out


def _scaled(product: Tensor, alpha: float) -> Tensor:
    return product if alpha == 1 else product * alpha


def _finished(preact: Tensor, c: Tensor | None, dtype: torch.dtype, activation: str | Gated | None) -> Tensor:
    result = activate(preact, activation)
    return (result if c is None else result + c).to(dtype)
