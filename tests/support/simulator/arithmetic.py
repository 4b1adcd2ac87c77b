"""Stand-ins for the operations that touch only registers."""

import builtins

import numpy as np
import triton.language as tl

from simulator import dtypes
from simulator.faults import KernelFault
from simulator.tensors import Tensor, combine, make, to_tensor, unify


def arange(start, end, layout=None):
    return make(np.arange(start, end), tl.int32)


def full(shape, value, dtype, layout=None):
    return make(np.full(shape, cast(value, dtype).data), dtype)


def zeros(shape, dtype, layout=None):
    return full(shape, 0, dtype)


def zeros_like(tensor):
    return zeros(tensor.shape, tensor.dtype)


def cast(value, dtype, **options):
    return to_tensor(value).to(dtype, **options)


def convert_layout(value, layout, assert_trivial=False):
    return value


def join(first, second):
    return combine(lambda *pair: np.stack(np.broadcast_arrays(*pair), -1), first, second)


def gather(values, index, axis):
    return make(np.take_along_axis(values.data, index.data, axis), values.dtype)


def where(condition, if_true, if_false):
    condition, (if_true, if_false) = to_tensor(condition), unify(if_true, if_false)
    if not (condition.shape or if_true.shape or if_false.shape):
        return if_true if condition.data else if_false
    return make(np.where(condition.data, if_true.data, if_false.data), if_true.dtype)


def minimum(left, right, propagate_nan=tl.PropagateNan.NONE):
    return combine(np.minimum if propagate_nan == tl.PropagateNan.ALL else np.fmin, left, right)


def maximum(left, right, propagate_nan=tl.PropagateNan.NONE):
    return combine(np.maximum if propagate_nan == tl.PropagateNan.ALL else np.fmax, left, right)


def clamp(value, least, most, propagate_nan=tl.PropagateNan.NONE):
    return minimum(maximum(value, least, propagate_nan), most, propagate_nan)


def cdiv(value, divisor):
    return (value + (divisor - 1)) // divisor


def umulhi(left, right):
    left, right = unify(left, right)
    product = np.asarray(left.data, object) * np.asarray(right.data, object) >> left.dtype.primitive_bitwidth
    return make(product.astype(np.int64) if np.ndim(product) else product, left.dtype)


def absolute(value):
    return make(abs(value.data), value.dtype)


def rounded_once(function):
    """An operation on floats that is computed in float64, so that its bits do not depend on NumPy's vector width."""

    def operation(*operands, **options):
        tensors = [to_tensor(operand) for operand in operands]
        if not dtypes.is_float(tensors[0].dtype):
            raise KernelFault(f"{function.__name__} takes floats, not {tensors[0].dtype}")
        return make(function(*(np.asarray(tensor.data, np.float64) for tensor in tensors)), tensors[0].dtype)

    return operation


def reduction(function):
    def operation(value, axis=None, keep_dims=False):
        return make(function(value.data, axis, keepdims=keep_dims), value.dtype)

    return operation


def dynamic_range(*bounds, **hints):
    """The counter is a tensor, and must be able to take the step that ends the loop."""
    dtype = tl.int32
    for bound in bounds:
        dtype = dtypes.promote(dtype, to_tensor(bound).dtype)
    counts = builtins.range(*bounds)
    for count in counts:
        yield Tensor(count, dtype)
        make(count + counts.step, dtype)


def assume(condition):
    if not np.all(to_tensor(condition).data):
        raise KernelFault("an assumption that the compiler was given is false")


def static_assert(condition, message=""):
    if not condition:
        raise KernelFault(f"a static assertion fails: {message}")


def multiple_of(value, divisor):
    """For a block, the hint is about the starts of its contiguous runs, which only the compiler knows."""
    if isinstance(value, Tensor) and not value.shape:
        assume(value % divisor == 0)
    return value
