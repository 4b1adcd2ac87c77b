"""The one launch ahead of a product: it copies unaligned operands, tabulates groups, and zeroes the tickets' words.

CTA 0 writes the table and the tickets, and the copies are shared out by CTA. No CTA waits for another.
"""

import triton
import triton.language as tl

from tilewright.kernels.dependent_launch import pdl_wait
from tilewright.kernels.pack import pack_matrix, transpose_matrix
from tilewright.kernels.schedules import TICKET_WORDS
from tilewright.kernels.tabulate import tabulate


@triton.jit
def prepare(copies, groups, tickets, CONFIG: tl.constexpr):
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
