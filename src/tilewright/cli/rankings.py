"""Print the tuner's rankings, and store them."""

from __future__ import annotations

import time
from dataclasses import asdict
from pathlib import Path

from rich.console import Console

from tilewright.bench.environment import measure_environment
from tilewright.cli import terminal
from tilewright.cli.tables import Column, print_columns
from tilewright.files import write_whole
from tilewright.plan import counted
from tilewright.records import store
from tilewright.tuning import reports
from tilewright.tuning.ranking import Ranking

_STORING_SHARE = 0.02
"""The files are rewritten after each problem, for as long as that takes less than this share of the time."""


class Reporter:
    def __init__(self, on_gpu: bool, top: int, json: Path | None, csv: Path | None, is_silent: bool = False) -> None:
        self._top, self._json, self._csv, self._is_silent = top, json, csv, is_silent
        self._rankings: list[Ranking] = []
        self._console, self._store_after = terminal.output(), 0.0
        if not is_silent:
            self._environment = measure_environment(on_gpu)
            self._console.print(f"{self._environment}\na speedup is torch's time over the plan's")
            if not on_gpu:
                self._console.print(
                    "This is a rehearsal on the CPU: the checks count, and the times say nothing of GPUs."
                )

    def __enter__(self) -> Reporter:
        return self

    def __exit__(self, *_: object) -> None:
        if not self._is_silent:
            self._store()
            saved = sum(ranking.saved for ranking in self._rankings)
            self._console.print(f"\n{counted(saved, 'record')} saved{f' in {store.folder()}' if saved else ''}")

    @property
    def passed(self) -> bool:
        return all(ranking.entries and not ranking.failures for ranking in self._rankings)

    def add(self, ranking: Ranking) -> None:
        self._rankings.append(ranking)
        if not self._is_silent:
            print_ranking(self._console, ranking, self._top)
            if (start := time.monotonic()) >= self._store_after:
                self._store()
                self._store_after = start + (time.monotonic() - start) / _STORING_SHARE

    def _store(self) -> None:
        if not self._rankings:
            return  # a run that was stopped this early must not cost the user an older report
        if self._json is not None:
            write_whole(self._json, reports.as_json(self._rankings, self._top, asdict(self._environment)))
        if self._csv is not None:
            write_whole(self._csv, reports.as_csv(self._rankings, self._top))


def print_ranking(console: Console, ranking: Ranking, top: int) -> None:
    torch_us = f": {ranking.baseline_time.us:.1f} us" if ranking.baseline_time else ""
    console.print(f"\n{ranking.shape}", style="bold")
    console.print(f"{counted(ranking.tried, 'candidate')}; {ranking.baseline}{torch_us}\n", soft_wrap=True)
    shown = ranking.reported(top)
    if entries := list(shown.values()):
        ranks = Column("rank", [f"{'~' * ranking.is_tied(entry)}{rank}" for rank, entry in shown.items()])
        speeds = [
            Column("us", [f"{entry.time.us:.1f}" for entry in entries]),
            Column("TFLOP/s", [f"{ranking.tflops(entry):.1f}" for entry in entries]),
            Column("speedup", [f"{ratio:.2f}" if (ratio := ranking.speedup(entry)) else "" for entry in entries]),
            Column("plan", [entry.name + " (untuned)" * entry.is_untuned for entry in entries], numeric=False),
        ]
        print_columns(console, ranks, speeds)
    for note in ["~ is within noise of the fastest"] * any(map(ranking.is_tied, entries)) + list(ranking.notes):
        console.print(note, soft_wrap=True)
    for name, reason in ranking.failures:
        console.print(f"SKIPPED {name}: {reason}", style="bold red", soft_wrap=True)
