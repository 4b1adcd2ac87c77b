"""What the ranks of a fused collective signal_ranks each other. Words are always pushed, and every poll is local.

A word is raised by writing the call's stamp to it: its epoch, which counts the arena's calls, over a hash of the call.
So nothing is ever reset. Every CTA greets all ranks and awaits their greetings, which prove that their earlier calls
have ended, and so that their arenas may be overwritten. These functions run on one warp, a word to a thread.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.kernels.arguments import HASH_BITS, ArenaWord, Fault, LocalWord
from tilewright.kernels.relays import abandoned, awaited, collective_unit, flag_of, plane_read, plane_written
from tilewright.kernels.schedules import exists
from tilewright.kernels.tracing import clock
from tilewright.runtime.triton_versions import partition_barrier

ENTRY_BARRIER, ABORT = gl.constexpr(int(ArenaWord.ENTRY_BARRIER)), gl.constexpr(int(ArenaWord.ABORT))
EPOCH, LEFT = gl.constexpr(int(LocalWord.EPOCH)), gl.constexpr(int(LocalWord.LEFT))
TIMEOUT, DISTANCES = gl.constexpr(int(LocalWord.TIMEOUT)), gl.constexpr(int(LocalWord.DISTANCES))
EPOCH_SHIFT = gl.constexpr(HASH_BITS)
# What a poll may find. The highest of a warp's findings counts.
RAISED, AWAITED, ABORTED = gl.constexpr(0), gl.constexpr(1), gl.constexpr(max(Fault) + 1)
SILENT, ABSENT, DIFFERS = (gl.constexpr(int(each)) for each in (Fault.SILENT, Fault.ABSENT, Fault.DIFFERS))


@gluon.jit
def lane_ids():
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
def distance_to(comm, rank):
    """In bytes."""
    return gl.load(comm.local_state + DISTANCES + rank)


@gluon.jit
def stamp_of(comm):
    return (gl.load(comm.local_state + EPOCH) + 1) << EPOCH_SHIFT | comm.signature


@gluon.jit
def signal_ranks(comm, whom, word, value):
    """`whom` is a rank, or the number of ranks for all."""
    rank = lane_ids()
    pointers = comm.signals + distance_to(comm, gl.minimum(rank, comm.ranks - 1)) // 8 + word
    release(pointers, value, (rank < comm.ranks) & ((rank == whom) | (whom == comm.ranks)))


@gluon.jit
def await_words(comm, stamp, words, writers, wanted, IF_LATE: gl.constexpr):
    """Whether all were raised. If not, every rank and this one's host are told. A trap would destroy the context."""
    deadline = clock() + gl.load(comm.local_state + TIMEOUT)
    words = gl.where(wanted, words, 0)
    verdict = gl.to_tensor(AWAITED << 8)
    while verdict >> 8 == AWAITED:
        aborted = peek(comm.signals + ABORT + words * 0) != 0
        seen = acquire(comm.signals + words)
        ahead = (seen >> EPOCH_SHIFT) - (stamp >> EPOCH_SHIFT)
        unraised = gl.where(clock() > deadline, IF_LATE, AWAITED)
        found = gl.where(ahead < 0, unraised, gl.where((ahead == 0) & (seen != stamp), DIFFERS, RAISED))
        verdict = gl.max(gl.where(aborted, ABORTED, gl.where(wanted, found, RAISED)) << 8 | writers, 0)
    if verdict >> 8 != RAISED:
        fault = (verdict << 8 | comm.rank).to(gl.int64)
        if verdict >> 8 == ABORTED:
            fault = gl.max(peek(comm.signals + ABORT + words * 0), 0)
        else:
            signal_ranks(comm, comm.ranks, ABORT, fault)
        gl.store(comm.report, fault)
    partition_barrier()  # what any thread has acquired, the one that signals on has too
    return verdict >> 8 == RAISED


@gluon.jit
def entry_barrier(comm, stamp):
    """Whether every rank has come, to make the same call."""
    signal_ranks(comm, comm.ranks, ENTRY_BARRIER + comm.rank, stamp)
    rank = lane_ids()
    return await_words(comm, stamp, ENTRY_BARRIER + rank, rank, rank < comm.ranks, ABSENT)


@gluon.jit
def await_pieces(comm, stamp, unit, CONFIG: gl.constexpr):
    index, consumer = lane_ids() // CONFIG.consumers, lane_ids() % CONFIG.consumers
    count, source, piece = awaited(comm, unit, index, CONFIG)
    healthy = gl.to_tensor(True)
    if count > 0:
        words = flag_of(comm, unit, plane_read(unit, CONFIG), source, piece, consumer, CONFIG)
        wanted = (index < count) & (consumer * CONFIG.consumer_m < unit.stop - unit.row)
        healthy = await_words(comm, stamp, words, source, wanted, SILENT)
    return healthy


@gluon.jit
def draw_when_ready(comm, tiling, tickets, stamp, healthy, CONFIG: gl.constexpr):
    """The CTA's next unit, once all that it reads has arrived; and whether there has still been no fault."""
    unit = collective_unit(comm, tiling, gl.atomic_add(tickets, 1, sem="relaxed"), CONFIG)
    if exists(unit) & (unit.row < unit.stop):
        if healthy:
            healthy = await_pieces(comm, stamp, unit, CONFIG)
        if not healthy:
            unit = abandoned(unit)
    if CONFIG.collective == "all_gather":
        fence_for_tma()
    return unit, healthy


@gluon.jit
def raise_flag(comm, stamp, unit, CONSUMER: gl.constexpr, CONFIG: gl.constexpr):
    """Raise the flag of what this warp has stored for a peer."""
    await_tma_writes()
    fence_for_tma()
    partition_barrier()  # one thread made the stores, and others raise the flags
    flag = flag_of(comm, unit, plane_written(comm, unit), comm.rank, unit.col // comm.piece_width, CONSUMER, CONFIG)
    signal_ranks(comm, unit.slot, flag, stamp)


@gluon.jit
def end_call(comm, tickets):
    """The last CTA readies the ledger for the next call, so a graph's replay needs nothing from the host."""
    if gl.atomic_add(comm.local_state + LEFT, 1, sem="acq_rel") == gl.num_programs(0) - 1:
        gl.store(tickets, 0)
        gl.store(comm.local_state + LEFT, 0)
        gl.store(comm.local_state + EPOCH, gl.load(comm.local_state + EPOCH) + 1)
