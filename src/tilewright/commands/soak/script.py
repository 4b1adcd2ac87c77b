"""The calls that a seed stands for, and compiling their kernels ahead. Any call can be made again by itself."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from tilewright.commands.soak.draws import Draw, Kind, Setup, Site
from tilewright.commands.soak.layers import draw_layer_kinds
from tilewright.commands.soak.products import draw_product_kinds
from tilewright.commands.soak.quantizing import draw_quantize_kinds
from tilewright.commands.soak.watchdog import HOST_PATIENCE_S, Watchdog
from tilewright.commands.soak.weights import draw_thin_kinds, draw_weight_kinds
from tilewright.runtime.workers import Pool, report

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
    """The soak's calls for one seed. It goes through all the kinds again and again, each time in a new order."""

    def __init__(self, seed: int, site: Site) -> None:
        self.seed, self.site = seed, site
        draw = Draw(seed, "kinds")
        self.kinds: list[Kind] = [
            *draw_layer_kinds(draw, site),
            *draw_product_kinds(draw, site),
            *draw_quantize_kinds(draw, site),
            *draw_weight_kinds(draw, site),
            *draw_thin_kinds(draw),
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


def rehearse(script: Script, scenes: range) -> list[str]:
    """Have workers make each different call once, unchecked, which fills Triton's cache. Returns their faults.

    Plans would name only the products' kernels. A call also finds those of its gradients, its sort and its passes.
    """
    jobs = [(script, numbers) for numbers in script.distinct_scenes(scenes)]
    with contextlib.closing(Pool()) as pool:
        return [fault for _, fault in pool.run_each(_call_each, jobs, 2 * HOST_PATIENCE_S) if fault]


def _call_each(script: Script, numbers: Sequence[int]) -> None:
    with Watchdog() as watchdog:
        for number in numbers:
            _call(script, number, watchdog)
            report()


def _call(script: Script, number: int, watchdog: Watchdog) -> None:
    scene = script.scene(number)
    script.fill(scene, 0)
    with watchdog.watching(lambda: script.describe(scene, 0)), contextlib.suppress(Exception):
        scene.setup.run()  # if it raises, it will again, where it is reported
    if script.site.place.type == "cuda":
        with watchdog.watching(lambda: script.describe(scene, 0), on_device=True):
            try:
                torch.cuda.synchronize()
            except RuntimeError as error:
                raise RuntimeError(f"{script.describe(scene, 0)}: {error}") from None


class KernelCount:
    """Counts the kernels that this process loads, and those among them that it has to compile itself."""

    def __init__(self) -> None:
        self.used = self.late = 0

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        from triton import knobs  # the command must start without Triton

        earlier, knobs.compilation.listener = knobs.compilation.listener, self._count
        try:
            yield
        finally:
            knobs.compilation.listener = earlier

    def _count(self, *, cache_hit: bool, **_: Any) -> None:
        self.used += 1
        self.late += not cache_hit
