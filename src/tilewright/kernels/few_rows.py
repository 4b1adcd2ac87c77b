"""A quantised weight times a few rows, by `mma.sync`, with no shared memory in the loop.

Decoding takes most of the instructions here, so an SM needs many warps, each of which runs by itself. A CTA has a few
of the weight's lines, and a *team* of its warps takes turns along them. Tensors are warps × lines or rows × columns.

In a warp's *run* of 64 bytes, each thread of a quad loads 16 and decodes them where they land. Its part of the tokens
has the same columns, and a sum may take those in any order. So only the tokens are rearranged, within each thread.

One token would use one of the 8 rows that the tensor cores multiply. So a line is *folded*: neighbouring quads take
successive runs of it, and each row has the token's columns for one of those. Loads then touch fewer cache lines.
"""

from dataclasses import dataclass

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from tilewright.kernels.arguments import CodingConfig, Matrix, ReduceConfig
from tilewright.kernels.decode import factors_of, groups_in, load_along, per_byte, scales_at, values_of
from tilewright.kernels.epilogue import finish, spread
from tilewright.kernels.hopper.pipeline import block_at
from tilewright.kernels.matrices import Block, store_block
from tilewright.kernels.pdl import pdl_wait
from tilewright.kernels.tiles import locate
from tilewright.spec import problem

RUN_BYTES = gl.constexpr(problem.RUN_BYTES)
FEWEST_ROWS = gl.constexpr(8)
"""The rows of tokens in one `mma.sync`."""


@dataclass(frozen=True)
class FewRowsConfig(ReduceConfig):
    tile_m: int
    out_n: int
    fold: int
    """The quads that share a line."""
    team: int
    runs: int
    """The runs that a warp loads before it multiplies any."""
    coding: CodingConfig


@gluon.constexpr_function
def by_quads(warps, own):
    """The layout that gives each quad a line, and each of its threads `own` adjacent columns."""
    return gl.BlockedLayout([1, 1, own], [1, 8, 4], [warps, 1, 1], [2, 1, 0])


@gluon.jit
def indices(AXIS: gl.constexpr, LENGTH: gl.constexpr, OWN: gl.constexpr = 1):
    """The numbers along one dimension of a tensor that lies `by_quads`."""
    LAYOUT: gl.constexpr = by_quads(gl.num_warps(), OWN)
    OTHER: gl.constexpr = 1 if AXIS == 2 else 2
    INNER: gl.constexpr = 1 if AXIS == 0 else 0
    numbers = gl.arange(0, LENGTH, gl.SliceLayout(INNER, gl.SliceLayout(OTHER, LAYOUT)))
    return numbers.expand_dims(INNER).expand_dims(OTHER)


@gluon.jit
def beside(values, OWN: gl.constexpr):
    """Convert a tensor with one column to the layout `by_quads` with `OWN` columns, so that they broadcast."""
    if len(values.shape) == 3:
        values = gl.convert_layout(values, by_quads(gl.num_warps(), OWN), assert_trivial=True)
    return values


@gluon.jit
def place_for(members, OWN: gl.constexpr):
    return Block(members[0], beside(members[1], OWN), 0, 0, 0, 0, 0)


@gluon.jit
def load_run(weight, members, lines, places, first, CODING: gl.constexpr):
    """The codes and the scales of each quad's run, given its place among those that begin at the column `first`."""
    RUN: gl.constexpr = RUN_BYTES * per_byte(CODING)
    PACKING: gl.constexpr = 8 if per_byte(CODING) == 2 else 1
    OWN: gl.constexpr = RUN // 4 // PACKING
    matrix = weight.codes
    if PACKING > 1:
        base = matrix.base.to(gl.pointer_type(gl.uint32))
        strides = matrix.outer_stride // 4, matrix.inner_stride // 4, matrix.row_stride // 4
        matrix = Matrix(base, matrix.rows, matrix.cols // 4, *strides, None, None, None, None)
    cols = beside(places, OWN) * (4 * OWN) + indices(2, 4 * OWN, OWN)
    place, start = place_for(members, OWN), gl.multiple_of(first // PACKING, 4 * OWN)
    codes = load_along(matrix, place, beside(lines, OWN), start, cols, None)

    GROUPS: gl.constexpr = groups_in(CODING, RUN // 4)
    cols = beside(places, GROUPS) * RUN + indices(2, 4 * GROUPS, GROUPS) * (RUN // 4 // GROUPS)
    groups, place = cols // CODING.group if CODING.group else cols * 0, place_for(members, GROUPS)
    return codes, scales_at(weight, place, beside(lines, GROUPS), first, RUN, groups, None, CODING)


@gluon.jit
def as_fragments(values):
    """Rename the columns, of which each thread has a stretch, so that a quad's threads take turns at pairs."""
    WARPS: gl.constexpr = values.shape[0]
    LINES: gl.constexpr = values.shape[1]
    PAIRS: gl.constexpr = values.numel // (WARPS * LINES * 8)
    return values.reshape(WARPS, LINES, 4, PAIRS, 2).permute(0, 1, 3, 2, 4).reshape(WARPS, LINES, 8 * PAIRS)


@gluon.jit
def right_operands(tokens, LAYOUT: gl.constexpr, CODING: gl.constexpr):
    """The tokens for each product of a run. Four bits take four products, one for each nibble of a word's halves."""
    parts = (tokens,)
    if per_byte(CODING) == 2:
        even, odd = tokens.reshape(tokens.shape[0], tokens.shape[1], tokens.shape[2] // 4, 2, 2).split()
        first, third = even.split()
        second, fourth = odd.split()
        parts = (first, second, third, fourth)
    OPERAND: gl.constexpr = gl.DotOperandLayout(1, LAYOUT, 2)
    return [gl.convert_layout(as_fragments(each).permute(0, 2, 1), OPERAND, assert_trivial=True) for each in parts]


@gluon.jit
def add_run(acc, codes, scales, operands, CODING: gl.constexpr):
    DTYPE: gl.constexpr = operands[0].dtype
    GROUPS: gl.constexpr = groups_in(CODING, RUN_BYTES * per_byte(CODING) // 4)
    codes = codes.reshape(codes.shape[0], codes.shape[1], 4 * GROUPS, codes.shape[2] // (4 * GROUPS))
    factors = [
        gl.convert_layout(each, gl.SliceLayout(3, codes.type.layout), assert_trivial=True).expand_dims(3)
        for each in factors_of(scales, DTYPE, CODING)
    ]
    for nibble in gl.static_range(len(operands)):
        values = as_fragments(values_of(codes, factors, nibble, DTYPE, CODING))
        left = gl.convert_layout(values, gl.DotOperandLayout(0, acc.type.layout, 2), assert_trivial=True)
        acc = mma_v2(left, operands[nibble], acc)
    return acc


@gluon.jit
def multiply_lines(weight, members, panels, tokens, rows, warps, WAITS: gl.constexpr, CONFIG: gl.constexpr):
    """Each warp's part of the sums of each panel, as warps by lines by rows.

    `members` are the outer and inner batch indices, `panels` has tensors of line numbers, and `rows` those of the
    matrix `tokens`. `warps` has each one's place in its team. With `WAITS`, only the tokens follow a PDL wait.
    """
    CODING: gl.constexpr = CONFIG.coding
    WARPS: gl.constexpr = gl.num_warps()
    RUN: gl.constexpr = RUN_BYTES * per_byte(CODING)
    RUNS: gl.constexpr = CONFIG.runs
    SPAN: gl.constexpr = CONFIG.team * CONFIG.fold * RUN
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS, 1, 1], [1, 16, 8])
    panels = [gl.minimum(lines, weight.codes.rows - 1) for lines in panels]
    accs = [gl.zeros([WARPS, lines.shape[1], rows.shape[1]], gl.float32, LAYOUT) for lines in panels]
    places = run_of(warps, panels[0].shape[1], CONFIG)
    cols = beside(run_of(warps, rows.shape[1], CONFIG), RUN // 4) * RUN + indices(2, RUN, RUN // 4)
    rows, place = beside(rows, RUN // 4), place_for(members, RUN // 4)
    for step in range(gl.cdiv(tokens.cols, RUNS * SPAN)):
        loaded = ()
        for run in gl.static_range(RUNS):
            first = (step * RUNS + run) * SPAN
            loaded = loaded + ([load_run(weight, members, each, places, first, CODING) for each in panels],)
        if WAITS:
            pdl_wait()  # all but the first return at once
        else:  # or ptxas would issue each load just before its use
            gl.inline_asm_elementwise("bar.warp.sync 0xffffffff; // $0", "=r,~{memory}", [], gl.int32, False, 1)
        for run in gl.static_range(RUNS):
            values = load_along(tokens, place, rows, (step * RUNS + run) * SPAN, cols, None)
            operands, added = right_operands(values, LAYOUT, CODING), ()
            for p in gl.static_range(len(panels)):
                added = added + (add_run(accs[p], *loaded[run][p], operands, CODING),)
            accs = added
    return accs


@gluon.jit
def run_of(warps, HEIGHT: gl.constexpr, CONFIG: gl.constexpr):
    """Which of a team's runs each row of an operand takes."""
    return warps if CONFIG.fold == 1 else warps * CONFIG.fold + indices(1, HEIGHT) % CONFIG.fold


@gluon.jit
def unfolded(acc, CONFIG: gl.constexpr):
    """Each warp's sums with one vector, as warps by lines by 1. A row counts where the vector has the same run."""
    WARPS: gl.constexpr = gl.num_warps()
    acc = gl.convert_layout(acc, by_quads(WARPS, 2), assert_trivial=True)
    own = gl.where(indices(1, acc.shape[1], 2) % CONFIG.fold == indices(2, FEWEST_ROWS, 2), acc, 0.0)
    return gl.sum(own.reshape(WARPS, acc.shape[1] // CONFIG.fold, FEWEST_ROWS * CONFIG.fold), 2, keep_dims=True)


@gluon.jit
def sum_over_warps(parts):
    """Add the warps' partial sums through shared memory. The result is rows by lines."""
    WARPS: gl.constexpr = gl.num_warps()
    LAYOUT: gl.constexpr = gl.BlockedLayout([WARPS, 1, 1], [1, 2, 16], [1, WARPS, 1], [2, 1, 0])
    return gl.sum(gl.convert_layout(parts.permute(0, 2, 1), LAYOUT), 0)


@gluon.jit
def panels_at(col, ups, LINES: gl.constexpr, CONFIG: gl.constexpr):
    """The lines for the result's columns from `col` on. Unless they are interleaved, the ups begin at `ups`."""
    lines = (col + indices(1, LINES * CONFIG.fold) // CONFIG.fold) * (2 if CONFIG.interleaved else 1)
    return (lines, lines + (1 if CONFIG.interleaved else ups)) if CONFIG.gated else (lines,)


@gluon.jit
def block_like(values, unit, col):
    LAYOUT: gl.constexpr = values.type.layout
    return block_at(unit, unit.row, col, values.shape[0], values.shape[1], LAYOUT)


@gluon.jit
def multiply_tile(tile, a, weight, outputs, epilogue, tiling, CONFIG: gl.constexpr):
    unit = locate(tiling, tile, CONFIG.tile_m, CONFIG.out_n, CONFIG)
    panels = panels_at(unit.col, weight.codes.rows // 2, CONFIG.out_n, CONFIG)
    rows = gl.minimum(unit.row + indices(1, max(CONFIG.tile_m, FEWEST_ROWS)) % CONFIG.tile_m, a.rows - 1)
    if CONFIG.awaits_previous:
        pdl_wait()
    parts = multiply_lines(weight, (unit.outer, unit.inner), panels, a, rows, indices(0, CONFIG.team), False, CONFIG)
    sums = [sum_over_warps(each if CONFIG.tile_m > 1 else unfolded(each, CONFIG)) for each in parts]
    values = finish(sums, epilogue, block_like(sums[0], unit, unit.col), CONFIG)
    for i in gl.static_range(len(CONFIG.outputs)):
        store_block(outputs[i], block_like(values[i], unit, unit.col * spread(CONFIG, i)), values[i])


@gluon.jit
def few_rows_gemm(a, weight, outputs, epilogue, tiling, tiles, CONFIG: gl.constexpr):
    """The thin kernel for a quantised weight. `tiles` is None if each has a CTA, as a loop costs registers."""
    if tiles is None:
        multiply_tile(gl.program_id(0), a, weight, outputs, epilogue, tiling, CONFIG)
    else:
        for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
            multiply_tile(tile, a, weight, outputs, epilogue, tiling, CONFIG)
