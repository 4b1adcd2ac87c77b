"""Sizes that only a GPU can run: real layers, every budget, and operands past 2**31 elements."""

import pytest
import torch
from targets import FP32, short_name

from tilewright.measure.accuracy import assert_accurate

SCHEDULES = ["auto", "data_parallel", "split_k", "stream_k"]
MIB = 2**20


def sm_count():
    return torch.cuda.get_device_properties().multi_processor_count


@pytest.mark.parametrize("size", [(512, 512, 512), (1100, 4096, 4096), (2304, 2048, 8192)], ids=short_name)
def test_every_schedule(gpu_target, size, poisoned_memory):
    a, b = gpu_target.operands(*size)
    for schedule in SCHEDULES:
        gpu_target.check(a, b, schedule=schedule)


@pytest.mark.parametrize("size", [(16, 248077, 2560), (1024, 50257, 768), (1023, 1025, 4097)], ids=short_name)
def test_odd_sizes(gpu_target, size, poisoned_memory):
    gpu_target.check(*gpu_target.operands(*size))


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("size", [(8, 8192, 8192), (16, 2560, 8192)], ids=short_name)
def test_every_budget(gpu_target, size, schedule):
    m, n, k = size
    a, b = gpu_target.operands(m, n, k)
    results = gpu_target.nans(sm_count(), m, n)
    for sms, out in enumerate(results, start=1):
        gpu_target.matmul(a, b, out=out, schedule=schedule, sms=sms)
    # The extremes of each element bound all its values, and both keep a NaN.
    assert_accurate(results.amin(0), a, b)
    assert_accurate(results.amax(0), a, b)


@pytest.mark.parametrize(
    ("size", "schedule"),
    [((16, 384, 7168), "split_k"), ((16, 384, 7168), "stream_k"), ((1100, 2048, 1024), "stream_k")],
    ids=short_name,
)
def test_a_split_tile_gives_the_same_bits_2000_times(gpu_target, size, schedule):
    a, b = gpu_target.operands(*size)
    first = gpu_target.check(a, b, out_dtype=FP32, schedule=schedule)
    differs = torch.zeros_like(first, dtype=torch.bool)
    for _ in range(2000):
        differs |= gpu_target.matmul(a, b, out_dtype=FP32, schedule=schedule) != first
    assert not differs.any()


def test_batch_invariance_from_decode_to_prefill(gpu_target):
    a, b = gpu_target.operands(2304, 2048, 4096)
    options = {"batch_invariant": True, "out_dtype": FP32}
    whole = gpu_target.check(a, b, schedule="data_parallel", **options)
    cases = [(1, None), (16, None), (16, 20), (200, None), (1100, None), (2304, None), (2304, 47)]
    for m, sms in cases:
        for schedule in ("auto", "stream_k"):
            result = gpu_target.matmul(a[-m:], b, schedule=schedule, sms=sms, **options)
            assert torch.equal(result, whole[-m:]), (m, sms, schedule)


def test_a_chain_of_calls_reads_what_the_last_one_wrote(gpu_target):
    """With dependent launch, a kernel starts before its predecessor ends."""
    start = gpu_target.randn(512, 512)
    shift = torch.eye(512, dtype=start.dtype, device="cuda").roll(1, 0).mT
    buffers = [start.clone(), torch.empty_like(start)]
    for step in range(200):
        gpu_target.matmul(buffers[step % 2], shift, out=buffers[1 - step % 2], schedule=SCHEDULES[step // 50])
    assert torch.equal(buffers[0], start.roll(200, 1))


def test_more_matrices_than_a_grid_dimension_holds(gpu_target):
    gpu_target.check(gpu_target.randn(70_000, 8, 16), gpu_target.randn(70_000, 16, 8, order="column"))


@pytest.mark.parametrize("size", [(16, 4096, 14336), (1100, 4096, 4096), (4096, 4096, 4096)], ids=short_name)
def test_an_aligned_call_needs_little_scratch(gpu_target, size):
    a, b = gpu_target.operands(*size)
    out = gpu_target.nans(*size[:2])
    for schedule in SCHEDULES:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        gpu_target.matmul(a, b, out=out, schedule=schedule)
        assert torch.cuda.max_memory_allocated() - before <= 32 * MIB, schedule


@pytest.mark.much_memory
def test_offsets_past_2_to_the_31(gpu_target):
    """One 4 GiB buffer plays each part in turn. Its last rows lie past 2**31 elements, and are the ones checked."""
    rows, pitch = 2**19 + 256, 4096
    huge = gpu_target.randn(rows, pitch)
    tail = slice(rows - 512, rows)
    small = gpu_target.randn(128, pitch)

    assert_accurate(gpu_target.matmul(huge, small.mT)[tail], huge[tail], small.mT)
    assert_accurate(gpu_target.matmul(small, huge.mT)[:, tail], small, huge[tail].mT)

    batched = huge.view(-1, 256, pitch)[:, :16]
    weights = huge.view(-1, 256, pitch)[:, 16:32].mT
    assert_accurate(gpu_target.matmul(batched, weights)[-2:], batched[-2:], weights[-2:])

    unaligned = huge[:, 1:64]
    assert_accurate(gpu_target.matmul(unaligned, small[:, :63].mT)[tail], unaligned[tail], small[:, :63].mT)

    # Along K. Only the tail of one operand is not zero, which keeps the error bound tight enough to matter.
    left, right = huge[:, :64].mT, huge[:, 64:128]
    left[:, : tail.start] = 0
    assert_accurate(gpu_target.matmul(left, right), left[:, tail], right[tail])

    a, b = gpu_target.operands(rows, pitch, 64)
    before = huge[tail].clone()
    assert_accurate(gpu_target.matmul(a, b, c=huge, out=huge)[tail], a[tail], b, c=before)
