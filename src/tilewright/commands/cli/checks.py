"""Run products on whatever this machine has, and check them against float64."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import NamedTuple

import torch
from rich.console import Console

from tilewright.commands.bench.candidates import OurCandidate, compile_ahead, describe_plans
from tilewright.commands.bench.environment import gpu_backends
from tilewright.commands.bench.runner import recording_failure
from tilewright.commands.cli import terminal
from tilewright.commands.cli.tables import Column, case_column, print_columns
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


def check_products(console: Console, products: Sequence[OurCandidate], device: str) -> bool:
    """Print what ran and how it fared. True if every product was accurate."""
    plans, verdicts, failures = [], [], []
    with terminal.progress_bar() as progress:
        task = progress.add_task("checking against float64", total=len(products))
        if device == "cuda":
            compile_ahead(products)
        for product in products:
            errors: list[str] = []
            plans.append(product.options["backend"])
            with recording_failure(errors):
                plans[-1] = describe_plans(product.plans(torch.device(device)))
                product.check(product.case.operands(device))
            verdicts.append("FAILED" if errors else "ok")
            failures += [f"FAILED {product.case} on {plans[-1]}: {error}" for error in errors]
            progress.update(task, advance=1, refresh=True)

    columns = [Column("result", verdicts), Column("what ran", plans, numeric=False)]
    print_columns(console, case_column([product.case for product in products]), columns)
    for failure in failures:
        console.print(failure, style="bold red", soft_wrap=True)
    console.print(f"{verdicts.count('ok')} of {len(products)} products agree with float64.")
    return not failures
