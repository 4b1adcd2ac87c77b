"""Values in registers, with Triton's promotion and division. A signed integer that wraps is a fault."""

import operator

import numpy as np
import triton.language as tl

from simulator import dtypes
from simulator.faults import KernelFault


class AnyLayout:
    """Stands for every layout, and for whatever makes one: values do not depend on it."""

    def __call__(self, *args, **kwargs):
        return self

    def __getattr__(self, name):
        return self


LAYOUT = AnyLayout()


def _truncating_divide(left, right):
    if not (right.all() if isinstance(right, np.ndarray) else right):
        raise KernelFault("an integer is divided by zero")
    return abs(left) // abs(right) * (1 - 2 * ((left < 0) != (right < 0)))


def _remainder(left, right):
    return left - _truncating_divide(left, right) * right


def _operator(function, *, reflected=False, dtype=None):
    def method(self, other):
        if not isinstance(other, (Tensor, int, float)):
            return NotImplemented
        return combine(function, other, self, dtype) if reflected else combine(function, self, other, dtype)

    return method


def _both_ways(function):
    return _operator(function), _operator(function, reflected=True)


def _dimensions(arguments):
    return tuple(arguments[0]) if isinstance(arguments[0], (tuple, list)) else arguments


class Tensor:
    """`data` is an array; or for an integer scalar a Python int, which is faster and cannot overflow unseen."""

    layout = LAYOUT

    def __init__(self, data, dtype):
        self.data, self.dtype = data, dtype

    @property
    def shape(self):
        return getattr(self.data, "shape", ())

    @property
    def numel(self):
        return np.size(self.data)

    @property
    def type(self):
        return self

    @property
    def T(self):
        return self.permute(1, 0)

    def __repr__(self):
        return f"{self.dtype}({self.data})"

    def __bool__(self):
        if self.shape:
            raise KernelFault(f"a block of shape {self.shape} is used as a condition")
        return bool(self.data)

    def __index__(self):
        return operator.index(self.data)

    def __getitem__(self, axes):
        return Tensor(np.asarray(self.data)[axes], self.dtype)

    __add__, __radd__ = _both_ways(operator.add)
    __sub__, __rsub__ = _both_ways(operator.sub)
    __mul__, __rmul__ = _both_ways(operator.mul)
    __floordiv__, __rfloordiv__ = _both_ways(_truncating_divide)
    __mod__, __rmod__ = _both_ways(_remainder)
    __and__, __rand__ = _both_ways(operator.and_)
    __or__, __ror__ = _both_ways(operator.or_)
    __xor__, __rxor__ = _both_ways(operator.xor)
    __lshift__, __rlshift__ = _both_ways(operator.lshift)
    __rshift__, __rrshift__ = _both_ways(operator.rshift)
    __lt__ = _operator(operator.lt, dtype=tl.int1)
    __le__ = _operator(operator.le, dtype=tl.int1)
    __gt__ = _operator(operator.gt, dtype=tl.int1)
    __ge__ = _operator(operator.ge, dtype=tl.int1)
    __eq__ = _operator(operator.eq, dtype=tl.int1)
    __ne__ = _operator(operator.ne, dtype=tl.int1)

    def __truediv__(self, other):
        return combine(operator.truediv, self.to(tl.float32), other)

    def __rtruediv__(self, other):
        return combine(operator.truediv, other, self.to(tl.float32))

    def __neg__(self):
        return make(-self.data, self.dtype)

    def __invert__(self):
        return self ^ (1 if self.dtype is tl.int1 else -1)

    def to(self, dtype, fp_downcast_rounding=None, bitcast=False):
        assert fp_downcast_rounding in (None, "rtne"), "only rounding to nearest even is simulated"
        if dtype is self.dtype:
            return self
        if bitcast:
            return make(
                dtypes.decode(dtypes.encode(self.data, self.dtype).view(dtypes.storage_of(dtype)), dtype), dtype
            )
        if dtype is tl.int1:
            return self != 0
        if dtypes.is_float(dtype):
            return make(self.data, dtype)
        if dtypes.is_float(self.dtype) and not (abs(self.data) < np.float32(2**63)).all():
            raise KernelFault(f"{dtype} cannot hold {self}")
        return make(np.asarray(self.data).astype(np.int64) if self.shape else int(self.data), dtype)

    cast = to

    def reshape(self, *shape, can_reorder=False):
        return Tensor(np.reshape(self.data, _dimensions(shape)), self.dtype)

    def permute(self, *order):
        return Tensor(self.data.transpose(_dimensions(order)), self.dtype)

    def trans(self, *order):
        return self.permute(*order or (1, 0))

    def broadcast_to(self, *shape):
        return Tensor(np.broadcast_to(self.data, _dimensions(shape)), self.dtype)

    def expand_dims(self, axis):
        return Tensor(np.expand_dims(self.data, axis), self.dtype)

    def split(self):
        first, second = np.moveaxis(self.data, -1, 0)
        return make(first, self.dtype), make(second, self.dtype)


def make(data, dtype):
    """A tensor of exact results, rounded or range-checked as `dtype` demands."""
    limits = dtypes.LIMITS.get(dtype.name)
    if limits is None:
        return Tensor(dtypes.rounded(data, dtype), dtype)
    if not (isinstance(data, np.ndarray) and data.ndim):
        least = most = data = int(data)
    elif dtype is tl.int1:
        return Tensor(data.astype(bool, copy=False), dtype)
    elif dtype is tl.int64:
        return Tensor(data, dtype)
    else:
        least, most = data.min(), data.max()
    if least < limits[0] or most > limits[1]:
        if limits[0] < 0:
            raise KernelFault(f"{dtype} wraps around: it cannot hold {least if least < limits[0] else most}")
        data = data & limits[1]
    return Tensor(data, dtype)


def to_tensor(value):
    if isinstance(value, Tensor):
        return value
    if isinstance(value, float):
        return make(value, tl.float32)
    if isinstance(value, bool):
        return Tensor(int(value), tl.int1)
    return make(value, tl.int32 if -(2**31) <= value < 2**31 else tl.int64)


def _adapted(number, tensor):
    """A Python number takes the type of the tensor that it meets, unless it is of a higher kind."""
    if tensor.dtype is tl.int1 or (isinstance(number, float) and not dtypes.is_float(tensor.dtype)):
        return to_tensor(number)
    return make(number, tensor.dtype)


def unify(left, right):
    """Both as tensors of one type."""
    if not isinstance(right, Tensor):
        left = to_tensor(left)
        right = _adapted(right, left)
    elif not isinstance(left, Tensor):
        left = _adapted(left, right)
    if left.dtype is right.dtype:
        return left, right
    dtype = dtypes.promote(left.dtype, right.dtype)
    return left.to(dtype), right.to(dtype)


def combine(function, left, right, dtype=None):
    left, right = unify(left, right)
    return make(function(left.data, right.data), dtype or left.dtype)
