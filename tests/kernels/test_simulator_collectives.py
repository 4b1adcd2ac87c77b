"""The fused kernel's own source, on several simulated ranks at once. Stores to peers land as late as they may."""

import functools

import pytest
import torch
from quantized import E4M3, E5M2, INT8
from ranks import COLLECTIVES, assert_right, eight_bit_exchange, exchange_of, make_calls
from targets import FP16, FP32, Target

from tilewright.lowering.arena import Room, virtual_arenas
from tilewright.ops import fused
from tilewright.spec.plan import Tile

pytest.importorskip("triton")
pytest.importorskip("greenlet")

from simulator import simulated_hopper
from simulator.peers import run_ranks

SIMULATED = Target("hopper", "cpu")
ROOM = Room(4096, 2**21)
each_collective = pytest.mark.parametrize("collective", COLLECTIVES)


def arenas_for(ranks, timeout=0.02):
    """The simulator's clock ticks a microsecond at each look."""
    arenas = virtual_arenas(ranks, ROOM, "cpu")
    for arena in arenas:
        arena.memories[0][ROOM.data_offset :].fill_(0xFF)
        arena.set_timeout(timeout)
    return arenas


def run(arenas, *rounds, budgets=None, seed=0):
    """Each round has a call, or None, for each rank."""

    def host(rank):
        for calls in rounds:
            if calls[rank]:
                fused.bind(calls[rank], arenas[rank], budgets and budgets[rank])()

    run_ranks([functools.partial(host, rank) for rank in range(len(arenas))], seed)


def check(*rounds, **options):
    arenas = arenas_for(len(rounds[0]))
    run(arenas, *rounds, **options)
    assert [arena.fault() for arena in arenas] == [None] * len(arenas)
    for calls in rounds:
        assert_right(SIMULATED, calls)
    return arenas


@each_collective
@pytest.mark.parametrize("width", [128, 256])
def test_tiles_of_two_consumers_with_one_resident_cta(collective, width):
    """The last tile of one shard has a row for its second consumer, and that of the other has none."""
    calls = make_calls(SIMULATED, exchange_of(collective, 2, 385, 392 + width, 72))
    with simulated_hopper(sms=3, resident=1):
        check([call._replace(tile=Tile(128, width, 64)) for call in calls])


def test_mixed_calls_follow_each_other_on_ranks_that_are_out_of_step():
    shapes = [(2, 72, 64), (100, 64, 64), (7, 136, 72)]
    exchanges = [
        exchange_of(each, 3, *shapes[(turn + shift) % 3]) for shift in (0, 1) for turn, each in enumerate(COLLECTIVES)
    ]
    with simulated_hopper(sms=3, resident=2):
        check(*(make_calls(SIMULATED, exchange) for exchange in exchanges), budgets=[1, 2, None], seed=1)


@each_collective
def test_leads_and_the_epilogue(collective):
    exchange = exchange_of(collective, 2, 21, 72, 64, leads=2, dtype=FP16)
    with simulated_hopper(sms=2):
        check(make_calls(SIMULATED, exchange, bias=True, activation="gelu", c=True, alpha=0.5, beta=-2.0, order="row"))


def test_partials_may_travel_in_fp32():
    with simulated_hopper(sms=2):
        check(make_calls(SIMULATED, exchange_of("all_reduce", 2, 20, 72, 64, out_dtype=FP32)))


def test_an_all_gather_may_be_gated_and_leaves_the_gathered_rows():
    exchange = exchange_of("all_gather", 2, 21, 144, 1096, leads=2, activation="swiglu")
    calls = make_calls(SIMULATED, exchange, bias=True, activation="swiglu")
    with simulated_hopper(sms=2):
        for arena in check(calls):
            assert torch.equal(fused.gathered(exchange, arena), torch.cat([call.a for call in calls], 1))


@each_collective
def test_each_ranks_fp8_has_scales_of_its_own(collective):
    exchange = eight_bit_exchange(collective, 2, 133, 72, 144, leads=2, dtypes=(E5M2, E4M3))
    calls = make_calls(SIMULATED, exchange, bias=True, activation="relu", alpha=0.5)
    with simulated_hopper(sms=2, resident=1):
        check([call._replace(tile=Tile(128, 128, 128)) for call in calls])


@pytest.mark.parametrize(("collective", "scaled"), [("all_gather", True), ("all_gather", False), ("all_reduce", False)])
def test_int8_with_an_odd_k_and_an_empty_shard(collective, scaled):
    activation = "swiglu" if scaled else None
    exchange = eight_bit_exchange(
        collective, 3, 2, 48, 35, dtypes=(INT8, INT8), out_dtype=FP32, scaled=scaled, activation=activation
    )
    with simulated_hopper(sms=2):
        check(make_calls(SIMULATED, exchange, activation=activation, order="row"))


def test_8_bit_rows_travel_bit_for_bit_in_several_pieces():
    """As fp16, some pairs of these bytes are signalling NaNs."""
    exchange = eight_bit_exchange("all_gather", 2, 5, 16, 1104, dtypes=(INT8, INT8), out_dtype=FP16)
    calls = make_calls(SIMULATED, exchange)
    with simulated_hopper(sms=2):
        for arena in check(calls):
            assert torch.equal(fused.gathered(exchange, arena), torch.cat([call.a for call in calls], 1))


def test_an_8_bit_all_gather_whose_peer_is_late_gives_nan():
    arenas = arenas_for(2, timeout=1e-4)
    call, _ = make_calls(SIMULATED, eight_bit_exchange("all_gather", 2, 20, 64, 64, dtypes=(E4M3, E4M3)))
    call.out.zero_()
    with simulated_hopper(sms=2):
        run(arenas, [call, None])
    assert arenas[0].fault() and call.out.isnan().all()


@each_collective
def test_what_tma_cannot_address_is_copied(collective):
    calls = make_calls(SIMULATED, exchange_of(collective, 2, 9, 37, 35))
    calls[1] = calls[1]._replace(a=calls[1].a.mT.contiguous().mT, out=calls[1].out.mT.contiguous().mT)
    with simulated_hopper(sms=2):
        check(calls)


@each_collective
def test_a_late_rank_is_named_on_every_rank_and_no_output_looks_right(collective):
    arenas, calls = arenas_for(3, timeout=1e-4), make_calls(SIMULATED, exchange_of(collective, 3, 20, 64, 64))
    for call in calls:
        call.out.zero_()
    with simulated_hopper(sms=2):
        run(arenas, [calls[0], None, calls[2]])
        run(arenas, [None, calls[1], None])
    assert all(arena.fault().startswith("rank 1 did not make the call") for arena in arenas)
    assert all(call.out.isnan().all() for call in calls)


def test_ranks_that_differ_are_named():
    first, second = (make_calls(SIMULATED, exchange_of("reduce_scatter", 2, rows, 64, 64)) for rows in (20, 22))
    arenas, calls = arenas_for(2), [first[0], second[1]]
    for call in calls:
        call.out.zero_()
    with simulated_hopper(sms=2):
        run(arenas, calls)
    for arena, call in zip(arenas, calls, strict=True):
        assert all(part in arena.fault() for part in ("rank 0", "rank 1", "differ"))
        assert call.out.isnan().all()


def test_ranks_whose_tiles_differ_are_named():
    arenas, calls = arenas_for(2), make_calls(SIMULATED, exchange_of("reduce_scatter", 2, 20, 64, 64))
    with simulated_hopper(sms=2):
        run(arenas, [call._replace(tile=Tile(128, n, 64)) for call, n in zip(calls, (128, 256), strict=True)])
    assert all("differ" in arena.fault() for arena in arenas)


def test_a_rank_that_passes_the_entry_barrier_and_then_dies_is_named():
    arenas, calls = arenas_for(2), make_calls(SIMULATED, exchange_of("all_reduce", 2, 20, 64, 64))
    with simulated_hopper(sms=2):
        run(arenas, calls)
        words = arenas[0].memories[0].view(torch.int64)
        words[1] += words[1] >> 24 << 24  # its arrival at the entry barrier of its second call
        arenas[0].set_timeout(1e-4)
        run(arenas, [calls[0], None])
    assert arenas[0].fault().startswith("rank 1 did not deliver its data")
    assert calls[0].out.isnan().all()
