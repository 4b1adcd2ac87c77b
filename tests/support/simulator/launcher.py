"""Run one of the runtime's launches."""

import torch
import triton.language as tl

from simulator import dtypes, flags, global_memory
from simulator.faults import KernelFault
from simulator.regions import Region
from simulator.scheduler import Grid
from simulator.source import simulated
from simulator.tensors import make
from simulator.tma import describe
from tilewright.runtime.launch import (
    LOG,
    Buffer,
    Constant,
    EdgeRows,
    Factor,
    Integer,
    Pointer,
    Rows,
    TensorMap,
    Word,
    leaves,
    map_leaves,
)

_WRITABLE = (
    Buffer.OUT,
    Buffer.PREACT,
    Buffer.OUT_SCALE,
    Buffer.DOTS,
    Buffer.ARENA,
    Buffer.LOCAL_STATE,
    Buffer.REPORT,
    Buffer.SCRATCH,
)


def run_launch(launch, tensors, *, addresses=None, rows=0, factors=(1.0, 1.0), dependent=False, resident=None, seed=0):
    """`tensors` maps each `Buffer` in use to its tensor or list. `addresses` may point into those, at a batch."""
    regions = {each: Region(each.name.lower(), tensors.get(each), each in _WRITABLE) for each in Buffer}
    if LOG in tensors:
        regions[LOG] = Region("log", tensors[LOG], True)
    addresses = addresses or [0 if tensors.get(each) is None else tensors[each].data_ptr() for each in Buffer]
    _run(launch, regions, addresses, rows, factors, dependent, resident, seed)


def run_directly(launch, arguments, **order):
    """Run what `direct.describe` made of these arguments. It may write only the first."""
    given = [leaf for _, leaf in leaves(arguments) if type(leaf) is int or torch.is_tensor(leaf)]
    regions = {at: Region(f"tensor {at}", each, at == 0) for at, each in enumerate(given) if type(each) is not int}
    _run(launch, regions, [each if type(each) is int else each.data_ptr() for each in given], **order)


def _run(launch, regions, addresses, rows=0, factors=(1.0, 1.0), dependent=False, resident=None, seed=0):
    def fill(leaf):
        if isinstance(leaf, Pointer):
            region, address = regions[leaf.buffer], addresses[leaf.buffer] + leaf.offset
            if region.size:
                _check_hint(f"the address of {region.name}", address, leaf.alignment)
            return global_memory.Pointer(region, address - region.start, tl.pointer_type(dtypes.FROM_TORCH[leaf.dtype]))
        if isinstance(leaf, TensorMap):
            descriptor = describe(fill(leaf.base), [int(fill(size)) for size in leaf.shape], leaf.strides, leaf.block)
            descriptor.box_rows = leaf.edge.of_call(rows) if leaf.edge else leaf.block[-2]
            return descriptor
        if isinstance(leaf, EdgeRows):
            return make(leaf.of_call(rows), tl.int32)
        if isinstance(leaf, Integer):
            _check_hint("an integer argument", leaf.value, leaf.multiple_of)
            return make(leaf.value, tl.int64 if leaf.bits == 64 else tl.int32)
        if isinstance(leaf, Word):
            return make(addresses[leaf.index], tl.int64)
        if isinstance(leaf, Constant):
            return simulated(leaf.value) if hasattr(leaf.value, "fn") else leaf.value
        if isinstance(leaf, (Factor, float)):
            return make(factors[leaf.value] if isinstance(leaf, Factor) else leaf, tl.float32)
        return None if leaf is None else make(rows if isinstance(leaf, Rows) else leaf, tl.int32)

    if launch.ctas < 1 or launch.ctas % launch.cluster:
        raise KernelFault(f"a grid of {launch.ctas} CTAs is launched, in clusters of {launch.cluster}")
    grid = Grid(launch.ctas, resident, seed)
    arguments = map_leaves(fill, launch.arguments)
    grid.run(simulated(launch.kernel), arguments, launch.options["num_warps"], dependent, launch.cluster)
    flags.check_all_lowered(grid)


def _check_hint(what, value, divisor):
    if value % divisor:
        raise KernelFault(f"{what} is {value}, but the compiler was promised a multiple of {divisor}")
