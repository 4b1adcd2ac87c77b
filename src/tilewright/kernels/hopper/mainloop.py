"""A team's walk over the K steps of one unit.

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

from tilewright.kernels.hopper.buffers import factors
from tilewright.kernels.hopper.marks import instruction
from tilewright.kernels.hopper.promotion import multiply_and_promote
from tilewright.kernels.hopper.rings import mark_empty, next_slot, release_previous_stage, wait_full


@gluon.constexpr_function
def accumulator_layout(instruction, cols, warps, bits):
    if instruction == "wgmma":
        return gl.NVMMADistributedLayout([3, 0], [warps, 1], [16, cols, 256 // bits])
    if instruction == "mma":
        return gl.NVMMADistributedLayout([2, 0], [warps, 1], [16, 8])
    return gl.BlockedLayout([4, 4], [4, 8], [warps, 1], [1, 0])


@gluon.jit
def zero_accumulators(ring, CONFIG: gl.constexpr):
    BITS: gl.constexpr = ring.buffers[0].dtype.primitive_bitwidth
    accs = ()
    for p in gl.static_range(len(CONFIG.panels)):
        accs = accs + (zero_accumulator(CONFIG.panels[p].width, BITS, CONFIG),)
    return accs


@gluon.jit
def zero_accumulator(WIDTH: gl.constexpr, BITS: gl.constexpr, CONFIG: gl.constexpr):
    ROWS: gl.constexpr = WIDTH if CONFIG.swapped else CONFIG.team_m
    COLS: gl.constexpr = CONFIG.team_m if CONFIG.swapped else WIDTH
    DTYPE: gl.constexpr = gl.int32 if CONFIG.integers else gl.float32
    return gl.zeros([ROWS, COLS], DTYPE, accumulator_layout(CONFIG.instruction, COLS, gl.num_warps(), BITS))


@gluon.jit
def multiply_async(accs, ring, cursor, steps, TEAM: gl.constexpr, CONFIG: gl.constexpr):
    """WGMMA reads shared memory itself, so a stage is released one step late, when its products are done."""
    PANELS: gl.constexpr = len(accs)
    pending = [warpgroup_mma_init(acc) for acc in accs]
    gl.assume(steps > 0)  # a path round the loop would make ptxas serialise every WGMMA
    for step in range(steps):
        wait_full(ring, cursor)
        if CONFIG.a.gathered:
            fence_async_shared()  # the loader cannot, as it does not wait for its copies
        if CONFIG.merges_panels:
            instruction("tilewright.merge;")
        issued = ()
        for p in gl.static_range(PANELS):
            left, right = factors(ring, cursor, TEAM, p, CONFIG)
            issued = issued + (warpgroup_mma(left, right, pending[p], is_async=True),)
        pending = [warpgroup_mma_init(warpgroup_mma_wait(PANELS, (each,))) for each in issued]
        if CONFIG.merges_panels:
            instruction("tilewright.end;")
        release_previous_stage(ring, cursor, step > 0, CONFIG)
        cursor = next_slot(ring, cursor)
    accs = [warpgroup_mma_wait(0, (each,)) for each in pending]
    release_previous_stage(ring, cursor, True, CONFIG)
    return accs, cursor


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
def multiply_sync(accs, ring, cursor, steps, TEAM: gl.constexpr, CONFIG: gl.constexpr):
    for _ in range(steps):
        wait_full(ring, cursor)
        updated = ()
        for p in gl.static_range(len(accs)):
            left, right = factors(ring, cursor, TEAM, p, CONFIG)
            updated = updated + (multiply_in_registers(accs[p], left, right, CONFIG),)
        accs = updated
        fence_async_shared()  # the barrier does not wait for loads, and TMA would overtake them
        mark_empty(ring, cursor)
        cursor = next_slot(ring, cursor)
    return accs, cursor


@gluon.jit
def multiply(accs, ring, cursor, steps, TEAM: gl.constexpr, CONFIG: gl.constexpr):
    if CONFIG.promotes:
        accs, cursor = multiply_and_promote(accs, ring, cursor, steps, TEAM, CONFIG)
    elif CONFIG.instruction == "wgmma":
        accs, cursor = multiply_async(accs, ring, cursor, steps, TEAM, CONFIG)
    else:
        accs, cursor = multiply_sync(accs, ring, cursor, steps, TEAM, CONFIG)
    return accs, cursor


@gluon.jit
def pass_steps(ring, cursor, steps, CONFIG: gl.constexpr):
    """Hand the stages back unread."""
    for _ in range(steps):
        wait_full(ring, cursor)
        cursor = next_slot(ring, cursor)
        release_previous_stage(ring, cursor, True, CONFIG)
    return cursor
