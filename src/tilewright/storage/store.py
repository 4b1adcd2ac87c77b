"""The folder of records. Each is a file that is replaced whole, so writers need no lock and a kill harms nothing."""

from __future__ import annotations

import contextlib
import fnmatch
import itertools
import json
import os
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from tilewright.storage.files import UNFINISHED, write_whole
from tilewright.storage.record import MALFORMED, Foreign, Record, fault_of, names_of

T = TypeVar("T")

FOLDER_VARIABLE = "TILEWRIGHT_CACHE_DIR"
_PATTERN = f"*-{'[0-9a-f]' * 32}.json"
_MOST_BYTES = 2**20

generation = 0
"""Counts changes to the records. It is in every cached call's key, so a change reaches all threads."""
_generations = itertools.count(1)
_unsaved: dict[Path, Record] = {}
"""What a read-only folder refused. It serves this process."""
_ignoring = 0


class RecordWarning(UserWarning):
    """A record could not be used or kept. The call goes on without it."""


@dataclass(frozen=True)
class RecordKind(Generic[T]):
    """A kind of record, such as a tuned plan or a calibration."""

    name: str
    parse: Callable[[dict[str, Any]], T]
    """Reads a record's value, or raises one of `MALFORMED`."""
    describe: Callable[[Record], tuple[str, str]]
    """What a record is for, and what it chose. It raises likewise."""

    def load(self, key: dict[str, Any]) -> T | None:
        """The key's value, or None. If there is a record that cannot be used, a warning says why."""
        # Every new plan asks. Until something is tuned there is no folder, which is quicker to see than a name to hash.
        if _ignoring or not (_unsaved or os.path.exists(folder())):
            return None
        path = self.path(key)
        if not (path in _unsaved or os.path.exists(path)):
            return None
        try:
            record = read(path)
            if record.staleness:
                raise ValueError(record.staleness)
            return self.parse(record.value)
        except MALFORMED as error:
            self.reject(key, fault_of(error))
            return None

    def load_all(self) -> list[tuple[dict[str, Any], T]]:
        """The key and value of each record that can be used. It is for `load` to warn of the others."""
        found, files = [], [path for path in _unsaved if path.parent == folder()]
        with contextlib.suppress(OSError):
            files += paths()
        for path in () if _ignoring else files:
            with contextlib.suppress(*MALFORMED):
                record = read(path)
                if record.kind == self.name and not record.staleness:
                    found.append((record.key, self.parse(record.value)))
        return found

    def save(self, key: dict[str, Any], value: dict[str, Any]) -> bool:
        """Keep a record. Returns False, with a warning, if the folder refuses it and it serves only this process."""
        record = Record.new(self.name, key, value)
        try:
            write(record)
        except OSError as error:
            _unsaved[folder() / record.names[1]] = record
            plan_afresh()
            cure = f"so what was tuned lasts only as long as this process; set {FOLDER_VARIABLE} to a writable folder"
            warnings.warn(f"{str(folder())!r} cannot be written ({error.strerror}), {cure}", RecordWarning, 2)
            return False
        return True

    def reject(self, key: dict[str, Any], fault: str) -> None:
        warnings.warn(
            f"the record {str(self.path(key))!r} is ignored: {fault}; tune again, or delete it", RecordWarning, 2
        )

    def path(self, key: dict[str, Any]) -> Path:
        """The file in which this process looks for the record."""
        usual, spare = map(folder().joinpath, names_of(self.name, key))
        return spare if spare in _unsaved or os.path.exists(spare) else usual


def folder() -> Path:
    root = os.environ.get(FOLDER_VARIABLE) or os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tilewright")
    return Path(os.path.expanduser(root), "records")


def paths() -> list[Path]:
    """The files of all records. Raises OSError if the folder is there and cannot be read."""
    try:
        return sorted(map(folder().joinpath, fnmatch.filter(os.listdir(folder()), _PATTERN)))
    except FileNotFoundError:
        return []


def unsaved() -> int:
    """How many of this process's records the folder has refused."""
    return sum(path.parent == folder() for path in _unsaved)


def read(path: Path) -> Record:
    """The record in a file. Raises one of `MALFORMED` if there is none."""
    if path in _unsaved:
        return _unsaved[path]
    try:
        if not path.is_file() or path.stat().st_size > _MOST_BYTES:
            raise ValueError("it is not a small file")
        record = Record.from_json(json.loads(path.read_bytes()))
    except OSError as error:
        raise Foreign(f"it cannot be read ({error.strerror})") from None
    if path.name not in record.names:
        raise ValueError("its key does not match its name")
    return record


def place_for(record: Record) -> Path:
    """The file for a record. Environments with different releases may share a folder, so none takes another's."""
    usual, spare = map(folder().joinpath, record.names)
    try:
        is_taken = os.path.exists(spare) or read(usual).names != record.names
    except MALFORMED as error:
        is_taken = isinstance(error, Foreign)
    return spare if is_taken else usual


def write(record: Record) -> None:
    folder().mkdir(parents=True, exist_ok=True)
    write_whole(place_for(record), json.dumps(record.to_json()) + "\n")
    _unsaved.pop(folder() / record.names[1], None)
    plan_afresh()


def remove(doomed: list[Path]) -> None:
    """Delete these records, and the drafts that killed writers left."""
    for path in (*doomed, *folder().glob(f".*{UNFINISHED}")):
        path.unlink(missing_ok=True)
    plan_afresh()


def plan_afresh() -> None:
    global generation
    generation = next(_generations)


@contextlib.contextmanager
def ignored() -> Iterator[None]:
    """A block within which every thread plans as if nothing had been tuned or calibrated."""
    global _ignoring
    _ignoring += 1
    plan_afresh()
    try:
        yield
    finally:
        _ignoring -= 1
        plan_afresh()
