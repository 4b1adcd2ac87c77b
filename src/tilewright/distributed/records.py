"""Records of tuned routes, and their keys. Only a group's rank 0 reads or writes them."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.distributed.calls import Setting, keeps_gathered, keeps_preact
from tilewright.distributed.checks import communication_of
from tilewright.distributed.routes import WHOLE, Choice, Route
from tilewright.ops import programs
from tilewright.planning import tuned
from tilewright.planning.work import row_capacity
from tilewright.shapes import Shape
from tilewright.shapes.fields import from_fields
from tilewright.shapes.shape import shape_of
from tilewright.spec.call import Call
from tilewright.spec.plan import Request, counted
from tilewright.spec.problem import MAX_DIMENSION, Device, EpilogueTypes, Exchange, Problem, Storage
from tilewright.storage import store
from tilewright.storage.record import MALFORMED, Record
from tilewright.storage.store import RecordKind, RecordWarning

_BY_ROWS, _BY_COLUMNS = Storage("row"), Storage("column")


class RouteKey(NamedTuple):
    """All about a call that a timing holds for. Calls with equal keys share a record."""

    exchange: Exchange
    """With its shards rounded up, as far as their count of tiles stays the same."""
    place: torch.device
    device: Device
    request: Request
    epilogue: EpilogueTypes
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


def route_key(setting: Setting, call: Call, tracked: str) -> RouteKey:
    (a, b, bias, c, out, _), form, exchange = call.matrices, setting.form, setting.exchange
    shard = row_capacity(exchange.shard)
    epilogue = EpilogueTypes(
        call.epilogue.alpha != 1,
        None if bias is None else bias.dtype,
        form.activation,
        None if c is None or call.epilogue.beta == 0 else c.dtype,
        form.dtype if keeps_preact(form, tracked) else None,
    )
    return RouteKey(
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


_UNTUNED = Choice(WHOLE, WHOLE)
_MOST_KEYS = 4096
_has_saved = False
"""Whether this process has made a record, even one that the folder refused."""


def _parse(value: dict[str, Any]) -> Choice:
    choice = Choice._make(Route.from_json(value[name]["route"]) for name in Choice._fields)
    if choice.unfused.is_fused:
        raise ValueError("its unfused route is fused")
    return choice


def _describe(record: Record) -> tuple[str, str]:
    group = record.key["group"]
    members = f"{group['backend']} on {counted(group['hosts'], 'host')}, devices {group['devices']}"
    return (
        f"{from_fields(record.key['shape'])} ({members})",
        f"{_parse(record.value).best}: {float(record.value['best']['us']):.1f} us",
    )


ROUTES = RecordKind("route", _parse, _describe)


class GroupRecords:
    """Rank 0's view of the records of one group. It looks for each once, until this process changes any."""

    def __init__(self) -> None:
        self.topologies: dict[torch.device, dict[str, Any]] = {}
        """By this rank's device. A group is surveyed only once there is a record that might be its own."""
        self._found: dict[RouteKey, Choice] = {}
        self._generation, self._may_exist = -1, False

    def may_exist(self) -> bool:
        if self._generation != store.generation:
            self._generation, self._found = store.generation, {}
            self._may_exist = _has_saved or _folder_has_any()
        return self._may_exist

    def find(self, key: RouteKey) -> Choice:
        """The tuned routes of such calls, or the whole route. The group must have been surveyed."""
        choice = self._found.get(key)
        if choice is None:
            if len(self._found) >= _MOST_KEYS:
                self._found.clear()
            choice = self._found[key] = ROUTES.load(self._stored_key(key)) or _UNTUNED
        return choice

    def stop_fusing(self, key: RouteKey, obstacle: str) -> None:
        """Take the unfused route from now on, or every such call would try again. The stored record stays."""
        best, unfused = self.find(key)
        if best.is_fused:
            self._found[key] = Choice(unfused, unfused)
            text = f"{key.shape()} was tuned to run {best}, which cannot run: {obstacle}"
            warnings.warn(f"{text}; this group runs it {unfused} until it is tuned again", RecordWarning, 2)

    def save(self, key: RouteKey, choice: Choice, us: Mapping[Route, float], tried_fused: bool) -> bool:
        """Store a choice. Returns whether later processes will find it."""
        global _has_saved
        if key.is_empty:
            return False
        stored, _has_saved = self._stored_key(key), True
        value = {
            name: {"route": route.to_json(), "us": round(us[route], 1)} for name, route in choice._asdict().items()
        }
        if not tried_fused:  # so this tuning says nothing against an earlier one that did
            with contextlib.suppress(*MALFORMED):
                earlier = store.read(ROUTES.path(stored))
                if not earlier.staleness and _parse(earlier.value).best.is_fused:
                    value["best"] = earlier.value["best"]
        return ROUTES.save(stored, value)

    def _stored_key(self, key: RouteKey) -> dict[str, Any]:
        return {
            "card": tuned.card_key(key.device),
            "shape": key.shape().fields(),
            "group": self.topologies[key.place],
        }


def _folder_has_any() -> bool:
    try:
        return any(store.folder().glob(f"{ROUTES.name}-*.json"))
    except OSError:
        return False
