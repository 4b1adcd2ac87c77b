"""A consumer's walk over the K steps of one unit.

There is one accumulator for each panel of B. With swapped operands the tensor cores compute its transpose: the
panel takes their 64-row side, and a few rows of A their fine-grained one.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mma_v2,
    warpgroup_mma,
    warpgroup_mma_init,
    warpgroup_mma_wait,
)

from tilewright.kernels.hopper.buffers import mma_operands
from tilewright.kernels.hopper.marks import instruction
from tilewright.kernels.hopper.promotion import multiply_and_promote
from tilewright.kernels.hopper.rings import advance, arrive_empty, release_previous_stage, wait_full


@gluon.constexpr_function
def accumulator_layout(instruction, cols, warps, bits):
    if instruction == "wgmma":
        return gl.NVMMADistributedLayout([3, 0], [warps, 1], [16, cols, 256 // bits])
    if instruction == "mma":
        return gl.NVMMADistributedLayout([2, 0], [warps, 1], [16, 8])
    return gl.BlockedLayout([4, 4], [4, 8], [warps, 1], [1, 0])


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
    return gl.zeros([ROWS, COLS], DTYPE, accumulator_layout(CONFIG.instruction, COLS, gl.num_warps(), BITS))


@gluon.jit
def multiply_async(accs, pipeline, state, steps, CONSUMER: gl.constexpr, CONFIG: gl.constexpr):
    """WGMMA reads shared memory itself, so a stage is released one step late, when its products are done."""
    PANELS: gl.constexpr = len(accs)
    pending = [warpgroup_mma_init(acc) for acc in accs]
    gl.assume(steps > 0)  # a path round the loop would make ptxas serialise every WGMMA
    for step in range(steps):
        wait_full(pipeline, state)
        if CONFIG.a.gathered:
            fence_async_shared()  # the loader cannot, as it does not wait for its copies
        if CONFIG.merges_panels:
            instruction("tilewright.merge;")
        issued = ()
        for p in gl.static_range(PANELS):
            left, right = mma_operands(pipeline, state, CONSUMER, p, CONFIG)
            issued = issued + (warpgroup_mma(left, right, pending[p], is_async=True),)
        pending = [warpgroup_mma_init(warpgroup_mma_wait(PANELS, (each,))) for each in issued]
        if CONFIG.merges_panels:
            instruction("tilewright.end;")
        release_previous_stage(pipeline, state, step > 0, CONFIG)
        state = advance(pipeline, state)
    accs = [warpgroup_mma_wait(0, (each,)) for each in pending]
    release_previous_stage(pipeline, state, True, CONFIG)
    return accs, state


@gluon.jit
def multiply_in_registers(acc, left, right, CONFIG: gl.constexpr):
    K_WIDTH: gl.constexpr = 1 if CONFIG.instruction == "mma" else 0
    a = left.load(gl.DotOperandLayout(0, acc.type.layout, K_WIDTH))
    b = right.load(gl.DotOperandLayout(1, acc.type.layout, K_WIDTH))
    if CONFIG.instruction == "mma":
        acc = mma_v2(a, b, acc, "tf32")
    else:
        acc = gl.dot_fma(a, b, acc)
    return acc


@gluon.jit
def multiply_sync(accs, pipeline, state, steps, CONSUMER: gl.constexpr, CONFIG: gl.constexpr):
    for _ in range(steps):
        wait_full(pipeline, state)
        updated = ()
        for p in gl.static_range(len(accs)):
            left, right = mma_operands(pipeline, state, CONSUMER, p, CONFIG)
            updated = updated + (multiply_in_registers(accs[p], left, right, CONFIG),)
        accs = updated
        fence_async_shared()  # the barrier does not wait for loads, and TMA would overtake them
        arrive_empty(pipeline, state)
        state = advance(pipeline, state)
    return accs, state


@gluon.jit
def multiply(accs, pipeline, state, steps, CONSUMER: gl.constexpr, CONFIG: gl.constexpr):
    if CONFIG.promotes:
        accs, state = multiply_and_promote(accs, pipeline, state, steps, CONSUMER, CONFIG)
    elif CONFIG.instruction == "wgmma":
        accs, state = multiply_async(accs, pipeline, state, steps, CONSUMER, CONFIG)
    else:
        accs, state = multiply_sync(accs, pipeline, state, steps, CONSUMER, CONFIG)
    return accs, state


@gluon.jit
def skip_steps(pipeline, state, steps, CONFIG: gl.constexpr):
    """Hand the stages back unread."""
    for _ in range(steps):
        wait_full(pipeline, state)
        state = advance(pipeline, state)
        release_previous_stage(pipeline, state, True, CONFIG)
    return state
