"""fp32 on bf16 tensor cores: a value as three planes, the six products of those, and the sums that they cannot give.

A value times 2²³ is exactly the sum of three bf16 values, each of which is normal or zero, even if the value is
subnormal. The products of the three smallest pairs of planes add under 2⁻²⁴ of a term, and are left out. Tensor cores
truncate, so each K step is summed afresh, the small products first, and then added in fp32.

That fails only where something overflows: a value from 2¹⁰⁴ on, a sum from 2⁸² on, or an infinity or a NaN. Each leaves
a sum that is not finite. `settle` computes such an element again by FMA, from the operands as they were given.
"""

import triton
import triton.language as tl

from tilewright.kernels.matrices import Block, addresses, narrow, widen
from tilewright.kernels.tiles import START, STOP, look_up
from tilewright.spec import problem

PLANES = tl.constexpr(problem.PLANES)
PLANE_STEP = tl.constexpr(problem.PLANE_STEP)
PRODUCTS = tl.constexpr(6)
_SCALE = tl.constexpr(2.0**23)
_UNSCALE = tl.constexpr(2.0**-46)
_LARGEST = tl.constexpr(3.4028234663852886e38)
_BETWEEN_CHECKS = tl.constexpr(32)
_LEAST_DEPTH = tl.constexpr(32)
"""With a shorter K, what tensor cores truncate could outweigh the roundings of an fp32 sum."""


@triton.constexpr_function
def plane_in(product, operand):
    """The plane of A (0) or of B (1) that one of the six products takes. The smallest come first."""
    return ((2, 0), (0, 2), (1, 1), (1, 0), (0, 1), (0, 0))[product][operand]


@triton.jit
def planes_of(values):
    """The planes of fp32 values, the largest first."""
    rest, planes = values * _SCALE, ()
    for _ in tl.static_range(PLANES):
        plane = narrow(rest, tl.bfloat16)
        rest -= widen(plane)
        planes = planes + (plane,)
    return planes


@triton.jit
def store_planes(target, places, values, mask):
    """Store values in a copy that has the planes of each K step side by side. `places` count as if it had one."""
    planes = planes_of(values)
    pointers = target + (places // PLANE_STEP * (PLANES * PLANE_STEP) + places % PLANE_STEP)
    for plane in tl.static_range(PLANES):
        tl.store(pointers + plane * PLANE_STEP, planes[plane], mask)


@triton.jit
def settle(parts, sources, block, CONFIG: tl.constexpr):
    """A block's sums at their true scale: one part, or the gates and the ups. Usually the loop runs no step.

    An element's bits depend on its own row and column alone.
    """
    a, first = sources.a, 0
    if CONFIG.ragged_depth:
        first = look_up(sources.table, START, block.outer)
        depth = look_up(sources.table, STOP, block.outer) - first
    else:
        depth = a.cols
    has_row = block.rows < (block.stop if CONFIG.ragged_rows else a.rows) - block.row
    if CONFIG.ragged_rows:
        has_row = has_row & (block.inner >= 0)
    SPREAD: tl.constexpr = 2 if CONFIG.interleaved else 1
    has_col = block.cols < sources.bs[0].rows // SPREAD - block.col

    settled = ()
    for p in tl.static_range(len(parts)):
        b = sources.bs[0 if CONFIG.interleaved else p]
        lines = block.cols * 2 + p if CONFIG.interleaved else block.cols
        is_doubtful = (~(tl.abs(parts[p]) <= _LARGEST) | (depth < _LEAST_DEPTH)) & has_row & has_col
        sums = tl.where(is_doubtful, 0.0, parts[p] * _UNSCALE)
        done, end = tl.cast(0, tl.int32), tl.max(tl.max(tl.where(is_doubtful, depth, 0), 1), 0)
        while done < end:
            for k in range(done, tl.minimum(done + _BETWEEN_CHECKS, end)):
                at = first + tl.cast(k, tl.int32)
                of_a = Block(block.outer, block.inner, 0, block.row, at, block.rows, at * 0)
                of_b = Block(block.outer, block.inner, 0, block.col * SPREAD, at, lines, at * 0)
                # The reduce kernel's block spans tiles, each with its own depth and weight.
                left = tl.load(addresses(a, of_a), has_row & (k < depth), other=0.0)
                right = tl.load(addresses(b, of_b), has_col & (k < depth) & (block.inner >= 0), other=0.0)
                sums = tl.where(is_doubtful, tl.fma(left, right, sums), sums)
            # NaN is final, so the operands of a step that has diverged cost little.
            done += tl.minimum(end - done, _BETWEEN_CHECKS)
            end = tl.max(tl.max(tl.where(is_doubtful & (sums == sums), depth, 0), 1), 0)
        settled = settled + (sums,)
    return settled
