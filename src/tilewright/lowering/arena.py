"""One rank's view of the memory through which fused collectives talk.

Every rank has an arena of the same size, which its peers can write: the entry barrier, an abort word, the rank's local
state, flags, then data.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tilewright.kernels.arguments import ArenaWord, Fault, LocalWord
from tilewright.runtime.devices import synchronize
from tilewright.runtime.launch import TensorList
from tilewright.spec.problem import round_up

DEFAULT_TIMEOUT_S = 600.0
_WORD_BYTES = 8
_DATA_ALIGNMENT = 1024


class Room(NamedTuple):
    """The flags and the bytes of data that an arena holds, or that a call needs."""

    flags: int
    data_bytes: int

    @property
    def data_offset(self) -> int:
        return round_up((ArenaWord.FLAGS + self.flags) * _WORD_BYTES, _DATA_ALIGNMENT)

    @property
    def nbytes(self) -> int:
        return self.data_offset + round_up(self.data_bytes, _DATA_ALIGNMENT)

    def union(self, other: Room) -> Room:
        return Room(max(self.flags, other.flags), max(self.data_bytes, other.data_bytes))


class Arena:
    """One rank's arena. `memories` has `room.nbytes` bytes of each rank, as this process maps them.

    Making it clears this rank's signals, so no peer may launch until every rank has made its own. It must outlive the
    graphs that were captured with it.
    """

    def __init__(self, rank: int, memories: Sequence[Tensor], room: Room) -> None:
        own = memories[rank]
        self.rank, self.ranks, self.room, self.place = rank, len(memories), room, own.device
        self.memories = TensorList((own, *memories[:rank], *memories[rank + 1 :]))
        distances = [memory.data_ptr() - own.data_ptr() for memory in memories]
        with torch.inference_mode(False):
            words = own[: room.data_offset].zero_().view(torch.int64)
            # Memory of its own could land in the pool of a graph that is warming up, which Inductor forbids.
            self.local_state = words[ArenaWord.LOCAL_STATE : ArenaWord.FLAGS]
            self.local_state[LocalWord.DISTANCES :][: self.ranks].copy_(torch.tensor(distances, device="cpu"))
            # On the host, so that reading it waits for nothing.
            self.report = torch.zeros(1, dtype=torch.int64, device="cpu", pin_memory=own.is_cuda)
        self._reported = self.report.numpy()
        self._stream: torch.cuda.Stream | None = None
        self.set_timeout(DEFAULT_TIMEOUT_S)

    def set_timeout(self, seconds: float) -> None:
        """Limit each wait on the device, also in graphs that exist. This call waits for the device."""
        synchronize(self.place)
        self.local_state[LocalWord.TIMEOUT] = min(round(seconds * 1e9), 2**62)
        synchronize(self.place)

    def fault(self) -> str | None:
        """What a kernel that has run found wrong. After a fault, every call on this arena fails."""
        word = int(self._reported[0])
        if not word:
            return None
        kind, culprit, witness = word >> 16, word >> 8 & 0xFF, word & 0xFF
        if kind == Fault.DIFFERS:
            return f"rank {culprit} and rank {witness} made calls that differ in operation, shape or dtype"
        what = "make the call" if kind == Fault.ABSENT else "deliver its data"
        return f"rank {culprit} did not {what} within the timeout of rank {witness}; it is late, or gone"

    def take_turn(self) -> None:
        """Make the current stream wait for that of the last call, as all calls share the arena."""
        if self.place.type != "cuda":
            return
        stream, last = torch.cuda.current_stream(self.place), self._stream
        # A capture can wait only for itself.
        if last is not None and last != stream and _is_capturing(last) == _is_capturing(stream):
            stream.wait_stream(last)
        self._stream = stream


def _is_capturing(stream: torch.cuda.Stream) -> bool:
    with torch.cuda.stream(stream):
        return torch.cuda.is_current_stream_capturing()


def virtual_arenas(ranks: int, room: Room, place: torch.device | str) -> list[Arena]:
    """The arenas of ranks that one process plays on one device."""
    memories = [torch.empty(room.nbytes, dtype=torch.uint8, device=place) for _ in range(ranks)]
    return [Arena(rank, memories, room) for rank in range(ranks)]
