"""Rings of shared-memory slots between the warps that fill them and the warps that drain them.

Each slot has a `full` and an `empty` mbarrier. Every partition keeps its own cursor round a ring.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from tilewright.kernels.hopper.clusters import cluster_size
from tilewright.kernels.hopper.marks import arrive_at_ranks, initialise_barriers
from tilewright.kernels.tiles import Unit
from tilewright.runtime.triton_versions import partition_barrier

UNIT_FIELDS = gl.constexpr(len(Unit._fields) - 1)  # only the loader needs `common`
UNIT_WORDS = gl.constexpr(16)  # a buffer's width is a power of two


class Ring(NamedTuple):
    buffers: Any
    full: Any
    empty: Any


class Cursor(NamedTuple):
    slot: Any
    lap: Any
    """The parity of the laps done."""


@gluon.jit
def allocate_barriers(SLOTS: gl.constexpr, arrivals, CONFIG: gl.constexpr):
    barriers = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    if CONFIG.can_cluster:
        initialise_barriers(barriers, arrivals)
    else:
        for slot in gl.static_range(SLOTS):
            mbarrier.init(barriers.index(slot), count=arrivals)
    return barriers


@gluon.jit
def make_ring(buffers, SLOTS: gl.constexpr, readers, CONFIG: gl.constexpr):
    return Ring(buffers, allocate_barriers(SLOTS, 1, CONFIG), allocate_barriers(SLOTS, readers, CONFIG))


@gluon.jit
def first_slot():
    return Cursor(gl.to_tensor(0), gl.to_tensor(0))


@gluon.jit
def next_slot(ring, cursor):
    wraps = cursor.slot == ring.full.shape[0] - 1
    return Cursor(gl.where(wraps, 0, cursor.slot + 1), gl.where(wraps, cursor.lap ^ 1, cursor.lap))


@gluon.jit
def wait_empty(ring, cursor):
    mbarrier.wait(ring.empty.index(cursor.slot), cursor.lap ^ 1)  # passes at once on the first lap


@gluon.jit
def wait_full(ring, cursor):
    mbarrier.wait(ring.full.index(cursor.slot), cursor.lap)


@gluon.jit
def mark_full(ring, cursor):
    partition_barrier()  # one thread arrives, for the writes of all
    mbarrier.arrive(ring.full.index(cursor.slot))


@gluon.jit
def mark_empty(ring, cursor):
    partition_barrier()
    mbarrier.arrive(ring.empty.index(cursor.slot))


@gluon.jit
def release_previous_stage(ring, cursor, pred, CONFIG: gl.constexpr):
    """Of the operand ring."""
    empty = ring.empty.index(gl.where(cursor.slot == 0, ring.full.shape[0], cursor.slot) - 1)
    partition_barrier()
    if CONFIG.can_cluster:
        arrive_at_ranks(empty, gl.where(pred, cluster_size(), 0))
    else:
        mbarrier.arrive(empty, pred=pred)


@gluon.constexpr_function
def unit_layout(words, warps):
    """Every thread holds all the fields."""
    return gl.BlockedLayout([words], [32], [warps], [0])


@gluon.jit
def make_unit_ring(SLOTS: gl.constexpr, CONFIG: gl.constexpr):
    fields = gl.allocate_shared_memory(gl.int32, [SLOTS, UNIT_WORDS], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return make_ring(fields, SLOTS, 2 * CONFIG.teams, CONFIG)


@gluon.jit
def send_unit(ring, cursor, unit):
    field = gl.arange(0, UNIT_WORDS, unit_layout(UNIT_WORDS, gl.num_warps()))
    values = gl.zeros_like(field)
    for index in gl.static_range(UNIT_FIELDS):
        values = gl.where(field == index, unit[index], values)
    wait_empty(ring, cursor)
    ring.buffers.index(cursor.slot).store(values)
    mark_full(ring, cursor)
    return next_slot(ring, cursor)


@gluon.jit
def receive_unit(ring, cursor):
    field = gl.arange(0, UNIT_WORDS, unit_layout(UNIT_WORDS, gl.num_warps()))
    wait_full(ring, cursor)
    values = ring.buffers.index(cursor.slot).load(field.type.layout)
    mark_empty(ring, cursor)
    fields = ()
    for index in gl.static_range(UNIT_FIELDS):
        fields = fields + (gl.sum(gl.where(field == index, values, 0), 0),)
    return Unit(*fields, 0), next_slot(ring, cursor)
