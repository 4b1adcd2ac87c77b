"""The fused collectives' ticket order has the properties that the protocol needs, and random schedules bear it out."""

import collections
import random

import numpy as np
import pytest
from ranks import COLLECTIVES, exchange_of

pytest.importorskip("triton")
pytest.importorskip("greenlet")

from collective_model import Deadlock, Flaw, Model, WrongData
from collective_orders import LINE, Kernel, kernels_of, output_pieces, shares_of
from fused_launches import H100, cut_with

from tilewright.kernels.arguments import ArenaWord
from tilewright.spec.problem import ceil_div

ONE_CONSUMER, TWO_CONSUMERS, WIDE = (64, 128), (128, 128), (128, 256)
# The collective, its rows, N, K and leads, and the tile. Shards are short, or empty, or end above a second consumer.
CALLS = {
    2: [
        ("reduce_scatter", 385, 264, 64, 1, TWO_CONSUMERS),
        ("reduce_scatter", 1, 520, 64, 2, WIDE),
        ("all_gather", 385, 264, 1096, 1, WIDE),
        ("all_gather", 1, 128, 72, 2, ONE_CONSUMER),
        ("all_reduce", 130, 640, 64, 1, ONE_CONSUMER),
        ("all_reduce", 140, 136, 64, 2, TWO_CONSUMERS),
    ],
    3: [
        ("reduce_scatter", 2, 264, 64, 1, ONE_CONSUMER),
        ("reduce_scatter", 200, 136, 64, 2, TWO_CONSUMERS),
        ("all_gather", 193, 136, 520, 2, ONE_CONSUMER),
        ("all_reduce", 193, 640, 64, 1, TWO_CONSUMERS),
    ],
    4: [
        ("reduce_scatter", 258, 264, 64, 1, WIDE),
        ("all_gather", 5, 136, 1096, 1, TWO_CONSUMERS),
        ("all_reduce", 5, 384, 64, 1, ONE_CONSUMER),
        ("all_reduce", 258, 64, 64, 1, WIDE),
    ],
    8: [
        ("reduce_scatter", 9, 136, 64, 1, ONE_CONSUMER),
        ("all_gather", 515, 64, 64, 1, TWO_CONSUMERS),
        ("all_reduce", 20, 136, 64, 1, ONE_CONSUMER),
    ],
}
SCHEDULES = {2: 60, 3: 30, 4: 20, 8: 8}
CALLS_IN_A_SCHEDULE = 5
LONGEST = 2**30 - 16

each_world = pytest.mark.parametrize("ranks", CALLS)


def calls_of(ranks):
    return [kernels_of(exchange_of(collective, ranks, *sizes), tile) for collective, *sizes, tile in CALLS[ranks]]


def run_schedule(ranks, seed, flaw=None):
    Model(random.Random(seed).choices(calls_of(ranks), k=CALLS_IN_A_SCHEDULE), seed, flaw).run()


def arrivals(kernels, rank):
    """The shares that are sent to a rank, each with its ticket."""
    return [(ticket, share) for kernel in kernels for ticket, share in shares_of(kernel) if rank in share.receivers]


def tally(pieces):
    """How often each line occurs with each content."""
    return collections.Counter(
        pair for piece in pieces for pair in zip(piece.lines.tolist(), piece.contents.tolist(), strict=True)
    )


@each_world
def test_the_calls_have_empty_shards_and_several_rounds(ranks):
    firsts = [kernels[0] for kernels in calls_of(ranks)]
    assert any(each.exchange.rows_of(ranks - 1) == 0 for each in firsts)
    assert any(each.cut.stage_tiles < each.cut.tiles for each in firsts)


@each_world
def test_every_piece_is_sent_summed_and_collected_once(ranks):
    for kernels in calls_of(ranks):
        for kernel in kernels:
            exchange, shares = kernel.exchange, [share for _, share in shares_of(kernel)]
            partials, whole = ranks * exchange.rows_of(kernel.rank), exchange.rows
            rows = {"reduce_scatter": partials, "all_gather": whole, "all_reduce": partials + whole}[
                exchange.collective
            ]
            readers = ceil_div(exchange.n, kernel.config.tile_n) if exchange.collective == "all_gather" else 1

            sent = tally(share.sends for _, share in arrivals(kernels, kernel.rank))
            lines = {line for line, _ in sent}
            assert sent.total() == len(lines) == exchange.leads * rows * ceil_div(kernel.cut.width, LINE)
            assert all(0 <= line < kernel.cut.data_bytes // (2 * LINE) for line in lines)
            assert tally(piece for share in shares for piece in share.reads) == dict.fromkeys(sent, readers)
            assert sorted(share.output for share in shares if share.output) == output_pieces(kernel)


@each_world
def test_flags_are_distinct_and_within_the_arena_and_all_are_awaited(ranks):
    """One that nobody awaited could land after the next call had raised the same word."""
    for kernels in calls_of(ranks):
        for kernel in kernels:
            flags = [share.flag for _, share in arrivals(kernels, kernel.rank)]
            assert len(set(flags)) == len(flags)
            assert all(0 <= flag - ArenaWord.FLAGS < kernel.cut.flags for flag in flags)
            assert set(flags) == {flag for task in kernel.tasks if task for flag in task.awaits}


@each_world
def test_a_unit_waits_for_just_what_it_reads_and_only_for_earlier_tickets(ranks):
    for kernels in calls_of(ranks):
        for kernel in kernels:
            raisers = {share.flag: (ticket, share) for ticket, share in arrivals(kernels, kernel.rank)}
            for ticket, task in enumerate(kernel.tasks):
                if task:
                    awaited = [raisers[flag] for flag in task.awaits]
                    assert all(earlier < ticket for earlier, _ in awaited)
                    reads = [piece for share in task.shares if share for piece in share.reads]
                    assert tally(reads) == tally(share.sends for _, share in awaited)


@each_world
def test_no_work_follows_a_ticket_that_ends_a_cta(ranks):
    for kernel, *_ in calls_of(ranks):
        later = [kernel.unit(len(kernel.tasks) + extra) for extra in range(40)]
        assert not any(unit.end >= 0 and unit.row < unit.stop for unit in later)
        assert any(unit.end < 0 for unit in later[1:])


@pytest.mark.parametrize("collective", COLLECTIVES)
@pytest.mark.parametrize(
    "sizes",
    [(16, LONGEST, 128, 64, 1), (2, 128, LONGEST, 64, 1), (16, 1024, 128, LONGEST, 32), (2, 2, 128, 2**13, 2**23)],
    ids=["rows", "n", "k", "leads"],
)
def test_nothing_wraps_at_the_largest_sizes(collective, sizes):
    """Simulated integers raise where they would wrap."""
    exchange = exchange_of(collective, *sizes)
    cut = cut_with(ONE_CONSUMER, exchange)
    kernel = Kernel(exchange, cut, exchange.ranks - 1, H100)
    beyond = next(2**power for power in range(31) if kernel.unit(2**power).end < 0)
    for ticket in np.linspace(0, beyond + H100.sms, 24, dtype=int).tolist():
        unit = kernel.unit(ticket)
        if unit.end >= 0 and unit.row < unit.stop:
            flags = kernel.awaits(unit) + ([kernel.flag(unit, 0)] if unit.slot >= 0 else [])
            assert all(0 <= flag - ArenaWord.FLAGS < cut.flags for flag in flags)


@each_world
def test_no_schedule_reads_stale_data_overwrites_unread_data_or_deadlocks(ranks):
    for seed in range(SCHEDULES[ranks]):
        run_schedule(ranks, seed)


@pytest.mark.parametrize(
    ("flaw", "symptom"),
    [
        (Flaw.WEAK_WAIT, WrongData),
        (Flaw.NO_ENTRY_BARRIER, (WrongData, Deadlock)),  # an earlier call's flag may also land on a later one's
        (Flaw.FROZEN_EPOCH, WrongData),
        (Flaw.STATIC_STRIDING, Deadlock),
        (Flaw.ROLES_BY_PROGRAM_ID, Deadlock),
        (Flaw.SUMS_FIRST, Deadlock),
    ],
)
@each_world
def test_a_planted_flaw_is_caught(ranks, flaw, symptom):
    with pytest.raises(symptom):
        for seed in range(SCHEDULES[ranks]):
            run_schedule(ranks, seed, flaw)
