"""Consoles, and the display of progress."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, ProgressColumn, TextColumn, TimeElapsedColumn

_PIPE_WIDTH = 240
_PERIOD_ON_TERMINAL_S, _PERIOD_IN_LOG_S = 0.25, 10.0


def output() -> Console:
    """Standard output. Strings are printed as they are, never as markup, and nothing is folded to fit a pipe."""
    width = None if sys.stdout.isatty() else _PIPE_WIDTH
    return Console(markup=False, emoji=False, highlight=False, width=width)


def print_failure(console: Console, text: str) -> None:
    console.print(text, style="bold red", soft_wrap=True)


@contextlib.contextmanager
def progress_bar(title: str, steps: int | None) -> Iterator[Callable[[], None]]:
    """Show a bar on standard error, if that is a terminal. The function that it gives advances it by a step."""
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with _progress(*columns) as progress:
        task = progress.add_task(title, total=steps)
        yield lambda: progress.update(task, advance=1, refresh=True)


def _progress(*columns: ProgressColumn) -> Progress:
    """A display on standard error, if that is a terminal. No thread redraws it, as one would disturb timings."""
    console = Console(stderr=True)
    return Progress(
        *columns,
        console=console,
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        disable=not console.is_terminal,
    )


def note(message: str) -> None:
    """Print a remark on standard error. Under torchrun, rank 0 does so for all."""
    if os.environ.get("RANK", "0") == "0":
        print(f"note: {message}", file=sys.stderr)


def confirm(question: str) -> bool:
    """Ask a yes-or-no question at a terminal. In a script there is nobody to ask, and the answer is yes."""
    if not (sys.stdin and sys.stdin.isatty()):
        return True
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def printable(text: str) -> str:
    """Text from a file, with nothing left in it that a terminal would act on."""
    return text if text.isprintable() else "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


@contextlib.contextmanager
def status(title: str) -> Iterator[Callable[[str], None]]:
    """A line on standard error, if that is a terminal, and a function that says what is being done."""
    with _progress(TextColumn("{task.description}", markup=False), TimeElapsedColumn()) as progress:
        task = progress.add_task(title, total=None)
        yield lambda step: progress.update(task, description=f"{title}: {step}", refresh=True)


class Meter:
    """Progress and the time left, on standard error: a bar on a terminal, and otherwise a line now and then."""

    def __init__(self, noun: str, total: int, done: int, is_silent: bool = False) -> None:
        self._noun, self._total, self._first, self._done, self._is_silent = noun, total, done, done, is_silent
        self._bar = _progress(BarColumn(), TextColumn("{task.description}", markup=False))
        self._period_s = _PERIOD_IN_LOG_S if self._bar.disable else _PERIOD_ON_TERMINAL_S
        self._start = self._shown = time.monotonic()
        self._count: Callable[[], int] = lambda: done

    def __enter__(self) -> Meter:
        if not self._is_silent:
            self._bar.start()
            self._task = self._bar.add_task("", total=self._total)
            self._show(self._count_text)
        return self

    def __exit__(self, *_: object) -> None:
        self._done = self._count()
        if not self._is_silent and not self._bar.disable:
            self._bar.stop()

    @property
    def rate(self) -> str:
        return f"{self._done - self._first:,} new, at {self._per_second:.1f} a second"

    def update(self, count: Callable[[], int]) -> None:
        """Show the progress, if that is due. Only then is `count` called, for how many are done."""
        self._count = count
        self.show_step("")

    def show_step(self, step: str) -> None:
        if self._is_due():
            self._done = self._count()
            left = timedelta(seconds=round((self._total - self._done) / (self._per_second or 1)))
            pace = f", {self._per_second:.1f} a second, {left} left" if self._per_second else ""
            self._show(f"{self._count_text}{pace}{f'; {step}' if step else ''}")

    @property
    def _count_text(self) -> str:
        return f"{self._done:,} of {self._total:,} {self._noun}"

    @property
    def _per_second(self) -> float:
        return (self._done - self._first) / max(time.monotonic() - self._start, 1e-9)

    def _is_due(self) -> bool:
        return not self._is_silent and time.monotonic() >= self._shown + self._period_s

    def _show(self, text: str) -> None:
        self._shown = time.monotonic()
        if self._bar.disable:
            print(text, file=sys.stderr, flush=True)
        else:
            self._bar.update(self._task, completed=self._done, description=text, refresh=True)
