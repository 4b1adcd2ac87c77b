"""Quantised weights as 16-bit values. Every kernel that takes such a weight reads it through this file.

`decode` is the seam: it turns a block of bytes and its scales into values, and is all that knows a format. It is
elementwise but for one `join`, and names no layout. `load_codes` and `load_scales` bring its inputs by pointer.

A block is *lines* by columns, as the weight is stored. The values have the bits of `Quantized.dequantize`.
"""

import triton
import triton.language as tl

from tilewright.kernels.matrices import INTERPRETED, across, batch_offset, down, narrow, widen
from tilewright.spec import four_bit

MIDDLE = tl.constexpr(four_bit.MIDDLE)


@triton.constexpr_function
def per_byte(coding):
    return 2 if coding.format in ("mxfp4", "nvfp4", "int4") else 1


@triton.constexpr_function
def groups_in(coding, cols):
    """The scales that a line has in a block of so many columns, which begins on a multiple of that."""
    return max(cols // coding.group, 1) if coding.group else 1


@triton.jit
def load_along(matrix, place, lines, first, COUNT: tl.constexpr, wanted):
    """`COUNT` elements from `first` on, of each of the `lines` that is `wanted`. All others are 0."""
    cols = tl.arange(0, COUNT)[None, :]
    pointers = matrix.base + batch_offset(matrix, place) + down(matrix, place, lines[:, None])
    pointers += across(matrix, place, first + cols)
    return tl.load(pointers, wanted[:, None] & (cols < matrix.cols - first), other=0)


@triton.jit
def load_codes(weight, place, lines, col, COLS: tl.constexpr, CODING: tl.constexpr):
    """The bytes of the block that has these `lines`, and `COLS` columns from `col` on."""
    BYTES: tl.constexpr = COLS // per_byte(CODING)
    first = tl.multiple_of(col // per_byte(CODING), BYTES)
    return load_along(weight.values, place, lines, first, BYTES, lines < weight.values.rows)


@triton.jit
def load_scales(weight, place, lines, col, COLS: tl.constexpr, CODING: tl.constexpr):
    """The block's scales as they are stored, then its zero points or its global scales if the weight has any."""
    GROUPS: tl.constexpr = groups_in(CODING, COLS)
    first = tl.multiple_of(col // CODING.group, GROUPS) if CODING.group else tl.cast(0, tl.int32)
    wanted = lines < weight.values.rows
    scales = (load_along(weight.scales, place, lines >> weight.scale_shift, first, GROUPS, wanted),)
    if weight.zero_points is not None:
        scales = scales + (load_along(weight.zero_points, place, lines, first, GROUPS, wanted),)
    if weight.global_scales is not None:
        scales = scales + (load_along(weight.global_scales, place, lines, tl.cast(0, tl.int32), 1, wanted),)
    return scales


@triton.jit
def as_float(stored, KIND: tl.constexpr, CONVERTS: tl.constexpr):
    """In fp32. Elements of 8 bits come as bytes, as not every card has their types."""
    if KIND == "e8m0":
        exponents = stored.to(tl.int32)
        # The least is a subnormal, and the greatest is NaN. Both have just the first bit of the mantissa.
        is_special = ((exponents + 1) & 0xFE) == 0
        values = ((exponents << 23) | tl.where(is_special, 1 << 22, 0)).to(tl.float32, bitcast=True)
    elif KIND == "e5m2":
        values = (stored.to(tl.uint16) << 8).to(tl.float16, bitcast=True).to(tl.float32)
    elif KIND == "e4m3" and CONVERTS and not INTERPRETED:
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


@triton.constexpr_function
def paired_fma(dtype):
    return f"fma.rn.{'bf16x2' if dtype == tl.bfloat16 else 'f16x2'} $0, $1, $2, $3;"


@triton.jit
def fma_in_pairs(values, factors, addends, CODING: tl.constexpr):
    """`values * factors + addends` in 16 bits, rounded once. Each step of decoding is exact in fp32."""
    if CODING.has_ptx and not INTERPRETED:
        operands = [values, factors, addends]
        result = tl.inline_asm_elementwise(paired_fma(values.dtype), "=r,r,r,r", operands, values.dtype, True, 2)
    else:
        result = narrow(widen(values) * widen(factors) + widen(addends), values.dtype)
    return result


@triton.jit
def constant_like(values, BITS: tl.constexpr):
    return tl.full(values.shape, BITS, tl.uint16).to(values.dtype, bitcast=True)


@triton.jit
def times(values, factors, CODING: tl.constexpr):
    """Adding -0 changes no product, not even a zero."""
    return fma_in_pairs(values, factors, constant_like(values, 0x8000), CODING)


@triton.constexpr_function
def mask_and_set(bits):
    return f"lop3.b32 $0, $1, 0x000F000F, {bits * 0x10001}, 0xEA;"


@triton.jit
def nibbles_apart(codes, BITS: tl.constexpr, CODING: tl.constexpr):
    """A word for each byte. Each half has one nibble in its lowest bits, and `BITS` above."""
    doubled = codes.to(tl.uint32) * 0x1001
    if CODING.has_ptx and not INTERPRETED:  # the compiler would take two instructions
        words = tl.inline_asm_elementwise(mask_and_set(BITS), "=r,r", [doubled], tl.uint32, True, 1)
    else:
        words = (doubled & 0x000F000F) | (BITS * 0x10001)
    return words


@triton.jit
def halves_of(words, GROUPS: tl.constexpr, DTYPE: tl.constexpr):
    """The words' halves as 16-bit floats, by line, group and column. Each thread only renames its registers."""
    halves = tl.join(words.to(tl.uint16), (words >> 16).to(tl.uint16)).to(DTYPE, bitcast=True)
    return halves.reshape(words.shape[0], GROUPS, 2 * words.shape[1] // GROUPS)


@triton.jit
def unscaled_int4(codes, scales, DTYPE: tl.constexpr, CODING: tl.constexpr):
    """In the mantissa of 128 in bf16, or of 1024 in fp16, a nibble counts ones. So the subtraction is exact."""
    BASE: tl.constexpr = 0x4300 if tl.bfloat16 == DTYPE else 0x6400
    ONE: tl.constexpr = 0x3F80 if tl.bfloat16 == DTYPE else 0x3C00
    raised = halves_of(nibbles_apart(codes, BASE, CODING), scales[0].shape[1], DTYPE)
    if len(scales) > 1:
        offsets = ((scales[1].to(tl.uint16) & 15) | (0x8000 + BASE)).to(DTYPE, bitcast=True)[:, :, None]
    else:
        offsets = constant_like(raised, 0x8000 + BASE + MIDDLE)
    return fma_in_pairs(raised, constant_like(raised, ONE), offsets, CODING)


@triton.jit
def unscaled_e2m1(codes, GROUPS: tl.constexpr, DTYPE: tl.constexpr, CODING: tl.constexpr):
    """With its exponent in the lowest bits of a float's, a code reads as its value times the least normal number."""
    SHIFT: tl.constexpr = 6 if tl.bfloat16 == DTYPE else 9
    INVERSE: tl.constexpr = 0x7E80 if tl.bfloat16 == DTYPE else 0x7400
    words = nibbles_apart(codes, 0, CODING)
    if tl.bfloat16 == DTYPE:  # the two copies do not overlap, so one multiplication makes both
        words = (words * ((1 << SHIFT) + (1 << 12))) & 0x81C081C0
    else:
        words = ((words << SHIFT) & 0x0E000E00) | ((words << 12) & 0x80008000)
    tiny = halves_of(words, GROUPS, DTYPE)
    return times(tiny, constant_like(tiny, INVERSE), CODING)


@triton.jit
def decode(codes, scales, DTYPE: tl.constexpr, CODING: tl.constexpr):
    """The values of a block in `DTYPE`, from what `load_codes` and `load_scales` give for it."""
    LINES: tl.constexpr = codes.shape[0]
    COLS: tl.constexpr = codes.shape[1] * per_byte(CODING)
    GROUPS: tl.constexpr = scales[0].shape[1]
    factors = as_float(scales[0], CODING.scales, CODING.converts)
    if CODING.format == "int4":
        unscaled = unscaled_int4(codes, scales, DTYPE, CODING)
    elif per_byte(CODING) == 2:
        unscaled = unscaled_e2m1(codes, GROUPS, DTYPE, CODING)
        if len(scales) > 1:
            factors *= scales[1]
    else:
        unscaled = as_float(codes, CODING.format, CODING.converts).reshape(LINES, GROUPS, COLS // GROUPS)

    # Where `DTYPE` holds every scale, the product is rounded just as one in fp32 would be.
    if per_byte(CODING) == 2 and scales[0].dtype == DTYPE:
        values = times(unscaled, scales[0][:, :, None], CODING)
    elif CODING.format == "mxfp4" and tl.bfloat16 == DTYPE:
        halves = (factors.to(tl.uint32, bitcast=True) >> 16).to(tl.uint16).to(DTYPE, bitcast=True)
        values = times(unscaled, halves[:, :, None], CODING)
    else:
        values = narrow(widen(unscaled) * factors[:, :, None], DTYPE)
    return values.reshape(LINES, COLS)
