"""The arithmetic of quantising a block. It is elementwise and names no layout, so Gluon kernels call it too.

    scale = scale_for(max(magnitudes(values)), DTYPE)
    stored = quantized_bytes(values, scale, DTYPE)

`backends/quantize/on_torch.py` gives the same bits.
"""

import triton
import triton.language as tl

from tilewright.kernels.matrices import INTERPRETED

SMALLEST_SCALE = tl.constexpr(2.0**-126)
"""The least normal fp32, whose reciprocal is finite."""
_INFINITY_BITS = tl.constexpr(0x7F800000)
_NAN_BITS = tl.constexpr(0x7FC00000)


@triton.jit
def magnitudes(values):
    """Of fp32 values, as int32. These order as the floats do, but with NaN on top, so that a maximum keeps it."""
    return values.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def scale_for(peak, DTYPE: tl.constexpr):
    """`peak` is the greatest of a block's `magnitudes`. The scale is NaN if that is not finite."""
    LARGEST: tl.constexpr = 127.0 if tl.int8 == DTYPE else 448.0 if tl.float8e4nv == DTYPE else 57344.0
    floored = tl.maximum(peak.to(tl.float32, bitcast=True), LARGEST * SMALLEST_SCALE)
    bits = tl.div_rn(floored, LARGEST).to(tl.int32, bitcast=True)
    return tl.where(peak < _INFINITY_BITS, bits, _NAN_BITS).to(tl.float32, bitcast=True)


@triton.jit
def quantized_bytes(values, scale, DTYPE: tl.constexpr, CONVERTS: tl.constexpr = True):
    """The bits of fp32 values in `DTYPE`, as uint8. `scale` broadcasts; where it is NaN, FP8 is NaN and int8 is 0.

    `CONVERTS` says that the card rounds fp32 to FP8 in one step.
    """
    scaled = values * tl.div_rn(1.0, scale)
    if tl.int8 == DTYPE:
        stored = tl.where(scale == scale, _count_steps(scaled, 1.0), 0).to(tl.uint8)
    elif CONVERTS and not INTERPRETED:
        stored = scaled.to(DTYPE).to(tl.uint8, bitcast=True)
    else:
        stored = _encode_fp8(scaled, DTYPE.fp_mantissa_width, DTYPE.exponent_bias).to(tl.uint8)
    return stored


@triton.jit
def _count_steps(values, STEP: tl.constexpr):
    """The low byte is `values / STEP`, to nearest even: the addend makes `STEP` the last place of the sum."""
    return (values + 1.5 * 2**23 * STEP).to(tl.int32, bitcast=True)


@triton.jit
def _encode_fp8(values, MANTISSA: tl.constexpr, BIAS: tl.constexpr):
    """In the low byte, to nearest even. No value overflows."""
    DROPPED: tl.constexpr = 23 - MANTISSA
    bits = magnitudes(values)
    normal = ((bits + ((1 << DROPPED - 1) - 1) + ((bits >> DROPPED) & 1)) >> DROPPED) - (127 - BIAS << MANTISSA)
    subnormal = _count_steps(bits.to(tl.float32, bitcast=True), 2.0 ** (1 - BIAS - MANTISSA))
    sign = (values.to(tl.int32, bitcast=True) >> 24) & 0x80
    return tl.where(bits > _INFINITY_BITS, 0x7F, tl.where(bits < (128 - BIAS << 23), subnormal, normal) | sign)
