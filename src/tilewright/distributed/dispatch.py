"""Run a call on real tensors, by the route that rank 0 names.

Only rank 0 looks at records. Its vote, at the step that every call takes anyway, holds the whole route, so the ranks
cannot part whatever becomes of the files.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from tilewright.distributed import fusing, unfused
from tilewright.distributed.arenas import CannotFuse
from tilewright.distributed.calls import (
    RankCall,
    Results,
    Setting,
    new_results,
    rank_call_of,
    setting_of,
)
from tilewright.distributed.channel import CallKey
from tilewright.distributed.checks import communication_of
from tilewright.distributed.groups import GroupState, state_of, survey
from tilewright.distributed.records import route_key
from tilewright.distributed.routes import FUSED, WHOLE, Route
from tilewright.ops import programs
from tilewright.spec.call import Call

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_FOR_WHOLE = WHOLE.code
_FOR_A_SURVEY = 0
"""No route has this vote. Rank 0 must know what the group is made of before it can look for a record."""


class Prepared(NamedTuple):
    call: RankCall
    results: Results
    writes_out: bool


def run(group: ProcessGroup, call: Call, tracked: str = "", obstacle: str | None = None) -> Results:
    """`obstacle` is why this call has just failed to fuse."""
    state = state_of(group)
    state.raise_any_fault()
    channel, insists = state.channel, communication_of(call).method == "fused"
    try:
        setting = setting_of(call, tracked, channel.rank, channel.ranks)
        if programs.shape_logs and not (key := route_key(setting, call, tracked)).is_empty:
            programs.note_shape(key.shape(), key.shape())
        prepared = None if setting.is_bare and not insists else prepare(call, tracked, setting)
        vote = _FOR_WHOLE if channel.rank or insists else _vote(state, setting, call, tracked, obstacle)
    except Exception as error:
        state.refuse(error)
        raise
    if prepared is not None and insists:
        _insist_on_fused(state, group, prepared.call, setting.call_key)
        return _finished(prepared)

    with state.in_step():
        vote = channel.agree(setting.call_key, vote)[0]
        if vote == _FOR_A_SURVEY:
            state.records.topologies[call.a.values.device] = survey(channel, group, call.a.values.device)
    if vote == _FOR_A_SURVEY:
        return run(group, call, tracked, obstacle)
    if prepared is None and vote == _FOR_WHOLE:
        return as_agreed(state, WHOLE, unfused.run_bare, call, setting, group)
    route = Route.of_code(vote)
    prepared = prepared or as_agreed(state, route, prepare, call, tracked, setting)
    try:
        take(state, group, prepared.call, setting.call_key, route, insists=False)
    except CannotFuse as error:
        obstacle = str(error)
    else:
        return _finished(prepared)
    return run(group, call, tracked, obstacle)


def prepare(call: Call, tracked: str, setting: Setting) -> Prepared:
    """It involves no peer."""
    results = new_results(call.a.values, call.out, setting.form, communication_of(call).return_gathered, tracked)
    own, writes_out = rank_call_of(call, results, setting)
    return Prepared(own, results, writes_out)


def take(
    state: GroupState, group: ProcessGroup, call: RankCall, call_key: CallKey, route: Route, insists: bool
) -> None:
    """All ranks have agreed on the call key and the route. They all run it, or all raise `CannotFuse`."""
    if not route.is_fused:
        as_agreed(state, route, unfused.run, call, route, group)
        return
    with state.in_step():
        launch = fusing.prepare(state, group, call, call_key, route.tile, insists)
    as_agreed(state, route, launch)


def _vote(state: GroupState, setting: Setting, call: Call, tracked: str, obstacle: str | None) -> int:
    records = state.records
    if state.forced is not None:
        return state.forced.code if obstacle is None else _FOR_WHOLE
    if not records.may_exist():
        return _FOR_WHOLE
    if call.a.values.device not in records.topologies:
        return _FOR_A_SURVEY
    key = route_key(setting, call, tracked)
    if obstacle is not None:
        records.stop_fusing(key, obstacle)
    choice = records.find(key)
    return (choice.best if communication_of(call).method == "auto" else choice.unfused).code


def _insist_on_fused(state: GroupState, group: ProcessGroup, call: RankCall, call_key: CallKey) -> None:
    """With the cost model's tile, as a call that waits for no host cannot hear of another."""
    try:
        with state.in_step():
            if call_key.digest in state.channel.familiar:
                launch = _bind_or_refuse(state, call)
                state.channel.announce(call_key)  # the kernels compare their calls
            else:
                state.channel.agree(call_key)
                launch = fusing.prepare(state, group, call, call_key, None, insists=True)
    except CannotFuse as error:
        raise RuntimeError(f"method='fused' cannot run: {error}; method='auto' would run it unfused") from error
    as_agreed(state, FUSED, launch)


def _bind_or_refuse(state: GroupState, call: RankCall) -> Callable[[], None]:
    try:
        return fusing.bind(state, call, None)
    except Exception as error:
        state.refuse(error)
        raise CannotFuse(f"{error} (rank {state.channel.rank})") from error


def as_agreed(state: GroupState, route: Route, function: Callable[..., Any], *arguments: Any) -> Any:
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
