"""Stand-ins for sums and scans."""

import numpy as np
import triton.language as tl

from simulator import dtypes
from simulator.faults import KernelFault
from simulator.tensors import Tensor, make


def _summand(value, dtype):
    """Triton sums narrow integers in 32 bits. It counts a boolean as unsigned."""
    if dtype is None and value.dtype.is_int() and value.dtype.primitive_bitwidth < 32:
        dtype = tl.int32 if value.dtype.is_int_signed() else tl.uint32
    return value if dtype is None else value.to(dtype)


def total(value, axis=None, keep_dims=False, dtype=None):
    value = _summand(value, dtype)
    return make(np.sum(value.data, axis, keepdims=keep_dims), value.dtype)


def cumsum(value, axis=0, reverse=False, dtype=None):
    value = _summand(value.to(tl.float32) if value.dtype is tl.bfloat16 else value, dtype)
    flipped = axis if reverse else ()
    return make(np.flip(np.cumsum(np.flip(value.data, flipped), axis), flipped), value.dtype)


def associative_scan(value, axis, combine_fn, reverse=False):
    """By doubling, so `combine_fn` is given blocks and cannot branch on them."""
    assert len(value.shape) == 1, "only scans of one vector are simulated"

    def combined(earlier, later):
        return combine_fn(Tensor(earlier, value.dtype), Tensor(later, value.dtype)).data

    order = slice(None, None, -1 if reverse else 1)
    items = value.data[order]
    scanned, reach = items.copy(), 1
    while reach < len(items):
        scanned[reach:] = combined(scanned[:-reach], scanned[reach:])
        reach *= 2
    exact = reach > 1 and not dtypes.is_float(value.dtype)
    if exact and (combined(scanned[:-1], items[1:]) != scanned[1:]).any():
        raise KernelFault(f"{combine_fn.__name__} is not associative, so the scan depends on the layout")
    return Tensor(scanned[order], value.dtype)
