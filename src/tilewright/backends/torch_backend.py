"""The backend that needs only torch: for CPUs, machines without Triton, and products that torch runs faster."""

from __future__ import annotations

import functools
import itertools

import torch
from torch import Tensor

from tilewright.activations import activate
from tilewright.problem import Gated
from tilewright.scaling import UNSCALED, Scales, dequantized


def run(
    a: Tensor,
    b: Tensor,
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
) -> Tensor:
    """Compute `activation(alpha * (a @ b) + bias) + beta * c` in fp32 and round it once. `c` is None if unread."""
    if a.dtype.itemsize == 1:
        a, b = dequantized(a, b, scales)
    if torch._C._is_any_autocast_enabled():
        with torch._C._DisableAutocast():
            return run(a, b, bias, c, out, preact_out, alpha, beta, activation, batch_invariant, shape, dtype)

    plain = bias is None and c is None and preact_out is None and activation is None and alpha == 1
    if plain and a.is_cuda and dtype == a.dtype:
        return _plain_product(a, b, out)

    if out is None:
        out = a.new_empty(shape, dtype=dtype)
    if batch_invariant:
        _run_by_row(a, b, bias, c, out, preact_out, alpha, beta, activation)
    else:
        _finish(_wide_product(a, b), bias, c, out, preact_out, alpha, beta, activation)
    return out


def _plain_product(a: Tensor, b: Tensor, out: Tensor | None) -> Tensor:
    if a.dim() == 2 and b.dim() == 2:
        if out is None:
            return torch.mm(a, b)
        if out.is_contiguous():
            return torch.mm(a, b, out=out)
    product = torch.matmul(a, b)
    return product.contiguous() if out is None else out.copy_(product)


def _wide_product(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype == torch.float64:
        return torch.matmul(a, b)
    if a.dtype == torch.float32 or not _can_widen(a.device) or min(a.dim(), b.dim()) < 2 or 0 in (*a.shape, *b.shape):
        return torch.matmul(a.float(), b.float())
    if b.dim() == 2:
        return torch.mm(a.flatten(0, -2), b, out_dtype=torch.float32).unflatten(0, a.shape[:-1])
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (operand.expand(*batch, -1, -1).flatten(0, -3) for operand in (a, b))
    return torch.bmm(a, b, out_dtype=torch.float32).unflatten(0, batch)


@functools.cache
def _can_widen(device: torch.device) -> bool:
    """Whether torch can return the fp32 accumulator of a 16-bit product, which saves converting the operands."""
    return device.type == "cuda" and torch.version.hip is None and torch.cuda.get_device_capability(device) >= (8, 0)


def _finish(
    product: Tensor,
    bias: Tensor | None,
    c: Tensor | None,
    out: Tensor,
    preact_out: Tensor | None,
    alpha: float,
    beta: float,
    activation: str | Gated | None,
) -> None:
    """Run the epilogue on a wide product, which it overwrites."""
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
    out.copy_(result)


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
            _finish(product, bias, c_row, out[row], preact_row, alpha, beta, activation)


def _fresh_and_wide(matrix: Tensor) -> Tensor:
    return matrix.new_empty(matrix.shape, dtype=torch.promote_types(matrix.dtype, torch.float32)).copy_(matrix)
