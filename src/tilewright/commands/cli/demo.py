"""`tilewright demo`: the main job, on whatever this machine has."""

from __future__ import annotations

from typing import Any

import typer
from rich.console import Console

from tilewright.commands.bench.candidates import ours
from tilewright.commands.bench.cases import Case
from tilewright.commands.bench.suites import MODELS, SUITES
from tilewright.commands.cli import terminal
from tilewright.commands.cli.bench import run_and_report
from tilewright.commands.cli.checks import check_products, enter_platform
from tilewright.commands.cli.tables import Column, case_column, print_columns

MINIATURES: tuple[tuple[Case, dict[str, Any]], ...] = (
    (Case(275, 512, 512, title="attention out"), {"schedule": "stream_k", "sms": 5}),
    (Case(128, 896, 256, activation="swiglu", title="gate and up"), {}),
    (Case(4, 256, 1792, title="down, decoding"), {"schedule": "split_k"}),
    (Case(128, 384, 96, layout="row-row", bias=True, activation="gelu_tanh", title="MLP"), {}),
    (Case(64, 1571, 96, title="head with an odd vocabulary"), {}),
)


def demo() -> None:
    """Race torch on Llama-3 and GPT-2 layers.

    With no GPU, run the portable kernels on small layers under Triton's interpreter, and show what the planner
    would choose on an H100.
    """
    platform = enter_platform()
    backend = platform.backends[0]
    if platform.device == "cuda" and backend != "torch":
        run_and_report([SUITES["demo"]], backend)
        return
    console = terminal.output()
    console.print(f"{platform.description}.\nThese small layers show results, not speed.\n")
    products = [ours(case, backend, **({} if backend == "torch" else options)) for case, options in MINIATURES]
    accurate = check_products(console, products, platform.device)
    _print_predictions(console)
    if not accurate:
        raise typer.Exit(1)


def _print_predictions(console: Console) -> None:
    console.print("\nOn an H100, backend='hopper' would run as follows. The times are predictions, not measurements.\n")
    plans = [ours(case, "hopper").plan("h100") for case in MODELS]
    times = Column("predicted\nus", [f"{plan.predicted_us:.1f}" for plan in plans])
    print_columns(
        console, case_column(MODELS), [times, Column("plan", [plan.summary for plan in plans], numeric=False)]
    )
