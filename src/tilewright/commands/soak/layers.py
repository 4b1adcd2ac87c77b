"""Expert layers and dense ones, forward and backward."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import tilewright as tw
from tilewright.commands.bench.cases import DTYPES
from tilewright.commands.bench.moe import MoeCase, MoeOperands, MoeTensors
from tilewright.commands.soak.arena import Arena, Layout, Slot
from tilewright.commands.soak.draws import Draw, Results, Site
from tilewright.measure.stand_in_weights import fill_weight, weight_from, weight_specs
from tilewright.measure.stand_ins import TensorSpec
from tilewright.shapes import Shape
from tilewright.spec.four_bit import FORMATS
from tilewright.spec.problem import round_up

_NARROWEST = 64
"""The reference judges a row by its norm, which takes enough elements to be steady."""


@dataclass(frozen=True)
class LayerKind:
    backend: str
    function: str
    """`moe` or `mlp`. The reference takes the second as one expert that every token chooses."""
    backward: bool
    gpt_oss: bool = False
    is_pair: bool = False
    precision: str | None = None
    has_few_tokens: bool = False
    format: str | None = None
    """That of 4-bit experts."""

    @property
    def family(self) -> str:
        return f"{self.function}{' with backward' * self.backward}"

    @property
    def variations(self) -> int:
        """Few, as a layer's tiles cannot be pinned and each setup may compile its own."""
        return 1 if self.backward else 2

    def set_up(self, draw: Draw, site: Site) -> Layer:
        side = math.isqrt(site.limits.elements) // 2
        tokens = draw.randint(side // 2, side) if self.backward or draw.maybe() else round(draw.scale(2, side))
        hidden, intermediate = (
            round_up(round(draw.scale(_NARROWEST, side / 2)), 128 if self.format else 16) for _ in range(2)
        )
        experts, top_k = (draw.randint(3, 5), draw.randint(2, 3)) if self.function == "moe" else (1, 1)
        case = MoeCase(
            draw.randint(1, 3) if self.has_few_tokens else tokens,
            experts=experts,
            top_k=top_k,
            hidden=hidden,
            intermediate=intermediate,
            gpt_oss=self.gpt_oss,
            backward=self.backward,
            dtype="fp16" if self.backward else "bf16",  # in gradients, bf16's rounding comes too near the tolerance
            precision=self.precision,
        )
        sms = None if self.format and self.has_few_tokens else draw.budget(site)  # under one, they would be grouped
        return Layer(self, case, sms, site.place)


def draw_layer_kinds(draw: Draw, site: Site) -> list[LayerKind]:
    variants: list[dict[str, Any]] = [{}, {"gpt_oss": True}, {"is_pair": True}]
    variants += [{"precision": "fp8"}] * (site.card.has_fp8 or site.backends == ("torch",))
    kinds = [
        LayerKind(draw.backend(site), function, backward, **variant)
        for backward in (True, False)
        for function in ("moe", "mlp")
        for variant in variants
    ]
    few = [variant for variant in variants if "gpt_oss" not in variant]  # whose weights lie the wrong way for that path
    few += [{"format": name} for name in FORMATS]
    kinds += [LayerKind(draw.backend(site), "moe", False, has_few_tokens=True, **variant) for variant in few]
    return [*kinds, LayerKind(site.backends[0], "moe", False, format=draw.choice(tuple(FORMATS)))]


class Layer:
    def __init__(self, kind: LayerKind, case: MoeCase, sms: int | None, place: torch.device) -> None:
        self._kind, self._case, self._sms = kind, case, sms
        slots, self._frozen = _slots(case), ("gate_up", "down") if kind.format else ()
        self._coding = Shape(0, 0, 0, 0, case.dtype, "row-row", b_dtype=kind.format)
        for name in self._frozen:
            specs = weight_specs(self._coding, TensorSpec(*slots.pop(name)[:2]))
            slots |= {f"{name}.{part}": Slot(spec.shape, spec.dtype) for part, spec in specs.items()}
        self.arena = Arena(slots, place)

    def _whole(self, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
        """The arena's tensors, with those of each quantised weight as one."""
        found: dict[str, Any] = {name: each for name, each in tensors.items() if "." not in name}
        for name in self._frozen:
            parts = {key.removeprefix(f"{name}."): each for key, each in tensors.items()}
            found[name] = weight_from(self._coding, parts)
        return found

    def __str__(self) -> str:
        form = ", as a pair" * self._kind.is_pair + f", in {self._kind.format}" * bool(self._frozen)
        return f"{self._case}{form}; {self._kind.backend}, sms={self._sms}"

    def fill(self, draw: Draw, generator: torch.Generator) -> None:
        for name, tensor in self._whole(self.arena.tensors).items():
            if name in self._frozen:
                fill_weight(tensor, tensor.shape[-1] ** -0.5, generator)
            elif self._kind.function == "mlp" and name.startswith("expert_"):
                tensor.fill_(name == "expert_weights")
            elif name == "expert_ids":  # -1 and `experts` choose none
                tensor.random_(draw.randint(-1, 1), self._case.experts + draw.randint(0, 1), generator=generator)
            elif name == "expert_weights":
                tensor.uniform_(0.25, 1, generator=generator)
            else:  # far from the clamp, where a rounding would pick the gradient
                std = tensor.shape[-1] ** -0.5 if tensor.dim() == 3 else 0.25 if name.endswith("bias") else 1
                tensor.normal_(std=std, generator=generator)

    def run(self) -> Results:
        kind, case, tensors = self._kind, self._case, self._whole(self.arena.tensors)
        leaves: dict[str, Any] = {
            name: tensors[name].detach().requires_grad_() if case.backward else tensors[name]
            for name in MoeTensors._fields
            if name in tensors
        }
        options = {
            "activation": case.activation,
            "precision": case.precision,
            "backend": kind.backend,
            "sms": self._sms,
        }
        if kind.function == "mlp":
            del leaves["expert_weights"]
            given = {name: each if name == "x" else each[0] for name, each in leaves.items()}
        else:
            given = leaves | {"expert_ids": tensors["expert_ids"]}
        if kind.is_pair:
            given["gate_up"] = given["gate_up"].chunk(2, -2)
        out = getattr(tw, kind.function)(**given, **options)
        if not case.backward:
            return {"out": out}
        gradients = torch.autograd.grad(out, list(leaves.values()), tensors["out_grad"])
        return {"out": out.detach(), **{f"{name}.grad": each for name, each in zip(leaves, gradients, strict=True)}}

    def check(self, results: Results) -> None:
        before = self._whole(self.arena.before)
        inputs = MoeTensors._make(before.get(name) for name in MoeTensors._fields)
        gradients = MoeTensors._make(results.get(f"{name}.grad") for name in MoeTensors._fields)
        operands = MoeOperands(inputs, before["expert_ids"], before.get("out_grad"))
        self._case.verify_other(lambda _: (results["out"], gradients if self._case.backward else None), operands)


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
