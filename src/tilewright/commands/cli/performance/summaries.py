"""The summary tables, whose rows are rewritten one by one, and the chart of them."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tilewright.commands.bench import budget, fp8
from tilewright.commands.bench.results import ALL_PARTS, summarise
from tilewright.commands.cli.arguments import CommandError
from tilewright.commands.cli.performance.chart import Bar, draw_speedups
from tilewright.commands.cli.performance.markdown import Cells, card_name
from tilewright.commands.cli.performance.page import Page
from tilewright.commands.cli.performance.runs import ALIGNED_RANDOM, PORTABLE, RANDOM, Run

_TITLE, _MEAN, _WORST, _CARD = "What", "Geometric mean", "Worst", "Card"
_MM, _GROUPED_MM, _SCALED_MM = "`torch.mm`", "`torch._grouped_mm`", "`torch._scaled_mm`"
_LAYER, _GATHER = f"The layer built on {_GROUPED_MM}", "A gather and `torch.baddbmm`"


class Line(NamedTuple):
    title: str
    command: str
    against: str
    family: str | None = None
    ratio: str = "ours"
    charted: bool = True
    """The chart has only races against torch on the same problem."""


_aside = functools.partial(Line, charted=False)
SUMMARIES: dict[str, Sequence[Line]] = {
    "dense summary": (
        Line("Large and aligned", "large", _MM),
        Line("Mid-size and aligned", "mid", _MM),
        Line("Decoding, 1 to 64 rows", "decode", _MM),
        Line("Odd sizes from models", "odd", _MM),
        _aside("Odd sizes, against aligned", "odd", f"{_MM} on the neighbour", ratio="neighbour"),
        Line("Random sizes", RANDOM, _MM),
        Line("Random multiples of 8", ALIGNED_RANDOM, _MM),
        Line("Bias, activation or residual", "epilogue", "Eager or compiled torch"),
        Line("Large, on the portable kernel", PORTABLE, _MM),
    ),
    "grouped summary": (
        *(Line(f"Grouped, {name}", "grouped", _GROUPED_MM, name) for name in ("forward", "dgrad", "wgrad")),
        Line("Grouped, decoding", "grouped-decode", _GROUPED_MM),
        Line("Unaligned groups", "grouped-odd", f"A loop of {_MM}"),
        _aside("Only M unaligned", "grouped-odd", "Ours, padded", "only M", "padded"),
        _aside("Only K or N unaligned", "grouped-odd", "Ours, padded", "only K or N", "padded"),
        _aside("Empty groups", "grouped-sparse", "Ours on the groups in use, plus zeroing", "empty groups"),
        _aside("Spare rows", "grouped-sparse", "Ours on the rows in use, plus zeroing", "spare rows"),
        Line("LoRA, prefill", "lora", _GATHER, "prefill"),
        Line("LoRA, decoding", "lora", _GATHER, "decode"),
        Line("Expert layer, training", "moe", _LAYER, "forward+backward"),
        Line("Expert layer, 32 tokens", "moe", _LAYER, "forward"),
        Line("Whole models", "models", "Stock transformers"),
    ),
    "fp8 summary": (
        Line("FP8, by tensor or row", "fp8", _SCALED_MM, fp8.WHOLE_K),
        Line("FP8, in blocks", "fp8", _SCALED_MM, fp8.BLOCKS),
        Line("FP8, 64 or 128 rows", "fp8", _SCALED_MM, fp8.FEW_ROWS),
        Line("FP8, grouped", "fp8", "`torch._scaled_grouped_mm`", fp8.GROUPED),
    ),
    "budget summary": (
        Line("On 16 to 124 SMs", "budget", "cuBLASLt with torch's carve-out", budget.CARVE_OUT),
        Line("On a partition of 64 SMs", "budget", f"{_MM} on its stream", budget.GREEN),
        Line("Dynamic, beside 16 held SMs", "budget", f"{_MM} there", budget.BESIDE),
        Line("Static, beside 16 held SMs", "budget", f"{_MM} there", budget.BESIDE, "static"),
        _aside("Dynamic, on an idle GPU", "budget", "Our static schedule", budget.IDLE),
        _aside("Grouped, on 16 to 124 SMs", "budget", "Ours on the whole card", budget.PER_SM, ALL_PARTS),
    ),
}


def update_summaries(page: Page, run: Run) -> None:
    for block, lines in SUMMARIES.items():
        for line in lines:
            if line.command == run.command:
                page.put_row(block, _cells(line, run), [each.title for each in lines])


def update_chart(page: Page) -> None:
    """It is drawn from the page and not from results, so it stays whole when only some suites are rerun."""
    if bars := list(_bars(page)):
        description = "Speedup over torch, by suite"
        page.put_picture("chart", "speedups.png", description, functools.partial(draw_speedups, bars))


def _cells(line: Line, run: Run) -> Cells:
    rows = [row for row in run.result.rows if line.family in (None, row.case.family)]
    bursts, sustained = summarise(rows), summarise([row.sustained for row in rows]).get(line.ratio)
    summary, auto = bursts[line.ratio], bursts.get("auto") if line.ratio == "ours" else None
    return {
        _TITLE: line.title,
        "`bench`": f"`{line.command}`",
        "Against": line.against,
        "Cases": str(summary.cases),
        _MEAN: f"{summary.geomean:.2f}",
        _WORST: f"{summary.worst:.2f}",
        "Sustained": f"{sustained.geomean:.2f}" if sustained else "",
        "`auto`": f"{auto.geomean:.2f}" if auto else "",
        _CARD: card_name(run.environment.card),
    }


def _bars(page: Page) -> Iterator[Bar]:
    for block, lines in SUMMARIES.items():
        charted = {line.title for line in lines if line.charted}
        for row in page.rows(block):
            if row.get(_TITLE) in charted:
                worst = _speedup(page, row, _WORST) if row.get(_WORST) else None
                yield Bar(row[_TITLE], _speedup(page, row, _MEAN), worst, row.get(_CARD, ""))


def _speedup(page: Page, row: Cells, column: str) -> float:
    cell = row.get(column, "")
    if not re.fullmatch(r"[0-9]+\.[0-9]+", cell) or not float(cell):
        raise CommandError(f"{page.named} has {cell!r} under {column!r} for {row[_TITLE]!r}; restore its speedup")
    return float(cell)
