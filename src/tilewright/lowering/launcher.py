"""Launch the small kernels that stride over their units, and describe their arguments."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

from torch import Tensor

from tilewright.kernels.passes.arguments import ActivationConfig, BlockConfig, Gating, Strided
from tilewright.runtime import direct
from tilewright.runtime.launch import Constant, Integer
from tilewright.spec.problem import Device, Gated

CTAS_PER_SM = 32
"""With no budget: more than are resident, so that the hardware evens out the load."""

_VECTOR = 8  # the most elements in an access of 16 bytes
_ABSENT = Strided(None, None, None)


class BlockShape(NamedTuple):
    """A CTA's block, and its threads. Under a budget an SM has one CTA, so a block is all that it has in flight."""

    rows: int
    cols: int
    threads: int
    registers: int | None = None
    """A thread's limit, on NVIDIA cards. With none, ptxas may take so many that an SM holds only one CTA."""

    def fitted(self, width: int, matrix: Tensor) -> BlockShape:
        """Halved where elements are wide or do not fill vectors, as a thread then needs more registers."""
        if fills_vectors(width, matrix):
            return self
        return BlockShape(self.rows // 2, self.cols, self.threads // 2)


class Launcher(NamedTuple):
    device: Device
    sms: int

    def launch(
        self,
        kernel: Any,
        units: int,
        shape: BlockShape,
        arguments: tuple[Any, ...],
        config: Any = BlockConfig,
        *fields: Any,
    ) -> None:
        """`fields` are those of `config` beyond a `BlockConfig`'s."""
        if not units:
            return
        unlimited, may_start_early = self.sms == self.device.sms, self.device.has_dependent_launch
        # A launch is bound for each size of grid, so there are few sizes. A CTA with no unit ends at once.
        ctas = min(next_power_of_two(units), self.sms * CTAS_PER_SM if unlimited else self.sms)
        constant = _constant(config, shape.rows, shape.cols, may_start_early, *fields)
        options = {"maxnreg": shape.registers} if shape.registers and self.device.capability else {}
        direct.launch(kernel, ctas, shape.threads, (*arguments, constant), may_start_early and unlimited, **options)


def fills_vectors(width: int, matrix: Tensor) -> bool:
    """Whether its rows are whole vectors of 16-bit elements."""
    return matrix.dtype.itemsize == 2 and width % _VECTOR == 0


def next_power_of_two(value: int) -> int:
    return 1 << max(value - 1, 0).bit_length()


@functools.lru_cache(maxsize=1024)
def hinted(elements: int, bits: int = 32, vector: int = _VECTOR) -> Integer:
    """The compiler widens an access only as far as it knows that widths and pitches divide."""
    return Integer(elements, bits, math.gcd(elements, vector))


def vectors(matrix: Tensor | None) -> Strided:
    """A matrix whose rows are read in vectors, if they are contiguous."""
    if matrix is None:
        return _ABSENT
    row_stride, col_stride = matrix.stride()
    if col_stride == 1:
        return Strided(matrix, hinted(row_stride, 64), None)
    return Strided(matrix, row_stride, col_stride)


def scalars(matrix: Tensor | None) -> Strided:
    """A matrix that is read by the element, so that one kernel serves all its layouts."""
    return _ABSENT if matrix is None else Strided(matrix, *matrix.stride())


def activation_arguments(activation: str | Gated | None) -> tuple[Any, ...]:
    """A kernel's last argument, then its config and the fields of that."""
    if not isinstance(activation, Gated):
        return Gating(None, None, None), ActivationConfig, activation, False, False
    gating = Gating(
        None if activation.limit is None else float(activation.limit),
        None if activation.gate_scale == 1 else float(activation.gate_scale),
        float(activation.up_offset) or None,
    )
    return gating, ActivationConfig, activation.activation, True, activation.interleaved


@functools.cache
def _constant(config: Any, *fields: Any) -> Constant:
    return Constant(config(*fields))
