"""The backend that needs only torch: for CPUs, machines without Triton, and products that torch runs faster."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import Tensor

from tilewright.lowering import cublas, torch_weights
from tilewright.planning.dropped_terms import is_affected, terms_at_risk
from tilewright.runtime.devices import device_of
from tilewright.spec.activations import activate
from tilewright.spec.problem import Gated
from tilewright.spec.quantized import Quantized
from tilewright.spec.scaling import UNSCALED, Scales, dequantized


def run(
    a: Tensor,
    b: Any,
    bias: Tensor | None,
    c: Tensor | None,
    out: Tensor | None,
    preact_out: Tensor | None,
    alpha: float,
    beta: float,
    activation: str | Gated | None,
    batch_invariant: bool,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    scales: Scales = UNSCALED,
    fits_library: bool = False,
) -> Tensor:
    """Compute `activation(alpha * (a @ b) + bias) + beta * c` in fp32 and round it once. `c` is None if unread.

    `fits_library` is the answer of `evidence.fits_library`. Any other call gets its sums back in fp32 or float64,
    unless its K is too short for cuBLAS to split.
    """
    if torch._C._is_any_autocast_enabled():
        with torch._C._DisableAutocast():
            how = (activation, batch_invariant, shape, dtype, scales, fits_library)
            return run(a, b, bias, c, out, preact_out, alpha, beta, *how)

    product = None
    is_linear = c is None and preact_out is None and activation is None
    if isinstance(b, Quantized):
        b, product = (b.dequantize(a.dtype), None) if batch_invariant else (None, _product_in_pieces(a, b))
    elif a.dtype.itemsize > 1:
        if fits_library:
            return cublas.float_product(a, b, c if bias is None else bias, out, alpha, beta if bias is None else 1.0)
        is_shallow = is_linear and bias is None and a.shape[-1] <= cublas.UNSPLIT_DEPTH
        if is_shallow and dtype == a.dtype and _has_wide_sums(a, b):
            return cublas.float_product(a, b, None, out, alpha, 0.0)
    elif not fits_library:
        a, b = dequantized(a, b, scales)
    elif is_linear and alpha == 1:
        return cublas.eight_bit_product(a, b, scales, bias, dtype, out)
    else:
        product = cublas.eight_bit_product(a, b, scales, None, torch.float32)

    if batch_invariant:
        out = a.new_empty(shape, dtype=dtype) if out is None else out
        _run_by_row(a, b, bias, c, out, preact_out, alpha, beta, activation)
        return out
    product = _wide_product(a, b) if product is None else product
    if is_linear and product.dtype != dtype and (bias is not None or alpha != 1):
        return _finish_linear(product, bias, alpha, a.new_empty(shape, dtype=dtype) if out is None else out)
    result = _finish(product, bias, c, preact_out, alpha, beta, activation)
    if out is None and result.dtype == dtype and result.is_contiguous() and not result._is_view():
        return result
    return (a.new_empty(shape, dtype=dtype) if out is None else out).copy_(result)


def _wide_product(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype == torch.float64:
        return torch.matmul(a, b)
    if not _has_wide_sums(a, b):
        return torch.matmul(a.float(), b.float())
    if b.dim() == 1:
        return _wide_product(a, b[:, None]).squeeze(-1)
    if a.dim() == 1:
        return _wide_product(a[None], b).squeeze(-2)
    m, k = a.shape[-2:]
    if is_affected(device_of(a.device)) and (tail := terms_at_risk(m, b.shape[-1], k, a.dtype)):
        product = _wide_product(a[..., :-tail], b[..., :-tail, :])
        return product.add_(_wide_product(a[..., -tail:], b[..., -tail:, :]))
    if b.dim() == 2:
        product = torch.mm(a.flatten(0, -2), b, out_dtype=torch.float32)
        return product if a.dim() == 2 else product.unflatten(0, a.shape[:-1])
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (operand.expand(*batch, -1, -1).flatten(0, -3) for operand in (a, b))
    return torch.bmm(a, b, out_dtype=torch.float32).unflatten(0, batch)


def _product_in_pieces(a: Tensor, b: Quantized) -> Tensor:
    """The wide product with a quantised matrix, of which little is dequantised at a time."""
    product = a.new_zeros((*a.shape[:-1], b.shape[1]), dtype=torch.float32)
    for rows, columns, piece in torch_weights.pieces(b, a.dtype):
        product[..., columns] += _wide_product(a[..., rows], piece)
    return product


def _has_wide_sums(a: Tensor, b: Tensor) -> bool:
    """Whether cuBLAS multiplies these as 16-bit operands and can return the fp32 sums, which saves converting them."""
    if a.dtype.itemsize != 2 or device_of(a.device).capability < 80 or 0 in (*a.shape, *b.shape):
        return False
    # Under this flag torch accumulates in fp16, and refuses to return fp32.
    return not (a.dtype == torch.float16 and torch.backends.cuda.matmul.allow_fp16_accumulation)


def _finish_linear(product: Tensor, bias: Tensor | None, alpha: float, out: Tensor) -> Tensor:
    """Scale a wide product, add the bias and round, all in one kernel."""
    if bias is None:
        return torch.mul(product, float(alpha), out=out)
    return torch.add(bias.squeeze(0), product, alpha=float(alpha), out=out)


def _finish(
    product: Tensor,
    bias: Tensor | None,
    c: Tensor | None,
    preact_out: Tensor | None,
    alpha: float,
    beta: float,
    activation: str | Gated | None,
) -> Tensor:
    """Run the epilogue on a wide product, which it overwrites. The result is not yet rounded."""
    if alpha != 1:
        product.mul_(float(alpha))
    if bias is not None:
        # With a vector for `b` the product has no column dimension, and the bias is one number.
        product.add_(bias.float().squeeze(0))
    if preact_out is not None:
        preact_out.copy_(product)
    result = activate(product, activation)
    if c is not None:
        result.add_(c.float() if beta == 1 else c.float() * float(beta))
    return result


def _run_by_row(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    c: Tensor | None,
    out: Tensor,
    preact_out: Tensor | None,
    alpha: float,
    beta: float,
    activation: str | Gated | None,
) -> None:
    """Give every row the very same calls on freshly allocated operands.

    A BLAS picks its order of summation by shape and alignment, and a vectorised activation rounds the tail of a
    tensor differently from its body, so nothing less keeps a row's bits independent of its neighbours.
    """
    c = None if c is None else c.expand_as(out)
    if b.dim() == 1:
        b, out = b[:, None], out[..., None]
        c, preact_out = (None if tensor is None else tensor[..., None] for tensor in (c, preact_out))
    rows = out.shape[:-1]
    batch = rows[:-1] if a.dim() > 1 else rows
    a = a.expand(*rows, -1)
    shared = _fresh_and_wide(b) if b.dim() == 2 else None
    for outer in itertools.product(*map(range, batch)):
        matrix = _fresh_and_wide(b.expand(*batch, -1, -1)[outer]) if shared is None else shared
        for inner in itertools.product(*map(range, rows[len(batch) :])):
            row = (*outer, *inner, None)
            c_row, preact_row = (None if tensor is None else tensor[row] for tensor in (c, preact_out))
            product = torch.mm(_fresh_and_wide(a[row]), matrix)
            out[row].copy_(_finish(product, bias, c_row, preact_row, alpha, beta, activation))


def _fresh_and_wide(matrix: Tensor) -> Tensor:
    return matrix.new_empty(matrix.shape, dtype=torch.promote_types(matrix.dtype, torch.float32)).copy_(matrix)
