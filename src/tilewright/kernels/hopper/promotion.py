"""The FP8 mainloop. Tensor cores keep about 14 bits of a sum, so each step starts afresh and is then added in fp32.

That addition also applies the scales of the step's blocks, which the loader brings with the operands. It leaves the
tensor cores to the other consumer. Panels take turns, so that one panel's worth of registers holds the step.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from tilewright.kernels.hopper.buffers import mma_operands
from tilewright.kernels.hopper.rings import PipelineState, advance, release_previous_stage, wait_full
from tilewright.kernels.scales import block_scale_addresses, panel_scale_addresses, scales_across
from tilewright.runtime.triton_versions import SINKS_ARITHMETIC, async_load


@gluon.jit
def allocate_scale_buffers(CONFIG: gl.constexpr):
    """They follow the operands' own in the pipeline, in the same order."""
    LAYOUT: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    buffers = (gl.allocate_shared_memory(gl.float32, [CONFIG.stages * CONFIG.consumers, CONFIG.consumer_m], LAYOUT),)
    for p in gl.static_range(len(CONFIG.panels)):
        buffers = buffers + (gl.allocate_shared_memory(gl.float32, [CONFIG.stages, scales_across(CONFIG, p)], LAYOUT),)
    return buffers


@gluon.jit
def places_in(buffer):
    return gl.arange(0, buffer.shape[0], gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))


@gluon.jit
def load_scales(scales, pipeline, state, unit, step, CONFIG: gl.constexpr):
    """Start copies of 4 bytes each, which unlike TMA can follow any strides."""
    FIRST: gl.constexpr = 1 + len(CONFIG.panels)
    CONSUMERS: gl.constexpr = CONFIG.consumers
    for consumer in gl.static_range(CONSUMERS):
        buffer = pipeline.buffers[FIRST].index(state.slot * CONSUMERS + consumer)
        rows = consumer * CONFIG.consumer_m + places_in(buffer)
        async_load(buffer, block_scale_addresses(scales.a, unit, unit.row, rows, step, CONFIG))
    for p in gl.static_range(len(CONFIG.panels)):
        buffer = pipeline.buffers[FIRST + 1 + p].index(state.slot)
        async_load(buffer, panel_scale_addresses(scales.b, unit, places_in(buffer), step, p, CONFIG))


@gluon.jit
def await_stage(accs, pipeline, state, CONSUMER: gl.constexpr, CONFIG: gl.constexpr):
    """Wait until it is full. Returns its scales, if it has any: the rows', then each panel's, in the sums' layout."""
    FIRST: gl.constexpr = 1 + len(CONFIG.panels)
    wait_full(pipeline, state)
    scales = ()
    if CONFIG.block_scales is not None:
        scales = (
            read_scales(
                pipeline.buffers[FIRST].index(state.slot * CONFIG.consumers + CONSUMER), accs[0], not CONFIG.swapped
            ),
        )
        for p in gl.static_range(len(accs)):
            scales = scales + (read_scales(pipeline.buffers[FIRST + 1 + p].index(state.slot), accs[p], CONFIG.swapped),)
    return scales


@gluon.jit
def read_scales(buffer, acc, DOWN: gl.constexpr):
    return buffer.load(gl.SliceLayout(1 if DOWN else 0, acc.type.layout)).expand_dims(1 if DOWN else 0)


@gluon.jit
def promote(acc, sums, scales, PANEL: gl.constexpr, CONFIG: gl.constexpr):
    if CONFIG.block_scales is None:
        acc += sums
    else:
        acc = gl.fma(sums, scales[0] * scales[1 + PANEL], acc)
    if SINKS_ARITHMETIC and len(CONFIG.panels) > PANEL + 1:  # a use, which nothing is left to wait for
        acc = warpgroup_mma_wait(0, (acc,))
    return acc


@gluon.jit
def multiply_and_promote(accs, pipeline, state, steps, CONSUMER: gl.constexpr, CONFIG: gl.constexpr):
    """Between two products a consumer only adds. It does all else while one is in flight."""
    PANELS: gl.constexpr = len(accs)
    TWINS: gl.constexpr = CONFIG.panels[0].width == CONFIG.panels[PANELS - 1].width
    never = steps < 0
    scales = await_stage(accs, pipeline, state, CONSUMER, CONFIG)
    for step in range(steps):
        following = advance(pipeline, state)
        updated = ()
        sums = gl.zeros_like(accs[0])
        for p in gl.static_range(PANELS):
            left, right = mma_operands(pipeline, state, CONSUMER, p, CONFIG)
            if p > 0 and TWINS:  # unless it must reuse the registers, ptxas starts it among the additions, and spills
                pending = warpgroup_mma(left, right, sums, use_acc=never, is_async=True)
            else:
                pending = warpgroup_mma(left, right, gl.zeros_like(accs[p]), use_acc=False, is_async=True)
            if p == 0:
                release_previous_stage(pipeline, state, step > 0, CONFIG)
            if p == PANELS - 1:
                more = step + 1 < steps
                ahead = PipelineState(
                    gl.where(more, following.slot, state.slot), gl.where(more, following.phase, state.phase)
                )
                next_scales = await_stage(accs, pipeline, ahead, CONSUMER, CONFIG)
            sums = warpgroup_mma_wait(0, (pending,))
            updated = updated + (promote(accs[p], sums, scales, p, CONFIG),)
        accs, scales, state = updated, next_scales, following
    release_previous_stage(pipeline, state, True, CONFIG)
    return accs, state
