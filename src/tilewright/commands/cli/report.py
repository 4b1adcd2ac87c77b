"""`tilewright report`: sum up a sweep, or update the page of figures."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from tilewright.commands.cli import arguments, terminal
from tilewright.commands.cli.arguments import CommandError, number_option
from tilewright.commands.cli.performance.update import update_page
from tilewright.commands.cli.ratios import print_ratios
from tilewright.commands.cli.tables import Column, print_columns
from tilewright.commands.sweep.results import Header, read_results
from tilewright.commands.sweep.summary import Summary, summarise, times_of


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
    console, title = terminal.output(), terminal.printable(_title(header, summary))
    console.print(f"{title}\n", soft_wrap=True)
    _print_ratios(console, header, summary)
    _print_worst(console, summary)
    if summary.failed:
        console.print(f"{summary.failed} of the shapes had a failure. The first:")
        for failure in summary.failures:
            console.print(terminal.printable(f"FAILED {failure}"), style="bold red", soft_wrap=True)
    if plot is not None:
        from tilewright.commands.sweep.plot import write_plot  # matplotlib is optional

        write_plot(summary, title, header.is_measured, plot)


def _title(header: Header, summary: Summary) -> str:
    how = "measured on" if header.is_measured else "predicted, and not measured, for"
    versions = ", ".join(f"{name} {version}" for name, version in header.versions.items())
    return f"{summary.rows:,} shape{'s' * (summary.rows != 1)} {how} {header.card.name}; {versions}"


def _print_ratios(console: Console, header: Header, summary: Summary) -> None:
    searched = "an exhaustive search" if header.settings.get("plans") == "exhaustive" else "those timed"
    named = {
        "our kernels' speedup over torch": summary.ours,
        "auto's speedup over torch": summary.auto,
        f"untuned speed over the best of {searched}": summary.untuned,
        "predicted time over measured": summary.accuracy,
    }
    print_ratios(console, named)
    if not header.is_measured:
        console.print("The model prices torch only on plain, aligned products, so only those have a speedup.\n")


def _print_worst(console: Console, summary: Summary) -> None:
    if rows := [row for _, row in summary.worst]:
        speeds = [
            Column("speedup", [f"{ratio:.2f}" for ratio, _ in summary.worst]),
            Column("ours\nus", [f"{times_of(row)[0]:.1f}" for row in rows]),
            Column("torch\nus", [f"{times_of(row)[1]:.1f}" for row in rows]),
            Column("auto\ntakes", ["torch" if row.auto_takes_torch else "ours" for row in rows], numeric=False),
        ]
        plans = [Column("our plan", [row.trials[0].plan.summary for row in rows], numeric=False)]
        print_columns(console, Column("worst shapes", [str(row.shape) for row in rows], numeric=False), speeds, plans)
