"""Compile ahead what only a call compiles: peers and whole layers. Workers' calls fill the caches on disk."""

from __future__ import annotations

import contextlib
import random
import time
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from tilewright.commands.bench.candidates import Candidate
from tilewright.commands.bench.moe import Layer, MoeCase
from tilewright.commands.bench.peers import Peer, load_glue
from tilewright.runtime.workers import Pool
from tilewright.storage import store

_TIMEOUT_S = 300.0
_TRIES, _PAUSE_S = 40, 0.5


def rehearse(candidates: Iterable[Candidate]) -> None:
    """Call each peer and layer once, in workers that each open the GPU. What fails here fails again in the race."""
    jobs: dict[object, tuple[Path | Layer, Any]] = {}
    for each in candidates:
        # The routing is on the device, so it picks no kernel.
        case = replace(each.case, skewed=False) if isinstance(each.case, MoeCase) else each.case
        if isinstance(each, Peer):
            jobs[each.glue, case] = each.glue, case
        elif isinstance(each, Layer):
            jobs[each.name, case] = each, case
    # Neighbours share kernels, which workers would compile side by side.
    shuffled = random.Random(0).sample(list(jobs.values()), len(jobs))
    with contextlib.closing(Pool()) as pool:
        for _ in pool.run_each(_call_when_there_is_room, shuffled, _TIMEOUT_S):
            pass


def _call_when_there_is_room(runner: Path | Layer, case: Any) -> None:
    """The workers' layers may not all fit on the GPU at once."""
    for _ in range(_TRIES):
        is_done = False
        with contextlib.suppress(torch.OutOfMemoryError), store.ignored():
            _call(runner, case)
            is_done = True
        torch.cuda.empty_cache()
        if is_done:
            return
        time.sleep(_PAUSE_S)


def _call(runner: Path | Layer, case: Any) -> None:
    if isinstance(runner, Layer):
        runner(case.operands("cuda"))
    else:
        for prepare in load_glue(runner).contenders(case).values():
            prepare(case.operands("cuda")).run()
    torch.cuda.synchronize()
