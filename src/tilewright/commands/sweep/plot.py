"""Draw speed against arithmetic intensity. This needs matplotlib, the `plot` extra."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, NullFormatter

from tilewright.commands.sweep.summary import Summary
from tilewright.runtime.timeline import rendered
from tilewright.storage.files import write_whole

_OURS, _TORCH = "#1f6fb4", "#e08a2c"


def write_plot(summary: Summary, title: str, is_measured: bool, path: Path) -> None:
    intensity, ours, theirs = map(np.asarray, (summary.intensities, summary.our_tflops, summary.torch_tflops))
    figure = Figure(figsize=(9, 8), layout="constrained")
    figure.suptitle(title, fontsize="medium", parse_math=False)
    speed, ratio = figure.subplots(2, sharex=True, height_ratios=(3, 2))
    crowd = max(len(ours) / 2000, 1)
    dots = {"marker": ".", "ls": "", "ms": max(4 / crowd**0.25, 1), "mew": 0, "alpha": 0.6, "rasterized": True}
    kind = "" if is_measured else "predicted "

    speed.plot(intensity, theirs, color=_TORCH, label="torch", **dots)
    speed.plot(intensity, ours, color=_OURS, label="our kernels, untuned", **dots)
    speed.set(xscale="log", ylabel=f"{kind}TFLOP/s")
    speed.set_ylim(bottom=0)
    speed.legend(loc="upper left", frameon=False, markerscale=3)

    ratio.plot(intensity, ours / theirs, color=_OURS, **dots)
    ratio.axhline(1, color="black", linewidth=0.8)
    ratio.set_yscale("log", base=2)
    ratio.yaxis.set_major_formatter(FormatStrFormatter("%g"))
    ratio.yaxis.set_minor_formatter(NullFormatter())
    ratio.set(
        xlabel="arithmetic intensity: operations for each byte that must move", ylabel=f"{kind}speedup over torch"
    )
    write_whole(path, rendered(figure, path))
