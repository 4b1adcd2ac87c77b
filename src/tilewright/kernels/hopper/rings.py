"""Pipelines of shared-memory slots between the warps that fill them and the warps that drain them.

Each slot has a `full` and an `empty` mbarrier. Every partition keeps its own state round a pipeline.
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


class Pipeline(NamedTuple):
    buffers: Any
    full: Any
    empty: Any


class PipelineState(NamedTuple):
    slot: Any
    phase: Any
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
def make_pipeline(buffers, SLOTS: gl.constexpr, readers, CONFIG: gl.constexpr):
    return Pipeline(buffers, allocate_barriers(SLOTS, 1, CONFIG), allocate_barriers(SLOTS, readers, CONFIG))


@gluon.jit
def initial_state():
    return PipelineState(gl.to_tensor(0), gl.to_tensor(0))


@gluon.jit
def advance(pipeline, state):
    wraps = state.slot == pipeline.full.shape[0] - 1
    return PipelineState(gl.where(wraps, 0, state.slot + 1), gl.where(wraps, state.phase ^ 1, state.phase))


@gluon.jit
def wait_empty(pipeline, state):
    mbarrier.wait(pipeline.empty.index(state.slot), state.phase ^ 1)  # passes at once on the first lap


@gluon.jit
def wait_full(pipeline, state):
    mbarrier.wait(pipeline.full.index(state.slot), state.phase)


@gluon.jit
def arrive_full(pipeline, state):
    partition_barrier()  # one thread arrives, for the writes of all
    mbarrier.arrive(pipeline.full.index(state.slot))


@gluon.jit
def arrive_empty(pipeline, state):
    partition_barrier()
    mbarrier.arrive(pipeline.empty.index(state.slot))


@gluon.jit
def release_previous_stage(pipeline, state, pred, CONFIG: gl.constexpr):
    """Of the operand pipeline."""
    empty = pipeline.empty.index(gl.where(state.slot == 0, pipeline.full.shape[0], state.slot) - 1)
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
def make_unit_pipeline(SLOTS: gl.constexpr, CONFIG: gl.constexpr):
    fields = gl.allocate_shared_memory(gl.int32, [SLOTS, UNIT_WORDS], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return make_pipeline(fields, SLOTS, 2 * CONFIG.consumers, CONFIG)


@gluon.jit
def send_unit(pipeline, state, unit):
    field = gl.arange(0, UNIT_WORDS, unit_layout(UNIT_WORDS, gl.num_warps()))
    values = gl.zeros_like(field)
    for index in gl.static_range(UNIT_FIELDS):
        values = gl.where(field == index, unit[index], values)
    wait_empty(pipeline, state)
    pipeline.buffers.index(state.slot).store(values)
    arrive_full(pipeline, state)
    return advance(pipeline, state)


@gluon.jit
def receive_unit(pipeline, state):
    field = gl.arange(0, UNIT_WORDS, unit_layout(UNIT_WORDS, gl.num_warps()))
    wait_full(pipeline, state)
    values = pipeline.buffers.index(state.slot).load(field.type.layout)
    arrive_empty(pipeline, state)
    fields = ()
    for index in gl.static_range(UNIT_FIELDS):
        fields = fields + (gl.sum(gl.where(field == index, values, 0), 0),)
    return Unit(*fields, 0), advance(pipeline, state)
