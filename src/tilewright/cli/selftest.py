"""`tilewright selftest`: do the kernels give right answers on this machine?"""

from __future__ import annotations

from typing import Any

import typer

from tilewright.bench.cases import Case
from tilewright.bench.contenders import ours
from tilewright.cli import terminal
from tilewright.cli.checks import check_products, enter_platform

# Small, for the interpreter and compute-sanitizer. A few SMs make even these take several tiles, and parts of tiles.
PRODUCTS: tuple[tuple[Case, dict[str, Any]], ...] = (
    (Case(264, 512, 200), {"schedule": "data_parallel", "sms": 2}),
    (Case(392, 520, 520, layout="col-row", residual=True), {"schedule": "stream_k", "sms": 5}),
    (Case(72, 136, 2048, bias=True), {"schedule": "split_k"}),
    (Case(3, 391, 1023, dtype="fp16"), {"schedule": "data_parallel"}),
    (Case(259, 515, 197), {"schedule": "data_parallel", "sms": 2}),
    (Case(136, 264, 200, dtype="fp16", layout="row-row", bias=True, activation="gelu"), {"sms": 2}),
    (Case(264, 528, 392, activation="swiglu"), {"schedule": "stream_k", "sms": 4}),
    (Case(72, 100, 88, dtype="fp32", layout="col-col", batch=3), {"schedule": "data_parallel"}),
)


def selftest() -> None:
    """Check the kernels against float64 on this machine.

    A few products cover the dtypes, layouts, schedules, epilogues and odd sizes. With no GPU, the portable kernels
    run under Triton's interpreter.
    """
    platform = enter_platform()
    products = [
        ours(case, backend, **({} if backend == "torch" else options))
        for backend in platform.backends
        for case, options in PRODUCTS
    ]
    console = terminal.output()
    console.print(f"{platform.description}.\n")
    if not check_products(console, products, platform.device):
        raise typer.Exit(1)
