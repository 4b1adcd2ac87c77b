"""The simulator itself: small kernels that are right, until a fault is planted in them."""

import pytest
import torch

from tilewright.runtime.launch import Buffer, Constant, Integer, Launch, Pointer, TensorMap

pytest.importorskip("triton")
pytest.importorskip("greenlet")

from simulator import Deadlock, KernelFault, run_launch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from tilewright.kernels.pdl import pdl_wait
from tilewright.runtime.triton_versions import tma_load, tma_store

SIDE = gl.constexpr(16)
STEPS = gl.constexpr(4)


def launch(kernel, tensors, *arguments, ctas=1, **options):
    run_launch(Launch(kernel, ctas, arguments, {"num_warps": 4}), tensors, **options)


def pointer(buffer, tensor, offset=0):
    return Pointer(buffer, offset, tensor.dtype, tensor.element_size())


def tensor_map(buffer, tensor):
    return TensorMap(pointer(buffer, tensor), tensor.shape, tensor.stride(), (SIDE.value, SIDE.value))


@gluon.jit
def produce(x, buffer, full, empty, FAULT: gl.constexpr):
    if FAULT != "no dependent-launch wait":
        pdl_wait()
    for step in range(STEPS):
        mbarrier.wait(empty, step % 2 if FAULT == "producer's phase" else step % 2 ^ 1)
        mbarrier.expect(full, x.block_type.nbytes + 16 * ((FAULT == "too many bytes") - (FAULT == "too few bytes")))
        if FAULT == "extra arrival":
            mbarrier.arrive(full)
        tma_load(x, [0, step * SIDE + (FAULT == "unaligned box")], full, buffer)


@gluon.jit
def consume(out, buffer, full, empty, FAULT: gl.constexpr):
    pdl_wait()
    acc = gl.zeros([SIDE, SIDE], gl.float32, None)
    for step in range(STEPS):
        mbarrier.wait(full, 0 if FAULT == "consumer's phase" else step % 2)
        acc = warpgroup_mma(buffer, buffer.permute((1, 0)), acc, is_async=True)
        mbarrier.arrive(empty, pred=FAULT == "early release")
        acc = warpgroup_mma_wait(1 if FAULT == "accumulator in flight" and step == STEPS - 1 else 0, (acc,))
        if FAULT == "unfenced load":
            buffer.load(None)
        mbarrier.arrive(empty, pred=FAULT != "early release")
    staged = gl.allocate_shared_memory(gl.float32, [SIDE, SIDE], None)
    if FAULT != "nothing staged":
        staged.store(acc)
    if FAULT != "no fence":
        fence_async_shared()
    tma_store(out, [0, 0], staged)
    if FAULT == "staging reused":
        staged.store(acc)
    if FAULT != "no store wait":
        tma.store_wait(0)


@gluon.jit
def gram_matrix(x, out, FAULT: gl.constexpr):
    """x @ x.T, through a pipeline of one slot."""
    buffer = gl.allocate_shared_memory(x.dtype, [SIDE, SIDE], None)
    barriers = gl.allocate_shared_memory(gl.int64, [2, 1], mbarrier.MBarrierLayout())
    full, empty = barriers.index(0), barriers.index(2 if FAULT == "slot out of range" else 1)
    mbarrier.init(full, count=1)
    if FAULT != "no init":
        mbarrier.init(empty, count=2 if FAULT == "arrival count" else 1)
    pipeline = (buffer, full, empty, FAULT)
    gl.warp_specialize([(consume, (out, *pipeline)), (produce, (x, *pipeline))], [1], [40])


def run_gram_matrix(fault, x=None, seed=0, width=12):
    x = torch.randint(-4, 5, (13, 56)).half() if x is None else x
    out = torch.zeros(13, 16)[:, :width]
    tensors = {Buffer.A: x, Buffer.OUT: out}
    maps = [tensor_map(*pair) for pair in tensors.items()]
    launch(gram_matrix, tensors, *maps, Constant(fault), dependent=True, seed=seed)
    return x, out


@pytest.mark.parametrize("seed", range(3))
def test_a_sound_pipeline_clips_and_fills_with_zeros(seed):
    x, out = run_gram_matrix(None, seed=seed)
    assert torch.equal(out, x.float() @ x.float().T[:, :12])
    assert not out._base[:, 12:].any()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("fault", "report"),
    [
        ("producer's phase", "hangs"),
        ("consumer's phase", "races with|hangs"),
        ("arrival count", "lacks 1 of 2 arrivals"),
        ("extra arrival", "one arrival too many"),
        ("too many bytes", "lacks 0 of 1 arrivals and 16 bytes"),
        ("too few bytes", "16 more bytes"),
        ("no init", "not initialised"),
        ("slot out of range", "index 2 is outside"),
        ("early release", "a TMA load races with a WGMMA"),
        ("accumulator in flight", "read while its WGMMA is in flight"),
        ("unfenced load", "a TMA load overwrites what threads loaded"),
        ("no fence", "no fence_async_shared"),
        ("staging reused", "a store races with a TMA store"),
        ("no store wait", "a TMA store in flight"),
        ("unaligned box", "off a 16-byte boundary"),
        ("no dependent-launch wait", "CTA 0, produce: a is accessed before the wait"),
    ],
)
def test_a_fault_in_the_pipeline_is_reported(fault, report, seed):
    with pytest.raises(KernelFault, match=report):
        run_gram_matrix(fault, seed=seed)


def test_a_deadlock_says_who_waits_where():
    with pytest.raises(Deadlock) as deadlock:
        run_gram_matrix("producer's phase")
    deadlock.match(r"CTA 0 waits for phase 0 of an mbarrier.* in gram_matrix:\d+ > consume:\d+")
    deadlock.match(r"CTA 0 waits for phase 0 of an mbarrier.* in produce:\d+")


def test_a_tma_store_cannot_clip_within_16_bytes():
    with pytest.raises(KernelFault, match="clips only to 16 bytes"):
        run_gram_matrix(None, width=13)


def test_shared_memory_starts_as_garbage():
    assert run_gram_matrix("nothing staged")[1].isnan().all()


@pytest.mark.parametrize(
    ("view", "rule"),
    [
        (lambda x: x[:, 1:57], "aligned base"),
        (lambda x: x.view(-1)[: 13 * 57].view(13, 57), "multiples of 16 bytes"),
        (lambda x: x[:, ::2], "last stride of 1"),
    ],
    ids=["base", "pitch", "stride"],
)
def test_a_descriptor_that_tma_refuses(view, rule):
    with pytest.raises(KernelFault, match=rule):
        run_gram_matrix(None, view(torch.zeros(13, 64).half()))


@gluon.jit
def chain(flags, counts, STEP: gl.constexpr, FAULT: gl.constexpr):
    """Each CTA counts one further than the CTA `STEP` before it."""
    cta = gl.program_id(0)
    count = 1
    if 0 <= cta - STEP < gl.num_programs(0):
        while gl.atomic_cas(flags + cta - STEP, 7, 7 if FAULT == "not lowered" else 0) != 7:
            pass
        count += gl.load(counts + cta - STEP)
    gl.store(counts + cta, count)
    if 0 <= cta + STEP < gl.num_programs(0) and FAULT != "not raised":
        gl.atomic_xchg(flags + cta, 7)


def run_chain(step=1, fault=None, **options):
    tensors = {Buffer.SCRATCH: torch.full((5,), -1), Buffer.OUT: torch.zeros(5, dtype=torch.int32)}
    pointers = [pointer(*pair) for pair in tensors.items()]
    launch(chain, tensors, *pointers, Constant(step), Constant(fault), ctas=5, **options)
    return tensors[Buffer.OUT].tolist()


@pytest.mark.parametrize("resident", [1, 2, None])
def test_waits_for_lower_ids_end(resident):
    assert run_chain(resident=resident) == [1, 2, 3, 4, 5]


def test_a_wait_for_a_higher_id_is_reported_even_if_it_ends():
    with pytest.raises(KernelFault, match="waits for a higher id"):
        run_chain(step=-1)


def test_a_wait_for_a_higher_id_hangs_when_that_is_not_resident():
    with pytest.raises(Deadlock, match="with 2 of 5 CTAs started"):
        run_chain(step=-1, resident=2)


@pytest.mark.parametrize(("fault", "report"), [("not lowered", "left raised"), ("not raised", "waits for the flag")])
def test_a_fault_in_the_flags_is_reported(fault, report):
    with pytest.raises(KernelFault, match=report):
        run_chain(fault=fault)


@gluon.jit
def copy(source, target, count, stride):
    gl.assume(count > 0)
    index = gl.arange(0, SIDE, None)
    gl.store(target + index * stride, gl.load(source + index, index < count), index < count)


@pytest.mark.parametrize(
    ("count", "stride", "target", "report"),
    [
        (9, 2, Buffer.OUT, "a load outside a, at byte 32"),
        (8, 4, Buffer.OUT, "a store outside out, at byte 64"),
        (8, 1, Buffer.OUT, "a store outside out, at byte 4"),
        (8, -2, Buffer.OUT, "a store outside out, at byte -8"),
        (8, 1, Buffer.A, "which is an input"),
        (1, 2**28, Buffer.OUT, "int32 wraps around"),
        (0, 2, Buffer.OUT, "assumption"),
        (Integer(6, multiple_of=4), 2, Buffer.OUT, "promised a multiple of 4"),
    ],
    ids=["past the end", "store past the end", "in a gap", "before the start", "input", "wrap", "assume", "hint"],
)
def test_a_stray_access_or_a_false_promise_is_reported(count, stride, target, report):
    tensors = {Buffer.A: torch.ones(8), Buffer.OUT: torch.zeros(64)[16:32:2]}
    with pytest.raises(KernelFault, match=report):
        launch(copy, tensors, pointer(Buffer.A, tensors[Buffer.A]), pointer(target, tensors[target]), count, stride)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_stores_round_to_nearest_even(dtype):
    ulp = torch.finfo(dtype).eps
    ties = [1 + ulp / 2, 1 + 3 * ulp / 2, -1 - ulp / 2, 2 - ulp / 2, 1 + ulp * 0.51]
    source = torch.tensor([*ties, 3.4e38, 1e-39, 1e-7, torch.inf, torch.nan])
    tensors = {Buffer.A: source, Buffer.OUT: torch.zeros(len(source), dtype=dtype)}
    launch(copy, tensors, *(pointer(*pair) for pair in tensors.items()), len(source), 1)
    torch.testing.assert_close(tensors[Buffer.OUT], source.to(dtype), rtol=0, atol=0, equal_nan=True)


@gluon.jit
def divide(out, dividend, divisor):
    gl.store(out, dividend // divisor)
    gl.store(out + 1, dividend % divisor)


@pytest.mark.parametrize(("operands", "expected"), [((7, 2), [3, 1]), ((-7, 2), [-3, -1]), ((7, -2), [-3, 1])])
def test_division_truncates_as_in_c(operands, expected):
    out = torch.zeros(2, dtype=torch.int32)
    launch(divide, {Buffer.OUT: out}, pointer(Buffer.OUT, out), *operands)
    assert out.tolist() == expected
