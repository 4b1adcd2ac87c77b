"""`--shapes FILE`: a file's problems as cases."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import typer

from tilewright.bench.cases import Case
from tilewright.bench.collective_cases import COLLECTIVES, CollectiveCase
from tilewright.bench.grouped_cases import GroupedCase, log_normal_sizes
from tilewright.bench.node.world import Seat
from tilewright.bench.suites import Race, grouped_shapes_suite, shapes_suite
from tilewright.cli.arguments import MAX_BYTES
from tilewright.plan import counted
from tilewright.shapes import Shape, ShapeFileError

OPTION: Any = typer.Option(
    metavar="FILE", help="Take problems from CSV, TSV, JSON, YAML, or a log of Flux's or ROCm's tuner."
)


def case_of(path: Path, shape: Shape, changes: Mapping[str, Any]) -> Case | GroupedCase:
    """The product that one GPU computes. `changes` replace the file's fields, but not a grouped case's layout."""
    shape = shape._replace(**changes)
    if shape.groups and "layout" in changes:
        shape = shape._replace(layout=None)
    if conflict := shape.conflict:
        raise ShapeFileError(path, conflict, shape.line)
    sizes = shape.m, shape.n, shape.k
    dtype = shape.dtype or (CollectiveCase.dtype if shape.is_collective else Case.dtype)
    common: dict[str, Any] = {"dtype": dtype, "bias": shape.bias, "activation": shape.activation}
    case = Case(*sizes, layout=shape.layout or Case.layout, batch=shape.batch, **common)
    if case.bytes_moved * (shape.groups or 1) > MAX_BYTES:
        raise ShapeFileError(path, f"{case} is more than a tensor can address; write smaller sizes", shape.line)
    if shape.groups is None:
        return case
    return GroupedCase(*sizes, log_normal_sizes(shape.groups, shape.m), shape.pass_name or "forward", **common)


def suites_of(path: Path, shapes: Sequence[Shape], given: Sequence[Case]) -> list[Race]:
    """The suites that run on one GPU. The dense one begins with the `given` cases."""
    local = [shape for shape in shapes if not shape.is_collective]
    for shape in local:
        if shape.groups:
            _require_plain(path, shape, "a grouped product", "bias", "activation")
    cases = dict.fromkeys([*given, *(case_of(path, shape, {}) for shape in local)])
    if left := len(shapes) - len(local):
        _note(f"{counted(left, 'problem')} with a world size left out; run `bench collective --shapes` under torchrun")
    dense = shapes_suite(case for case in cases if isinstance(case, Case))
    grouped = grouped_shapes_suite(case for case in cases if isinstance(case, GroupedCase))
    return [suite for suite in (dense, grouped) if suite.cases]


def collective_cases_of(path: Path, shapes: Sequence[Shape], seat: Seat) -> list[CollectiveCase]:
    """Of the problems that have a world size, or of all if none has. One that names no collective runs each."""
    chosen = [shape for shape in shapes if shape.is_collective] or shapes
    cases = []
    for shape in chosen:
        _require_plain(path, shape, "a collective", "batch", "bias", "activation", "groups")
        case_of(path, shape, {})  # checks its size
        form: dict[str, Any] = {"dtype": shape.dtype or CollectiveCase.dtype, "layout": shape.layout or Case.layout}
        for collective in (shape.collective,) if shape.collective else COLLECTIVES:
            cases.append(CollectiveCase(shape.m, shape.n, shape.k, collective=collective, ranks=seat.ranks, **form))
    if seat.rank == 0:
        if left := len(shapes) - len(chosen):
            _note(f"{counted(left, 'problem')} with no world size left out; run `bench --shapes` without torchrun")
        if other := next((shape for shape in chosen if shape.world_size not in (None, seat.ranks)), None):
            ranks = counted(seat.ranks, "rank")
            _note(f"line {other.line} has world_size {other.world_size}, but runs on {ranks}, each with its MxNxK")
    return list(dict.fromkeys(cases))


def _require_plain(path: Path, shape: Shape, kind: str, *fields: str) -> None:
    for field in fields:
        if (value := getattr(shape, field)) != Shape._field_defaults[field]:
            raise ShapeFileError(path, f"{field} {value!r} is not raced in {kind}; leave it blank", shape.line)


def _note(message: str) -> None:
    print(f"note: {message}", file=sys.stderr)
