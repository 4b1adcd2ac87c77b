"""Disjoint sets of SMs, each with a stream."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

import torch

from tilewright.runtime import green_contexts

_lock = threading.Lock()
_taken: set[tuple[int, int]] = set()
"""The device and the number of each granule that an open partition has."""


class _Entered(threading.local):
    def __init__(self) -> None:
        self.stack: list[tuple[Partition, Any]] = []


_entered = _Entered()
ever_made = False
"""Whether any thread has made a partition. Until then a layer need not ask whether it is in one."""


def is_inside_block() -> bool:
    """Whether this thread is inside `with partition:`."""
    return bool(_entered.stack)


class Partition:
    """Some SMs that no other open partition has. `partition_sms` makes them.

    Every kernel on `stream`, of any library, runs on these SMs only. `with partition:` makes the stream current, and
    like `torch.cuda.stream` does not wait for any other.
    """

    def __init__(self, index: int, numbers: tuple[int, ...]) -> None:
        global ever_made
        ever_made = True
        self._sms = sum(green_contexts.granules(index)[number].sms for number in numbers)
        self._stream = torch.cuda.ExternalStream(_stream_of(index, numbers), index)
        held = {(index, number) for number in numbers}
        _taken.update(held)
        # Whoever keeps only the stream keeps the SMs.
        self._release = weakref.finalize(self._stream, _taken.difference_update, held)

    @property
    def sms(self) -> int:
        """The count of SMs that were granted, which may be more than were asked for."""
        return self._sms

    @property
    def stream(self) -> torch.cuda.Stream:
        if not self._release.alive:
            raise ValueError(f"{self!r} has no stream; make a new partition with tw.partition_sms")
        return self._stream

    def close(self) -> None:
        """Wait for the stream's work, and free the SMs for later partitions. Closing twice does nothing."""
        if self._release.alive:
            self._stream.synchronize()
            self._release()

    def __enter__(self) -> Partition:
        current = torch.cuda.stream(self.stream)
        current.__enter__()
        _entered.stack.append((self, current))
        return self

    def __exit__(self, *exception: Any) -> None:
        _entered.stack.pop()[1].__exit__(*exception)

    def __repr__(self) -> str:
        return f"<{'closed ' * (not self._release.alive)}Partition of {self._sms} SMs on {self._stream.device}>"


def partition_sms(counts: Sequence[int | None], device: torch.device | str | int | None = None) -> list[Partition]:
    """Set aside disjoint sets of SMs, through CUDA's green contexts. Calls on their streams size themselves to them.

    Args:
        counts: The SMs of each partition, which are rounded up to the card's granularity. One may be None, to take
            all that no open partition has.
        device: A CUDA device; by default the current one.

    Raises:
        TypeError, ValueError: For a wrong argument, or if too few SMs are free. Nothing is then set aside.
        RuntimeError: If the machine has no green contexts.
    """
    _check_counts(counts)
    index = ready_gpu(device, "partition_sms")
    with _lock:
        sizes = [granule.sms for granule in green_contexts.granules(index)]
        shares = _share_out(counts, sizes, [number for number in range(len(sizes)) if (index, number) not in _taken])
        for numbers in shares:  # so that none is set aside if the driver refuses one
            _stream_of(index, numbers)
        return [Partition(index, numbers) for numbers in shares]


def split_whole_card(counts: Sequence[int | None], index: int) -> list[torch.cuda.Stream]:
    """The streams that `partition_sms` would give if no partition were open. It sets nothing aside."""
    with _lock:
        sizes = [granule.sms for granule in green_contexts.granules(index)]
        shares = _share_out(counts, sizes, list(range(len(sizes))))
        return [torch.cuda.ExternalStream(_stream_of(index, numbers), index) for numbers in shares]


def ready_gpu(device: Any, purpose: str) -> int:
    """The index of a device, on which green contexts can now be made."""
    if obstacle := green_contexts.obstacle():
        raise RuntimeError(f"{purpose} needs CUDA's green contexts, but {obstacle}. sms= works without them")
    index = _index_of(device)
    torch.cuda.synchronize(index)  # a green context is part of the device's own, which this creates
    return index


@functools.cache
def probe_of(place: torch.device) -> Callable[[], int | None]:
    """A function that counts the SMs to which the device's current stream is confined, or gives None if it is not.

    It runs on every call, as the driver reuses the handles of streams. So it looks nothing up that it can keep.
    """
    query = green_contexts.context_query() if place.type == "cuda" else None
    if query is None:
        return lambda: None
    index, current_stream = place.index, torch._C._cuda_getCurrentRawStream

    def probe() -> int | None:
        stream = current_stream(index)
        if _entered.stack and stream != (partition := _entered.stack[-1][0]).stream.cuda_stream:
            raise ValueError(
                f"the call is inside `with partition:` for {partition!r}, but would run on another stream, of "
                f"{place}; keep to partition.stream, and capture with torch.cuda.graph(g, stream=partition.stream)"
            )
        # It fails for the default stream of a thread that has no context yet, which is not a green one.
        failed, context = query(stream)
        # The driver takes stream 0 for that of the current device.
        if failed or not int(context) or not (stream or torch._C._cuda_getDevice() == index):
            return None
        return green_contexts.sms_of(context)

    return probe


@functools.cache
def _stream_of(index: int, numbers: tuple[int, ...]) -> int:
    """The stream of these granules, which serves every partition of the same SMs and is never destroyed.

    Destroying it would leave torch's allocator, autograd's nodes and CUDA graphs with a dangling handle.
    """
    return green_contexts.create_stream(index, [green_contexts.granules(index)[number] for number in numbers])


def _share_out(counts: Sequence[int | None], sizes: list[int], free: list[int]) -> list[tuple[int, ...]]:
    """The granules of each partition. The last may be of another size, and goes where it wastes the least."""
    takers = [*reversed(range(len(counts))), *[None] * (None not in counts)]
    fitting = [shares for taker in takers if (shares := _fill(counts, sizes, free[:-1], {taker: free[-1:]}))]
    if not fitting:
        available = sum(sizes[number] for number in free)
        last = f", but for one group of {sizes[-1]}" if sizes[-1] != sizes[0] else ""
        raise ValueError(
            f"counts={list(counts)} asks for too much: {available} of the card's {sum(sizes)} SMs are available, "
            f"with a granularity of {sizes[0]}{last}, to which each count is rounded up; ask for fewer"
            + ", or close a partition"
            * (len(free) < len(sizes))
        )

    def granted(shares: list[tuple[int, ...]]) -> int:
        return sum(sizes[number] for count, share in zip(counts, shares, strict=True) if count for number in share)

    return min(fitting, key=granted)


def _fill(
    counts: Sequence[int | None], sizes: list[int], free: list[int], given: dict[int | None, list[int]]
) -> list[tuple[int, ...]] | None:
    """Top up each share in turn, the one that takes the rest last. None if the granules run out."""
    left, shares = iter(free), {}
    for place, count in sorted(enumerate(counts), key=lambda entry: entry[1] is None):
        share = given.get(place, [])
        while count is None or sum(sizes[number] for number in share) < count:
            if (number := next(left, None)) is None:
                break
            share = [*share, number]
        if sum(sizes[number] for number in share) < (count or 1):
            return None
        shares[place] = tuple(sorted(share))
    return [shares[place] for place in range(len(counts))]


def _check_counts(counts: Any) -> None:
    if not isinstance(counts, (list, tuple)):
        raise TypeError(f"counts={counts!r} is not a list; pass one count for each partition, such as [64, None]")
    for place, count in enumerate(counts):
        if count is not None and (isinstance(count, bool) or not isinstance(count, Integral)):
            raise TypeError(f"counts[{place}]={count!r} is not an integer; pass a count of SMs, or None for the rest")
        if count is not None and int(count) < 1:
            raise ValueError(f"counts[{place}]={count} is not positive; pass a count of SMs, or None for the rest")
    if not counts or counts.count(None) > 1:
        raise ValueError(f"counts={list(counts)} needs at least one entry, and at most one None, such as [64, None]")


def _index_of(device: Any) -> int:
    try:
        place = torch.device("cuda" if device is None else f"cuda:{device}" if type(device) is int else device)
    except (RuntimeError, TypeError):
        place = None
    if place is None or place.type != "cuda" or (place.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device={device!r} is not one of the {torch.cuda.device_count()} GPUs; pass one, as 'cuda:0'")
    return torch.cuda.current_device() if place.index is None else place.index
