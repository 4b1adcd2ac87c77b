"""`tw.Quantized`: 8-bit or 4-bit values together with their scales."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree

from tilewright.spec import checkpoints, four_bit
from tilewright.spec.four_bit import FORMATS
from tilewright.spec.problem import EIGHT_BIT_DTYPES, SCALE_BLOCK, ceil_div, dtype_name

TENSOR_FIELDS = ("values", "scale", "zero_point", "global_scale", "k_order")
_FORMAT_CODES = (None, *FORMATS)


@dataclass(frozen=True, eq=False)
class Quantized:
    """A quantised matrix, or a stack of them, with its scales.

    Pass it in place of an operand or a weight. `mT` turns all of it, so values and scales cannot be turned apart. It
    unpacks as `values, scale`. A 4-bit matrix of `[..., N, K]` is packed along K, lowest nibble first:

        format   values                 scale                          an element is
        mxfp4    uint8 [..., N, K/2]    uint8 or e8m0 [..., N, K/32]   e2m1 * 2**(scale - 127)
        nvfp4    uint8 [..., N, K/2]    e4m3 [..., N, K/16]            e2m1 * (scale * global_scale)
        int4     int32 [..., N, K/8]    a float [..., N, K/g]          (nibble - zero_point) * scale

    Args:
        values: With no format, in `float8_e4m3fn`, `float8_e5m2` or `int8`. An element is its value times its scale.
            For mxfp4, `[..., N, K/32, 16]` will do too.
        scale: With no format, in any float dtype: one element, or a tensor of the rank of `values`. Along each
            dimension it has one entry, or one for each value; or along the last two, one for each block of 128, of
            which the last may be partial. For int4, g is 32, 64, 128 or K.
        format: None, `mxfp4`, `nvfp4` or `int4`.
        zero_point: For int4: uint8 in the shape of `scale`, of which the low four bits count. It is 8 by default.
        global_scale: For nvfp4: fp32, with one element in all, for each matrix or for each row. It is 1 by default.
        k_order: For int4: an int32 permutation `[..., K]`. The stored column j is the matrix's column `k_order[j]`.
            It is checked once, here, which waits for its device.
        transposed: For 4 bits: it stands for the transpose of what its tensors hold. `mT` sets this.

    Example:
        >>> weight = Quantized(torch.ones(256, 384).to(torch.float8_e4m3fn), torch.full((2, 3), 0.5))
        >>> weight.mT.scale.shape, weight.dequantize().mean().item()
        (torch.Size([3, 2]), 0.5)
        >>> codes, exponent = torch.full((1, 16), 0xF1, dtype=torch.uint8), torch.full((1, 1), 128, dtype=torch.uint8)
        >>> Quantized(codes, exponent, "mxfp4").dequantize()[0, :2].tolist()
        [1.0, -12.0]
    """

    values: Tensor
    scale: Tensor
    format: str | None = None
    _: KW_ONLY
    zero_point: Tensor | None = None
    global_scale: Tensor | None = None
    k_order: Tensor | None = None
    transposed: bool = False

    def __post_init__(self) -> None:
        if self.k_order is not None and not torch.compiler.is_compiling():
            four_bit.check_order(self.k_order)

    @staticmethod
    def from_gptq(
        qweight: Tensor, qzeros: Tensor, scales: Tensor, g_idx: Tensor | None = None, *, version: int = 1
    ) -> Quantized:
        """The int4 weight of `[N, K]` that a 4-bit GPTQ layer holds, as a copy. It reads the tensors on the host.

        `version` is 2 for the checkpoint format `gptq_v2`. A `g_idx` in act-order gives the result a `k_order`.
        """
        values, scale, zero_point, k_order = checkpoints.from_gptq(qweight, qzeros, scales, g_idx, version)
        return Quantized(values, scale, "int4", zero_point=zero_point, k_order=k_order)

    @staticmethod
    def from_awq(qweight: Tensor, qzeros: Tensor, scales: Tensor) -> Quantized:
        """The int4 weight of `[N, K]` that an AWQ layer of the version `gemm` holds, as a copy."""
        values, scale, zero_point, _ = checkpoints.from_awq(qweight, qzeros, scales)
        return Quantized(values, scale, "int4", zero_point=zero_point)

    def __iter__(self) -> Iterator[Tensor]:
        return iter((self.values, self.scale))

    def __getitem__(self, index: int) -> Tensor:
        return (self.values, self.scale)[index]

    @property
    def shape(self) -> torch.Size:
        """That of the matrices that it stands for."""
        if self.format is None:
            return self.values.shape
        *stack, lines, _ = self.scale.shape
        depth = four_bit.depth_of(self.format, self.values, self.scale)
        return torch.Size((*stack, depth, lines) if self.transposed else (*stack, lines, depth))

    def dim(self) -> int:
        return (self.values if self.format is None else self.scale).dim()

    @property
    def device(self) -> torch.device:
        return self.values.device

    @property
    def mT(self) -> Quantized:
        """The transpose of each matrix. Nothing is copied."""
        if self.format is not None:
            return assembled(tensors_of(self), self.format, not self.transposed)
        values, scale, *others = tensors_of(self)
        scale = scale.mT if len(getattr(scale, "shape", ())) > 1 else scale  # a call names what else is wrong
        return assembled((values.mT, scale, *others), None, self.transposed)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The elements as an ordinary tensor. They are computed in fp32, or in float64 if that is asked for."""
        check_quantized("Quantized", self)
        if not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise TypeError(f"dtype={dtype!r} is not a float dtype; pass one such as torch.bfloat16")
        wide = torch.float64 if dtype == torch.float64 else torch.float32
        if self.format is None:
            return (self.values.to(wide) * _by_element(self.scale.to(wide), self.values.shape)).to(dtype)
        stored = four_bit.decoded(self.format, self.values, self.scale, self.zero_point, self.global_scale, wide)
        stored = stored.to(dtype)
        if self.k_order is not None:
            stored = torch.zeros_like(stored).scatter(-1, self.k_order.long()[..., None, :].expand_as(stored), stored)
        return stored.mT if self.transposed else stored

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> Quantized:
        """The same on another device."""
        if not isinstance(device, (torch.device, str, int)):
            raise TypeError(f"device={device!r} is not a device; to change the dtype, call dequantize")
        moved = [None if each is None else each.to(device, non_blocking=non_blocking) for each in tensors_of(self)]
        return assembled(moved, self.format, self.transposed)


def tensors_of(operand: Quantized) -> tuple[Any, ...]:
    """Its `TENSOR_FIELDS`, with None for those that it lacks."""
    return operand.values, operand.scale, operand.zero_point, operand.global_scale, operand.k_order


def assembled(tensors: Sequence[Any], name: str | None, transposed: bool) -> Quantized:
    """The `Quantized` that has these `TENSOR_FIELDS`."""
    values, scale, zero_point, global_scale, k_order = tensors
    found = Quantized(values, scale, name, zero_point=zero_point, global_scale=global_scale, transposed=transposed)
    if k_order is not None:  # it was checked when it was first given, and checking waits for its device
        object.__setattr__(found, "k_order", k_order)
    return found


def as_tensors(operand: Quantized) -> tuple[list[Tensor], int]:
    """The tensors that it has, and a code of all else. An operator's schema can carry those."""
    tensors = tensors_of(operand)
    flags = [operand.transposed, *[each is not None for each in tensors[2:]]]
    code = 16 * _FORMAT_CODES.index(operand.format) + sum([int(flag) << at for at, flag in enumerate(flags)])
    return [each for each in tensors if each is not None], code


def from_tensors(tensors: Sequence[Any], code: int) -> Quantized:
    """The inverse of `as_tensors`."""
    rest = iter(tensors[2:])
    optional = [next(rest) if code >> at & 1 else None for at in (1, 2, 3)]
    return assembled((*tensors[:2], *optional), _FORMAT_CODES[code // 16], bool(code & 1))


def check_quantized(name: str, operand: Quantized) -> None:
    """Raise unless the tensors say in just one way what each element is."""
    form, values, scale = operand.format, operand.values, operand.scale
    if form is not None and not (isinstance(form, str) and form in FORMATS):
        raise ValueError(f"{name}.format={form!r} is unknown; use one of {', '.join(FORMATS)}, or None for 8 bits")
    allowed = ("values", "scale", *(() if form is None else FORMATS[form].optional))
    given = [each for each in zip(TENSOR_FIELDS, tensors_of(operand), strict=True) if each[1] is not None]
    for field, tensor in (("values", values), ("scale", scale), *given[2:]):
        if field not in allowed:
            raise ValueError(f"{name}.{field} is given, and format={form!r} has none; leave it unset")
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name}.{field} has type {type(tensor).__name__}; pass a torch.Tensor")
        if tensor.device != values.device:
            raise ValueError(f"{name}.{field} is on {tensor.device} and {name}.values is on {values.device}; move one")
    if operand.transposed is not False and (form is None or operand.transposed is not True):
        raise ValueError(f"{name}.transposed={operand.transposed!r} with format={form!r}; leave it unset, and use .mT")
    if form is None:
        _check_eight_bit(name, values, scale)
        return
    four_bit.check_layout(name, form, values, scale)
    for field, tensor in given[2:]:
        four_bit.check_optional(name, field, tensor, scale, four_bit.depth_of(form, values, scale))


def _check_eight_bit(name: str, values: Tensor, scale: Tensor) -> None:
    if values.dtype not in EIGHT_BIT_DTYPES:
        names = ", ".join(dtype_name(dtype) for dtype in EIGHT_BIT_DTYPES)
        raise TypeError(
            f"{name}.values has dtype {dtype_name(values.dtype)}; use one of {names}, as tw.quantize gives, or name "
            "the format of packed values"
        )
    if not scale.dtype.is_floating_point:
        raise TypeError(
            f"{name}.scale has dtype {dtype_name(scale.dtype)}; pass floats, or view exponents as torch.float8_e8m0fnu"
        )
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


def _by_element(scale: Tensor, shape: torch.Size) -> Tensor:
    """The scales of 8-bit values, so that they broadcast to those."""
    if scale.numel() == 1:
        scale = scale.reshape(())
    for dim in range(-min(scale.dim(), 2), 0):
        if scale.shape[dim] not in (1, shape[dim]):
            scale = scale.repeat_interleave(SCALE_BLOCK, dim).narrow(dim, 0, shape[dim])
    return scale


def _with_keys(operand: Quantized) -> tuple[list[tuple[Any, Tensor]], int]:
    named = zip(TENSOR_FIELDS, tensors_of(operand), strict=True)
    return [(_pytree.GetAttrKey(field), each) for field, each in named if each is not None], as_tensors(operand)[1]


# Saved files and exported programs name the class by its public path, so that it can move.
Quantized.__module__ = "tilewright"
torch.serialization.add_safe_globals([Quantized])
_pytree.register_pytree_node(
    Quantized,
    as_tensors,
    lambda tensors, code: from_tensors(list(tensors), code),
    serialized_type_name="tilewright.Quantized",
    flatten_with_keys_fn=_with_keys,
)
