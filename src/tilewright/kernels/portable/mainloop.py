"""The portable walk over the K steps of one unit. Triton's compiler pipelines it."""

import triton
import triton.language as tl

from tilewright.kernels.matrices import INTERPRETED, Block, addresses, coordinates, inside, widen


@triton.jit
def block_at(unit, row, col, ROWS: tl.constexpr, COLS: tl.constexpr):
    return Block(unit.outer, unit.inner, row, col, tl.arange(0, ROWS)[:, None], tl.arange(0, COLS)[None, :])


@triton.jit
def load_operand(
    matrix, unit, row, k, ROWS: tl.constexpr, DEPTH: tl.constexpr, ACCESS: tl.constexpr, RAGGED: tl.constexpr
):
    """A block of A, or of B as N×K. Only a `RAGGED` step can pass the end of K."""
    if not ACCESS.tma:
        block = block_at(unit, row, k, ROWS, DEPTH)
        mask = inside(matrix, block) if RAGGED else block.rows < matrix.rows - row
        values = tl.load(addresses(matrix, block), mask, other=0.0)
    elif ACCESS.transposed:
        values = matrix.load(coordinates(matrix, unit, row, k, ACCESS)).reshape(DEPTH, ROWS).T
    else:
        values = matrix.load(coordinates(matrix, unit, row, k, ACCESS)).reshape(ROWS, DEPTH)
    if INTERPRETED:  # the interpreter cannot multiply bf16
        values = widen(values)
    return values


@triton.jit
def multiply_step(accs, a, bs, unit, step, RAGGED: tl.constexpr, CONFIG: tl.constexpr):
    k = tl.cast(step, tl.int32) * CONFIG.tile_k
    b_col = unit.col * (2 if CONFIG.interleaved else 1)
    left = load_operand(a, unit, unit.row, k, CONFIG.tile_m, CONFIG.tile_k, CONFIG.a, RAGGED)
    updated = ()
    for p in tl.static_range(len(accs)):
        col = b_col + CONFIG.panels[p].offset
        right = load_operand(bs[p], unit, col, k, CONFIG.panels[p].width, CONFIG.tile_k, CONFIG.b, RAGGED)
        updated = updated + (tl.dot(left, right.T, accs[p], input_precision=CONFIG.precision),)
    return updated


@triton.jit
def multiply(accs, a, bs, unit, CONFIG: tl.constexpr):
    if CONFIG.a.tma and CONFIG.b.tma:  # TMA fills with zeros past the end
        tl.assume(unit.begin < unit.end)  # a path round the loop would make ptxas serialise every WGMMA
        for step in range(unit.begin, unit.end):
            accs = multiply_step(accs, a, bs, unit, step, False, CONFIG)
    else:
        depth = bs[0].cols if CONFIG.a.tma else a.cols
        full_end = tl.minimum(unit.end, depth // CONFIG.tile_k)
        for step in range(unit.begin, full_end):
            accs = multiply_step(accs, a, bs, unit, step, False, CONFIG)
        if full_end < unit.end:
            accs = multiply_step(accs, a, bs, unit, full_end, True, CONFIG)
    return accs
