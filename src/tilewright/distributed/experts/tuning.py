"""`tw.distributed.tune` for the expert layer: race both methods, whole and in chunks, and record the fastest."""

from __future__ import annotations

import statistics
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils import _pytree

from tilewright.distributed import probes
from tilewright.distributed.channel import name_ranks
from tilewright.distributed.experts import records
from tilewright.distributed.experts.checks import Layer
from tilewright.distributed.experts.layer import agreed, moe
from tilewright.distributed.experts.records import ExpertRoute
from tilewright.distributed.groups import check_group, state_of, survey
from tilewright.distributed.tuning import RankTimer, Trial, check_tuning, choose, table_of, unfused_routes
from tilewright.measure.timing import race
from tilewright.ops.bypass import is_tracked
from tilewright.spec.plan import counted

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_ROW_TOLERANCE = 0.1
"""Of a row's norm plus a typical one's. In FP8 a rounding may fall the other way, and a lost part is far more."""


@dataclass(frozen=True)
class ExpertTuning:
    """What `tune` found for an expert layer, which is the same on every rank. `str` gives a table."""

    title: str
    trials: tuple[Trial, ...]
    choice: ExpertRoute
    saved: bool
    """Later processes will find its record."""

    def __str__(self) -> str:
        return table_of(self.title, self.trials, self.choice)


class ExpertRace(RankTimer):
    """Runs one call by any route, with its backward pass if it has one. Its tensors get no gradients."""

    def __init__(self, group: ProcessGroup, layer: Layer, plainest: ExpertRoute) -> None:
        super().__init__(state_of(group), layer.x.device, plainest)
        self._group, self._layer = group, _pytree.tree_map_only(Tensor, _new_leaf, layer)
        self._leaves = [each for each in _pytree.tree_leaves(self._layer) if getattr(each, "requires_grad", False)]
        self._expected = self._run(plainest)

    def _run(self, route: ExpertRoute) -> Tensor:
        x, gate_up, down, ids, weights, _, options = self._layer
        with probes.forced(route.pipeline, self._group):
            out = moe(x, gate_up, down, ids, weights, self._group, method=route.method, **options)
        if self._leaves:
            torch.autograd.grad(out, self._leaves, out.detach())
        return out.detach()

    def fault_of(self, route: ExpertRoute) -> str | None:
        expected = self._expected.float().nan_to_num(0, 0, 0)
        errors, norms = ((self._run(route).float().nan_to_num(0, 0, 0) - expected).norm(dim=-1), expected.norm(dim=-1))
        is_near = bool((errors <= _ROW_TOLERANCE * (norms + norms.mean())).all())
        wrong = [rank for rank, near in enumerate(self._settle("comparing routes", is_near)) if not near]
        return f"its result differs from that of {self._plainest} on {name_ranks(wrong)}" if wrong else None


def tune_experts(
    x: Tensor,
    gate_up: Any,
    down: Any,
    expert_ids: Tensor,
    expert_weights: Tensor,
    group: ProcessGroup | None = None,
    *,
    save: bool,
    exhaustive: bool,
    method: str = "auto",
    **options: Any,
) -> ExpertTuning:
    group = check_group(group)
    state = state_of(group)
    layer, setting, longest = agreed(state, Layer(x, gate_up, down, expert_ids, expert_weights, method, options))
    with state.refusing():
        check_tuning(save, exhaustive, x.device)
    with state.in_step():
        own = [ExpertRoute(each, way) for each in setting.methods for way in unfused_routes(exhaustive, x.is_cuda)]
        save, codes = state.channel.gather("listing the routes", (save, [route.code for route in own]))[0]
        routes = list(map(ExpertRoute.of_code, codes))
        runs = ExpertRace(group, layer, routes[0])
        samples, faults = race(routes, runs.fault_of, runs.time)
        us = {route: statistics.median(times) for route, times in samples.items()}
        if routes[0] not in us:
            raise RuntimeError(f"the layer cannot be tuned, as it gives other results each time: {faults[routes[0]]}")
        best = _best_of_each_method(us)
        topology = state.records.topologies[x.device] = survey(state.channel, group, x.device)
        with state.refusing():
            saved = save and state.channel.rank == 0 and records.save(setting, longest, topology, best)
        saved = state.channel.gather("keeping a route", saved)[0]
    title = f"moe with up to {counted(longest, 'token')} on each of {counted(group.size(), 'rank')}"
    trials = tuple(Trial(route, us.get(route), faults.get(route)) for route in routes)
    return ExpertTuning(title, trials, next(iter(best)), saved)


def _new_leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(is_tracked(tensor))


def _best_of_each_method(us: dict[ExpertRoute, float]) -> dict[ExpertRoute, float]:
    """Each method's best route and its time, the fastest first. A method that was wrong when whole is left out."""
    best = [
        ExpertRoute(whole.method, choose({r.pipeline: t for r, t in us.items() if r.method == whole.method}).best)
        for whole in us
        if whole.pipeline.chunks == 1
    ]
    return {route: us[route] for route in sorted(best, key=us.__getitem__)}
