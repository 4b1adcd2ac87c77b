"""Launch through Triton: its own launcher on a GPU, or its interpreter on the CPU."""

from __future__ import annotations

import copy
import ctypes
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from tilewright.runtime import triton_versions
from tilewright.runtime.compiler import Address
from tilewright.runtime.launch import (
    BoundLaunch,
    Constant,
    EdgeRows,
    Factor,
    Integer,
    Launch,
    Pointer,
    Rows,
    TensorMap,
    Word,
    map_leaves,
)

_interpreter_lock = threading.Lock()  # it patches triton.language while it runs


def bind(launch: Launch, compiled: Any, index: int) -> BoundLaunch:
    run = _on_device(compiled, index)[launch.ctas, 1, 1]

    def call(addresses: Sequence[int], rows: int, factors: tuple[float, float], stream: int) -> None:
        run(*_arguments(launch, addresses, rows, factors, Address), stream=stream)

    return call


def bind_interpreted(launch: Launch) -> BoundLaunch:
    def call(addresses: Sequence[int], rows: int, factors: tuple[float, float], stream: int) -> None:
        with _interpreter_lock, np.errstate(all="ignore"):  # a GPU overflows in silence too
            launch.kernel[(launch.ctas,)](*_arguments(launch, addresses, rows, factors, _host_tensor))

    return call


@functools.cache
def _on_device(compiled: Any, index: int) -> Any:
    """Triton loads a kernel on the device that is current at its first launch, so each device needs a copy."""
    return copy.copy(compiled)


def _host_tensor(address: int, dtype: torch.dtype) -> torch.Tensor:
    if not address:  # scratch that this call does not need
        return torch.empty(1, dtype=dtype, device="cpu")
    # The interpreter keeps one storage for each address, so it must be long enough for any dtype.
    return torch.frombuffer((ctypes.c_byte * 8).from_address(address), dtype=dtype)


def _arguments(
    launch: Launch,
    addresses: Sequence[int],
    rows: int,
    factors: tuple[float, float],
    tensor_at: Callable[[int, torch.dtype], Any],
) -> tuple[Any, ...]:
    gluon = triton_versions.is_gluon(launch.kernel)

    def fill(leaf: Any) -> Any:
        if isinstance(leaf, Pointer):
            return tensor_at(addresses[leaf.buffer] + leaf.offset, leaf.dtype)
        if isinstance(leaf, TensorMap):
            shape = [fill(size) for size in leaf.shape]
            return triton_versions.descriptor(gluon, fill(leaf.base), shape, [*leaf.strides], [*leaf.block])
        if isinstance(leaf, (Constant, Integer)):
            return leaf.value
        if isinstance(leaf, Word):
            return addresses[leaf.index]
        if isinstance(leaf, Factor):
            return float(factors[leaf.value])
        return 0 if isinstance(leaf, EdgeRows) else rows if isinstance(leaf, Rows) else leaf

    return map_leaves(fill, launch.arguments)
