"""All about a call that a timing holds for."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from tilewright.distributed.calls import Setting, keeps_gathered, keeps_preact
from tilewright.distributed.checks import communication_of
from tilewright.ops import programs
from tilewright.planning.work import row_capacity
from tilewright.shapes import Shape
from tilewright.shapes.shape import shape_of
from tilewright.spec.call import Call
from tilewright.spec.plan import Request
from tilewright.spec.problem import MAX_DIMENSION, Device, Epilogue, Exchange, Problem, Storage

_BY_ROWS, _BY_COLUMNS = Storage("row"), Storage("column")


class Subject(NamedTuple):
    """Calls with equal subjects share a record."""

    exchange: Exchange
    """With its shards rounded up, as far as their count of tiles stays the same."""
    place: torch.device
    device: Device
    request: Request
    epilogue: Epilogue
    orders: tuple[Storage, Storage, Storage]
    """Of `a`, `b` and `out`."""
    tf32: bool
    keeps_gathered: bool

    @property
    def is_empty(self) -> bool:
        exchange = self.exchange
        return not (exchange.leads and exchange.rows and exchange.n and exchange.k)

    def shape(self) -> Shape:
        collective, ranks, leads, rows, _, n, k, dtype, out_dtype, _, eight_bit = self.exchange
        problem = Problem(
            rows, n, k, leads, dtype, out_dtype, *self.orders, self.epilogue, self.tf32, eight_bit=eight_bit
        )
        shape = shape_of(problem, self.request)._replace(keeps_gathered=self.keeps_gathered)
        return shape._replace(world_size=ranks, collective=collective, a_align=None, b_align=None, out_align=None)


def subject_of(setting: Setting, call: Call, tracked: str) -> Subject:
    (a, b, bias, c, out, _), form, exchange = call.matrices, setting.form, setting.exchange
    shard = row_capacity(exchange.shard)
    epilogue = Epilogue(
        call.epilogue.alpha != 1,
        None if bias is None else bias.dtype,
        form.activation,
        None if c is None or call.epilogue.beta == 0 else c.dtype,
        form.dtype if keeps_preact(form, tracked) else None,
    )
    return Subject(
        exchange._replace(rows=min(shard * exchange.ranks, MAX_DIMENSION), shard=shard),
        a.device,
        setting.device,
        setting.request,
        epilogue,
        (_order_of(a), _order_of(b), _order_of(out)),
        programs.uses_tf32(a.dtype, setting.device),
        keeps_gathered(form, communication_of(call).return_gathered, tracked),
    )


def _order_of(tensor: Tensor | None) -> Storage:
    return _BY_ROWS if tensor is None or tensor.stride(-1) == 1 else _BY_COLUMNS
