"""Which weight each row of a grouped product met, or -1. The sizes are clamped by the code that the product uses."""

import triton
import triton.language as tl

from tilewright.kernels.dependent_launch import pdl_wait
from tilewright.kernels.tabulate import read_bound, read_ranges, read_weights
from tilewright.kernels.tiles import search


@triton.jit
def find_starts(starts, sizes, groups, CONFIG: tl.constexpr):
    """Where each group begins, then where the last one ends. It takes one CTA."""
    if CONFIG.awaits_previous:
        pdl_wait()
    count = groups.to(tl.int32)
    earliest = tl.cast(0, tl.int32)
    for first in range(0, count + 1, CONFIG.cols):
        group = first + tl.arange(0, CONFIG.cols)
        start = read_ranges(sizes, group, count, earliest)[0]
        tl.store(starts + group, start, group <= count)
        earliest = tl.max(start, 0)


@triton.jit
def find_owners(owners, starts, sizes, groups, rows, CONFIG: tl.constexpr):
    """With no `starts`, each group has a slab."""
    if CONFIG.awaits_previous:
        pdl_wait()
    count = groups.to(tl.int32)
    for block in range(tl.program_id(0), tl.cdiv(rows, CONFIG.cols).to(tl.int32), tl.num_programs(0)):
        row = block * CONFIG.cols + tl.arange(0, CONFIG.cols)
        if starts is not None:
            weight = read_weights(sizes, search(starts, count + 1, row), count)
        else:
            height = sizes.extent.to(tl.int32)
            weight = read_weights(sizes, row // height, count)
            if sizes.bounds is not None:
                weight = tl.where(row % height < read_bound(sizes, row // height, count), weight, -1)
        tl.store(owners + row, weight, row < rows)
