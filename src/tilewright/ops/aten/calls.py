"""The arguments of torch's own products as `Call`s.

torch is stricter than `tw.matmul`, and its errors must stay. So each function here accepts only what torch does, and
raises `Unfit` for the rest. `check` then refuses what we cannot do. The parameters are those of torch's schemas.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from tilewright.ops.checks import as_factor
from tilewright.spec.call import Call, Epilogue, Grouping, Operand
from tilewright.spec.problem import FP8_DTYPES, INPUT_DTYPES, TMA_ALIGNMENT, dtype_name, round_up

Translation = Callable[..., Call]


class Unfit(ValueError):
    """Our kernels do not take this call, which may be one that torch refuses too."""


class NoProduct(Unfit):
    """The call multiplies nothing, so torch may run it under any limits."""


def mm(a: Tensor, b: Tensor, out_dtype: torch.dtype | None = None, *, out: Tensor | None = None) -> Call:
    _check_operands(a, b, (2, 2), out_dtype)
    return Call(Operand(a), Operand(b), Epilogue(dtype=out_dtype or a.dtype), out=out)


def bmm(a: Tensor, b: Tensor, out_dtype: torch.dtype | None = None, *, out: Tensor | None = None) -> Call:
    _check_operands(a, b, (3, 3), out_dtype)
    return Call(Operand(a), Operand(b), Epilogue(dtype=out_dtype or a.dtype), out=out)


def dot(a: Tensor, b: Tensor) -> Call:
    _check_operands(a, b, (1, 1))
    return Call(Operand(a), Operand(b))


def addmm(addend: Tensor, a: Tensor, b: Tensor, out_dtype: torch.dtype | None = None, **keywords: Any) -> Call:
    _check_operands(a, b, (2, 2), out_dtype)
    return _with_addend(addend, a, b, out_dtype, **keywords)


def baddbmm(addend: Tensor, a: Tensor, b: Tensor, out_dtype: torch.dtype | None = None, **keywords: Any) -> Call:
    _check_operands(a, b, (3, 3), out_dtype)
    return _with_addend(addend, a, b, out_dtype, **keywords)


def addmv(addend: Tensor, a: Tensor, b: Tensor, **keywords: Any) -> Call:
    _check_operands(a, b, (2, 1))
    return _with_addend(addend, a, b, None, **keywords)


def addmm_activation(bias: Tensor, a: Tensor, b: Tensor, *, use_gelu: bool = False, **keywords: Any) -> Call:
    """`addmm` and then ReLU or GELU, as `nn.TransformerEncoderLayer` infers. On a GPU its GELU is that with tanh."""
    call = addmm(bias, a, b, **keywords)
    if call.epilogue.bias is None:
        raise Unfit("only a bias can be added before the activation")
    activation = "relu" if not use_gelu else "gelu_tanh" if a.is_cuda else "gelu"
    return call._replace(epilogue=call.epilogue._replace(activation=activation))


def int_mm(a: Tensor, b: Tensor, *, out: Tensor | None = None) -> Call:
    _check_operands(a, b, (2, 2), dtypes=(torch.int8,))
    if a.shape[0] <= 16 or b.shape[0] % 8 or b.shape[1] % 8 or not (out is None or out.is_contiguous()):
        raise Unfit("torch needs over 16 rows, a K and an N that are multiples of 8, and a contiguous out")
    return Call(Operand(a), Operand(b), Epilogue(dtype=torch.int32), out=out)


def scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
    *,
    out: Tensor | None = None,
) -> Call:
    """An FP8 product, in the forms that every card and release of torch takes. Scales in blocks stay with cuBLAS."""
    _check_operands(a, b, (2, 2), dtypes=FP8_DTYPES)
    (m, k), n, dtype = a.shape, b.shape[1], out_dtype or (a.dtype if out is None else out.dtype)
    if a.stride(1) != 1 or b.stride(0) != 1 or k % 16 or n % 16 or not (_is_aligned(a) and _is_aligned(b)):
        raise Unfit("torch needs aligned operands that run along K, and a K and an N that are multiples of 16")
    if scale_a.numel() == scale_b.numel() == 1:
        is_known = torch.float8_e4m3fn in (a.dtype, b.dtype)
    else:
        is_by_row = (scale_a.shape, scale_b.shape) == ((m, 1), (1, n)) and scale_a.is_contiguous()
        is_known = is_by_row and scale_b.is_contiguous() and (b.dtype, dtype) == (torch.float8_e4m3fn, torch.bfloat16)
    if not is_known or scale_result is not None or not scale_a.dtype == scale_b.dtype == torch.float32:
        raise Unfit("the scales are neither one for each tensor, nor one for each row with a bf16 result")
    if bias is not None and (bias.dtype != dtype or dtype.itemsize != 2):
        raise Unfit("the bias does not have the 16-bit dtype of the result")
    operands = Operand(a, scale_a), Operand(b, scale_b)
    return Call(*operands, Epilogue(bias, dtype=dtype), out=out, fast_accum=use_fast_accum)


def grouped_mm(
    a: Tensor,
    b: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    *,
    out: Tensor | None = None,
) -> Call:
    if bias is not None or out_dtype not in (None, a.dtype) or a.dtype not in INPUT_DTYPES:
        raise Unfit("torch takes no bias, and only bf16, fp16 or fp32 for both operands and the result")
    if not (_is_aligned(a) and _is_aligned(b) and (out is None or (_is_aligned(out) and out.stride(-1) == 1))):
        raise Unfit("torch needs matrices whose rows or columns are contiguous and begin on multiples of 16 bytes")
    if offs is None:
        return bmm(a, b, out=out)
    if offs.dtype != torch.int32 or offs.device != a.device or a.dim() == b.dim() == 3:
        raise Unfit("torch needs int32 offs on the operands' device, and then a matrix for at least one operand")
    return Call(Operand(a), Operand(b), Epilogue(dtype=a.dtype), grouping=Grouping(offs, cumulative=True), out=out)


def grouped_strides(shape: tuple[int, ...], dtype: torch.dtype) -> tuple[int, ...] | None:
    """The strides of a new result of `_grouped_mm`, whose rows torch pads to 16 bytes; None if it is contiguous."""
    pitch = round_up(shape[-1], TMA_ALIGNMENT // dtype.itemsize)
    return None if pitch == shape[-1] or torch.version.hip else (shape[-2] * pitch, pitch, 1)[-len(shape) :]


def _in_place(translate: Translation) -> Translation:
    def translate_in_place(addend: Tensor, *operands: Tensor, **factors: Any) -> Call:
        return translate(addend, *operands, out=addend, **factors)

    return translate_in_place


def _unknown(*arguments: Any, **keywords: Any) -> NoReturn:
    raise Unfit("none of our kernels stands in for this operator")


def _overloads(name: str, translate: Translation, *others: str) -> dict[str, Translation]:
    return {name: translate} | {f"{name}.{overload}": translate for overload in ("out", *others)}


USUAL: dict[str, Translation] = {
    **_overloads("mm", mm),
    **_overloads("bmm", bmm),
    **_overloads("addmm", addmm),
    **_overloads("baddbmm", baddbmm),
    **_overloads("_grouped_mm", grouped_mm),
    **_overloads("_scaled_mm", scaled_mm),
}
"""The operators that are replaced for speed. A release of torch may lack some of them."""

ALL: dict[str, Translation] = {
    **USUAL,
    **_overloads("mm", mm, "dtype", "dtype_out"),
    **_overloads("bmm", bmm, "dtype", "dtype_out"),
    **_overloads("addmm", addmm, "dtype", "dtype_out"),
    **_overloads("baddbmm", baddbmm, "dtype", "dtype_out"),
    **_overloads("addmv", addmv),  # `mv` calls `addmv_`
    **_overloads("_addmm_activation", addmm_activation),
    **_overloads("_int_mm", int_mm),
    **{f"{each.__name__}_": _in_place(each) for each in (addmm, baddbmm, addmv)},
    **dict.fromkeys(("dot", "vdot"), dot),
    **dict.fromkeys(("addbmm", "addbmm.out", "addbmm_", "_scaled_mm_v2", "_scaled_mm_v2.out"), _unknown),
    **dict.fromkeys(("_scaled_grouped_mm", "_scaled_grouped_mm_v2"), _unknown),
}
"""The operators that are replaced under a keyword of `enable`, which the others among them would escape."""


def _check_operands(
    a: Tensor,
    b: Tensor,
    ranks: tuple[int, int],
    out_dtype: torch.dtype | None = None,
    dtypes: tuple[torch.dtype, ...] = INPUT_DTYPES,
) -> None:
    if (a.dim(), b.dim()) != ranks or (ranks[0] == 3 and a.shape[0] != b.shape[0]):
        raise Unfit(f"operands of shapes {list(a.shape)} and {list(b.shape)} do not fit it")
    if not (a.numel() and b.numel()):
        raise NoProduct
    if a.dtype not in dtypes:
        raise Unfit(f"the operands have dtype {dtype_name(a.dtype)}, and not {' or '.join(map(dtype_name, dtypes))}")
    if out_dtype is not None and out_dtype not in (a.dtype, torch.float32):
        raise Unfit(f"out_dtype={out_dtype} is neither fp32 nor the dtype of the operands")


def _with_addend(
    addend: Tensor,
    a: Tensor,
    b: Tensor,
    out_dtype: torch.dtype | None,
    *,
    beta: Any = 1,
    alpha: Any = 1,
    out: Tensor | None = None,
) -> Call:
    if alpha == 0:  # torch then reads no operand, so their NaNs do not spread
        raise NoProduct
    if addend.dtype not in (a.dtype, out_dtype):
        raise Unfit(f"the addend has dtype {dtype_name(addend.dtype)}, and the operands {dtype_name(a.dtype)}")
    is_bias = beta == 1 and b.dim() > 1 and addend.shape == b.shape[-1:]
    bias, c = (addend, None) if is_bias else (None, addend)
    epilogue = Epilogue(bias, None, c, as_factor("alpha", alpha), as_factor("beta", beta), out_dtype or a.dtype)
    return Call(Operand(a), Operand(b), epilogue, out=out)


def _is_aligned(matrices: Tensor) -> bool:
    """Whether its rows or columns are contiguous, do not overlap, and each begin on a multiple of 16 bytes."""
    if matrices.dim() < 2 or matrices.data_ptr() % TMA_ALIGNMENT:
        return False
    (rows, columns), (down, across) = matrices.shape[-2:], matrices.stride()[-2:]
    pitch = across if down == 1 and across >= max(rows, 1) else down if across == 1 and down >= max(columns, 1) else 1
    return pitch * matrices.itemsize % TMA_ALIGNMENT == 0
