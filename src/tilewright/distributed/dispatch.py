"""Run a call on real tensors, by a route that all ranks have agreed on."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from tilewright.distributed import fusing, unfused
from tilewright.distributed.arenas import CannotFuse
from tilewright.distributed.calls import Call, Results, Setting, call_of, new_results, setting_of
from tilewright.distributed.checks import Asked, Tensors
from tilewright.distributed.groups import GroupState, state_of
from tilewright.distributed.routes import FUSED, WHOLE, Record, Route
from tilewright.distributed.terms import Terms

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_MOST_FAMILIAR = 4096


class Prepared(NamedTuple):
    call: Call
    terms: Terms
    results: Results
    writes_out: bool


def run(group: ProcessGroup, tensors: Tensors, asked: Asked, tracked: str = "") -> Results:
    state = state_of(group)
    state.raise_any_fault()
    try:
        setting = setting_of(tensors, asked, tracked, state.channel.rank, state.channel.ranks)
        stays_whole = asked.method != "fused" and not state.records and state.forced is None
        prepared = None if setting.is_bare and stays_whole else _prepare(tensors, asked, tracked, setting)
    except Exception as error:
        state.refuse(error)
        raise
    if prepared is None:
        with state.in_step():
            state.channel.agree(setting.terms, WHOLE.vote)  # one such vote settles it
        return _as_agreed(state, WHOLE, unfused.run_bare, tensors, asked, setting, group)
    call, terms, results, writes_out = prepared
    try:
        take(state, group, call, terms, preferred_route(state, call, asked.method), insists=asked.method == "fused")
    except CannotFuse as error:
        raise RuntimeError(f"method='fused' cannot run: {error}; method='auto' would run it unfused") from error
    if not writes_out:
        call.passes.copy_into(results.out, call.out.view(results.out.shape))
    return results


def prepare(state: GroupState, tensors: Tensors, asked: Asked, tracked: str) -> Prepared:
    """All that can go wrong on one rank alone, and involves no peer."""
    return _prepare(
        tensors, asked, tracked, setting_of(tensors, asked, tracked, state.channel.rank, state.channel.ranks)
    )


def _prepare(tensors: Tensors, asked: Asked, tracked: str, setting: Setting) -> Prepared:
    results = new_results(tensors.a, tensors.out, setting.form, asked.return_gathered, tracked)
    call, writes_out = call_of(tensors, results, asked, setting)
    return Prepared(call, setting.terms, results, writes_out)


def preferred_route(state: GroupState, call: Call, method: str) -> Route:
    if method == "fused":
        return FUSED
    if state.forced is not None:
        return state.forced
    record = state.records.get(call.key) if state.records else None
    if record is None:
        return WHOLE
    return record.best if method == "auto" else record.unfused


def take(state: GroupState, group: ProcessGroup, call: Call, terms: Terms, route: Route, insists: bool) -> None:
    """Take this route if all ranks prefer it, and else the whole one. Ranks that insist on fused raise instead."""
    with state.in_step():
        route, launch = _agree(state, group, call, terms, route, insists)
    if launch is None:
        _as_agreed(state, route, unfused.run, call, route, group)
    else:
        _as_agreed(state, route, launch)


def _as_agreed(state: GroupState, route: Route, function: Callable[..., Any], *arguments: Any) -> Any:
    """The peers are going ahead, so a failure here leaves the group out of step."""
    state.last_route = route
    try:
        return function(*arguments)
    except BaseException as error:
        if route != FUSED:
            state.has_missed_a_collective = True
        state.channel.break_off(f"rank {state.channel.rank} failed within a call: {error!r}")
        raise


def _agree(
    state: GroupState, group: ProcessGroup, call: Call, terms: Terms, route: Route, insists: bool
) -> tuple[Route, Callable[[], None] | None]:
    channel, launch = state.channel, None
    if route == FUSED and terms.digest in channel.familiar:
        try:
            launch = fusing.bind(state, call)
        except Exception as error:
            if insists:
                state.refuse(error)
                raise CannotFuse(f"{error} (rank {channel.rank})") from error
            route = WHOLE
    if launch is not None and insists:  # no vote could change the route, and the kernels compare their calls
        channel.announce(terms)
        return route, launch

    if set(channel.agree(terms, route.vote)) != {route.vote}:
        return WHOLE, None
    if route != FUSED or launch is not None:
        return route, launch
    try:
        launch = fusing.prepare(state, group, call)
    except CannotFuse:
        if insists:
            raise
        if record := state.records.get(call.key):
            state.records[call.key] = Record(record.unfused, record.unfused)
        return WHOLE, None
    if len(channel.familiar) >= _MOST_FAMILIAR:
        del channel.familiar[next(iter(channel.familiar))]
    channel.familiar[terms.digest] = terms
    return route, launch
