"""A stable sort of the slots by expert. A dropped slot counts as one more expert, so it sorts last.

Few slots take one launch, which compares each with all the others. Many take a counting sort in three launches, over
chunks of consecutive slots and a table with a row for each chunk and a column for each expert. One CTA counts a
chunk, and its warps meet at a barrier between reading and writing that row. No CTA waits for another.
"""

import triton
import triton.language as tl

from tilewright.kernels.passes.blocks import locate_slots
from tilewright.kernels.pdl import pdl_wait

EXPERTS_AT_ONCE = tl.constexpr(1024)


@triton.jit
def experts_of(choices, slots):
    ids = tl.load(locate_slots(choices.ids, slots, choices.top_k), slots < choices.slots, other=-1)
    return tl.where((ids >= 0) & (ids < choices.experts), ids, choices.experts).to(tl.int32)


@triton.jit
def record(routing, choices, slots, experts, rows):
    exists = slots < choices.slots
    tl.store(routing.experts + rows, experts, exists)
    tl.store(routing.slots + rows, slots, exists)
    tl.store(routing.rows + slots, tl.where(experts < choices.experts, rows, -1), exists)


@triton.jit
def sort_by_comparing(ends, routing, choices, CONFIG: tl.constexpr):
    """A slot's row is the number of keys below its own, and an expert's end is the number below the next's first."""
    if CONFIG.awaits_previous:
        pdl_wait()
    count = choices.slots.to(tl.int32)
    items = count + choices.experts.to(tl.int32)
    for first in range(tl.program_id(0) * CONFIG.rows, items, tl.num_programs(0) * CONFIG.rows):
        item = first + tl.arange(0, CONFIG.rows)
        experts = experts_of(choices, item)
        bounds = tl.where(item < count, experts * count + item, (item - count + 1) * count)
        below = tl.full([CONFIG.rows, CONFIG.cols], 0, tl.int32)
        for start in range(0, count, CONFIG.cols):
            others = start + tl.arange(0, CONFIG.cols)[None, :]
            below += (experts_of(choices, others) * count + others < bounds[:, None]).to(tl.int32)
        ranks = tl.sum(below, 1)
        record(routing, choices, item, experts, ranks)
        tl.store(ends + (item - count), ranks, (item >= count) & (item < items))


@triton.jit
def count_chunks(counts, lower, ranks, choices, chunk_slots, CONFIG: tl.constexpr):
    """Count each chunk's slots of each expert and of all lower ones, and rank a slot among its chunk's like it."""
    if CONFIG.awaits_previous:
        pdl_wait()
    bins = choices.experts.to(tl.int32) + 1
    place = tl.arange(0, CONFIG.cols)
    for chunk in range(tl.program_id(0), tl.cdiv(choices.slots, chunk_slots).to(tl.int32), tl.num_programs(0)):
        for first in range(0, bins, EXPERTS_AT_ONCE):
            cleared = first + tl.arange(0, EXPERTS_AT_ONCE)
            tl.store(counts + chunk * bins + cleared, 0, cleared < bins)
        tl.debug_barrier()

        for start in range(chunk * chunk_slots, tl.minimum((chunk + 1) * chunk_slots, choices.slots), CONFIG.cols):
            slots = start + place
            experts = experts_of(choices, slots)
            seen = tl.load(counts + chunk * bins + experts)
            tl.debug_barrier()
            # One sum counts the equal slots in its low half, and the earlier of them in its high half.
            votes = tl.where(place[:, None] < place[None, :], 0x10001, 1)
            tally = tl.sum(tl.where(experts[:, None] == experts[None, :], votes, 0), 0)
            tl.store(ranks + slots, seen + (tally >> 16), slots < choices.slots)
            tl.store(counts + chunk * bins + experts, seen + (tally & 0xFFFF))
            tl.debug_barrier()

        total = tl.cast(0, tl.int32)
        for first in range(0, bins, EXPERTS_AT_ONCE):
            summed = first + tl.arange(0, EXPERTS_AT_ONCE)
            own = tl.load(counts + chunk * bins + summed, summed < bins, other=0)
            tl.store(lower + chunk * bins + summed, total + tl.cumsum(own, 0) - own, summed < bins)
            total += tl.sum(own, 0)


@triton.jit
def scan_chunks(counts, lower, ends, chunks, experts, CONFIG: tl.constexpr):
    """Replace each count by the row at which those slots start. A block holds all the chunks."""
    if CONFIG.awaits_previous:
        pdl_wait()
    bins = experts.to(tl.int32) + 1
    chunk = tl.arange(0, CONFIG.rows)[:, None]
    for first in range(tl.program_id(0) * CONFIG.cols, bins, tl.num_programs(0) * CONFIG.cols):
        expert = first + tl.arange(0, CONFIG.cols)
        cells = chunk * bins + expert[None, :]
        inside = (chunk < chunks) & (expert[None, :] < bins)
        own = tl.load(counts + cells, inside, other=0)
        start = tl.sum(tl.load(lower + cells, inside, other=0), 0)
        tl.store(ends + expert, start + tl.sum(own, 0), expert < experts)
        tl.store(counts + cells, start[None, :] + tl.cumsum(own, 0) - own, inside)


@triton.jit
def place_slots(starts, ranks, routing, choices, chunk_slots, CONFIG: tl.constexpr):
    if CONFIG.awaits_previous:
        pdl_wait()
    for block in range(tl.program_id(0), tl.cdiv(choices.slots, CONFIG.cols).to(tl.int32), tl.num_programs(0)):
        slots = block * CONFIG.cols + tl.arange(0, CONFIG.cols)
        exists = slots < choices.slots
        experts = experts_of(choices, slots)
        cells = slots // chunk_slots.to(tl.int32) * (choices.experts + 1) + experts
        record(routing, choices, slots, experts, tl.load(starts + cells, exists) + tl.load(ranks + slots, exists))
