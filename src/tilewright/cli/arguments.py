"""Read the arguments that several commands share."""

from __future__ import annotations

import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
import typer

from tilewright.bench.cases import DTYPES, LAYOUTS, Case
from tilewright.plan import Grid
from tilewright.problem import MAX_DIMENSION, SCHEDULES
from tilewright.timeline import check_picture

DTYPE_NAMES = (*DTYPES, "tf32")
DTYPE_HELP = "bf16, fp16, fp32, or tf32 for fp32 on tensor cores."
LAYOUT_HELP = f"Whether a, then b, is row- or column-major: {', '.join(LAYOUTS)}. x @ weight.T is row-col."
SCHEDULE_HELP = f"{', '.join(SCHEDULES)}, or a grid of CTAs as MxNxK, such as 4x8x1."
MAX_BYTES = 2**62

_SHAPE = re.compile(r"([0-9]{1,20})[xX×]([0-9]{1,20})[xX×]([0-9]{1,20})")


class CommandError(Exception):
    """The command cannot start. The message is one line, and gives the cure."""


def parse_shape(text: str) -> Case:
    match = _SHAPE.fullmatch(text)
    if match is None:
        raise CommandError(f"shape {text!r} is not MxNxK; write three whole numbers, such as 1100x4096x4096")
    m, n, k = map(int, match.groups())
    if not all(1 <= size <= MAX_DIMENSION for size in (m, n, k)):
        raise CommandError(f"shape {text!r} has a size out of range; keep each from 1 to {MAX_DIMENSION}")
    return Case(m, n, k)


def parse_schedule(text: str) -> str | Grid:
    if text in SCHEDULES:
        return text
    match = _SHAPE.fullmatch(text)
    if match is None:
        raise CommandError(f"--schedule {text!r} is unknown; use one of {SCHEDULE_HELP.removesuffix('.')}")
    counts = [int(count) for count in match.groups()]
    if not all(1 <= count <= MAX_DIMENSION for count in counts):
        raise CommandError(f"--schedule {text!r} has a count of CTAs out of range; keep each from 1 to {MAX_DIMENSION}")
    return Grid(*counts)


def number_option(description: str) -> Any:
    return typer.Option(help=description, metavar="N", parser=_whole_number)


def _whole_number(text: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise typer.BadParameter(f"{text!r} is not a whole number; pass one such as 8") from None


def one_of(option: str, value: str, choices: Collection[str]) -> str:
    if value not in choices:
        raise CommandError(f"{option} {value!r} is unknown; use one of {', '.join(choices)}")
    return value


def at_least(option: str, value: int, least: int) -> int:
    if value < least:
        raise CommandError(f"{option} {value} is too small; pass {least} or more")
    return value


def select_dtype(name: str) -> str:
    """The name of the operands' dtype. TF32 is no dtype but a setting of torch's, which this turns on."""
    if one_of("--dtype", name, DTYPE_NAMES) != "tf32":
        return name
    torch.set_float32_matmul_precision("high")
    return "fp32"


def check_plot(path: Path) -> None:
    try:
        check_picture(path, "--plot ")
    except (ImportError, ValueError) as error:
        raise CommandError(str(error)) from None
    check_writable("--plot", path)


def check_writable(option: str, path: Path) -> None:
    if os.path.isdir(path):
        raise CommandError(f"{option} {str(path)!r} is a folder; name a file")
    existed = os.path.lexists(path)
    try:
        path.open("a").close()
    except OSError as error:
        raise CommandError(
            f"{option} {str(path)!r} cannot be written ({error.strerror}); name a file in a folder you can write to"
        ) from None
    if not existed:
        path.unlink()
