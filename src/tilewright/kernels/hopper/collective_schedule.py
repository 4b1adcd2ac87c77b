"""The units of a fused collective, in the order of their tickets.

    unit      mainloop   `partials`: blocks that it sums   `slot`: where the result goes
    send      yes        none                              the rank that owns the tile
    sum       no         one from each rank                the output; in an all-reduce, every rank
    collect   no         the owner's sum                   the output
    spread    no         this rank's own rows of A         one rank
    product   yes        none                              the output

A reduce-scatter sends, then sums. An all-reduce sends, sums and collects, with each a round behind the one before. An
all-gather spreads its rows a step ahead of their products. `outer` is the shard, and rows count through all shards.

A unit waits only for units that come earlier in this order, on any rank. So one resident CTA on each rank suffices.
"""

import triton
import triton.language as tl

from tilewright.kernels.arguments import ArenaWord
from tilewright.kernels.tiles import Unit, locate_in_batch

OUTPUT = tl.constexpr(-1)
FIRST_FLAG = tl.constexpr(int(ArenaWord.FLAGS))
SPREADS_AHEAD = tl.constexpr(2)


@triton.jit
def in_shard(comm, owner, lead, row, col, steps, slot, partials, real):
    """A unit in the shard of `owner`. Unless it is `real`, it has no rows. With `steps` below 0 it does not exist."""
    top = owner * comm.shard
    stop = tl.where(real, tl.minimum(top + comm.shard, comm.rows), 0)
    return Unit(owner, lead, top + row, col, 0, stop, 0, steps, slot, partials, 0, 0, 0)


@triton.jit
def reducing_unit(comm, tiling, ticket, CONFIG: tl.constexpr):
    """The unit for a ticket of a reduce-scatter or an all-reduce.

    A round has a stage of sends for each rank, this one last; a stage of sums; and any stages of collects.
    """
    LAG: tl.constexpr = int(CONFIG.collective == "all_reduce")
    tiles = comm.leads * tiling.rows * tiling.cols
    stages = comm.ranks + 1 + LAG * comm.ranks
    earlier_rounds, stage = ticket // comm.stage_tiles // stages, ticket // comm.stage_tiles % stages
    sends, sums = stage < comm.ranks, stage == comm.ranks
    behind = LAG * tl.where(sends, 0, tl.where(sums, 1, 2))
    number = (earlier_rounds - behind) * comm.stage_tiles + ticket % comm.stage_tiles
    tile = locate_in_batch(tiling, tl.maximum(number, 0), CONFIG.tile_m, CONFIG.out_n)

    owner = tl.where(sums, comm.rank, (comm.rank + 1 + stage) % comm.ranks)
    over = earlier_rounds >= tl.cdiv(tiles, comm.stage_tiles) + 2 * LAG
    steps = tl.where(over, -1, tl.where(sends, tiling.steps, 0))
    slot = tl.where(sends, owner, tl.where(sums & (LAG == 1), comm.ranks, OUTPUT))
    partials = tl.where(sends, 0, tl.where(sums, comm.ranks, 1))
    real = (number >= 0) & (number < tiles)
    return in_shard(comm, owner, tile.inner, tile.row, tile.col, steps, slot, partials, real)


@triton.jit
def gathering_unit(comm, tiling, ticket, CONFIG: tl.constexpr):
    """The unit for a ticket of an all-gather.

    At step s this rank spreads to the one s before it, and multiplies the rows of the one s after it.
    """
    across = tl.cdiv(comm.width, comm.piece_width)
    pieces, tiles = comm.leads * tiling.rows * across, comm.leads * tiling.rows * tiling.cols
    later = ticket - SPREADS_AHEAD * pieces
    step, number = ticket // pieces, ticket % pieces
    multiplies = (later >= 0) & (later % (tiles + pieces) < tiles)
    if later >= 0:
        step = later // (tiles + pieces) + tl.where(multiplies, 0, SPREADS_AHEAD)
        number = later % (tiles + pieces) - tl.where(multiplies, 0, tiles)

    if multiplies:
        tile = locate_in_batch(tiling, number, CONFIG.tile_m, CONFIG.out_n)
        owner, steps = (comm.rank + step) % comm.ranks, tl.where(step < comm.ranks, tiling.steps, -1)
        unit = in_shard(comm, owner, tile.inner, tile.row, tile.col, steps, OUTPUT, 0, multiplies)
    else:
        block, col = number // across, number % across * comm.piece_width
        lead, row = block // tiling.rows, block % tiling.rows * CONFIG.tile_m
        slot = (comm.rank + comm.ranks - step % comm.ranks) % comm.ranks
        unit = in_shard(comm, comm.rank, lead, row, col, 0, slot, 1, step < comm.ranks)
    return unit


@triton.jit
def collective_unit(comm, tiling, ticket, CONFIG: tl.constexpr):
    """The unit for this ticket. Padding units have no rows; skip them."""
    if CONFIG.collective == "all_gather":
        unit = gathering_unit(comm, tiling, ticket, CONFIG)
    else:
        unit = reducing_unit(comm, tiling, ticket, CONFIG)
    return unit


@triton.jit
def plane_read(unit, CONFIG: tl.constexpr):
    """The plane of the arena that a unit reads. Each hop has one, of data and flags; only an all-reduce makes two."""
    return tl.where((unit.partials == 1) & (CONFIG.collective == "all_reduce"), 1, 0)


@triton.jit
def plane_written(comm, unit):
    return tl.where(unit.slot == comm.ranks, 1, 0)


@triton.jit
def flag_of(comm, unit, plane, source, piece, consumer, CONFIG: tl.constexpr):
    """The arena's word by which `source` announces a consumer's rows of one of the pieces across the unit's rows."""
    down, across = tl.cdiv(comm.shard, CONFIG.tile_m), tl.cdiv(comm.width, comm.piece_width)
    block = ((plane * comm.ranks + source) * comm.leads + unit.inner) * down
    block += (unit.row - unit.outer * comm.shard) // CONFIG.tile_m
    return FIRST_FLAG + (block * across + piece) * CONFIG.consumers + consumer


@triton.jit
def awaited(comm, unit, index, CONFIG: tl.constexpr):
    """How many pieces a unit waits for; then the source of the one with this index, and its place across."""
    if CONFIG.collective == "all_gather":
        count = tl.where(unit.slot == OUTPUT, tl.cdiv(comm.width, comm.piece_width), 0)
        source, piece = unit.outer + index * 0, index
    else:
        count = unit.partials
        source, piece = tl.where(unit.partials == 1, unit.outer, index), unit.col // comm.piece_width + index * 0
    return count, source, piece


@triton.jit
def abandoned(unit):
    """What a unit becomes after a fault: it sends nothing, and with no steps or partials fills its output with NaN."""
    stop = tl.where(unit.slot == OUTPUT, unit.stop, 0)
    return Unit(unit.outer, unit.inner, unit.row, unit.col, 0, stop, 0, tl.minimum(unit.end, 0), unit.slot, 0, 0, 0, 0)


@triton.jit
def count_slices(comm, unit, CONFIG: tl.constexpr):
    travelling = tl.cdiv(tl.minimum(comm.piece_width, comm.width - unit.col), CONFIG.slice_n)
    return tl.where(unit.partials > 0, travelling, CONFIG.out_n // CONFIG.slice_n)


@triton.jit
def output_row(comm, row, CONFIG: tl.constexpr):
    return row - comm.rank * comm.shard if CONFIG.collective == "reduce_scatter" else row
