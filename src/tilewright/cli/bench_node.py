"""`tilewright bench collective`: every rank runs it, and rank 0 reports."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch.distributed as dist
import typer

from tilewright.bench.collective_cases import CollectiveCase
from tilewright.bench.environment import measure_environment
from tilewright.bench.node import suite
from tilewright.bench.node.results import NodeResult
from tilewright.bench.node.runner import run_suite
from tilewright.bench.node.world import Failure, Seat, World, find_seat, joined
from tilewright.bench.results import Report
from tilewright.cli import arguments, terminal
from tilewright.cli.arguments import CommandError
from tilewright.cli.node_tables import print_node_suite


def take_seat() -> Seat:
    if not dist.is_available():
        raise CommandError("this torch was built without torch.distributed; install one that has it")
    try:
        return find_seat()
    except ValueError as error:
        raise CommandError(str(error)) from None


def run_and_report(seat: Seat, cases: Sequence[CollectiveCase], backend: str, json: Path | None) -> None:
    result = NodeResult(suite.NAME, suite.DESCRIPTION, ranks=seat.ranks, group_backend=seat.backend, caveat=seat.caveat)
    with joined(seat) as world:
        if refusal := world.gather(_refusal(json) if seat.rank == 0 else None)[0]:
            raise CommandError(refusal)
        try:
            _run(world, cases, backend, result, json)
        except Failure as failure:
            raise CommandError(str(failure)) from None
    if result.failures or not result.complete:
        raise typer.Exit(1)


def _refusal(json: Path | None) -> str | None:
    try:
        if json is not None:
            arguments.check_writable("--json", json)
    except CommandError as error:
        return str(error)
    return None


def _run(world: World, cases: Sequence[CollectiveCase], backend: str, result: NodeResult, json: Path | None) -> None:
    seat, console = world.seat, terminal.output()
    report = world.together(
        lambda: Report(measure_environment(seat.on_gpu), backend, [result]) if seat.rank == 0 else None
    )
    if report is None:
        run_suite(world, cases, backend, result, lambda: None)
    else:
        ranks = f"{seat.ranks} rank{'s' * (seat.ranks > 1)} over {seat.backend}"
        console.print(f"{report.environment}\n{ranks}; the GEMMs of our unfused routes have backend={backend!r}")
        with _reporting_steps(report, len(cases) + 1, json) as after_step:
            run_suite(world, cases, backend, result, after_step)
        print_node_suite(console, result)
        if json is not None:
            report.write_json(json)
    world.gather(None)  # torchrun ends all ranks once one has failed, and rank 0 must have had its say


@contextlib.contextmanager
def _reporting_steps(report: Report, steps: int, json: Path | None) -> Iterator[Callable[[], None]]:
    with terminal.progress_bar() as progress:
        task = progress.add_task(suite.NAME, total=steps)

        def after_step() -> None:
            if json is not None:
                report.write_json(json)
            progress.update(task, advance=1, refresh=True)

        yield after_step
