"""Which products `auto` takes from torch, and the measurements that each answer rests on.

`auto` runs our kernels only where torch cannot do what the call asks, where a tuning record says so, or where that
kind of call was measured faster on that kind of card. `benchmarks/auto_evidence.py` makes the measurements.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from tilewright.plan import Request
from tilewright.planning.options import budget
from tilewright.planning.tiles import unaligned_operands
from tilewright.problem import Device, Epilogue, Problem


class Kind(NamedTuple):
    """A kind of dense product on Hopper, and how our kernels did on it beside the torch backend."""

    name: str
    fits: Callable[[Problem], bool]
    speedup: float
    """torch's time over ours, after a torch kernel, as a geometric mean over shapes of this kind on an H100."""

    @property
    def favours_ours(self) -> bool:
        return self.speedup > _NOISE


_NOISE = 1.03
"""A mean over a dozen shapes moves by this much from run to run."""

HOPPER_KINDS = (Kind("any", lambda problem: True, 1.0),)


def kind_of(problem: Problem) -> Kind:
    return next(kind for kind in HOPPER_KINDS if kind.fits(problem))


def obstacle_to_torch(problem: Problem, device: Device, request: Request) -> str | None:
    """Why torch cannot do what this call asks on a GPU; None if it can."""
    if request.backend != "auto" or request.schedule != "auto":
        return "the call names a backend or a schedule"
    if problem.groups:
        return "it would read the group sizes on the host"
    if request.batch_invariant:
        return "its rows change with M"
    if budget(device, request) < device.sms:
        return "it cannot keep to a budget"
    if problem.eight_bit and not fits_library(problem, device):
        return "it would dequantise the operands first"
    return None


def leaves_to_torch(problem: Problem, device: Device, request: Request) -> bool:
    """Whether a call with no tuning record runs on torch."""
    if obstacle_to_torch(problem, device, request):
        return False
    return not (device.is_hopper and kind_of(problem).favours_ours)


def grounds(problem: Problem, device: Device, request: Request) -> str:
    """The reason for the answer of `leaves_to_torch`, in words."""
    if obstacle := obstacle_to_torch(problem, device, request):
        return f"torch is ruled out: {obstacle}"
    if not device.is_hopper:
        return "ours were never timed on this kind of card, so torch keeps the call unless tw.tune finds them faster"
    kind = kind_of(problem)
    outcome = "ours run it" if kind.favours_ours else "torch keeps the call unless tw.tune finds ours faster"
    return (
        f"on {kind.name}, our kernels were measured at {kind.speedup:.2f} times torch's speed on an H100, so {outcome}"
    )


def fits_library(problem: Problem, device: Device) -> bool:
    """Whether one call of the vendor library keeps our error bound: for all of a float call, or an 8-bit one's sums."""
    if not (problem.m and problem.n and problem.k and problem.batch):
        return False
    return _fits_eight_bit_library(problem, device) if problem.eight_bit else _is_one_call(problem)


def _is_one_call(problem: Problem) -> bool:
    """It is an `mm`, a `bmm` or an `addmm`. On unaligned 16-bit matrices, cuBLAS may add partial sums in 16 bits."""
    if problem.out_dtype != problem.dtype or not (problem.dtype == torch.float32 or _is_aligned(problem)):
        return False
    epilogue = problem.epilogue
    addends = (Epilogue(bias=problem.dtype), Epilogue(addend=problem.dtype), Epilogue())
    return epilogue == Epilogue() or (
        problem.batch * problem.repeats == 1 and epilogue._replace(scaled=False) in addends
    )


def _is_aligned(problem: Problem) -> bool:
    runs = (problem.n, problem.k, problem.m if "column" in (problem.a.order, problem.out.order) else 0)
    return not unaligned_operands(problem) and problem.out.aligned and math.gcd(8, *runs) == 8


def _fits_eight_bit_library(problem: Problem, device: Device) -> bool:
    """These are the limits of `torch._scaled_mm` and `torch._int_mm` on every NVIDIA card that has them."""
    assert problem.eight_bit
    is_one_matrix = problem.batch * problem.repeats == 1 and not problem.eight_bit.has_blocks
    if not is_one_matrix or unaligned_operands(problem) or problem.n % 16 or problem.k % 16:
        return False
    if problem.dtype == torch.int8:
        return device.capability >= 80 and problem.m > 16
    return device.capability >= 89 and torch.float8_e4m3fn in (problem.dtype, problem.eight_bit.b_dtype)
