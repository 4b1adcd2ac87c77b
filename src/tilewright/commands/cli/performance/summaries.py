"""The page's summaries of suites and of sweeps, whose rows are rewritten one by one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from tilewright.commands.bench import budget, four_bit, fp8
from tilewright.commands.bench.results import ALL_PARTS, summarise
from tilewright.commands.charts import draw_sweep
from tilewright.commands.cli.performance.page import (
    ALIGNED_RANDOM,
    PORTABLE,
    RANDOM,
    Page,
    SuiteRun,
    card_name,
    measured_on,
)
from tilewright.commands.sweep.results import SweepHeader, read_results
from tilewright.commands.sweep.summary import Ratios, SweepSummary, summarise_sweep
from tilewright.commands.table import Cells, Table

_MM, _GROUPED_MM, _SCALED_MM = "`torch.mm`", "`torch._grouped_mm`", "`torch._scaled_mm`"
_LAYER, _GATHER = f"The layer built on {_GROUPED_MM}", "A gather and `torch.baddbmm`"
_LAYER_FAMILIES = ("1 token", "8 to 512 tokens", "8192 tokens", "training")
# Each by its plans, its seed and the multiple to which its sizes are rounded.
_RANDOM = ("one", 1, 1)
_SEARCHES = {
    ("menu", 101, 1): "From `--seed 101`",
    ("menu", 102, 8): "From `--seed 102 --multiple-of 8`",
}


class _Entry(NamedTuple):
    """A summary's row: which ratio it shows, of which suite and family."""

    title: str
    command: str
    against: str
    family: str | None = None
    ratio: str = "ours"


_SUMMARIES: dict[str, Sequence[_Entry]] = {
    "dense summary": (
        _Entry("Large and aligned", "large", _MM),
        _Entry("Mid-size and aligned", "mid", _MM),
        _Entry("Decoding, 1 to 64 rows", "decode", _MM),
        _Entry("Odd sizes from models", "odd", _MM),
        _Entry("Odd sizes, against aligned", "odd", f"{_MM} on the neighbour", ratio="neighbour"),
        _Entry("Random sizes", RANDOM, _MM),
        _Entry("Random multiples of 8", ALIGNED_RANDOM, _MM),
        _Entry("Decoding, unseen shapes", "random-decode", _MM),
        _Entry("Mid-size, unseen shapes", "random-mid", _MM),
        _Entry("Odd sizes, unseen shapes", "random-odd", _MM),
        _Entry("Odd sizes, unseen, against aligned", "random-odd", f"{_MM} on the neighbour", ratio="neighbour"),
        _Entry("K of 256 to 1024", "short-k", "Eager or compiled torch"),
        _Entry("fp32, large", "fp32", "Eager torch", "large"),
        *(_Entry(f"fp32, {kind}", "fp32", "Eager torch", kind) for kind in ("small", "few rows", "grouped", "TF32")),
        _Entry("Bias, activation or residual", "epilogue", "Eager or compiled torch"),
        _Entry("Stream-K, just over one wave", "stream-k", "Our data-parallel schedule"),
        _Entry("Large, on the portable kernel", PORTABLE, _MM),
    ),
    "grouped summary": (
        *(_Entry(f"Grouped, {name}", "grouped", _GROUPED_MM, name) for name in ("forward", "dgrad", "wgrad")),
        _Entry("Grouped, decoding", "grouped-decode", _GROUPED_MM),
        _Entry("Unaligned groups", "grouped-odd", f"A loop of {_MM}"),
        _Entry("Only M unaligned", "grouped-odd", "Ours, padded", "only M", "padded"),
        _Entry("Only K or N unaligned", "grouped-odd", "Ours, padded", "only K or N", "padded"),
        _Entry("Small groups, odd K, unseen", "random-grouped-odd", "Ours, padded", ratio="padded"),
        _Entry("Empty groups", "grouped-sparse", "Ours on the groups in use, plus zeroing", "empty groups"),
        _Entry("Spare rows", "grouped-sparse", "Ours on the rows in use, plus zeroing", "spare rows"),
        _Entry("LoRA, prefill", "lora", _GATHER, "prefill"),
        _Entry("LoRA, decoding", "lora", _GATHER, "decode"),
        *(_Entry(f"Expert layer, {family}", "moe", _LAYER, family) for family in _LAYER_FAMILIES),
        _Entry("Dense layer, training", "mlp", "Compiled torch", "training"),
        _Entry("Dense layer as two linears, training", "mlp", "Compiled torch", "training", "linears"),
        _Entry("Dense layer, training, FP8", "mlp", "Compiled torch in bf16", "training, FP8"),
        _Entry("Dense layer, 1 to 64 tokens", "mlp", "Compiled torch", "1 to 64 tokens"),
        _Entry("Whole models", "models", "Stock transformers"),
    ),
    "fp8 summary": (
        _Entry("FP8, by tensor or row", "fp8", _SCALED_MM, fp8.WHOLE_K),
        _Entry("FP8, in blocks", "fp8", _SCALED_MM, fp8.BLOCKS),
        _Entry("FP8, 64 or 128 rows", "fp8", _SCALED_MM, fp8.FEW_ROWS),
        _Entry("FP8, grouped", "fp8", "`torch._scaled_grouped_mm`", fp8.GROUPED),
        _Entry("Block FP8, 64 or 128 rows, unseen", "random-fp8", _SCALED_MM, fp8.FEW_ROWS),
        _Entry("Block FP8, 4096 rows, unseen", "random-fp8", _SCALED_MM, fp8.MANY_ROWS),
    ),
    "four-bit summary": (
        *(_Entry(f"4-bit, {family}", "four-bit", f"{_MM} in bf16", family) for family in four_bit.DENSE_FAMILIES),
        *(_Entry(f"4-bit {family}", "four-bit", "Our layer in bf16", family) for family in four_bit.LAYER_FAMILIES),
        _Entry(f"4-bit {four_bit.TRAINING}", "four-bit", "Expanding to bf16 on each call", four_bit.TRAINING),
    ),
    "budget summary": (
        _Entry("On 16 to 124 SMs", "budget", "cuBLASLt with torch's carve-out", budget.CARVE_OUT),
        _Entry("On a partition of 64 SMs", "budget", f"{_MM} on its stream", budget.GREEN),
        _Entry("Dynamic, beside 16 held SMs", "budget", f"{_MM} there", budget.BESIDE),
        _Entry("Static, beside 16 held SMs", "budget", f"{_MM} there", budget.BESIDE, "static"),
        _Entry("Dynamic, on an idle GPU", "budget", "Our static schedule", budget.IDLE),
        _Entry("Grouped, on 16 to 124 SMs", "budget", "Ours on the whole card", budget.PER_SM, ALL_PARTS),
    ),
}


def update_summaries(page: Page, run: SuiteRun) -> None:
    for block, entries in _SUMMARIES.items():
        for entry in entries:
            if entry.command == run.command and (cells := _cells(entry, run)):
                page.put_row(block, cells, [each.title for each in entries])


def _cells(entry: _Entry, run: SuiteRun) -> Cells:
    """A summary's row. It is empty if the run is of another family."""
    if not (rows := run.family(entry.family)):
        return {}
    bursts, sustained = summarise(rows), summarise([row.sustained for row in rows]).get(entry.ratio)
    others = {"Sustained": sustained, "`auto`": bursts.get("auto") if entry.ratio == "ours" else None}
    return run.summary(entry.title, entry.against, bursts[entry.ratio], others)


def update_sweep_tables(page: Page, path: Path, pass_over: Callable[[str], None]) -> None:
    header, rows = read_results(path)
    summary = summarise_sweep(rows, worst=0)
    sweep = tuple(header.settings.get(name) for name in ("plans", "seed", "multiple_of"))
    if not header.is_measured or header.settings.get("changes") or sweep not in (_RANDOM, *_SEARCHES):
        pass_over("a sweep with these options is not on the page")
    elif summary.failed or not summary.ours.values:
        pass_over("the sweep has a failure, or no times")
    elif sweep in _SEARCHES:
        page.put_row("searches", _search_cells(_SEARCHES[sweep], header, summary), list(_SEARCHES.values()))
    else:
        _put_random(page, header, summary)


def _put_random(page: Page, header: SweepHeader, summary: SweepSummary) -> None:
    def draw(path: Path) -> None:
        draw_sweep(summary, f"{shapes} on {header.card.name}, timed {header.method}", header.is_measured, path)

    shapes = f"{summary.rows:,} random shapes"
    page.put_picture("sweep plot", "sweep.png", f"TFLOP/s and speedup against arithmetic intensity, for {shapes}", draw)
    rows = [
        _spread_cells("Our kernels' speedup", summary.ours),
        _spread_cells("`auto`'s speedup", summary.auto),
        _spread_cells("Predicted time over measured", summary.accuracy) | {"Above 0.95": ""},
    ]
    where = measured_on(header.card.name, header.versions, header.method)
    page.put("sweep", f"`tilewright sweep --random {summary.rows} --seed 1` {where}.", Table.of_rows(rows))


def _spread_cells(title: str, ratios: Ratios) -> dict[str, str]:
    return {
        "Ratio": title,
        "Geometric mean": f"{ratios.geomean:.2f}",
        "Above 0.95": f"{ratios.share_above(0.95):.1%}",
        "Percentiles 1, 50 and 99": ", ".join(f"{ratios.percentile(percent):.2f}" for percent in (1, 50, 99)),
    }


def _search_cells(title: str, header: SweepHeader, summary: SweepSummary) -> Cells:
    return {
        "Shapes": title,
        "Count": str(summary.rows),
        "Untuned speed over the best": f"{summary.untuned.geomean:.3f}",
        "Above 0.90": f"{summary.untuned.share_above(0.9):.0%}",
        "`auto`'s speedup above 0.95": f"{summary.auto.share_above(0.95):.0%}",
        "Card": card_name(header.card.name),
        "Timed": header.method or "",
    }
