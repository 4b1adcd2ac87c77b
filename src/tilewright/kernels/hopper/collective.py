"""The Hopper kernel's roles in a fused collective, and the signals between ranks.

Signals are 64-bit words, which are always pushed, so every poll is local. A word is raised by writing the call's stamp
to it: its epoch, which counts the arena's calls, over a hash of the call. So nothing is ever reset. The functions that
signal run on one warp, a word to a thread.

The loader does all the waiting for peers. The storers are peer storers: they also bring blocks into the staging
pipeline, and store to peers. One offers each slot before its consumer may use it: with a block of what the unit sums,
or else empty. The consumer hands every slot back, the last of a slice with the result in it.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from tilewright.kernels.arguments import HASH_BITS, ArenaWord, Edge, Fault, LocalWord
from tilewright.kernels.epilogue import finish
from tilewright.kernels.hopper.collective_schedule import (
    OUTPUT,
    abandoned,
    awaited,
    collective_unit,
    count_slices,
    flag_of,
    output_row,
    plane_read,
    plane_written,
)
from tilewright.kernels.hopper.epilogue import offer_blocks, stage_outputs, write_slice
from tilewright.kernels.hopper.loader import load_steps
from tilewright.kernels.hopper.pipeline import (
    advance,
    arrive_empty,
    arrive_full,
    as_runs,
    block_at,
    copy_layout,
    initial_state,
    receive_unit,
    send_unit,
    wait_empty,
    wait_full,
)
from tilewright.kernels.matrices import batch_offset, coordinates, down, window_on
from tilewright.kernels.schedules import exists
from tilewright.kernels.tiles import has_rows
from tilewright.kernels.tracing import clock
from tilewright.runtime.triton_versions import partition_barrier, tma_store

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
    """Order a flag and the global memory that TMA moves. Triton's own fence covers shared memory only."""
    gl.inline_asm_elementwise("fence.proxy.async.global; // $0", "=r,~{memory}", [], gl.int32, False, 1)


@gluon.jit
def await_tma_writes():
    """Wait until TMA's stores have landed. `tma.store_wait` tells only that the shared memory has been read."""
    gl.inline_asm_elementwise("cp.async.bulk.wait_group 0; // $0", "=r,~{memory}", [], gl.int32, False, 1)


@gluon.jit
def distance_to(comm, rank):
    """The bytes from this rank's arena to that of `rank`."""
    return gl.load(comm.local_state + DISTANCES + rank)


@gluon.jit
def stamp_of(comm):
    """The value of a raised word in this call."""
    return (gl.load(comm.local_state + EPOCH) + 1) << EPOCH_SHIFT | comm.signature


@gluon.jit
def signal_ranks(comm, whom, word, value):
    """Write a word of a peer's arena. `whom` is a rank, or the number of ranks for all."""
    rank = lane_ids()
    pointers = comm.signals + distance_to(comm, gl.minimum(rank, comm.ranks - 1)) // 8 + word
    release(pointers, value, (rank < comm.ranks) & ((rank == whom) | (whom == comm.ranks)))


@gluon.jit
def await_words(comm, stamp, words, writers, wanted, IF_LATE: gl.constexpr):
    """Poll the `wanted` words until the deadline, and return whether all were raised.

    If not, every rank and this one's host are told. A trap would destroy the context.
    """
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
    """Signal all ranks and wait for theirs. Returns whether every rank has come, to make the same call.

    That proves that their earlier calls have ended, and so that their arenas may be overwritten.
    """
    signal_ranks(comm, comm.ranks, ENTRY_BARRIER + comm.rank, stamp)
    rank = lane_ids()
    return await_words(comm, stamp, ENTRY_BARRIER + rank, rank, rank < comm.ranks, ABSENT)


@gluon.jit
def await_pieces(comm, stamp, unit, CONFIG: gl.constexpr):
    """Wait for the flags of all that a unit reads from peers. Returns whether they came."""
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
    """Count this CTA out. The last readies the local state for the next call, so a graph's replay needs no host."""
    if gl.atomic_add(comm.local_state + LEFT, 1, sem="acq_rel") == gl.num_programs(0) - 1:
        gl.store(tickets, 0)
        gl.store(comm.local_state + LEFT, 0)
        gl.store(comm.local_state + EPOCH, gl.load(comm.local_state + EPOCH) + 1)


@gluon.jit
def run_collective_loader(a, bs, comm, tiling, tickets, units, operands, CONFIG: gl.constexpr):
    """The loader of a fused collective.

    It does all of the CTA's waiting for peers, so the other warps always finish what they were given.
    """
    stamp = stamp_of(comm)
    healthy = entry_barrier(comm, stamp)
    unit_state = initial_state()
    state = initial_state()
    going = gl.to_tensor(True)
    while going:
        wait_empty(units, unit_state)  # or one CTA would hoard the units that need no loads
        unit, healthy = draw_when_ready(comm, tiling, tickets, stamp, healthy, CONFIG)
        going = exists(unit)
        if (unit.row < unit.stop) | ~going:
            unit_state = send_unit(units, unit_state, unit)
            state = load_steps(a, bs, Edge(None, None), None, None, (), operands, state, unit, 0, CONFIG)


@gluon.jit
def take_block(pipeline, state, LAYOUT: gl.constexpr):
    wait_empty(pipeline, state)
    return as_runs(pipeline.buffers[0].index(state.slot)).load(LAYOUT).to(gl.float32)


@gluon.jit
def sum_blocks(epilogue, comm, pipeline, state, unit, row, CONFIG: gl.constexpr):
    """A consumer's part in a unit with no mainloop: sum the blocks that its storer brings, in fp32 and rank order."""
    LAYOUT: gl.constexpr = copy_layout(
        CONFIG.slice_n, gl.num_warps(), 128 // pipeline.buffers[0].dtype.primitive_bitwidth
    )
    for index in range(count_slices(comm, unit, CONFIG)):
        total = take_block(pipeline, state, LAYOUT)
        for _ in range(1, unit.partials):
            fence_async_shared()  # the barrier does not wait for loads, and TMA would overtake them
            arrive_full(pipeline, state)
            state = advance(pipeline, state)
            total += take_block(pipeline, state, LAYOUT)
        if unit.partials == 0:
            total = gl.full(total.shape, float("nan"), gl.float32, LAYOUT)
        elif CONFIG.collective != "all_gather" and unit.slot == OUTPUT:
            col = gl.multiple_of(unit.col + index * CONFIG.slice_n, 32)
            block = block_at(unit, output_row(comm, row, CONFIG), col, CONFIG.consumer_m, CONFIG.slice_n, LAYOUT)
            total = finish((total,), epilogue, block, CONFIG)[0]
        stage_outputs((total,), pipeline, state, CONFIG)
        state = advance(pipeline, state)
    return state


@gluon.jit
def send_scales(gathered, comm, unit, row, CONFIG: gl.constexpr):
    """Store the rows' scales where the peer's epilogue reads them.

    The peer storer's flag covers them, as it follows the consumer's last slot.
    """
    # With the row added first, no product with a stride can be hoisted, to take registers from the mainloop.
    rows = row + gl.arange(0, CONFIG.consumer_m, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    own, present = comm.own_scales, rows < unit.stop
    scales = gl.load(own.base + batch_offset(own, unit) + down(own, unit, rows - comm.rank * comm.shard), present)
    at_peer = gathered.base + distance_to(comm, unit.slot) // 4
    gl.store(at_peer + batch_offset(gathered, unit) + down(gathered, unit, rows), scales, present)


@gluon.jit
def forward_blocks(epilogue, comm, pipeline, state, unit, row, CONFIG: gl.constexpr):
    """Hand blocks back untouched. Rows of 8 bits only pose as the output's dtype, so nothing may convert them."""
    if CONFIG.late_scales is not None and unit.col == 0:
        send_scales(epilogue.row_scales, comm, unit, row, CONFIG)
    for _ in range(count_slices(comm, unit, CONFIG)):
        wait_empty(pipeline, state)
        arrive_full(pipeline, state)
        state = advance(pipeline, state)
    return state


@gluon.jit
def in_arena(arena, comm, unit, distance, plane, source, row, col):
    """The windowed descriptor's coordinates of a block in the arena that lies `distance` bytes away.

    An arena's plane has a matrix for each lead, with a shard's worth of rows for each source.
    """
    ITEM_BYTES: gl.constexpr = arena.dtype.primitive_bitwidth // 8
    shards = ((plane * comm.leads + unit.inner) * comm.ranks + source - unit.outer).to(gl.int64)
    return window_on(arena, distance // ITEM_BYTES + shards * comm.shard * arena.strides[2], row, unit.stop, col)


@gluon.jit
def offer(arena, own_rows, comm, pipeline, state, unit, row, item, CONFIG: gl.constexpr):
    """Hand the consumer a slot, with the unit's block number `item` in it if the unit reads any."""
    if unit.partials == 0:
        arrive_empty(pipeline, state)
    else:
        col = unit.col + item // unit.partials * CONFIG.slice_n
        if CONFIG.collective == "all_gather":
            at = coordinates(own_rows, unit, row - comm.rank * comm.shard, col, CONFIG.a)
            offer_blocks(own_rows.descriptor, (at,), pipeline, state, 0)
        else:
            source = gl.where(unit.partials == 1, unit.outer, item % unit.partials)
            at = in_arena(arena, comm, unit, 0, plane_read(unit, CONFIG), source, row, col)
            offer_blocks(arena, (at,), pipeline, state, 0)


@gluon.jit
def deliver(output, arena, comm, buffer, unit, row, col, distance, CONFIG: gl.constexpr):
    """Store a finished slice to the output, to one rank's arena, or to every rank's."""
    if unit.slot == OUTPUT:
        write_slice(output, buffer, unit, output_row(comm, row, CONFIG), col, CONFIG.outputs[0])
    elif CONFIG.collective == "all_reduce" and unit.slot == comm.ranks:
        for step in range(comm.ranks):
            to_peer = distance_to(comm, (comm.rank + 1 + step) % comm.ranks)
            tma_store(
                arena, in_arena(arena, comm, unit, to_peer, plane_written(comm, unit), comm.rank, row, col), buffer
            )
    else:
        tma_store(arena, in_arena(arena, comm, unit, distance, 0, comm.rank, row, col), buffer)
    tma.store_wait(0)


@gluon.jit
def store_collective_unit(output, arena, own_rows, comm, pipeline, state, unit, row, CONFIG: gl.constexpr):
    blocks = gl.maximum(unit.partials, 1)
    items = count_slices(comm, unit, CONFIG) * blocks
    distance = distance_to(comm, gl.maximum(unit.slot, 0) % comm.ranks)
    fence_for_tma()  # the loader has seen the flags
    ahead = state
    for item in range(gl.minimum(items, CONFIG.staging_slots)):
        offer(arena, own_rows, comm, pipeline, ahead, unit, row, item, CONFIG)
        ahead = advance(pipeline, ahead)
    for item in range(items):
        wait_full(pipeline, state)
        if item % blocks == blocks - 1:
            col = unit.col + item // blocks * CONFIG.slice_n
            deliver(output, arena, comm, pipeline.buffers[0].index(state.slot), unit, row, col, distance, CONFIG)
        if item + CONFIG.staging_slots < items:
            offer(arena, own_rows, comm, pipeline, state, unit, row, item + CONFIG.staging_slots, CONFIG)
        state = advance(pipeline, state)
    return state


@gluon.jit
def run_peer_storer(output, arena, own_rows, comm, units, pipeline, CONSUMER: gl.constexpr, CONFIG: gl.constexpr):
    stamp = stamp_of(comm)
    state = initial_state()
    unit, unit_state = receive_unit(units, initial_state())
    while exists(unit):
        if has_rows(unit, CONSUMER * CONFIG.consumer_m, CONFIG):
            state = store_collective_unit(
                output, arena, own_rows, comm, pipeline, state, unit, unit.row + CONSUMER * CONFIG.consumer_m, CONFIG
            )
            if unit.slot != OUTPUT:
                raise_flag(comm, stamp, unit, CONSUMER, CONFIG)
        unit, unit_state = receive_unit(units, unit_state)
