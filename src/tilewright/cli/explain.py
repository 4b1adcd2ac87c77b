"""`tilewright explain`: what the planner would run, and why."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from tilewright.bench.cases import LAYOUTS, Case
from tilewright.bench.contenders import ours
from tilewright.bench.grouped_cases import PASSES, GroupedCase
from tilewright.bench.grouped_contenders import grouped_ours
from tilewright.cli import arguments, problems, shape_files, terminal
from tilewright.cli.arguments import MAX_BYTES, CommandError, number_option
from tilewright.cli.cards import DEFAULT_CARD, card_named, say_if_card_is_assumed
from tilewright.cli.schedule_picture import picture_of
from tilewright.plan import Plan, Request
from tilewright.planning import choice
from tilewright.planning.devices import CATALOG
from tilewright.problem import ACTIVATIONS, BACKENDS, GATED_ACTIVATIONS, MAX_GROUPS
from tilewright.shapes import Shape, ShapeFileError, read_shapes
from tilewright.shapes.describing import schedule_name
from tilewright.tuning.products import Product
from tilewright.tuning.stand_ins import log_normal_sizes

_ACTIVATION_NAMES = (*ACTIVATIONS, *GATED_ACTIVATIONS)


def explain(
    shape: Annotated[str | None, typer.Argument(metavar="MxNxK", help="An MxK matrix times a KxN matrix.")] = None,
    shapes: Annotated[Path | None, shape_files.OPTION] = None,
    device: Annotated[
        str | None,
        typer.Option(help=f"{', '.join(CATALOG)}. By default this machine's GPU, or {DEFAULT_CARD} if it has none."),
    ] = None,
    dtype: Annotated[str | None, typer.Option(help=f"{arguments.DTYPE_HELP} By default bf16.")] = None,
    layout: Annotated[str | None, typer.Option(help=f"{arguments.LAYOUT_HELP} That is the default.")] = None,
    batch: Annotated[int | None, number_option("How many such products. By default 1.")] = None,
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
    """Show the plan for a product and why. Needs no GPU.

    With --shapes, print one line for each problem of a file. Options replace the file's fields.
    """
    if (shape is None) == (shapes is None):
        raise CommandError("pass either a shape as MxNxK or --shapes FILE (see `tilewright explain --help`)")
    fields = {
        "dtype": None if dtype is None else arguments.select_dtype(dtype),
        "layout": None if layout is None else arguments.one_of("--layout", layout, LAYOUTS),
        "batch": None if batch is None else arguments.at_least("--batch", batch, 1),
        "bias": bias or None,
        "activation": None if activation is None else arguments.one_of("--activation", activation, _ACTIVATION_NAMES),
    }
    changes: dict[str, Any] = {name: value for name, value in fields.items() if value is not None}
    options: dict[str, Any] = {
        "backend": arguments.one_of("--backend", backend, BACKENDS),
        "schedule": arguments.parse_schedule(schedule),
        "sms": None if sms is None else arguments.at_least("--sms", sms, 0),
        "batch_invariant": batch_invariant,
    }
    if groups is not None and not 1 <= groups <= MAX_GROUPS:
        raise CommandError(f"--groups {groups} is out of range; pass 1 to {MAX_GROUPS}")
    if pass_name is not None:
        arguments.one_of("--pass", pass_name, PASSES)
    if shapes is not None:
        if plot is not None:
            raise CommandError("--plot draws one plan, and --shapes gives many; pass one shape as MxNxK")
        changes |= {name: value for name, value in (("groups", groups), ("pass_name", pass_name)) if value}
        changes |= {name: value for name, value in options.items() if value not in (None, 0, "auto")}
        changes |= {"schedule": schedule_name(options["schedule"])} if "schedule" in changes else {}
        _explain_file(shapes, changes | ({"dtype": dtype} if dtype else {}), device)
        return
    assert shape is not None
    case = replace(arguments.parse_shape(shape), **changes)
    if case.bytes_moved > MAX_BYTES:
        raise CommandError(f"{case} is more than a tensor can address; pass a smaller shape or --batch")
    if pass_name is not None and groups is None:
        raise CommandError(f"--pass {pass_name!r} is for a grouped product; add --groups, or drop it")
    grouped = None if groups is None else _grouped(case, groups, pass_name)
    if plot is not None:
        arguments.check_plot(plot)

    def plan_on(backend: str) -> Plan:
        return _plan(grouped or case, device, options | {"backend": backend})

    plan = plan_on(backend)
    picture = None if plot is None else picture_of(plan, plan_on, Request(**options), grouped.sizes if grouped else ())
    say_if_card_is_assumed(device)
    print(plan)
    if plot is not None and picture is not None:
        picture.draw(plot)


def _explain_file(path: Path, changes: dict[str, Any], device: str | None) -> None:
    """The file is read twice, so that a bad row comes before any output and no row is kept."""

    def listed(shapes: Iterator[Shape]) -> Iterator[Shape]:
        return problems.checked((problems.changed(shape, changes) for shape in shapes), path)

    for _ in listed(read_shapes(path, terminal.note)):
        pass
    card = card_named(device)
    for shape in listed(read_shapes(path)):
        product = Product(shape)
        try:
            plan = choice.choose(product.problem_on(card), card, product.request_on(card))
        except ValueError as error:
            raise ShapeFileError(path, str(error), shape.line) from None
        alone = shape._replace(dtype=shape.dtype or "fp16", world_size=None, collective=None, keeps_gathered=False)
        label = f"{alone}{_place_in_collective(shape)}" if shape.is_collective else shape
        time = f"tuned, {plan.measured_us:.1f}" if plan.measured_us else f"predicted {plan.predicted_us:.1f}"
        print(f"{label}: {plan.summary}; {time} us", flush=True)


def _place_in_collective(shape: Shape) -> str:
    ranks = f" of {shape.world_size}" if shape.world_size else ""
    return f", one rank{ranks} in {(shape.collective or 'a collective').replace('_', '-')}"


def _plan(case: Case | GroupedCase, device: str | None, options: dict[str, Any]) -> Plan:
    default_device = torch.device("cuda") if torch.cuda.is_available() else DEFAULT_CARD
    contender = ours(case, **options) if isinstance(case, Case) else grouped_ours(case, **options)
    try:
        return contender.plan(default_device if device is None else device)
    except (TypeError, ValueError) as error:
        raise CommandError(str(error)) from None


def _grouped(case: Case, groups: int, pass_name: str | None) -> GroupedCase:
    if case.batch != 1:
        raise CommandError(f"--batch {case.batch} cannot be combined with --groups; drop one of them")
    if case.layout != Case.layout:
        raise CommandError(f"--layout {case.layout!r} cannot be combined with --groups; --pass sets the layout")
    if groups * case.bytes_moved > MAX_BYTES:
        raise CommandError(f"{case} in {groups} groups is more than a tensor can address; pass a smaller shape")
    return GroupedCase(
        case.m,
        case.n,
        case.k,
        log_normal_sizes(groups, case.m),  # only the picture depends on them
        pass_name or "forward",
        dtype=case.dtype,
        bias=case.bias,
        activation=case.activation,
    )
