"""`tilewright explain`: what the planner would run, and why."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

import tilewright as tw
from tilewright.commands import terminal
from tilewright.commands.bench.cases import LAYOUTS, PASSES, Case
from tilewright.commands.cli import arguments, problems
from tilewright.commands.cli.arguments import (
    DEFAULT_CARD,
    CommandError,
    card_named,
    number_option,
    say_if_card_is_assumed,
)
from tilewright.commands.cli.forecast import picture_of
from tilewright.measure.workload import Workload
from tilewright.planning import choice
from tilewright.planning.devices import CATALOG
from tilewright.shapes import Shape, ShapeFileError, read_shapes
from tilewright.shapes.shape import schedule_name
from tilewright.spec.activation_table import ACTIVATION_NAMES
from tilewright.spec.plan import Plan, Request
from tilewright.spec.problem import BACKENDS, MAX_GROUPS, Device


def explain(
    shape: Annotated[str | None, typer.Argument(metavar="MxNxK", help="An MxK matrix times a KxN matrix.")] = None,
    shapes: Annotated[Path | None, problems.SHAPES_OPTION] = None,
    device: Annotated[
        str | None,
        typer.Option(help=f"{', '.join(CATALOG)}. By default this machine's GPU, or {DEFAULT_CARD} if it has none."),
    ] = None,
    dtype: Annotated[str | None, typer.Option(help=f"{arguments.ANY_DTYPE_HELP} By default bf16.")] = None,
    b_dtype: Annotated[str | None, typer.Option(help=arguments.WEIGHT_HELP)] = None,
    scale_a: Annotated[str | None, typer.Option(help=arguments.SCALE_HELP.format("a"))] = None,
    scale_b: Annotated[str | None, typer.Option(help=arguments.SCALE_HELP.format("b"))] = None,
    fast_accum: Annotated[bool, typer.Option("--fast-accum", help=arguments.FAST_ACCUM_HELP)] = False,
    layout: Annotated[str | None, typer.Option(help=f"{arguments.LAYOUT_HELP} That is the default.")] = None,
    batch: Annotated[int | None, number_option("How many such products. By default 1.")] = None,
    groups: Annotated[
        int | None, number_option("Share the M rows among this many groups, each with its own NxK weight.")
    ] = None,
    pass_name: Annotated[
        str | None, typer.Option("--pass", help=f"With --groups: {', '.join(PASSES)}. By default forward.")
    ] = None,
    bias: Annotated[bool, typer.Option("--bias", help="Add a bias.")] = False,
    activation: Annotated[str | None, typer.Option(help=f"{', '.join(ACTIVATION_NAMES)}.")] = None,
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
    form = problems.parse_values({"dtype": dtype, "b_dtype": b_dtype, "scale_a": scale_a, "scale_b": scale_b})
    form |= {"fast_accum": True} if fast_accum else {}
    fields = {
        "layout": None if layout is None else arguments.one_of("--layout", layout, LAYOUTS),
        "batch": None if batch is None else arguments.at_least("--batch", batch, 1),
        "bias": bias or None,
        "activation": None if activation is None else arguments.one_of("--activation", activation, ACTIVATION_NAMES),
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
    changes |= form | {name: value for name, value in (("groups", groups), ("pass_name", pass_name)) if value}
    changes |= {name: value for name, value in options.items() if value not in (None, 0, "auto")}
    changes |= {"schedule": schedule_name(options["schedule"])} if "schedule" in changes else {}
    if shapes is not None:
        if plot is not None:
            raise CommandError("--plot draws one plan, and --shapes gives many; pass one shape as MxNxK")
        _explain_file(shapes, changes, device)
        return
    assert shape is not None
    product = _product(arguments.parse_shape(shape), changes)
    if plot is not None:
        arguments.check_plot(plot)
    plan_on = functools.partial(_plan, product, card_named(device, say_if_assumed=False))
    plan = plan_on(backend)
    picture = None if plot is None else picture_of(plan, plan_on, Request(**options), product.sizes)
    say_if_card_is_assumed(device)
    print(plan)
    if plot is not None and picture is not None:
        picture.draw(plot)


def _explain_file(path: Path, changes: dict[str, Any], device: str | None) -> None:
    """Print a line for each problem. The file is read twice, so that a bad row comes first and no row is kept."""

    def listed(shapes: Iterator[Shape]) -> Iterator[Shape]:
        return problems.checked((problems.changed(shape, changes) for shape in shapes), path)

    for _ in listed(read_shapes(path, terminal.note)):
        pass
    card = card_named(device)
    for shape in listed(read_shapes(path)):
        product = Workload(shape)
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


def _plan(product: Workload, card: Device, backend: str) -> Plan:
    tensors = product.operands("meta")
    try:
        with product.precision():
            return tw.explain(tensors.a, tensors.b, device=card, backend=backend, **product.keywords(tensors))
    except (TypeError, ValueError) as error:
        raise CommandError(str(error)) from None


def _product(sizes: Case, changes: dict[str, Any]) -> Workload:
    shape = Shape(0, sizes.m, sizes.n, sizes.k, **changes)
    if shape.groups is None:
        if shape.pass_name is not None:
            raise CommandError(f"--pass {shape.pass_name!r} is for a grouped product; add --groups, or drop it")
    elif shape.batch != 1:
        raise CommandError(f"--batch {shape.batch} cannot be combined with --groups; drop one of them")
    elif shape.layout not in (None, Case.layout):
        raise CommandError(f"--layout {shape.layout!r} cannot be combined with --groups; --pass sets the layout")
    else:
        shape = shape._replace(layout=None)
    return Workload(next(problems.checked([shape], None)))
