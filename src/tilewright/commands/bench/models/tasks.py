"""What the stock model and its switched twins do in a race: agree in their results, then run against the clock."""

from __future__ import annotations

import contextlib
import copy
import itertools
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

import tilewright as tw
from tilewright.commands.bench.candidates import ENABLED, enabled
from tilewright.commands.bench.models.cases import Model, ModelCase, plan_summaries, products_of
from tilewright.commands.bench.results import Measurement
from tilewright.measure.results import Role
from tilewright.measure.timing import ROUNDS, elapsed_us, in_turns

Results = Mapping[str, Mapping[str, Tensor]]
"""Tensors by kind, which is logits or gradients, and by name."""

TOLERANCES = {"logits": 0.05, "gradients": 0.1}
"""Of a tensor's norm plus that of a typical one of its kind, since a small gradient may be mostly rounding.

At Llama's width, bf16 alone moves the logits by 0.01 of this, and the first layer's gradients by 0.03.
"""


def assert_agree(results: Results, stock: Results) -> None:
    for kind, tensors in stock.items():
        norms = {name: _norm(tensor) for name, tensor in tensors.items()}
        typical = statistics.median(norms.values())
        for name, tensor in tensors.items():
            error = _norm(results[kind][name] - tensor)
            if not error <= TOLERANCES[kind] * (norms[name] + typical):
                raise AssertionError(
                    f"the {kind} of {name} are {error:.3g} away from stock's, whose norm is {norms[name]:.3g}"
                )


@contextlib.contextmanager
def seeded_routing(model: Model) -> Iterator[None]:
    """Draw each token's experts from a seed. Otherwise a rounding that breaks a near tie would change its result.

    The routing weights still come from the router, which so keeps its gradient.
    """
    generator = torch.Generator().manual_seed(0)

    def reroute(router: Any, inputs: Any, outputs: tuple[Tensor, Tensor, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        logits, weights, ids = outputs
        ids = torch.rand(logits.shape, generator=generator).topk(ids.shape[1]).indices.to(ids.device)
        return logits, logits.gather(1, ids).softmax(1, dtype=torch.float32).to(weights.dtype), ids

    with contextlib.ExitStack() as hooks:
        for block in model.modules():
            if hasattr(block, "experts"):
                hooks.enter_context(block.gate.register_forward_hook(reroute))
        yield


def _norm(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor, dtype=torch.float32))


class Sample(NamedTuple):
    steps_us: Sequence[float]
    experts: str
    """The implementation of the experts that was in force during the step."""


class Task(Protocol):
    rounds: int

    def results(self, model: Model) -> Results: ...

    def sample(self, model: Model) -> Sample: ...


class Training:
    """Forward, loss, backward and a fused AdamW update. Every model must have the parameters of `stock`."""

    rounds = ROUNDS

    def __init__(self, case: ModelCase, stock: Model, tokens: Tensor) -> None:
        self._tokens = tokens
        # A rate of zero does the same work, and leaves every round the same weights and so the same routing.
        self._optimizer = torch.optim.AdamW(stock.parameters(), lr=0.0, fused=True)

    def results(self, model: Model) -> Results:
        names, parameters = zip(*model.named_parameters(), strict=True)
        with seeded_routing(model):
            out = model(self._tokens, labels=self._tokens, use_cache=False)
        gradients = dict(zip(names, torch.autograd.grad(out.loss, parameters), strict=True))
        return {"logits": {"the batch": out.logits.detach()}, "gradients": gradients}

    def sample(self, model: Model) -> Sample:
        def step() -> None:
            model(self._tokens, labels=self._tokens, use_cache=False).loss.backward()
            self._optimizer.step()
            self._optimizer.zero_grad()

        return Sample([elapsed_us(step)], model.config._experts_implementation)


class Decoding:
    """The library's own `generate`, which picks other experts for decoding than for the prompt."""

    rounds = 3 * ROUNDS  # it waits for the host, whose speed wanders far more than the GPU's

    def __init__(self, case: ModelCase, stock: Model, tokens: Tensor) -> None:
        self._tokens, self._prompt, self._steps = tokens, tokens[:, : case.length].contiguous(), case.steps

    def results(self, model: Model) -> Results:
        logits: dict[str, Tensor] = {}
        with seeded_routing(model):
            self._generate(model, lambda step, scores: logits.update({f"step {step}": scores.clone()}))
        return {"logits": logits}

    def sample(self, model: Model) -> Sample:
        """Time each step from its logits to the next ones, starting at the prompt's."""
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(1 + self._steps)]
        experts = []

        def mark(step: int, scores: Tensor) -> None:
            marks[step].record()
            if step == self._steps:
                experts.append(model.config._experts_implementation)

        self._generate(model, mark)
        for each in marks:
            each.synchronize()
        return Sample([start.elapsed_time(end) * 1e3 for start, end in itertools.pairwise(marks)], experts[0])

    def _generate(self, model: Model, on_logits: Callable[[int, Tensor], object]) -> None:
        def dictate(sequences: Tensor, scores: Tensor) -> Tensor:
            """Force the next token, or two models would part at the first near tie, and then do different work."""
            position = sequences.shape[1]
            step = position - self._prompt.shape[1]
            on_logits(step, scores)
            if step < self._steps:
                scores.scatter_(1, self._tokens[:, position, None], torch.inf)
            return scores

        mask = torch.ones_like(self._prompt)
        model.generate(
            self._prompt,
            attention_mask=mask,
            max_new_tokens=self._steps + 1,
            do_sample=False,
            logits_processor=[dictate],
        )


TASKS: dict[str, Callable[[ModelCase, Model, Tensor], Task]] = {"training": Training, "decoding": Decoding}


class ModelCandidate(NamedTuple):
    name: str
    role: Role
    model: Model
    setting: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
    """The block within which the model runs."""


def switched_twins(case: ModelCase, stock: Model) -> Iterator[ModelCandidate]:
    import tilewright.compat.transformers  # noqa: F401

    def twin() -> Model:
        shared = {id(tensor): tensor for tensor in itertools.chain(stock.parameters(), stock.buffers())}
        model = copy.deepcopy(stock, shared)
        if case.has_experts:
            model.set_experts_implementation("tilewright")
        return model

    yield ModelCandidate("ours", "ours", tw.nn.convert(twin()))
    if case.has_experts:
        yield ModelCandidate("experts only", "extra", twin())
    yield ModelCandidate(ENABLED, "extra", stock, enabled)


def time_in_turns(case: ModelCase, task: Task, candidates: Sequence[ModelCandidate]) -> dict[str, Measurement]:
    """Time a step of each model. The first round only warms up."""
    by_name = {candidate.name: candidate for candidate in candidates}

    def sample(name: str, turn: int) -> Sample:
        with by_name[name].setting():
            return task.sample(by_name[name].model)

    samples = in_turns(by_name, 1 + task.rounds, sample)
    times = steady_step_us([samples[candidate.name][1:] for candidate in candidates])
    return {
        candidate.name: _timing(case, candidate, us, samples[candidate.name][-1].experts)
        for candidate, us in zip(candidates, times, strict=True)
    }


def steady_step_us(samples: Sequence[Sequence[Sample]]) -> list[float]:
    """For each candidate's rounds, the mean over the steps of each one's median.

    The host's speed wanders, so candidates' own medians could come from a fast spell and a slow one. Each is instead
    the median of its share of the time that all took in the same round, times the median of that total.
    """
    us = torch.tensor([[sample.steps_us for sample in rounds] for rounds in samples], dtype=torch.float64)
    totals = us.sum(0)
    return ((us / totals).quantile(0.5, dim=1) * totals.quantile(0.5, dim=0)).mean(1).tolist()


def _timing(case: ModelCase, candidate: ModelCandidate, us: float, experts: str) -> Measurement:
    model = candidate.model
    converted = candidate.role == "ours"
    what_ran = [f"{experts} experts"] if case.has_experts else []
    what_ran.append("tw.nn linears" if converted else "torch linears")
    if candidate.role == "baseline":
        return Measurement(candidate.role, us, ", ".join([*what_ran, f"{model.config._attn_implementation} attention"]))
    if candidate.name == ENABLED:
        return Measurement(candidate.role, us, ", ".join([*what_ran, "under tw.enable"]))
    plans = plan_summaries(products_of(case, model, linears=converted), model.device)
    on_kernels = sum(summary != "torch" for summary in plans.values())
    what_ran.append(f"our kernels for {on_kernels} of {len(plans)} products")
    return Measurement(candidate.role, us, ", ".join(what_ran), products=plans)
