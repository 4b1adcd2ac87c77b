"""Parking accumulators in scratch memory, for another CTA or for the reduce kernel.

Flags lie in the same uninitialised scratch. One is raised when it equals a random token, and its one reader
lowers it again, so the token never outlives a launch. So nothing is zeroed, and no call shares state with another.
"""

import triton
import triton.language as tl


@triton.jit
def slot_addresses(slots, slot, rows, cols, tile_m, tile_n):
    """A slot holds strips of 8 columns, so that a warp's piece of a WGMMA accumulator is 256 adjacent bytes."""
    return slots + slot * (tile_m * tile_n) + ((cols // 8) * (tile_m * 8) + rows * 8 + cols % 8)


@triton.jit
def park(accs, places, partials, unit, flag, CONFIG: tl.constexpr):
    """`places` has the row and column numbers, in the tile, of each accumulator."""
    for p in tl.static_range(len(accs)):
        pointers = slot_addresses(partials.slots, unit.slot, places[p][0], places[p][1], CONFIG.tile_m, CONFIG.tile_n)
        tl.store(pointers, accs[p], cache_modifier=".cg")
    if unit.stream_columns > 0:  # the reduce kernel needs no flag
        tl.debug_barrier()  # one thread raises it, for the stores of all
        tl.atomic_xchg(partials.flags + flag, partials.token, sem="release", scope="gpu")


@triton.jit
def take_parked(accs, places, partials, slot, flag, CONFIG: tl.constexpr):
    """Wait for another CTA, then add its accumulators to these.

    To resume them, add them to zeros. Were they only loaded, ptxas would have the mainloop wait for all loads.
    """
    lowered = partials.token * 0
    while tl.atomic_cas(partials.flags + flag, partials.token, lowered, sem="acquire", scope="gpu") != partials.token:
        pass
    taken = ()
    for p in tl.static_range(len(accs)):
        pointers = slot_addresses(partials.slots, slot, places[p][0], places[p][1], CONFIG.tile_m, CONFIG.tile_n)
        taken = taken + (accs[p] + tl.load(pointers, cache_modifier=".cg"),)
    return taken
