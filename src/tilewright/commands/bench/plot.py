"""Draw a report's ratios. This needs matplotlib, the `plot` extra."""

from __future__ import annotations

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tilewright.commands.bench.results import Report, SuiteResult
from tilewright.runtime.timeline import rendered

_INCHES_PER_ROW = 0.24
_MARKERS = "oxd+"


def plot_of(report: Report, path: Path) -> bytes:
    """The picture for `path`, with one panel for each suite that has rows."""
    suites = [suite for suite in report.suites if suite.rows]
    heights = [1.2 + _INCHES_PER_ROW * len(suite.rows) for suite in suites]
    figure = Figure(figsize=(9, 0.6 + sum(heights)), layout="constrained")
    figure.suptitle(str(report.environment), fontsize="medium")
    panels = figure.subplots(len(suites), squeeze=False, height_ratios=heights)
    for axes, suite in zip(panels.flat, suites, strict=True):
        _draw_suite(axes, suite)
    return rendered(figure, path)


def _draw_suite(axes: Axes, suite: SuiteResult) -> None:
    for column, (name, summary) in enumerate(suite.summaries.items()):
        ratios = {place: row.ratios[name] for place, row in enumerate(suite.rows) if name in row.ratios}
        label = f"{name}: geomean {summary.geomean:.2f}, worst {summary.worst:.2f}"
        if name == "ours":
            axes.barh(list(ratios), list(ratios.values()), height=0.7, color="#8fb8de", label=label)
        else:
            axes.plot(list(ratios.values()), list(ratios), _MARKERS[column % len(_MARKERS)], ms=5, label=label)
    axes.axvline(1, color="black", linewidth=0.8)
    labels = [f"{row.case}{' (failed)' * bool(row.errors)}" for row in suite.rows]
    axes.set_yticks(range(len(labels)), labels, fontsize="small")
    axes.set_ylim(len(labels) - 0.4, -0.6)
    by_sm = any(timing.role == "part" for row in suite.rows for timing in row.timings.values())
    per_sm = "; for a count of SMs, speed for each SM over the whole card's" * by_sm
    axes.set_xlabel(f"their time over ours: above 1, tilewright is faster{per_sm}")
    axes.set_title(f"{suite.name}: {suite.description}", loc="left", fontsize="medium")
    if suite.summaries:
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize="small", frameon=False)
