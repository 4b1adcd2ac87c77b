"""`tilewright selftest`: do the kernels give right answers on this machine?"""

from __future__ import annotations

import os
from dataclasses import replace
from typing import Any

import typer

from tilewright.bench.cases import AnyCase, Case
from tilewright.bench.contenders import OurContender, ours
from tilewright.bench.grouped_cases import GroupedCase
from tilewright.bench.grouped_contenders import grouped_ours
from tilewright.bench.moe_cases import MoeCase
from tilewright.bench.moe_contenders import moe_ours
from tilewright.cli import terminal
from tilewright.cli.checks import check_products, enter_platform
from tilewright.plan import Grid

_SIZES = (150, 0, 1, 77, 0, 36)
_STREAM_K = {"schedule": "stream_k", "sms": 5}
_RAGGED_ROWS, _RAGGED_K = GroupedCase(296, 264, 200, _SIZES), GroupedCase(296, 136, 200, _SIZES, "wgrad")

# Small, for the interpreter and compute-sanitizer. A few SMs make even these take several tiles, and parts of tiles.
PRODUCTS: tuple[tuple[AnyCase, dict[str, Any]], ...] = (
    (Case(264, 512, 200), {"schedule": "data_parallel", "sms": 2}),
    (Case(392, 520, 520, layout="col-row", residual=True), {"schedule": "stream_k", "sms": 5}),
    (Case(72, 136, 2048, bias=True), {"schedule": "split_k"}),
    (Case(3, 391, 1023, dtype="fp16"), {"schedule": "data_parallel"}),
    (Case(259, 515, 197), {"schedule": "dynamic", "sms": 2}),
    (Case(136, 264, 200, dtype="fp16", layout="row-row", bias=True, activation="gelu"), {"schedule": Grid(1, 2, 2)}),
    (Case(264, 528, 392, activation="swiglu"), {"schedule": "stream_k", "sms": 4}),
    (Case(72, 100, 88, dtype="fp32", layout="col-col", batch=3), {"schedule": "data_parallel"}),
    (_RAGGED_ROWS, _STREAM_K),
    (_RAGGED_K, _STREAM_K),
    (GroupedCase(264, 136, 202, _SIZES, "dgrad", dtype="fp16"), {"schedule": "dynamic", "sms": 2}),
    (GroupedCase(264, 144, 136, _SIZES, listed=True, bias=True, activation="swiglu"), {"sms": 2}),
    (GroupedCase(264, 72, 138, _SIZES, "wgrad", listed=True, accumulate=True), {"sms": 2}),
    (GroupedCase(12, 264, 16, (1, 4, 0, 5), adapters=3, accumulate=True), {}),
    (MoeCase(37, experts=5, top_k=2, hidden=136, intermediate=72, gpt_oss=True, backward=True), {"sms": 4}),
)
# These offsets are negative, fall and pass the end. The shapes repeat those above, so no more kernels are compiled.
BAD_SIZES = tuple(
    (replace(case, sizes=(-5, 95, -40, 150, 2**30, -3), title="bad sizes"), _STREAM_K)
    for case in (_RAGGED_ROWS, _RAGGED_K)
)


def selftest() -> None:
    """Check the kernels against float64 on this machine.

    A few products cover the dtypes, layouts, schedules, epilogues and odd sizes, the three passes of a grouped
    product, lists, and an expert layer. On a GPU, bad group sizes are tried too. With no GPU, the portable kernels
    run under Triton's interpreter.
    """
    platform = enter_platform()
    host_refuses_bad_sizes = platform.device == "cpu" or os.environ.get("TILEWRIGHT_CHECK") == "1"
    products = [
        _ours(case, backend, {} if backend == "torch" else options)
        for backend in platform.backends
        for case, options in (PRODUCTS if host_refuses_bad_sizes else PRODUCTS + BAD_SIZES)
    ]
    console = terminal.output()
    console.print(f"{platform.description}.\n")
    if not check_products(console, products, platform.device):
        raise typer.Exit(1)


def _ours(case: AnyCase, backend: str, options: dict[str, Any]) -> OurContender:
    if isinstance(case, GroupedCase):
        return grouped_ours(case, backend, **options)
    if isinstance(case, MoeCase):
        return moe_ours(case, backend, **options)
    assert isinstance(case, Case)
    return ours(case, backend, **options)
