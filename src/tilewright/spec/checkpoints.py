"""GPTQ's and AWQ's tensors, converted to the format `int4`."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from tilewright.spec.four_bit import FORMATS, MIDDLE, nibbles, packed
from tilewright.spec.problem import dtype_name

_AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)
"""Which nibble of a word holds each of its eight columns."""


class Int4(NamedTuple):
    """The tensors of a `tw.Quantized` in that format."""

    values: Tensor
    scale: Tensor
    zero_point: Tensor | None
    k_order: Tensor | None = None


def from_gptq(qweight: Tensor, qzeros: Tensor, scales: Tensor, g_idx: Tensor | None, version: int) -> Int4:
    if isinstance(version, bool) or version not in (1, 2):
        raise ValueError(f"version={version!r} is unknown; pass 1 for the format 'gptq', or 2 for 'gptq_v2'")
    depth = _check("GPTQ", qweight, qzeros, scales)
    zeros = (nibbles(qzeros) + int(version == 1)) & 15  # the first version stores each less one
    values, order = qweight.mT, None if g_idx is None else _order_of_groups(g_idx, scales, depth)
    if order is not None:
        codes = nibbles(values)
        values = packed(codes.gather(-1, order[..., None, :].expand(codes.shape)), torch.int32)
    return _by_row(values, scales, zeros)._replace(k_order=None if order is None else order.int())


def from_awq(qweight: Tensor, qzeros: Tensor, scales: Tensor) -> Int4:
    _check("AWQ", qweight, qzeros, scales)
    codes, zeros = (nibbles(each).unflatten(-1, (-1, 8))[..., _AWQ_PLACES].flatten(-2) for each in (qweight, qzeros))
    return _by_row(packed(codes.mT, torch.int32), scales, zeros)


def _by_row(values: Tensor, scales: Tensor, zeros: Tensor) -> Int4:
    """Symmetric weights drop their zero points, which a kernel then need not load."""
    is_symmetric = not zeros.is_meta and bool((zeros == MIDDLE).all())
    return Int4(values.contiguous(), scales.mT.contiguous(), None if is_symmetric else zeros.mT.contiguous())


def _check(source: str, qweight: Tensor, qzeros: Tensor, scales: Tensor) -> int:
    """Returns K."""
    int4 = FORMATS["int4"]
    named = (("qweight", qweight, (torch.int32,)), ("qzeros", qzeros, (torch.int32,)), ("scales", scales, int4.scales))
    for name, tensor, dtypes in named:
        _check_tensor(name, tensor, dtypes, qweight)
        if tensor.dim() < 2:
            raise ValueError(f"{name} has shape {list(tensor.shape)}; pass a matrix, or a stack of them")
    *stack, groups, width = scales.shape
    depth = qweight.shape[-2] * (8 if source == "GPTQ" else 1)
    expected = (*stack, depth // 8, width) if source == "GPTQ" else (*stack, depth, width // 8)
    is_whole = width % 8 == depth % 8 == 0 and any(groups * (group or depth) == depth for group in int4.groups)
    if not is_whole or qweight.shape != expected or qzeros.shape != (*stack, groups, width // 8):
        raise ValueError(
            f"qweight, qzeros and scales have shapes {list(qweight.shape)}, {list(qzeros.shape)} and "
            f"{list(scales.shape)}; pass those of 4-bit {source}: {'[K/8, N]' if source == 'GPTQ' else '[K, N/8]'}, "
            "[K/g, N/8] and [K/g, N], for groups g of 32, 64, 128 or K"
        )
    return depth


def _order_of_groups(g_idx: Tensor, scales: Tensor, depth: int) -> Tensor | None:
    """The order of K in which each group's columns are adjacent; None if they already are."""
    _check_tensor("g_idx", g_idx, (torch.int32, torch.int64), scales)
    *stack, groups, _ = scales.shape
    if g_idx.shape != (*stack, depth):
        raise ValueError(f"g_idx has shape {list(g_idx.shape)}; pass the group of each k, in shape {[*stack, depth]}")
    ordered, order = g_idx.sort(stable=True)
    if g_idx.is_meta:
        return order
    if (ordered != torch.arange(depth, device=g_idx.device) // max(depth // groups, 1)).any():
        raise ValueError(
            f"g_idx does not give {depth // groups} columns to each of the {groups} groups; pass that of the whole "
            "matrix, and not of a shard of K"
        )
    return None if torch.equal(ordered, g_idx) else order


def _check_tensor(name: str, tensor: object, dtypes: tuple[torch.dtype, ...], like: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} has type {type(tensor).__name__}; pass a torch.Tensor")
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {dtype_name(tensor.dtype)}; use one of {', '.join(map(dtype_name, dtypes))}")
    if tensor.device != like.device:
        raise ValueError(f"{name} is on {tensor.device} and qweight is on {like.device}; move them to one device")
