"""A consumer's epilogue: it finishes its tile slice by slice, into the staging pipeline."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from tilewright.kernels.epilogue import combine, load_biases, slice_parts
from tilewright.kernels.hopper.buffers import as_matrix, block_at, copy_layout, index_vectors
from tilewright.kernels.hopper.rings import advance, arrive_full, wait_empty
from tilewright.kernels.matrices import block_of, load_block, store_block
from tilewright.kernels.quantizing import magnitudes, quantized_bytes, scale_for
from tilewright.kernels.scales import dequantize, load_late_scales


@gluon.jit
def parts_of(accs, CONFIG: gl.constexpr):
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
    """So that the scales take few registers through the mainloop. They are spread over the threads after it."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1], [1, 32], [1, gl.num_warps()], [1, 0])
    return block_of(block, block.row, block.col, block.rows, index_vectors(1, block.cols.shape[1], LAYOUT)[1])


@gluon.jit
def load_early(accs, epilogue, unit, row, CONFIG: gl.constexpr):
    """Each slice's biases or its scales, loaded before the mainloop so that the epilogue need not wait.

    `accs` gives the layout.
    """
    early = ()
    if CONFIG.early_bias or CONFIG.late_scales is not None:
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
    """A slice of each output, to the storer."""
    for index in gl.static_range(len(CONFIG.outputs)):
        buffer = pipeline.buffers[index].index(state.slot)
        as_matrix(buffer, CONFIG.outputs[index]).store(values[index].to(buffer.dtype))
    fence_async_shared()
    arrive_full(pipeline, state)


@gluon.jit
def quantize_slice(values, scales, block, DTYPE: gl.constexpr):
    """Each row is one block. Its bits are those of a pass over the result in bf16."""
    values = values.to(gl.bfloat16).to(gl.float32)
    scale = scale_for(gl.max(magnitudes(values), 1), DTYPE)[:, None]
    store_block(scales, block_of(block, block.row, block.col // values.shape[1], block.rows, gl.to_tensor(0)), scale)
    return quantized_bytes(values, scale, DTYPE).to(DTYPE, bitcast=True)


@gluon.jit
def stage_slice(accs, early, epilogue, pipeline, state, unit, row, SLICE: gl.constexpr, CONFIG: gl.constexpr):
    block = block_of_slice(accs[0], unit, row, SLICE, CONFIG)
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
def stage_tile(accs, early, epilogue, pipeline, state, unit, row, CONFIG: gl.constexpr):
    parts = parts_of(accs, CONFIG)
    for s in gl.static_range(len(parts[0])):
        stage_slice(products_in(parts, early, s, CONFIG), early, epilogue, pipeline, state, unit, row, s, CONFIG)
        state = advance(pipeline, state)
    return state


@gluon.jit
def stage_partial(accs, early, pipeline, state, CONFIG: gl.constexpr):
    """With no more of the epilogue than this rank's scales. The rest comes after the ranks' sum."""
    parts = parts_of(accs, CONFIG)
    for s in gl.static_range(len(parts[0])):
        products = products_in(parts, early, s, CONFIG)
        wait_empty(pipeline, state)
        stage_outputs(products, pipeline, state, CONFIG)
        state = advance(pipeline, state)
    return state
