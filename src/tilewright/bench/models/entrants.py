"""The stock model and its switched twins, and their race."""

from __future__ import annotations

import copy
import itertools
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import tilewright as tw
from tilewright.bench.contenders import Role
from tilewright.bench.models.cases import Model, ModelCase
from tilewright.bench.models.products import plan_summaries, products_of
from tilewright.bench.models.tasks import Sample, Task
from tilewright.bench.results import Timing
from tilewright.timing import ROUNDS, rotated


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


def time_in_turns(case: ModelCase, task: Task, entrants: Sequence[Entrant]) -> dict[str, Timing]:
    """The first round only warms up. Each starts from a different entrant, so that drifting clocks favour none."""
    samples: dict[str, list[Sample]] = {entrant.name: [] for entrant in entrants}
    for turn in range(1 + ROUNDS):
        for entrant in rotated(entrants, turn):
            samples[entrant.name].append(task.sample(entrant.model))
    return {entrant.name: _timing(case, entrant, samples[entrant.name][1:]) for entrant in entrants}


def _timing(case: ModelCase, entrant: Entrant, samples: Sequence[Sample]) -> Timing:
    model, us = entrant.model, statistics.median(sample.step_us for sample in samples)
    converted = entrant.role == "ours"
    what_ran = [f"{samples[0].experts} experts"] if case.has_experts else []
    what_ran.append("tw.nn linears" if converted else "torch linears")
    if entrant.role == "baseline":
        return Timing(entrant.role, us, ", ".join([*what_ran, f"{model.config._attn_implementation} attention"]))
    plans = plan_summaries(case, products_of(case, model, linears=converted), model.device)
    on_kernels = sum(summary != "torch" for summary in plans.values())
    what_ran.append(f"our kernels for {on_kernels} of {len(plans)} products")
    return Timing(entrant.role, us, ", ".join(what_ran), products=plans)
