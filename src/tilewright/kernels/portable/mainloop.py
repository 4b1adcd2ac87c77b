"""The portable walk over the K steps of one unit. Triton's compiler pipelines it."""

import triton
import triton.language as tl

from tilewright.kernels.matrices import INTERPRETED, addresses, block_of, coordinates, extent, inside, widen
from tilewright.kernels.scales import block_scale_addresses, panel_scale_addresses, scales_across


@triton.jit
def block_at(unit, row, col, ROWS: tl.constexpr, COLS: tl.constexpr):
    return block_of(unit, row, col, tl.arange(0, ROWS)[:, None], tl.arange(0, COLS)[None, :])


@triton.jit
def load_by_tma(operand, unit, row, k, ROWS: tl.constexpr, DEPTH: tl.constexpr, ACCESS: tl.constexpr):
    box = operand.descriptor.load(coordinates(operand, unit, row, k, ACCESS))
    return box.reshape(DEPTH, ROWS).T if ACCESS.transposed else box.reshape(ROWS, DEPTH)


@triton.jit
def load_by_pointers(matrix, block, RAGGED: tl.constexpr):
    """Only a `RAGGED` step can pass the end of K."""
    mask = inside(matrix, block) if RAGGED else block.rows < extent(matrix.rows, block) - block.row
    return tl.load(addresses(matrix, block), mask, other=0.0)


@triton.jit
def load_a(a, unit, k, RAGGED: tl.constexpr, CONFIG: tl.constexpr):
    if CONFIG.a.tma:
        values = load_by_tma(a, unit, unit.row, k, CONFIG.tile_m, CONFIG.tile_k, CONFIG.a)
    else:
        values = load_by_pointers(a.matrix, block_at(unit, unit.row, k, CONFIG.tile_m, CONFIG.tile_k), RAGGED)
    return values


@triton.jit
def load_panel(b, unit, k, PANEL: tl.constexpr, RAGGED: tl.constexpr, CONFIG: tl.constexpr):
    """K×N, from a `b` that is described as N×K."""
    WIDTH: tl.constexpr = CONFIG.panels[PANEL].width
    col = unit.col * (2 if CONFIG.interleaved else 1) + CONFIG.panels[PANEL].offset
    if CONFIG.b.tma:
        values = load_by_tma(b, unit, col, k, WIDTH, CONFIG.tile_k, CONFIG.b).T
    else:
        block = block_of(unit, col, k, tl.arange(0, WIDTH)[None, :], tl.arange(0, CONFIG.tile_k)[:, None])
        values = load_by_pointers(b.matrix, block, RAGGED)
    return values


@triton.jit
def load_scales(scales, unit, step, PANEL: tl.constexpr, CONFIG: tl.constexpr):
    rows, cols = tl.arange(0, CONFIG.tile_m), tl.arange(0, scales_across(CONFIG, PANEL))
    by_row = tl.load(block_scale_addresses(scales.a, unit, unit.row, rows, step, CONFIG))
    return by_row[:, None] * tl.load(panel_scale_addresses(scales.b, unit, cols, step, PANEL, CONFIG))[None, :]


@triton.jit
def add_product(acc, left, right, scales, unit, step, PANEL: tl.constexpr, CONFIG: tl.constexpr):
    if INTERPRETED and not CONFIG.integers:  # the interpreter cannot multiply bf16
        left, right = widen(left), widen(right)
    if CONFIG.promotes:  # the compiler would fold a plain addition back into the product
        scale = 1.0 if CONFIG.block_scales is None else load_scales(scales, unit, step, PANEL, CONFIG)
        acc = tl.fma(tl.dot(left, right), scale, acc)
    else:
        acc = tl.dot(left, right, acc, input_precision=CONFIG.precision, out_dtype=acc.dtype)
    return acc


@triton.jit
def multiply_step(accs, a, bs, scales, unit, step, RAGGED: tl.constexpr, CONFIG: tl.constexpr):
    step = tl.cast(step, tl.int32)
    k = unit.k + step * CONFIG.tile_k
    left = load_a(a, unit, k, RAGGED, CONFIG)
    updated = ()
    for p in tl.static_range(len(accs)):
        right = load_panel(bs[p], unit, k, p, RAGGED, CONFIG)
        updated = updated + (add_product(accs[p], left, right, scales, unit, step, p, CONFIG),)
    return updated


@triton.jit
def multiply(accs, a, bs, scales, unit, CONFIG: tl.constexpr):
    if CONFIG.a.tma and CONFIG.b.tma:  # TMA fills with zeros past the end
        tl.assume(unit.begin < unit.end)  # a path round the loop would make ptxas serialise every WGMMA
        for step in range(unit.begin, unit.end):
            accs = multiply_step(accs, a, bs, scales, unit, step, False, CONFIG)
    else:
        depth = extent(bs[0].matrix.cols if CONFIG.a.tma else a.matrix.cols, unit) - unit.k
        full_end = tl.minimum(unit.end, depth // CONFIG.tile_k)
        for step in range(unit.begin, full_end):
            accs = multiply_step(accs, a, bs, scales, unit, step, False, CONFIG)
        if full_end < unit.end:
            accs = multiply_step(accs, a, bs, scales, unit, full_end, True, CONFIG)
    return accs
