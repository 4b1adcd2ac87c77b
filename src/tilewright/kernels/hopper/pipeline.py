"""What the Hopper kernel's warps share: pipelines in shared memory, their buffers, and the cluster.

A pipeline is a circular queue of slots between the warps that fill them and the warps that drain them. Each slot has a
`full` and an `empty` mbarrier, and each partition keeps its own `PipelineState`. A buffer keeps its matrix's own order,
whichever that is.

A cluster is CTAs on neighbouring tiles that load their common operands once. Two CTAs have A or B in common, as each
unit says. Four lie in a square, where the lowest bit of a rank picks the column. All walk the same steps, and the two
that need a block take turns to multicast it. So a stage is empty only when every CTA's consumers have released it.
Clustering is a choice of the launch, and the same kernel also runs without.

Gluon lacks some of the instructions for this. Each is written as a `tilewright.*` PTX placeholder round the nearest one
that it has, and `runtime/ptx_edits.py` rewrites that.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from tilewright.kernels.matrices import block_of
from tilewright.kernels.scales import scales_across
from tilewright.kernels.tiles import Unit
from tilewright.runtime.triton_versions import partition_barrier, tma_load

UNIT_FIELDS = gl.constexpr(len(Unit._fields) - 1)  # only the loader needs `common`
UNIT_WORDS = gl.constexpr(16)  # a buffer's width is a power of two


@gluon.jit
def instruction(PTX: gl.constexpr):
    """Emit PTX that has no operands."""
    gl.inline_asm_elementwise(PTX + " // $0", "=r,~{memory}", [], gl.int32, False, 1)


@gluon.jit
def tma_fetch(descriptor, at, barrier, buffer, ranks):
    """Start a TMA load. `ranks` is None, or the mask of the cluster's CTAs that all get the block."""
    if ranks is None:
        tma_load(descriptor, at, barrier, buffer)
    else:
        gl.inline_asm_elementwise("tilewright.multicast $1; // $0", "=r,h,~{memory}", [ranks], gl.int32, False, 1)
        tma_load(descriptor, at, barrier, buffer)
        instruction("tilewright.end;")


@gluon.jit
def tma_prefetch(descriptor, at, barrier, buffer, ranks):
    """Prefetch a block into L2. The barrier and the buffer only complete the placeholder, and are left alone."""
    instruction("tilewright.prefetch;")
    tma_load(descriptor, at, barrier, buffer)
    instruction("tilewright.end;")


@gluon.jit
def arrive_at_ranks(barrier, ranks):
    """Arrive at this barrier in each of the cluster's first `ranks` CTAs."""
    rank = gl.arange(0, 32 * gl.num_warps(), gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    gl.inline_asm_elementwise(
        "tilewright.arrive_at $1, $2; // $0", "=r,r,r,~{memory}", [rank, ranks], gl.int32, False, 1
    )
    mbarrier.arrive(barrier)
    instruction("tilewright.end;")


@gluon.jit
def begin_by_warps(wanted):
    """Until the placeholder ends there are no thread barriers, and each warp arrives for itself, if `wanted`."""
    wanted = gl.to_tensor(wanted).to(gl.int32)
    gl.inline_asm_elementwise("tilewright.by_warps $1; // $0", "=r,r,~{memory}", [wanted], gl.int32, False, 1)


@gluon.jit
def expect_bytes(barrier, count):
    """Arrive at an mbarrier, and tell it to expect a number of bytes that is known only at run time."""
    count = gl.to_tensor(count)
    gl.inline_asm_elementwise("tilewright.expect $1; // $0", "=r,r,~{memory}", [count], gl.int32, False, 1)
    mbarrier.expect(barrier, 16)
    instruction("tilewright.end;")


@gluon.jit
def initialise_barriers(barriers, arrivals):
    """Initialise mbarriers with an arrival count that is known only at run time."""
    SLOTS: gl.constexpr = barriers.shape[0]
    count = gl.to_tensor(arrivals)
    gl.inline_asm_elementwise("tilewright.initialise $1; // $0", "=r,r,~{memory}", [count], gl.int32, False, 1)
    for slot in gl.static_range(SLOTS):
        mbarrier.init(barriers.index(slot), count=1)
    instruction("tilewright.end;")


@gluon.jit
def await_barriers():
    """Wait until this CTA's mbarriers are initialised. Each role calls this once, before it uses shared memory."""
    instruction("tilewright.ready;")


@gluon.jit
def cluster_size():
    return gl.inline_asm_elementwise("mov.u32 $0, %cluster_nctarank;", "=r", [], gl.int32, True, 1)


@gluon.jit
def announce_barriers():
    """Tell the cluster that this CTA's mbarriers are initialised. The other warps have arrived on entry."""
    if cluster_size() > 1:
        instruction("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed.aligned;")


@gluon.jit
def await_cluster_barriers():
    """Wait until every CTA of the cluster has initialised its mbarriers."""
    if cluster_size() > 1:
        instruction("barrier.cluster.wait.aligned;")


@gluon.jit
def with_partner(BIT: gl.constexpr):
    """The multicast mask of this CTA and of the one whose rank differs in this bit."""
    rank = gl.program_id(0) & (cluster_size() - 1)
    return ((1 << rank) | (1 << (rank ^ (1 << BIT)))).to(gl.int16)


@gluon.jit
def has_turn(step, BIT: gl.constexpr):
    """Whether this CTA, and not its partner, multicasts this step's block."""
    return (step ^ (gl.program_id(0) >> BIT)) & 1 == 0


@gluon.constexpr_function
def buffer_layout(shape, dtype):
    return gl.NVMMASharedLayout.get_default_for(list(shape), dtype)


@gluon.jit
def allocate_buffers(operand, COUNT: gl.constexpr, ROWS: gl.constexpr, COLS: gl.constexpr, ACCESS: gl.constexpr):
    DTYPE: gl.constexpr = operand.descriptor.dtype if ACCESS.tma else operand.matrix.base.dtype.element_ty
    RUNS: gl.constexpr = COLS if ACCESS.transposed else ROWS
    RUN: gl.constexpr = ROWS if ACCESS.transposed else COLS
    # TMA addresses two batch dimensions too.
    return gl.allocate_shared_memory(DTYPE, [COUNT, 1, 1, RUNS, RUN], buffer_layout([1, 1, RUNS, RUN], DTYPE))


@gluon.jit
def as_runs(buffer):
    """The buffer as a matrix in memory order, each of whose rows is a contiguous run."""
    return buffer.reshape([buffer.shape[2], buffer.shape[3]])


@gluon.jit
def as_matrix(buffer, ACCESS: gl.constexpr):
    """The buffer as rows and columns of its matrix."""
    view = as_runs(buffer)
    if ACCESS.transposed:
        view = view.permute((1, 0))
    return view


@gluon.jit
def panel_buffer(pipeline, slot, PANEL: gl.constexpr, CONFIG: gl.constexpr):
    """The buffer of one panel of B in a stage. Panels that are multiplied as one lie side by side."""
    if CONFIG.merges_panels:
        buffer = pipeline.buffers[1].index(slot * len(CONFIG.panels) + PANEL)
    else:
        buffer = pipeline.buffers[1 + PANEL].index(slot)
    return buffer


@gluon.jit
def mma_operands(pipeline, a_slot, b_slot, ROW_BLOCK: gl.constexpr, PANEL: gl.constexpr, CONFIG: gl.constexpr):
    """The left and right operands of one consumer's product with one panel. A stage has a slot for each plane."""
    left = as_matrix(pipeline.buffers[0].index(a_slot * CONFIG.row_blocks + ROW_BLOCK), CONFIG.a)
    right = as_matrix(panel_buffer(pipeline, b_slot, PANEL, CONFIG), CONFIG.b)
    if CONFIG.swapped:
        left, right = right, left
    return left, right.permute((1, 0))


@gluon.constexpr_function
def copy_layout(length, warps, per_thread):
    """The layout for copying runs of this length, in which a warp's threads lie side by side in memory."""
    along = min(32, length // per_thread)
    return gl.BlockedLayout([1, per_thread], [32 // along, along], [warps, 1], [1, 0])


@gluon.jit
def index_vectors(ROWS: gl.constexpr, COLS: gl.constexpr, LAYOUT: gl.constexpr):
    """The row and column numbers of a tensor of this shape and layout."""
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
    cols = gl.arange(0, COLS, gl.SliceLayout(0, LAYOUT))[None, :]
    return rows, cols


@gluon.jit
def block_at(unit, row, col, ROWS: gl.constexpr, COLS: gl.constexpr, LAYOUT: gl.constexpr):
    rows, cols = index_vectors(ROWS, COLS, LAYOUT)
    return block_of(unit, row, col, rows, cols)


@gluon.jit
def allocate_scale_buffers(CONFIG: gl.constexpr):
    """The buffers for A's and each panel's block scales.

    They follow the operands' in the pipeline, in the same order.
    """
    LAYOUT: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    buffers = (gl.allocate_shared_memory(gl.float32, [CONFIG.stages * CONFIG.row_blocks, CONFIG.consumer_m], LAYOUT),)
    for p in gl.static_range(len(CONFIG.panels)):
        buffers = buffers + (gl.allocate_shared_memory(gl.float32, [CONFIG.stages, scales_across(CONFIG, p)], LAYOUT),)
    return buffers


class Pipeline(NamedTuple):
    buffers: Any
    full: Any
    empty: Any


class PipelineState(NamedTuple):
    """One partition's position in a pipeline."""

    slot: Any
    phase: Any
    """The mbarrier phase, which flips each time the slot wraps round."""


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
def make_pipeline(buffers, SLOTS: gl.constexpr, WRITERS: gl.constexpr, readers, CONFIG: gl.constexpr):
    return Pipeline(buffers, allocate_barriers(SLOTS, WRITERS, CONFIG), allocate_barriers(SLOTS, readers, CONFIG))


@gluon.jit
def initial_state():
    return PipelineState(gl.to_tensor(0), gl.to_tensor(0))


@gluon.jit
def advance(pipeline, state):
    wraps = state.slot == pipeline.full.shape[0] - 1
    return PipelineState(gl.where(wraps, 0, state.slot + 1), gl.where(wraps, state.phase ^ 1, state.phase))


@gluon.jit
def wait_empty(pipeline, state):
    mbarrier.wait(pipeline.empty.index(state.slot), state.phase ^ 1)  # passes at once the first time round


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
    """Tell the loader that the previous operand stage may be refilled. In a cluster, tell every CTA's loader."""
    empty = pipeline.empty.index(gl.where(state.slot == 0, pipeline.full.shape[0], state.slot) - 1)
    partition_barrier()
    if CONFIG.can_cluster:
        arrive_at_ranks(empty, gl.where(pred, cluster_size(), 0))
    else:
        mbarrier.arrive(empty, pred=pred)


@gluon.constexpr_function
def unit_layout(words, warps):
    """The layout in which every thread holds all of a unit's fields."""
    return gl.BlockedLayout([words], [32], [warps], [0])


@gluon.jit
def make_unit_pipeline(SLOTS: gl.constexpr, CONFIG: gl.constexpr):
    """The pipeline through which the loader hands each unit to every other role."""
    fields = gl.allocate_shared_memory(gl.int32, [SLOTS, UNIT_WORDS], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return make_pipeline(fields, SLOTS, 1, len(CONFIG.worker_warps), CONFIG)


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
