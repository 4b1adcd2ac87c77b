"""Draw the speedup over torch of each suite."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tilewright.runtime.timeline import rendered
from tilewright.storage.files import write_whole

_WIN, _DRAW, _LOSS = "#1f6fb4", "#9aa4ad", "#e08a2c"
_NOISE = 0.03
"""How far a suite's mean moves from run to run."""
_TICKS = (0.25, 0.5, 0.75, 1, 1.5, 2, 3, 4, 6, 8)


class Bar(NamedTuple):
    title: str
    speedup: float
    worst: float | None
    card: str


def draw_speedups(bars: Sequence[Bar], path: Path) -> None:
    """Bars start at 1 on a logarithmic axis, so that a loss is as long as the same win."""
    from matplotlib.figure import Figure  # matplotlib is optional

    bars = sorted(bars, key=lambda bar: -bar.speedup)
    places = range(len(bars))
    figure = Figure(figsize=(8.5, 1.1 + 0.19 * len(bars)), layout="constrained")
    axes = figure.subplots()
    axes.set_xscale("log")
    axes.set_xticks(_TICKS, [f"{tick:g}×" for tick in _TICKS])
    axes.minorticks_off()
    axes.barh(places, [bar.speedup - 1 for bar in bars], 0.7, left=1, color=[_colour(bar.speedup) for bar in bars])
    worst = {place: bar.worst for place, bar in enumerate(bars) if bar.worst}
    axes.plot(list(worst.values()), list(worst), "|", color="black", markersize=7, label="the worst case")
    for place, bar in enumerate(bars):
        end = max(bar.speedup, 1)
        axes.annotate(f"{bar.speedup:.2f}", (end, place), (5, 0), textcoords="offset points", va="center", fontsize=8)
    speedups = [1, *worst.values(), *(bar.speedup for bar in bars)]
    axes.set(xlim=(min(speedups) / 1.08, max(speedups) * 1.18), ylim=(len(bars) - 0.4, -0.6))
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(places, [bar.title for bar in bars])
    cards = axes.secondary_yaxis("right")
    cards.set_yticks(places, [bar.card for bar in bars], color="dimgray", parse_math=False)
    for each in (axes, cards):
        each.tick_params(labelsize=9, length=0)
        each.spines[:].set_visible(False)
    axes.set_title("Speedup over torch, untuned: the geometric mean of each suite", loc="left", fontsize=11)
    axes.set_xlabel(f"torch's time over ours; grey is within {_NOISE:.0%} of torch", fontsize=9)
    axes.legend(loc="lower right", frameon=False, fontsize=9)
    write_whole(path, rendered(figure, path))


def _colour(speedup: float) -> str:
    if round(abs(speedup - 1), 2) <= _NOISE:
        return _DRAW
    return _WIN if speedup > 1 else _LOSS
