"""`tilewright selftest` and `demo`: run products on whatever this machine has, and check them against float64."""

from __future__ import annotations

import math
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, NamedTuple

import torch
import typer
from rich.console import Console

from tilewright.commands import terminal
from tilewright.commands.bench.candidates import OurCandidate, compile_ahead, describe_plans, ours
from tilewright.commands.bench.cases import AnyCase, Case, GroupedCase
from tilewright.commands.bench.environment import gpu_backends
from tilewright.commands.bench.moe import MoeCase, moe_ours
from tilewright.commands.bench.report import case_table
from tilewright.commands.bench.runner import recording_failure
from tilewright.commands.bench.suites import MODELS, SUITES
from tilewright.commands.cli.arguments import CommandError
from tilewright.commands.cli.bench import run_and_report
from tilewright.commands.soak import memory
from tilewright.commands.soak.draws import Site
from tilewright.commands.soak.runner import Soak, Tally
from tilewright.commands.soak.script import CALLS_PER_SETUP, Script
from tilewright.runtime.devices import device_of, has_triton
from tilewright.spec.plan import Grid, Plan, Tile, counted

_SOAK_CALLS = 20_000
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
_IN_FOURS = Plan("hopper", Tile(192, 160, 64), "stream_k", 12, stages=4, warps=12, band=2, multicast="ab")
_IN_PAIRS = Plan("hopper", Tile(128, 192, 64), "dynamic", 4, stages=4, warps=8, band=2, multicast="b")
HOPPER_PRODUCTS = ((Case(760, 632, 328), {"schedule": _IN_FOURS}), (_RAGGED_ROWS, {"schedule": _IN_PAIRS}))
# These offsets are negative, fall and pass the end. The shapes repeat those above, so no more kernels are compiled.
BAD_SIZES = tuple(
    (replace(case, sizes=(-5, 95, -40, 150, 2**30, -3), title="bad sizes"), _STREAM_K)
    for case in (_RAGGED_ROWS, _RAGGED_K)
)
MINIATURES: tuple[tuple[Case, dict[str, Any]], ...] = (
    (Case(275, 512, 512, title="attention out"), {"schedule": "stream_k", "sms": 5}),
    (Case(128, 896, 256, activation="swiglu", title="gate and up"), {}),
    (Case(4, 256, 1792, title="down, decoding"), {"schedule": "split_k"}),
    (Case(128, 384, 96, layout="row-row", bias=True, activation="gelu_tanh", title="MLP"), {}),
    (Case(64, 1571, 96, title="head with an odd vocabulary"), {}),
)


def selftest(
    soak: Annotated[bool, typer.Option("--soak", help="Make thousands of random calls instead.")] = False,
    calls: Annotated[int | None, typer.Option(help=f"How many the soak makes; by default {_SOAK_CALLS:,}.")] = None,
    seed: Annotated[int | None, typer.Option(help="What the soak draws its calls from; by default 0.")] = None,
    seconds: Annotated[float | None, typer.Option(help="End the soak after this long, compiling included.")] = None,
    only: Annotated[int | None, typer.Option(help="Rerun the soak's call of this number.")] = None,
) -> None:
    """Check the kernels against float64 on this machine.

    A few products cover the dtypes, layouts, schedules, epilogues and odd sizes, the three passes of a grouped
    product, lists, and an expert layer. On a GPU, bad group sizes are tried too. With no GPU, the portable kernels
    run under Triton's interpreter.

    The soak mixes operations, dtypes, strides, epilogues, budgets, schedules, two streams and graph replays. It looks
    for wrong and unwritten elements, stray writes, changed inputs, hangs and growth in memory.
    """
    for name, value in {"calls": calls, "seed": seed, "seconds": seconds, "only": only}.items():
        if value is not None and not soak:
            raise CommandError(f"--{name} {value} is an option of the soak; add --soak")
    if seconds is not None and not seconds > 0:
        raise CommandError(f"--seconds {seconds:g} leaves no time; pass a positive number")
    if soak:
        numbers = _call_numbers(calls, only)
        passed = _soak(enter_platform(), numbers, seed or 0, seconds or math.inf)
    else:
        passed = _check_fixed_products(enter_platform())
    if not passed:
        raise typer.Exit(1)


def _check_fixed_products(platform: Platform) -> bool:
    host_refuses_bad_sizes = platform.device == "cpu" or os.environ.get("TILEWRIGHT_CHECK") == "1"
    products = [
        _ours(case, backend, {} if backend == "torch" else options)
        for backend in platform.backends
        for case, options in PRODUCTS
        + HOPPER_PRODUCTS * (backend == "hopper")
        + BAD_SIZES * (not host_refuses_bad_sizes)
    ]
    console = terminal.output()
    console.print(f"{platform.description}.\n")
    return check_products(console, products, platform.device)


def _ours(case: AnyCase, backend: str, options: dict[str, Any]) -> OurCandidate:
    if isinstance(case, MoeCase):
        return moe_ours(case, backend, **options)
    assert isinstance(case, (Case, GroupedCase))
    return ours(case, backend, **options)


def _call_numbers(calls: int | None, only: int | None) -> range:
    if only is None:
        if calls is not None and calls < 1:
            raise CommandError(f"--calls {calls} is not positive; pass 1 or more")
        return range(calls or _SOAK_CALLS)
    if calls is not None:
        raise CommandError(f"--only {only} picks one call, and --calls {calls} many; drop either")
    if only < 0:
        raise CommandError(f"--only {only} is negative; pass the number that a failure printed")
    return range(only - only % CALLS_PER_SETUP, only + 1)  # those before it prepare the call, or capture it


def _soak(platform: Platform, calls: range, seed: int, seconds: float) -> bool:
    on_gpu = platform.device == "cuda"
    if on_gpu and platform.backends == ("torch",):
        raise CommandError("--soak runs our kernels, and Triton is not installed; install it")
    place = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
    console = terminal.output()
    console.print(f"{platform.description}. Soaking with seed {seed}.")
    script = Script(seed, Site(place, device_of(place), platform.backends))
    soak = Soak(script, lambda failure: terminal.print_failure(console, failure))
    with terminal.Meter("calls", len(calls), 0) as meter:
        tally = soak.run(calls, seconds, lambda: meter.update(lambda: soak.tally.calls))
    console.print("\n".join(_summary(script, tally, len(calls))), soft_wrap=True)
    return not tally.failures


def _summary(script: Script, tally: Tally, wanted: int) -> list[str]:
    def listed(counts: Counter[str]) -> str:
        return ", ".join(f"{name} {count:,}" for name, count in counts.most_common())

    lines = [
        f"Card: {script.site.card.name}",
        f"Calls: {listed(tally.families)}",
        f"Backends: {listed(tally.backends)}",
    ]
    if script.site.place.type == "cuda":
        lines += [
            f"Streams: {tally.backlogged:,} calls queued before either started; {tally.replayed:,} graph replays",
            f"Kernels: {tally.kernels.used}, of which {tally.kernels.late} compiled late",
        ]
    if len(tally.readings) == memory.READINGS:
        lines.append(f"Memory: {'; '.join(memory.history(gauge, tally.readings) for gauge in tally.readings[0].used)}")
    else:
        lines.append("Memory: too few calls to judge")
    lines.append(f"Seconds: {tally.compiling_s:.1f} compiling ahead, {tally.calling_s:.1f} calling")
    return [*lines, f"{tally.calls:,} of {wanted:,} calls made, with {counted(tally.failures, 'failure')}."]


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
    plans = {case: ours(case, "hopper").plan("h100") for case in MODELS}
    table = case_table(MODELS, lambda case: case)
    table.figure("predicted\nus", lambda case: plans[case].predicted_us, ".1f")
    table.text("plan", lambda case: plans[case].summary)
    table.print(console)


class Platform(NamedTuple):
    device: str
    backends: tuple[str, ...]
    description: str


def enter_platform() -> Platform:
    """Choose where kernels run. With no GPU this turns on Triton's interpreter, so call it before Triton loads."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if not has_triton():
        return Platform(device, ("torch",), "Triton is not installed: the torch backend runs, and none of our kernels")
    if device == "cuda":
        return Platform(device, gpu_backends(), f"The kernels run on {torch.cuda.get_device_name()}")
    os.environ["TRITON_INTERPRET"] = "1"
    return Platform(device, ("triton",), "No GPU: the portable kernels run on the CPU, under Triton's interpreter")


def check_products(console: Console, products: Sequence[OurCandidate], device: str) -> bool:
    """Check products against float64, and print what ran. True if every one was accurate."""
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
    only_torch = all(product.options["backend"] == "torch" for product in products)
    caveat = " torch ran them all, so none of our kernels was checked." * only_torch
    console.print(f"{errors.count([])} of {len(products)} products agree with float64.{caveat}")
    return not any(errors)
