"""Records as one file, to carry to other machines."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tilewright.records import store
from tilewright.records.record import MALFORMED, Record, fault_of
from tilewright.records.store import Kind

FORMAT, VERSION = "tilewright-records", 1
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


def listing(kinds: Sequence[Kind[Any]]) -> Iterator[Listed]:
    for path in store.paths():
        try:
            record = store.read(path)
            yield Listed(path, record, *_described(record, kinds), record.staleness)
        except MALFORMED as error:
            yield Listed(path, None, fault=fault_of(error))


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
        raise ValueError(f"its kind, {record.kind!r:.40}, is unknown")
    kind.parse(record.value)
    return str(record.key["card"]["name"]), *kind.describe(record)
