"""Run one rank's part of a fused collective, on an arena that the caller has set up with its peers."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from tilewright.lowering.arena import Arena, Room
from tilewright.lowering.fused_call import FusedCall, as_bytes, view_of
from tilewright.lowering.operands import weight_parts
from tilewright.ops import requests
from tilewright.ops.auxiliary import passes_for
from tilewright.planning import planner
from tilewright.planning.collectives import collective_layout, obstacle, usable_tiles
from tilewright.runtime import cache
from tilewright.runtime.launch import Buffer
from tilewright.spec.plan import Request, Tile
from tilewright.spec.problem import TMA_ALIGNMENT, Device, Exchange, Gated, round_up

__all__ = ["FusedCall", "bind", "gathered", "obstacle", "room", "usable_tiles"]


def room(exchange: Exchange, device: Device, tile: Tile | None = None) -> Room:
    cut = collective_layout(exchange, device, tile)
    return Room(cut.flags, cut.data_bytes)


def bind(call: FusedCall, arena: Arena, sms: int | None) -> Callable[[], None]:
    """Compile, and return what launches. So no rank's compiler runs while its peers' kernels wait for it."""
    request, usable = Request(sms, backend="hopper"), _usable(call)
    tensors = (usable.a, usable.b, usable.bias, usable.c, usable.out, None, call.scales.a, call.scales.b)
    key = (
        (call.exchange, *map(cache.layout_of, tensors), call.alpha == 1, call.activation, call.tile),
        (arena.rank, arena.room, sms, requests.surroundings(arena.place)),
    )
    program = cache.recall(key) or cache.remember(key, _program(usable, arena, request))
    passes = passes_for(call.out, request)
    buffers = (*tensors, *[None] * (Buffer.ARENA - len(tensors)), arena.memories, arena.local_state, arena.report)

    def launch() -> None:
        for copy, original in ((usable.a, call.a), (usable.b, call.b)):
            if copy is not original:
                passes.copy_into(as_bytes(copy[..., : original.shape[-1]]), as_bytes(original))
        arena.take_turn()
        program(buffers, 0, (call.alpha, call.beta))
        if usable.out is not call.out:
            passes.copy_into(call.out, usable.out[..., : call.out.shape[2]])

    return launch


def gathered(exchange: Exchange, arena: Arena) -> Tensor:
    """All the rows of `a` after an all-gather, until the arena's next call."""
    cut = collective_layout(exchange, requests.device_of(arena.place))
    data = arena.memories[0][arena.room.data_offset :][: cut.scales_offset].view(exchange.dtype)
    return data.view(exchange.leads, exchange.ranks * exchange.shard, -1)[:, : exchange.rows, : exchange.k]


def _program(call: FusedCall, arena: Arena, request: Request) -> Callable[..., None]:
    device, request = requests.settle_on(arena.place, request)
    assert arena.ranks == call.exchange.ranks and arena.room.union(room(call.exchange, device, call.tile)) == arena.room
    # These import Triton.
    from tilewright.lowering.collectives import lower
    from tilewright.runtime.program import Program

    return Program(lower(call, arena, device, planner.budget(device, request)), device, arena.place)


def _usable(call: FusedCall) -> FusedCall:
    """With new memory in place of what TMA cannot address. The plan must not depend on one rank's layouts."""
    a, out = view_of(call.a, Buffer.A), view_of(call.out, Buffer.OUT)
    gated = call.activation if isinstance(call.activation, Gated) else None
    # An all-gather reads the rows as elements of the output, and must not read past the last row's end.
    overreads = call.exchange.collective == "all_gather" and a.cols * call.a.itemsize % call.out.itemsize
    if call.a.numel() and (a.transposed or not a.aligned or overreads):
        call = call._replace(a=_with_aligned_rows(call.a))
    if not all(part.multipliable for part in weight_parts(view_of(call.b.mT[None], Buffer.B), gated)):
        call = call._replace(b=_with_aligned_rows(call.b.mT)[:, : a.cols].mT)
    if call.out.numel() and (out.transposed or not out.storable):
        call = call._replace(out=_with_aligned_rows(call.out))
    return call


def _with_aligned_rows(like: Tensor) -> Tensor:
    width = round_up(like.shape[-1], TMA_ALIGNMENT // like.dtype.itemsize)
    return torch.empty((*like.shape[:-1], width), dtype=like.dtype, device=like.device)
