"""The stock model and its switched twins, and their race."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

import tilewright as tw
from tilewright.commands.bench.contenders import Role
from tilewright.commands.bench.models.cases import Model, ModelCase
from tilewright.commands.bench.models.products import plan_summaries, products_of
from tilewright.commands.bench.models.tasks import Sample, Task
from tilewright.measure.results import Measurement
from tilewright.measure.timing import rotated


class Entrant(NamedTuple):
    name: str
    role: Role
    model: Model


def switched_twins(case: ModelCase, stock: Model) -> Iterator[Entrant]:
    import tilewright.compat.transformers  # noqa: F401

    def twin() -> Model:
        shared = {id(tensor): tensor for tensor in itertools.chain(stock.parameters(), stock.buffers())}
        model = copy.deepcopy(stock, shared)
        if case.has_experts:
            model.set_experts_implementation("tilewright")
        return model

    yield Entrant("ours", "ours", tw.nn.convert(twin()))
    if case.has_experts:
        yield Entrant("experts only", "extra", twin())


def time_in_turns(case: ModelCase, task: Task, entrants: Sequence[Entrant]) -> dict[str, Measurement]:
    """The first round only warms up. Each starts from a different entrant, so that drifting clocks favour none."""
    samples: dict[str, list[Sample]] = {entrant.name: [] for entrant in entrants}
    for turn in range(1 + task.rounds):
        for entrant in rotated(entrants, turn):
            samples[entrant.name].append(task.sample(entrant.model))
    times = steady_step_us([samples[entrant.name][1:] for entrant in entrants])
    return {
        entrant.name: _timing(case, entrant, us, samples[entrant.name][-1].experts)
        for entrant, us in zip(entrants, times, strict=True)
    }


def steady_step_us(samples: Sequence[Sequence[Sample]]) -> list[float]:
    """For each entrant's rounds, the mean over the steps of each one's median.

    The host's speed wanders, so the entrants' own medians could come from a fast spell and a slow one. Each is instead
    the median of its share of the time that all took in the same round, times the median of that total.
    """
    us = torch.tensor([[sample.steps_us for sample in rounds] for rounds in samples], dtype=torch.float64)
    totals = us.sum(0)
    return ((us / totals).quantile(0.5, dim=1) * totals.quantile(0.5, dim=0)).mean(1).tolist()


def _timing(case: ModelCase, entrant: Entrant, us: float, experts: str) -> Measurement:
    model = entrant.model
    converted = entrant.role == "ours"
    what_ran = [f"{experts} experts"] if case.has_experts else []
    what_ran.append("tw.nn linears" if converted else "torch linears")
    if entrant.role == "baseline":
        return Measurement(entrant.role, us, ", ".join([*what_ran, f"{model.config._attn_implementation} attention"]))
    plans = plan_summaries(case, products_of(case, model, linears=converted), model.device)
    on_kernels = sum(summary != "torch" for summary in plans.values())
    what_ran.append(f"our kernels for {on_kernels} of {len(plans)} products")
    return Measurement(entrant.role, us, ", ".join(what_ran), products=plans)
