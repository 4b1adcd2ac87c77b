"""From a call's problem to the shape that describes it."""

from __future__ import annotations

import math
from typing import Any

import torch

from tilewright.shapes.shape import PASS_LAYOUTS, Shape
from tilewright.spec.activation_table import ACTIVATIONS
from tilewright.spec.plan import Grid, Plan, Request
from tilewright.spec.problem import CACHE_LINE, TMA_ALIGNMENT, Gated, Groups, Problem, Storage

DTYPES = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp32": torch.float32,
    "fp64": torch.float64,
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "int8": torch.int8,
    "int32": torch.int32,
}
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def shape_of(problem: Problem, request: Request) -> Shape:
    """Equal problems give equal shapes, with as many fields blank as can be. A pinned plan counts as none."""
    m, n, k, groups, epilogue = int(problem.m), int(problem.n), int(problem.k), problem.groups, problem.epilogue
    a_order, a_align = _lie_of(problem.a, m, k, problem.dtype, "row")
    b_order, b_align = _lie_of(problem.b, k, n, problem.dtype, "col")
    usual = torch.bfloat16 if problem.eight_bit else problem.dtype
    is_exact = problem.dtype == torch.int8 and not (problem.eight_bit and problem.eight_bit.scalings)
    out_order, out_align = _lie_of(problem.out, m, n // 2 if epilogue.gated else n, problem.out_dtype, "row")
    layout, pass_name, schedule = f"{a_order}-{b_order}", _pass_of(problem.groups, b_order), request.schedule
    sizes = {"dgrad": (m, k, n), "wgrad": (k, m, n)}.get(pass_name or "", (m, n, k))

    def presence(dtype: torch.dtype | None) -> bool | str:
        return dtype is not None and (dtype == usual or _DTYPE_NAMES.get(dtype, "fp32"))

    return Shape(
        0,
        *sizes,
        dtype="tf32" if problem.tf32 else _DTYPE_NAMES[problem.dtype],
        layout=None if layout == PASS_LAYOUTS[pass_name or "forward"] else layout,
        batch=1 if groups else problem.batch,
        bias=presence(epilogue.bias),
        groups=groups.number if groups else None,
        pass_name=pass_name,
        weights=groups.weights if groups and groups.cut != "depth" and groups.weights != groups.number else None,
        out_dtype=None
        if problem.out_dtype == (torch.int32 if is_exact else usual)
        else _DTYPE_NAMES[problem.out_dtype],
        out_layout=out_order,
        scaled=epilogue.scaled,
        residual=presence(epilogue.addend),
        preact=presence(epilogue.preact),
        a_align=a_align,
        b_align=b_align,
        out_align=out_align,
        sms=request.sms,
        schedule="auto" if isinstance(schedule, Plan) else schedule_name(schedule),
        backend=request.backend,
        batch_invariant=request.batch_invariant,
        **(_activation_fields(epilogue.activation) | _eight_bit_fields(problem)),
    )


def schedule_name(schedule: str | Grid) -> str:
    return schedule if isinstance(schedule, str) else f"{schedule.m}x{schedule.n}x{schedule.k}"


def _pass_of(groups: Groups | None, b_order: str) -> str | None:
    if groups is None:
        return None
    if groups.cut == "slabs":
        return "masked" if groups.ragged else "slabs"
    return "wgrad" if groups.cut == "depth" else "forward" if b_order == "col" else "dgrad"


def _activation_fields(activation: str | Gated | None) -> dict[str, Any]:
    if not isinstance(activation, Gated):
        return {"activation": activation}
    return {
        "activation": ACTIVATIONS[activation.activation].gated_name,
        "interleaved": activation.interleaved,
        "limit": None if activation.limit in (None, math.inf) else float(activation.limit or 0),
        "gate_scale": float(activation.gate_scale),
        "up_offset": float(activation.up_offset),
    }


def _eight_bit_fields(problem: Problem) -> dict[str, Any]:
    if problem.eight_bit is None:
        return {}
    b_dtype, scalings, fast_accum = problem.eight_bit
    scale_a, scale_b = scalings or (None, None)
    other = None if b_dtype == problem.dtype else _DTYPE_NAMES[b_dtype]
    return {"b_dtype": other, "scale_a": scale_a, "scale_b": scale_b, "fast_accum": fast_accum}


def _lie_of(storage: Storage, rows: int, cols: int, dtype: torch.dtype, usual_order: str) -> tuple[str, int | None]:
    """A matrix's order, and its alignment unless a contiguous one has the same. A vector has neither to speak of."""
    if 1 in (rows, cols):
        return usual_order, None
    order, length = ("row", cols) if storage.order == "row" else ("col", rows)
    if dtype.itemsize == 1 and order != usual_order:  # it is transposed in a copy, however it is aligned
        return order, None
    contiguous = math.gcd(CACHE_LINE, length * dtype.itemsize)
    if storage.aligned:
        return order, None if storage.pitch_alignment == contiguous else storage.pitch_alignment
    return order, None if contiguous < TMA_ALIGNMENT else dtype.itemsize  # all that TMA cannot address are alike
