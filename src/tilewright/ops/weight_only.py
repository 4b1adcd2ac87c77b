"""Products of 16-bit tokens and a quantised weight: which calls those are, and what only they must check.

Such a call keeps its `Quantized` whole, as the values of `b`. All that follows takes it for the matrix that it stands
for, until a kernel decodes it.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tilewright.ops.checks import ADDEND_DTYPES, check_tensor
from tilewright.spec.call import Call, Operand, Tensors, first, is_listed
from tilewright.spec.problem import FP8_DTYPES, dtype_name
from tilewright.spec.quantized import TENSOR_FIELDS, Quantized, check_quantized, tensors_of

TOKEN_DTYPES = (torch.bfloat16, torch.float16)
SCALE_DTYPES = (*ADDEND_DTYPES, *FP8_DTYPES, torch.float8_e8m0fnu)


def is_weight_only(a: Any, b: Any) -> bool:
    """Whether `b` is quantised and `a` is not."""
    if not isinstance(b, Quantized) or (is_listed(a) and len(a) == 0):
        return False
    return isinstance(first(a), Tensor) and first(a).dtype.itemsize > 1


def check_weight(name: str, weight: Quantized, tokens: Tensor, tokens_name: str) -> None:
    """Raise unless the weight is valid, and its dtypes and device suit the tokens. The caller checks its shape."""
    check_quantized(name, weight)
    if tokens.dtype not in TOKEN_DTYPES:
        raise TypeError(
            f"{tokens_name} has dtype {dtype_name(tokens.dtype)}, and {name} is a tw.Quantized; pass {tokens_name} in "
            f"bf16 or fp16, or pass {name}.dequantize({tokens.dtype})"
        )
    for field, tensor in zip(TENSOR_FIELDS, tensors_of(weight), strict=True):
        if tensor is not None:
            dtypes = SCALE_DTYPES if field == "scale" and weight.format is None else (tensor.dtype,)
            check_tensor(f"{name}.{field}", tensor, dtypes, tokens, tokens_name)


def check_frozen(name: str, weight: Quantized) -> None:
    for field, tensor in zip(TENSOR_FIELDS, tensors_of(weight), strict=True):
        if tensor is not None and tensor.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"{name}.{field} has requires_grad=True, but a quantised weight is frozen; detach it, or to train the "
                f"weight pass {name}.dequantize(dtype)"
            )


def stand_in(weight: Quantized, tokens: Tensor) -> Tensor:
    """A tensor that the ordinary checks can take for the weight."""
    return torch.empty((), dtype=tokens.dtype, device=tokens.device).expand(weight.shape)


def as_ordinary(call: Call) -> Call:
    """Check what only such a call can get wrong. Returns it with a `stand_in`, for all other checks."""
    a, weight, is_grouped = call.a.values, call.b.values, call.grouping is not None
    for name, argument in zip(Tensors._fields, call.matrices, strict=True):
        if is_listed(argument):
            raise TypeError(f"{name} is a list, and b is a tw.Quantized beside 16-bit tokens; pass one tensor")
    check_weight("b", weight, a, "a")
    if call.b.scale is not None:
        raise ValueError("scale_b is given, and b is a tw.Quantized with its own; leave scale_b unset")
    if weight.dim() != 2 + is_grouped:
        cure = "a stack of [G, K, N]" if is_grouped else "one matrix, or use tw.grouped_matmul for a stack"
        raise ValueError(f"b has shape {list(weight.shape)}, and is a tw.Quantized beside 16-bit tokens; pass {cure}")
    return call._replace(b=Operand(stand_in(weight, a), None, call.b.transposed))
