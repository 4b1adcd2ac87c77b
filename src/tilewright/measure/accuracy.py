"""The float64 reference of a product, and the bound on how far each element of a result may lie from it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.spec.activation_table import ACTIVATIONS
from tilewright.spec.activations import activate, gate_factor, resolve, split_gate_and_up, up_factor
from tilewright.spec.problem import FP8_DTYPES, SCALE_BLOCK, Gated
from tilewright.spec.scaling import Scales, arranged, dequantized

_EPILOGUE_ROUNDING = 2.0**-22
"""A few fp32 roundings, relative to the terms of one step of the epilogue."""
_APPROXIMATION = 2.0**-19
"""The error of a smooth activation built on the GPU's fast exponential and reciprocal, relative to its argument."""
_BLOCK_ELEMENTS = 2**23
"""The size of the float64 temporaries, about ten of which are alive at once."""
_NEAR = 0.02
"""The error that a baseline may have, as a share of the result's norm."""


def epsilon(dtype: torch.dtype, k: int, *, tf32: bool = False, fast_accum: bool = False) -> float:
    """The most that an element of `a @ b` may be off before it is rounded, as a fraction of `|a| @ |b|`."""
    if dtype == torch.int8:
        return 0.0
    if dtype in FP8_DTYPES:
        # A tensor core adds 32 products to the accumulator at once, and cuts each off 13 bits below the largest.
        instructions = -(-(k if fast_accum else min(k, SCALE_BLOCK)) // 32)
        return 2.0**-13 * 34 * instructions + 2.0**-23 * (1 + k / SCALE_BLOCK)
    if dtype == torch.float64:  # dequantised operands, whose sums the tensor cores keep whole
        return 2.0**-23 * (1 + k / SCALE_BLOCK)
    if dtype == torch.float32 and not tf32:
        return 2.0**-24 * (k + 1)
    # A tensor core adds 16 products (8 in TF32) to the accumulator at once. It cuts each off 25 bits below the
    # largest, and cuts the sum to 24 bits. TF32 also cuts both factors to 11 bits.
    return 2.0**-9 + 2.0**-23 * 3 * (1 + k / 8) if dtype == torch.float32 else 2.0**-23 * 5 * (1 + k / 16)


class Deviation(NamedTuple):
    """One element of a result beside its float64 reference."""

    ratio: float
    """The error over the bound, so at most 1 for an accurate element; infinite for NaN."""
    position: tuple[int, ...]
    """Batch indices, row and column; a 1-D operand counts as one row or column."""
    value: float
    reference: float
    bound: float


def assert_accurate(result: Tensor, a: Tensor, b: Tensor, **formula: Any) -> None:
    """Raise AssertionError unless every element of `result` is as near to float64's as `tw.matmul` promises.

    The keywords are those of `reference_blocks`, and mean what they do in `tw.matmul`; if `c` was also `out`, pass a
    copy made before the call. `tf32=None` follows torch's setting. NaN never passes.

    The worst case of an FP8 sum is loose. For a tight check, multiply small integers, which the tensor cores sum
    exactly, and pass the dequantised operands in float64.
    """
    worst = worst_deviation(result, a, b, **formula)
    if worst.ratio > 1:
        raise AssertionError(
            f"element {list(worst.position)} of a {list(result.shape)} result is {worst.value!r}, and float64 gives "
            f"{worst.reference!r}: {worst.ratio:.3g} times the allowed error of {worst.bound:.3g}"
        )


def worst_deviation(result: Tensor, a: Tensor, b: Tensor, **formula: Any) -> Deviation:
    """The element of `result` that uses the most of its error bound. The arguments are `assert_accurate`'s."""
    worst = Deviation(0.0, (), 0.0, 0.0, 0.0)
    for top, left, block, expected in reference_blocks(result, a, b, **formula):
        found = _compare(block, expected)
        if found.ratio > worst.ratio:
            *outer, row, column = found.position
            worst = found._replace(position=(*outer, top + row, left + column))
    return worst


def assert_near(blocks: Iterable[tuple[Tensor, Tensor]]) -> None:
    """Raise AssertionError unless a result, given as blocks beside their exact values, is near them in norm.

    This is the check of a baseline. torch rounds after every step of an epilogue, so it is held only to computing the
    same thing.
    """
    error = size = 0.0
    for block, exact in blocks:
        error, size = math.hypot(error, float((block - exact).norm())), math.hypot(size, float(exact.norm()))
    if not error <= _NEAR * size:
        raise AssertionError(f"the result is {error:.3g} away from float64's, whose norm is {size:.3g}")


class Reference(NamedTuple):
    """A float64 value, and how far an fp32 computation of it may be off before the result is rounded."""

    value: Tensor
    error: Tensor


def product_reference(a: Tensor, b: Tensor, eps: float, alpha: float = 1.0) -> Reference:
    """The reference of `alpha * a @ b`. `eps` comes from `epsilon`."""
    a, b = a.double(), b.double()
    return Reference(alpha * (a @ b), abs(alpha) * eps * (a.abs() @ b.abs()))


@torch.no_grad()
def reference_blocks(
    result: Tensor,
    a: Tensor,
    b: Tensor,
    *,
    bias: Tensor | None = None,
    activation: str | Gated | None = None,
    c: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    tf32: bool | None = None,
    scale_a: Tensor | None = None,
    scale_b: Tensor | None = None,
    fast_accum: bool = False,
) -> Iterator[tuple[int, int, Tensor, Reference]]:
    """Each block of `result` with its reference, after its first row and column. Blocks keep float64's memory small."""
    activation = resolve(activation)
    if tf32 is None:
        tf32 = a.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"
    eps = epsilon(a.dtype, a.shape[-1], tf32=tf32, fast_accum=fast_accum)
    if a.dtype.itemsize == 1:
        a, b = dequantized(a, b, arranged(Scales(scale_a, scale_b), a.dim(), b.dim()))

    has_rows, has_columns = a.dim() > 1, b.dim() > 1
    a, b = a if has_rows else a[None], b if has_columns else b[:, None]
    bias = b.new_zeros(b.shape[-1]) if bias is None else bias
    panels = [(b, bias)]
    if isinstance(activation, Gated):
        panels = list(zip(split_gate_and_up(b, activation), split_gate_and_up(bias, activation), strict=True))

    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    m, n, k = a.shape[-2], panels[0][0].shape[-1], a.shape[-1]
    shape = [*batch, *[m] * has_rows, *[n] * has_columns]
    if list(result.shape) != shape:
        raise AssertionError(f"the result has shape {list(result.shape)}, not {shape}")
    result = result.detach().reshape(*batch, m, n)
    c = None if c is None or beta == 0 else c.expand(shape).reshape(result.shape)

    for rows, columns in _blocks(math.prod(batch), m, n, k):
        products = [
            _plus(product_reference(a[..., rows, :], w[..., columns], eps, alpha), shift[columns].double())
            for w, shift in panels
        ]
        expected = _activated(products, activation)
        if c is not None:
            expected = _plus(expected, beta * c[..., rows, columns].double())
        yield rows.start, columns.start, result[..., rows, columns], expected


def _blocks(batch: int, m: int, n: int, k: int) -> list[tuple[slice, slice]]:
    """Cut the result into blocks for which neither an operand nor the product takes much memory."""
    if batch == 0:
        return []
    budget = _BLOCK_ELEMENTS // batch
    width = max(1, min(n, budget // max(k, 1)))
    height = max(1, budget // max(k, width))
    corners = itertools.product(range(0, m, height), range(0, n, width))
    return [(slice(row, row + height), slice(column, column + width)) for row, column in corners]


def _plus(estimate: Reference, term: Tensor) -> Reference:
    rounding = _EPILOGUE_ROUNDING * (estimate.value.abs() + term.abs())
    return Reference(estimate.value + term, estimate.error + rounding)


def _activated(products: list[Reference], activation: str | Gated | None) -> Reference:
    if activation is None:
        return products[0]
    if isinstance(activation, str):
        return Reference(activate(products[0].value, activation), _activation_error(products[0], activation))
    gate, up = products
    left, right = gate_factor(gate.value, activation), up_factor(up.value, activation)
    left_error = _activation_error(gate, activation.activation)
    right_error = up.error + _EPILOGUE_ROUNDING * (2 * right.abs() + abs(activation.up_offset))
    return Reference(left * right, left_error * (right.abs() + right_error) + left.abs() * right_error)


def _activation_error(argument: Reference, name: str) -> Tensor:
    definition = ACTIVATIONS[name]
    carried = definition.steepest_slope * argument.error
    return carried if definition.exact else carried + _APPROXIMATION * argument.value.abs()


def _compare(result: Tensor, expected: Reference) -> Deviation:
    if result.dtype == torch.int32:
        return _worst(result.double(), expected.value, torch.zeros_like(expected.value), result == expected.value)
    info = torch.finfo(result.dtype)
    largest = expected.value.abs() + expected.error
    # Below the normal range the spacing stops shrinking, and a GPU may flush fp32 intermediates to zero.
    rounding = info.eps / 2 * largest.clamp(min=info.tiny) + torch.finfo(torch.float32).tiny
    value = result.double()
    overflowed = value.isinf() & (value.sign() == expected.value.sign()) & (largest > info.max)
    return _worst(value, expected.value, expected.error + rounding, overflowed | (value == expected.value))


def _worst(value: Tensor, expected: Tensor, bound: Tensor, is_right: Tensor) -> Deviation:
    ratio = ((value - expected).abs() / bound).nan_to_num(nan=math.inf, posinf=math.inf).masked_fill(is_right, 0)
    index = int(ratio.argmax())
    position = tuple(index // math.prod(ratio.shape[dim + 1 :]) % size for dim, size in enumerate(ratio.shape))
    worst, *numbers = torch.stack([each[position] for each in (ratio, value, expected, bound)]).tolist()
    return Deviation(worst, position, *numbers)
