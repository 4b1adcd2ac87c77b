"""The 4-bit formats: what their tensors must look like, and what their bits mean."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from tilewright.spec.problem import INPUT_DTYPES, dtype_name


class Format(NamedTuple):
    """How a 4-bit format stores a matrix of N×K. Along K, the lowest nibble of a word comes first."""

    values: torch.dtype
    scales: tuple[torch.dtype, ...]
    groups: tuple[int, ...]
    """How much of K may share a scale. 0 is all of it."""
    optional: tuple[str, ...]
    """The further tensors that it may have."""

    @property
    def per_word(self) -> int:
        return 2 * self.values.itemsize


FORMATS = {
    "mxfp4": Format(torch.uint8, (torch.uint8, torch.float8_e8m0fnu), (32,), ()),
    "nvfp4": Format(torch.uint8, (torch.float8_e4m3fn,), (16,), ("global_scale",)),
    "int4": Format(torch.int32, INPUT_DTYPES, (32, 64, 128, 0), ("zero_point", "k_order")),
}
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
"""The magnitudes that the low three bits of an FP4 code stand for. The fourth bit is the sign."""
MIDDLE = 8
"""The zero point of symmetric int4."""


def depth_of(name: str, values: Tensor, scale: Tensor) -> int:
    """K. The values may have a further dimension, for the bytes of a group."""
    words = values.shape[-1] * (values.shape[-2] if values.dim() > scale.dim() else 1)
    return words * FORMATS[name].per_word


def check_layout(label: str, name: str, values: Tensor, scale: Tensor) -> None:
    """Raise unless the values and the scales are those of the format. `label` is what the caller calls the operand."""
    form = FORMATS[name]
    for field, tensor, dtypes in (("values", values, (form.values,)), ("scale", scale, form.scales)):
        if tensor.dtype not in dtypes:
            raise TypeError(
                f"{label}.{field} has dtype {dtype_name(tensor.dtype)}, and format={name!r} needs "
                f"{' or '.join([dtype_name(each) for each in dtypes])}; pass the tensor as the checkpoint stores it"
            )
    in_blocks = name == "mxfp4" and values.dim() == scale.dim() + 1 and values.shape[-1] == 16
    lines = values.shape[: -2 if in_blocks else -1]
    fits = scale.dim() >= 2 and lines == scale.shape[:-1]
    if fits:
        depth, count = depth_of(name, values, scale), scale.shape[-1]
        fits = any(count * group == depth if group else count == 1 for group in form.groups)
    if not fits:
        sizes = " or ".join([f"[..., N, K/{group}]" if group else "[..., N, 1]" for group in form.groups])
        raise ValueError(
            f"{label}.values has shape {list(values.shape)} and {label}.scale has shape {list(scale.shape)}; for "
            f"format={name!r}, pass values of [..., N, K/{form.per_word}]{' or [..., N, K/32, 16]' * (name == 'mxfp4')}"
            f" and scales of {sizes}, with no partial group"
        )
    has_gaps = values.shape[-1] > 1 and values.stride(-1) != 1
    if values.numel() > 0 and (has_gaps or (in_blocks and values.shape[-2] > 1 and values.stride(-2) != 16)):
        raise ValueError(
            f"{label}.values has strides {list(values.stride())}, and packed values must be adjacent along K; pass "
            "values.contiguous(), and turn the tw.Quantized itself with .mT"
        )


def check_optional(label: str, field: str, tensor: Tensor, scale: Tensor, depth: int) -> None:
    """The same for a format's further tensor."""
    stack, lines = tuple(scale.shape[:-2]), scale.shape[-2]
    dtype, shapes = {
        "zero_point": (torch.uint8, [tuple(scale.shape)]),
        "global_scale": (torch.float32, [stack, (*stack, 1, 1), (*stack, lines), (*stack, lines, 1)]),
        "k_order": (torch.int32, [(*stack, depth)]),
    }[field]
    if tensor.dtype != dtype:
        raise TypeError(f"{label}.{field} has dtype {dtype_name(tensor.dtype)}; pass it in {dtype_name(dtype)}")
    is_single = field == "global_scale" and tensor.numel() == 1
    if not (is_single or any(tuple(tensor.shape) == shape for shape in shapes)):
        raise ValueError(
            f"{label}.{field} has shape {list(tensor.shape)} and {label}.scale has shape {list(scale.shape)}; pass "
            f"shape {' or '.join([str(list(shape)) for shape in shapes])}"
        )


def check_order(order: Tensor) -> None:
    """Raise unless a `k_order` is a permutation. What is no tensor of integers is left to `check_optional`."""
    if (
        not (isinstance(order, Tensor) and order.dtype == torch.int32 and order.dim())
        or order.is_meta
        or is_fake(order)
    ):
        return
    if order.is_cuda and torch.cuda.is_current_stream_capturing():
        return
    columns = torch.arange(order.shape[-1], device=order.device)
    if (order.sort().values != columns).any():
        raise ValueError(
            f"k_order has {order.unique().numel()} distinct values from {int(order.min())} to {int(order.max())}, and "
            f"is no permutation of 0 to {len(columns) - 1}; pass one, or give GPTQ's g_idx to tw.Quantized.from_gptq"
        )


def nibbles(words: Tensor) -> Tensor:
    """The 4-bit codes of integers, in uint8. Along the last dimension, each word's lowest comes first."""
    shifts = range(0, 8 * words.dtype.itemsize, 4)
    return torch.stack([((words >> shift) & 15).to(torch.uint8) for shift in shifts], -1).flatten(-2)


def packed(codes: Tensor, dtype: torch.dtype) -> Tensor:
    """The contiguous words whose `nibbles` these are."""
    count = 2 * dtype.itemsize
    words = codes.new_zeros((*codes.shape[:-1], codes.shape[-1] // count), dtype=dtype)
    for place in range(count):
        words |= codes[..., place::count].to(dtype) << 4 * place
    return words


def by_row(global_scale: Tensor, rank: int) -> Tensor:
    """A view that broadcasts to scales of this rank."""
    if global_scale.numel() == 1:
        return global_scale.reshape((1,) * rank)
    return global_scale[(..., *[None] * (rank - global_scale.dim()))]


def decoded(
    name: str, values: Tensor, scale: Tensor, zero_point: Tensor | None, global_scale: Tensor | None, wide: torch.dtype
) -> Tensor:
    """The elements in the order in which they are stored, in fp32 or float64."""
    codes = nibbles(values).reshape(*scale.shape, depth_of(name, values, scale) // max(scale.shape[-1], 1))
    if name == "int4":
        elements = codes.to(wide) - (MIDDLE if zero_point is None else (zero_point & 15)[..., None].to(wide))
    else:
        # The bits, moved to where fp16 has its sign and its lowest exponents, read as the value over 2**14.
        bits = codes.to(torch.int16)
        elements = (((bits & 8) << 12) | ((bits & 7) << 9)).view(torch.float16).to(wide) * 2.0**14
    factors = (scale.view(torch.float8_e8m0fnu) if name == "mxfp4" else scale).to(wide)
    if global_scale is not None:
        factors = factors * by_row(global_scale, scale.dim())
    return (elements * factors[..., None]).flatten(-2)
