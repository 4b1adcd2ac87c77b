"""The calls that a seed stands for. Any one can be made again without those before it."""

from __future__ import annotations

from typing import NamedTuple

import torch

from tilewright.commands.soak.draws import Draw, Site
from tilewright.commands.soak.expert_layers import draw_layer_kinds
from tilewright.commands.soak.product_kinds import draw_product_kinds
from tilewright.commands.soak.quantizing import draw_quantize_kinds
from tilewright.commands.soak.setups import Kind, Setup

CALLS_PER_SETUP = 4
"""The first is planned and bound. The others patch a prepared call, or replay a graph."""
_REPLAYED_SHARE = 0.3


class Scene(NamedTuple):
    """A setup, and its place in the script."""

    number: int
    kind: Kind
    setup: Setup
    is_replayed: bool

    def call_number(self, turn: int) -> int:
        return self.number * CALLS_PER_SETUP + turn


class Script:
    """It goes through all the kinds again and again, each time in a new order."""

    def __init__(self, seed: int, site: Site) -> None:
        self.seed, self.site = seed, site
        draw = Draw(seed, "kinds")
        self.kinds: list[Kind] = [
            *draw_layer_kinds(draw, site),
            *draw_product_kinds(draw, site),
            *draw_quantize_kinds(draw, site),
        ]
        """Those with the most kernels come first."""

    def scene(self, number: int) -> Scene:
        index, variation = self._casting(number)
        kind = self.kinds[index]
        setup = kind.set_up(Draw(self.seed, "setup", index, variation), self.site)
        return Scene(number, kind, setup, Draw(self.seed, "replay", number).maybe(_REPLAYED_SHARE))

    def fill(self, scene: Scene, turn: int) -> None:
        draw = Draw(self.seed, "call", scene.call_number(turn))
        scene.setup.fill(draw, torch.Generator(self.site.place).manual_seed(draw.getrandbits(63)))
        scene.setup.arena.remember()

    def distinct_scenes(self, numbers: range) -> list[list[int]]:
        """For each kind that they use, in the order of `kinds`: one scene for each of its different setups."""
        by_kind: list[dict[int, int]] = [{} for _ in self.kinds]
        for number in numbers:
            index, variation = self._casting(number)
            by_kind[index].setdefault(variation, number)
        return [list(scenes.values()) for scenes in by_kind if scenes]

    def describe(self, scene: Scene, turn: int) -> str:
        number, how = scene.call_number(turn), ", replayed" * (scene.is_replayed and turn > 0)
        rerun = f"tilewright selftest --soak --seed {self.seed} --only {number}"
        return f"call {number} ({scene.kind.family}{how}): {scene.setup}\n  rerun it: {rerun}"

    def _casting(self, number: int) -> tuple[int, int]:
        """A scene's kind, and which of that kind's setups it has."""
        count = len(self.kinds)
        cycle, place = divmod(number, count)
        index = Draw(self.seed, "order", cycle).sample(range(count), count)[place]
        variations = self.kinds[index].variations
        return index, cycle % variations if variations else cycle
