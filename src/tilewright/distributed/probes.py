"""For tests and benchmarks: which route a call takes, and a way to pick one. None of this is public."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from tilewright.distributed import dispatch
from tilewright.distributed.groups import check_group, state_of
from tilewright.distributed.routes import Route
from tilewright.distributed.tuning import parse

if TYPE_CHECKING:
    from torch import Tensor
    from torch.distributed import ProcessGroup


@contextlib.contextmanager
def forced(route: Route, group: ProcessGroup | None = None) -> Iterator[None]:
    """Calls on the group, backward ones too, prefer this route to their record. `method="fused"` still holds."""
    state = state_of(check_group(group))
    before, state.forced = state.forced, route
    try:
        yield
    finally:
        state.forced = before


def last_route(group: ProcessGroup | None = None) -> Route | None:
    """What the group's last call really ran."""
    return state_of(check_group(group)).last_route


def planned_route(
    function: Callable[..., Any], a: Tensor, b: Tensor, group: ProcessGroup | None = None, **options: Any
) -> Route:
    """What this rank would vote for. It involves no peer."""
    group = check_group(group)
    state = state_of(group)
    tensors, asked, tracked = parse(function, a, b, group, options)
    return dispatch.preferred_route(state, dispatch.prepare(state, tensors, asked, tracked).call, asked.method)


def forget_records(group: ProcessGroup | None = None) -> None:
    state_of(check_group(group)).records.clear()
