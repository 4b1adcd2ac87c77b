"""The life of a group's arena: one serves every fused call, and all ranks replace it together."""

from __future__ import annotations

import functools
import secrets
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from tilewright.distributed.channel import Channel, by_value
from tilewright.runtime.devices import synchronize
from tilewright.spec.problem import round_up

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

    from tilewright.lowering.arena import Arena, Room

_HEADROOM = 1 / 8
_BYTES_PER_FLAG = 1024
"""An arena has a flag for so much data at least, so that one sized by its bytes alone does not run out of them."""
_LEAST_BYTES = 2**20
_rendezvous_count = 0
"""This process's rendezvous so far. torch counts them across groups, and ranks whose counts differ never meet."""

Result = TypeVar("Result")


class CannotFuse(RuntimeError):
    """A call cannot be fused. All ranks raise it together, and stay in step."""


def together(channel: Channel, topic: str, attempt: Callable[[], Result]) -> Result:
    """Make an attempt on every rank. If it fails on any, all raise `CannotFuse`."""
    failure = None
    try:
        result = attempt()
    except Exception as error:
        failure = error
    reasons = channel.gather(topic, None if failure is None else str(failure) or type(failure).__name__)
    if found := by_value(reasons):
        raise CannotFuse("; ".join(f"{reason} ({ranks})" for reason, ranks in found)) from failure
    return result


def is_capturing(place: torch.device) -> bool:
    if place.type != "cuda":
        return False
    with torch.cuda.device(place):
        return torch.cuda.is_current_stream_capturing()


class Arenas:
    """A group's current arena, and the earlier ones that graphs still use."""

    def __init__(self, channel: Channel) -> None:
        self.current: Arena | None = None
        self._channel = channel
        self._mapping: SymmetricMapping | None = None
        self._is_captured = False
        self._outgrown: list[Arena] = []
        """Those that graphs still use, until a fault."""
        self._kept: list[object] = []
        """Whatever a graph may point into."""

    def in_use(self) -> list[Arena]:
        return [] if self.current is None else [*self._outgrown, self.current]

    def fault(self) -> str | None:
        return next(filter(None, (arena.fault() for arena in self.in_use())), None)

    def note_launch(self) -> None:
        assert self.current is not None
        if not self._is_captured and is_capturing(self.current.place):
            self._is_captured = True
            self._kept.append((self.current, self._mapping))

    def abort(self, peer: int) -> None:
        """End the kernel that a peer has launched in vain, which would otherwise wait out the timeout."""
        from tilewright.kernels.arguments import ArenaWord, Fault

        if self.current is not None and not is_capturing(self.current.place):
            for memory in self.current.memories:
                words = memory[: self.current.room.data_offset].view(torch.int64)
                words[ArenaWord.ABORT].fill_(Fault.DIFFERS << 16 | self._channel.rank << 8 | peer)

    def make_room(self, group: ProcessGroup, place: torch.device, room: Room, warily: bool = False) -> None:
        """Grow the arena if any rank needs more room. Every rank must call it.

        With `warily`, they raise `CannotFuse` rather than risk a hang in torch's rendezvous.
        """
        current = self.current
        fits = current is not None and current.room.union(room) == current.room
        wishes = [wish for wish in self._channel.gather("sizing the arena", None if fits else room) if wish]
        if not wishes:
            return
        if warily and len(set(self._channel.gather("counting the arenas", _rendezvous_count))) > 1:
            raise CannotFuse(
                "some ranks have set up arenas for other groups, after which torch's rendezvous may hang; call "
                "tw.distributed.configure(reserve_bytes=...) on the widest group first"
            )
        flags, data_bytes = map(max, zip(*wishes, strict=True))
        # An arena that has had to grow is likely to again.
        scale = 1 if current is None else 1 + _HEADROOM
        data_bytes = round_up(max(int(data_bytes * scale), _LEAST_BYTES), _LEAST_BYTES)
        grown = room._replace(flags=max(int(flags * scale), data_bytes // _BYTES_PER_FLAG), data_bytes=data_bytes)
        self._build(group, place, grown if current is None else current.room.union(grown))

    def rebuild(self, group: ProcessGroup) -> None:
        """Replace the arena after a fault, as the ranks' counts of calls may differ. Every rank must call it."""
        if (old := self.current) is not None:
            # No peer's kernel can be running, as each rank has synchronised.
            self.current, self._mapping, self._outgrown, self._is_captured = None, None, [], False
            self._build(group, old.place, old.room)

    def _build(self, group: ProcessGroup, place: torch.device, room: Room) -> None:
        from tilewright.lowering.arena import Arena

        global _rendezvous_count
        channel, token = self._channel, secrets.randbits(62)

        def allocate() -> torch.Tensor:
            if is_capturing(place):
                enough = max(room.data_bytes, room.flags * _BYTES_PER_FLAG)
                raise RuntimeError(
                    "the arena must grow, which it cannot during a graph's capture; make the call once before "
                    f"capturing, or call tw.distributed.configure(reserve_bytes={enough})"
                )
            own = allocate_symmetric(room.nbytes, place)
            synchronize(place)  # torch zeroes a new block on the default stream, which ours may overtake
            _first_data_word(own, room).fill_(token)
            synchronize(place)  # the old arena is idle from here on
            return own

        def set_up() -> Arena:
            # torch can pair unrelated blocks without a word.
            if [int(_first_data_word(memory, room)) for memory in mapping.memories] != tokens:
                raise RuntimeError("the symmetric memory that torch mapped is not the peers' own")
            arena = Arena(channel.rank, mapping.memories, room)
            arena.set_timeout(channel.timeout)
            return arena

        with torch.inference_mode(False):
            own = together(channel, "allocating the arena", allocate)
            channel.check(self.fault())
            tokens = channel.gather("marking the arena", token)
            _rendezvous_count += 1
            mapping = together(channel, "mapping the arena", lambda: connect_symmetric(own, group))
            arena = together(channel, "clearing the arena", set_up)
        if self.current is not None and self._is_captured:
            self._outgrown.append(self.current)
        self.current, self._mapping, self._is_captured = arena, mapping, False


def _first_data_word(memory: torch.Tensor, room: Room) -> torch.Tensor:
    return memory[room.data_offset :][:8].view(torch.int64)


class SymmetricMapping(NamedTuple):
    """A block of torch's symmetric memory on every rank. That API is private, so only the functions below use it."""

    memories: list[Tensor]
    """Each rank's bytes. They are valid only while the owners live."""
    owners: tuple[Any, ...]


def allocate_symmetric(nbytes: int, place: torch.device) -> Tensor:
    import torch.distributed._symmetric_memory as symm_mem

    with torch.cuda.device(place):
        if (backend := symm_mem.get_backend(place)) != "CUDA":
            raise RuntimeError(f"torch's symmetric memory has the backend {backend}, and CUDA is needed")
        return symm_mem.empty(nbytes, dtype=torch.uint8, device=place)


def connect_symmetric(own: Tensor, group: ProcessGroup) -> SymmetricMapping:
    """Map the peers' blocks. Every rank must call it, with as many bytes."""
    import torch.distributed._symmetric_memory as symm_mem

    with torch.cuda.device(own.device):
        with torch.cuda.use_mem_pool(_pool_for_tables(own.device)):
            handle = symm_mem.rendezvous(own, group)
        if handle.buffer_ptrs[handle.rank] != own.data_ptr():
            raise RuntimeError("torch mapped a block of symmetric memory that begins before ours")
        memories = [handle.get_buffer(rank, own.shape, torch.uint8, 0) for rank in range(group.size())]
    return SymmetricMapping(memories, (own, handle))


@functools.cache
def _pool_for_tables(place: torch.device) -> torch.cuda.MemPool:
    """A pool for a handle's tables of addresses, which Inductor would refuse in that of a graph that it warms up."""
    with torch.cuda.device(place):
        return torch.cuda.MemPool()
