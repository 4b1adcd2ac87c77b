"""`tilewright bench collective`: every rank runs it, and rank 0 reports."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch.distributed as dist
import typer

from tilewright.commands.bench.cases import CollectiveCase
from tilewright.commands.bench.environment import measure_environment
from tilewright.commands.bench.node import suite
from tilewright.commands.bench.node.results import NodeResult
from tilewright.commands.bench.node.suite import run_suite
from tilewright.commands.bench.results import RESULTS_FILE, Report
from tilewright.commands.cli import arguments, terminal
from tilewright.commands.cli.arguments import CommandError, message_of
from tilewright.commands.cli.node_tables import print_node_suite
from tilewright.spec.plan import counted
from tilewright.storage.files import RunOutput
from tilewright.tuning.world import Failure, Seat, World, find_seat, joined


def take_seat() -> Seat:
    if not dist.is_available():
        raise CommandError("this torch was built without torch.distributed; install one that has it")
    try:
        return find_seat()
    except ValueError as error:
        raise CommandError(str(error)) from None


@contextlib.contextmanager
def refusing_together(gather: Callable[[Any], list[Any]]) -> Iterator[None]:
    """End the command on all ranks if the block is refused, or cannot write, on any. They meet as it ends."""
    refusal = None
    try:
        yield
    except CommandError as error:
        refusal = str(error)
    except OSError as error:
        refusal = message_of(error)
    if first := next(filter(None, gather(refusal)), None):
        raise CommandError(first)


def run_and_report(seat: Seat, cases: Sequence[CollectiveCase], backend: str, json: Path | None) -> None:
    result = NodeResult(suite.NAME, suite.DESCRIPTION, ranks=seat.ranks, group_backend=seat.backend, caveat=seat.caveat)
    with joined(seat) as world:
        with refusing_together(world.gather):
            arguments.check_writable("--json", json if seat.rank == 0 else None, RESULTS_FILE)
        try:
            # torchrun ends all ranks once one has failed, and rank 0 must have had its say.
            with refusing_together(world.gather):
                _run(world, cases, backend, result, json)
        except Failure as failure:
            raise CommandError(str(failure)) from None
    if result.failures or not result.complete:
        raise typer.Exit(1)


def _run(world: World, cases: Sequence[CollectiveCase], backend: str, result: NodeResult, json: Path | None) -> None:
    seat, console = world.seat, terminal.output()

    def begin() -> Report | None:
        if seat.rank > 0:
            return None
        environment = measure_environment(seat.on_gpu)
        ranks = f"{counted(seat.ranks, 'rank')} over {seat.backend}"
        console.print(f"{environment}\n{ranks}; the GEMMs of our unfused routes have backend={backend!r}")
        return Report(environment, backend, [result])

    report = world.together(begin)
    if report is None:
        run_suite(world, cases, backend, result, lambda: None)
        return
    with RunOutput(json, report.as_json, terminal.note) as output:
        with _reporting_steps(len(cases) + 1, output.save) as after_step:
            run_suite(world, cases, backend, result, after_step)
        print_node_suite(console, result)
        output.save()
        output.is_complete = report.is_complete


@contextlib.contextmanager
def _reporting_steps(steps: int, save: Callable[[], None]) -> Iterator[Callable[[], None]]:
    with terminal.progress_bar() as progress:
        task = progress.add_task(suite.NAME, total=steps)

        def after_step() -> None:
            save()
            progress.update(task, advance=1, refresh=True)

        yield after_step
