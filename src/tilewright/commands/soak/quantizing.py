"""Calls of `tw.quantize`, which must give the bits of its definition in torch's operations."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

import tilewright as tw
from tilewright.commands.bench.fp8 import SCALINGS
from tilewright.commands.soak.arena import Arena, Layout, Slot, bits
from tilewright.commands.soak.draws import ALIGNED, ODD, Draw, Results, Site, with_grain
from tilewright.lowering import torch_quantize
from tilewright.spec.problem import INPUT_DTYPES, Scaling, dtype_name

_LAYOUTS = (Layout(), Layout("row", "padded"), Layout("row", "shifted"), Layout("column"))


@dataclass(frozen=True)
class QuantizeKind:
    backend: str
    scaling: Scaling
    source: torch.dtype
    target: torch.dtype
    layout: Layout
    width: int
    """It selects the kernel."""
    grain: int
    """Of the rows."""
    family = "quantize"
    variations = None

    def set_up(self, draw: Draw, site: Site) -> Quantizing:
        rows = with_grain(draw.scale(2, site.limits.elements / self.width), self.grain)
        return Quantizing(self, rows, draw.budget(site), site.place)


def draw_quantize_kinds(draw: Draw, site: Site) -> list[QuantizeKind]:
    fp8 = (torch.float8_e4m3fn, torch.float8_e5m2) * (site.card.has_fp8 or site.backends == ("torch",))
    kinds = []
    for scaling, argument in SCALINGS.items():
        if targets := fp8 + (torch.int8,) * isinstance(argument, str):
            grain = draw.choice((ALIGNED, ODD))
            width = with_grain(draw.scale(16, 2 * math.sqrt(site.limits.elements)), grain)
            dtypes = draw.deal(tuple(INPUT_DTYPES)), draw.deal(targets)
            kinds.append(QuantizeKind(site.backends[0], scaling, *dtypes, draw.deal(_LAYOUTS), width, grain))
    return kinds


class Quantizing:
    def __init__(self, kind: QuantizeKind, rows: int, sms: int | None, place: torch.device) -> None:
        self._kind, self._rows, self._sms = kind, rows, sms
        self.arena = Arena({"x": Slot((rows, kind.width), kind.source, kind.layout)}, place)

    def __str__(self) -> str:
        kind = self._kind
        dtypes = f"{dtype_name(kind.source)} in {kind.layout} to {dtype_name(kind.target)}"
        return f"{self._rows}x{kind.width}; {dtypes}, scaled by {kind.scaling}; {kind.backend}, sms={self._sms}"

    def fill(self, draw: Draw, generator: torch.Generator) -> None:
        self.arena.tensors["x"].normal_(std=draw.scale(0.01, 100), generator=generator)

    def run(self) -> Results:
        kind, x = self._kind, self.arena.tensors["x"]
        values, scale = tw.quantize(x, SCALINGS[kind.scaling], kind.target, sms=self._sms, backend=kind.backend)
        return {"values": values, "scale": scale}

    def check(self, results: Results) -> None:
        expected = torch_quantize.quantize(self.arena.before["x"], self._kind.scaling, self._kind.target)
        for (name, found), wanted in zip(results.items(), expected, strict=True):
            if not torch.equal(bits(found), bits(wanted)):
                position = (bits(found) != bits(wanted)).nonzero()[0].tolist()
                raise AssertionError(f"in {name}, element {position} does not have the bits that torch gives")
