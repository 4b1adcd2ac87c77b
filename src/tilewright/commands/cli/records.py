"""`tilewright records`: list, export, import and clear what tuning has kept."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from tilewright.commands import terminal
from tilewright.commands.cli import arguments
from tilewright.commands.cli.arguments import CommandError
from tilewright.commands.table import Table
from tilewright.distributed.records import ROUTES
from tilewright.planning.calibration import CALIBRATIONS
from tilewright.spec.plan import counted
from tilewright.storage import store, transfer
from tilewright.storage.files import has_content, write_whole
from tilewright.storage.record import Record
from tilewright.tuning.vetting import VETTED_PLANS

KINDS: tuple[store.Kind[Any], ...] = (VETTED_PLANS, ROUTES, CALIBRATIONS)

records = typer.Typer(rich_markup_mode=None, help="List, export, import or clear the tuning records.")


@records.command("list")
def list_records() -> None:
    """Show every record, and why any is ignored."""
    console, listed = terminal.output(), sorted(_listing(), key=lambda each: (each.card, each.subject))
    table = Table(each for each in listed if each.record)
    table.text("card", lambda each: terminal.printable(each.card))
    table.text("for", lambda each: terminal.printable(each.subject))
    table.text("choice", lambda each: terminal.printable(each.choice))
    table.text(
        "date", lambda each: each.record and terminal.printable(each.record.date[:10]) + " stale" * bool(each.fault)
    )
    table.print(console)
    for each in listed:
        if each.fault:
            console.print(terminal.printable(f"IGNORED {each.path.name}: {each.fault}"), soft_wrap=True)
    console.print(f"{counted(len(listed), 'record')} in {store.folder()}", soft_wrap=True)


@records.command("export")
def export_records(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A JSON file to write.")],
    force: Annotated[bool, typer.Option("--force", help="Write FILE whatever it holds, even with no records.")] = False,
) -> None:
    """Write all records to one file, for `import` on other machines."""
    arguments.check_writable("FILE", file, None if force else transfer.EXPORT_FILE)
    listed = _listing()
    readable = [each.record for each in listed if each.record]
    if not force:
        _check_nothing_is_lost(file, readable)
    write_whole(file, transfer.exported(readable))
    left = f"; {len(listed) - len(readable)} that cannot be read left out" * (len(listed) > len(readable))
    print(f"{counted(len(readable), 'record')} exported{left}", file=sys.stdout if file.is_file() else sys.stderr)


def _check_nothing_is_lost(file: Path, ours: list[Record]) -> None:
    if not ours:
        cure = f"set {store.FOLDER_VARIABLE} to the folder that has them, or add --force"
        raise CommandError(f"{str(store.folder())!r} has no records to export; {cure}")
    if has_content(file) and (lost := transfer.news_in(_read_export(file, ", or add --force"), ours)):
        raise CommandError(
            f"FILE {str(file)!r} holds {counted(len(lost), 'record')} that would be lost; "
            "import it first, name another, or add --force"
        )


@records.command("import")
def import_records(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="What `export` wrote.")],
    force: Annotated[bool, typer.Option("--force", help="Replace newer records too.")] = False,
) -> None:
    """Add a file's records. Of two for the same call and the same releases, the newer is kept."""
    found = _read_export(file)
    taken = transfer.news_in(found, [] if force else [each.record for each in _listing() if each.record])
    try:
        for record in taken:
            store.write(record)
    except OSError as error:
        raise _unusable_folder("changed", error) from None
    print(f"{len(taken)} of {counted(len(found), 'record')} imported into {store.folder()}")
    if len(taken) < len(found):
        terminal.note(f"{len(found) - len(taken)} left out, as a record at least as new is here; --force replaces it")
    if stale := [record.staleness for record in taken if record.staleness]:
        terminal.note(terminal.printable(f"{len(stale)} stale, and ignored here: {stale[0]}"))


@records.command("clear")
def clear_records(
    unusable: Annotated[
        bool, typer.Option("--unusable", help="Only those that are damaged, invalid, or of earlier releases.")
    ] = False,
    force: Annotated[bool, typer.Option("--force", help="Do not ask.")] = False,
) -> None:
    """Delete the records. At a terminal it asks first."""
    chosen = [each for each in _listing() if each.fault or not unusable]
    doomed = [each.path for each in chosen if not (unusable and each.is_foreign)]
    if doomed and not force and not terminal.confirm(f"Delete {counted(len(doomed), 'record')} from {store.folder()}?"):
        raise CommandError("nothing was deleted; answer y, or add --force")
    try:
        store.remove(doomed)
    except OSError as error:
        raise _unusable_folder("changed", error) from None
    print(f"{counted(len(doomed), 'record')} deleted from {store.folder()}")
    if kept := len(chosen) - len(doomed):
        terminal.note(f"{kept} kept, which a later release or another user may be able to use")


def check_records_were_saved() -> None:
    """A record that the folder refused serves only its process, which is of no use to a command."""
    if store.unsaved():
        cure = f"free some space, or set {store.FOLDER_VARIABLE} to a folder that you can write to"
        raise CommandError(f"the record could not be saved in {str(store.folder())!r}; {cure}, or add --no-save")


def _listing() -> list[transfer.Listed]:
    try:
        return list(transfer.listing(KINDS))
    except OSError as error:
        raise _unusable_folder("read", error) from None


def _read_export(file: Path, other_cure: str = "") -> list[Record]:
    try:
        return transfer.read_export(file, KINDS)
    except ValueError as error:
        raise CommandError(terminal.printable(f"{str(file)!r} {error}{other_cure}")) from None


def _unusable_folder(verb: str, error: OSError) -> CommandError:
    cure = f"mend that, or set {store.FOLDER_VARIABLE} to another folder"
    return CommandError(f"{str(store.folder())!r} cannot be {verb} ({error.strerror}); {cure}")
