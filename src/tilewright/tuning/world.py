"""The ranks that torchrun starts for a command, and how they stay in step when one fails."""

from __future__ import annotations

import contextlib
import datetime
import faulthandler
import gc
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from tilewright.distributed.channel import by_value
from tilewright.runtime.workers import one_line

SHARING_VARIABLE = "TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"
_COLLECTIVE_TIMEOUT_S = 90.0
_AGREEMENT_TIMEOUTS = 3
"""A rank that has failed waits so many, so that it hears from the peers whom it left in a collective."""
_WATCHDOG_TIMEOUTS = 7

T = TypeVar("T")


class Seat(NamedTuple):
    """Where torchrun has put this process."""

    rank: int
    ranks: int
    place: torch.device
    shares_gpu: bool = False
    is_local: bool = True
    """Whether all ranks are on this host."""
    leads_host: bool = True

    @property
    def on_gpu(self) -> bool:
        return self.place.type == "cuda"

    @property
    def backend(self) -> str:
        return "nccl" if self.on_gpu and not self.shares_gpu else "gloo"

    @property
    def has_link(self) -> bool:
        return self.backend == "nccl" and self.ranks > 1

    @property
    def caveat(self) -> str | None:
        if self.ranks == 1:
            return "This is a world of one, so nothing travels. Start it with torchrun --nproc-per-node GPUS."
        if self.shares_gpu:
            return "The ranks take turns on one GPU, so the checks count and the timings mean nothing."
        return None if self.on_gpu else "These are CPUs, so the checks count and the timings say nothing of GPUs."


def find_seat() -> Seat:
    """Read this process's rank and device from torchrun. Raises ValueError if there are GPUs, but too few."""
    rank, ranks = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
    local_rank, local_ranks = int(os.environ.get("LOCAL_RANK", "0")), int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    shares_gpu = 0 < gpus < local_ranks
    if shares_gpu and os.environ.get(SHARING_VARIABLE) != "1":
        raise ValueError(
            f"{local_ranks} ranks need a GPU each, and torch finds {gpus}; start fewer, set {SHARING_VARIABLE}=1 to "
            "check results on one GPU, or set CUDA_VISIBLE_DEVICES= to run on CPUs"
        )
    place = torch.device("cuda", 0 if shares_gpu else local_rank) if gpus else torch.device("cpu")
    return Seat(rank, ranks, place, shares_gpu, local_ranks == ranks, local_rank == 0)


class Failure(RuntimeError):
    """Something raised on some rank, and so this is raised on all."""


class World:
    """All ranks. They agree over a gloo group of their own, which works whatever has become of the GPUs."""

    def __init__(self, seat: Seat, timeout_s: float) -> None:
        self.seat, self._watchdog_s = seat, _WATCHDOG_TIMEOUTS * timeout_s
        patience = datetime.timedelta(seconds=_AGREEMENT_TIMEOUTS * timeout_s)
        self._hosts = dist.new_group(backend="gloo", timeout=patience) if seat.ranks > 1 else None

    def gather(self, value: T) -> list[T]:
        if self.seat.on_gpu and sys.__stderr__:
            # torch's symmetric-memory kernels wait with no timeout. This prints the stack and exits with 1.
            faulthandler.dump_traceback_later(self._watchdog_s, exit=True, file=sys.__stderr__)
        values: list[Any] = [value] * self.seat.ranks
        if self._hosts is not None:
            dist.all_gather_object(values, value, self._hosts)
        return values

    def rest(self) -> None:
        """Stop the watchdog until the next `gather`, however long that is in coming."""
        if self.seat.on_gpu:
            faulthandler.cancel_dump_traceback_later()

    def leave(self) -> None:
        self._hosts = None

    def pool(self, text: str | None) -> str | None:
        """What any rank has to say, with who says it."""
        found = by_value(self.gather(text))
        if len(found) > 2:  # they differ only in their numbers
            return f"{found[0][0]} ({found[0][1]}, and others)"
        return "; ".join(f"{each} ({ranks})" for each, ranks in found) or None

    def together(self, action: Callable[[], T]) -> T:
        """Run `action`, and wait for the device. If it raises on any rank, all raise `Failure`."""
        own = None
        try:
            result = action()
            if self.seat.on_gpu:
                torch.cuda.synchronize()
        except Exception as error:
            own = one_line(error)
        if reason := self.pool(own):
            raise Failure(reason)
        return result


@contextlib.contextmanager
def joined(seat: Seat, longest_wait_s: float = 0.0) -> Iterator[World]:
    """Join the default group for a block. `longest_wait_s` is the timeout of any group that the caller makes."""
    timeout_s = max(longest_wait_s, _COLLECTIVE_TIMEOUT_S)
    if seat.on_gpu:
        torch.cuda.set_device(seat.place)
    store = dist.HashStore() if seat.ranks == 1 else None
    timeout = datetime.timedelta(seconds=timeout_s)
    dist.init_process_group(seat.backend, timeout=timeout, world_size=seat.ranks, rank=seat.rank, store=store)
    world = World(seat, timeout_s)
    try:
        yield world
    finally:
        world.leave()
        dist.destroy_process_group()
        gc.collect()  # a gloo thread that outlives the interpreter aborts the process
        world.rest()
