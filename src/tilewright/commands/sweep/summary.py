"""Sum up a sweep's rows, keeping only a few numbers of each, and print the summary."""

from __future__ import annotations

import heapq
from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np
from rich.console import Console

from tilewright.commands import terminal
from tilewright.commands.sweep.results import SweepHeader, SweepRow
from tilewright.commands.table import Table
from tilewright.measure.results import without_lead_in

_PERCENTILES = (1, 5, 25, 50, 75, 95, 99)
_BOUNDS = (0.9, 0.95)
_MOST_FAILURES = 10


def _numbers() -> array[float]:
    return array("d")


@dataclass
class Ratios:
    """One ratio over many shapes."""

    values: array[float] = field(default_factory=_numbers)

    @property
    def geomean(self) -> float:
        return float(np.exp(np.log(self.values).mean()))

    def percentile(self, percent: int) -> float:
        return float(np.percentile(self.values, percent))

    def share_above(self, bound: float) -> float:
        return float((np.asarray(self.values) > bound).mean())


@dataclass
class SweepSummary:
    """What a sweep's rows come to. In a sweep by the model alone, the times are the predicted ones."""

    rows: int = 0
    failed: int = 0
    failures: list[str] = field(default_factory=list)
    """The first few."""
    ours: Ratios = field(default_factory=Ratios)
    auto: Ratios = field(default_factory=Ratios)
    """Both are torch's time over theirs."""
    untuned: Ratios = field(default_factory=Ratios)
    """The time of our best timed plan over that of the untuned one."""
    accuracy: Ratios = field(default_factory=Ratios)
    """The untuned plan's predicted time, plus the lead-in's, over its measured one."""
    worst: list[SweepRow] = field(default_factory=list)
    intensities: array[float] = field(default_factory=_numbers)
    our_tflops: array[float] = field(default_factory=_numbers)
    torch_tflops: array[float] = field(default_factory=_numbers)
    speedups: array[float] = field(default_factory=_numbers)
    """These two are NaN where torch has no time. The rates are of the calls alone, and a speedup has the lead-in."""


def summarise_sweep(rows: Iterable[SweepRow], worst: int) -> SweepSummary:
    summary = SweepSummary()
    least: list[tuple[float, int, SweepRow]] = []
    for row in rows:
        summary.rows += 1
        summary.failed += bool(row.failures)
        summary.failures += [f"{row.shape}: {each}" for each in row.failures][: _MOST_FAILURES - len(summary.failures)]
        if not row.trials:
            continue
        our_us, torch_us = row.times_us
        summary.intensities.append(row.flops / row.bytes_moved)
        for rates, us in ((summary.our_tflops, our_us), (summary.torch_tflops, torch_us)):
            rates.append(row.flops / (without_lead_in(us, row.lead_in_us) or np.nan) / 1e6)
        summary.speedups.append(row.speedup or np.nan)
        if speedup := row.speedup:
            summary.ours.values.append(speedup)
            summary.auto.values.append(1.0 if row.auto_takes_torch else speedup)
            heapq.heappush(least, (-speedup, row.position, row))
            if len(least) > worst:
                heapq.heappop(least)
        if row.trials[0].us:
            summary.accuracy.values.append(((row.trials[0].predicted_us or 0) + row.lead_in_us) / our_us)
            if len(row.trials) > 1:
                summary.untuned.values.append(min(trial.us or our_us for trial in row.trials) / our_us)
    summary.worst = [row for _, _, row in sorted(least, reverse=True)]
    return summary


def title_of(header: SweepHeader, summary: SweepSummary) -> str:
    how = "measured on" if header.is_measured else "predicted, and not measured, for"
    versions = ", ".join(f"{name} {version}" for name, version in header.versions.items())
    shapes = f"{summary.rows:,} shape{'s' * (summary.rows != 1)} {how} {header.card.name}"
    return terminal.printable(f"{shapes}; {versions}{f'; timed {header.method}' if header.method else ''}")


def print_summary(console: Console, header: SweepHeader, summary: SweepSummary) -> None:
    console.print(f"{title_of(header, summary)}\n", soft_wrap=True)
    searched = "an exhaustive search" if header.settings.get("plans") == "exhaustive" else "those timed"
    named = {
        "our kernels' speedup over torch": summary.ours,
        "auto's speedup over torch": summary.auto,
        f"untuned speed over the best of {searched}": summary.untuned,
        "predicted time over measured": summary.accuracy,
    }
    ratio_table(named).print(console)
    if not header.is_measured:
        console.print("The model prices torch only on plain, aligned products, so only those have a speedup.\n")
    _worst_table(summary.worst).print(console)
    if summary.failed:
        console.print(f"{summary.failed} of the shapes had a failure. The first:")
        for failure in summary.failures:
            terminal.print_failure(console, terminal.printable(f"FAILED {failure}"))


def ratio_table(named: dict[str, Ratios]) -> Table[str]:
    """How each ratio that has any values is spread over the shapes."""
    table = Table(name for name, ratios in named.items() if ratios.values)

    def add(header: str, statistic: Callable[..., float], argument: float, spec: str) -> None:
        table.figure(header, lambda name: statistic(named[name], argument), spec)

    table.text("ratio", str)
    table.figure("shapes", lambda name: len(named[name].values), ",")
    table.figure("geomean", lambda name: named[name].geomean, ".3f")
    for bound in _BOUNDS:
        add(f"above\n{bound:.2f}", Ratios.share_above, bound, ".1%")
    table.allow_break()
    for percent in _PERCENTILES:
        add(f"p{percent}", Ratios.percentile, percent, ".2f")
    return table


def _worst_table(worst: list[SweepRow]) -> Table[SweepRow]:
    table = Table(worst)
    table.text("worst shapes", lambda row: row.shape)
    table.figure("speedup", lambda row: row.speedup, ".2f")
    table.figure("ours\nus", lambda row: row.times_us[0], ".1f")
    table.figure("torch\nus", lambda row: row.times_us[1], ".1f")
    table.text("auto\ntakes", lambda row: "torch" if row.auto_takes_torch else "ours")
    table.allow_break()
    table.text("our plan", lambda row: row.trials[0].chosen_plan.summary)
    return table
