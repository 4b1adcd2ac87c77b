"""A sweep's results as JSON Lines: a header, then a row for each shape, in any order."""

from __future__ import annotations

import codecs
import hashlib
import json
import math
import os
from collections.abc import Iterable, Iterator
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from filelock import FileLock

from tilewright import __version__
from tilewright.measure.results import AFTER_TORCH, BACK_TO_BACK, Measurement, method_from_json, rounded
from tilewright.planning.coefficients import BUILT_IN, Model
from tilewright.shapes.fields import from_fields
from tilewright.shapes.files import MAX_ROWS
from tilewright.shapes.shape import Shape
from tilewright.spec.plan import Plan
from tilewright.spec.problem import Device
from tilewright.storage.files import open_text, write_whole
from tilewright.storage.record import MALFORMED, fault_of, minor_release, versions

FORMAT, VERSION = "tilewright-sweep", 1
LONGEST_LINE = 2**22
_WAITING, _PASSED, _FAILED = range(3)
_IN_WORDS = {"changes": "choice of --dtype, --layout, --backend and scales", "calibration": "calibration record"}
_IN_WORDS |= {"kernels": "kernel generation", "method": "timing method"}
_ROW_START = b'{"index":'


class ResultsError(ValueError):
    """A sweep's file cannot be used. The message is one line, which names the file and gives the cure."""

    def __init__(self, path: Path, message: str, line: int | None = None) -> None:
        super().__init__(f"{str(path)!r}{f', line {line}:' if line else ''} {message}")


class SweepHeader(NamedTuple):
    """The first line: the card, the options and the releases of a sweep."""

    card: Device
    settings: dict[str, Any]
    versions: dict[str, str]
    date: str
    method: str | None
    """One of `METHODS`; None if nothing is timed."""

    @staticmethod
    def new(card: Device, model: Model, settings: dict[str, Any]) -> SweepHeader:
        constants = "built in" if model is BUILT_IN else hashlib.sha256(repr(model).encode()).hexdigest()[:16]
        date = datetime.now(timezone.utc).isoformat(timespec="seconds")
        method = None if settings["model_only"] else AFTER_TORCH if card.is_gpu else BACK_TO_BACK
        releases = {"tilewright": __version__, **versions()}
        return SweepHeader(card, settings | {"calibration": constants}, releases, date, method)

    @property
    def identity(self) -> dict[str, Any]:
        """All that a sweep must have in common with this one to continue it."""
        releases = {name: minor_release(version) for name, version in self.versions.items()}
        return {"card": self.card.name, **self.settings, "method": self.method, **releases}

    @property
    def is_measured(self) -> bool:
        return not self.settings["model_only"]

    def to_line(self) -> str:
        return json.dumps({"format": FORMAT, "version": VERSION, **self._asdict(), "card": self.card._asdict()}) + "\n"

    @staticmethod
    def from_json(found: Any) -> SweepHeader:
        if not isinstance(found, dict) or found.get("format") != FORMAT:
            raise ValueError("it does not begin with a sweep's header")
        if found.get("version") != VERSION:
            raise ValueError(f"it has version {found.get('version')!r:.20}, and this release reads up to {VERSION}")
        name, arch, *counts, bandwidth, tflops, chiplets = (found["card"][field] for field in Device._fields[:-1])
        sms, shared_bytes, l2_bytes, chiplets = (int(_positive(count)) for count in (*counts, chiplets))
        rates = _positive(bandwidth), _positive(tflops)
        card = Device(
            str(name),
            str(arch),
            sms,
            shared_bytes,
            l2_bytes,
            *rates,
            chiplets,
            int(found["card"].get("sms_in_fours", 0)),
        )
        if not isinstance(model_only := found["settings"]["model_only"], bool):
            raise ValueError(f"its model_only of {model_only!r:.20} is neither true nor false")
        method = None if model_only else method_from_json(found)
        return SweepHeader(card, dict(found["settings"]), dict(found["versions"]), str(found["date"]), method)


class SweepRow(NamedTuple):
    """What a sweep found for one shape."""

    position: int
    """The shape's index in its source."""
    shape: Shape
    flops: int = 0
    bytes_moved: int = 0
    trials: tuple[Measurement, ...] = ()
    """Our plans, the untuned one first. There are none if that failed."""
    baseline: Measurement = Measurement("baseline")
    """torch. It has a prediction only where `auto` may take torch, as the model knows only those products."""
    auto_takes_torch: bool = False
    failures: tuple[str, ...] = ()

    @property
    def times_us(self) -> tuple[float, float]:
        """Our untuned time and torch's: measured, with the lead-in, or else predicted. torch's is 0 if it has none."""
        ours, torch = self.trials[0], self.baseline
        return (ours.us, torch.us) if ours.us else (ours.predicted_us or 0, torch.predicted_us or 0)

    @property
    def lead_in_us(self) -> float:
        """The part of each measured time that is the torch kernel's before the call, and that no prediction has."""
        return max(each.lead_in_us for each in (*self.trials, self.baseline))

    @property
    def speedup(self) -> float:
        """torch's time over our untuned one; 0 if torch has none."""
        our_us, torch_us = self.times_us
        return torch_us / our_us

    def to_line(self) -> str:
        plans = [{"plan": each.choice, **_times_json(each)} for each in self.trials]
        row = {"index": self.position, "shape": self.shape.fields(), "flops": self.flops, "bytes": self.bytes_moved}
        row |= {"plans": plans, "auto": "torch" if self.auto_takes_torch else "ours"}
        row |= _times_json(self.baseline, "torch_")
        optional = {"torch": self.baseline.plan, "lead_in_us": rounded(self.lead_in_us), "failures": self.failures}
        row |= {name: value for name, value in optional.items() if value}
        return json.dumps(row, separators=(",", ":")) + "\n"

    @staticmethod
    def from_json(found: Any) -> SweepRow:
        lead_in_us = _time(found, "lead_in_us") or 0.0
        trials = tuple(
            Measurement(
                "extra" if place else "ours",
                _time(each, "us") or 0,
                predicted_us=_positive(each["predicted_us"]),
                choice=Plan.from_dict(each["plan"]).to_dict(),
                lead_in_us=lead_in_us,
            )
            for place, each in enumerate(found["plans"])
        )
        torch_ran = found.get("torch") and str(found["torch"])
        torch_us, torch_predicted_us = _time(found, "torch_us") or 0, _time(found, "torch_predicted_us")
        if found["auto"] not in ("torch", "ours"):
            raise ValueError(f"its auto of {found['auto']!r:.20} is neither 'torch' nor 'ours'")
        return SweepRow(
            position_of(found),
            from_fields(found["shape"]),
            flops=int(_positive(found["flops"])) if trials else 0,
            bytes_moved=math.ceil(_positive(found["bytes"])) if trials else 0,
            trials=trials,
            auto_takes_torch=found["auto"] == "torch",
            baseline=Measurement("baseline", torch_us, torch_ran, torch_predicted_us, lead_in_us=lead_in_us),
            failures=tuple(map(str, found.get("failures", ()))),
        )


def position_of(found: Any) -> int:
    if type(found["index"]) is not int or not 0 <= found["index"] < MAX_ROWS:
        raise ValueError(f"its index of {found['index']!r:.20} is out of range")
    return found["index"]


def read_results(path: Path) -> tuple[SweepHeader, Iterator[SweepRow]]:
    """Read the header, and then the rows one by one.

    A last line that a kill cut short is passed over. Files of one sweep may be joined end to end.
    """
    lines = _json_lines(path)
    number, first = next(lines, (1, None))
    try:
        header = SweepHeader.from_json(first)
    except MALFORMED as error:
        raise ResultsError(path, f"{fault_of(error)}; name a file that `tilewright sweep` wrote", number) from None
    return header, _rows(path, header, lines)


def _rows(path: Path, header: SweepHeader, lines: Iterator[tuple[int, Any]]) -> Iterator[SweepRow]:
    seen = bytearray(MAX_ROWS)
    for number, found in lines:
        try:
            if "format" in found:
                if SweepHeader.from_json(found).identity != header.identity:
                    raise ValueError("another sweep begins here")
            elif not seen[(row := SweepRow.from_json(found)).position]:
                seen[row.position] = True
                yield row
        except MALFORMED as error:
            raise ResultsError(path, f"{fault_of(error)}; remove the line", number) from None


def _json_lines(path: Path) -> Iterator[tuple[int, Any]]:
    try:
        with open_text(path) as file:
            for number, line in enumerate(iter(lambda: file.readline(LONGEST_LINE), ""), 1):
                try:
                    if line.strip():
                        yield number, json.loads(line.lstrip("\ufeff"))
                except (json.JSONDecodeError, RecursionError):
                    if number == 1 or line.endswith("\n") or len(line) == LONGEST_LINE:
                        cure = "name a file that `tilewright sweep` wrote" if number == 1 else "remove the line"
                        raise ResultsError(path, f"this is not a line of JSON; {cure}", number) from None
    except OSError as error:
        raise ResultsError(path, f"cannot be read ({error.strerror}); name a sweep's results") from None


def _times_json(measurement: Measurement, prefix: str = "") -> dict[str, float | None]:
    times = {"predicted_us": measurement.predicted_us, "us": measurement.us}
    return {prefix + name: rounded(us) for name, us in times.items() if us}


def _time(found: Any, name: str) -> float | None:
    return None if name not in found or found[name] is None else _positive(found[name])


def _positive(value: Any) -> float:
    if type(value) not in (int, float) or not 0 < value < 1e30:
        raise ValueError(f"{value!r:.20} is not a positive number")
    return value


class EncodedRow(NamedTuple):
    """A row as its line of JSON, which a worker process can make."""

    position: int
    text: str
    has_failures: bool

    @staticmethod
    def of(row: SweepRow) -> EncodedRow:
        return EncodedRow(row.position, row.to_line(), bool(row.failures))


class Journal:
    """Appends to a results file that other processes append to as well, and that a kill may have cut short.

    Before each write it reads what others have added, under a lock. So no row is ever there twice.
    """

    def __init__(self, path: Path, header: SweepHeader) -> None:
        self._path, self._lock = path, FileLock(f"{os.path.realpath(path)}.lock")
        self._done, self._read, self._lines = bytearray(MAX_ROWS), 0, 0
        if os.path.exists(path) and not os.path.isfile(path):
            raise ResultsError(path, "is not a file; name one")
        try:
            os.stat(os.path.dirname(self._lock.lock_file))  # or the lock would make a folder of a typing error
            with self._lock:
                if not path.exists() or not path.stat().st_size:
                    write_whole(path, header.to_line())
                self._check(header)
                self.append(())
        except OSError as error:
            cure = "name a file in a folder that you can write to"
            raise ResultsError(path, f"cannot be written ({error.strerror}); {cure}") from None

    def __contains__(self, position: int) -> bool:
        return self._done[position] != _WAITING

    def count_below(self, end: int) -> int:
        return end - self._done.count(_WAITING, 0, end)

    def failures_below(self, end: int) -> int:
        return self._done.count(_FAILED, 0, end)

    def append(self, lines: Iterable[EncodedRow]) -> None:
        try:
            with self._lock, self._path.open("r+b") as file:
                self._catch_up(file)
                for line in lines:
                    if line.position not in self:
                        file.write(line.text.encode())
                        self._done[line.position] = _FAILED if line.has_failures else _PASSED
                        self._lines += 1
                self._read = file.tell()
        except OSError as error:
            cure = "its rows are kept, and the same command continues once that is mended"
            raise ResultsError(self._path, f"cannot be written ({error.strerror}); {cure}") from None

    def _check(self, header: SweepHeader) -> None:
        cure = "name another file, or delete this one to begin again"
        try:
            found, _ = read_results(self._path)
        except ResultsError:
            raise ResultsError(self._path, f"is not a sweep that this release can continue; {cure}") from None
        with self._path.open("rb") as file:
            if file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
                raise ResultsError(self._path, "is in UTF-16, and rows are added in UTF-8; save it as that")
        then, now = found.identity, header.identity
        if other := next((name for name in now if then.get(name) != now[name]), None):
            difference = f"its {_IN_WORDS.get(other, other)} is {then.get(other)!r}, not {now[other]!r}"
            raise ResultsError(self._path, f"holds another sweep: {difference}; {cure}")

    def _catch_up(self, file: BinaryIO) -> None:
        """Note the rows that were added since the last look, and leave the file at its end, after a whole line."""
        file.seek(self._read)
        for line in iter(file.readline, b""):
            try:
                if line.strip() and "format" not in (found := json.loads(line)):
                    self._done[position_of(found)] = _FAILED if found.get("failures") else _PASSED
            except MALFORMED:
                if not _is_cut_row(line):
                    cure = "remove it, or save the file with a line feed after each row"
                    raise ResultsError(self._path, f"this is not a sweep's row; {cure}", self._lines + 1) from None
                file.truncate(file.seek(-len(line), os.SEEK_CUR))  # its writer was killed
                return
            self._lines += 1
            if not line.endswith(b"\n"):
                file.write(b"\n")


def _is_cut_row(line: bytes) -> bool:
    """Whether the line is the start of one row, as a kill or a full disk leaves it. Nothing else may be removed."""
    start = line.rstrip(b"\0")[: len(_ROW_START)]  # after a crash of the machine, a file may end in zeros
    return not line.endswith(b"\n") and _ROW_START.startswith(start) and line.count(_ROW_START) <= 1
