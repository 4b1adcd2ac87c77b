"""From a consumer's accumulators to global memory, through its staging pipeline.

The consumer finishes its rows slice by slice, into shared memory, and goes on to its next unit. Its storer writes each
slice out: by TMA, or with its own threads where TMA cannot address the output.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from tilewright.kernels.backward import differentiate, load_row_weights, saved_parts
from tilewright.kernels.epilogue import combine, interleave, load_biases, slice_parts, slices_of, spread
from tilewright.kernels.hopper.consumer_layout import is_own, row_block_of
from tilewright.kernels.hopper.pipeline import (
    advance,
    arrive_empty,
    arrive_full,
    as_matrix,
    as_runs,
    block_at,
    copy_layout,
    index_vectors,
    initial_state,
    receive_unit,
    tma_prefetch,
    wait_empty,
    wait_full,
)
from tilewright.kernels.matrices import across, addresses, block_of, coordinates, down, extent, load_block, store_block
from tilewright.kernels.pdl import pdl_wait
from tilewright.kernels.planes import settle
from tilewright.kernels.scales import dequantize, load_late_scales, magnitudes, quantized_bytes, scale_for
from tilewright.kernels.schedules import exists
from tilewright.kernels.tiles import has_rows
from tilewright.runtime.triton_versions import partition_barrier, tma_load, tma_store

STRIP_ROWS = gl.constexpr(64)


@gluon.jit
def parts_of(accs, CONFIG: gl.constexpr):
    """The accumulators cut into slices: those of the gates and those of the ups, or those of the whole tile."""
    if CONFIG.swapped:
        accs = [acc.permute(1, 0) for acc in accs]
        if CONFIG.interleaved:  # neighbouring columns lie in different threads
            accs = (gl.convert_layout(accs[0], copy_layout(16, gl.num_warps(), 2)),)
    return slice_parts(accs, CONFIG)


@gluon.jit
def block_of_slice(values, unit, row, SLICE: gl.constexpr, CONFIG: gl.constexpr):
    LAYOUT: gl.constexpr = values.type.layout
    col = gl.multiple_of(unit.col + SLICE * CONFIG.slice_n, 32)  # the compiler cannot see through the unit pipeline
    return block_at(unit, row, col, CONFIG.consumer_m, CONFIG.slice_n, LAYOUT)


@gluon.jit
def one_column_a_thread(block):
    """The block in a layout that gives each thread one column.

    Scales that are loaded so take few registers through the mainloop. They are spread over the threads after it.
    """
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1], [1, 32], [1, gl.num_warps()], [1, 0])
    return block_of(block, block.row, block.col, block.rows, index_vectors(1, block.cols.shape[1], LAYOUT)[1])


@gluon.jit
def load_early(accs, epilogue, unit, row, CONFIG: gl.constexpr):
    """Each slice's biases or scales, or the rows' weights, loaded before the mainloop.

    The epilogue then need not wait. `accs` gives the layout.
    """
    early = ()
    if CONFIG.backward is not None:
        early = load_strip_weights(accs, epilogue, unit, row, CONFIG)
    elif CONFIG.early_bias or CONFIG.late_scales is not None:
        parts = parts_of(accs, CONFIG)
        for s in gl.static_range(len(parts[0])):
            block = block_of_slice(parts[0][s], unit, row, s, CONFIG)
            if CONFIG.early_bias:
                early = early + (load_biases(epilogue, block, CONFIG),)
            else:
                early = early + (load_late_scales(epilogue, one_column_a_thread(block), CONFIG),)
    return early


@gluon.jit
def products_in(parts, early, SLICE: gl.constexpr, CONFIG: gl.constexpr):
    """One slice of each part, dequantised."""
    sums = [part[SLICE] for part in parts]
    scales = ()
    if CONFIG.late_scales == "row":
        scales = [gl.convert_layout(each, sums[0].type.layout) for each in early[SLICE]]
    elif CONFIG.late_scales == "tensor":
        scales = early[SLICE]
    return dequantize(sums, scales, CONFIG)


@gluon.jit
def stage_outputs(values, pipeline, state, CONFIG: gl.constexpr):
    """Write one slice of each output into the current slot, and hand that to the storer."""
    for index in gl.static_range(len(CONFIG.outputs)):
        buffer = pipeline.buffers[index].index(state.slot)
        as_matrix(buffer, CONFIG.outputs[index]).store(values[index].to(buffer.dtype))
    fence_async_shared()
    arrive_full(pipeline, state)


@gluon.jit
def quantize_slice(values, scales, block, DTYPE: gl.constexpr):
    """Quantise a slice with one scale for each row. The bits are those of `tw.quantize` on the result in bf16."""
    # As the upper half of a pair. A lone conversion would queue for the unit that computes the activation's exp2.
    values = gl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $1, 0f00000000;", "=r,r", [values], gl.float32, True, 1)
    scale = scale_for(gl.max(magnitudes(values), 1), DTYPE)[:, None]
    store_block(scales, block_of(block, block.row, block.col // values.shape[1], block.rows, gl.to_tensor(0)), scale)
    return quantized_bytes(values, scale, DTYPE).to(DTYPE, bitcast=True)


@gluon.jit
def stage_slice(accs, early, epilogue, pipeline, state, unit, row, SLICE: gl.constexpr, CONFIG: gl.constexpr):
    block = block_of_slice(accs[0], unit, row, SLICE, CONFIG)
    if CONFIG.settles:
        accs = settle(accs, epilogue.sources, block, CONFIG)
    biases = early[SLICE] if CONFIG.early_bias else load_biases(epilogue, block, CONFIG)
    c = load_block(epilogue.c, block) if CONFIG.has_c and not CONFIG.c.tma else None
    wait_empty(pipeline, state)
    if CONFIG.c.tma:
        c = as_matrix(pipeline.buffers[0].index(state.slot), CONFIG.outputs[0]).load(accs[0].type.layout)
    values = combine(accs, biases, c, epilogue, block, CONFIG)
    if CONFIG.quantizes:
        values = (quantize_slice(values[0], epilogue.out_scales, block, pipeline.buffers[0].dtype),)
    stage_outputs(values, pipeline, state, CONFIG)


@gluon.jit
def strips_of(values):
    """Cut into strips of 64 rows, which one WGMMA has. All of a taller slice's gradients would not fit in registers."""
    return [strip.permute(1, 0) for strip in slices_of(values.permute(1, 0), STRIP_ROWS)]


@gluon.jit
def block_of_strip(values, unit, row, col):
    LAYOUT: gl.constexpr = values.type.layout
    return block_at(unit, row, col, values.shape[0], values.shape[1], LAYOUT)


@gluon.jit
def load_strip_weights(accs, epilogue, unit, row, CONFIG: gl.constexpr):
    strips, weights = strips_of(parts_of(accs, CONFIG)[0][0]), ()
    for s in gl.static_range(len(strips)):
        weights = weights + (load_row_weights(epilogue, block_of_strip(strips[s], unit, row + s * STRIP_ROWS, 0)),)
    return weights


@gluon.jit
def differentiate_strip(grad, weights, buffers, epilogue, block, CONFIG: gl.constexpr):
    LAYOUT: gl.constexpr = grad.type.layout
    STAGED: gl.constexpr = interleave(grad, grad).type.layout if CONFIG.backward == "interleaved" else LAYOUT
    saved = saved_parts([buffer.load(STAGED) for buffer in buffers[1:]], CONFIG)
    preacts = [gl.convert_layout(part, LAYOUT, assert_trivial=True) for part in saved]
    values = differentiate(grad, preacts, weights, epilogue, block, CONFIG)
    for index in gl.static_range(len(buffers)):
        buffers[index].store(values[index].to(buffers[index].dtype))


@gluon.jit
def stage_gradients(grad, weights, epilogue, pipeline, state, unit, row, SLICE: gl.constexpr, CONFIG: gl.constexpr):
    """`stage_slice` for a backward epilogue. The storer has put the pre-activation where its gradient goes."""
    strips = strips_of(grad)
    wait_empty(pipeline, state)
    for s in gl.static_range(len(strips)):
        buffers = [as_runs(each.index(state.slot)).slice(s * STRIP_ROWS, STRIP_ROWS) for each in pipeline.buffers]
        block = block_of_strip(strips[s], unit, row + s * STRIP_ROWS, unit.col + SLICE * CONFIG.slice_n)
        differentiate_strip(strips[s], weights[s], buffers, epilogue, block, CONFIG)
    fence_async_shared()
    arrive_full(pipeline, state)


@gluon.jit
def stage_tile(accs, early, epilogue, pipeline, state, unit, row, CONFIG: gl.constexpr):
    parts = parts_of(accs, CONFIG)
    for s in gl.static_range(len(parts[0])):
        if CONFIG.backward is not None:
            stage_gradients(parts[0][s], early, epilogue, pipeline, state, unit, row, s, CONFIG)
        else:
            stage_slice(products_in(parts, early, s, CONFIG), early, epilogue, pipeline, state, unit, row, s, CONFIG)
        state = advance(pipeline, state)
    return state


@gluon.jit
def stage_partial(accs, early, pipeline, state, CONFIG: gl.constexpr):
    """Stage a rank's partial product, with only its scales applied. The epilogue comes after the ranks' sum."""
    parts = parts_of(accs, CONFIG)
    for s in gl.static_range(len(parts[0])):
        products = products_in(parts, early, s, CONFIG)
        wait_empty(pipeline, state)
        stage_outputs(products, pipeline, state, CONFIG)
        state = advance(pipeline, state)
    return state


@gluon.jit
def load_spans(buffers, FIRST: gl.constexpr, RUNS: gl.constexpr, SPAN: gl.constexpr, LAYOUT: gl.constexpr):
    spans = ()
    for index in gl.static_range(len(buffers)):
        spans = spans + slices_of(buffers[index].slice(FIRST, RUNS).load(LAYOUT), SPAN)
    return [gl.convert_layout(span, LAYOUT, assert_trivial=True) for span in spans]


@gluon.jit
def store_spans(pointers, span_stride, spans, lanes_left, deferred, LANES: gl.constexpr):
    """Store consecutive spans of some runs. A `deferred` thread stores each value one span later."""
    COUNT: gl.constexpr = len(spans)
    for s in gl.static_range(COUNT + (deferred is not None)):
        values, wanted = spans[min(s, COUNT - 1)], lanes_left > s * LANES
        if deferred is not None and s == 0:
            wanted &= ~deferred
        elif deferred is not None:
            values = gl.where(deferred, spans[s - 1], values)
        gl.store(pointers + s * span_stride, values, wanted)


@gluon.jit
def write_runs(matrix, buffers, unit, run, start, ACCESS: gl.constexpr):
    """Store with the storer's threads, in memory order.

    The source is one buffer; or several whose runs continue each other, if the matrix has no gaps in its runs.

    The storer has few registers, so it takes a few runs at a time and steps its pointers on to the next. A warp stores
    a *span* of a run at once, and L2 is slow to write part of 16 bytes. So with several buffers, the threads past a
    span's last such boundary are *deferred* to the next span. Only the two ends of a run are then ragged.
    """
    RUNS: gl.constexpr = buffers[0].shape[0]
    LENGTH: gl.constexpr = buffers[0].shape[1]
    BYTES: gl.constexpr = buffers[0].dtype.primitive_bitwidth // 8
    PER_THREAD: gl.constexpr = 4 // BYTES if ACCESS.words else 1
    SPAN: gl.constexpr = min(LENGTH, 32 * PER_THREAD)
    LANES: gl.constexpr = SPAN // PER_THREAD
    AT_ONCE: gl.constexpr = max(8, 32 * gl.num_warps() // LANES)  # eight runs on, the alignment repeats
    BRANCHES: gl.constexpr = len(buffers) > 1 and gl.num_warps() <= 2  # or ptxas would work far ahead, and spill
    LAYOUT: gl.constexpr = copy_layout(SPAN, gl.num_warps(), PER_THREAD)
    start = start // PER_THREAD * PER_THREAD  # it is so already, but the compiler cannot see through the unit pipeline
    block = block_at(unit, run, start, AT_ONCE, SPAN, LAYOUT)
    pointers, lane = addresses(matrix, block), block.cols // PER_THREAD
    deferred = None
    if len(buffers) > 1:
        past_boundary = addresses(matrix, block_of(unit, run, start, block.rows, 0)).to(gl.int64) & 15
        lanes_past = past_boundary.to(gl.int32) // (BYTES * PER_THREAD)
        deferred = gl.max_constancy(lane + lanes_past >= LANES, [1, PER_THREAD])
        pointers += gl.where(deferred, -SPAN, 0)
        lane -= gl.where(deferred, LANES, 0)
    step, span_stride = down(matrix, unit, gl.to_tensor(AT_ONCE)), across(matrix, unit, gl.to_tensor(SPAN))
    lanes_left = gl.minimum(extent(matrix.cols, unit) - start, len(buffers) * LENGTH) // PER_THREAD - lane
    runs_left = extent(matrix.rows, unit) - run
    for done in gl.static_range(0, RUNS, AT_ONCE):
        if not BRANCHES or runs_left > done:
            spans = load_spans(buffers, done, AT_ONCE, SPAN, LAYOUT)
            left = gl.where(block.rows < runs_left - done, lanes_left, 0)
            store_spans(pointers, span_stride, spans, left, deferred, LANES)
        pointers += step


@gluon.jit
def write_slice(output, buffer, unit, row, col, ACCESS: gl.constexpr):
    if ACCESS.tma:
        tma_store(output.descriptor, coordinates(output, unit, row, col, ACCESS), buffer)
    elif ACCESS.transposed:
        write_runs(output.matrix, (as_runs(buffer),), unit, col, row, ACCESS)
    else:
        write_runs(output.matrix, (as_runs(buffer),), unit, row, col, ACCESS)


@gluon.jit
def offer_blocks(descriptor, places, pipeline, state, FIRST: gl.constexpr):
    """Hand a slot to the consumer with blocks loaded into its buffers from `FIRST` on. Their bytes signal `empty`."""
    empty = pipeline.empty.index(state.slot)
    fence_async_shared()
    partition_barrier()
    mbarrier.expect(empty, len(places) * descriptor.block_type.nbytes)
    for index in gl.static_range(len(places)):
        tma_load(descriptor, places[index], empty, pipeline.buffers[FIRST + index].index(state.slot))


@gluon.jit
def places_of_c(c, unit, row, col, CONFIG: gl.constexpr):
    """The coordinates of a slice of the addend; or for a backward epilogue, of each part of the pre-activation."""
    places = (coordinates(c, unit, row, col * spread(CONFIG, 0 if CONFIG.backward is None else 1), CONFIG.c),)
    if CONFIG.backward == "halves":
        places = places + (coordinates(c, unit, row, col + c.descriptor.shape[3] // 2, CONFIG.c),)
    return places


@gluon.jit
def offer_c(c, pipeline, state, unit, row, col, CONFIG: gl.constexpr):
    FIRST: gl.constexpr = 0 if CONFIG.backward is None else 1
    offer_blocks(c.descriptor, places_of_c(c, unit, row, col, CONFIG), pipeline, state, FIRST)


@gluon.jit
def prefetch_preact(c, pipeline, unit, row, CONFIG: gl.constexpr):
    """Bring into L2 the slices that have no slot yet. Each is loaded only when the consumer is about to wait for it."""
    for offset in range(CONFIG.staging_slots * CONFIG.slice_n, CONFIG.out_n, CONFIG.slice_n):
        places = places_of_c(c, unit, row, unit.col + offset, CONFIG)
        for index in gl.static_range(len(places)):
            tma_prefetch(c.descriptor, places[index], pipeline.empty.index(0), pipeline.buffers[1].index(0), None)


@gluon.constexpr_function
def writes_whole_rows(config):
    """Whether threads write the outputs along their rows, and each slice of a whole tile has a slot of its own."""
    along_rows = all(output.gapless and not output.transposed for output in config.outputs)
    return along_rows and config.staging_slots * config.slice_n == config.out_n


@gluon.jit
def store_whole_rows(outputs, pipeline, state, unit, row, CONFIG: gl.constexpr):
    SLOTS: gl.constexpr = CONFIG.staging_slots
    ahead = state
    for _ in gl.static_range(SLOTS):
        wait_full(pipeline, ahead)
        ahead = advance(pipeline, ahead)
    for index in gl.static_range(len(CONFIG.outputs)):
        slices = ()
        for slot in gl.static_range(SLOTS):
            slices = slices + (as_runs(pipeline.buffers[index].index(slot)),)
        write_runs(outputs[index].matrix, slices, unit, row, unit.col * spread(CONFIG, index), CONFIG.outputs[index])
    for _ in gl.static_range(0 if CONFIG.c.tma else SLOTS):
        arrive_empty(pipeline, state)
        state = advance(pipeline, state)
    return ahead


@gluon.jit
def store_slices(outputs, c, pipeline, state, unit, row, CONFIG: gl.constexpr):
    PIPELINE_N: gl.constexpr = CONFIG.staging_slots * CONFIG.slice_n
    for offset in range(0, CONFIG.out_n, CONFIG.slice_n):
        wait_full(pipeline, state)
        for index in gl.static_range(len(CONFIG.outputs)):
            buffer = pipeline.buffers[index].index(state.slot)
            col = (unit.col + offset) * spread(CONFIG, index)
            write_slice(outputs[index], buffer, unit, row, col, CONFIG.outputs[index])
        tma.store_wait(0)
        if not CONFIG.c.tma:
            arrive_empty(pipeline, state)
        elif offset + PIPELINE_N < CONFIG.out_n:
            offer_c(c, pipeline, state, unit, row, unit.col + offset + PIPELINE_N, CONFIG)
        state = advance(pipeline, state)
    return state


@gluon.jit
def store_tile(outputs, c, pipeline, state, unit, row, CONFIG: gl.constexpr):
    PIPELINE_N: gl.constexpr = CONFIG.staging_slots * CONFIG.slice_n
    if CONFIG.c.tma:
        ahead = state
        for offset in range(0, PIPELINE_N, CONFIG.slice_n):  # every slot, while the consumer multiplies
            offer_c(c, pipeline, ahead, unit, row, unit.col + offset, CONFIG)
            ahead = advance(pipeline, ahead)
    if CONFIG.backward is not None:
        prefetch_preact(c, pipeline, unit, row, CONFIG)
    if writes_whole_rows(CONFIG):
        state = store_whole_rows(outputs, pipeline, state, unit, row, CONFIG)
    else:
        state = store_slices(outputs, c, pipeline, state, unit, row, CONFIG)
    return state


@gluon.jit
def run_storer(outputs, c, units, pipeline, CONSUMER: gl.constexpr, CONFIG: gl.constexpr):
    pdl_wait(LAUNCH_DEPENDENTS=False)
    FIRST_ROW: gl.constexpr = row_block_of(CONSUMER, CONFIG) * CONFIG.consumer_m
    state = initial_state()
    number = gl.to_tensor(0)
    unit, unit_state = receive_unit(units, initial_state())
    while exists(unit):
        if (unit.slot < 0) & has_rows(unit, FIRST_ROW, CONFIG) & is_own(number, CONSUMER, CONFIG):
            state = store_tile(outputs, c, pipeline, state, unit, unit.row + FIRST_ROW, CONFIG)
        number += 1
        unit, unit_state = receive_unit(units, unit_state)
