"""Which products `auto` takes from torch, and the measurements that each answer rests on.

`auto` runs our kernels only where torch cannot do what the call asks, where a tuning record says so, or where that
kind of call was measured faster on that kind of card. Only Hopper cards have been measured, so on any other, torch
keeps all that it can do. `benchmarks/auto_evidence.py` makes the measurements.

A mean says nothing of shapes unlike its own. So *thin* products, which fill little of a tile, are kinds of their own.
They have a kernel of their own too.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from tilewright.planning import few_rows, thin
from tilewright.planning.dropped_terms import may_lose_terms, terms_at_risk
from tilewright.planning.options import budget
from tilewright.planning.tiles import is_full_fp32, repays_conversion, unaligned_operands
from tilewright.spec.plan import Request
from tilewright.spec.problem import Device, EpilogueTypes, Problem

_LEAST_GAIN = 1.05
"""The speedup at which ours take a kind. A mean over a dozen shapes moves by nearly this with the shapes drawn."""
_FEW = 64


class Kind(NamedTuple):
    """A kind of dense product on Hopper, and how our kernels did on it beside the torch backend."""

    name: str
    fits: Callable[[Problem], bool]
    """It is asked only of problems that fit no earlier kind."""
    speedup: float
    """torch's time over ours, each after a small torch kernel, as a geometric mean."""
    on_thin_kernel: bool = False

    @property
    def favours_ours(self) -> bool:
        return self.speedup >= _LEAST_GAIN


def _is_fp32(problem: Problem) -> bool:
    return problem.dtype == torch.float32


def _runs_along_k(problem: Problem) -> bool:
    """Whether both operands are K-major. WGMMA takes TF32 only so, and other layouts need a copy."""
    return (problem.a.order, problem.b.order) == ("row", "column")


def _repays_splitting(problem: Problem) -> bool:
    """Below this many multiplications, the launch that splits costs more than the tensor cores save."""
    return is_full_fp32(problem) and repays_conversion(problem) and math.prod(problem[:4]) >= 8e7


def _repays_turning(problem: Problem) -> bool:
    return problem.tf32 and not _runs_along_k(problem) and repays_conversion(problem) and min(problem[:2]) >= 768


def _is_aligned(problem: Problem) -> bool:
    """Whether all three matrices have 16-byte aligned runs, as do those that torch would allocate in their shapes."""
    runs = (problem.n, problem.k, problem.m if "column" in (problem.a.order, problem.out.order) else 0)
    has_whole_vectors = math.gcd(*runs) * problem.dtype.itemsize % 16 == 0
    return not unaligned_operands(problem) and problem.out.aligned and has_whole_vectors


def _is_plain(problem: Problem) -> bool:
    return problem.epilogue == EpilogueTypes()


def _is_one_call(problem: Problem) -> bool:
    """Whether it is one call of `mm`, `bmm`, `addmm` or `baddbmm` that rounds once.

    On unaligned 16-bit matrices cuBLAS may add partial sums in 16 bits, and it rounds a product before it adds a `c`.
    """
    if problem.out_dtype != problem.dtype or not (_is_fp32(problem) or _is_aligned(problem)):
        return False
    addends = [EpilogueTypes(bias=problem.dtype), *[EpilogueTypes(addend=torch.float32)] * _is_fp32(problem)]
    epilogue = problem.epilogue._replace(scaled=False)
    return epilogue == EpilogueTypes() or (_has_one_b(problem) and epilogue in addends)


def _has_one_b(problem: Problem) -> bool:
    return problem.batch * problem.repeats == 1


def _is_one_scaled_mm(problem: Problem, scaling: str) -> bool:
    """Whether it is one `torch._scaled_mm`, with both operands scaled in this way."""
    eight_bit = problem.eight_bit
    if eight_bit is None or problem.dtype == torch.int8 or eight_bit.scalings != (scaling, scaling):
        return False
    is_usual = problem.out_dtype == torch.bfloat16 and problem.dtype == eight_bit.b_dtype == torch.float8_e4m3fn
    epilogues = [EpilogueTypes(), *[EpilogueTypes(bias=problem.out_dtype)] * (problem.out_dtype.itemsize == 2)]
    return problem.epilogue in epilogues and (scaling == "tensor" or is_usual)


def _is_short_and_wide(problem: Problem) -> bool:
    """Whether it is one call of `F.linear` whose stores are much of its time. Ping-pong hides them."""
    m, n, k = problem[:3]
    is_layer = _is_one_call(problem) and _has_one_b(problem) and _runs_along_k(problem) and n % 32 == k % 32 == 0
    shortest = 128 if problem.epilogue.bias is None else 384  # below it, loading the bias outlasts the products
    return is_layer and shortest <= k <= 1024 and min(m, n) >= 512 and m * n >= 2**23


def _is_tiny(problem: Problem) -> bool:
    return max(problem[:3]) <= (32 if _is_aligned(problem) else _FEW)


def _is_shallow(problem: Problem) -> bool:
    return problem.k <= 8


def _is_narrow(problem: Problem) -> bool:
    return problem.n <= 8


def _is_deep(problem: Problem) -> bool:
    """Whether it has a few rows and a K far beyond N, as has the weight's gradient of a narrow or a shallow product."""
    return problem.m <= 16 and problem.k >= 32 * problem.n and (problem.n <= _FEW or not _is_aligned(problem))


def _is_unaligned_row(problem: Problem) -> bool:
    """Whether it is one row times a 16-bit matrix that TMA cannot read."""
    return problem.m == 1 and not problem.b.aligned and not _is_fp32(problem)


def _is_thin(problem: Problem) -> bool:
    shapes = (_is_tiny, _is_shallow, _is_narrow, _is_deep, _is_unaligned_row)
    return thin.can_run(problem) and any(fits(problem) for fits in shapes)


def _is_one_small_call(problem: Problem) -> bool:
    """Whether torch needs one call, whose time is that of its launch. A layer is then `F.linear`."""
    m, n, k, batch = problem[:4]
    is_small = batch * (m * k + k * n + m * n) < 2**20 and batch < 1024
    return is_small and _is_one_call(problem) and not terms_at_risk(m, n, k, problem.dtype)


def _thin_kind(name: str, fits: Callable[[Problem], bool], speedup: float) -> Kind:
    return Kind(name, lambda p: _is_thin(p) and fits(p), speedup, on_thin_kernel=True)


HOPPER_KINDS = (
    Kind("int8", lambda p: p.dtype == torch.int8, 2.51),
    Kind("FP8 scaled by tensor", lambda p: _is_one_scaled_mm(p, "tensor"), 1.00),
    Kind("FP8 scaled by row, with at most 1024 rows", lambda p: _is_one_scaled_mm(p, "row") and p.m <= 1024, 1.39),
    Kind("FP8 scaled by row, with more rows", lambda p: _is_one_scaled_mm(p, "row"), 1.04),
    Kind("FP8 for which torch needs further kernels", lambda p: p.eight_bit is not None, 3.61),
    Kind("thin products that are one small call in torch", lambda p: _is_thin(p) and _is_one_small_call(p), 0.52),
    _thin_kind("other thin fp32 products", _is_fp32, 0.60),
    _thin_kind("tiny 16-bit matrices", _is_tiny, 2.70),
    _thin_kind("16-bit products with a K of at most 8", _is_shallow, 4.05),
    _thin_kind("16-bit dot products", lambda p: p.m == p.n == 1, 2.72),
    _thin_kind("16-bit products of one column", lambda p: p.n == 1, 1.40),
    _thin_kind("16-bit products of at most 16 rows, with a K of at least 32 times N", _is_deep, 2.18),
    _thin_kind("16-bit products of one row and an unaligned matrix", _is_unaligned_row, 1.28),
    _thin_kind("16-bit products of 8 columns that are one call in torch", _is_one_call, 1.02),
    _thin_kind("other 16-bit products of at most 8 columns", _is_narrow, 2.54),
    Kind("fp32 that is large enough to split in memory", _repays_splitting, 1.90),
    Kind("other fp32 with TF32 off", is_full_fp32, 0.72),
    Kind("TF32 with an operand to turn along K, and an M and N of 768 or more", _repays_turning, 1.37),
    Kind("other TF32 with an operand to turn along K", lambda p: p.tf32 and not _runs_along_k(p), 0.98),
    Kind("TF32 for which torch needs further kernels", lambda p: p.tf32 and not _is_one_call(p), 1.28),
    Kind("unaligned TF32 with over 64 rows", lambda p: p.tf32 and not _is_aligned(p) and p.m > _FEW, 1.85),
    Kind("other TF32", lambda p: p.tf32, 0.91),
    Kind("aligned 16-bit layers with a K of at most 1024 and 8M outputs or more", _is_short_and_wide, 1.07),
    Kind("other aligned 16-bit products, plain or with a bias or an alpha", _is_one_call, 1.01),
    Kind("aligned 16-bit products with an fp32 result", lambda p: _is_aligned(p) and _is_plain(p), 0.97),
    Kind("aligned 16-bit products for which torch needs further kernels", _is_aligned, 1.98),
    Kind("other unaligned 16-bit products", lambda p: True, 2.40),
)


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
    if problem.coding:
        return "it would dequantise the weight first"
    if problem.eight_bit and may_lose_terms(problem, device):
        return "cuBLAS may drop the last terms of this K"
    if problem.eight_bit and not fits_library(problem, device):
        return "it would dequantise the operands first"
    return None


def leaves_to_torch(problem: Problem, device: Device, request: Request) -> bool:
    """Whether a call with no tuning record runs on torch."""
    if obstacle_to_torch(problem, device, request):
        return False
    return not (device.is_hopper and (kind_of(problem).favours_ours or may_lose_terms(problem, device)))


def suits_thin_kernel(problem: Problem, device: Device, request: Request) -> bool:
    """Whether ours would be the thin kernel. It needs many CTAs on each SM, and its order of sums changes with M."""
    if problem.coding:
        return device.is_hopper and request == Request() and few_rows.suits(problem)
    return device.is_hopper and not obstacle_to_torch(problem, device, request) and kind_of(problem).on_thin_kernel


def grounds(problem: Problem, device: Device, request: Request) -> str:
    """The reason for the answer of `leaves_to_torch`, in words."""
    if obstacle := obstacle_to_torch(problem, device, request):
        return f"torch is ruled out: {obstacle}"
    stays = "torch keeps the call, unless tw.tune finds ours faster"
    if not device.is_hopper:
        return f"our kernels were never timed on this kind of card, so {stays}"
    kind = kind_of(problem)
    if may_lose_terms(problem, device) and not kind.favours_ours:
        return (
            "cuBLAS may drop the last terms of this K, so torch would need two products, and our kernels take the call"
        )
    measured = (
        f"it counts among '{kind.name}', where our kernels ran at {kind.speedup:.2f} times torch's speed on an H200"
    )
    return f"{measured}, so {'they take the call' if kind.favours_ours else stays}"


def fits_library(problem: Problem, device: Device) -> bool:
    """Whether one call of the vendor library keeps our error bound: for all of a float call, or an 8-bit one's sums.

    A layer that fits runs as `F.linear` in both passes. So an unaligned product with a K of a few does not fit, though
    cuBLAS rounds it once: its gradients have a long, unaligned K.
    """
    if 0 in problem[:4] or problem.coding or may_lose_terms(problem, device):
        return False
    if problem.eight_bit is None:
        return _is_one_call(problem)
    # These are the limits of `torch._scaled_mm` and `torch._int_mm` on every NVIDIA card that has them.
    is_aligned = not unaligned_operands(problem) and problem.n % 16 == problem.k % 16 == 0
    if not (is_aligned and _has_one_b(problem)) or problem.eight_bit.has_blocks:
        return False
    if problem.dtype == torch.int8:
        return device.capability >= 80 and problem.m > 16
    return device.capability >= 89 and torch.float8_e4m3fn in (problem.dtype, problem.eight_bit.b_dtype)
