"""Real green contexts."""

import itertools

import pytest
import torch
from profiled import grids_of

import tilewright as tw
from tilewright.measure.accuracy import assert_accurate
from tilewright.runtime import green_contexts

pytestmark = pytest.mark.gpu

_NEVER_DESTROYED = []
"""torch's allocator may still refer to the streams of these contexts."""


@pytest.fixture
def partition_sms():
    """`tw.partition_sms`, with what it makes closed after the test."""
    if obstacle := green_contexts.obstacle():
        pytest.skip(obstacle)
    made = []

    def make(counts):
        torch.cuda.synchronize()
        made.extend(tw.partition_sms(counts))
        return made[-len(counts) :]

    yield make
    for partition in made:
        partition.close()


def all_sms():
    return torch.cuda.get_device_properties().multi_processor_count


def sms_used(target, a, b):
    """With a tile for every SM, and as many CTAs as the call may have."""
    with tw.trace() as trace:
        results = [target.matmul(a, b, schedule="data_parallel") for _ in range(4)]
    assert_accurate(results[-1], a, b)
    (ctas,) = {kernel.ctas for kernel in trace.kernels}
    return ctas, frozenset().union(*(kernel.sms for kernel in trace.kernels))


@pytest.mark.parametrize("requests", [[[64, None]], [[1, 10, 24], [None]]], ids=str)
def test_partitions_are_disjoint_and_calls_fill_them(gpu_target, partition_sms, requests):
    a, b = gpu_target.operands(4096, 4096, 1024)
    partitions = [partition for counts in requests for partition in partition_sms(counts)]
    assert sum(partition.sms for partition in partitions) == all_sms()
    found = []
    for partition, asked in zip(partitions, itertools.chain(*requests), strict=True):
        with partition:
            assert torch.cuda.current_stream() == partition.stream
            ctas, sms = sms_used(gpu_target, a, b)
        assert (asked or 1) <= partition.sms == ctas
        assert len(sms) == partition.sms or (gpu_target.backend == "triton" and len(sms) < partition.sms)
        found.append(sms)
    assert len(frozenset().union(*found)) == sum(map(len, found))


def test_the_backward_pass_and_graphs_stay_in_the_partition(gpu_target, partition_sms):
    a, b = (each.requires_grad_() for each in gpu_target.operands(2304, 2304, 2304))
    grad = gpu_target.randn(2304, 2304)
    small, rest = partition_sms([16, None])
    with rest, torch.no_grad():
        _, others = sms_used(gpu_target, a, b)
    graph = torch.cuda.CUDAGraph()
    with tw.trace() as trace:
        with small:
            result = gpu_target.matmul(a, b)
            with torch.no_grad(), torch.cuda.graph(graph, stream=small.stream):
                replayed = gpu_target.matmul(a, b)
        torch.autograd.grad(result, (a, b), grad)
        graph.replay()
    assert [kernel.ctas for kernel in trace.kernels] == [16] * 4
    assert not any(kernel.sms & others for kernel in trace.kernels)
    assert torch.equal(replayed, result)


def test_a_call_on_another_stream_inside_the_block_raises(gpu_target, partition_sms):
    a, b = gpu_target.operands(64, 64, 64)
    (partition,) = partition_sms([8])
    with partition, torch.cuda.stream(torch.cuda.Stream()), pytest.raises(ValueError, match="on another stream"):
        gpu_target.matmul(a, b)


def test_torch_may_run_in_a_partition(partition_sms):
    a = torch.randn(512, 512, device="cuda").bfloat16()
    with partition_sms([16])[0]:
        assert tw.explain(a, a).backend != "torch"
        assert torch.equal(tw.matmul(a, a, backend="torch"), a @ a)


def test_calls_size_themselves_to_torch_s_own_green_contexts(gpu_target, partition_sms):
    a, b = gpu_target.operands(4096, 4096, 1024)
    [(_, on_whole_card)] = grids_of(lambda: gpu_target.matmul(a, b, schedule="data_parallel"))
    out = gpu_target.nans(4096, 4096)
    torch.cuda.synchronize()
    context = torch.cuda.green_contexts.GreenContext.create(32, 0)
    _NEVER_DESTROYED.append(context)

    def call():
        gpu_target.matmul(a, b, schedule="data_parallel", out=out)

    with torch.cuda.stream(context.Stream()):
        assert [ctas for _, ctas in grids_of(call)] == [32]
    context.set_context()
    try:
        assert [ctas for _, ctas in grids_of(call)] == [32]
    finally:
        context.pop_context()
    assert [ctas for _, ctas in grids_of(call)] == [on_whole_card] and all_sms() - 16 < on_whole_card
    assert_accurate(out, a, b)


def test_asking_for_too_much_says_what_there_is(partition_sms):
    with pytest.raises(ValueError, match=rf"{all_sms()} of the card's {all_sms()} SMs .* granularity of \d"):
        partition_sms([all_sms() + 1])


def test_what_a_closed_partition_made_stays_usable_and_memory_does_not_grow(gpu_target, partition_sms):
    a, b = gpu_target.operands(256, 256, 256)
    a.requires_grad_()
    streams, reserved = set(), []
    for _ in range(20):
        first, rest = partition_sms([32, None])
        with first:
            result = gpu_target.matmul(a, b)
        b.record_stream(first.stream)
        streams.add(first.stream.cuda_stream)
        first.close()
        rest.close()
        (grad,) = torch.autograd.grad(result, a, torch.ones_like(result))
        reserved.append(torch.cuda.memory_reserved())
    assert_accurate(grad, torch.ones_like(result), b.T)
    assert len(streams) == 1
    assert reserved[-1] == reserved[4]
