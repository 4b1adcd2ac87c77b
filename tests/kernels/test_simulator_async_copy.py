"""The simulator itself, on a pipeline that cp.async feeds."""

import pytest
import torch

from tilewright.runtime.launch import Buffer, Constant, Launch, Pointer, TensorMap

pytest.importorskip("triton")
pytest.importorskip("greenlet")

from simulator import KernelFault, run_launch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, warpgroup_mma, warpgroup_mma_wait

from tilewright.runtime.triton_versions import tma_load

async_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared

SIDE = gl.constexpr(16)
STEPS = gl.constexpr(3)
ROWS = gl.constexpr(13)


@gluon.jit
def copy_rows(x, target, first, step, FAULT: gl.constexpr):
    rows = first + gl.arange(0, target.shape[0] // (1 + (FAULT == "wrong shape")), None)[:, None]
    pointers = x + rows * (STEPS * SIDE) + step * SIDE + gl.arange(0, SIDE, None)[None, :]
    async_load(target, pointers, mask=None if FAULT == "no mask" else rows < ROWS)


@gluon.jit
def produce(x, y, left, right, full, empty, FAULT: gl.constexpr):
    flat = left.reshape([SIDE, SIDE])
    for step in range(STEPS):
        mbarrier.wait(empty, step % 2 ^ 1)
        if step == 1:
            copy_rows(x, flat, 0, step, FAULT)
        else:
            copy_rows(x, flat.slice(0, 8), 0, step, FAULT)
            if FAULT == "tied too early":
                async_copy.mbarrier_arrive(full)
            copy_rows(x, flat.slice(8, 8), 8, step, FAULT)
        if FAULT not in ("never tied", "tied too early", "tied too late"):
            async_copy.mbarrier_arrive(full)
        if FAULT == "tied twice":
            async_copy.mbarrier_arrive(full)
        mbarrier.expect(full, y.block_type.nbytes)
        tma_load(y, [step * SIDE, 0], full, right)
        if FAULT == "tied too late":
            async_copy.mbarrier_arrive(full)


@gluon.jit
def consume(out, left, right, full, empty, FAULT: gl.constexpr):
    acc = gl.zeros([SIDE, SIDE], gl.float32, None)
    for step in range(STEPS):
        mbarrier.wait(full, step % 2, pred=FAULT != "no wait for the data" or step == 0)
        acc = warpgroup_mma(left.reshape([SIDE, SIDE]), right, acc, is_async=True)
        mbarrier.arrive(empty, pred=FAULT == "early release")
        acc = warpgroup_mma_wait(0, (acc,))
        mbarrier.arrive(empty, pred=FAULT != "early release")
    index = gl.arange(0, SIDE, None)
    gl.store(out + index[:, None] * SIDE + index[None, :], acc)


@gluon.jit
def product(x, y, out, FAULT: gl.constexpr):
    """x comes by cp.async and y by TMA, on one barrier."""
    left = gl.allocate_shared_memory(y.dtype, [1, 1, SIDE, SIDE], None)
    right = gl.allocate_shared_memory(y.dtype, [SIDE, SIDE], None)
    barriers = gl.allocate_shared_memory(gl.int64, [2, 1], mbarrier.MBarrierLayout())
    mbarrier.init(barriers.index(0), count=1)
    mbarrier.init(barriers.index(1), count=1)
    pipeline = (left, right, barriers.index(0), barriers.index(1), FAULT)
    gl.warp_specialize([(consume, (out, *pipeline)), (produce, (x, y, *pipeline))], [4], [40])


def run_product(fault, seed):
    x, y, out = torch.randint(-4, 5, (13, 48)).half(), torch.randint(-4, 5, (48, 16)).half(), torch.ones(16, 16)
    tensors = {Buffer.A: x, Buffer.B: y, Buffer.OUT: out}
    to_x, to_y, to_out = (Pointer(buffer, 0, tensor.dtype, 16) for buffer, tensor in tensors.items())
    arguments = (to_x, TensorMap(to_y, y.shape, y.stride(), (16, 16)), to_out, Constant(fault))
    run_launch(Launch(product, 1, arguments, {"num_warps": 4}), tensors, seed=seed)
    return x.float() @ y.float(), out


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("variation", [None, "tied twice"])
def test_copies_land_with_the_phase_and_fill_with_zeros(variation, seed):
    expected, out = run_product(variation, seed)
    assert torch.equal(out[:13], expected)
    assert not out[13:].any()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("fault", "report"),
    [
        ("never tied", "races with a cp.async"),
        ("tied too early", "races with a cp.async"),
        ("tied too late", "races with a cp.async|may have ended"),
        ("no wait for the data", "a WGMMA races with a cp.async|a cp.async races with a WGMMA"),
        ("early release", "a cp.async races with a WGMMA"),
        ("no mask", "a load outside a"),
        ("wrong shape", "is copied to a buffer of"),
    ],
)
def test_a_fault_in_the_copies_is_reported(fault, report, seed):
    with pytest.raises(KernelFault, match=report):
        run_product(fault, seed)
