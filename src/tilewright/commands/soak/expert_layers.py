"""Expert layers, forward and backward."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch

import tilewright as tw
from tilewright.commands.bench.cases import DTYPES
from tilewright.commands.bench.moe import MoeCase, MoeOperands, MoeTensors, assert_layer_accurate
from tilewright.commands.soak.arena import Arena, Layout, Slot
from tilewright.commands.soak.draws import Draw, Results, Site
from tilewright.spec.problem import round_up

_NARROWEST = 64
"""The reference judges a row by its norm, which takes enough elements to be steady."""


@dataclass(frozen=True)
class LayerKind:
    backend: str
    dtype: str
    gpt_oss: bool
    backward: bool

    @property
    def family(self) -> str:
        return f"moe{' with backward' * self.backward}"

    @property
    def variations(self) -> int:
        """Few, as a layer's tiles cannot be pinned and each setup may compile its own."""
        return 1 if self.backward else 2

    def set_up(self, draw: Draw, site: Site) -> Layer:
        side = math.isqrt(site.limits.elements) // 2
        tokens = draw.randint(side // 2, side) if self.backward or draw.maybe() else round(draw.scale(2, side))
        hidden, intermediate = (round_up(round(draw.scale(_NARROWEST, side / 2)), 16) for _ in range(2))
        experts, top_k = draw.randint(3, 5), draw.randint(2, 3)
        choices: dict[str, Any] = {"gpt_oss": self.gpt_oss, "backward": self.backward, "dtype": self.dtype}
        case = MoeCase(tokens, experts=experts, top_k=top_k, hidden=hidden, intermediate=intermediate, **choices)
        return Layer(case, self.backend, draw.budget(site), site.place)


def draw_layer_kinds(draw: Draw, site: Site) -> list[LayerKind]:
    """Draw the kinds of layers. Those with gradients are fp16, as bf16's rounding comes too near the tolerance."""
    return [
        LayerKind(draw.backend(site), "fp16" if backward else "bf16", gpt_oss, backward)
        for backward in (True, False)
        for gpt_oss in (False, True)
    ]


class Layer:
    def __init__(self, case: MoeCase, backend: str, sms: int | None, place: torch.device) -> None:
        self._case, self._backend, self._sms = case, backend, sms
        self.arena = Arena(_slots(case), place)

    def __str__(self) -> str:
        return f"{self._case}; {self._backend}, sms={self._sms}"

    def fill(self, draw: Draw, generator: torch.Generator) -> None:
        for name, tensor in self.arena.tensors.items():
            if name == "expert_ids":  # -1 and `experts` choose none
                tensor.random_(draw.randint(-1, 1), self._case.experts + draw.randint(0, 1), generator=generator)
            elif name == "expert_weights":
                tensor.uniform_(0.25, 1, generator=generator)
            else:  # far from the clamp, where a rounding would pick the gradient
                std = tensor.shape[-1] ** -0.5 if tensor.dim() == 3 else 0.25 if name.endswith("bias") else 1
                tensor.normal_(std=std, generator=generator)

    def run(self) -> Results:
        case, tensors = self._case, self.arena.tensors
        leaves: dict[str, Any] = {
            name: tensors[name].detach().requires_grad_(case.backward) for name in MoeTensors._fields if name in tensors
        }
        ids = tensors["expert_ids"]
        out = tw.moe(**leaves, expert_ids=ids, activation=case.activation, backend=self._backend, sms=self._sms)
        if not case.backward:
            return {"out": out}
        gradients = torch.autograd.grad(out, list(leaves.values()), tensors["out_grad"])
        return {"out": out.detach(), **{f"{name}.grad": each for name, each in zip(leaves, gradients, strict=True)}}

    def check(self, results: Results) -> None:
        before = self.arena.before
        inputs = MoeTensors._make(before.get(name) for name in MoeTensors._fields)
        gradients = MoeTensors._make(results.get(f"{name}.grad") for name in MoeTensors._fields)
        operands = MoeOperands(inputs, before["expert_ids"], before.get("out_grad"))
        case = self._case
        assert_layer_accurate(results["out"], gradients if case.backward else None, operands, case.activation)


def _slots(case: MoeCase) -> dict[str, Slot]:
    dtype, stored = DTYPES[case.dtype], Layout("column" if case.gpt_oss else "row")
    tokens, choices = (case.tokens, case.hidden), (case.tokens, case.top_k)
    slots = {
        "x": Slot(tokens, dtype, Layout("row", "padded")),
        "gate_up": Slot((case.experts, 2 * case.intermediate, case.hidden), dtype, stored),
        "down": Slot((case.experts, case.hidden, case.intermediate), dtype, stored),
        "expert_ids": Slot(choices, torch.int64),
        "expert_weights": Slot(choices, dtype),
    }
    if case.gpt_oss:
        slots["gate_up_bias"] = Slot((case.experts, 2 * case.intermediate), dtype)
        slots["down_bias"] = Slot((case.experts, case.hidden), dtype)
    if case.backward:
        slots["out_grad"] = Slot(tokens, dtype)
    return slots
