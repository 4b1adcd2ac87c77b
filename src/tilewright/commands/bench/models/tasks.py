"""What a model does in a race: once for results to compare, and then against the clock."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from tilewright.commands.bench.models.agreement import Results, seeded_routing
from tilewright.commands.bench.models.cases import Model, ModelCase
from tilewright.measure.timing import ROUNDS, elapsed_us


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
        """From each step's logits to the next ones, starting at the prompt's."""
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
            """Left alone, two models would part at the first near tie, and then do different work."""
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
