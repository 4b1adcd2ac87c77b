"""The tables and the plot of the page's sweeps."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from tilewright.commands.cli.performance.page import Page, card_name, measured_on
from tilewright.commands.sweep.results import Header, read_results
from tilewright.commands.sweep.summary import Ratios, Summary, summarise
from tilewright.commands.table import Cells, Table

# Each by its plans, its seed and the multiple to which its sizes are rounded.
_RANDOM = ("one", 1, 1)
_SEARCHES = {
    ("exhaustive", 101, 1): "From `--seed 101`",
    ("exhaustive", 102, 8): "From `--seed 102 --multiple-of 8`",
}


def update_sweep_tables(page: Page, path: Path, pass_over: Callable[[str], None]) -> None:
    header, rows = read_results(path)
    summary = summarise(rows, worst=0)
    sweep = tuple(header.settings.get(name) for name in ("plans", "seed", "multiple_of"))
    if not header.is_measured or header.settings.get("changes") or sweep not in (_RANDOM, *_SEARCHES):
        pass_over("a sweep with these options is not on the page")
    elif summary.failed or not summary.ours.values:
        pass_over("the sweep has a failure, or no times")
    elif sweep in _SEARCHES:
        page.put_row("searches", _search_cells(_SEARCHES[sweep], header, summary), list(_SEARCHES.values()))
    else:
        _put_random(page, header, summary)


def _put_random(page: Page, header: Header, summary: Summary) -> None:
    def draw(path: Path) -> None:
        from tilewright.commands.sweep.plot import write_plot  # matplotlib is optional

        write_plot(summary, f"{shapes} on {header.card.name}", header.is_measured, path)

    shapes = f"{summary.rows:,} random shapes"
    page.put_picture("sweep plot", "sweep.png", f"TFLOP/s and speedup against arithmetic intensity, for {shapes}", draw)
    rows = [
        _spread_cells("Our kernels' speedup", summary.ours),
        _spread_cells("`auto`'s speedup", summary.auto),
        _spread_cells("Predicted time over measured", summary.accuracy) | {"Above 0.95": ""},
    ]
    where = measured_on(header.card.name, header.versions)
    page.put("sweep", f"`tilewright sweep --random {summary.rows} --seed 1` {where}.", Table.of_rows(rows))


def _spread_cells(title: str, ratios: Ratios) -> dict[str, str]:
    return {
        "Ratio": title,
        "Geometric mean": f"{ratios.geomean:.2f}",
        "Above 0.95": f"{ratios.share_above(0.95):.1%}",
        "Percentiles 1, 50 and 99": ", ".join(f"{ratios.percentile(percent):.2f}" for percent in (1, 50, 99)),
    }


def _search_cells(title: str, header: Header, summary: Summary) -> Cells:
    return {
        "Shapes": title,
        "Count": str(summary.rows),
        "Untuned speed over the best": f"{summary.untuned.geomean:.3f}",
        "Above 0.90": f"{summary.untuned.share_above(0.9):.0%}",
        "`auto`'s speedup above 0.95": f"{summary.auto.share_above(0.95):.0%}",
        "Card": card_name(header.card.name),
    }
