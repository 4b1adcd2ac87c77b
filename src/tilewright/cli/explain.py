"""`tilewright explain`: what the planner would run, and why."""

from __future__ import annotations

import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from tilewright.bench.cases import LAYOUTS, Case
from tilewright.bench.contenders import ours
from tilewright.bench.grouped_cases import PASSES, GroupedCase, log_normal_sizes
from tilewright.bench.grouped_contenders import grouped_ours
from tilewright.cli import arguments
from tilewright.cli.arguments import CommandError, number_option
from tilewright.cli.schedule_picture import picture_of
from tilewright.plan import Plan, Request
from tilewright.planning.devices import CATALOG
from tilewright.problem import ACTIVATIONS, BACKENDS, GATED_ACTIVATIONS, MAX_GROUPS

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
    groups: Annotated[
        int | None, number_option("Share the M rows among this many groups, each with its own NxK weight.")
    ] = None,
    pass_name: Annotated[
        str | None, typer.Option("--pass", help=f"With --groups: {', '.join(PASSES)}. By default forward.")
    ] = None,
    bias: Annotated[bool, typer.Option("--bias", help="Add a bias.")] = False,
    activation: Annotated[str | None, typer.Option(help=f"{', '.join(_ACTIVATION_NAMES)}.")] = None,
    sms: Annotated[int | None, number_option("Use at most this many SMs.")] = None,
    schedule: Annotated[str, typer.Option(help=arguments.SCHEDULE_HELP)] = "auto",
    backend: Annotated[str, typer.Option(help=f"{', '.join(BACKENDS)}.")] = "auto",
    batch_invariant: Annotated[
        bool, typer.Option("--batch-invariant", help="Keep each row's bits the same whatever M is.")
    ] = False,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw the predicted schedule: .png, .svg or .pdf.")
    ] = None,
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
    if pass_name is not None and groups is None:
        raise CommandError(f"--pass {pass_name!r} is for a grouped product; add --groups, or drop it")
    options: dict[str, Any] = {
        "backend": arguments.one_of("--backend", backend, BACKENDS),
        "schedule": arguments.parse_schedule(schedule),
        "sms": None if sms is None else arguments.at_least("--sms", sms, 0),
        "batch_invariant": batch_invariant,
    }
    grouped = None if groups is None else _grouped(case, groups, pass_name)
    if plot is not None:
        arguments.check_plot(plot)
    has_gpu = torch.cuda.is_available()
    default_device = torch.device("cuda") if has_gpu else DEFAULT_CARD

    def plan_on(backend: str) -> Plan:
        changed = options | {"backend": backend}
        contender = ours(case, **changed) if grouped is None else grouped_ours(grouped, **changed)
        try:
            return contender.plan(default_device if device is None else device)
        except (TypeError, ValueError) as error:
            raise CommandError(str(error)) from None

    plan = plan_on(backend)
    picture = None if plot is None else picture_of(plan, plan_on, Request(**options), grouped.sizes if grouped else ())
    if device is None and not has_gpu:
        print(f"No GPU found, so this is the plan for --device {DEFAULT_CARD}.", file=sys.stderr)
    print(plan)
    if plot is not None and picture is not None:
        picture.draw(plot)


def _grouped(case: Case, groups: int, pass_name: str | None) -> GroupedCase:
    if not 1 <= groups <= MAX_GROUPS:
        raise CommandError(f"--groups {groups} is out of range; pass 1 to {MAX_GROUPS}")
    if case.batch != 1:
        raise CommandError(f"--batch {case.batch} cannot be combined with --groups; drop one of them")
    if case.layout != Case.layout:
        raise CommandError(f"--layout {case.layout!r} cannot be combined with --groups; --pass sets the layout")
    if groups * case.bytes_moved > _MAX_BYTES:
        raise CommandError(f"{case} in {groups} groups is more than a tensor can address; pass a smaller shape")
    return GroupedCase(
        case.m,
        case.n,
        case.k,
        log_normal_sizes(groups, case.m),  # only the picture depends on them
        "forward" if pass_name is None else arguments.one_of("--pass", pass_name, PASSES),
        dtype=case.dtype,
        bias=case.bias,
        activation=case.activation,
    )
