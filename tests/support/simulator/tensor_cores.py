"""Stand-ins for the matrix instructions.

Each adds one instruction's worth of K at a time, exactly, and rounds to fp32; an FP8 sum is cut to 14 bits. So,
as on a GPU, an element's bits depend on the order of K and not on the shape of the tile. Inside `truncating`,
16-bit sums lose what Hopper's lose, which is slower.
"""

import contextlib
from unittest import mock

import numpy as np
import triton.language as tl

from simulator.faults import KernelFault
from simulator.scheduler import current
from simulator.shared_memory import Buffer, Transfer
from simulator.tensors import Tensor, make

_INSTRUCTION_BITS = 256
_TF32_MASK = np.uint32(0xFFFFE000)
_FP8_SUM_MASK = np.uint32(0xFFFFFC00)


def _add_products(left, right, total):
    return (left @ right + total).astype(np.float32)


def _add_truncated(left, right, total):
    """Each term is cut 25 bits below the largest one's exponent, and the sum is cut to fp32."""
    terms = np.concatenate((left.T[:, :, None] * right[:, None, :], total[None]))
    exponents = np.concatenate((_exponent(left.T)[:, :, None] + _exponent(right)[:, None, :], _exponent(total)[None]))
    unit = np.exp2(np.maximum(exponents.max(0), -200) - 25)
    exact = np.trunc(terms / unit).sum(0) * unit
    unit = np.exp2(np.maximum(_exponent(exact) - 23, -149))
    return (np.trunc(exact / unit) * unit).astype(np.float32)


def _exponent(values):
    return np.where(values == 0, -1000.0, np.frexp(values)[1] - 1.0)


@contextlib.contextmanager
def truncating():
    with mock.patch(f"{__name__}._add_products", _add_truncated):
        yield


def _multiply_add(a, b, total, tf32):
    (rows, depth), cols = a.shape, b.shape[1]
    is_fp8 = a.dtype.is_fp8() and b.dtype.is_fp8()
    if (a.dtype != b.dtype and not is_fp8) or b.shape[0] != depth or total.shape != (rows, cols):
        raise KernelFault(f"{a.dtype}{a.shape} @ {b.dtype}{b.shape} does not make {total.shape}")
    left, right = a.data, b.data
    if a.dtype is tl.int8:
        return make(total + left @ right, tl.int32).data
    if tf32 and a.dtype is tl.float32:
        left, right = ((operand.view(np.uint32) & _TF32_MASK).view(np.float32) for operand in (left, right))
    left, right = left.astype(np.float64), right.astype(np.float64)
    run = _INSTRUCTION_BITS // a.dtype.primitive_bitwidth
    for k in range(0, depth, run):
        total = _add_products(left[:, k : k + run], right[k : k + run], total)
        if is_fp8:
            total = (total.view(np.uint32) & _FP8_SUM_MASK).view(np.float32)
    return total


def dot(a, b, acc=None, input_precision="tf32", out_dtype=tl.float32):
    total = np.zeros((a.shape[0], b.shape[1]), np.float32) if acc is None else acc.data
    return Tensor(_multiply_add(a, b, total, input_precision == "tf32"), out_dtype)


def mma_v2(a, b, acc):
    """Each warp has a product of its own."""
    matrices = zip(a.data, b.data, acc.data, strict=True)
    sums = [
        _multiply_add(Tensor(left, a.dtype), Tensor(right, b.dtype), total, False) for left, right, total in matrices
    ]
    return Tensor(np.stack(sums), acc.dtype)


class Product(Tensor):
    """The accumulator of a WGMMA. While that is in flight, only another WGMMA may use it."""

    def __init__(self, total, reads, dtype):
        self.total, self.reads, self.dtype = total, reads, dtype
        self.in_flight = True

    @property
    def shape(self):
        return self.total.shape

    @property
    def data(self):
        if self.in_flight:
            raise KernelFault("an accumulator is read while its WGMMA is in flight")
        return self.total


def warpgroup_mma(a, b, acc, *, use_acc=True, precision=None, max_num_imprecise_acc=None, is_async=False):
    reads = [Transfer("a WGMMA", operand, writes=False) for operand in (a, b) if isinstance(operand, Buffer)]
    if a.dtype.primitive_bitwidth != 16 and not (a.data.strides[1] == b.data.strides[0] == a.data.itemsize):
        raise KernelFault(f"a WGMMA cannot transpose {a.dtype.primitive_bitwidth}-bit operands")
    total = acc.total if isinstance(acc, Product) else acc.data
    product = Product(_multiply_add(a, b, total if use_acc else np.zeros_like(total), tf32=True), reads, acc.dtype)
    # The values in registers came from loads, which must have ended for it to end.
    product.loads = [] if isinstance(a, Buffer) else [*current().cta.unfenced_loads.get(current(), ())]
    current().products.append(product)
    return product if is_async else warpgroup_mma_wait(0, (product,))


def warpgroup_mma_init(value):
    return value


def warpgroup_mma_wait(num_outstanding=0, deps=()):
    products = current().products
    while len(products) > num_outstanding:
        product = products.pop(0)
        product.in_flight = False
        for read in product.reads:
            read.end()
        for load in product.loads:
            current().cta.unfenced_loads.get(current(), {}).pop(load, None)
    return deps[0] if len(deps) == 1 else tuple(deps)
