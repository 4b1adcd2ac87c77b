"""The scales of 8-bit values: applying the operands' to a product, and quantising a block.

Scales that change along K are applied by the mainloop, and the others after it. Either way a sum is multiplied by the
product of its two scales, so that it gets the same bits in every kernel.

To quantise, take `scale_for` the greatest of a block's `magnitudes`, then its `quantized_bytes`. These are elementwise
and name no layout, so Gluon kernels call them too. `lowering/torch_quantize.py` gives the same bits.
"""

import triton
import triton.language as tl

from tilewright.kernels.matrices import INTERPRETED, across, batch_offset, down, extent, load_row

SMALLEST_SCALE = tl.constexpr(2.0**-126)
"""The least normal fp32, whose reciprocal is finite."""
_INFINITY_BITS = tl.constexpr(0x7F800000)
_NAN_BITS = tl.constexpr(0x7FC00000)


@triton.jit
def block_scale_addresses(scale, unit, first, ahead, step, CONFIG: tl.constexpr):
    """The addresses of one step's scales, for the operand's lines that lie so far `ahead` of `first`.

    Those past the end take the last scale. Their results are dropped, and masks would take registers.
    """
    matrix = scale.matrix
    if CONFIG.padded_step:  # the sizes on the device may ask for more blocks than there are
        step += unit.k // CONFIG.tile_k
    lines = (first + tl.minimum(ahead, matrix.rows - 1 - first)) >> scale.shift
    corner = matrix.base + batch_offset(matrix, unit) + across(matrix, unit, tl.minimum(step, matrix.cols - 1))
    return corner + down(matrix, unit, lines)


@triton.jit
def panel_scale_addresses(scale, unit, ahead, step, PANEL: tl.constexpr, CONFIG: tl.constexpr):
    """The addresses of one step's scales for a panel.

    B's scales are one matrix, though its gates and ups may be two.
    """
    first = unit.col * (2 if CONFIG.interleaved else 1)
    if CONFIG.gated and PANEL == 1:
        first += scale.matrix.rows // 2
    return block_scale_addresses(scale, unit, first, ahead + CONFIG.panels[PANEL].offset, step, CONFIG)


@triton.constexpr_function
def scales_across(config, panel):
    return config.panels[panel].width if config.block_scales == "column" else 1


@triton.jit
def has_product(block, CONFIG: tl.constexpr):
    """Whether the tile is not blank. A blank tile is zero, whatever scales lie there."""
    return block.stop > 0 if CONFIG.ragged_depth else block.inner >= 0


@triton.jit
def load_row_scales(matrix, block, CONFIG: tl.constexpr):
    pointers = matrix.base + batch_offset(matrix, block) + down(matrix, block, block.row + block.rows)
    mask = (block.rows < extent(matrix.rows, block) - block.row) & has_product(block, CONFIG)
    return tl.load(pointers, mask, other=0.0)


@triton.jit
def load_column_scales(matrix, block, CONFIG: tl.constexpr):
    if CONFIG.late_scales == "tensor":
        scales = tl.load(matrix.base + batch_offset(matrix, block), has_product(block, CONFIG), other=0.0)
    else:
        scales = load_row(matrix, block, has_product(block, CONFIG))
    return scales


@triton.jit
def load_late_scales(epilogue, block, CONFIG: tl.constexpr):
    """The scales that the epilogue applies: a block's rows', then each of its parts' columns'; or nothing.

    Its rows and columns may differ in layout.
    """
    scales = ()
    if CONFIG.late_scales is not None:
        scales = (load_row_scales(epilogue.row_scales, block, CONFIG),)
        for part in tl.static_range(2 if CONFIG.gated else 1):
            scales = scales + (load_column_scales(epilogue.column_scales[part], block, CONFIG),)
    return scales


@triton.jit
def dequantize(parts, scales, CONFIG: tl.constexpr):
    """Apply the late scales to a block's sums: one, or the gates' and the ups'."""
    if CONFIG.integers and not CONFIG.exact:
        parts = [part.to(tl.float32) for part in parts]
    if CONFIG.late_scales is not None:
        scaled = ()
        for p in tl.static_range(len(parts)):
            scaled = scaled + (parts[p] * (scales[0] * scales[1 + p]),)
        parts = scaled
    return parts


@triton.jit
def magnitudes(values):
    """The absolute values of fp32, as int32. These order as floats do, but with NaN on top, so a maximum keeps it."""
    return values.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def scale_for(peak, DTYPE: tl.constexpr):
    """The scale of a block, the greatest of whose `magnitudes` is `peak`. It is NaN if that is not finite."""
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
        stored = tl.inline_asm_elementwise(_four_to_fp8(DTYPE), "=r,r,r,r,r", [scaled], tl.uint8, True, 4)
    else:
        stored = _encode_fp8(scaled, DTYPE.fp_mantissa_width, DTYPE.exponent_bias).to(tl.uint8)
    return stored


@triton.constexpr_function
def _four_to_fp8(dtype):
    """PTX that rounds four values into one word.

    Triton's own conversion leaves pairs. If one is both packed into a word and used alone, ptxas 12.8 merges the
    conversion into the packing, and an earlier use then reads a register that nothing has written.
    """
    convert = f"cvt.rn.satfinite.{'e4m3' if dtype == tl.float8e4nv else 'e5m2'}x2.f32"
    return f"{{ .reg .b16 low, high; {convert} low, $2, $1; {convert} high, $4, $3; mov.b32 $0, {{low, high}}; }}"


@triton.jit
def _count_steps(values, STEP: tl.constexpr):
    """Round `values / STEP` to nearest even, into the low byte: the addend makes `STEP` the last place of the sum."""
    return (values + 1.5 * 2**23 * STEP).to(tl.int32, bitcast=True)


@triton.jit
def _encode_fp8(values, MANTISSA: tl.constexpr, BIAS: tl.constexpr):
    """Round to FP8 in integer arithmetic: to nearest even, into the low byte. No value overflows."""
    DROPPED: tl.constexpr = 23 - MANTISSA
    bits = magnitudes(values)
    normal = ((bits + ((1 << DROPPED - 1) - 1) + ((bits >> DROPPED) & 1)) >> DROPPED) - (127 - BIAS << MANTISSA)
    subnormal = _count_steps(bits.to(tl.float32, bitcast=True), 2.0 ** (1 - BIAS - MANTISSA))
    sign = (values.to(tl.int32, bitcast=True) >> 24) & 0x80
    return tl.where(bits > _INFINITY_BITS, 0x7F, tl.where(bits < (128 - BIAS << 23), subnormal, normal) | sign)
