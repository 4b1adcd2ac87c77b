"""One rank of a fused collective on the whole GPU. Its peers' arenas are local, and their parts are already done."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field

import torch
from torch import Tensor

import tilewright as tw
from tilewright.commands.bench.candidates import Candidate, Torch
from tilewright.commands.bench.cases import CollectiveCase
from tilewright.kernels.arguments import ArenaWord
from tilewright.lowering.arena import Arena, virtual_arenas
from tilewright.measure.accuracy import assert_accurate
from tilewright.measure.stand_ins import StandIns
from tilewright.ops import fused
from tilewright.planning.collectives import collective_layout
from tilewright.spec.plan import Plan
from tilewright.spec.problem import Device

_RAISED_FOR_GOOD = 2**62
"""Above any call's stamp."""
_TIMEOUT_S = 2.0
WEIGHT_LAYOUTS = ("row-col", "row-row")
FLUX_SHAPES = tuple((m, 8192, k) for k in (1024, 3584) for m in (8192, 16384, 32768))
"""Those for which `projection` has Flux's reported times."""
ONE_RANK = (
    *(
        CollectiveCase(*shape, collective="reduce_scatter", layout=layout)
        for shape in FLUX_SHAPES
        for layout in WEIGHT_LAYOUTS
    ),
    *(
        CollectiveCase(*shape, collective="all_gather")
        for shape in ((8192, 7168, 8192), (8192, 1280, 8192), (2048, 7168, 8192))
    ),
    *(CollectiveCase(8192, 8192, k, collective="all_reduce") for k in (1024, 3584)),
)


def fused_plan(case: CollectiveCase, device: torch.device | str) -> Plan:
    return collective_layout(case.exchange, _card(case, device)).plan


def against_plain_product(case: CollectiveCase, backend: str) -> list[Candidate]:
    if backend not in ("hopper", "auto"):
        raise ValueError(f"only the hopper backend has a fused kernel, not {backend!r}")
    return [Torch("torch", "baseline", case), LoneRank("ours", "ours", case)]


@dataclass
class LoneRank(Candidate):
    """Rank 0. It really sends to every rank, and really waits for what it sends to itself."""

    case: CollectiveCase
    _peers: _Peers | None = field(default=None, repr=False)

    def __call__(self, operands: StandIns) -> None:
        case, a, b, out = self.case, operands.a, operands.b, operands.out
        if case.gathers:
            a = a[: case.shard]
        elif case.collective == "reduce_scatter":
            out = out[: case.shard]
        call = fused.FusedCall(case.exchange, a[None], b, None, None, out[None], 1.0, 0.0, None)
        fused.bind(call, self._peers_on(a.device).arena, None)()

    def plans(self, device: torch.device | str) -> dict[str, Plan]:
        return {"": fused_plan(self.case, device)}

    def check(self, operands: StandIns) -> None:
        peers = self._peers_on(operands.a.device)
        for written in (operands.out, *(data[:, 0] for data in peers.data)):
            written.fill_(torch.nan)
        self(operands)
        try:
            (_check_gathering if self.case.gathers else _check_summing)(self.case, operands, peers.data)
        finally:  # by now the host has waited for the kernel, and its fault is the better explanation
            if fault := peers.arena.fault():
                raise AssertionError(fault)

    def _peers_on(self, place: torch.device) -> _Peers:
        self._peers = self._peers or _Peers(self.case, place)
        return self._peers


class _Peers:
    """Rank 0's arena as its peers would leave it, and the data of every arena as [plane, source, row, column]."""

    def __init__(self, case: CollectiveCase, place: torch.device) -> None:
        assert case.m % case.ranks == 0
        card = _card(case, place)
        cut, room = collective_layout(case.exchange, card), fused.room(case.exchange, card)
        self.arena: Arena = virtual_arenas(case.ranks, room, place)[0]
        self.arena.set_timeout(_TIMEOUT_S)
        regions = (memory[room.data_offset :][: room.data_bytes] for memory in self.arena.memories)
        shape = (-1, case.ranks, case.shard, cut.pitch)
        self.data = [region.view(case.exchange.dtype).view(shape)[..., : cut.width] for region in regions]

        unused_seed = case.operand_sets
        inbox, generator = self.data[0], torch.Generator(place).manual_seed(unused_seed)
        inbox.normal_(generator=generator)
        words = self.arena.memories[0][: room.data_offset].view(torch.int64)
        words[ArenaWord.ENTRY_BARRIER :][1 : case.ranks] = _RAISED_FOR_GOOD
        words[ArenaWord.FLAGS :][: room.flags].view(len(inbox), case.ranks, -1)[:, 1:] = _RAISED_FOR_GOOD


def _card(case: CollectiveCase, device: torch.device | str) -> Device:
    a, b, *_ = case.operands("meta")
    card = tw.explain(a, b, device=device).device
    assert card
    if obstacle := fused.obstacle(case.exchange, card):
        raise ValueError(f"the fused kernel cannot run: {obstacle}")
    return card


def _check_gathering(case: CollectiveCase, operands: StandIns, data: list[Tensor]) -> None:
    for rank, received in enumerate(data):
        _assert_same(received[0, 0], operands.a[: case.shard], f"the rows sent to rank {rank}")
    assert_accurate(operands.out, data[0][0].flatten(0, 1), operands.b)


def _check_summing(case: CollectiveCase, operands: StandIns, data: list[Tensor]) -> None:
    """Each partial product is held to float64, and their sum to its definition, bit for bit."""
    assert_accurate(torch.cat([received[0, 0] for received in data]), operands.a, operands.b)
    total = functools.reduce(torch.add, data[0][0].float())
    own_rows = operands.out[: case.shard]
    _assert_same(own_rows, total.to(own_rows.dtype), "the sums")
    if case.collective == "all_reduce":
        _assert_same(operands.out, data[0][1].flatten(0, 1), "the sums collected from all ranks")
        for rank, received in enumerate(data):
            _assert_same(received[1, 0], own_rows, f"the sums sent to rank {rank}")


def _assert_same(found: Tensor, expected: Tensor, what: str) -> None:
    if wrong := int((found != expected).sum()):
        raise AssertionError(f"{what} are wrong in {wrong} of {expected.numel()} elements")
