"""The ways in which a call can run, and the record of which was fastest."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Literal, NamedTuple

from tilewright.distributed.channel import MOST_VOTE


class Route(NamedTuple):
    kind: Literal["whole", "pipelined", "fused"]
    chunks: int = 1
    spare_sms: int = 0
    """The SMs that the products leave to the collectives beside them."""

    @property
    def vote(self) -> int:
        """What ranks must have in common to take it."""
        return 0 if self.kind == "fused" else self.chunks

    def __str__(self) -> str:
        if self.kind != "pipelined":
            return self.kind
        return f"pipelined in {self.chunks} chunks" + (f", {self.spare_sms} SMs left free" if self.spare_sms else "")


WHOLE, FUSED = Route("whole"), Route("fused")


def pipelined(chunks: int, spare_sms: int = 0) -> Route:
    if not 1 < chunks <= MOST_VOTE:
        raise ValueError(f"chunks={chunks} cannot be pipelined; pass a count from 2 to {MOST_VOTE}")
    return Route("pipelined", chunks, spare_sms)


class Record(NamedTuple):
    best: Route
    unfused: Route


class Records(dict[Hashable, Record]):
    """By `Call.key`. They need not be the same on all ranks, which vote on each call."""
