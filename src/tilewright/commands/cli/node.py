"""What every rank runs under torchrun, for `tilewright bench collective` and `tune`. Rank 0 reports."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed as dist
import typer

from tilewright.commands import terminal
from tilewright.commands.bench.environment import measure_environment
from tilewright.commands.bench.node import suite
from tilewright.commands.bench.node.suite import NodeCase, run_suite
from tilewright.commands.bench.report import print_node_suite
from tilewright.commands.bench.results import RESULTS_FILE, NodeResult, Report
from tilewright.commands.cli import arguments
from tilewright.commands.cli.arguments import CommandError, message_of
from tilewright.runtime.workers import one_line
from tilewright.shapes import Shape
from tilewright.spec.plan import counted
from tilewright.storage.files import RunOutput
from tilewright.tuning.collectives import RouteTuner
from tilewright.tuning.ranking import Ranking
from tilewright.tuning.world import Failure, Seat, World, find_seat, joined

T = TypeVar("T")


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


def run_and_report(seat: Seat, cases: Sequence[NodeCase], backend: str, json: Path | None) -> None:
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


def _run(world: World, cases: Sequence[NodeCase], backend: str, result: NodeResult, json: Path | None) -> None:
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
        with terminal.progress_bar(suite.NAME, len(cases) + 1) as advance:

            def after_step() -> None:
                output.save()
                advance()

            run_suite(world, cases, backend, result, after_step)
        print_node_suite(console, result)
        output.save()
        output.is_complete = report.is_complete


class NodeTuner:
    """Tunes collectives, and ends the command if the ranks stop. All must make the same calls in the same order."""

    def __init__(self, world: World, routes: RouteTuner) -> None:
        self._world, self._routes = world, routes

    def gather(self, value: T) -> list[T]:
        """Every rank's value."""
        with self._ending_the_run("while waiting for each other"):
            return self._world.gather(value)

    def tune(self, shape: Shape, *, save: bool, exhaustive: bool) -> Ranking:
        """Rank the shape's routes. There are none if the tensors did not fit, or the whole route failed."""
        with self._ending_the_run(f"at {shape}"):
            return self._routes.tune(shape, save=save, exhaustive=exhaustive)

    @contextlib.contextmanager
    def _ending_the_run(self, when: str) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            cure = "what was tuned before is kept, so run the command again for the rest"
            raise CommandError(f"the ranks stopped {when}: {one_line(error)}; {cure}") from None
        finally:
            self._world.rest()


@contextlib.contextmanager
def node_tuner(seat: Seat, timeout_s: float) -> Iterator[NodeTuner]:
    """Join the other ranks. A route has hung if it keeps a rank waiting for `timeout_s`."""
    with contextlib.ExitStack() as stack:
        try:
            world = stack.enter_context(joined(seat, timeout_s))
        except (RuntimeError, ValueError) as error:
            raise CommandError(f"the ranks could not meet: {one_line(error)}; start them with torchrun") from None
        routes = stack.enter_context(contextlib.closing(RouteTuner(world, timeout_s)))
        yield NodeTuner(world, routes)
