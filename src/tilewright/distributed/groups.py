"""What we keep for each process group, and the functions that set it up and look at it."""

from __future__ import annotations

import contextlib
import datetime
import hashlib
import math
import socket
import weakref
from collections.abc import Iterator
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from tilewright.distributed.arenas import Arenas, CannotFuse
from tilewright.distributed.channel import Channel, OutOfStep, Stranded, name_ranks
from tilewright.distributed.records import GroupRecords
from tilewright.distributed.routes import Route
from tilewright.runtime.devices import device_of, synchronize

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_FALLBACK_TIMEOUT_S = 600.0


class GroupState:
    """What we keep for one process group. It holds no reference to the group, and ends with it."""

    def __init__(self, group: ProcessGroup) -> None:
        if dist.get_backend(group) == "fake":
            raise ValueError("group has torch's fake backend, with no peers to agree with; use gloo or nccl")
        store = dist.distributed_c10d._get_process_group_store(group)
        self.channel = Channel(store, group.rank(), group.size(), _timeout_of(group))
        self.arenas = Arenas(self.channel)
        self.records = GroupRecords()
        self.forced: Route | None = None
        self.last_route: Route | None = None
        self.has_missed_a_collective = False
        """Its peers may have queued one of the group's own, which would pair with this rank's next."""

    def raise_any_fault(self) -> None:
        """Raise if a kernel has reported a fault, without waiting for the GPU."""
        if self.arenas.current is not None and (fault := self.arenas.fault()):
            self.channel.check(fault)

    def refuse(self, error: Exception) -> None:
        """Tell the peers why this rank cannot make its call. The caller then raises its own error."""
        with contextlib.suppress(RuntimeError), self.in_step():
            self.channel.refuse(error)

    @contextlib.contextmanager
    def refusing(self) -> Iterator[None]:
        """A block of this rank's own work, whose error the peers are told. A warning may be such an error."""
        try:
            yield
        except Exception as error:
            self.refuse(error)
            raise

    @contextlib.contextmanager
    def in_step(self) -> Iterator[None]:
        """Guard a block that posts, so that no peer is left waiting if this rank drops out of it."""
        try:
            yield
        except Stranded as error:
            self.arenas.abort(error.peer)
            raise
        except KeyboardInterrupt:  # its post may stand, though it makes no call
            self.channel.break_off(f"rank {self.channel.rank} was interrupted", within_step=True)
            raise


_states: weakref.WeakKeyDictionary[ProcessGroup, GroupState] = weakref.WeakKeyDictionary()


def state_of(group: ProcessGroup) -> GroupState:
    return _states.get(group) or _states.setdefault(group, GroupState(group))


def check_group(group: ProcessGroup | None) -> ProcessGroup:
    if group is None:
        if not dist.is_available() or not dist.is_initialized():
            raise ValueError("group=None means the default group, and there is none; call dist.init_process_group")
        return dist.distributed_c10d._get_default_group()
    if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError("group does not have this process as a member; make the call on its members only")
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group={group!r} is not a process group; pass one, such as mesh.get_group(), or None")
    return group


def configure(
    group: ProcessGroup | None = None, *, timeout: float | datetime.timedelta | None = None, reserve_bytes: int = 0
) -> None:
    """Set a group up, or make it usable again after a fault. Every rank must call it, and it waits for the GPU.

    Tuning records are kept. Graphs that were captured before a fault must be captured again.

    Args:
        group: By default, the default group.
        timeout: How many seconds this rank waits for a peer, on the host and in a fused kernel. It starts as the
            group's own timeout, and None leaves it as it is.
        reserve_bytes: Make the arena of fused calls at least this large now, on the current GPU. It cannot grow while
            a graph is captured. With no GPU there is no arena, and nothing is reserved.

    Raises:
        RuntimeError: If a peer does not call it within the group's own timeout, a rank has failed within an unfused
            call, or the memory cannot be reserved.
    """
    group = check_group(group)
    seconds = _check_timeout(timeout)
    if isinstance(reserve_bytes, bool) or not isinstance(reserve_bytes, Integral):
        raise TypeError(f"reserve_bytes={reserve_bytes!r} is not an integer; pass a count of bytes")
    if reserve_bytes < 0:
        raise ValueError(f"reserve_bytes={reserve_bytes} is negative; pass a count of bytes, or 0 for none")
    state = state_of(group)
    channel, arenas = state.channel, state.arenas
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("tw.distributed.configure waits for the GPU; call it before the graph's capture begins")

    channel.timeout = seconds or channel.timeout
    for arena in arenas.in_use():
        arena.set_timeout(channel.timeout)
    with contextlib.suppress(OutOfStep):
        channel.check(arenas.fault())
    has_failed = channel.failure is not None
    # A peer that was late for a call is late for this too.
    own_timeout, channel.timeout = channel.timeout, max(channel.timeout, _timeout_of(group))
    try:
        channel.open()
    finally:
        channel.timeout = own_timeout
    own = (has_failed, state.has_missed_a_collective, int(reserve_bytes))
    failures, misses, wishes = zip(*channel.gather("configure", own), strict=True)
    if any(misses):
        channel.break_off(
            f"{name_ranks(rank for rank, missed in enumerate(misses) if missed)} failed within an unfused call, so the "
            "group's own collectives may be out of step for good; destroy the group and make a new one"
        )
        raise OutOfStep(channel.failure)
    try:
        if any(failures):
            arenas.rebuild(group)
        if max(wishes):
            _reserve(state, group, max(wishes))
    except CannotFuse as error:
        raise RuntimeError(f"the arena cannot be set up: {error}") from error


def check(group: ProcessGroup | None = None) -> None:
    """Wait for this rank's GPU, and raise if a call on the group has failed. The other ranks need not call it.

    A fused kernel that meets a fault fills its output with NaN, and the next call raises. The replay of a graph is no
    call, so use this after it.

    Raises:
        RuntimeError: It names the rank at fault. `configure` makes the group usable again.
    """
    state = state_of(check_group(group))
    if state.arenas.current is not None:
        synchronize(state.arenas.current.place)
    state.channel.check(state.arenas.fault())


def _reserve(state: GroupState, group: ProcessGroup, nbytes: int) -> None:
    place = None if state.arenas.current is None else state.arenas.current.place
    if place is None and torch.cuda.is_available():
        place = torch.device("cuda", torch.cuda.current_device())
    # Where no call can be fused, none needs an arena.
    if all(state.channel.gather("reserving", place is not None and state.channel.is_local and group.size() > 1)):
        from tilewright.lowering.arena import Room

        assert place is not None
        state.arenas.make_room(group, place, Room(0, nbytes))


def _check_timeout(timeout: object) -> float | None:
    if timeout is None:
        return None
    seconds = timeout.total_seconds() if isinstance(timeout, datetime.timedelta) else timeout
    if isinstance(seconds, bool) or not isinstance(seconds, Real):
        raise TypeError(f"timeout={timeout!r} is not a duration; pass seconds, or a datetime.timedelta")
    if not 0 < float(seconds) < math.inf:
        raise ValueError(f"timeout={timeout!r} is not positive and finite; pass seconds, or None to leave it as it is")
    return float(seconds)


def _timeout_of(group: ProcessGroup) -> float:
    try:
        return group._get_backend(group._device_types[0]).options._timeout.total_seconds()
    except (AttributeError, IndexError, RuntimeError):  # not every backend has options
        return _FALLBACK_TIMEOUT_S


def survey(channel: Channel, group: ProcessGroup, place: torch.device) -> dict[str, Any]:
    """Describe what the group is made of, in a way that holds when its job is run again. Every rank must call it.

    Hosts are only counted, as a container has a new name at each start.
    """
    own = (socket.gethostname(), _identity_of(place), device_of(place).name)
    hosts, identities, names = zip(*channel.gather("describing the group", own), strict=True)
    # Ranks that can fuse are known by the very GPUs, since the check and the timing were of the links between those.
    devices = identities if channel.is_local else names  # a channel knows that only after its first step
    return {
        "ranks": channel.ranks,
        "backend": _backend_for(group, place),
        "hosts": len(set(hosts)),
        "devices": hashlib.sha256(" ".join(sorted(devices)).encode()).hexdigest()[:16],
    }


def _identity_of(place: torch.device) -> str:
    return str(torch.cuda.get_device_properties(place).uuid) if place.type == "cuda" else place.type


def _backend_for(group: ProcessGroup, place: torch.device) -> str:
    """The group's backend for this device. It may have one for each type, as in `cpu:gloo,cuda:nccl`."""
    backends = dict(each.partition(":")[::2] for each in dist.get_backend_config(group).split(","))
    return backends.get(place.type) or str(dist.get_backend(group))
