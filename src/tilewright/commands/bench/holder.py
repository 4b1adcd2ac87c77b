"""Keep some SMs from the contenders, as another stream's kernel would."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from tilewright.runtime.devices import device_of
from tilewright.runtime.launch import Constant
from tilewright.spec.problem import Device

LIMIT_NS = 2_000_000_000
"""After this the kernel ends by itself, so whatever waits for it is only delayed."""


class Holder:
    """A sleeping kernel on `sms` whole SMs."""

    def __init__(self, sms: int) -> None:
        if torch.version.hip:
            raise RuntimeError("the kernel that holds SMs runs only on NVIDIA GPUs")
        # It does not synchronise with the default stream, and its kernel is placed ahead of others.
        self._stream = torch.cuda.Stream(torch.cuda.current_device(), priority=-1)
        self._starts, self._ends, self._release = (_words(count) for count in (sms, sms, 1))
        # Loading a kernel may wait for those that run, so each that `holding` needs is used once before.
        self._start(limit_ns=0)
        self._stop()

    @contextlib.contextmanager
    def holding(self) -> Iterator[None]:
        """Raise unless the SMs were held from the start of the block to the end of its work on the current stream.

        The block must not wait for the whole device, as loading a kernel, freeing memory and capturing a graph do.
        """
        try:
            self._start(LIMIT_NS)
            yield
            left_early = any(self._ends.tolist())
        finally:
            self._stop()
        if left_early:
            raise RuntimeError(
                f"the kernel that holds {len(self._ends)} SMs reached its limit of {LIMIT_NS / 1e9:g} s before the "
                "timed work ended, so the time would not be that beside it"
            )

    def _start(self, limit_ns: int) -> None:
        for words in (self._starts, self._ends, self._release):
            words.zero_()
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            _launch(self._starts, self._ends, self._release, limit_ns)
        while not all(self._starts.tolist()) and not self._stream.query():
            pass

    def _stop(self) -> None:
        self._release.fill_(1)
        torch.cuda.synchronize()


def launch_of(
    starts: torch.Tensor, ends: torch.Tensor, release: torch.Tensor, limit_ns: int, device: Device
) -> tuple[Any, int, int, tuple[Any, ...]]:
    """The kernel, its CTAs, their threads and its arguments."""
    from tilewright.kernels.hold import hold_sms  # imports Triton, which only a GPU run needs

    arguments = (starts, ends, release, limit_ns, Constant(device.shared_bytes // 1024))
    return hold_sms, len(starts), device.warp_size, arguments


def _launch(starts: torch.Tensor, ends: torch.Tensor, release: torch.Tensor, limit_ns: int) -> None:
    from tilewright.runtime import direct  # imports Triton too

    direct.launch(*launch_of(starts, ends, release, limit_ns, device_of(starts.device)), dependent=False)


def _words(count: int) -> torch.Tensor:
    return torch.zeros(count, dtype=torch.int64, device="cuda")
