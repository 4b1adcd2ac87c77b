"""`--shapes FILE`: a file's problems as cases."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import typer

from tilewright.commands.bench.cases import COLLECTIVES, DTYPES, PASSES, Case, CollectiveCase, GroupedCase, ShapeCase
from tilewright.commands.bench.suites import Race, grouped_shapes_suite, other_shapes_suite, shapes_suite
from tilewright.commands.cli import problems, terminal
from tilewright.measure.stand_ins import log_normal_sizes
from tilewright.shapes import Shape, ShapeFileError
from tilewright.spec.activation_table import ACTIVATION_NAMES
from tilewright.spec.plan import counted
from tilewright.tuning.world import Seat

OPTION: Any = typer.Option(
    metavar="FILE", help="Take problems from CSV, TSV, JSON, YAML, or a log of Flux's or ROCm's tuner."
)
_DENSE_FIELDS = {"m", "n", "k", "dtype", "layout", "batch", "bias", "activation", "residual", "pass"}
_GROUPED_FIELDS = {"m", "n", "k", "dtype", "groups", "pass"}
_COLLECTIVE_FIELDS = {"m", "n", "k", "dtype", "layout", "world_size", "collective", "pass"}


def suites_of(path: Path, shapes: Sequence[Shape], given: Sequence[Case], changes: Mapping[str, Any]) -> list[Race]:
    """The suites that run on one GPU. The dense one begins with the `given` cases."""
    local = [problems.changed(shape, changes) for shape in shapes if not shape.is_collective]
    cases = dict.fromkeys([*given, *map(_case_of, problems.checked(local, path))])
    if left := len(shapes) - len(local):
        terminal.note(
            f"{counted(left, 'problem')} with a world size left out; run `bench collective --shapes` under torchrun"
        )
    dense = shapes_suite(case for case in cases if isinstance(case, Case))
    grouped = grouped_shapes_suite(case for case in cases if isinstance(case, GroupedCase))
    others = other_shapes_suite(case for case in cases if isinstance(case, ShapeCase))
    return [suite for suite in (dense, grouped, others) if suite.cases]


def _case_of(shape: Shape) -> Case | GroupedCase | ShapeCase:
    """A suite's case if that can say it all, as those have more baselines."""
    fields, sizes, dtype = shape.fields().keys(), (shape.m, shape.n, shape.k), shape.dtype or Case.dtype
    if dtype in DTYPES and shape.groups and fields <= _GROUPED_FIELDS and shape.pass_name in (None, *PASSES):
        return GroupedCase(*sizes, log_normal_sizes(shape.groups, shape.m), shape.pass_name or "forward", dtype=dtype)
    has_flags = isinstance(shape.bias, bool) and isinstance(shape.residual, bool)
    if dtype in DTYPES and fields <= _DENSE_FIELDS and has_flags and shape.activation in (None, *ACTIVATION_NAMES):
        epilogue: Any = {"bias": shape.bias, "activation": shape.activation, "residual": shape.residual}
        return Case(*sizes, dtype=dtype, layout=shape.layout or Case.layout, batch=shape.batch, **epilogue)
    return ShapeCase(str(shape), shape.fields())


def collective_cases_of(path: Path, shapes: Sequence[Shape], seat: Seat) -> list[CollectiveCase]:
    """Of the problems that have a world size, or of all if none has. One that names no collective runs each."""
    chosen = [shape for shape in shapes if shape.is_collective] or shapes
    cases = []
    for shape in problems.checked(chosen, path):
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
    """Of a file's problems and those that the ranks will run."""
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
