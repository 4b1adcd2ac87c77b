"""Run products on whatever this machine has, and check them against float64."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import NamedTuple

import torch
from rich.console import Console

from tilewright.commands import terminal
from tilewright.commands.bench.compiling import compile_ahead
from tilewright.commands.bench.contenders import OurContender, describe_plans
from tilewright.commands.bench.environment import gpu_backends
from tilewright.commands.bench.report import case_table
from tilewright.commands.bench.runner import recording_failure
from tilewright.runtime.devices import has_triton


class Platform(NamedTuple):
    device: str
    backends: tuple[str, ...]
    description: str


def enter_platform() -> Platform:
    """The best way to run here. With no GPU this turns on Triton's interpreter, so call it before Triton loads."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if not has_triton():
        return Platform(device, ("torch",), "Triton is not installed: the torch backend runs, and none of our kernels")
    if device == "cuda":
        return Platform(device, gpu_backends(), f"The kernels run on {torch.cuda.get_device_name()}")
    os.environ["TRITON_INTERPRET"] = "1"
    return Platform(device, ("triton",), "No GPU: the portable kernels run on the CPU, under Triton's interpreter")


def check_products(console: Console, products: Sequence[OurContender], device: str) -> bool:
    """Print what ran and how it fared. True if every product was accurate."""
    plans: list[str] = []
    errors: list[list[str]] = [[] for _ in products]
    with terminal.progress_bar("checking against float64", len(products)) as advance:
        if device == "cuda":
            compile_ahead(products)
        for product, own_errors in zip(products, errors, strict=True):
            plans.append(product.options["backend"])
            with recording_failure(own_errors):
                plans[-1] = describe_plans(product.plans(torch.device(device)))
                product.check(product.case.operands(device))
            advance()

    table = case_table(range(len(products)), lambda place: products[place].case)
    table.figure("result", lambda place: "FAILED" if errors[place] else "ok")
    table.text("what ran", lambda place: plans[place])
    table.print(console)
    for product, plan, own_errors in zip(products, plans, errors, strict=True):
        for error in own_errors:
            terminal.print_failure(console, f"FAILED {product.case} on {plan}: {error}")
    console.print(f"{errors.count([])} of {len(products)} products agree with float64.")
    return not any(errors)
