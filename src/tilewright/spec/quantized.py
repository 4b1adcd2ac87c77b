"""`tw.Quantized`: 8-bit values together with their scales."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree

from tilewright.spec.problem import EIGHT_BIT_DTYPES, SCALE_BLOCK, ceil_div, dtype_name


class Quantized(NamedTuple):
    """An 8-bit matrix, or a stack of them, with its scales. An element is its value times its scale.

    The scales lie as the values do, so `mT` turns both and they cannot be turned apart. Pass it in place of an operand
    or a weight. It unpacks as `values, scale`.

    Args:
        values: In `float8_e4m3fn`, `float8_e5m2` or `int8`.
        scale: In any float dtype: one element, or a tensor of the rank of `values`. Along each dimension it has one
            entry, or one for each value; or along the last two, one for each block of 128, of which the last may be
            partial.

    Example:
        >>> weight = Quantized(torch.ones(256, 384).to(torch.float8_e4m3fn), torch.full((2, 3), 0.5))
        >>> weight.mT.scale.shape, weight.dequantize().mean().item()
        (torch.Size([3, 2]), 0.5)
    """

    values: Tensor
    scale: Tensor

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    @property
    def mT(self) -> Quantized:
        """The transpose of each matrix, as views."""
        check_quantized("Quantized", self)
        return Quantized(self.values.mT, self.scale.mT if self.scale.dim() > 1 else self.scale)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The elements as an ordinary tensor. They are computed in fp32, or in float64 if that is asked for."""
        check_quantized("Quantized", self)
        if not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise TypeError(f"dtype={dtype!r} is not a float dtype; pass one such as torch.bfloat16")
        wide = torch.float64 if dtype == torch.float64 else torch.float32
        scale = self.scale.to(wide)
        if scale.numel() == 1:
            scale = scale.reshape(())
        for dim in range(-min(scale.dim(), 2), 0):
            if scale.shape[dim] not in (1, self.shape[dim]):
                scale = scale.repeat_interleave(SCALE_BLOCK, dim).narrow(dim, 0, self.shape[dim])
        return (self.values.to(wide) * scale).to(dtype)

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> Quantized:
        """The same on another device."""
        if not isinstance(device, (torch.device, str, int)):
            raise TypeError(f"device={device!r} is not a device; to change the dtype, call dequantize")
        return Quantized(
            self.values.to(device, non_blocking=non_blocking), self.scale.to(device, non_blocking=non_blocking)
        )


def check_quantized(name: str, operand: Quantized) -> None:
    """Raise unless the scales say in just one way what each value is multiplied by."""
    values: Any = operand.values
    scale: Any = operand.scale
    for field, tensor in (("values", values), ("scale", scale)):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name}.{field} has type {type(tensor).__name__}; pass a torch.Tensor")
    if values.dtype not in EIGHT_BIT_DTYPES:
        names = ", ".join(dtype_name(dtype) for dtype in EIGHT_BIT_DTYPES)
        raise TypeError(f"{name}.values has dtype {dtype_name(values.dtype)}; use one of {names}, as tw.quantize gives")
    if not scale.dtype.is_floating_point:
        raise TypeError(
            f"{name}.scale has dtype {dtype_name(scale.dtype)}; pass floats, or view exponents as torch.float8_e8m0fnu"
        )
    if scale.device != values.device:
        raise ValueError(f"{name}.scale is on {scale.device} and {name}.values is on {values.device}; move one")
    if scale.numel() != 1 and not _lies_as(scale.shape, values.shape):
        raise ValueError(
            f"{name}.scale has shape {list(scale.shape)} and {name}.values has shape {list(values.shape)}; pass scales "
            "that lie as the values do, with as many dimensions: each of size 1 or the values' own, or for the last "
            "two, that of the values over 128, rounded up"
        )


def _lies_as(scale: torch.Size, values: torch.Size) -> bool:
    return len(scale) == len(values) and all(
        count == 1 or count == size or (dim >= len(values) - 2 and count == ceil_div(size, SCALE_BLOCK))
        for dim, (count, size) in enumerate(zip(scale, values, strict=True))
    )


# Saved files and exported programs name the class by its public path, so that it can move.
Quantized.__module__ = "tilewright"
torch.serialization.add_safe_globals([Quantized])
_pytree._register_namedtuple(Quantized, serialized_type_name="tilewright.Quantized")
