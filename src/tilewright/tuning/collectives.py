"""Tune a shape file's collectives on all ranks, one after another, and outlive the routes that fail."""

from __future__ import annotations

import datetime
import gc
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from tilewright.distributed.calls import RankCall
from tilewright.distributed.channel import OutOfStep
from tilewright.distributed.checks import check_call, share_of
from tilewright.distributed.groups import configure, state_of
from tilewright.distributed.routes import WHOLE, Route
from tilewright.distributed.tuning import BASELINE, LEAST_GAIN, Outcome, RouteRace, Runner
from tilewright.distributed.unfused import ALL_GATHER, REDUCE_SCATTER
from tilewright.measure.results import Measurement
from tilewright.measure.stand_ins import COLLECTIVE_DTYPE
from tilewright.measure.workload import Workload
from tilewright.runtime.workers import one_line
from tilewright.shapes import Shape
from tilewright.spec.activations import activate
from tilewright.spec.call import Call, Communication, Epilogue, Operand
from tilewright.spec.plan import Request
from tilewright.tuning.ranking import Failure, Ranking, Time
from tilewright.tuning.world import World

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_LACKED = ("groups", "schedule", "batch_invariant", "a_align", "b_align", "out_align")


class _Mishap(NamedTuple):
    after_s: float
    culprit: Runner | None
    reason: str


class RouteTuner:
    """Tunes collectives on a group of its own, which it replaces after a failure that may leave it out of step."""

    def __init__(self, world: World, timeout_s: float) -> None:
        self._world, self._seat, self._timeout_s = world, world.seat, timeout_s
        self._group: ProcessGroup | None = None

    def tune(self, shape: Shape, *, save: bool, exhaustive: bool) -> Ranking:
        """Rank a shape's routes, alike on all ranks. A RuntimeError means that they cannot go on."""
        shape = with_defaults(shape)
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
        start, race, own = time.monotonic(), None, None
        try:
            with torch.no_grad(), Workload(shape).precision():
                like = call_of(shape, seat.rank, seat.place)
                race = RouteRace(group, like, "a" * bool(shape.preact), save=save, exhaustive=exhaustive)
                del like
                routes = {route: reason for route, reason in failed.items() if isinstance(route, Route)}
                outcome = race.decide(routes, None if BASELINE in failed else torch_pair)
                saved = race.keep(outcome)
        except Exception as error:
            channel = state_of(group).channel
            # The channel's own words leave out the cure, which is for a program and not for this command.
            reason = (isinstance(error, OutOfStep) and channel.failure) or f"{one_line(error)} (rank {seat.rank})"
            own = _Mishap(time.monotonic() - start, race.under_way if race else None, reason)
            channel.break_off(reason)  # so that peers who wait on the host need not wait out the timeout
        mishaps = [each for each in world.gather(own) if each]
        world.together(lambda: None)  # it raises if a GPU is lost
        # The first is the cause of the others.
        return min(mishaps, key=lambda each: each.after_s) if mishaps else (outcome, saved)

    def _ranking(self, shape: Shape, failed: dict[Runner | None, str], outcome: Outcome | None, saved: bool) -> Ranking:
        seat, flops = self._seat, Workload(shape).flops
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


def with_defaults(shape: Shape) -> Shape:
    return shape._replace(dtype=shape.dtype or COLLECTIVE_DTYPE)


def obstacle(shape: Shape) -> str | None:
    """Why a row cannot be tuned as a collective, and the cure; None if it can."""
    if shape.is_eight_bit:
        return f"dtype {shape.dtype!r} cannot be tuned from the command line in a collective; call tw.distributed.tune"
    for field in _LACKED:
        if (value := getattr(shape, field)) != Shape._field_defaults[field]:
            return f"{field} {value!r} cannot be tuned with a collective; leave it blank"
    if shape.preact and not shape.activation:
        return "preact is kept in a collective only for an activation's gradient; add one, or leave it blank"
    if conflict := shape.conflict:
        return conflict
    shape = with_defaults(shape)._replace(collective=shape.collective or "all_reduce", world_size=shape.world_size or 1)
    try:
        check_call(call_of(shape, 0, torch.device("meta")), 0, shape.world_size or 1)
    except (TypeError, ValueError) as error:
        return str(error)
    return None


def call_of(shape: Shape, rank: int, place: torch.device) -> Call:
    """One rank's arguments. The tensors hold no values, as a race fills its own."""
    assert shape.collective and shape.world_size
    gathers, share = shape.collective == "all_gather", share_of(shape.m, rank, shape.world_size)
    workload = Workload(shape, shares_b=True)
    whole, shard = workload.specs, Workload(shape._replace(m=share), shares_b=True).specs
    operands, results = shard if gathers else whole, shard if shape.collective == "reduce_scatter" else whole
    c = results["c"]._replace(order="row") if shape.residual else None
    specs = (
        operands["a"],
        operands["b"],
        operands.get("bias"),
        c,
        None if shape.out_layout == "row" else results["out"],
    )
    tensors: list[Any] = [spec and spec.empty(place) for spec in specs]
    a, b, bias, addend, out = tensors
    epilogue = Epilogue(bias, workload.activation, addend, workload.alpha, 1.0, results["out"].dtype)
    gathering = (shape.m, shape.keeps_gathered) if gathers else (None, False)
    dim = int(shape.batch > 1 and shape.collective != "all_reduce")
    request = Request(shape.sms, backend=shape.backend)
    communication = Communication(shape.collective, "auto", dim, *gathering)
    return Call(Operand(a), Operand(b), epilogue, request, out=out, communication=communication)


def torch_pair(call: RankCall, group: ProcessGroup) -> Tensor:
    """The baseline: torch's product, the group's collective, and a kernel for each step of the epilogue.

    The result has the shape of `call.out`. torch shards the first dimension, so the rows are moved there.
    """
    exchange, a, bias, alpha = call.exchange, call.a.transpose(0, 1).flatten(0, 1), call.bias, call.alpha
    rows, shard = exchange.leads * exchange.rows, exchange.leads * exchange.shard
    padded_rows = exchange.ranks * shard
    if exchange.collective == "all_gather":
        whole = a.new_empty(padded_rows, exchange.k)
        getattr(dist, ALL_GATHER)(whole, _padded(a, shard).contiguous(), group=group)
        if bias is not None and bias.dtype == a.dtype == exchange.out_dtype:
            total, bias, alpha = torch.addmm(bias, whole[:rows], call.b, alpha=alpha), None, 1.0
        else:
            total = _product(whole[:rows], call.b, exchange.out_dtype)
    elif exchange.collective == "all_reduce":
        total = _product(a, call.b, exchange.out_dtype)
        dist.all_reduce(total, group=group)
    else:
        total = call.out.new_empty(shard, exchange.n)
        getattr(dist, REDUCE_SCATTER)(total, _product(_padded(a, padded_rows), call.b, total.dtype), group=group)
        total = total[: exchange.leads * call.out.shape[1]]
    if alpha != 1:
        total *= alpha
    if bias is not None:
        total += bias
    total = activate(total, call.activation).unflatten(0, (-1, exchange.leads)).transpose(0, 1)
    return total if call.c is None else total.add_(call.c, alpha=call.beta)


def _padded(matrix: Tensor, rows: int) -> Tensor:
    """A matrix with zero rows added, as torch's collectives take equal shards only."""
    return matrix if len(matrix) == rows else F.pad(matrix, (0, 0, 0, rows - len(matrix)))


def _product(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype == a.dtype or a.dtype == torch.float32:
        return torch.mm(a, b).to(dtype)
    return (torch.mm(a, b, out_dtype=torch.float32) if a.is_cuda else torch.mm(a.float(), b.float())).to(dtype)
