"""What the ranks settle on the host, through the channel that `tw.distributed` keeps for each group."""

from __future__ import annotations

from typing import TYPE_CHECKING

import tilewright as tw
from tilewright.distributed.groups import state_of
from tilewright.distributed.terms import OPERATION, Terms

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


def init_flux_shm(tp_group: ProcessGroup) -> None:
    """Set the group up now, or again after a fault. Every rank must call it. Otherwise the first product does so."""
    tw.distributed.configure(tp_group)


def on_any_rank(group: ProcessGroup, holds: bool, operation: str, shared: dict[str, str]) -> bool:
    """Whether a condition holds anywhere. All ranks raise unless their `operation` and `shared` values are equal."""
    state = state_of(group)
    state.raise_any_fault()
    with state.in_step():
        return any(state.channel.agree(Terms({OPERATION: operation} | shared), holds))
