"""The launches ahead of a product: they repack operands, tabulate groups, and zero the ticket counter.

A repacked operand's rows start on cache lines. Its copy is treated as one long line of vectors, of which each of its
CTAs takes an equal stretch; so short rows keep the threads as busy as long ones. The copies have CTAs of their own,
unless there are too few. A bf16 copy of fp32 holds its planes, and zeros pad its rows to whole steps.

Only `tabulate` reads a grouped product's sizes, and it trusts none of them.
"""

import triton
import triton.language as tl

from tilewright.kernels.arguments import Schedule
from tilewright.kernels.matrices import Block, addresses, inside, load_block
from tilewright.kernels.pdl import pdl_wait
from tilewright.kernels.planes import store_planes
from tilewright.kernels.schedules import SCHEDULE_FIELDS, TICKET_WORDS
from tilewright.kernels.tiles import (
    BLANK_BEFORE,
    LIMIT,
    LONG_BEFORE,
    ORDINARY_BEFORE,
    START,
    STEPS,
    STEPS_BEFORE,
    STOP,
    WEIGHT,
    column,
    look_up,
    search,
)

VECTOR_BYTES = tl.constexpr(16)
VECTORS_AT_ONCE = tl.constexpr(2048)
BLOCK_ROWS = tl.constexpr(128)
BLOCK_VECTORS = tl.constexpr(16)
PADDED_ROWS = tl.constexpr(64)
FP8_NAN = tl.constexpr(0x7F)  # in e4m3fn and in e5m2


@triton.jit
def find_rows(job, top, below, col, elements):
    """The source block of the rows so far `below` the target's row `top`.

    Dividing each in 64 bits would outlast the copy.
    """
    zero = tl.cast(0, tl.int32)
    if job.starts is not None:
        rows = top + below.to(tl.int64)
        block = Block(search(job.starts, job.batches, rows), zero, zero, zero, col, rows, elements)
    elif job.batches is None:
        block = Block(zero, zero, zero, top, col, below, elements)
    else:
        height, inner_batches = job.source.rows.to(tl.uint32), job.inner_batches.to(tl.uint32)
        rows = (top % job.source.rows).to(tl.uint32) + below
        batch = (top // job.source.rows).to(tl.uint32) + rows // height
        outer, inner = (batch // inner_batches).to(tl.int32), (batch % inner_batches).to(tl.int32)
        block = Block(outer, inner, zero, zero, col, rows % height, elements)
    return block


@triton.constexpr_function
def splits(source, target):
    return source.element_ty != target.element_ty


@triton.jit
def store_copy(job, corner, places, values, mask):
    """Store at `places` elements after `corner`, which begins a vector."""
    if splits(job.source.base.dtype, job.target.dtype):
        store_planes(job.target, corner + places, values, mask)
    else:
        tl.store(job.target + corner + places, values, mask)


@triton.jit
def pack_matrix(job, place):
    ELEMENTS: tl.constexpr = 8 * VECTOR_BYTES // job.target.dtype.element_ty.primitive_bitwidth
    PADDING: tl.constexpr = 0.0 if splits(job.source.base.dtype, job.target.dtype) else None
    vectors = job.source.rows.to(tl.int64) * job.pitch
    if job.batches is not None and job.starts is None:
        vectors *= job.batches
    begin = (place - job.first_cta).to(tl.int64) * job.stretch
    end = tl.where(begin < 0, begin, tl.minimum(begin + job.stretch, vectors))
    for first in range(begin, end, VECTORS_AT_ONCE):
        ahead = tl.arange(0, VECTORS_AT_ONCE)[:, None]
        elements = tl.arange(0, ELEMENTS)[None, :]
        along = (first % job.pitch).to(tl.uint32) + ahead.to(tl.uint32)
        below = along // job.pitch.to(tl.uint32)
        col = (along % job.pitch.to(tl.uint32)).to(tl.int32) * ELEMENTS
        top = first // job.pitch
        if job.source.members is not None:  # a vector past the end must not look up a member past the last
            below = tl.minimum(below, tl.minimum((vectors - 1) // job.pitch - top, VECTORS_AT_ONCE).to(tl.uint32))
        block = find_rows(job, top, below, col, elements)
        mine = ahead < tl.minimum(end - first, VECTORS_AT_ONCE).to(tl.int32)
        # Except among planes, the padding of a row is left as it comes: the product never reads it.
        wanted = mine & (elements < job.source.cols - col)
        values = tl.load(
            addresses(job.source, block), wanted, PADDING, eviction_policy="evict_first"
        )  # L2 is for the copy
        store_copy(job, first * ELEMENTS, ahead * ELEMENTS + elements, values, mine)


@triton.jit
def transpose_matrix(job, place):
    """Copy matrices whose memory runs down their columns. A CTA takes the blocks that begin in its stretch."""
    ELEMENTS: tl.constexpr = 8 * VECTOR_BYTES // job.target.dtype.element_ty.primitive_bitwidth
    PADDING: tl.constexpr = 0.0 if splits(job.source.base.dtype, job.target.dtype) else None
    AREA: tl.constexpr = BLOCK_ROWS * BLOCK_VECTORS
    across = tl.cdiv(job.pitch, BLOCK_VECTORS)
    in_matrix = ((job.source.rows - 1) // BLOCK_ROWS + 1).to(tl.int64) * across
    BATCHED: tl.constexpr = job.batches is not None and job.starts is None
    blocks = in_matrix * job.batches if BATCHED else in_matrix
    begin = (place - job.first_cta).to(tl.int64) * job.stretch
    end = tl.where(begin < 0, begin, begin + job.stretch)
    for number in range(tl.cdiv(begin, AREA), tl.minimum(tl.cdiv(end, AREA), blocks)):
        zero = tl.cast(0, tl.int32)
        rows = tl.cast((number % in_matrix if BATCHED else number) // across, tl.int32) * BLOCK_ROWS + tl.arange(
            0, BLOCK_ROWS
        )
        cols = tl.cast(number % across, tl.int32) * (BLOCK_VECTORS * ELEMENTS) + tl.arange(0, BLOCK_VECTORS * ELEMENTS)
        corner = 0
        if BATCHED:
            batch = tl.cast(number // in_matrix, tl.int32)
            outer, inner = batch // job.inner_batches, batch % job.inner_batches
            corner = batch.to(tl.int64) * job.source.rows * job.pitch * ELEMENTS
        else:
            outer, inner = zero if job.starts is None else search(job.starts, job.batches, rows)[None, :], zero
        block = Block(outer, inner, zero, zero, zero, rows[None, :], cols[:, None])
        values = tl.load(addresses(job.source, block), inside(job.source, block), PADDING)
        places = (rows.to(tl.int64) * job.pitch * ELEMENTS)[:, None] + cols[None, :]
        store_copy(
            job, corner, places, values.T, (rows < job.source.rows)[:, None] & (cols < job.pitch * ELEMENTS)[None, :]
        )


@triton.jit
def pad_matrix(job, table, scale_blocks, STEP: tl.constexpr):
    """Copy so that each group of the source's columns begins a step of the target, and zeros fill its last one.

    Sizes that need more than `scale_blocks` are not those that the scales were made for. The copy is then all NaN.
    """
    ELEMENTS: tl.constexpr = 8 * VECTOR_BYTES // job.target.dtype.element_ty.primitive_bitwidth
    down = tl.cdiv(job.source.rows, PADDED_ROWS)
    steps = look_up(table, STEPS_BEFORE, table.groups)
    blocks = steps.to(tl.int64) * down
    for number in range(tl.program_id(0), blocks, tl.num_programs(0)):
        step, row = tl.cast(number // down, tl.int32), tl.cast(number % down, tl.int32) * PADDED_ROWS
        group = search(column(table, STEPS_BEFORE), table.groups, step)
        col = look_up(table, START, group) + (step - look_up(table, STEPS_BEFORE, group)) * STEP
        rows, cols = tl.arange(0, PADDED_ROWS)[:, None], tl.arange(0, STEP)[None, :]
        block = Block(group, group * 0, look_up(table, STOP, group), row, col, rows, cols)
        places = (row + rows).to(tl.int64) * job.pitch * ELEMENTS + step * STEP + cols
        values = load_block(job.source, block)
        if scale_blocks is not None:
            poisoned = tl.where(steps > scale_blocks, FP8_NAN, values.to(tl.uint8, bitcast=True)).to(tl.uint8)
            values = poisoned.to(values.dtype, bitcast=True)
        store_copy(job, 0, places, values, rows < job.source.rows - row)


@triton.jit
def pad_groups(copies, table, scale_blocks, CONFIG: tl.constexpr):
    """The kernel that repacks 8-bit and fp32 operands whose groups cut K.

    Tensor cores need K to run through memory, and TMA its boxes aligned.
    """
    if CONFIG.awaits_previous:
        pdl_wait()
    COPIES: tl.constexpr = CONFIG.copies
    for index in tl.static_range(COPIES):
        pad_matrix(copies[index], table, scale_blocks, CONFIG.step)


@triton.jit
def larger(first, second):
    return tl.maximum(first, second)


@triton.jit
def read_bound(sizes, group, groups):
    value = tl.load(sizes.bounds + group.to(tl.int64) * sizes.bounds_stride, (group >= 0) & (group < groups), other=0)
    return tl.minimum(tl.maximum(value.to(tl.int64), 0), sizes.extent)


@triton.jit
def read_ranges(sizes, group, groups, earliest):
    """Where groups begin and end along the dimension that they share out. None begins before `earliest`."""
    previous, own = read_bound(sizes, group - 1, groups), read_bound(sizes, group, groups)
    if sizes.cumulative != 0:
        start = tl.maximum(tl.associative_scan(previous, 0, larger), earliest)
        end = tl.maximum(start, own)
    else:
        start = tl.minimum(tl.cumsum(previous, 0) + earliest, sizes.extent)
        end = tl.minimum(start + own, sizes.extent)
    return start.to(tl.int32), end.to(tl.int32)


@triton.jit
def read_weights(sizes, group, groups):
    """Each group's weight, or -1."""
    if sizes.weight_indices is None:
        weight = group
    else:
        weight = tl.load(sizes.weight_indices + group.to(tl.int64) * sizes.indices_stride, group < groups, other=0)
    return tl.where((group < groups) & (weight >= 0) & (weight < sizes.weights), weight, -1).to(tl.int32)


@triton.jit
def count_blocks(length, block):
    """Divide, rounding up. Unlike `tl.cdiv`, it cannot overflow."""
    return tl.where(length > 0, (length - 1) // block + 1, 0)


@triton.jit
def write(table, name, group, values):
    tl.store(column(table, name) + group, values, group < table.pitch)


@triton.jit
def write_sums(table, name, group, counts, total):
    """Write the exclusive prefix sums of `counts`, given the total so far. Returns the new total."""
    write(table, name, group, total + tl.cumsum(counts, 0) - counts)
    return total + tl.sum(counts, 0)


@triton.jit
def greatest_common_divisor(first, second):
    while second != 0:
        remainder = first % second
        first = second
        second = remainder
    return first


@triton.jit
def divide(policy, real, blank, longest, group_tiles, group_steps, RAGGED_DEPTH: tl.constexpr):
    """Make the `Schedule` for `real` tiles of at most `longest` steps. It mirrors `_divided` in `planning/walk.py`."""
    shared = 0
    splits = 0
    sharers = 0
    stream_columns = 1
    resumes = 0
    length = tl.cast(0, tl.int64)
    last_wave = (real + policy.ctas - 1) % policy.ctas + 1
    if (policy.splits > 1) & (policy.splits_all != 0):
        shared = real
        splits = policy.splits
    elif (policy.splits > 1) & (real > 0):
        slices = tl.minimum(tl.minimum(policy.splits, policy.ctas // last_wave), longest)
        if slices > 1:
            shared = last_wave
            splits = slices
    elif (policy.streams != 0) & (real > 0) & (longest > 0):
        if RAGGED_DEPTH:  # dealing unequal tiles would leave the CTAs unequal, so all are shared
            streamed = real
            steps = group_steps.to(tl.int64) * group_tiles
        else:
            streamed = real - tl.maximum(real // policy.ctas - 1, 0) * policy.ctas
            steps = streamed.to(tl.int64) * longest
        # Parts are added one by one, so a tile gains nothing from more of them than the root of its steps.
        most = tl.sqrt(steps.to(tl.float32) * streamed.to(tl.float32) + 0.5)
        ctas = tl.minimum(most, policy.ctas.to(tl.float32)).to(tl.int32)
        hands_over = longest <= steps // ctas
        wasted = (policy.ctas - last_wave).to(tl.int64) * longest // policy.ctas
        if (wasted >= policy.hand_over_steps) & (hands_over | (policy.adds_partials != 0)):
            shared = streamed
            sharers = ctas
            stream_columns = greatest_common_divisor(group_tiles if RAGGED_DEPTH else streamed, ctas)
            resumes = hands_over.to(tl.int32)
            length = steps
    return Schedule(real - shared, shared, blank, splits, sharers, stream_columns, resumes, policy.dynamic, length)


@triton.jit
def tabulate(job, CONFIG: tl.constexpr):
    """Write the table in which tiles are looked up, then the schedule for as many tiles as there turn out to be."""
    AT_ONCE: tl.constexpr = CONFIG.groups_at_once
    sizes = job.sizes
    policy = job.policy
    tiling = job.tiling
    table, groups = tiling.table, tiling.table.groups
    group_tiles = tiling.rows * tiling.cols
    earliest = 0
    longest = 0
    steps_total = 0
    long_total = 0
    ordinary_total = 0
    blank_total = 0
    for first in range(0, groups + 2, AT_ONCE):
        group = first + tl.arange(0, AT_ONCE)
        if CONFIG.cut == "slabs":
            start = group * 0
            limit = tl.where(group < groups, sizes.extent, 0)
            stop = limit if sizes.bounds is None else read_bound(sizes, group, groups).to(tl.int32)
        else:
            start, stop = read_ranges(sizes, group, groups, earliest)
            earliest = tl.max(start, 0)
            limit = tl.where(group == groups, sizes.extent, stop) if CONFIG.cut == "rows" else stop

        if CONFIG.cut == "depth":
            steps = count_blocks(stop - start, job.tile_k)
            real = tl.where(steps > 0, group_tiles, 0)
            blank = tl.where(group < groups, group_tiles - real, 0)
            long = tl.where(stop - start > policy.long_depth, real, 0)
            steps_total = write_sums(table, STEPS_BEFORE, group, steps, steps_total)
            long_total = write_sums(table, LONG_BEFORE, group, long, long_total)
            real -= long
        else:
            weight = read_weights(sizes, group, groups)
            stop = tl.where(weight < 0, start, stop)
            steps = group * 0 + tiling.steps
            real = count_blocks(stop - start, job.tile_m) * tiling.cols
            if sizes.window is not None:
                weight -= sizes.window[0]
                real = tl.where((weight >= 0) & (weight < sizes.window[1]), real, 0)
            blank = tl.where(job.zero_spare != 0, count_blocks(limit - stop, job.tile_m) * tiling.cols, 0)
            write(table, WEIGHT, group, weight)
            write(table, LONG_BEFORE, group, group * 0)
        write(table, START, group, start)
        write(table, STOP, group, stop)
        write(table, LIMIT, group, limit)
        write(table, STEPS, group, steps)
        ordinary_total = write_sums(table, ORDINARY_BEFORE, group, real, ordinary_total)
        blank_total = write_sums(table, BLANK_BEFORE, group, blank, blank_total)
        longest = tl.maximum(longest, tl.max(steps, 0))

    fields = divide(
        policy, long_total + ordinary_total, blank_total, longest, group_tiles, steps_total, CONFIG.cut == "depth"
    )
    for index in tl.static_range(SCHEDULE_FIELDS):
        tl.store(job.schedule + index, fields[index])


@triton.jit
def prepare(copies, groups, tickets, CONFIG: tl.constexpr):
    """The kernel ahead of a product. CTA 0 writes the table and the tickets, and no CTA waits for another."""
    if CONFIG.awaits_previous:
        pdl_wait()
    if tickets is not None and tl.program_id(0) == 0:
        if CONFIG.cut is not None:  # groups always have tickets
            tabulate(groups, CONFIG)
        tl.store(tickets + tl.arange(0, TICKET_WORDS), 0)
    # CTAs start in order, and copy from the end back. So L2 is left holding what the product reads first.
    place = tl.num_programs(0) - 1 - tl.program_id(0)
    for index in tl.static_range(len(CONFIG.transposes)):
        if CONFIG.transposes[index]:
            transpose_matrix(copies[index], place)
        else:
            pack_matrix(copies[index], place)


@triton.jit
def write_words(target, words, COUNT: tl.constexpr):
    """The kernel that writes its own arguments to memory."""
    for index in tl.static_range(COUNT):
        tl.store(target + index, words[index])
