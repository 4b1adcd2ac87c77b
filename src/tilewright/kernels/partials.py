"""Parking accumulators in scratch memory, for another CTA or for the reduce kernel.

Flags lie in the same uninitialised scratch. One is raised when it equals a random 64-bit token, and its one reader
lowers it again, so the token never outlives a launch. So nothing is zeroed, and no call shares state with another.
"""

import triton
import triton.language as tl


@triton.jit
def slot_addresses(slots, slot, rows, cols, tile_m, tile_n):
    """A slot holds strips of 8 columns, so that a warp's piece of a WGMMA accumulator is 256 adjacent bytes."""
    return slots + slot * (tile_m * tile_n) + ((cols // 8) * (tile_m * 8) + rows * 8 + cols % 8)


@triton.jit
def park(acc, partials, slot, rows, cols, CONFIG: tl.constexpr):
    tl.store(slot_addresses(partials.slots, slot, rows, cols, CONFIG.tile_m, CONFIG.tile_n), acc, cache_modifier=".cg")


@triton.jit
def fetch(partials, slot, rows, cols, CONFIG: tl.constexpr):
    return tl.load(slot_addresses(partials.slots, slot, rows, cols, CONFIG.tile_m, CONFIG.tile_n), cache_modifier=".cg")


@triton.jit
def raise_flag(partials, flag):
    tl.debug_barrier()  # one thread raises it, for the stores of all
    tl.atomic_xchg(partials.flags + flag, partials.token, sem="release", scope="gpu")


@triton.jit
def take_flag(partials, flag):
    lowered = partials.token * 0
    while tl.atomic_cas(partials.flags + flag, partials.token, lowered, sem="acquire", scope="gpu") != partials.token:
        pass
