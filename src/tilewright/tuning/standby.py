"""The referee of `tw.tune`. Its worker takes seconds to start, so it waits a while for the next call."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator

import torch

from tilewright.tuning.referee import Referee

IDLE_S = 30.0
"""Not for longer, as it holds GPU memory."""


class _Standby:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.referee: Referee | None = None
        self.timer: threading.Timer | None = None


_by_process: dict[int, _Standby] = {}
"""A forked child must not use its parent's worker."""


@contextlib.contextmanager
def referee_for(place: torch.device) -> Iterator[Referee]:
    """One thread at a time, as two would spoil each other's timings."""
    standby = _by_process.setdefault(os.getpid(), _Standby())
    with standby.lock:
        if standby.timer is not None:
            standby.timer.cancel()
        if standby.referee is None or standby.referee.place != place:
            dismiss()
            standby.referee = Referee(place)
        if place.type == "cuda":
            torch.cuda.synchronize(place)  # the caller's own work would be timed too
        try:
            yield standby.referee
            standby.referee.release_memory()
        finally:
            standby.timer = threading.Timer(IDLE_S, dismiss)
            standby.timer.daemon = True
            standby.timer.start()


def dismiss() -> None:
    standby = _by_process.setdefault(os.getpid(), _Standby())
    with standby.lock:
        if standby.referee is not None:
            standby.referee.close()
        standby.referee = None
