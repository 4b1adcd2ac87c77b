"""Records as one file, to carry to other machines."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tilewright.storage import store
from tilewright.storage.files import FileKind
from tilewright.storage.record import MALFORMED, Foreign, Record, fault_of
from tilewright.storage.store import Kind

FORMAT, VERSION = "tilewright-records", 1
EXPORT_FILE = FileKind.of_json("an export of records", FORMAT, VERSION)
MOST_BYTES = 2**28


class Listed(NamedTuple):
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


def listing(kinds: Sequence[Kind[Any]]) -> Iterator[Listed]:
    for path in store.paths():
        is_later = False
        try:
            record = store.read(path)
            is_later = record.is_of_later_release
            yield Listed(path, record, *_described(record, kinds), record.staleness, is_later)
        except MALFORMED as error:
            yield Listed(path, None, fault=fault_of(error), is_foreign=is_later or isinstance(error, Foreign))


def news_in(offered: Iterable[Record], held: Iterable[Record]) -> list[Record]:
    """The offered records that `held` lacks, or has in an older state. Of two for one call, the later counts."""
    oldest_first = sorted(offered, key=lambda record: record.time)
    latest, known = ({record.names: record for record in records} for records in (oldest_first, held))
    return [new for names, new in latest.items() if (old := known.get(names)) is None or old.time < new.time]


def exported(records: Iterable[Record]) -> str:
    lines = ",\n".join(json.dumps(record.to_json()) for record in records)
    return f'{{"format": "{FORMAT}", "version": {VERSION}, "records": [\n{lines}\n]}}\n'


def read_export(path: Path, kinds: Sequence[Kind[Any]]) -> list[Record]:
    """All its records, or a ValueError that follows the file's name. A lone record's file will do too."""
    try:
        if not os.path.isfile(path):
            raise ValueError("is not a file; name one that `tilewright records export` wrote")
        if path.stat().st_size > MOST_BYTES:
            raise ValueError(f"has more than {MOST_BYTES // 2**20} MiB; export fewer records")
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
            _described(records[-1], kinds)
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


def _described(record: Record, kinds: Sequence[Kind[Any]]) -> tuple[str, str, str]:
    kind = next((each for each in kinds if each.name == record.kind), None)
    if kind is None:
        raise Foreign(f"its kind, {record.kind!r:.40}, is unknown")
    kind.parse(record.value)
    return str(record.key["card"]["name"]), *kind.describe(record)
