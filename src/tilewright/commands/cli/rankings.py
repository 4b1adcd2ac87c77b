"""Print the tuner's rankings, and store them."""

from __future__ import annotations

import contextlib
import time
from dataclasses import asdict
from pathlib import Path

from rich.console import Console

from tilewright.commands import terminal
from tilewright.commands.bench.environment import measure_environment
from tilewright.commands.cli.records import check_records_were_saved
from tilewright.commands.table import Table
from tilewright.spec.plan import counted
from tilewright.storage import store
from tilewright.storage.files import RunOutput
from tilewright.tuning import reports
from tilewright.tuning.ranking import Ranking

_STORING_SHARE = 0.02
"""The files are rewritten after each problem, for as long as that takes less than this share of the time."""


class Reporter:
    """Prints and stores the rankings of `count` problems as they come."""

    def __init__(
        self, count: int, on_gpu: bool, top: int, json: Path | None, csv: Path | None, is_silent: bool = False
    ) -> None:
        self._count, self._top, self._is_silent = count, top, is_silent
        self._rankings: list[Ranking] = []
        self._console, self._store_after = terminal.output(), 0.0
        self._outputs = (
            RunOutput(json, lambda: reports.as_json(self._rankings, top, asdict(self._environment)), terminal.note),
            RunOutput(csv, lambda: reports.as_csv(self._rankings, top), terminal.note),
        )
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
        if self._is_silent:
            return
        with contextlib.ExitStack() as stack:
            for output in self._outputs if self._rankings else ():
                stack.enter_context(output).save()
                output.is_complete = sum(bool(ranking.entries) for ranking in self._rankings) == self._count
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
                for output in self._outputs:
                    output.save()
                self._store_after = start + (time.monotonic() - start) / _STORING_SHARE
            check_records_were_saved()


def print_ranking(console: Console, ranking: Ranking, top: int) -> None:
    torch_us = f": {ranking.baseline_time.us:.1f} us" if ranking.baseline_time else ""
    console.print(f"\n{ranking.shape}", style="bold")
    console.print(f"{counted(ranking.tried, 'candidate')}; {ranking.baseline}{torch_us}\n", soft_wrap=True)
    shown = ranking.reported(top)
    table = Table(shown)
    table.figure("rank", lambda rank: f"{'~' * ranking.is_tied(shown[rank])}{rank}")
    table.figure("us", lambda rank: shown[rank].time.us, ".1f")
    table.figure("TFLOP/s", lambda rank: ranking.tflops(shown[rank]), ".1f")
    table.figure("speedup", lambda rank: ranking.speedup(shown[rank]), ".2f")
    table.text("plan", lambda rank: shown[rank].name + " (untuned)" * shown[rank].is_untuned)
    table.print(console)
    for note in ["~ is within noise of the fastest"] * any(map(ranking.is_tied, shown.values())) + list(ranking.notes):
        console.print(note, soft_wrap=True)
    for name, reason in ranking.failures:
        terminal.print_failure(console, f"SKIPPED {name}: {reason}")
