"""Compile a script's kernels ahead on all cores, and count any that are compiled later."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from tilewright.commands.soak.script import Script
from tilewright.commands.soak.watchdog import HOST_PATIENCE_S, Watchdog
from tilewright.runtime.workers import Pool


def rehearse(script: Script, scenes: range) -> list[str]:
    """Have workers make each different call once, unchecked, which fills Triton's cache. Returns their faults.

    Plans would name only the products' kernels. A call also finds those of its gradients, its sort and its passes.
    """
    jobs = [(script, numbers) for numbers in script.distinct_scenes(scenes)]
    with contextlib.closing(Pool()) as pool:
        return [fault for _, fault in pool.run_each(_call_each, jobs, 2 * HOST_PATIENCE_S) if fault]


def _call_each(script: Script, numbers: Sequence[int]) -> Iterator[None]:
    with Watchdog() as watchdog:
        for number in numbers:
            _call(script, number, watchdog)
            yield None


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
    """Those that this process loads, and those among them that it has to compile itself."""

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
