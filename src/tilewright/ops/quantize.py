"""The public function that makes 8-bit and 4-bit operands."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from tilewright.lowering import torch_four_bit, torch_quantize
from tilewright.lowering.torch_quantize import new_outputs
from tilewright.ops import requests
from tilewright.ops.checks import check_request, check_tensor
from tilewright.ops.programs import launcher_beside_products
from tilewright.ops.registration import define
from tilewright.spec.four_bit import FORMATS
from tilewright.spec.plan import Request
from tilewright.spec.problem import EIGHT_BIT_DTYPES, INPUT_DTYPES, SCALE_BLOCK, Scaling
from tilewright.spec.quantized import Quantized

SCALING_NAMES: dict[Any, Scaling] = {
    "tensor": "tensor",
    "row": "row",
    (1, SCALE_BLOCK): "1x128",
    (SCALE_BLOCK, SCALE_BLOCK): "128x128",
}
_USE_A_SCALING = "use 'tensor', 'row', (1, 128) or (128, 128); or for 4 bits, 'mxfp4', 'nvfp4' or 'int4'"


def quantize(
    x: Tensor,
    scaling: str | tuple[int, int],
    dtype: torch.dtype = torch.float8_e4m3fn,
    *,
    sms: int | None = None,
    backend: str = "auto",
) -> Quantized:
    """Turn `x` into 8-bit or 4-bit values and the scales that restore it, so that `x ≈ values * scale`, block by block.

    In fp32, a block's scale is its greatest magnitude over the largest value of `dtype`, and at least 2**-126. Its
    values are `x * (1 / scale)`, rounded to nearest even. A block that holds an infinity or a NaN has a NaN scale, and
    its values are NaN in FP8 and 0 in int8. Every backend gives the same bits.

    The 4-bit formats are for weights, and torch makes them. Values round to nearest even, and a group that holds an
    infinity or a NaN has a NaN scale. An mxfp4 scale is the least power of two that clips nothing. nvfp4 has a
    `global_scale` for each matrix. int4 is symmetric, spans ±7, and has groups of 128 with scales in the dtype of `x`.

    Args:
        x: `[..., M, K]` or `[K]`, in bf16, fp16 or fp32, with any strides. No gradient flows to it.
        scaling: What shares a scale: `"tensor"`, `"row"`, or a block of `(1, 128)` or `(128, 128)`. The last blocks
            may be partial. Or a 4-bit format, whose groups must divide K: `"mxfp4"`, `"nvfp4"` or `"int4"`.
        dtype: `float8_e4m3fn` or `float8_e5m2`; or `int8`, which spans ±127 and has no blocks. 4 bits take none.
        sms: Use at most this many SMs. None, 0 or more than the card has means all.
        backend: `auto`, `hopper`, `triton` or `torch`. A named backend runs or raises.

    Returns:
        A `Quantized` of two new contiguous tensors: the values, in the shape of `x`, and fp32 scales. By `scaling`,
        those have shape `[]`, `[..., M, 1]`, `[..., M, ceil(K / 128)]` or `[..., ceil(M / 128), ceil(K / 128)]`.
        For 4 bits, one in that format.

    Raises:
        TypeError, ValueError: For a wrong argument, before anything is launched.

    Example:
        >>> values, scale = quantize(torch.randn(5, 300), (1, 128))
        >>> values.dtype, scale.shape
        (torch.float8_e4m3fn, torch.Size([5, 3]))
    """
    check_tensor("x", x, INPUT_DTYPES, x)
    request = requests.to_record(check_request(Request(sms, backend=backend), x.device))
    if _needs_gradient(x):
        raise ValueError("x needs a gradient, and tw.quantize has none; pass x.detach(), or use torch.no_grad()")
    if isinstance(scaling, str) and scaling in FORMATS:
        _check_four_bit(x, scaling, dtype, request)
        values, scale, global_scale = _four_bit_operator(x, scaling)
        return Quantized(values, scale, scaling, global_scale=global_scale if scaling == "nvfp4" else None)
    name = _check_scaling(scaling, x)
    _check_dtype(dtype, scaling)
    values, scale = _operator(x, name, dtype, request.sms, backend)
    return Quantized(values, scale)


def _check_four_bit(x: Tensor, name: str, dtype: object, request: Request) -> None:
    group = torch_four_bit.GROUPS[name]
    if x.dim() < 2 or x.shape[-1] % group:
        raise ValueError(
            f"x has shape {list(x.shape)}, and scaling={name!r} needs [..., N, K] with a K that {group} divides; pad K"
        )
    if dtype != torch.float8_e4m3fn:
        raise ValueError(f"dtype={dtype!r} is for 8 bits, and scaling={name!r} has its own; leave dtype unset")
    if request.backend not in ("auto", "torch"):
        raise ValueError(f"backend={request.backend!r} cannot make {name}, as only torch does; leave backend unset")
    if request.sms is not None and x.is_cuda:
        raise ValueError(f"torch makes {name}, and cannot keep to sms={request.sms}; quantise outside any budget")


def _needs_gradient(tensor: Tensor) -> bool:
    """In reverse mode or in forward mode."""
    if forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None:
        return True
    return tensor.requires_grad and torch.is_grad_enabled()


def _check_scaling(scaling: object, x: Tensor) -> Scaling:
    is_block = isinstance(scaling, (tuple, list)) and all(isinstance(side, int) for side in scaling)
    if not is_block and not isinstance(scaling, str):
        raise TypeError(f"scaling={scaling!r} is neither a name nor a pair of ints; {_USE_A_SCALING}")
    key = tuple(scaling) if isinstance(scaling, list) else scaling
    names = [name for known, name in SCALING_NAMES.items() if known == key]
    if not names:
        raise ValueError(f"scaling={scaling!r} is unknown; {_USE_A_SCALING}")
    if x.dim() == 0:
        raise ValueError("x has shape []; pass a vector, a matrix or a batch of matrices")
    if x.dim() == 1 and names[0] == "128x128":
        raise ValueError(f"x has shape {list(x.shape)}, and scaling={scaling!r} needs rows; pass x[None], or (1, 128)")
    return names[0]


def _check_dtype(dtype: object, scaling: object) -> None:
    if not isinstance(dtype, torch.dtype) or dtype not in EIGHT_BIT_DTYPES:
        raise TypeError(f"dtype={dtype!r} is not supported; use one of {', '.join(map(str, EIGHT_BIT_DTYPES))}")
    if dtype == torch.int8 and not isinstance(scaling, str):
        raise ValueError(f"dtype=torch.int8 has no blocks, and scaling={scaling!r}; use 'tensor' or 'row', or FP8")


def _run(x: Tensor, scaling: Scaling, dtype: torch.dtype, sms: int | None, backend: str) -> tuple[Tensor, Tensor]:
    launcher = launcher_beside_products(x, Request(sms, backend=backend))
    if launcher is None:
        return torch_quantize.quantize(x, scaling, dtype)
    # This imports Triton, which the torch backend does without.
    from tilewright.lowering import quantize as on_kernels

    return on_kernels.quantize(launcher, x, scaling, dtype)


_operator = define(
    "quantize(Tensor x, str scaling, ScalarType dtype, SymInt? sms, str backend) -> (Tensor, Tensor)",
    _run,
    lambda x, scaling, dtype, *request: new_outputs(x, scaling, dtype),
)
_four_bit_operator = define(
    "quantize_four_bit(Tensor x, str format) -> (Tensor, Tensor, Tensor)",
    torch_four_bit.quantize,
    torch_four_bit.new_outputs,
)
