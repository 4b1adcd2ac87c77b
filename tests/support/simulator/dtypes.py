"""Triton's element types in NumPy. Integers are held in 64 bits, and the narrow floats as float32."""

import numpy as np
import torch
import triton.language as tl

FROM_TORCH = {
    torch.bfloat16: tl.bfloat16,
    torch.float16: tl.float16,
    torch.float32: tl.float32,
    torch.float64: tl.float64,
    torch.float8_e4m3fn: tl.float8e4nv,
    torch.float8_e5m2: tl.float8e5,
    torch.uint8: tl.uint8,
    torch.int8: tl.int8,
    torch.int16: tl.int16,
    torch.int32: tl.int32,
    torch.int64: tl.int64,
}
LIMITS = {
    "int1": (0, 1),
    **{f"int{bits}": (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (0, 2**bits - 1) for bits in (8, 16, 32, 64)},
}
_FP8 = {"fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}
_FLOATS = {
    "bf16": np.uint16,
    "fp16": np.float16,
    "fp32": np.float32,
    "fp64": np.float64,
    **dict.fromkeys(_FP8, np.uint8),
}


def is_float(dtype):
    return dtype.name in _FLOATS


def size_of(dtype):
    return dtype.primitive_bitwidth // 8


def storage_of(dtype):
    """The NumPy type of an element in memory."""
    return np.dtype(_FLOATS.get(dtype.name, dtype.name))


def held_as(dtype):
    if not is_float(dtype):
        return np.int64
    return np.float64 if dtype.name == "fp64" else np.float32


def encode(values, dtype):
    """To memory's format. Floats round to nearest even."""
    if dtype.name in _FP8:
        return torch.tensor(np.asarray(values, np.float32)).to(_FP8[dtype.name]).view(torch.uint8).numpy()
    if dtype.name != "bf16":
        return np.asarray(values).astype(storage_of(dtype), copy=False)
    values = np.asarray(values, np.float32)
    bits = values.view(np.uint32)
    rounded = (bits + (0x7FFF + (bits >> 16 & 1))) >> 16
    return np.where(np.isnan(values), 0x7FFF, rounded).astype(np.uint16)


def decode(stored, dtype):
    if dtype.name in _FP8:
        return torch.tensor(stored).view(_FP8[dtype.name]).float().numpy()
    if dtype.name == "bf16":
        return (stored.astype(np.uint32) << 16).view(np.float32)
    return stored.astype(held_as(dtype))


def rounded(values, dtype):
    return np.asarray(values, np.float32) if dtype.name == "fp32" else decode(encode(values, dtype), dtype)


def promote(left, right):
    if left is right:
        return left
    if {left.name, right.name} == {"bf16", "fp16"}:
        return tl.float32
    return max(left, right, key=lambda dtype: (is_float(dtype), dtype.primitive_bitwidth, dtype.is_int_unsigned()))
