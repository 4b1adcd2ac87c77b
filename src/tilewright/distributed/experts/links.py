"""The two ways in which a chunk of tokens reaches the experts' ranks, and the sum of its results comes home.

Going out and coming home are each other's derivative. Both are begun by one autograd node and awaited by another, which
swap those jobs in the backward pass. Autograd runs nodes in the reverse of their order, so that pass overlaps too.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from tilewright.distributed import dispatch
from tilewright.distributed.channel import OPERATION, CallKey
from tilewright.distributed.groups import state_of
from tilewright.distributed.routes import WHOLE
from tilewright.distributed.unfused import ALL_GATHER, REDUCE_SCATTER

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

Arrival = Callable[[], Tensor]
"""Waits for a transfer, and returns what it brought."""


class Link(Protocol):
    """Moves matrices with a row for each token of one chunk."""

    @property
    def group(self) -> ProcessGroup: ...

    def out(self, own: Tensor) -> Arrival:
        """Send this rank's rows to their experts' ranks, and receive those that its own experts see."""

    def home(self, seen: Tensor) -> Arrival:
        """Send those rows back to their tokens' ranks, and sum the rows of each token."""


class AllGather(NamedTuple):
    """Every rank sees every token. The ranks' chunks are padded to one width, which the hosts know."""

    group: ProcessGroup
    tokens: int
    width: int

    def out(self, own: Tensor) -> Arrival:
        if self.tokens < self.width:  # -1 is no expert's id
            own = F.pad(own, (0, 0, 0, self.width - self.tokens), value=0 if own.is_floating_point() else -1)
        seen = own.new_empty(self.group.size() * self.width, own.shape[1])
        return _begin(getattr(dist, ALL_GATHER), seen, own, self.group, seen.numel() > 0)

    def home(self, seen: Tensor) -> Arrival:
        own = seen.new_empty(self.width, seen.shape[1])
        arrival = _begin(getattr(dist, REDUCE_SCATTER), own, seen, self.group, own.numel() > 0)
        # Autograd would not let the caller write to a view.
        return arrival if self.tokens == self.width else lambda: arrival()[: self.tokens].detach()


class AllToAll(NamedTuple):
    """A rank sees the tokens that chose any of its experts, once each."""

    group: ProcessGroup
    sent: Tensor
    """The token of each row that leaves, rank by rank."""
    by_token: Tensor
    starts: Tensor
    """Those rows in the order of their tokens, and where each token's begin."""
    to_ranks: list[int]
    from_ranks: list[int]

    def out(self, own: Tensor) -> Arrival:
        return self._swap(own.index_select(0, self.sent), self.from_ranks, self.to_ranks)

    def home(self, seen: Tensor) -> Arrival:
        arrival = self._swap(seen, self.to_ranks, self.from_ranks)

        def total() -> Tensor:
            rows = arrival()
            if not rows.numel():
                return rows.new_zeros(len(self.starts), rows.shape[1])
            # It sums in rank order, where `index_add` would use atomics.
            return F.embedding_bag(self.by_token, rows, self.starts, mode="sum")

        return total

    def _swap(self, rows: Tensor, *counts: list[int]) -> Arrival:
        received = rows.new_empty(sum(counts[0]), rows.shape[1])
        return _begin(dist.all_to_all_single, received, rows, self.group, rows.shape[1] > 0, *counts)


def all_to_all_links(group: ProcessGroup, chunks_of_ids: Sequence[Tensor], experts_per_rank: int) -> list[AllToAll]:
    """A link for each chunk. The host waits here for the counts, which the group's collective needs."""
    ranks = torch.arange(group.size(), device=chunks_of_ids[0].device)[:, None, None]
    wanted = [(ids.div(experts_per_rank, rounding_mode="floor") == ranks).any(2) for ids in chunks_of_ids]
    leaving = torch.stack([each.sum(1) for each in wanted], 1)
    arriving = torch.empty_like(leaving)
    dist.all_to_all_single(arriving, leaving, group=group)
    links, counts = [], torch.stack((leaving, arriving)).permute(2, 0, 1).tolist()
    for each, (to_ranks, from_ranks) in zip(wanted, counts, strict=True):
        # Plain `nonzero` would wait for the GPU again, to learn its size.
        sent, copies = each.nonzero_static(size=sum(to_ranks))[:, 1], each.sum(0)
        links.append(AllToAll(group, sent, sent.argsort(stable=True), copies.cumsum(0) - copies, to_ranks, from_ranks))
    return links


def _begin(
    collective: Callable[..., Any], target: Tensor, source: Tensor, group: ProcessGroup, moves: bool, *counts: list[int]
) -> Arrival:
    """Start a collective in the background. With `moves` false, which all ranks must agree on, it is left out."""
    if not moves:
        return lambda: target
    # The backend may outlive the call, and must not keep autograd's graph alive by the tensors that it holds.
    work = collective(target.detach(), source.detach().contiguous(), *counts, group=group, async_op=True)

    def arrival() -> Tensor:
        work.wait()
        return target

    return arrival


def send(link: Link, rows: Tensor, is_going_out: bool, what: str) -> Arrival:
    """Begin a transfer that autograd records. `what` names it when the ranks compare their backward passes."""
    forth, back = (link.out, link.home) if is_going_out else (link.home, link.out)
    if not (rows.requires_grad and torch.is_grad_enabled()):
        return forth(rows)
    transfer = _Transfer(link.group, forth, back, what)
    ticket = _Begin.apply(transfer, rows)
    return lambda: _Await.apply(transfer, ticket)


class _Transfer:
    """One transfer and its derivative, shared by two nodes. Rows on their way stay here, out of autograd's hooks."""

    def __init__(self, group: ProcessGroup, forth: Callable[..., Arrival], back: Callable[..., Arrival], what: str):
        self._group, self._forth, self._back, self._what = group, forth, back, what
        self._under_way: list[Arrival] = []

    def begin(self, rows: Tensor) -> None:
        self._under_way = [self._forth(rows)]

    def begin_back(self, grad: Tensor) -> None:
        """Start the gradient's transfer. The ranks meet first, as the work since the last one may have failed."""
        state = state_of(self._group)
        with state.in_step():
            state.channel.agree(CallKey({OPERATION: f"the gradient of {self._what} in moe"}))
        self._under_way = [dispatch.as_agreed(state, WHOLE, self._back, grad)]

    def finish(self) -> Tensor:
        return self._under_way.pop()()


class _Begin(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, transfer: _Transfer, rows: Tensor) -> Tensor:
        ctx.transfer = transfer
        transfer.begin(rows)
        return rows.new_empty(0)

    @staticmethod
    def backward(ctx: Any, ticket: Tensor) -> tuple[None, Tensor]:
        return None, ctx.transfer.finish()


class _Await(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, transfer: _Transfer, ticket: Tensor) -> Tensor:
        ctx.transfer = transfer
        # A checkpoint then repeats the layer up to its last transfer, and does so before any gradient is sent.
        ctx.save_for_backward(ticket)
        return transfer.finish()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        if torch.is_grad_enabled():
            raise NotImplementedError("tw.distributed has no second derivative; use backward() without create_graph")
        (ticket,) = ctx.saved_tensors
        ctx.transfer.begin_back(grad)
        return None, ticket.new_empty(0)
