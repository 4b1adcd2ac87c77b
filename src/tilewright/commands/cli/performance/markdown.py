"""Markdown tables, and text that is safe in them."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from tilewright.commands.cli.terminal import printable

Cells = Mapping[str, str]
"""A table's row, by the headers of its columns."""

_FIGURE = re.compile(r"([\d.,%]+( \S+)*)?")


def escaped(text: str) -> str:
    """Text from a file, with nothing left in it that Markdown would act on."""
    return re.sub(r"[\\`*_~\[\]<>|&$]", r"\\\g<0>", printable(text))


def table(rows: Sequence[Cells]) -> str:
    """Columns come in the order in which they are first met. Empty ones are left out, and figures align right."""
    columns = {header: [row.get(header, "") for row in rows] for row in rows for header in row}
    columns = {header: cells for header, cells in columns.items() if any(cells)}
    rule = "".join("--:|" if all(map(_FIGURE.fullmatch, cells)) else "---|" for cells in columns.values())
    head, *body = (f"| {' | '.join(cells)} |" for cells in (list(columns), *zip(*columns.values(), strict=True)))
    return "\n".join([head, f"|{rule}", *body])


def rows_of(text: str) -> list[Cells]:
    """The rows of the one table in `text`, if there is one."""
    lines = [line for line in text.splitlines() if line.startswith("|")]
    split = [[cell.strip() for cell in re.findall(r"((?:\\.|[^\\|])*)\|", line[1:])] for line in lines]
    return [dict(zip(split[0], cells, strict=False)) for cells in split[2:]]


def measured_on(card: str, versions: Mapping[str, str]) -> str:
    torch, triton = (escaped(versions[name]) for name in ("torch", "triton"))
    return f"on one {card_name(card)}, with torch {torch} and Triton {triton}"


def card_name(card: str) -> str:
    """`NVIDIA H100 80GB HBM3` is `H100`."""
    return escaped(re.sub(r"^NVIDIA | \d+GB.*", "", card))
