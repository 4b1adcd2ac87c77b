"""The problems that `tune` and `sweep` are given: shapes, a file, or a product of lists."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from tilewright.commands.cli.arguments import MAX_BYTES, CommandError
from tilewright.runtime.devices import has_triton
from tilewright.shapes import Shape, ShapeFileError
from tilewright.shapes.errors import Refusal
from tilewright.shapes.fields import value_of
from tilewright.shapes.reader import MAX_ROWS

Lists = Mapping[str, Sequence[Any]]
"""The values that each of some fields of a shape takes."""
_WIDEST_ELEMENT = 8


def parse_lists(texts: Mapping[str, str | None]) -> dict[str, list[Any]]:
    """Of the options that were given, each of which is named after its field."""
    return {field: parse_list(_option(field), field, text) for field, text in texts.items() if text is not None}


def parse_values(texts: Mapping[str, str | None]) -> dict[str, Any]:
    """The same for options that take one value."""
    return {field: _parse_value(_option(field), field, text) for field, text in texts.items() if text is not None}


def _option(field: str) -> str:
    return "--" + field.replace("_", "-")


def parse_list(option: str, field: str, text: str) -> list[Any]:
    """Its values are written as in a shape file, with commas between them."""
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
    """Options replace a file's fields. A product that they make grouped, or another pass, gets that pass's layout."""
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
    """It names the line, if the shape is from the file."""
    return ShapeFileError(path, message, shape.line) if path and shape.line else CommandError(message)


def place_for_timing(command: str, gpu: int = 0, alternative: str = "") -> torch.device:
    """With no GPU, a rehearsal on the CPU if Triton's interpreter is switched on."""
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
    """On a CPU `auto` means torch, and a rehearsal is of our kernels."""
    return shape if is_gpu or shape.backend != "auto" else shape._replace(backend="triton")
