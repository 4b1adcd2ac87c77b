"""Tune one shape after another on all ranks, and outlive the routes that fail."""

from __future__ import annotations

import datetime
import gc
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.distributed as dist

from tilewright.commands.bench.node import shape_calls, torch_pair
from tilewright.commands.bench.node.world import World
from tilewright.distributed.channel import OutOfStep
from tilewright.distributed.contest import BASELINE, LEAST_GAIN, Contest, Outcome, Runner
from tilewright.distributed.groups import configure, state_of
from tilewright.distributed.routes import WHOLE, Route
from tilewright.measure.results import Measurement
from tilewright.runtime.workers import one_line
from tilewright.shapes import Shape
from tilewright.tuning.products import Product
from tilewright.tuning.ranking import Failure, Ranking, Time

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class _Mishap(NamedTuple):
    after_s: float
    culprit: Runner | None
    reason: str


class RouteTuner:
    """Routes run on a group of their own. A failure may leave that out of step for good, so it is then replaced."""

    def __init__(self, world: World, timeout_s: float) -> None:
        self._world, self._seat, self._timeout_s = world, world.seat, timeout_s
        self._group: ProcessGroup | None = None

    def tune(self, shape: Shape, *, save: bool, exhaustive: bool) -> Ranking:
        """The same on all ranks. A RuntimeError means that they cannot go on."""
        shape = shape_calls.with_defaults(shape)
        failed: dict[Runner | None, str] = {}
        # Nothing can be checked without the whole route, or without the tensors.
        while WHOLE not in failed and None not in failed:
            found = self._attempt(shape, failed, save, exhaustive)
            if not isinstance(found, _Mishap):
                return self._ranking(shape, failed, *found)
            failed[found.culprit] = found.reason
            self.close()
        return self._ranking(shape, failed, None, False)

    def close(self) -> None:
        if self._group is not None:
            dist.destroy_process_group(self._group)
            self._group = None
            gc.collect()  # its arena goes with it

    def _new_group(self) -> ProcessGroup:
        group = dist.new_group(timeout=datetime.timedelta(seconds=self._timeout_s))
        configure(group, timeout=self._timeout_s)
        return group

    def _attempt(
        self, shape: Shape, failed: dict[Runner | None, str], save: bool, exhaustive: bool
    ) -> tuple[Outcome, bool] | _Mishap:
        world, seat = self._world, self._seat
        # Symmetric memory cannot draw on torch's cache. This also brings the ranks into line, as the timeout is short.
        world.together(torch.cuda.empty_cache)
        group = self._group = self._group or world.together(self._new_group)
        start, contest, own = time.monotonic(), None, None
        try:
            with torch.no_grad(), Product(shape).precision():
                like = shape_calls.call_of(shape, seat.rank, seat.place)
                contest = Contest(group, like, "a" * bool(shape.preact), save=save, exhaustive=exhaustive)
                del like
                routes = {route: reason for route, reason in failed.items() if isinstance(route, Route)}
                outcome = contest.decide(routes, None if BASELINE in failed else torch_pair.run)
                saved = contest.keep(outcome)
        except Exception as error:
            channel = state_of(group).channel
            # The channel's own words leave out the cure, which is for a program and not for this command.
            reason = (isinstance(error, OutOfStep) and channel.failure) or f"{one_line(error)} (rank {seat.rank})"
            own = _Mishap(time.monotonic() - start, contest.under_way if contest else None, reason)
            channel.break_off(reason)  # so that peers who wait on the host need not wait out the timeout
        mishaps = [each for each in world.gather(own) if each]
        world.together(lambda: None)  # it raises if a GPU is lost
        # The first is the cause of the others.
        return min(mishaps, key=lambda each: each.after_s) if mishaps else (outcome, saved)

    def _ranking(self, shape: Shape, failed: dict[Runner | None, str], outcome: Outcome | None, saved: bool) -> Ranking:
        seat, flops = self._seat, Product(shape).flops
        baseline = f"torch's product and {seat.backend}'s {str(shape.collective).replace('_', '-')}"
        caveats = (seat.caveat,) if seat.caveat else ()
        names: dict[Runner | None, str] = {None: "setting up", BASELINE: baseline}
        if outcome is None:
            failures = tuple(Failure(names.get(who) or str(who), reason) for who, reason in failed.items())
            tried = sum(isinstance(who, Route) for who in failed)
            return Ranking(shape, flops, (), baseline, None, tried, failures, caveats)

        fused = [route for route in outcome.routes if route.is_fused]
        # What stops every tile alike is no failure of any.
        reasons = {outcome.obstacles.get(route) for route in fused}
        obstacle = reasons.pop() if len(reasons) == 1 else None
        faults = outcome.faults | ({} if obstacle else outcome.obstacles)
        notes = [
            *_about_the_choice(outcome),
            *[f"Fused cannot run: {obstacle}."] * bool(obstacle),
            *[f"torch's own pair failed: {failed.get(BASELINE)}."] * (BASELINE in failed),
        ]
        entries = (_measurement_of(route, Time.of(samples)) for route, samples in outcome.samples_us.items())
        return Ranking(
            shape,
            flops,
            tuple(sorted(entries, key=lambda entry: entry.us)),
            baseline,
            Time.of(outcome.baseline_us) if outcome.baseline_us else None,
            len(outcome.samples_us) + len(faults),
            tuple(Failure(str(route), reason) for route, reason in faults.items()),
            (*notes, *caveats),
            saved,
        )


def _about_the_choice(outcome: Outcome) -> Iterator[str]:
    best, fastest = outcome.choice.best, min(outcome.us, key=outcome.us.__getitem__)
    if fastest.is_fused and outcome.distrusts_fused:
        yield f"The choice is {best}: the fused kernel failed with one tile, so it is trusted with none."
    elif best != fastest:
        yield f"The choice is {best}: a route must save more than {LEAST_GAIN:.0%} on the best simpler one."


def _measurement_of(route: Route, time: Time) -> Measurement:
    return Measurement(
        "ours" if route == WHOLE else "extra", time.us, str(route), error_us=time.error_us, choice=route.to_json()
    )
