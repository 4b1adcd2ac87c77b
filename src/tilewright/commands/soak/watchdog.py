"""End the process if a call hangs. Nothing less stops a stuck kernel."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator

HOST_PATIENCE_S = 120.0
"""A call may have to compile a dozen kernels."""
DEVICE_PATIENCE_S = 15.0
_POLL_S = 0.05


class Watchdog:
    def __init__(self) -> None:
        self._watched: tuple[float, float, Callable[[], str]] | None = None
        self._dismissed = threading.Event()
        self._thread = threading.Thread(target=self._patrol, daemon=True)

    def __enter__(self) -> Watchdog:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._dismissed.set()
        self._thread.join()

    @contextlib.contextmanager
    def watching(self, describe: Callable[[], str], on_device: bool = False) -> Iterator[None]:
        """Watch a block for a hang. Time spent in an inner watch does not count against an outer one."""
        outer = self._watched
        self._watched = (time.monotonic(), DEVICE_PATIENCE_S if on_device else HOST_PATIENCE_S, describe)
        try:
            yield
        finally:
            self._watched = outer and (time.monotonic(), *outer[1:])

    def _patrol(self) -> None:
        while not self._dismissed.wait(_POLL_S):
            self._exit_if_overdue()

    def _exit_if_overdue(self) -> None:
        """Look once. No local may outlive this, as a description holds tensors, which would count as growth."""
        if watched := self._watched:
            start, patience_s, describe = watched
            if time.monotonic() - start > patience_s:
                sys.stdout.flush()
                print(f"FAILED with a hang of over {patience_s:g} s: {describe()}", file=sys.stderr, flush=True)
                os._exit(1)
