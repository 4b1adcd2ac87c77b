"""The part of `tilewright tune` that every rank runs for a collective."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TypeVar

from tilewright.commands.cli.arguments import CommandError
from tilewright.runtime.workers import one_line
from tilewright.shapes import Shape
from tilewright.tuning.collectives import RouteTuner
from tilewright.tuning.ranking import Ranking
from tilewright.tuning.world import Seat, World, joined

T = TypeVar("T")


class NodeTuner:
    """All ranks must make the same calls in the same order."""

    def __init__(self, world: World, routes: RouteTuner) -> None:
        self._world, self._routes = world, routes

    def gather(self, value: T) -> list[T]:
        """Every rank's value."""
        with self._ending_the_run("while waiting for each other"):
            return self._world.gather(value)

    def tune(self, shape: Shape, *, save: bool, exhaustive: bool) -> Ranking:
        """It has no entries if the tensors did not fit, or the whole route failed."""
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
