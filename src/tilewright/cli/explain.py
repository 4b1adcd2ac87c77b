"""`tilewright explain`: what the planner would run, and why."""

from __future__ import annotations

import sys
from dataclasses import replace
from typing import Annotated

import torch
import typer

from tilewright.bench.cases import LAYOUTS
from tilewright.bench.contenders import ours
from tilewright.cli import arguments
from tilewright.cli.arguments import CommandError, number_option
from tilewright.planning.devices import CATALOG
from tilewright.problem import ACTIVATIONS, BACKENDS, GATED_ACTIVATIONS, SCHEDULES

DEFAULT_CARD = "h100"
_ACTIVATION_NAMES = (*ACTIVATIONS, *GATED_ACTIVATIONS)
_MAX_BYTES = 2**62


def explain(
    shape: Annotated[str, typer.Argument(metavar="MxNxK", help="An MxK matrix times a KxN matrix.")],
    device: Annotated[
        str | None,
        typer.Option(help=f"{', '.join(CATALOG)}. By default this machine's GPU, or {DEFAULT_CARD} if it has none."),
    ] = None,
    dtype: Annotated[str, typer.Option(help=arguments.DTYPE_HELP)] = "bf16",
    layout: Annotated[str, typer.Option(help=arguments.LAYOUT_HELP)] = "row-col",
    batch: Annotated[int, number_option("How many such products.")] = 1,
    bias: Annotated[bool, typer.Option("--bias", help="Add a bias.")] = False,
    activation: Annotated[str | None, typer.Option(help=f"{', '.join(_ACTIVATION_NAMES)}.")] = None,
    sms: Annotated[int | None, number_option("Use at most this many SMs.")] = None,
    schedule: Annotated[str, typer.Option(help=f"{', '.join(SCHEDULES)}.")] = "auto",
    backend: Annotated[str, typer.Option(help=f"{', '.join(BACKENDS)}.")] = "auto",
    batch_invariant: Annotated[
        bool, typer.Option("--batch-invariant", help="Keep each row's bits the same whatever M is.")
    ] = False,
) -> None:
    """Show the plan for a product and why. Needs no GPU."""
    case = replace(
        arguments.parse_shape(shape),
        dtype=arguments.select_dtype(dtype),
        layout=arguments.one_of("--layout", layout, LAYOUTS),
        batch=arguments.at_least("--batch", batch, 1),
        bias=bias,
        activation=None if activation is None else arguments.one_of("--activation", activation, _ACTIVATION_NAMES),
    )
    if case.bytes_moved > _MAX_BYTES:
        raise CommandError(f"{case} is more than a tensor can address; pass a smaller shape or --batch")
    contender = ours(
        case,
        arguments.one_of("--backend", backend, BACKENDS),
        schedule=arguments.one_of("--schedule", schedule, SCHEDULES),
        sms=None if sms is None else arguments.at_least("--sms", sms, 0),
        batch_invariant=batch_invariant,
    )
    has_gpu = torch.cuda.is_available()
    default_device = torch.device("cuda") if has_gpu else DEFAULT_CARD
    try:
        plan = contender.plan(default_device if device is None else device)
    except (TypeError, ValueError) as error:
        raise CommandError(str(error)) from None
    if device is None and not has_gpu:
        print(f"No GPU found, so this is the plan for --device {DEFAULT_CARD}.", file=sys.stderr)
    print(plan)
