"""Integer division by a number that the host knew, as a multiplication by its reciprocal.

A GPU has no instruction for integer division. It takes some 25 dependent ones, through the floating-point units, and a
CTA needs up to eleven quotients to find its first unit. Until then it can load nothing.
"""

import triton
import triton.language as tl


def reciprocal_of(divisor: int) -> int:
    """The fraction 1 / `divisor` in 63 bits, rounded down. A divisor of 0 is never used, and gets any value."""
    return (2**63 - 1) // max(divisor, 1)


@triton.jit
def quotient_and_rest(count, divisor, reciprocal, BITS: tl.constexpr = 32):
    """`divmod` of numbers that are not negative and fit in `BITS` signed bits. `reciprocal` may be None."""
    SIGNED: tl.constexpr = tl.int32 if BITS == 32 else tl.int64
    UNSIGNED: tl.constexpr = tl.uint32 if BITS == 32 else tl.uint64
    if reciprocal is None:
        quotient = (tl.cast(count, UNSIGNED) // tl.cast(divisor, UNSIGNED)).to(SIGNED)
    else:
        fraction = (tl.cast(reciprocal, tl.uint64) >> (64 - BITS)).to(UNSIGNED)
        quotient = tl.umulhi(tl.cast(count, UNSIGNED) << 1, fraction).to(SIGNED)
        # The fraction lacks at most its last place, so the product lacks less than 1.
        quotient += (count - quotient * divisor >= divisor).to(SIGNED)
    return quotient, count - quotient * divisor
