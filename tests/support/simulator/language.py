"""The stand-in for each name in Triton and Gluon.

The two languages, and their `mbarrier` and `tma` modules, agree wherever they share a name, so one table serves all.
Only `async_copy` has its own, as it gives other meanings to the names in `tma`.
"""

import itertools
import types

import numpy as np
import triton.language as tl

from simulator import (
    arithmetic,
    async_copy,
    clusters,
    flags,
    global_memory,
    mbarrier,
    peers,
    scans,
    scheduler,
    shared_memory,
    tensor_cores,
    tma,
)
from simulator.scheduler import current
from simulator.tensors import LAYOUT, Tensor, to_tensor

_TICKS = itertools.count(step=1000)
_WITHOUT_EFFECT = ("prefetch", "launch_dependents", "bar.warp.sync")


def program_id(axis):
    return Tensor(current().cta.index if axis == 0 else 0, tl.int32)


def num_programs(axis):
    return Tensor(current().cta.grid.ctas if axis == 0 else 1, tl.int32)


def num_warps():
    return current().warps


def barrier():
    """A partition acts as one thread, so there is nobody to wait for."""


def inline_asm_elementwise(asm, constraints, args, dtype, is_pure, pack):
    for instruction, stand_in in (peers.INSTRUCTIONS | clusters.INSTRUCTIONS).items():
        if instruction in asm:
            return stand_in(*args)
    if "cvt.rn.satfinite" in asm:
        return args[0].to(tl.float8e4nv if "e4m3" in asm else tl.float8e5).to(dtype, bitcast=True)
    if "cvt.rn.bf16x2" in asm:
        return args[0].to(tl.bfloat16).to(dtype)
    if "%smid" in asm:
        return program_id(0)
    if "%globaltimer" in asm:
        return Tensor(next(_TICKS), dtype)
    for instruction in asm.split("//")[0].split(";"):
        if instruction.strip() == "griddepcontrol.wait":
            current().awaited = True
        elif instruction.strip() and not any(name in instruction for name in _WITHOUT_EFFECT):
            raise NotImplementedError(f"the simulator has no stand-in for the PTX {instruction!r}")
    return Tensor(global_memory.garbage(np.broadcast_shapes(*(arg.shape for arg in args)), dtype), dtype)


def _named(source, names):
    return {name: getattr(source, name) for name in names.split()}


def _unchanged(value, *hints):
    return value


STAND_INS = {
    **_named(arithmetic, "arange full zeros zeros_like cast convert_layout join where minimum maximum clamp cdiv"),
    **_named(arithmetic, "assume static_assert multiple_of umulhi gather"),
    **_named(Tensor, "reshape permute trans broadcast_to expand_dims split"),
    **_named(scans, "cumsum associative_scan"),
    **_named(flags, "load atomic_xchg atomic_cas atomic_add"),
    **_named(shared_memory, "allocate_shared_memory fence_async_shared"),
    **_named(mbarrier, "invalidate wait"),
    **_named(clusters, "init arrive expect async_load"),
    **_named(tma, "async_store store_wait"),
    **_named(tensor_cores, "dot mma_v2 warpgroup_mma warpgroup_mma_init warpgroup_mma_wait"),
    **{
        name: arithmetic.rounded_once(getattr(np, name))
        for name in ("exp", "exp2", "log", "log2", "sqrt", "floor", "ceil")
    },
    **{name: arithmetic.reduction(getattr(np, name)) for name in ("min", "max")},
    **dict.fromkeys(("barrier", "thread_barrier", "debug_barrier"), barrier),
    **dict.fromkeys(("constexpr", "max_contiguous", "max_constancy"), _unchanged),
    **dict.fromkeys(("div_rn", "fdiv", "fast_dividef"), arithmetic.rounded_once(np.divide)),
    "abs": arithmetic.absolute,
    "async_copy_global_to_shared": clusters.async_load,
    "async_copy_shared_to_global": tma.async_store,
    "fma": arithmetic.rounded_once(lambda x, y, z: x * y + z),
    "inline_asm_elementwise": inline_asm_elementwise,
    "num_programs": num_programs,
    "num_warps": num_warps,
    "pointer_type": tl.pointer_type,
    "program_id": program_id,
    "PropagateNan": tl.PropagateNan,
    "range": arithmetic.dynamic_range,
    "sqrt_rn": arithmetic.rounded_once(np.sqrt),
    "static_range": range,
    "store": global_memory.store,
    "sum": scans.total,
    "to_tensor": to_tensor,
    "warp_specialize": scheduler.warp_specialize,
}
_ASYNC_COPY = {**_named(async_copy, "async_load mbarrier_arrive"), "async_copy_global_to_shared": async_copy.async_load}


def stand_in(name, original):
    if isinstance(original, types.ModuleType):
        return Module(original)
    if isinstance(original, tl.dtype):
        return original
    if name.endswith("Layout"):
        return LAYOUT
    table = _ASYNC_COPY if getattr(original, "__module__", "").endswith(".async_copy") else STAND_INS
    if name not in table:
        raise NotImplementedError(f"the simulator has no stand-in for {name}; add one to its language.py")
    return table[name]


class Module:
    """It has only the names that the installed release's own module has."""

    def __init__(self, original):
        self._original = original

    def __getattr__(self, name):
        setattr(self, name, stand_in(name, getattr(self._original, name)))
        return getattr(self, name)
