"""Where cuBLAS leaves terms out of a product of 16 or 8 bits.

From sm_90 on, it may split K into equal slices of whole steps. If the slices divide the steps, and are more than the
terms in the last, partial step, then no slice gets those terms. With CUDA 13.0 on an H200, `mm`, `addmm` and
`_scaled_mm` do so in bf16, fp16 and FP8. fp32 and TF32 never did. Nor did int8 or batches, but we guard
those anyway, since cuBLAS may only have picked other kernels for them.
"""

from __future__ import annotations

import math

import torch

from tilewright.planning.work import row_capacity
from tilewright.spec.problem import Device, Problem

STEP_BYTES = 128
LEAST_STEPS = 8
"""The fewest steps of a slice that count as a risk. Every product that lost terms had room for slices of 20."""
MOST_PARTIALS = 2**24
"""The elements of all slices' results. So many are twice the workspace that torch gives cuBLAS, and many waves."""


def terms_at_risk(m: int, n: int, k: int, dtype: torch.dtype) -> int:
    """How many of K's last terms cuBLAS might drop. It picks the slices in secret, so any count that fits may come.

    Counts of rows that share a plan get one answer, and fewer rows are never safer.
    """
    steps, tail = divmod(k, STEP_BYTES // dtype.itemsize)
    most = min(MOST_PARTIALS // max(row_capacity(max(m, 2)) * n, 1), steps // LEAST_STEPS)
    if dtype.itemsize > 2 or not 0 < tail < most:
        return 0
    factors = (each for each in range(1, math.isqrt(steps) + 1) if steps % each == 0)
    return tail * any(tail < slices <= most for each in factors for slices in (each, steps // each))


def is_affected(device: Device) -> bool:
    return device.capability >= 90


def may_lose_terms(problem: Problem, device: Device) -> bool:
    return is_affected(device) and terms_at_risk(*problem[:3], problem.dtype) > 0


def grain_of_safe_rows(n: int, k: int, dtype: torch.dtype, device: Device) -> int:
    """The count of rows at whose multiples cuBLAS sums every row into an N×K weight's gradient; 1 if it always does."""
    is_exposed = is_affected(device) and dtype.itemsize <= 2 and 0 < 2 * n * k <= MOST_PARTIALS
    return STEP_BYTES // dtype.itemsize if is_exposed else 1


def layer_may_lose_terms(rows: int | None, n: int, k: int, dtype: torch.dtype, device: Device, trained: bool) -> bool:
    """Whether cuBLAS may drop terms in either pass of a layer with an N×K weight. `rows` is None for any count."""
    if not is_affected(device):
        return False
    if terms_at_risk(rows or 1, n, k, dtype) or terms_at_risk(rows or 1, k, n, dtype):
        return True
    if rows is None:
        return trained and grain_of_safe_rows(n, k, dtype, device) > 1
    return trained and any(terms_at_risk(*sizes, rows, dtype) for sizes in ((n, k), (k, n)))
