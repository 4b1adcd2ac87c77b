"""The routes of the expert layer, and the records of those that were tuned. Only a group's rank 0 looks at them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from tilewright.distributed.experts.checks import METHODS, Setting
from tilewright.distributed.routes import WHOLE, Route
from tilewright.planning import tuned
from tilewright.runtime import cache
from tilewright.spec.plan import counted
from tilewright.storage import store
from tilewright.storage.record import Record
from tilewright.storage.store import RecordKind


class ExpertRoute(NamedTuple):
    method: str
    pipeline: Route = WHOLE

    @property
    def code(self) -> int:
        """The route as one number above 0, which fits a post's payload."""
        return self.pipeline.code * len(METHODS) + METHODS.index(self.method)

    @staticmethod
    def of_code(code: int) -> ExpertRoute:
        return ExpertRoute(METHODS[code % len(METHODS)], Route.of_code(code // len(METHODS)))

    def __str__(self) -> str:
        return f"{self.method}, {self.pipeline}"


def _parse(value: dict[str, Any]) -> list[ExpertRoute]:
    """The best route of each method that was tried, the chosen one first."""
    routes = [ExpertRoute(each["method"], Route.from_json(each["route"])) for each in value["routes"]]
    if not routes or any(route.method not in METHODS or route.pipeline.is_fused for route in routes):
        raise ValueError("its routes are not those of an expert layer")
    return routes


def _describe(record: Record) -> tuple[str, str]:
    layer, group = record.key["layer"], record.key["group"]
    members = f"{counted(group['ranks'], 'rank')}, {group['backend']} on {counted(group['hosts'], 'host')}"
    return (
        f"moe, up to {record.key['tokens']} tokens, down {layer['the shape of down']} ({members})",
        f"{_parse(record.value)[0]}: {float(record.value['routes'][0]['us']):.1f} us",
    )


EXPERT_ROUTES = RecordKind("experts", _parse, _describe)


def find(setting: Setting, tokens: int, topology: dict[str, Any]) -> ExpertRoute:
    """The route for calls whose busiest rank has so many tokens. `topology` is the group's survey."""
    key = (ExpertRoute, setting, _capacity(tokens), *topology.values(), store.generation)
    if (route := cache.recall(key)) is None:
        recorded = EXPERT_ROUTES.load(_stored_key(setting, tokens, topology)) or ()
        allowed = (route for route in recorded if route.method in setting.methods)
        route = cache.remember(key, next(allowed, _untuned(setting, topology["ranks"])))
    return route


def save(setting: Setting, tokens: int, topology: dict[str, Any], best: Mapping[ExpertRoute, float]) -> bool:
    """Store the best route of each method, the chosen one first. Returns whether later processes will find them."""
    routes = [{"method": r.method, "route": r.pipeline.to_json(), "us": round(us, 1)} for r, us in best.items()]
    return EXPERT_ROUTES.save(_stored_key(setting, tokens, topology), {"routes": routes})


def _untuned(setting: Setting, ranks: int) -> ExpertRoute:
    """The route with no record. With at most k ranks most need each token anyway, and an all-gather spares a wait."""
    preferred = "all_gather" if ranks <= int(setting.call_key.values["k"]) else "all_to_all"
    return ExpertRoute(preferred if preferred in setting.methods else setting.methods[0])


def _capacity(tokens: int) -> int:
    return 1 << max(tokens - 1, 0).bit_length()


def _stored_key(setting: Setting, tokens: int, topology: dict[str, Any]) -> dict[str, Any]:
    layer = {name: value for name, value in setting.call_key.values.items() if name != "method"}
    return {
        "card": tuned.card_key(setting.device),
        "layer": layer | setting.request._asdict(),
        "tokens": _capacity(tokens),
        "group": topology,
    }
