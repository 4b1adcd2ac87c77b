"""`tilewright records`: list, export, import and clear what tuning has kept."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from tilewright.cli import arguments, terminal
from tilewright.cli.arguments import CommandError
from tilewright.cli.tables import Column, print_columns
from tilewright.distributed.records import ROUTES
from tilewright.files import write_whole
from tilewright.plan import counted
from tilewright.planning.calibration import CALIBRATIONS
from tilewright.records import store, transfer
from tilewright.tuning.vetting import VETTED_PLANS

KINDS: tuple[store.Kind[Any], ...] = (VETTED_PLANS, ROUTES, CALIBRATIONS)

records = typer.Typer(rich_markup_mode=None, help="List, export, import or clear the tuning records.")


@records.command("list")
def list_records() -> None:
    """Show every record, and why any is ignored."""
    console, listed = terminal.output(), sorted(transfer.listing(KINDS), key=lambda each: (each.card, each.subject))
    if readable := [each for each in listed if each.record]:
        cells = {
            "card": [each.card for each in readable],
            "for": [each.subject for each in readable],
            "choice": [each.choice for each in readable],
            "date": [each.record.date[:10] + " stale" * bool(each.fault) for each in readable if each.record],
        }
        key, *columns = (Column(name, [*map(terminal.printable, cells[name])], numeric=False) for name in cells)
        print_columns(console, key, columns)
    for each in listed:
        if each.fault:
            console.print(terminal.printable(f"IGNORED {each.path.name}: {each.fault}"), soft_wrap=True)
    console.print(f"{counted(len(listed), 'record')} in {store.folder()}", soft_wrap=True)


@records.command("export")
def export_records(file: Annotated[Path, typer.Argument(metavar="FILE", help="A JSON file to write.")]) -> None:
    """Write all records to one file, for `import` on other machines."""
    arguments.check_writable("FILE", file)
    listed = list(transfer.listing(KINDS))
    readable = [each.record for each in listed if each.record]
    write_whole(file, transfer.exported(readable))
    left = f"; {len(listed) - len(readable)} that cannot be read left out" * (len(listed) > len(readable))
    print(f"{counted(len(readable), 'record')} exported{left}", file=sys.stdout if file.is_file() else sys.stderr)


@records.command("import")
def import_records(file: Annotated[Path, typer.Argument(metavar="FILE", help="What `export` wrote.")]) -> None:
    """Add a file's records. Each replaces any that is here for the same call, unless only the new one is stale."""
    try:
        found = transfer.read_export(file, KINDS)
    except ValueError as error:
        raise CommandError(terminal.printable(f"{str(file)!r} {error}")) from None
    usable = {each.path.name for each in transfer.listing(KINDS) if not each.fault}
    taken = [record for record in found if not (record.staleness and record.name in usable)]
    try:
        for record in taken:
            store.write(record)
    except OSError as error:
        raise _unwritable(error) from None
    print(f"{len(taken)} of {counted(len(found), 'record')} imported into {store.folder()}")
    if stale := [record.staleness for record in found if record.staleness]:
        terminal.note(terminal.printable(f"{len(stale)} stale, and ignored here: {stale[0]}"))


@records.command("clear")
def clear_records(
    unusable: Annotated[
        bool, typer.Option("--unusable", help="Only those that are damaged, invalid or stale.")
    ] = False,
) -> None:
    """Delete the records."""
    doomed = [each.path for each in transfer.listing(KINDS) if each.fault or not unusable]
    try:
        store.remove(doomed)
    except OSError as error:
        raise _unwritable(error) from None
    print(f"{counted(len(doomed), 'record')} deleted from {store.folder()}")


def _unwritable(error: OSError) -> CommandError:
    cure = f"set {store.FOLDER_VARIABLE} to a folder that you can write to"
    return CommandError(f"{str(store.folder())!r} cannot be changed ({error.strerror}); {cure}")
