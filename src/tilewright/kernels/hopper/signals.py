"""What the ranks of a fused collective tell each other. Words are always pushed, and every poll is local.

A word is raised by writing the call's stamp to it: its epoch, which counts the arena's calls, over a hash of the call.
So nothing is ever reset. Every CTA greets all ranks and awaits their greetings, which prove that their earlier calls
have ended, and so that their arenas may be overwritten. These functions run on one warp, a word to a thread.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.kernels.arguments import HASH_BITS, ArenaWord, Fault, LedgerWord
from tilewright.kernels.relays import abandoned, awaited, flag_of, plane_read, plane_written, relayed_unit
from tilewright.kernels.schedules import exists
from tilewright.kernels.tracing import clock
from tilewright.runtime.triton_versions import partition_barrier

GREETINGS, ABORT = gl.constexpr(int(ArenaWord.GREETINGS)), gl.constexpr(int(ArenaWord.ABORT))
EPOCH, LEFT = gl.constexpr(int(LedgerWord.EPOCH)), gl.constexpr(int(LedgerWord.LEFT))
TIMEOUT, DISTANCES = gl.constexpr(int(LedgerWord.TIMEOUT)), gl.constexpr(int(LedgerWord.DISTANCES))
EPOCH_SHIFT = gl.constexpr(HASH_BITS)
# What a poll may find. The highest of a warp's findings counts.
RAISED, AWAITED, ABORTED = gl.constexpr(0), gl.constexpr(1), gl.constexpr(max(Fault) + 1)
SILENT, ABSENT, DIFFERS = (gl.constexpr(int(each)) for each in (Fault.SILENT, Fault.ABSENT, Fault.DIFFERS))


@gluon.jit
def threads():
    return gl.arange(0, 32, gl.BlockedLayout([1], [32], [1], [0]))


@gluon.jit
def peek(pointers):
    return gl.inline_asm_elementwise("ld.relaxed.sys.global.b64 $0, [$1];", "=l,l", [pointers], gl.int64, False, 1)


@gluon.jit
def acquire(pointers):
    return gl.inline_asm_elementwise(
        "ld.acquire.sys.global.b64 $0, [$1];", "=l,l,~{memory}", [pointers], gl.int64, False, 1
    )


@gluon.jit
def release(pointers, value, mask):
    gl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ne.b32 p, $3, 0; @p st.release.sys.global.b64 [$1], $2; } // $0",
        "=r,l,l,r,~{memory}",
        [pointers, value, mask.to(gl.int32)],
        gl.int32,
        False,
        1,
    )


@gluon.jit
def fence_for_tma():
    """Between a flag and the data that TMA moves. Triton's own fence covers shared memory only."""
    gl.inline_asm_elementwise("fence.proxy.async.global; // $0", "=r,~{memory}", [], gl.int32, False, 1)


@gluon.jit
def await_tma_writes():
    """`tma.store_wait` tells only that the shared memory has been read."""
    gl.inline_asm_elementwise("cp.async.bulk.wait_group 0; // $0", "=r,~{memory}", [], gl.int32, False, 1)


@gluon.jit
def distance_to(relay, rank):
    """In bytes."""
    return gl.load(relay.ledger + DISTANCES + rank)


@gluon.jit
def stamp_of(relay):
    return (gl.load(relay.ledger + EPOCH) + 1) << EPOCH_SHIFT | relay.signature


@gluon.jit
def tell(relay, whom, word, value):
    """`whom` is a rank, or the number of ranks for all."""
    rank = threads()
    pointers = relay.signals + distance_to(relay, gl.minimum(rank, relay.ranks - 1)) // 8 + word
    release(pointers, value, (rank < relay.ranks) & ((rank == whom) | (whom == relay.ranks)))


@gluon.jit
def await_words(relay, stamp, words, writers, wanted, IF_LATE: gl.constexpr):
    """Whether all were raised. If not, every rank and this one's host are told. A trap would destroy the context."""
    deadline = clock() + gl.load(relay.ledger + TIMEOUT)
    words = gl.where(wanted, words, 0)
    verdict = gl.to_tensor(AWAITED << 8)
    while verdict >> 8 == AWAITED:
        aborted = peek(relay.signals + ABORT + words * 0) != 0
        seen = acquire(relay.signals + words)
        ahead = (seen >> EPOCH_SHIFT) - (stamp >> EPOCH_SHIFT)
        unraised = gl.where(clock() > deadline, IF_LATE, AWAITED)
        found = gl.where(ahead < 0, unraised, gl.where((ahead == 0) & (seen != stamp), DIFFERS, RAISED))
        verdict = gl.max(gl.where(aborted, ABORTED, gl.where(wanted, found, RAISED)) << 8 | writers, 0)
    if verdict >> 8 != RAISED:
        fault = (verdict << 8 | relay.rank).to(gl.int64)
        if verdict >> 8 == ABORTED:
            fault = gl.max(peek(relay.signals + ABORT + words * 0), 0)
        else:
            tell(relay, relay.ranks, ABORT, fault)
        gl.store(relay.report, fault)
    partition_barrier()  # what any thread has acquired, the one that signals on has too
    return verdict >> 8 == RAISED


@gluon.jit
def meet(relay, stamp):
    """Whether every rank has come, to make the same call."""
    tell(relay, relay.ranks, GREETINGS + relay.rank, stamp)
    rank = threads()
    return await_words(relay, stamp, GREETINGS + rank, rank, rank < relay.ranks, ABSENT)


@gluon.jit
def await_pieces(relay, stamp, unit, CONFIG: gl.constexpr):
    index, team = threads() // CONFIG.teams, threads() % CONFIG.teams
    count, source, piece = awaited(relay, unit, index, CONFIG)
    sound = gl.to_tensor(True)
    if count > 0:
        words = flag_of(relay, unit, plane_read(unit, CONFIG), source, piece, team, CONFIG)
        wanted = (index < count) & (team * CONFIG.team_m < unit.stop - unit.row)
        sound = await_words(relay, stamp, words, source, wanted, SILENT)
    return sound


@gluon.jit
def draw_when_ready(relay, tiling, tickets, stamp, sound, CONFIG: gl.constexpr):
    """The CTA's next unit, once all that it reads has arrived; and whether there has still been no fault."""
    unit = relayed_unit(relay, tiling, gl.atomic_add(tickets, 1, sem="relaxed"), CONFIG)
    if exists(unit) & (unit.row < unit.stop):
        if sound:
            sound = await_pieces(relay, stamp, unit, CONFIG)
        if not sound:
            unit = abandoned(unit)
    if CONFIG.collective == "all_gather":
        fence_for_tma()
    return unit, sound


@gluon.jit
def announce(relay, stamp, unit, TEAM: gl.constexpr, CONFIG: gl.constexpr):
    """Raise the flag of what this warp has stored for a peer."""
    await_tma_writes()
    fence_for_tma()
    partition_barrier()  # one thread made the stores, and others raise the flags
    flag = flag_of(relay, unit, plane_written(relay, unit), relay.rank, unit.col // relay.piece_width, TEAM, CONFIG)
    tell(relay, unit.slot, flag, stamp)


@gluon.jit
def leave(relay, tickets):
    """The last CTA readies the ledger for the next call, so a graph's replay needs nothing from the host."""
    if gl.atomic_add(relay.ledger + LEFT, 1, sem="acq_rel") == gl.num_programs(0) - 1:
        gl.store(tickets, 0)
        gl.store(relay.ledger + LEFT, 0)
        gl.store(relay.ledger + EPOCH, gl.load(relay.ledger + EPOCH) + 1)
