"""In place of the fused kernel and of symmetric memory, so that the host's side of a fused call runs on CPUs."""

import contextlib
import os
import tempfile
from unittest import mock

import torch
import torch.distributed as dist

from tilewright.distributed import arenas
from tilewright.lowering.arena import Room
from tilewright.ops import fused
from tilewright.spec.activations import activate
from tilewright.spec.plan import Tile

TILES = (Tile(128, 256, 64), Tile(128, 128, 64), Tile(64, 128, 64))


class StandIn:
    """A test sets the attributes to make it misbehave."""

    def __init__(self, group, folder):
        self._group, self._folder, self._path = group, folder, None
        self.launches, self.allocations = 0, []
        self.compile_error = self.allocation_error = None
        self.capturing = False
        self.error = 0.0
        """It is added to the result's last element."""
        self.wrong_tiles = (None, *TILES)
        self.last_tile = None
        self.only_queues = False
        """A launch returns before any peer has come, as one on a GPU does."""
        self.maps_itself = False

    def room(self, exchange, device, tile=None):
        return Room(exchange.ranks, exchange.leads * exchange.rows * max(exchange.n, exchange.k) * 4)

    def bind(self, call, arena, sms):
        assert arena.room.union(self.room(call.exchange, None)) == arena.room
        if self.compile_error:
            raise RuntimeError(self.compile_error)
        return lambda: self._launch(call, arena)

    def gathered(self, exchange, arena):
        data = arena.memories[0][arena.room.data_offset :].view(exchange.dtype)
        return data[: exchange.leads * exchange.rows * exchange.k].view(exchange.leads, exchange.rows, exchange.k)

    def allocate(self, nbytes, place):
        if self.allocation_error:
            raise torch.OutOfMemoryError(self.allocation_error)
        self.allocations.append(nbytes)
        descriptor, self._path = tempfile.mkstemp(dir=self._folder)
        os.close(descriptor)
        return torch.from_file(self._path, True, nbytes, dtype=torch.uint8)

    def connect(self, own, group):
        paths = self._everyones(self._path)
        paths = [self._path] * len(paths) if self.maps_itself else paths
        return arenas.SymmetricMapping(
            [torch.from_file(path, True, len(own), dtype=torch.uint8) for path in paths], (own,)
        )

    def _everyones(self, value):
        values = [None] * self._group.size()
        dist.all_gather_object(values, value, self._group)
        return values

    def _launch(self, call, arena):
        self.launches, self.last_tile = self.launches + 1, call.tile
        if self.only_queues:
            return
        exchange, b = call.exchange, call.b.float()
        if exchange.collective == "all_gather":
            total = self.gathered(exchange, arena).copy_(torch.cat(self._everyones(call.a.detach()), 1)).float() @ b
        else:
            partials = self._everyones((call.a.float() @ b).to(exchange.out_dtype))
            total = sum(partial.float() for partial in partials)
        if exchange.collective == "reduce_scatter":
            total = total[:, arena.rank * exchange.shard :][:, : exchange.shard]
        result = activate(call.alpha * total + (0 if call.bias is None else call.bias), call.activation)
        call.out.copy_(result if call.c is None else result + call.beta * call.c)
        call.out[-1:, -1:, -1:] += self.error * (call.tile in self.wrong_tiles)


@contextlib.contextmanager
def standing_in(group, for_kernel=True):
    with tempfile.TemporaryDirectory() as folder:
        stand_in = StandIn(group, folder)
        kernel = {name: getattr(stand_in, name) for name in ("room", "bind", "gathered")}
        kernel["obstacle"] = lambda exchange, device: None
        kernel["usable_tiles"] = lambda exchange, device: list(TILES)
        with (
            mock.patch.multiple(fused, **kernel) if for_kernel else contextlib.nullcontext(),
            mock.patch.multiple(arenas, allocate_symmetric=stand_in.allocate, connect_symmetric=stand_in.connect),
            mock.patch.object(arenas, "is_capturing", lambda place: stand_in.capturing),
        ):
            yield stand_in
            dist.barrier(group)  # a peer may still have to open our files
