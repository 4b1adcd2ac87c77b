"""Get a call ready for the fused kernel, on all ranks or on none."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

from tilewright.distributed.arenas import together
from tilewright.distributed.calls import RankCall
from tilewright.distributed.channel import CallKey
from tilewright.distributed.epilogue import finish_preact
from tilewright.distributed.groups import GroupState
from tilewright.distributed.routes import FUSED, Route, fused_with
from tilewright.lowering.fused_call import as_bytes
from tilewright.runtime.devices import has_triton
from tilewright.spec.plan import Tile
from tilewright.spec.problem import Exchange

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

    from tilewright.lowering.arena import Room

_MOST_FAMILIAR = 4096


def routes_for(call: RankCall) -> list[Route]:
    """One for each tile, the cost model's best first. With none, trying `FUSED` gives the reason."""
    if not has_triton():
        return [FUSED]
    from tilewright.ops import fused

    if fused.obstacle(call.exchange, call.device):
        return [FUSED]
    return [fused_with(tile) for tile in fused.usable_tiles(_in_kernel(call), call.device)]


def prepare(
    state: GroupState, group: ProcessGroup, call: RankCall, call_key: CallKey, tile: Tile | None, insists: bool
) -> Callable[[], None]:
    """All ranks return what launches the call, or all raise `CannotFuse`. A record alone does not insist."""
    channel, call_key = state.channel, call_key if tile is None else _with_tile(call_key, tile)
    if call_key.digest not in channel.familiar:
        room = together(channel, "planning a fused call", lambda: _room(state, call, tile))
        state.arenas.make_room(group, call.a.device, room, warily=not insists)
    launch = together(channel, "compiling a fused call", lambda: bind(state, call, tile))
    channel.familiar[call_key.digest] = call_key
    if len(channel.familiar) > _MOST_FAMILIAR:
        del channel.familiar[next(iter(channel.familiar))]
    return launch


def bind(state: GroupState, call: RankCall, tile: Tile | None) -> Callable[[], None]:
    """For a call that the arena has room for. It involves no peer."""
    from tilewright.ops import fused

    _raise_local_obstacle(state, call)
    arena, exchange = state.arenas.current, _in_kernel(call)
    assert arena is not None
    ending = (call.c, call.out, call.alpha, call.beta, call.activation)
    if call.preact is not None:
        ending = (None, call.preact, call.alpha, 1.0, None)
    fused_call = fused.FusedCall(exchange, call.as_operand(call.a), call.b, call.bias, *ending, tile, call.scales)
    launch_kernel = fused.bind(fused_call, arena, call.request.sms)

    def launch() -> None:
        state.arenas.note_launch()
        launch_kernel()
        if call.gathered is not None:
            call.passes.copy_into(call.gathered, as_bytes(fused.gathered(exchange, arena)))
        if call.preact is not None:
            finish_preact(call, call.preact)

    return launch


@functools.lru_cache(maxsize=_MOST_FAMILIAR)
def _with_tile(call_key: CallKey, tile: Tile) -> CallKey:
    """Each tile needs room of its own in the arena."""
    return CallKey(call_key.values | {"the tile": str(tile)})


def _room(state: GroupState, call: RankCall, tile: Tile | None) -> Room:
    if not has_triton():
        raise ValueError("Triton is not installed")
    from tilewright.ops import fused

    if not state.channel.is_local:
        raise ValueError("the ranks are on several hosts, or share no /dev/shm, or it is full")
    if obstacle := fused.obstacle(call.exchange, call.device):
        raise ValueError(obstacle)
    _raise_local_obstacle(state, call)
    return fused.room(_in_kernel(call), call.device, tile)


def _raise_local_obstacle(state: GroupState, call: RankCall) -> None:
    """These may change though the call key does not."""
    if call.request.backend not in ("auto", "hopper"):
        raise ValueError(f"the kernel is the hopper backend's, and the call has backend={call.request.backend!r}")
    arena = state.arenas.current
    if arena is not None and arena.place != call.a.device:
        raise ValueError(
            f"a is on {call.a.device} and the group's arena on {arena.place}; make a group for each device"
        )


def _in_kernel(call: RankCall) -> Exchange:
    """The kernel has one output, so it stops short of an activation whose argument is kept."""
    return call.exchange if call.preact is None else call.exchange._replace(gated=False)
