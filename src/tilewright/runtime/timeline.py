"""Draw bars of time on numbered rows. This needs matplotlib, the `plot` extra, which is imported only to draw."""

from __future__ import annotations

import importlib.util
import io
import math
import os
import re
import textwrap
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tilewright.storage.files import FileKind, obstacle_to_writing, write_whole

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.collections import Collection
    from matplotlib.figure import Figure

PICTURE_SUFFIXES = (".png", ".svg", ".pdf")
_CREATOR = "tilewright chart"
# A document that embeds a chart may carry its metadata too, so a PDF must also have matplotlib's second line.
_SIGNED = re.compile(
    rb"(\x89PNG.{,512}Creator\0|<\?xml.{,2048}<cc:Agent>\s*<dc:title>|%PDF-\S+\n%\xac\xdc \xab\xba.*/Creator \()"
    + _CREATOR.encode(),
    re.DOTALL,
)
CHART = FileKind("a chart that tilewright drew", lambda path: _SIGNED.match(path.read_bytes()) is not None)

_DPI = 150
_PLOT_INCHES = 10
_LINE_INCHES = 0.2
_TITLE_COLUMNS = 120
_LEGEND_COLUMNS = 28
_LEGEND_ROWS = 40
_MOST_VECTOR_BARS = 20_000
_BARS_PER_PATH = 1000
"""A path for each bar is slow to make, and one for all overflows the rasteriser."""
_PALETTE = ("#5b8fc7", "#f28e2b", "#4aa564", "#d9484b", "#9467bd", "#e6c229", "#17becf", "#8c564b", "#e377c2", "#666")
_VERBATIM: dict[str, Any] = {"parse_math": False, "usetex": False}


class Bar(NamedTuple):
    row: int
    start: float
    end: float
    series: str
    """Bars of one series share a colour, and an entry in the legend."""


def check_picture(path: str | os.PathLike[str], argument: str = "path=", kind: FileKind | None = CHART) -> Path:
    """Raise unless a picture could be drawn there. `argument` is what stands before the path in a message."""
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str):
        raise TypeError(f"{argument}{path!r} is not a path; pass a str or a pathlib.Path, such as 'timeline.png'")
    named, file = f"{argument}{text!r}", Path(text)
    if file.suffix.lower() not in PICTURE_SUFFIXES:
        raise ValueError(f"{named} has no known picture format; end it in one of {', '.join(PICTURE_SUFFIXES)}")
    if not os.path.isdir(file.parent):
        raise ValueError(f"{named} is in no folder that exists; create {str(file.parent)!r}, or name another")
    if obstacle := obstacle_to_writing(file, kind):
        raise ValueError(f"{named} {obstacle}")
    if importlib.util.find_spec("matplotlib") is None:
        raise ImportError(f"{named} needs matplotlib; run `pip install matplotlib`", name="matplotlib")
    return file


def new_figure(width_inches: float, height_inches: float) -> Figure:
    from matplotlib.figure import Figure

    return Figure(figsize=(width_inches, height_inches), layout="constrained")


def rendered(figure: Figure, path: Path, dpi: int = 130) -> bytes:
    """The picture, in the format that the suffix of `path` names."""
    picture = io.BytesIO()
    figure.savefig(picture, format=path.suffix[1:].lower(), dpi=dpi, metadata={"Creator": _CREATOR})
    return picture.getvalue()


def draw_timeline(
    bars: Sequence[Bar], path: str | os.PathLike[str], *, title: str, row_label: str, time_label: str
) -> None:
    """Draw the bars to a file. Row 0 is at the top, and the legend lists the series in the order of `bars`."""
    file, spans = check_picture(path), _spans_by_series(bars)
    from matplotlib.ticker import MaxNLocator

    everything = np.concatenate(list(spans.values()))
    rows, earliest, latest = everything[:, 0].max() + 1, min(everything[:, 1].min(), 0), everything[:, 2].max()
    duration = latest - earliest or 1
    title = _wrapped(title, _TITLE_COLUMNS)
    legend_columns = math.ceil(len(spans) / _LEGEND_ROWS)
    labels = [_wrapped(series, _LEGEND_COLUMNS) for series in spans]
    legend_inches = _LINE_INCHES * sum(label.count("\n") + 1 for label in labels) / legend_columns
    row_inches = min(max(0.65 * rows**0.5, rows / 32), 24)
    height = max(row_inches, legend_inches) + 0.8 + _LINE_INCHES * title.count("\n")

    figure = new_figure(_PLOT_INCHES + 0.5 + 2 * legend_columns, height)
    axes = figure.subplots()
    pixel = duration / (_PLOT_INCHES * _DPI)
    drawn = _add_series(axes, spans, pixel, rasterized=len(bars) > _MOST_VECTOR_BARS)
    axes.set(xlim=(earliest - 8 * pixel, earliest + duration + 8 * pixel), ylim=(rows - 0.5, -0.5))
    axes.yaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1, steps=[1, 2, 4, 8, 10]))
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title(title, loc="left", fontsize="medium", **_VERBATIM)
    axes.set_xlabel(time_label, **_VERBATIM)
    axes.set_ylabel(_wrapped(row_label, round(12 * height)), **_VERBATIM)
    _add_legend(axes, drawn, labels, legend_columns)
    write_whole(file, rendered(figure, file, _DPI))


def _spans_by_series(bars: Sequence[Bar]) -> dict[str, np.ndarray]:
    """For each series, an array with each bar's row, start and end."""
    if not bars:
        raise ValueError("bars is empty, so there is nothing to draw; pass at least one")
    found: dict[str, list[float]] = defaultdict(list)
    for bar in bars:
        row, start, end, series = bar
        if not (row >= 0 and -math.inf < start <= end < math.inf):
            raise ValueError(f"bars holds {bar}; give each a row of 0 or more, and finite times in order")
        found[series] += row, start, end
    return {series: np.array(numbers, dtype=float).reshape(-1, 3) for series, numbers in found.items()}


def _wrapped(text: str, columns: int) -> str:
    return "\n".join(textwrap.fill(line, columns) for line in text.splitlines())


def _add_series(axes: Axes, spans: dict[str, np.ndarray], pixel: float, rasterized: bool) -> list[Collection]:
    from matplotlib import colormaps
    from matplotlib.collections import PathCollection
    from matplotlib.path import Path as Outline

    colours = _PALETTE if len(spans) <= len(_PALETTE) else colormaps["turbo"](np.linspace(0.05, 0.95, len(spans)))
    # The series with the most time gets the calmest colour, and lies beneath those that it could hide.
    largest_first = sorted(spans, key=lambda series: np.sum(spans[series][:, 1] - spans[series][:, 2]))
    drawn = {}
    for series, colour in zip(largest_first, colours, strict=False):
        corners = _corners(spans[series], pixel)
        chunks = np.split(corners, range(_BARS_PER_PATH, len(corners), _BARS_PER_PATH))
        outlines = [Outline.make_compound_path_from_polys(chunk) for chunk in chunks]
        drawn[series] = PathCollection(outlines, facecolors=[colour], linewidths=0, snap=False, rasterized=rasterized)
        axes.add_collection(drawn[series], autolim=False)
    return [drawn[series] for series in spans]


def _corners(spans: np.ndarray, pixel: float) -> np.ndarray:
    """The bars' corners. A gap ends each, as an outline would blot out a short one, and none is under a pixel."""
    row, start, end = spans.T
    length = end - start
    right = start + np.maximum(length - np.minimum(2 * pixel, length / 4), pixel)
    top, bottom = row - 0.42, row + 0.42
    return np.stack([start, top, right, top, right, bottom, start, bottom], axis=1).reshape(-1, 4, 2)


def _add_legend(axes: Axes, drawn: list[Collection], labels: list[str], columns: int) -> None:
    from matplotlib.patches import Patch

    swatches = [Patch(facecolor=np.ravel(each.get_facecolor()).tolist()) for each in drawn]
    place: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1), "borderaxespad": 0.2, "ncols": columns}
    # The labels are set afterwards, as a legend drops those that begin with an underscore.
    legend = axes.legend(swatches, ["series"] * len(labels), fontsize="small", frameon=False, **place)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, **_VERBATIM)
