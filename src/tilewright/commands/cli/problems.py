"""The problems that a command is given, as shapes, a file or a product of lists, and their benchmark cases."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import typer

from tilewright.commands import terminal
from tilewright.commands.bench.cases import COLLECTIVES, DTYPES, PASSES, Case, CollectiveCase, GroupedCase, ShapeCase
from tilewright.commands.bench.suites import Race, grouped_shapes_suite, other_shapes_suite, shapes_suite
from tilewright.commands.cli.arguments import MAX_BYTES, CommandError
from tilewright.measure.stand_ins import log_normal_sizes
from tilewright.runtime.devices import has_triton
from tilewright.shapes import Shape, ShapeFileError
from tilewright.shapes.cells import Refusal
from tilewright.shapes.fields import value_of
from tilewright.shapes.files import MAX_ROWS
from tilewright.spec.activation_table import ACTIVATION_NAMES
from tilewright.spec.plan import counted
from tilewright.tuning.world import Seat

Lists = Mapping[str, Sequence[Any]]
"""The values that each of some fields of a shape takes."""
_WIDEST_ELEMENT = 8
SHAPES_OPTION: Any = typer.Option(
    metavar="FILE", help="Take problems from CSV, TSV, JSON, YAML, or a log of Flux's or ROCm's tuner."
)
_DENSE_FIELDS = {"m", "n", "k", "dtype", "layout", "batch", "bias", "activation", "residual", "pass"}
_GROUPED_FIELDS = {"m", "n", "k", "dtype", "groups", "pass"}
_COLLECTIVE_FIELDS = {"m", "n", "k", "dtype", "layout", "world_size", "collective", "pass"}


def parse_lists(texts: Mapping[str, str | None]) -> dict[str, list[Any]]:
    """Parse the list options that were given, each of which is named after a shape's field."""
    return {field: parse_list(_option(field), field, text) for field, text in texts.items() if text is not None}


def parse_values(texts: Mapping[str, str | None]) -> dict[str, Any]:
    """Parse the options that take one value, as `parse_lists` does lists."""
    return {field: _parse_value(_option(field), field, text) for field, text in texts.items() if text is not None}


def _option(field: str) -> str:
    return "--" + field.replace("_", "-")


def parse_list(option: str, field: str, text: str) -> list[Any]:
    """Parse one option's values, which are written as in a shape file, with commas between them."""
    items = [item.strip() for item in text.split(",")]
    if not all(items):
        raise CommandError(f"{option} {text!r} has an empty value; write values with a comma between them")
    optional = field in ("activation", "groups", "sms")
    return list(
        dict.fromkeys(None if optional and item == "none" else _parse_value(option, field, item) for item in items)
    )


def _parse_value(option: str, field: str, text: str) -> Any:
    try:
        return value_of(field, text)
    except Refusal as refusal:
        raise CommandError(f"{option}{str(refusal).removeprefix(field)}") from None


def combined(shapes: Sequence[Shape], lists: Lists) -> Iterator[Shape]:
    """Each shape with every combination of the lists' values in place of its own."""
    if (count := len(shapes) * math.prod(map(len, lists.values()))) > MAX_ROWS:
        raise CommandError(f"the lists make {count:,} problems, and the limit is {MAX_ROWS:,}; shorten them")
    for shape, values in itertools.product(shapes, itertools.product(*lists.values())):
        yield changed(shape, dict(zip(lists, values, strict=True)))


def changed(shape: Shape, changes: Mapping[str, Any]) -> Shape:
    """The shape with options in place of its fields. If they change its pass, it gets that pass's layout."""
    replaced = shape._replace(**changes)
    was, now = ((bool(each.groups), each.usual_layout) for each in (shape, replaced))
    return replaced if was == now or "layout" in changes else replaced._replace(layout=None)


def checked(shapes: Iterable[Shape], path: Path | None) -> Iterator[Shape]:
    for shape in shapes:
        m, n, k, stacked = shape.m, shape.n, shape.k, shape.batch * max(shape.groups or 1, shape.weights or 1)
        if stacked * max(m * n, m * k, n * k) * _WIDEST_ELEMENT > MAX_BYTES:
            raise refusal(shape, path, f"{shape} is more than a tensor can address; write smaller sizes")
        if conflict := shape.conflict:
            raise refusal(shape, path, conflict)
        yield shape


def refusal(shape: Shape, path: Path | None, message: str) -> Exception:
    """The error for a shape, which names its line if it is from the file."""
    return ShapeFileError(path, message, shape.line) if path and shape.line else CommandError(message)


def place_for_timing(command: str, gpu: int = 0, alternative: str = "") -> torch.device:
    """The device to time on: a GPU, or the CPU for a rehearsal if Triton's interpreter is switched on."""
    if not has_triton():
        raise CommandError(f"{command} needs Triton, which is not installed; install the one that your torch came with")
    if torch.cuda.is_available():
        torch.cuda.set_device(gpu)
        return torch.device("cuda", gpu)
    if os.environ.get("TRITON_INTERPRET") != "1":
        cure = f"{alternative}set TRITON_INTERPRET=1 to rehearse tiny shapes on the CPU"
        raise CommandError(f"{command} times kernels on a GPU, and torch finds none; {cure}")
    return torch.device("cpu")


def runnable_on(shape: Shape, is_gpu: bool) -> Shape:
    """The shape with a backend that runs our kernels, since on a CPU `auto` means torch."""
    return shape if is_gpu or shape.backend != "auto" else shape._replace(backend="triton")


def suites_of(path: Path, shapes: Sequence[Shape], given: Sequence[Case], changes: Mapping[str, Any]) -> list[Race]:
    """A file's problems as suites for one GPU. The dense one begins with the `given` cases."""
    local = [changed(shape, changes) for shape in shapes if not shape.is_collective]
    cases = dict.fromkeys([*given, *map(_case_of, checked(local, path))])
    if left := len(shapes) - len(local):
        terminal.note(
            f"{counted(left, 'problem')} with a world size left out; run `bench collective --shapes` under torchrun"
        )
    dense = shapes_suite(case for case in cases if isinstance(case, Case))
    grouped = grouped_shapes_suite(case for case in cases if isinstance(case, GroupedCase))
    others = other_shapes_suite(case for case in cases if isinstance(case, ShapeCase))
    return [suite for suite in (dense, grouped, others) if suite.cases]


def _case_of(shape: Shape) -> Case | GroupedCase | ShapeCase:
    """The shape as a dense or grouped case if one can express it, as those have more baselines."""
    fields, sizes, dtype = shape.fields().keys(), (shape.m, shape.n, shape.k), shape.dtype or Case.dtype
    if dtype in DTYPES and shape.groups and fields <= _GROUPED_FIELDS and shape.pass_name in (None, *PASSES):
        return GroupedCase(*sizes, log_normal_sizes(shape.groups, shape.m), shape.pass_name or "forward", dtype=dtype)
    has_flags = isinstance(shape.bias, bool) and isinstance(shape.residual, bool)
    if dtype in DTYPES and fields <= _DENSE_FIELDS and has_flags and shape.activation in (None, *ACTIVATION_NAMES):
        epilogue: Any = {"bias": shape.bias, "activation": shape.activation, "residual": shape.residual}
        return Case(*sizes, dtype=dtype, layout=shape.layout or Case.layout, batch=shape.batch, **epilogue)
    return ShapeCase(str(shape), shape.fields())


def collective_cases_of(path: Path, shapes: Sequence[Shape], seat: Seat) -> list[CollectiveCase]:
    """The cases of the problems with a world size, or of all if none has one. One with no collective runs each."""
    chosen = [shape for shape in shapes if shape.is_collective] or shapes
    cases = []
    for shape in checked(chosen, path):
        if shape.is_eight_bit:
            raise ShapeFileError(path, f"dtype {shape.dtype!r} is not raced in a collective; use 16 bits", shape.line)
        given = shape.fields() | ({"tf32": True} if shape.dtype == "tf32" else {})
        if field := next((name for name in given if name not in _COLLECTIVE_FIELDS), None):
            raise ShapeFileError(path, f"{field} {given[field]!r} is not raced in a collective; drop it", shape.line)
        form: dict[str, Any] = {"dtype": shape.dtype or CollectiveCase.dtype, "layout": shape.layout or Case.layout}
        for collective in (shape.collective,) if shape.collective else COLLECTIVES:
            cases.append(CollectiveCase(shape.m, shape.n, shape.k, collective=collective, ranks=seat.ranks, **form))
    note_what_differs(shapes, chosen, seat, "bench")
    return list(dict.fromkeys(cases))


def note_what_differs(shapes: Sequence[Shape], chosen: Sequence[Shape], seat: Seat, command: str) -> None:
    """Say how the problems that the ranks will run differ from the file's."""
    if seat.rank == 0:
        if left := len(shapes) - len(chosen):
            terminal.note(
                f"{counted(left, 'problem')} with no world size left out; run `{command} --shapes` without torchrun"
            )
        if other := next((shape for shape in chosen if shape.world_size not in (None, seat.ranks)), None):
            ranks = counted(seat.ranks, "rank")
            terminal.note(
                f"line {other.line} has world_size {other.world_size}, but runs on {ranks}, each with its MxNxK"
            )
