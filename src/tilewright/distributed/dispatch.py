"""Run a call on real tensors, by the route that rank 0 names.

Only rank 0 looks at records. Its vote, at the step that every call takes anyway, holds the whole route, so the ranks
cannot part whatever becomes of the files.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from tilewright.distributed import fusing, topology, unfused
from tilewright.distributed.arenas import CannotFuse
from tilewright.distributed.calls import Call, Results, Setting, call_of, new_results, setting_of
from tilewright.distributed.checks import Asked, Tensors
from tilewright.distributed.groups import GroupState, state_of
from tilewright.distributed.records import route_key
from tilewright.distributed.routes import FUSED, WHOLE, Route
from tilewright.distributed.terms import Terms
from tilewright.ops import observing

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_FOR_WHOLE = WHOLE.vote
_FOR_A_SURVEY = 0
"""No route has this vote. Rank 0 must know what the group is made of before it can look for a record."""


class Prepared(NamedTuple):
    call: Call
    results: Results
    writes_out: bool


def run(group: ProcessGroup, tensors: Tensors, asked: Asked, tracked: str = "", obstacle: str | None = None) -> Results:
    """`obstacle` is why this call has just failed to fuse."""
    state = state_of(group)
    state.raise_any_fault()
    channel, insists = state.channel, asked.method == "fused"
    try:
        setting = setting_of(tensors, asked, tracked, channel.rank, channel.ranks)
        if observing.logs and not (key := route_key(setting, tensors, asked, tracked)).is_empty:
            observing.note(key.shape(), key.shape())
        prepared = None if setting.is_bare and not insists else prepare(tensors, asked, tracked, setting)
        vote = _FOR_WHOLE if channel.rank or insists else _vote(state, setting, tensors, asked, tracked, obstacle)
    except Exception as error:
        state.refuse(error)
        raise
    if prepared is not None and insists:
        _insist_on_fused(state, group, prepared.call, setting.terms)
        return _finished(prepared)

    with state.in_step():
        vote = channel.agree(setting.terms, vote)[0]
        if vote == _FOR_A_SURVEY:
            state.records.topologies[tensors.a.device] = topology.survey(channel, group, tensors.a.device)
    if vote == _FOR_A_SURVEY:
        return run(group, tensors, asked, tracked, obstacle)
    if prepared is None and vote == _FOR_WHOLE:
        return _as_agreed(state, WHOLE, unfused.run_bare, tensors, asked, setting, group)
    route = Route.of_vote(vote)
    prepared = prepared or _as_agreed(state, route, prepare, tensors, asked, tracked, setting)
    try:
        take(state, group, prepared.call, setting.terms, route, insists=False)
    except CannotFuse as error:
        obstacle = str(error)
    else:
        return _finished(prepared)
    return run(group, tensors, asked, tracked, obstacle)


def prepare(tensors: Tensors, asked: Asked, tracked: str, setting: Setting) -> Prepared:
    """It involves no peer."""
    results = new_results(tensors.a, tensors.out, setting.form, asked.return_gathered, tracked)
    call, writes_out = call_of(tensors, results, asked, setting)
    return Prepared(call, results, writes_out)


def take(state: GroupState, group: ProcessGroup, call: Call, terms: Terms, route: Route, insists: bool) -> None:
    """All ranks have agreed on the terms and the route. They all run it, or all raise `CannotFuse`."""
    if not route.is_fused:
        _as_agreed(state, route, unfused.run, call, route, group)
        return
    with state.in_step():
        launch = fusing.prepare(state, group, call, terms, route.tile, insists)
    _as_agreed(state, route, launch)


def _vote(
    state: GroupState, setting: Setting, tensors: Tensors, asked: Asked, tracked: str, obstacle: str | None
) -> int:
    records = state.records
    if state.forced is not None:
        return state.forced.vote if obstacle is None else _FOR_WHOLE
    if not records.may_exist():
        return _FOR_WHOLE
    if tensors.a.device not in records.topologies:
        return _FOR_A_SURVEY
    key = route_key(setting, tensors, asked, tracked)
    if obstacle is not None:
        records.stop_fusing(key, obstacle)
    choice = records.find(key)
    return (choice.best if asked.method == "auto" else choice.unfused).vote


def _insist_on_fused(state: GroupState, group: ProcessGroup, call: Call, terms: Terms) -> None:
    """With the cost model's tile, as a call that waits for no host cannot hear of another."""
    try:
        with state.in_step():
            if terms.digest in state.channel.familiar:
                launch = _bind_or_refuse(state, call)
                state.channel.announce(terms)  # the kernels compare their calls
            else:
                state.channel.agree(terms)
                launch = fusing.prepare(state, group, call, terms, None, insists=True)
    except CannotFuse as error:
        raise RuntimeError(f"method='fused' cannot run: {error}; method='auto' would run it unfused") from error
    _as_agreed(state, FUSED, launch)


def _bind_or_refuse(state: GroupState, call: Call) -> Callable[[], None]:
    try:
        return fusing.bind(state, call, None)
    except Exception as error:
        state.refuse(error)
        raise CannotFuse(f"{error} (rank {state.channel.rank})") from error


def _as_agreed(state: GroupState, route: Route, function: Callable[..., Any], *arguments: Any) -> Any:
    """The peers are going ahead, so a failure here leaves the group out of step."""
    state.last_route = route
    try:
        return function(*arguments)
    except BaseException as error:
        if not route.is_fused:
            state.has_missed_a_collective = True
        state.channel.break_off(f"rank {state.channel.rank} failed within a call: {error!r}")
        raise


def _finished(prepared: Prepared) -> Results:
    call, results, writes_out = prepared
    if not writes_out:
        call.passes.copy_into(results.out, call.out.view(results.out.shape))
    return results
