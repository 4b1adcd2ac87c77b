"""Read a grouped product's sizes, ahead of it. Nothing else reads them, and none is trusted.

One CTA writes the table in which tiles are looked up, and then the schedule for as many tiles as there turn out to be.
"""

import triton
import triton.language as tl

from tilewright.kernels.arguments import Schedule
from tilewright.kernels.schedules import SCHEDULE_FIELDS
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
)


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
    """Unlike `tl.cdiv`, it cannot overflow."""
    return tl.where(length > 0, (length - 1) // block + 1, 0)


@triton.jit
def write(table, name, group, values):
    tl.store(column(table, name) + group, values, group < table.pitch)


@triton.jit
def write_sums(table, name, group, counts, total):
    """What the groups before each have, given the total so far. Returns the new total."""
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
    """The counterpart of the planner's `divide`, for `real` tiles of at most `longest` steps."""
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
            blank = count_blocks(limit - stop, job.tile_m) * tiling.cols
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
