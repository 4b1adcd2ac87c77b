"""The Hopper kernel: a warp-specialised GEMM with one persistent CTA on each SM, whose warps have these roles.

    loader        1 warp; 2 to gather; 4 or 8 if unaligned         draws units, loads A and B        `loader.py`
    scale loader  1 warp, for block scales                         copies them into the stages       `loader.py`
    permuter      2 warps, for 4-bit weights and few rows          reorders the tokens in each stage `decoding.py`
    consumers     1 to 3 warpgroups                                multiply, park or resume, finish  `consumer.py`
    storers       1 warp a consumer; more for an unaligned output  write finished slices out         `epilogue.py`

They meet only at pipelines in shared memory (`pipeline.py`):

    pipeline              `full` is signalled by                `empty` is signalled by
    units                 the loader                            every other role
    operands              both loaders, and the bytes expected  the tile's consumers, in every CTA of the cluster
    staging (a consumer)  that consumer                         its storer, or the bytes that it loads

A quantised weight has one wide consumer, which decodes it (`decoding.py`). If there is a permuter, that waits for the
operands, and signals a second `full` for the consumer.

Consumers cooperate on each tile, or take whole tiles in turn (`consumer_layout.py`). Those that cooperate share B but
never wait for each other. Where a group or the matrix ends above a consumer's rows, nothing is loaded for it, and it
only hands the stages back.

In a cluster the loaders take turns to fill each other's stages. A pair's tickets pass through a mailbox in global
memory: `prepare` zeroes it, the even CTA's loader fills it, and the odd one's empties it.

In a fused collective the loader also waits for peers, and the storers also store to them (`collective.py`).
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from tilewright.kernels.arguments import Edge, Operand
from tilewright.kernels.epilogue import spread
from tilewright.kernels.hopper.collective import end_call, run_collective_loader, run_peer_storer
from tilewright.kernels.hopper.consumer import run_consumer
from tilewright.kernels.hopper.consumer_layout import make_order_barriers
from tilewright.kernels.hopper.decoding import run_permuter
from tilewright.kernels.hopper.epilogue import run_storer
from tilewright.kernels.hopper.loader import run_loader, run_scale_loader
from tilewright.kernels.hopper.pipeline import (
    Pipeline,
    allocate_barriers,
    allocate_buffers,
    allocate_scale_buffers,
    announce_barriers,
    await_barriers,
    cluster_size,
    instruction,
    make_pipeline,
    make_unit_pipeline,
)


@gluon.jit
def make_operand_pipeline(a, bs, CONFIG: gl.constexpr):
    SLOTS: gl.constexpr = CONFIG.stages * CONFIG.planes
    buffers = (allocate_buffers(a, SLOTS * CONFIG.row_blocks, CONFIG.consumer_m, CONFIG.tile_k, CONFIG.a),)
    PANELS: gl.constexpr = len(CONFIG.panels)
    COUNT: gl.constexpr = SLOTS * (PANELS if CONFIG.merges_panels else 1)
    STORED: gl.constexpr = CONFIG.tile_k // CONFIG.packing
    for p in gl.static_range(1 if CONFIG.merges_panels else PANELS):
        buffers = buffers + (allocate_buffers(bs[p], COUNT, CONFIG.panels[p].width, STORED, CONFIG.b),)
    if CONFIG.block_scales is not None:
        buffers = buffers + allocate_scale_buffers(CONFIG)
    WRITERS: gl.constexpr = 1 + (CONFIG.block_scales is not None)
    READERS: gl.constexpr = CONFIG.row_blocks if CONFIG.coding is None else gl.num_warps()
    return make_pipeline(
        buffers, CONFIG.stages, WRITERS, READERS * (cluster_size() if CONFIG.can_cluster else 1), CONFIG
    )


@gluon.jit
def make_staging_pipeline(outputs, CONFIG: gl.constexpr):
    SLOTS: gl.constexpr = CONFIG.staging_slots
    buffers = ()
    for i in gl.static_range(len(CONFIG.outputs)):
        slices = allocate_buffers(
            outputs[i], SLOTS, CONFIG.consumer_m, CONFIG.slice_n * spread(CONFIG, i), CONFIG.outputs[i]
        )
        buffers = buffers + (slices,)
    return make_pipeline(buffers, SLOTS, 1, 1, CONFIG)


@gluon.jit
def play(loaded, finished, stored, comm, log, pipelines, ROLE: gl.constexpr, CONFIG: gl.constexpr):
    """One partition's whole life. The roles are numbered: the consumers, the loader, the storers, any other."""
    a, bs, edge, scales, gather, tiling, schedule, scheduler = loaded
    epilogue, partials = finished
    outputs, c, arena, own_rows = stored
    units, operands, ready, order, staging = pipelines
    STORER: gl.constexpr = ROLE - CONFIG.consumers - 1
    instruction(placeholder("role", ROLE))
    if CONFIG.consumers == ROLE and CONFIG.collective is None:
        run_loader(a, bs, edge, gather, scales, tiling, schedule, scheduler, units, operands, CONFIG)
    else:
        await_barriers()
        if CONFIG.consumers > ROLE:
            run_consumer(epilogue, partials, scales, comm, units, ready, order, staging[ROLE], log, ROLE, CONFIG)
        elif CONFIG.consumers == ROLE:
            run_collective_loader(a, bs, comm, tiling, scheduler.tickets, units, operands, CONFIG)
        elif CONFIG.consumers == STORER and CONFIG.permutes:
            run_permuter(units, operands, ready, CONFIG)
        elif CONFIG.consumers == STORER:
            run_scale_loader(scales, units, operands, CONFIG)
        elif CONFIG.collective is None:
            run_storer(outputs, c, units, staging[STORER], STORER, CONFIG)
        else:
            run_peer_storer(outputs[0], arena, own_rows, comm, units, staging[STORER], STORER, CONFIG)
    instruction("tilewright.leave;")


@gluon.constexpr_function
def placeholder(name, numbers):
    return f"tilewright.{name} {numbers if isinstance(numbers, int) else ', '.join(map(str, numbers))};"


@gluon.jit
def hopper_gemm(
    a_map,
    b0_map,
    b1_map,
    out_map,
    preact0_map,
    preact1_map,
    matrices,
    scales,
    epilogue,
    tiling,
    schedule,
    partials,
    scheduler,
    log,
    c_map,
    c_matrix,
    gather,
    edge_map,
    edge_rows,
    arena_map,
    own_rows_map,
    comm,
    CONFIG: gl.constexpr,
):
    """The kernel's entry: it makes the pipelines, and gives each warp its role.

    B is given as N×K, for its first two panels. Operands and outputs are described in memory order, by descriptor or by
    pointer.

    Descriptors stand alone because Triton cannot pass them in a tuple.
    """
    a = Operand(a_map, matrices[0])
    bs = (Operand(b0_map, matrices[1]), Operand(b1_map, matrices[2]))
    outputs = (Operand(out_map, matrices[3]), Operand(preact0_map, matrices[4]), Operand(preact1_map, matrices[5]))
    c = Operand(c_map, c_matrix)
    own_rows = Operand(own_rows_map, None)
    units = make_unit_pipeline(4 if CONFIG.collective is None else 1, CONFIG)
    operands = make_operand_pipeline(a, bs, CONFIG)
    ready = operands
    if CONFIG.permutes:
        ready = Pipeline(operands.buffers, allocate_barriers(CONFIG.stages, 1, CONFIG), operands.empty)
    order = make_order_barriers(CONFIG)
    CONSUMERS: gl.constexpr = CONFIG.consumers
    staging = [make_staging_pipeline(outputs, CONFIG) for _ in (0, 1, 2)[:CONSUMERS]]  # Triton iterates only tuples
    fence_async_shared()  # TMA must see the barriers initialised
    if CONFIG.can_cluster:
        announce_barriers()

    loaded = (a, bs, Edge(edge_map, edge_rows), scales, gather, tiling, schedule, scheduler)
    finished, stored = (epilogue, partials), (outputs, c, arena_map, own_rows)
    pipelines = (units, operands, ready, order, staging)
    if CONFIG.collective is None:  # a collective has more to do when all roles have ended
        instruction(placeholder("roles", CONFIG.worker_registers))
    ROLES: gl.constexpr = 1 + len(CONFIG.worker_warps)
    gl.warp_specialize(
        [
            (play, (loaded, finished, stored, comm, log, pipelines, ROLE, CONFIG))
            for ROLE in (0, 1, 2, 3, 4, 5, 6)[:ROLES]
        ],
        CONFIG.worker_warps,
        CONFIG.worker_registers,
    )
    if CONFIG.collective is not None:
        end_call(comm, scheduler.tickets)
