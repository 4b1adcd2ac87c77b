"""Compile each variant of a kernel once. This needs no GPU."""

from __future__ import annotations

import contextlib
import functools
import threading
from dataclasses import dataclass, field
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget

from tilewright.runtime import ptx_edits, ptx_roles, triton_versions
from tilewright.runtime.launch import Constant, Factor, Integer, Launch, Pointer, TensorMap, Word, leaves, map_leaves
from tilewright.spec.problem import Device


@dataclass(frozen=True)
class Variant:
    """All that a compiled kernel depends on."""

    kernel: Any = field(compare=False)  # hashing it would parse its source
    name: str
    target: GPUTarget
    types: tuple[Any, ...]
    constants: tuple[tuple[tuple[int, ...], Any], ...]
    divisors: tuple[tuple[tuple[int, ...], int], ...]
    options: tuple[tuple[str, Any], ...]


@dataclass(frozen=True)
class Address:
    """A stand-in for a tensor, with as much as Triton asks of one."""

    address: int
    dtype: torch.dtype

    def data_ptr(self) -> int:
        return self.address


_compiled: dict[Variant, Any] = {}
_turns: dict[Variant, threading.Lock] = {}
"""Whoever holds a variant's is compiling it."""
_python_lock = threading.Lock()


def compiled_count() -> int:
    """How many kernel variants this process has compiled, or read from Triton's cache."""
    return len(_compiled)


def variant_of(launch: Launch, device: Device) -> Variant:
    constants, divisors = [], []
    for path, leaf in leaves(launch.arguments):
        if leaf is None or isinstance(leaf, Constant):
            constants.append((path, leaf and leaf.value))
        elif isinstance(leaf, Pointer):
            divisors.append((path, leaf.alignment))
        elif isinstance(leaf, Integer) and leaf.multiple_of > 1:
            divisors.append((path, leaf.multiple_of))
    types = map_leaves(functools.partial(_type_of, triton_versions.is_gluon(launch.kernel)), launch.arguments)
    name, options = f"{launch.kernel.fn.__module__}.{launch.kernel.__name__}", tuple(launch.options.items())
    return Variant(launch.kernel, name, _target(device), types, tuple(constants), tuple(divisors), options)


def compile_variant(variant: Variant, only_from_cache: bool = False) -> Any:
    if variant not in _compiled:
        with _turns.setdefault(variant, threading.Lock()):
            if variant not in _compiled:
                _compiled[variant] = _compile(variant, only_from_cache)
    return _compiled[variant]


def is_loaded(variant: Variant) -> bool:
    return variant in _compiled


def is_compiled(variant: Variant) -> bool:
    """Whether this process has the variant, or Triton's cache on disk does."""
    with contextlib.suppress(triton_versions.NotCached):
        compile_variant(variant, only_from_cache=True)
    return variant in _compiled


def begin_compiling(variant: Variant) -> None:
    """Compile it on a thread of its own. If that fails, `compile_variant` tries again, and raises the reason."""

    def compile_quietly() -> None:
        with contextlib.suppress(Exception):
            compile_variant(variant)

    threading.Thread(target=compile_quietly, name="tilewright compiler").start()


def _compile(variant: Variant, only_from_cache: bool) -> Any:
    signature = dict(zip(variant.kernel.arg_names, variant.types, strict=True))
    hints = {path: [["tt.divisibility", divisor]] for path, divisor in variant.divisors}
    with _python_lock:
        triton_versions.hash_the_compiler()
        source = triton_versions.kernel_source(variant.kernel, signature, dict(variant.constants), hints)
        editing = triton_versions.editing_ptx(source, ptx_edits.edited, ptx_roles.with_direct_roles)
    if only_from_cache:
        triton_versions.forbid_compiling(source)
    triton_versions.take_turns_in_python(source, _python_lock)
    # Without contraction, an element's bits do not depend on which kernel finished it.
    options = {"enable_fp_fusion": False, **dict(variant.options)}
    with editing:
        return triton.compile(source, target=variant.target, options=options)


def _target(device: Device) -> GPUTarget:
    backend, arch = ("cuda", device.capability) if device.capability else ("hip", device.arch)
    return GPUTarget(backend, arch, device.warp_size)


def _type_of(gluon: bool, leaf: Any) -> str:
    if leaf is None or isinstance(leaf, Constant):
        return "constexpr"
    if isinstance(leaf, Pointer):
        return _pointer_type(leaf.dtype)
    if isinstance(leaf, TensorMap):
        return _descriptor_type(gluon, leaf.base.dtype, leaf.block)
    if isinstance(leaf, Integer):
        return f"i{leaf.bits}"
    if isinstance(leaf, Word):
        return "i64"
    return "fp32" if isinstance(leaf, (float, Factor)) else "i32"


@functools.cache
def _pointer_type(dtype: torch.dtype) -> str:
    return triton_versions.type_name(torch.empty(0, dtype=dtype, device="cpu"))


@functools.cache
def _descriptor_type(gluon: bool, dtype: torch.dtype, block: tuple[int, ...]) -> str:
    strides = [16] * (len(block) - 1) + [1]
    example = triton_versions.descriptor(gluon, Address(0, dtype), list(block), strides, list(block))
    return triton_versions.type_name(example)
