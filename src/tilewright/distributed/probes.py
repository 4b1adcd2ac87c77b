"""For tests and benchmarks: which route a call takes, and a way to pick one. None of this is public."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from tilewright.distributed.groups import check_group, state_of
from tilewright.distributed.routes import Route

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


@contextlib.contextmanager
def forced(route: Route, group: ProcessGroup | None = None) -> Iterator[None]:
    """Calls on the group, backward ones too, take rank 0's route, not their record. `method="fused"` still holds."""
    state = state_of(check_group(group))
    before, state.forced = state.forced, route
    try:
        yield
    finally:
        state.forced = before


def last_route(group: ProcessGroup | None = None) -> Route | None:
    """What the group's last call really ran."""
    return state_of(check_group(group)).last_route
