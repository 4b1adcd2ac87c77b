"""`tilewright report`: sum up a sweep, or update the page of figures."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from tilewright.commands import terminal
from tilewright.commands.cli import arguments
from tilewright.commands.cli.arguments import CommandError, number_option
from tilewright.commands.cli.performance.update import update_page
from tilewright.commands.sweep.results import read_results
from tilewright.commands.sweep.summary import print_summary, summarise, title_of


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
    summary = summarise(rows, worst)
    if plot is not None and not summary.intensities:
        raise CommandError(f"--plot {str(plot)!r} would be empty, as no shape has a time yet; drop it")
    print_summary(terminal.output(), header, summary)
    if plot is not None:
        from tilewright.commands.sweep.plot import write_plot  # matplotlib is optional

        write_plot(summary, title_of(header, summary), header.is_measured, plot)
