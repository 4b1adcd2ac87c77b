"""Read the arguments that several commands share."""

from __future__ import annotations

import itertools
import os
import re
import sys
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
import typer

from tilewright.commands.bench.cases import DTYPES, LAYOUTS, Case
from tilewright.ops import requests
from tilewright.runtime.devices import device_of
from tilewright.runtime.timeline import CHART, check_picture
from tilewright.spec.plan import Grid
from tilewright.spec.problem import MAX_DIMENSION, Device
from tilewright.spec.schedule_table import schedule_names
from tilewright.storage.files import DISK_FULL, FileKind, obstacle_to_writing

DTYPE_NAMES = (*DTYPES, "tf32")
DTYPE_HELP = "bf16, fp16, fp32, or tf32 for fp32 on tensor cores."
ANY_DTYPE_HELP = "bf16, fp16, fp32, tf32 for fp32 on tensor cores, e4m3, e5m2 or int8."
WEIGHT_HELP = "A quantised weight beside 16 bits: mxfp4, nvfp4 or int4; or with --scale-b, e4m3, e5m2 or int8."
SCALE_HELP = "What shares a scale in an 8-bit {}: tensor, row, 1x128 or 128x128."
FAST_ACCUM_HELP = "Leave the whole of an FP8 sum to the tensor cores."
LAYOUT_HELP = f"Whether a, then b, is row- or column-major: {', '.join(LAYOUTS)}. x @ weight.T is row-col."
SCHEDULE_HELP = f"{', '.join(schedule_names())}, or a grid of CTAs as MxNxK, such as 4x8x1."
MAX_BYTES = 2**62

_SHAPE = re.compile(r"([0-9]{1,20})[xX×]([0-9]{1,20})[xX×]([0-9]{1,20})")
DEFAULT_CARD = "h100"


class CommandError(Exception):
    """The command cannot start, or cannot go on. The message is one line, and gives the cure."""


def message_of(error: OSError) -> str:
    """What the system refused, as one line with the cure."""
    subject = f"{error.filename!r}: " if error.filename else ""
    cure = "free some space" if error.errno in DISK_FULL else "mend that"
    return f"{subject}{error.strerror or error}; {cure}, and run the command again"


def parse_shape(text: str) -> Case:
    match = _SHAPE.fullmatch(text)
    if match is None:
        cure = "put --shapes before it" if os.path.isfile(text) else "write three whole numbers, such as 1100x4096x4096"
        raise CommandError(f"shape {text!r} is not MxNxK; {cure}")
    m, n, k = map(int, match.groups())
    if not all(1 <= size <= MAX_DIMENSION for size in (m, n, k)):
        raise CommandError(f"shape {text!r} has a size out of range; keep each from 1 to {MAX_DIMENSION}")
    return Case(m, n, k)


def parse_schedule(text: str) -> str | Grid:
    if text in schedule_names():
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


def in_range(option: str, value: int, least: int, most: int) -> int:
    if not least <= value <= most:
        raise CommandError(f"{option} {value} is out of range; pass {least} to {most}")
    return value


def select_dtype(name: str) -> str:
    """The operands' dtype for `--dtype`. TF32 is no dtype but a setting of torch's, which this turns on."""
    if one_of("--dtype", name, DTYPE_NAMES) != "tf32":
        return name
    torch.set_float32_matmul_precision("high")
    return "fp32"


def check_plot(path: Path, option: str = "--plot", kind: FileKind | None = CHART) -> None:
    try:
        check_picture(path, f"{option} ", kind)
    except (ImportError, ValueError) as error:
        raise CommandError(str(error)) from None


def check_writable(option: str, path: Path | None, kind: FileKind | None) -> None:
    if path is not None and (obstacle := obstacle_to_writing(path, kind)):
        raise CommandError(f"{option} {str(path)!r} {obstacle}")


def check_apart(outputs: Mapping[str, Path | None], inputs: Mapping[str, Path | None]) -> None:
    for (option, output), (name, path) in itertools.product(outputs.items(), inputs.items()):
        if output is not None and path is not None and _is_same_file(output, path):
            raise CommandError(f"{option} {str(output)!r} would overwrite the {name} file; name another")


def _is_same_file(one: Path, other: Path) -> bool:
    if os.path.exists(one) and os.path.exists(other):
        return one.samefile(other)
    return os.path.realpath(one) == os.path.realpath(other)


def card_named(device: str | None, say_if_assumed: bool = True) -> Device:
    """The card that `--device` names; by default this machine's GPU."""
    assumed = "cuda" if torch.cuda.is_available() else DEFAULT_CARD
    try:
        place = requests.place_of(assumed if device is None else device, torch.empty(0))
    except ValueError as error:
        raise CommandError(str(error)) from None
    if say_if_assumed:
        say_if_card_is_assumed(device)
    return place if isinstance(place, Device) else device_of(place)


def say_if_card_is_assumed(device: str | None) -> None:
    if device is None and not torch.cuda.is_available():
        print(f"No GPU found, so this is the plan for --device {DEFAULT_CARD}.", file=sys.stderr)
