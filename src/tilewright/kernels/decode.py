"""Quantised weights as 16-bit values. Every kernel that takes such a weight reads it through this file.

`factors_of` and `values_of` are the seam: they turn scales and codes into values, and are all that knows a format. They
are elementwise but for one `join`, and name no layout. `decode` applies them to what `load_codes` and `load_scales`
bring by pointer.

A block is *lines* by columns, as the weight is stored. The values have the bits of `Quantized.dequantize`.
"""

import triton
import triton.language as tl

from tilewright.kernels.matrices import INTERPRETED, across, batch_offset, down, narrow, widen
from tilewright.spec import four_bit

MIDDLE = tl.constexpr(four_bit.MIDDLE)
SIGN = tl.constexpr(0x8000)
"""Of a 16-bit float. Alone it is -0, which as an addend changes no product, not even a zero."""


@triton.constexpr_function
def per_byte(coding):
    return 2 if coding.format in ("mxfp4", "nvfp4", "int4") else 1


@triton.constexpr_function
def groups_in(coding, cols):
    """The scales that a line has in a block of so many columns, which begins on a multiple of that."""
    return max(cols // coding.group, 1) if coding.group else 1


@triton.jit
def load_along(matrix, place, lines, first, cols, wanted):
    """The elements `cols` after `first`, of a column of `lines`. Those past the end, or not `wanted`, are 0."""
    pointers = matrix.base + batch_offset(matrix, place) + down(matrix, place, lines) + across(matrix, place, first)
    exists = cols < matrix.cols - first
    return tl.load(pointers + across(matrix, place, cols), exists if wanted is None else wanted & exists, other=0)


@triton.jit
def load_codes(weight, place, lines, col, COLS: tl.constexpr, CODING: tl.constexpr):
    """The bytes of the block that has these `lines`, and `COLS` columns from `col` on."""
    BYTES: tl.constexpr = COLS // per_byte(CODING)
    first, lines = tl.multiple_of(col // per_byte(CODING), BYTES), lines[:, None]
    return load_along(weight.codes, place, lines, first, tl.arange(0, BYTES)[None, :], lines < weight.codes.rows)


@triton.jit
def load_scales(weight, place, lines, col, COLS: tl.constexpr, CODING: tl.constexpr):
    """The block's scales as they are stored, then its zero points or its global scales if the weight has any."""
    groups, lines = tl.arange(0, groups_in(CODING, COLS))[None, :], lines[:, None]
    return scales_at(weight, place, lines, col, COLS, groups, lines < weight.codes.rows, CODING)


@triton.jit
def scales_at(weight, place, lines, col, COLS: tl.constexpr, groups, wanted, CODING: tl.constexpr):
    """`load_scales`, given a column of lines and a row of some of the block's groups."""
    first = tl.multiple_of(col // CODING.group, groups_in(CODING, COLS)) if CODING.group else tl.cast(0, tl.int32)
    scales = (load_along(weight.scales, place, lines >> weight.scale_shift, first, groups, wanted),)
    if CODING.adjusted and CODING.format == "int4":
        scales = scales + (load_along(weight.adjustments, place, lines, first, groups, wanted),)
    elif CODING.adjusted:
        pointers = weight.adjustments.base + batch_offset(weight.adjustments, place)
        pointers += down(weight.adjustments, place, lines)
        scales = scales + (tl.load(pointers, wanted, None if wanted is None else 0),)
    return scales


@triton.jit
def byte_of(words, place, CODING: tl.constexpr):
    """Each word's byte at this place, in 32 bits."""
    if CODING.has_ptx and not INTERPRETED:
        byte = tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, 0, $2;", "=r,r,r", [words, 0x4440 + place], tl.int32, True, 1
        )
    else:
        byte = (words >> 8 * place) & 0xFF
    return byte


@triton.jit
def prefetch(matrix, place, lines, col):
    pointers = matrix.base + batch_offset(matrix, place) + down(matrix, place, lines)
    pointers += across(matrix, place, tl.minimum(col, matrix.cols - 1))
    tl.inline_asm_elementwise("prefetch.global.L1 [$1]; // $0", "=r,l", [pointers], tl.int32, False, 1)


@triton.jit
def prefetch_scales(weight, place, lines, col, CODING: tl.constexpr):
    """Ask the caches for the scales of a later block. Triton loads ahead only where a thread has 4 aligned bytes."""
    if CODING.prefetches and not INTERPRETED:
        lines, first = tl.minimum(lines, weight.codes.rows - 1), col // CODING.group if CODING.group else 0
        prefetch(weight.scales, place, lines >> weight.scale_shift, first)
        if CODING.adjusted and CODING.format == "int4":
            prefetch(weight.adjustments, place, lines, first)


@triton.jit
def as_float(stored, KIND: tl.constexpr, CODING: tl.constexpr):
    """In fp32. Elements of 8 bits come as bytes, as not every card has their types."""
    if KIND == "e8m0":
        exponents = stored.to(tl.int32)
        # The least is a subnormal, and the greatest is NaN. Both have just the first bit of the mantissa.
        is_special = ((exponents + 1) & 0xFE) == 0
        values = ((exponents << 23) | tl.where(is_special, 1 << 22, 0)).to(tl.float32, bitcast=True)
    elif KIND == "e5m2":
        values = (stored.to(tl.uint16) << 8).to(tl.float16, bitcast=True).to(tl.float32)
    elif KIND == "e4m3" and CODING.converts and not INTERPRETED:
        values = stored.to(tl.float8e4nv, bitcast=True).to(tl.float32)
    elif KIND == "e4m3":
        bits = stored.to(tl.uint16)
        small = (((bits & 0x7F) << 7) | ((bits & 0x80) << 8)).to(tl.float16, bitcast=True)
        values = tl.where((bits & 0x7F) == 0x7F, float("nan"), small.to(tl.float32) * 256.0)
    elif KIND == "int8":
        values = stored.to(tl.int8, bitcast=True).to(tl.float32)
    else:
        values = widen(stored)
    return values


@triton.jit
def halves_of(pairs, DTYPE: tl.constexpr):
    """The two 16-bit floats in each word."""
    return pairs.to(tl.uint16).to(DTYPE, bitcast=True), (pairs >> 16).to(tl.uint16).to(DTYPE, bitcast=True)


@triton.jit
def wide_halves_of(pairs, DTYPE: tl.constexpr):
    """The same in fp32, of which a bf16 is the upper half."""
    if tl.bfloat16 == DTYPE:
        low, high = (pairs << 16).to(tl.float32, bitcast=True), (pairs >> 16 << 16).to(tl.float32, bitcast=True)
    else:
        low, high = halves_of(pairs, DTYPE)
    return low.to(tl.float32), high.to(tl.float32)


@triton.jit
def bits_of(values):
    return values.to(tl.uint16, bitcast=True).to(tl.uint32)


@triton.constexpr_function
def paired_fma(dtype):
    return f"fma.rn.{'bf16x2' if dtype == tl.bfloat16 else 'f16x2'} $0, $1, $2, $3;"


@triton.jit
def twice(bits):
    """A word that has these 16 bits in both halves."""
    return tl.cast(bits, tl.uint32) * 0x10001


@triton.jit
def fma_in_pairs(pairs, factors, addends, DTYPE: tl.constexpr, CODING: tl.constexpr):
    """`pairs * factors + addends`, rounded once. The last two have the same float in both halves."""
    if CODING.has_ptx and not INTERPRETED:
        result = tl.inline_asm_elementwise(paired_fma(DTYPE), "=r,r,r,r", [pairs, factors, addends], tl.uint32, True, 1)
    else:  # each step of decoding is exact in fp32
        low, high = wide_halves_of(pairs, DTYPE)
        times, plus = wide_halves_of(factors, DTYPE)[0], wide_halves_of(addends, DTYPE)[0]
        result = bits_of(narrow(low * times + plus, DTYPE)) | (bits_of(narrow(high * times + plus, DTYPE)) << 16)
    return result


@triton.constexpr_function
def mask_and_set(bits):
    return f"lop3.b32 $0, $1, 0x000F000F, {bits * 0x10001}, 0xEA;"


@triton.constexpr_function
def counting_bits(dtype):
    """128 in bf16, or 1024 in fp16. In its mantissa a nibble counts ones, so subtracting it again is exact."""
    return 0x4300 if dtype == tl.bfloat16 else 0x6400


@triton.jit
def nibbles_apart(codes):
    """A word for each byte, whose halves begin with its two nibbles."""
    return codes.to(tl.uint32) * 0x1001


@triton.jit
def unscaled_int4(words, offsets, DTYPE: tl.constexpr, CODING: tl.constexpr):
    ONE: tl.constexpr = 0x3F80 if tl.bfloat16 == DTYPE else 0x3C00
    if CODING.has_ptx and not INTERPRETED:  # the compiler would take two instructions
        pairs = tl.inline_asm_elementwise(mask_and_set(counting_bits(DTYPE)), "=r,r", [words], tl.uint32, True, 1)
    else:
        pairs = (words & 0x000F000F) | twice(counting_bits(DTYPE))
    return fma_in_pairs(pairs, twice(ONE), offsets, DTYPE, CODING)


@triton.jit
def unscaled_e2m1(words, SHIFT: tl.constexpr, DTYPE: tl.constexpr, CODING: tl.constexpr):
    """With its exponent in the lowest bits of a float's, a code reads as its value times the least normal number."""
    INVERSE: tl.constexpr = 0x7E80 if tl.bfloat16 == DTYPE else 0x7400
    pairs = words & (0x000F000F << SHIFT)
    if tl.bfloat16 == DTYPE:  # the copies for the magnitude and for the sign do not overlap, so one product makes both
        pairs = (pairs * (((1 << 6) + (1 << 12)) >> SHIFT)) & 0x81C081C0
    else:
        pairs = ((pairs << (9 - SHIFT)) & 0x0E000E00) | ((pairs << (12 - SHIFT)) & 0x80008000)
    return fma_in_pairs(pairs, twice(INVERSE), twice(SIGN), DTYPE, CODING)


@triton.jit
def powers_of_two(exponents, CODING: tl.constexpr):
    """e8m0 as pairs of bf16. The least is a subnormal; the greatest reads as infinity, which times 0 makes it NaN."""
    pairs = tl.maximum(exponents.to(tl.uint32) * 0x00800080, 0x00400040)
    return fma_in_pairs(pairs, twice(0), pairs, tl.bfloat16, CODING)


@triton.jit
def factors_of(scales, DTYPE: tl.constexpr, CODING: tl.constexpr):
    """The stored scales as `values_of` takes them, in 32 bits each: the factors, then any offsets of int4.

    Where `DTYPE` holds every scale, a factor is a pair of it. Its product is rounded just as one in fp32 would be.
    """
    if per_byte(CODING) == 2 and scales[0].dtype == DTYPE:
        factors = twice(bits_of(scales[0]))
    elif CODING.format == "mxfp4" and tl.bfloat16 == DTYPE:
        factors = powers_of_two(scales[0], CODING)
    else:
        factors = as_float(scales[0], tl.constexpr(CODING.scales), CODING)
    if len(scales) == 1:
        found = (factors,)
    elif CODING.format == "nvfp4":
        found = (factors * scales[1],)
    else:
        found = (factors, twice((scales[1].to(tl.uint32) & 15) + (SIGN + counting_bits(DTYPE))))
    return found


@triton.jit
def values_of(codes, factors, NIBBLE: tl.constexpr, DTYPE: tl.constexpr, CODING: tl.constexpr):
    """The values of bytes; or for 4 bits, of the nibble with this number in both halves of words, joined."""
    if per_byte(CODING) == 1:
        values = narrow(as_float(codes, tl.constexpr(CODING.format), CODING) * factors[0], DTYPE)
    else:
        if CODING.format == "int4":
            offsets = factors[1] if len(factors) > 1 else twice(MIDDLE + SIGN + counting_bits(DTYPE))
            pairs = unscaled_int4(codes >> 4 * NIBBLE, offsets, DTYPE, CODING)
        else:  # two nibbles share each shift
            pairs = unscaled_e2m1(codes >> 8 * (NIBBLE // 2), 4 * (NIBBLE % 2), DTYPE, CODING)
        if factors[0].dtype == tl.float32:
            low, high = wide_halves_of(pairs, DTYPE)
            low, high = narrow(low * factors[0], DTYPE), narrow(high * factors[0], DTYPE)
        else:
            low, high = halves_of(fma_in_pairs(pairs, factors[0], twice(SIGN), DTYPE, CODING), DTYPE)
        values = tl.join(low, high)
    return values


@triton.jit
def decode(codes, scales, DTYPE: tl.constexpr, CODING: tl.constexpr):
    """The values of a block in `DTYPE`, from what `load_codes` and `load_scales` give for it."""
    LINES: tl.constexpr = codes.shape[0]
    BYTES: tl.constexpr = codes.shape[1]
    GROUPS: tl.constexpr = scales[0].shape[1]
    codes = codes.reshape(LINES, GROUPS, BYTES // GROUPS)
    if per_byte(CODING) == 2:
        codes = nibbles_apart(codes)
    factors = [each[:, :, None] for each in factors_of(scales, DTYPE, CODING)]
    return values_of(codes, factors, 0, DTYPE, CODING).reshape(LINES, BYTES * per_byte(CODING))
