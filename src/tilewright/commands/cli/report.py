"""`tilewright report` and `calibrate`, which read stored results: sum up a sweep, or refit the cost model to it."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from tilewright.commands import terminal
from tilewright.commands.charts import draw_sweep
from tilewright.commands.cli import arguments
from tilewright.commands.cli.arguments import CommandError, number_option
from tilewright.commands.cli.performance import update_page
from tilewright.commands.cli.records import check_records_were_saved
from tilewright.commands.sweep.fit import TimedShape, drawn_evenly, fit, judge, samples_of
from tilewright.commands.sweep.results import SweepHeader, read_results
from tilewright.commands.sweep.summary import print_summary, ratio_table, summarise_sweep, title_of
from tilewright.measure.results import AFTER_TORCH
from tilewright.planning import tuned
from tilewright.planning.coefficients import BUILT_IN
from tilewright.storage.record import staleness_of

FEWEST_FITTED, FEWEST_HELD_OUT = 40, 10
_MOST_SHAPES = 2500
_CURE = "run `tilewright sweep --random 1000 --plans menu` on that card"


def report(
    files: Annotated[
        list[Path],
        typer.Argument(
            metavar="FILE", help="A sweep's results, even as it runs. With --update, any number, and bench's too."
        ),
    ],
    worst: Annotated[int, number_option("How many of the worst shapes to list.")] = 10,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw speed against arithmetic intensity: .png, .svg or .pdf.")
    ] = None,
    update: Annotated[
        Path | None, typer.Option(metavar="PAGE", help="Rewrite the figures of docs/performance.md that FILEs hold.")
    ] = None,
) -> None:
    """Sum up a sweep: percentiles of the speedup, and the worst shapes."""
    arguments.in_range("--worst", worst, 0, 10_000)
    if update is None:
        if len(files) > 1:
            raise CommandError(f"FILE {str(files[1])!r} is one too many; name one sweep, or add --update PAGE")
        _sum_up(files[0], worst, plot)
    elif plot is not None:
        raise CommandError(f"--plot {str(plot)!r} cannot go with --update, which draws the page's own charts; drop it")
    else:
        print(f"Rewrote in {update}: {', '.join(update_page(update, files))}")


def _sum_up(file: Path, worst: int, plot: Path | None) -> None:
    if plot is not None:
        arguments.check_apart({"--plot": plot}, {"results": file})
        arguments.check_plot(plot)
    header, rows = read_results(file)
    summary = summarise_sweep(rows, worst)
    if plot is not None and not summary.intensities:
        raise CommandError(f"--plot {str(plot)!r} would be empty, as no shape has a time yet; drop it")
    print_summary(terminal.output(), header, summary)
    if plot is not None:
        draw_sweep(summary, title_of(header, summary), header.is_measured, plot)


def calibrate(
    files: Annotated[list[Path], typer.Argument(metavar="FILE", help="Results of `sweep --plans menu` on one card.")],
    no_save: Annotated[bool, typer.Option("--no-save", help="Only report: keep no record.")] = False,
) -> None:
    """Refit the cost model to the card of some sweeps. Needs no GPU.

    One shape in five is held out. The fit is kept only if it does better on those than the model in use.
    """
    first, samples = _read(files, will_save=not no_save)
    card = first.card
    fitted, held_out = ([each for each in samples if each.is_held_out == side] for side in (False, True))
    if len(fitted) < FEWEST_FITTED or len(held_out) < FEWEST_HELD_OUT:
        fault = f"too few distinct dense shapes ({len(samples)}) have timings of several plans and over 8 bits"
        raise CommandError(f"{fault}; {_CURE}")
    with terminal.status("fitting") as show:
        steps = itertools.count(1)
        model = fit(fitted, lambda: show(f"step {next(steps)}"))

    in_use = tuned.model_for(card)
    old_name = "built-in" if in_use is BUILT_IN else "saved"
    verdicts = {old_name: judge(held_out, in_use), "refitted": judge(held_out, model)}
    console, name = terminal.output(), terminal.printable(card.name)
    console.print(
        f"{name}: fitted to {len(fitted)} shapes, and judged on {len(held_out)} others, timed {first.method}\n"
    )
    ratios = {f"{kind}: chosen plan's speed over the best timed": each.choice for kind, each in verdicts.items()}
    ratio_table(ratios).print(console)
    console.print(
        "median error of a prediction: " + ", ".join(f"{kind} {each.error:.1%}" for kind, each in verdicts.items())
    )
    if not verdicts["refitted"].improves_on(verdicts[old_name]):
        console.print(f"The fit is no better, so the {old_name} model stays.")
    elif not no_save:
        tuned.save_calibration(card, model, len(fitted))
        check_records_were_saved()
        console.print(f"Saved. Untuned calls on {name} now use it.")


def _read(paths: Sequence[Path], will_save: bool) -> tuple[SweepHeader, list[TimedShape]]:
    """The first sweep's header, whose card and method all share, and the shapes of them all."""
    sweeps = [(path, *read_results(path)) for path in paths]
    first = sweeps[0][1]
    card = first.card
    for path, header, _ in sweeps:
        if not header.is_measured:
            raise CommandError(f"{str(path)!r} has predictions and no timings; {_CURE}")
        if header.card != card:
            raise CommandError(f"{str(path)!r} is of {header.card.name!r}, not {card.name!r}; fit one card at a time")
        if header.method != first.method:
            fault = f"was timed {header.method}, and {str(paths[0])!r} {first.method}"
            raise CommandError(f"{str(path)!r} {fault}; fit sweeps of one method")
        if will_save and card.is_gpu and header.method != AFTER_TORCH:
            fault = f"was timed {header.method}, which no model's calls are"
            raise CommandError(f"{str(path)!r} {fault}; sweep again into a new file, or add --no-save")
        if will_save and (staleness := staleness_of(header.versions)):
            cure = "sweep again, or calibrate where that release is installed, or add --no-save"
            raise CommandError(terminal.printable(f"{str(path)!r} is stale: {staleness}; {cure}"))
    return first, drawn_evenly(samples_of(itertools.chain(*(rows for _, _, rows in sweeps)), card), _MOST_SHAPES)
