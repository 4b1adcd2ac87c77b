"""A consumer: the warpgroup that multiplies one block of a tile's rows, and then finishes or parks them.

There is one accumulator for each panel of B. With swapped operands the tensor cores compute its transpose: the panel
takes their 64-row side, and a few rows of A their fine-grained one. There are two mainloops: `multiply_async` leaves
the whole sum to the tensor cores, and `multiply_and_promote`, for FP8 and for fp32's planes, only each step's.
Quantised weights have a third, in `decoding.py`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_init,
    warpgroup_mma_wait,
)

from tilewright.kernels.hopper.collective import forward_blocks, sum_blocks
from tilewright.kernels.hopper.consumer_layout import (
    Order,
    await_order,
    is_own,
    outlasts_other,
    pass_order,
    row_block_of,
    state_after,
)
from tilewright.kernels.hopper.decoding import multiply_decoded
from tilewright.kernels.hopper.epilogue import load_early, stage_partial, stage_tile
from tilewright.kernels.hopper.pipeline import (
    PipelineState,
    advance,
    index_vectors,
    initial_state,
    instruction,
    mma_operands,
    receive_unit,
    release_previous_stage,
    wait_full,
)
from tilewright.kernels.partials import add_parked, await_flag, await_flags, park
from tilewright.kernels.pdl import pdl_wait
from tilewright.kernels.planes import PRODUCTS, plane_in
from tilewright.kernels.schedules import exists, slot_behind
from tilewright.kernels.tiles import has_rows
from tilewright.kernels.tracing import now, record

FLAGS_AT_ONCE = gl.constexpr(32)


@gluon.jit
def zero_accumulators(pipeline, CONFIG: gl.constexpr):
    BITS: gl.constexpr = pipeline.buffers[0].dtype.primitive_bitwidth
    accs = ()
    for p in gl.static_range(len(CONFIG.panels)):
        accs = accs + (zero_accumulator(CONFIG.panels[p].width, BITS, CONFIG),)
    return accs


@gluon.jit
def zero_accumulator(WIDTH: gl.constexpr, BITS: gl.constexpr, CONFIG: gl.constexpr):
    ROWS: gl.constexpr = WIDTH if CONFIG.swapped else CONFIG.consumer_m
    COLS: gl.constexpr = CONFIG.consumer_m if CONFIG.swapped else WIDTH
    DTYPE: gl.constexpr = gl.int32 if CONFIG.integers else gl.float32
    return gl.zeros(
        [ROWS, COLS], DTYPE, gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, COLS, 256 // BITS])
    )


@gluon.jit
def multiply_async(accs, pipeline, state, steps, order, ROW_BLOCK: gl.constexpr, CONFIG: gl.constexpr):
    """The WGMMA mainloop.

    WGMMA reads shared memory itself, so a stage is released one step late, when its products are done.
    """
    PANELS: gl.constexpr = len(accs)
    pending = [warpgroup_mma_init(acc) for acc in accs]
    gl.assume(steps > 0)  # a path round the loop would make ptxas serialise every WGMMA
    for step in range(steps):
        wait_full(pipeline, state)
        if CONFIG.a.gathered or CONFIG.copies_words:
            fence_async_shared()  # the loader cannot, as it does not wait for its copies
        if CONFIG.merges_panels:
            instruction("tilewright.merge;")
        issued = ()
        for p in gl.static_range(PANELS):
            left, right = mma_operands(pipeline, state.slot, state.slot, ROW_BLOCK, p, CONFIG)
            issued = issued + (warpgroup_mma(left, right, pending[p], is_async=True),)
        pending = [warpgroup_mma_init(warpgroup_mma_wait(PANELS, (each,))) for each in issued]
        if CONFIG.merges_panels:
            instruction("tilewright.end;")
        release_previous_stage(pipeline, state, step > 0, CONFIG)
        state = advance(pipeline, state)
    pass_order(order, CONFIG)  # now, so that the next products queue behind the last of these
    accs = [warpgroup_mma_wait(0, (each,)) for each in pending]
    release_previous_stage(pipeline, state, True, CONFIG)
    return accs, state


@gluon.jit
def read_scales(buffer, acc, DOWN: gl.constexpr):
    return buffer.load(gl.SliceLayout(1 if DOWN else 0, acc.type.layout)).expand_dims(1 if DOWN else 0)


@gluon.jit
def read_factors(acc, pipeline, state, ROW_BLOCK: gl.constexpr, PANEL: gl.constexpr, CONFIG: gl.constexpr):
    """The products of a step's block scales, for one panel's sums."""
    FIRST: gl.constexpr = 1 + len(CONFIG.panels)
    rows = pipeline.buffers[FIRST].index(state.slot * CONFIG.row_blocks + ROW_BLOCK)
    cols = pipeline.buffers[FIRST + 1 + PANEL].index(state.slot)
    return read_scales(rows, acc, not CONFIG.swapped) * read_scales(cols, acc, CONFIG.swapped)


@gluon.jit
def await_stage(accs, pipeline, state, ROW_BLOCK: gl.constexpr, CONFIG: gl.constexpr):
    """Wait until a stage is full. Where a panel has one scale, it returns each panel's factors, which are few."""
    wait_full(pipeline, state)
    factors = ()
    for p in gl.static_range(len(accs) if CONFIG.block_scales == "panel" else 0):
        factors = factors + (read_factors(accs[p], pipeline, state, ROW_BLOCK, p, CONFIG),)
    return factors


@gluon.jit
def promote(acc, sums, factors, PANEL: gl.constexpr, CONFIG: gl.constexpr):
    """Add one step's sums to an fp32 accumulator, times its factors if it has any."""
    acc = acc + sums if CONFIG.block_scales is None else gl.fma(sums, factors[PANEL], acc)
    if len(CONFIG.panels) > PANEL + 1:  # a use, or the compilers may move the additions past the next WGMMA
        acc = warpgroup_mma_wait(0, (acc,))
    return acc


@gluon.jit
def issue_step(sums, keeps, pipeline, state, ROW_BLOCK: gl.constexpr, PANEL: gl.constexpr, CONFIG: gl.constexpr):
    """Start a panel's products for one step, in the registers of `sums`: one product, or the six of the planes."""
    first = state.slot * CONFIG.planes
    for product in gl.static_range(0 if CONFIG.planes > 1 else PRODUCTS - 1, PRODUCTS):
        left, right = mma_operands(
            pipeline, first + plane_in(product, 0), first + plane_in(product, 1), ROW_BLOCK, PANEL, CONFIG
        )
        sums = warpgroup_mma(
            left, right, sums, use_acc=True if CONFIG.planes > 1 and product > 0 else keeps, is_async=True
        )
    return sums


@gluon.jit
def multiply_and_promote(accs, pipeline, state, steps, order, ROW_BLOCK: gl.constexpr, CONFIG: gl.constexpr):
    """The mainloop that sums each step afresh and adds it in fp32. Tensor cores truncate, to about 14 bits in FP8.

    That addition leaves the tensor cores to the other consumer. Panels take turns, so that one panel's worth of
    registers holds the step. With many stages, a consumer waits for the next one and releases the last one while a
    product is in flight. That holds a stage longer, which costs a dense product with three stages about 3%.
    """
    PANELS: gl.constexpr = len(accs)
    TWINS: gl.constexpr = CONFIG.panels[0].width == CONFIG.panels[PANELS - 1].width
    LOOKS_AHEAD: gl.constexpr = CONFIG.stages > 3 or CONFIG.grouped  # groups were measured faster so, even with three
    never = steps < 0
    if LOOKS_AHEAD:
        awaited = await_stage(accs, pipeline, state, ROW_BLOCK, CONFIG)
    for step in range(steps):
        if not LOOKS_AHEAD:
            awaited = await_stage(accs, pipeline, state, ROW_BLOCK, CONFIG)
        following = advance(pipeline, state)
        updated, factors = (), awaited
        sums = gl.zeros_like(accs[0])
        for p in gl.static_range(PANELS):
            if p > 0 and TWINS:  # unless it must reuse the registers, ptxas starts it among the additions, and spills
                pending = issue_step(sums, never, pipeline, state, ROW_BLOCK, p, CONFIG)
            else:
                pending = issue_step(gl.zeros_like(accs[p]), False, pipeline, state, ROW_BLOCK, p, CONFIG)
            if CONFIG.block_scales == "column":  # there are as many as sums, so they are made while the product runs
                factors = factors + (read_factors(accs[p], pipeline, state, ROW_BLOCK, p, CONFIG),)
            if LOOKS_AHEAD and p == 0:
                release_previous_stage(pipeline, state, step > 0, CONFIG)
            if LOOKS_AHEAD and p == PANELS - 1:
                more = step + 1 < steps
                ahead = PipelineState(
                    gl.where(more, following.slot, state.slot), gl.where(more, following.phase, state.phase)
                )
                awaited = await_stage(accs, pipeline, ahead, ROW_BLOCK, CONFIG)
            sums = warpgroup_mma_wait(0, (pending,))
            if not LOOKS_AHEAD and p == PANELS - 1:
                release_previous_stage(pipeline, following, True, CONFIG)
            updated = updated + (promote(accs[p], sums, factors, p, CONFIG),)
        accs, state = updated, following
    pass_order(order, CONFIG)
    if LOOKS_AHEAD:
        release_previous_stage(pipeline, state, True, CONFIG)
    return accs, state


@gluon.jit
def multiply(accs, pipeline, state, steps, order, ROW_BLOCK: gl.constexpr, CONFIG: gl.constexpr):
    if CONFIG.promotes:
        accs, state = multiply_and_promote(accs, pipeline, state, steps, order, ROW_BLOCK, CONFIG)
    else:
        accs, state = multiply_async(accs, pipeline, state, steps, order, ROW_BLOCK, CONFIG)
    return accs, state


@gluon.jit
def skip_steps(pipeline, state, steps, CONFIG: gl.constexpr):
    """Release a unit's stages unread, for a consumer that has no rows in it."""
    for _ in range(steps):
        wait_full(pipeline, state)
        state = advance(pipeline, state)
        release_previous_stage(pipeline, state, True, CONFIG)
    return state


@gluon.jit
def place_in_tile(acc, ROW_BLOCK: gl.constexpr, PANEL: gl.constexpr, CONFIG: gl.constexpr):
    LAYOUT: gl.constexpr = acc.type.layout
    rows, cols = index_vectors(acc.shape[0], acc.shape[1], LAYOUT)
    if CONFIG.swapped:
        rows, cols = cols, rows
    return ROW_BLOCK * CONFIG.consumer_m + rows, CONFIG.panels[PANEL].start + cols


@gluon.jit
def places_in_tile(accs, ROW_BLOCK: gl.constexpr, CONFIG: gl.constexpr):
    places = ()
    for p in gl.static_range(len(accs)):
        places = places + (place_in_tile(accs[p], ROW_BLOCK, p, CONFIG),)
    return places


@gluon.jit
def take_from(accs, partials, unit, back, ROW_BLOCK: gl.constexpr, CONFIG: gl.constexpr):
    """Add the accumulators for the same rows from the CTA `back` places earlier in the Stream-K column."""
    slot = slot_behind(unit, gl.program_id(0), back)
    await_flag(partials, slot * CONFIG.row_blocks + ROW_BLOCK)
    return add_parked(accs, places_in_tile(accs, ROW_BLOCK, CONFIG), partials, slot, None, CONFIG)


@gluon.jit
def take_together(accs, partials, unit, count, ROW_BLOCK: gl.constexpr, CONFIG: gl.constexpr):
    """`take_from` each of the `count` earlier CTAs, the farthest first.

    Each trip to L2 takes about 0.4 µs. So all flags are polled together, and as many parts loaded as registers allow.
    """
    cta = gl.program_id(0)
    for first in range(0, count, FLAGS_AT_ONCE):
        back = first + 1 + gl.arange(0, FLAGS_AT_ONCE, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
        slots = slot_behind(unit, cta, gl.minimum(back, count))
        await_flags(partials, slots * CONFIG.row_blocks + ROW_BLOCK, back <= count)
    places = places_in_tile(accs, ROW_BLOCK, CONFIG)
    AT_ONCE: gl.constexpr = CONFIG.parts_at_once
    for left in range(count, 0, -AT_ONCE):
        for done in gl.static_range(AT_ONCE):
            slot = slot_behind(unit, cta, left - done)
            accs = add_parked(accs, places, partials, slot, left > done if done else None, CONFIG)
    return accs


@gluon.jit
def run_unit(epilogue, partials, weight, unit, order, pipelines, states, ROW_BLOCK: gl.constexpr, CONFIG: gl.constexpr):
    """Resume a parked head, run the mainloop, add any parked parts, then stage the tile or park it."""
    operands, staging = pipelines
    state, staging_state = states
    row = unit.row + ROW_BLOCK * CONFIG.consumer_m
    accs = zero_accumulators(operands, CONFIG)
    if (unit.resumes != 0) & (unit.partials > 0):
        accs = take_from(accs, partials, unit, 1, ROW_BLOCK, CONFIG)
    early = load_early(accs, epilogue, unit, row, CONFIG)

    await_order(order, CONFIG)
    if not CONFIG.grouped or unit.begin < unit.end:
        if CONFIG.coding is None:
            accs, state = multiply(accs, operands, state, unit.end - unit.begin, order, ROW_BLOCK, CONFIG)
        else:
            accs, state = multiply_decoded(accs, weight, unit, operands, state, CONFIG)
    else:
        pass_order(order, CONFIG)

    parked = gl.where(unit.resumes != 0, 0, unit.partials)
    if CONFIG.consumer_m * CONFIG.tile_n < 64 * 256 and not (CONFIG.promotes and CONFIG.grouped):
        accs = take_together(accs, partials, unit, parked, ROW_BLOCK, CONFIG)
    else:  # these have no register to spare
        for back in range(parked, 0, -1):
            accs = take_from(accs, partials, unit, back, ROW_BLOCK, CONFIG)
    if unit.slot < 0:
        staging_state = stage_tile(accs, early, epilogue, staging, staging_state, unit, row, CONFIG)
    else:
        flag = unit.slot * CONFIG.row_blocks + ROW_BLOCK
        park(accs, places_in_tile(accs, ROW_BLOCK, CONFIG), partials, unit, flag, CONFIG)
    return state, staging_state


@gluon.jit
def run_collective_unit(epilogue, comm, unit, pipelines, states, ROW_BLOCK: gl.constexpr, CONFIG: gl.constexpr):
    """`run_unit` for a fused collective, whose units may sum or forward blocks in place of a mainloop."""
    operands, staging = pipelines
    state, staging_state = states
    row = unit.row + ROW_BLOCK * CONFIG.consumer_m
    BITS: gl.constexpr = operands.buffers[0].dtype.primitive_bitwidth
    if unit.begin < unit.end:
        accs = zero_accumulators(operands, CONFIG)
        early = load_early(accs, epilogue, unit, row, CONFIG)
        accs, state = multiply(accs, operands, state, unit.end - unit.begin, None, ROW_BLOCK, CONFIG)
        if CONFIG.collective == "all_gather":
            staging_state = stage_tile(accs, early, epilogue, staging, staging_state, unit, row, CONFIG)
        else:
            staging_state = stage_partial(accs, early, staging, staging_state, CONFIG)
    elif CONFIG.collective == "all_gather" and BITS == 8 and unit.partials > 0:
        staging_state = forward_blocks(epilogue, comm, staging, staging_state, unit, row, CONFIG)
    else:
        staging_state = sum_blocks(epilogue, comm, staging, staging_state, unit, row, CONFIG)
    return state, staging_state


@gluon.jit
def run_consumer(
    epilogue,
    partials,
    weight,
    comm,
    units,
    operands,
    order_barriers,
    staging,
    log,
    CONSUMER: gl.constexpr,
    CONFIG: gl.constexpr,
):
    ROW_BLOCK: gl.constexpr = row_block_of(CONSUMER, CONFIG)
    TRACES: gl.constexpr = log is not None and ROW_BLOCK == 0
    started = now(log)
    state = initial_state()
    # A slot that brings a block is not free the first time round: it must be waited for like any later one.
    staging_state = PipelineState(gl.to_tensor(0), gl.to_tensor(int(CONFIG.c.tma or CONFIG.collective is not None)))
    if CONFIG.collective is None:  # a collective's kernel never starts early
        pdl_wait(LAUNCH_DEPENDENTS=False)
    number = gl.to_tensor(0)
    unit, unit_state = receive_unit(units, initial_state())
    while exists(unit):
        if is_own(number, CONSUMER, CONFIG):
            unit_started = now(log)
            pipelines, states = (operands, staging), (state, staging_state)
            order = Order(order_barriers, number)
            if not has_rows(unit, ROW_BLOCK * CONFIG.consumer_m, CONFIG):
                state = skip_steps(operands, state, unit.end - unit.begin, CONFIG)
            elif CONFIG.collective is None:
                state, staging_state = run_unit(
                    epilogue, partials, weight, unit, order, pipelines, states, ROW_BLOCK, CONFIG
                )
            else:
                state, staging_state = run_collective_unit(epilogue, comm, unit, pipelines, states, ROW_BLOCK, CONFIG)
            if TRACES:
                record(log, unit, unit_started)
        else:
            state = state_after(state, unit.end - unit.begin, CONFIG)
        number += 1
        unit, unit_state = receive_unit(units, unit_state)
    if TRACES and outlasts_other(Order(order_barriers, number), CONSUMER, CONFIG):
        record(log, unit, started)
