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
    (Case(384, 512, 256), {"schedule": "data_parallel", "sms": 2}),
    (Case(392, 520, 520), {"schedule": "stream_k", "sms": 5}),
    (Case(72, 136, 2048, bias=True), {"schedule": "split_k"}),
    (Case(3, 392, 1024, dtype="fp16"), {}),
    (Case(131, 259, 197), {}),
    (Case(136, 264, 200, dtype="fp16", layout="row-row", bias=True, activation="gelu"), {}),
    (Case(136, 72, 328, layout="col-row", residual=True), {}),
    (Case(72, 136, 136, layout="col-col", batch=3), {}),
    (Case(264, 528, 392, activation="swiglu"), {"schedule": "stream_k", "sms": 4}),
    (Case(100, 72, 90, dtype="fp32"), {}),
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
        # Hopper's tensor cores have no full fp32 product.
        if (backend, case.dtype) != ("hopper", "fp32")
    ]
    console = terminal.output()
    console.print(f"{platform.description}.\n")
    if not check_products(console, products, platform.device):
        raise typer.Exit(1)
