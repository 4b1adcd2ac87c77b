"""Products that the planner lays out by itself: those with a quantised weight, and thin ones."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import torch

from tilewright.commands.soak.arena import Arena, Layout, Slot
from tilewright.commands.soak.draws import Draw, Results, Site
from tilewright.measure.workload import Workload
from tilewright.shapes.shape import Shape
from tilewright.spec.problem import round_up

_CODINGS: tuple[dict[str, Any], ...] = (
    {"b_dtype": "mxfp4"},
    {"b_dtype": "nvfp4"},
    {"b_dtype": "int4", "group_size": 64},
    {"b_dtype": "int4", "group_size": 32, "zero_point": True, "scale_dtype": "fp16", "act_order": True},
    {"b_dtype": "e4m3", "scale_b": "128x128"},
    {"b_dtype": "int8", "scale_b": "row"},
)
_FORMS: tuple[dict[str, Any], ...] = (
    {},
    {"groups": 3, "pass_name": "forward"},
    {"layout": "row-row"},
    {"groups": 3, "pass_name": "dgrad"},
    {"bias": True, "activation": "swiglu", "residual": True},
    {"groups": 3, "pass_name": "masked", "bias": True, "activation": "swiglu", "interleaved": True},
)
_SCHEDULES = ("auto", "auto", "data_parallel", "stream_k", "split_k")
_GRAIN = 64
"""Of N and K, which every group of scales divides."""
_VARIATIONS = 2


@dataclass(frozen=True)
class WeightKind:
    backend: str
    shape: Shape
    """Without its sizes."""
    family = "quantised weight"
    variations = _VARIATIONS

    def set_up(self, draw: Draw, site: Site) -> WeightProduct:
        side = math.sqrt(site.limits.elements / (self.shape.groups or 1))
        m, (n, k) = (
            round(draw.scale(2, side / 2)),
            (round_up(round(draw.scale(_GRAIN, 2 * side)), _GRAIN) for _ in "nk"),
        )
        schedule = "auto" if self.backend == "torch" else draw.choice(_SCHEDULES)
        shape = self.shape._replace(m=m, n=n, k=k, sms=draw.budget(site), schedule=schedule, backend=self.backend)
        return WeightProduct(Workload(shape), site.place)


@dataclass(frozen=True)
class ThinKind:
    """A call that asks for nothing, in sizes that a Hopper card gives to the thin kernel."""

    shape: Shape
    """A size of 0 is drawn."""
    family, backend = "thin", "auto"
    variations = _VARIATIONS

    def set_up(self, draw: Draw, site: Site) -> WeightProduct:
        grain, side = _GRAIN if self.shape.b_dtype else 1, math.sqrt(site.limits.elements)
        drawn = {name: round_up(round(draw.scale(side / 4, side)), grain) for name in "mnk"}
        sizes: Any = {name: getattr(self.shape, name) or size for name, size in drawn.items()}
        return WeightProduct(Workload(self.shape._replace(**sizes)), site.place)


def draw_thin_kinds(draw: Draw) -> list[ThinKind]:
    """Each coding beside one row or several, and each side of a 16-bit product as the short one."""
    forms = tuple(index for index, form in enumerate(_FORMS) if not form.keys() & {"groups", "layout"})
    coded = [Shape(0, draw.deal((1, 1, 11)), 0, 0, "bf16", **each, **_FORMS[draw.deal(forms)]) for each in _CODINGS]
    plain = [Shape(0, *sizes, "bf16", bias=True, activation="relu") for sizes in ((0, 1, 0), (0, 0, 3), (3, 5, 0))]
    return [ThinKind(shape) for shape in coded + plain]


def draw_weight_kinds(draw: Draw, site: Site) -> list[WeightKind]:
    """Each coding once. The backends take turns, as each has a mainloop that decodes."""
    forms = draw.sample(_FORMS, len(_FORMS))
    return [
        WeightKind(draw.deal(site.backends), Shape(0, 0, 0, 0, draw.deal(("bf16", "bf16", "fp16")), **coding, **form))
        for coding, form in zip(_CODINGS, forms, strict=True)
    ]


class WeightProduct:
    """A workload in a guarded arena, whose groups change from call to call."""

    def __init__(self, workload: Workload, place: torch.device) -> None:
        self._workload, layouts = workload, {"a": Layout("row", "padded"), "b.values": Layout("row", "padded")}
        slots = {
            name: Slot(spec.shape, spec.dtype, layouts.get(name, Layout()), is_output=name == "out")
            for name, spec in workload.specs.items()
        }
        self.arena = Arena(slots, place)

    def __str__(self) -> str:
        return f"{self._workload}{f', group sizes {list(self._workload.sizes)}' * bool(self._workload.shape.groups)}"

    def fill(self, draw: Draw, generator: torch.Generator) -> None:
        shape, tensors = self._workload.shape, self._workload.named(self.arena.tensors)
        self._workload.fill(tensors, generator)
        if shape.groups and tensors.bounds is not None:
            sizes = draw.shares(draw.randint(0, shape.m), shape.groups, shape.groups)
            self._workload = replace(self._workload, group_sizes=tuple(sizes))
            tensors.bounds.copy_(torch.tensor(self._workload.bounds))

    def run(self) -> Results:
        tensors = self._workload.named(self.arena.tensors)
        self._workload.run(tensors, backend=self._workload.shape.backend)
        return {"out": tensors.out}

    def check(self, results: Results) -> None:
        self._workload.check(self._workload.named(self.arena.before)._replace(out=results["out"]))
