"""The `tilewright` command: its subcommands, and how it ends."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Sequence
from typing import Annotated, Any, NoReturn

import typer

import tilewright as tw
from tilewright.commands.cli import bench, explain, records, report, selftest, sweep, tune
from tilewright.commands.cli.arguments import CommandError, message_of
from tilewright.commands.sweep.results import ResultsError
from tilewright.shapes import ShapeFileError

# Typer exports no name for this class, which is click's in some releases and its own in others.
_UsageError: Any = typer.BadParameter.__base__

app = typer.Typer(add_completion=False, rich_markup_mode=None, context_settings={"help_option_names": ["-h", "--help"]})
for command in (
    selftest.demo,
    bench.bench,
    explain.explain,
    selftest.selftest,
    tune.tune,
    sweep.sweep,
    report.report,
    report.calibrate,
):
    app.command()(command)
app.add_typer(records.records, name="records")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"tilewright {tw.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version and exit.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """Matrix multiplication for PyTorch on one persistent kernel engine."""


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Exit with 0 on success, 1 if a check failed, and 2 if the command could not start or go on."""
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        status = typer.main.get_command(app).main(arguments or ["--help"], "tilewright", standalone_mode=False)
        sys.stdout.flush()
    except (CommandError, ShapeFileError, ResultsError) as error:
        _refuse(str(error))
    except OSError as error:
        _refuse(message_of(error))
    except _UsageError as error:
        command_path = error.ctx.command_path if error.ctx else "tilewright"
        _refuse(f"{error.format_message()} (see `{command_path} --help`)")
    sys.exit(status or 0)


def _refuse(message: str) -> NoReturn:
    for stream, text in ((sys.stdout, ""), (sys.stderr, f"error: {message}\n")):
        try:
            print(text, end="", file=stream, flush=True)
        except OSError:
            with contextlib.suppress(OSError):
                stream.close()  # or Python would flush it again as it exits, and change the status
    sys.exit(2)
