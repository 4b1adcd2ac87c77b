"""`tilewright records`: list, export, import and clear what tuning has kept."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from tilewright.commands import terminal
from tilewright.commands.cli import arguments
from tilewright.commands.cli.arguments import CommandError
from tilewright.commands.table import Table
from tilewright.distributed.experts.records import EXPERT_ROUTES
from tilewright.distributed.records import ROUTES
from tilewright.planning.tuned import CALIBRATIONS
from tilewright.spec.plan import counted
from tilewright.storage import store
from tilewright.storage.files import FileKind, has_content, write_whole
from tilewright.storage.record import MALFORMED, Foreign, Record, fault_of
from tilewright.tuning.vetting import VETTED_PLANS

KINDS: tuple[store.RecordKind[Any], ...] = (VETTED_PLANS, ROUTES, EXPERT_ROUTES, CALIBRATIONS)

FORMAT, VERSION = "tilewright-records", 1
EXPORT_FILE = FileKind.of_json("an export of records", FORMAT, VERSION)
_MOST_BYTES = 2**28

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
    arguments.check_writable("FILE", file, None if force else EXPORT_FILE)
    listed = _listing()
    readable = [each.record for each in listed if each.record]
    if not force:
        _check_nothing_is_lost(file, readable)
    write_whole(file, _exported(readable))
    left = f"; {len(listed) - len(readable)} that cannot be read left out" * (len(listed) > len(readable))
    print(f"{counted(len(readable), 'record')} exported{left}", file=sys.stdout if file.is_file() else sys.stderr)


def _check_nothing_is_lost(file: Path, ours: list[Record]) -> None:
    if not ours:
        cure = f"set {store.FOLDER_VARIABLE} to the folder that has them, or add --force"
        raise CommandError(f"{str(store.folder())!r} has no records to export; {cure}")
    if has_content(file) and (lost := _news_in(_read_export(file, ", or add --force"), ours)):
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
    taken = _news_in(found, [] if force else [each.record for each in _listing() if each.record])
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
    """Raise if the folder refused a record, which would then end with this process."""
    if store.unsaved():
        cure = f"free some space, or set {store.FOLDER_VARIABLE} to a folder that you can write to"
        raise CommandError(f"the record could not be saved in {str(store.folder())!r}; {cure}, or add --no-save")


def _read_export(file: Path, other_cure: str = "") -> list[Record]:
    try:
        return _records_in(file)
    except ValueError as error:
        raise CommandError(terminal.printable(f"{str(file)!r} {error}{other_cure}")) from None


def _unusable_folder(verb: str, error: OSError) -> CommandError:
    cure = f"mend that, or set {store.FOLDER_VARIABLE} to another folder"
    return CommandError(f"{str(store.folder())!r} cannot be {verb} ({error.strerror}); {cure}")


class _Listed(NamedTuple):
    """A file in the folder of records, as `list` shows it."""

    path: Path
    record: Record | None
    """None if it is damaged or invalid."""
    card: str = ""
    subject: str = ""
    choice: str = ""
    fault: str | None = None
    """Why calls pass it over."""
    is_foreign: bool = False
    """Whether it may yet serve a later release, or a user who can read it."""


def _listing() -> list[_Listed]:
    try:
        return [_listed(path) for path in store.paths()]
    except OSError as error:
        raise _unusable_folder("read", error) from None


def _listed(path: Path) -> _Listed:
    is_later = False
    try:
        record = store.read(path)
        is_later = record.is_of_later_release
        return _Listed(path, record, *_described(record), record.staleness, is_later)
    except MALFORMED as error:
        return _Listed(path, None, fault=fault_of(error), is_foreign=is_later or isinstance(error, Foreign))


def _news_in(offered: Iterable[Record], held: Iterable[Record]) -> list[Record]:
    """The offered records that `held` lacks, or has in an older state. Of two for one call, the later counts."""
    oldest_first = sorted(offered, key=lambda record: record.time)
    latest, known = ({record.names: record for record in records} for records in (oldest_first, held))
    return [new for names, new in latest.items() if (old := known.get(names)) is None or old.time < new.time]


def _exported(records: Iterable[Record]) -> str:
    lines = ",\n".join(json.dumps(record.to_json()) for record in records)
    return f'{{"format": "{FORMAT}", "version": {VERSION}, "records": [\n{lines}\n]}}\n'


def _records_in(path: Path) -> list[Record]:
    """The records of an export, or of a lone record's file. A ValueError's message follows the file's name."""
    try:
        if not os.path.isfile(path):
            raise ValueError("is not a file; name one that `tilewright records export` wrote")
        if path.stat().st_size > _MOST_BYTES:
            raise ValueError(f"has more than {_MOST_BYTES // 2**20} MiB; export fewer records")
        document = json.loads(path.read_bytes())
    except OSError as error:
        raise ValueError(f"cannot be read ({error.strerror}); name a file that you can read") from None
    except (json.JSONDecodeError, UnicodeError, RecursionError) as error:
        where = f" ({error.msg}, line {error.lineno})" if isinstance(error, json.JSONDecodeError) else ""
        raise ValueError(f"is not JSON{where}; export it again") from None
    records = []
    for number, found in enumerate(_entries(document), 1):
        try:
            records.append(Record.from_json(found))
            _described(records[-1])
        except MALFORMED as error:
            raise ValueError(f"cannot be imported, for its record {number}: {fault_of(error)}; remove that") from None
    return records


def _entries(document: Any) -> list[Any]:
    if isinstance(document, dict) and "kind" in document:
        return [document]
    if not isinstance(document, dict) or document.get("format") != FORMAT or type(document.get("records")) is not list:
        raise ValueError("holds no records; name a file that `tilewright records export` wrote")
    if document.get("version") != VERSION:
        raise ValueError(f"has version {document.get('version')!r:.20}, and this release reads {VERSION}; upgrade it")
    return document["records"]


def _described(record: Record) -> tuple[str, str, str]:
    kind = next((each for each in KINDS if each.name == record.kind), None)
    if kind is None:
        raise Foreign(f"its kind, {record.kind!r:.40}, is unknown")
    kind.parse(record.value)
    return str(record.key["card"]["name"]), *kind.describe(record)
