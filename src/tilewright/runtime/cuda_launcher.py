"""Launch through the CUDA driver, with a parameter block that is built once and patched on each call.

This takes a fraction of the time of Triton's launcher, but it leans on Triton's private parameter layout. So the
layout is checked against the kernel's PTX, and `bind` declines on any doubt.
"""

from __future__ import annotations

import ctypes
import functools
import re
from collections.abc import Sequence
from typing import Any

import torch
from cuda.bindings import driver

from tilewright.runtime.driver import check, ensure_context, launch_config
from tilewright.runtime.launch import (
    Constant,
    EdgeRows,
    Factor,
    Integer,
    Launch,
    Pointer,
    Rows,
    TensorMap,
    Word,
    leaves,
)
from tilewright.spec.problem import EIGHT_BIT_DTYPES, round_up

_TENSOR_MAP_BYTES = 128
_HIDDEN_POINTERS = 2  # Triton appends its own two scratch buffers, which our kernels do not use
_NO_INTERLEAVE = int(driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE)
_L2_FETCHES_128 = int(driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B)
_L2_FETCHES_256 = int(driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B)
_FILL_WITH_ZEROS = int(driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE)
_ELEMENTS = {
    torch.bfloat16: int(driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_BFLOAT16),
    torch.float16: int(driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_FLOAT16),
    torch.float32: int(driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_FLOAT32),
    torch.int32: int(driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_INT32),
    **dict.fromkeys((*EIGHT_BIT_DTYPES, torch.uint8), int(driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8)),
}


def bind(launch: Launch, compiled: Any, index: int, dependent: bool) -> CudaLaunch | None:
    parameters = parameters_of(launch)
    if [_size_of(parameter) for parameter in parameters] != _declared_sizes(compiled):
        return None
    ensure_context(index)
    threads, shared_bytes = 32 * compiled.metadata.num_warps, compiled.metadata.shared
    config = launch_config(launch.ctas, threads, shared_bytes, launch.cluster, dependent and not launch.in_order)
    return CudaLaunch(compiled, parameters, _load(compiled, index), config)


def parameters_of(launch: Launch) -> list[Any]:
    """The run-time arguments as Triton lays them out. A descriptor is followed by its shape and its strides."""
    parameters: list[Any] = []
    for _, leaf in leaves(launch.arguments):
        if isinstance(leaf, TensorMap):
            parameters += [leaf, *leaf.shape, *(Integer(stride, 64) for stride in leaf.strides)]
        elif leaf is not None and not isinstance(leaf, Constant):
            parameters.append(leaf)
    return parameters + [Integer(0, 64)] * _HIDDEN_POINTERS


def _size_of(parameter: Any) -> int:
    if isinstance(parameter, TensorMap):
        return _TENSOR_MAP_BYTES
    if isinstance(parameter, Integer):
        return parameter.bits // 8
    return 8 if isinstance(parameter, (Pointer, Word)) else 4


@functools.cache
def _declared_sizes(compiled: Any) -> list[int] | None:
    """The size of each parameter in the PTX. None if Triton kept none, or a plain launch will not do."""
    metadata = compiled.metadata
    entry = re.search(r"\.entry\s+\w+\s*\((.*?)\)", compiled.asm.get("ptx", ""), re.DOTALL)
    if not entry or metadata.global_scratch_size or metadata.profile_scratch_size or metadata.num_ctas != 1:
        return None
    declared = re.findall(r"\.param[^,]*?\.[busf](\d+)\b[^,\[]*(?:\[(\d+)\])?", entry[1])
    return [int(bits) // 8 * int(count or 1) for bits, count in declared]


@functools.cache
def _load(compiled: Any, index: int) -> Any:
    """The kernel on device `index`, which is current."""
    module = check(driver.cuModuleLoadData(compiled.asm["cubin"]))
    function = check(driver.cuModuleGetFunction(module, compiled.metadata.name.encode()))
    limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    check(driver.cuFuncSetAttribute(function, limit, compiled.metadata.shared))
    return function


@functools.cache
def _encode_tiled() -> Any:
    """The driver's own entry point. The binding allocates each result, and not on the 64 bytes that CUDA asks for."""
    status, address, _ = driver.cuGetProcAddress(b"cuTensorMapEncodeTiled", 12000, 0)
    check((status,))
    pointer, number = ctypes.c_void_p, ctypes.c_int
    return ctypes.CFUNCTYPE(number, pointer, number, number, *[pointer] * 5, *[number] * 4)(int(address))


class _LiveTensorMap:
    """An encoded descriptor, at `self.at`, that follows each call's address and rows."""

    def __init__(self, description: TensorMap, compiled_as: dict[str, Any]) -> None:
        base, shape, rank = description.base, description.shape[::-1], len(description.shape)
        self._memory = ctypes.create_string_buffer(2 * _TENSOR_MAP_BYTES)
        self.at = round_up(ctypes.addressof(self._memory), _TENSOR_MAP_BYTES)
        self._encoded = driver.CUtensorMap(_ptr=self.at)
        self._buffer, self._offset = int(base.buffer), base.offset
        self._element = _ELEMENTS[base.dtype]
        self._shape = (ctypes.c_uint64 * rank)(*shape)
        self._rows_at = [axis for axis, size in enumerate(shape) if isinstance(size, Rows)]
        self._box = (ctypes.c_uint32 * rank)(*compiled_as["block_size"][::-1])
        self._edge = description.edge
        self._geometry = (
            (ctypes.c_uint64 * rank)(*(stride * base.dtype.itemsize for stride in description.strides[-2::-1])),
            self._box,
            (ctypes.c_uint32 * rank)(*[1] * rank),
            _NO_INTERLEAVE,
            compiled_as["swizzle"],
            # DRAM prefers the longer runs, and a promoting kernel cannot take longer steps.
            _L2_FETCHES_256 if base.dtype.itemsize == 1 else _L2_FETCHES_128,
            _FILL_WITH_ZEROS,
        )
        self._address = self._rows = 0

    def update(self, addresses: Sequence[int], rows: int) -> None:
        if self._edge and self._address and not self._edge.of_call(rows):
            return
        address = addresses[self._buffer] + self._offset
        if not self._address or (rows != self._rows and self._rows_at):
            if self._edge:
                self._box[1] = self._edge.of_call(rows) or self._edge.block
            for axis in self._rows_at:
                self._shape[axis] = rows
            if status := _encode_tiled()(
                self.at, self._element, len(self._shape), address, self._shape, *self._geometry
            ):
                check((driver.CUresult(status),))
        elif address != self._address:
            check(driver.cuTensorMapReplaceAddress(self._encoded, address))
        self._address, self._rows = address, rows


class CudaLaunch:
    """One thread's launcher. The driver copies the parameters during the launch, so they can be patched after it."""

    def __init__(self, compiled: Any, parameters: list[Any], function: Any, config: Any) -> None:
        count = len(parameters)
        # Each parameter gets 8 bytes; a narrower one is read from their start.
        self._values = (ctypes.c_int64 * count)()
        self._floats = (ctypes.c_float * (2 * count)).from_buffer(self._values)
        start = ctypes.addressof(self._values)
        self._table = (ctypes.c_uint64 * count)(*range(start, start + 8 * count, 8))
        self._table_address = ctypes.addressof(self._table)
        self._pointers: list[tuple[int, int, int]] = []
        self._maps: list[_LiveTensorMap] = []
        self._factors: list[tuple[int, int]] = []
        self._rows_at: list[int] = []
        self._edges: list[tuple[int, EdgeRows]] = []
        descriptors = iter(getattr(compiled.metadata, "tensordesc_meta", None) or ())
        for at, parameter in enumerate(parameters):
            if isinstance(parameter, Rows):
                self._rows_at.append(at)
            elif isinstance(parameter, EdgeRows):
                self._edges.append((at, parameter))
            elif isinstance(parameter, int):
                self._values[at] = parameter
            elif isinstance(parameter, Integer):
                self._values[at] = parameter.value
            elif isinstance(parameter, Pointer):
                self._pointers.append((at, int(parameter.buffer), parameter.offset))
            elif isinstance(parameter, Word):
                self._pointers.append((at, parameter.index, 0))
            elif isinstance(parameter, TensorMap):
                self._maps.append(_LiveTensorMap(parameter, next(descriptors)))
                self._table[at] = self._maps[-1].at
            elif isinstance(parameter, Factor):
                self._factors.append((2 * at, parameter.value))
            else:
                self._floats[2 * at] = parameter
        self._function = function
        self._config = config
        self._stream = -1

    def __call__(self, addresses: Sequence[int], rows: int, factors: tuple[float, float], stream: int) -> None:
        values = self._values
        for at, buffer, offset in self._pointers:
            values[at] = addresses[buffer] + offset
        for at in self._rows_at:
            values[at] = rows
        for at, edge in self._edges:
            values[at] = edge.of_call(rows)
        for at, factor in self._factors:
            self._floats[at] = factors[factor]
        for tensor_map in self._maps:
            tensor_map.update(addresses, rows)
        if stream != self._stream:
            self._config.hStream = self._stream = stream
        check(driver.cuLaunchKernelEx(self._config, self._function, self._table_address, 0))
