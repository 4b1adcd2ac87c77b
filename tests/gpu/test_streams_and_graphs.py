"""Calls that overlap, are replayed, or come from elsewhere than the main thread's default stream."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from targets import short_name

from tilewright.measure.accuracy import assert_accurate

DECODE = (16, 384, 7168)
HANDED_OVER = (1100, 2048, 1024)


def capture(function):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return graph, result


@pytest.mark.parametrize(
    ("size", "schedule"), [(DECODE, "split_k"), (DECODE, "stream_k"), (HANDED_OVER, "stream_k")], ids=short_name
)
def test_a_graph_replays_on_new_values(gpu_target, size, schedule):
    a, b = gpu_target.operands(*size)
    gpu_target.matmul(a, b, schedule=schedule)
    graph, result = capture(lambda: gpu_target.matmul(a, b, schedule=schedule))
    for _ in range(4):
        a.normal_()
        graph.replay()
        assert_accurate(result, a, b)


def test_a_graph_may_repack_an_odd_operand(gpu_target):
    a, b = gpu_target.operands(1023, 1025, 4097)
    gpu_target.matmul(a, b)
    graph, result = capture(lambda: gpu_target.matmul(a, b))
    a.normal_()
    b.neg_()
    graph.replay()
    assert_accurate(result, a, b)


def test_a_new_shape_may_first_appear_under_capture(gpu_target):
    a, b = gpu_target.operands(13, 392, 7176)
    graph, result = capture(lambda: gpu_target.matmul(a, b, schedule="stream_k"))
    graph.replay()
    assert_accurate(result, a, b)


def test_200_captures_in_turn_keep_memory_bounded(gpu_target):
    a, b = gpu_target.operands(*DECODE)
    expected = gpu_target.check(a, b, schedule="split_k")
    out, differs = torch.empty_like(expected), torch.zeros_like(expected, dtype=torch.bool)
    reserved = []
    torch.cuda.synchronize()
    # The bare calls, since `torch.cuda.graph` would wait for the device and empty the cache 200 times.
    with torch.cuda.stream(torch.cuda.Stream()):
        pool, graphs = torch.cuda.graph_pool_handle(), []
        for _ in range(200):
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(pool)
            try:
                gpu_target.matmul(a, b, out=out, schedule="split_k")
            finally:
                graph.capture_end()
            graphs.append(graph)
            for _ in range(2):
                out.fill_(torch.nan)
                graph.replay()
                differs |= out != expected
            reserved.append(torch.cuda.memory_reserved())
    torch.cuda.synchronize()
    assert not differs.any()
    assert reserved[-1] - reserved[10] <= 2**22


def test_a_graph_survives_a_much_larger_call(gpu_target):
    a, b = gpu_target.operands(*DECODE)
    gpu_target.matmul(a, b, schedule="stream_k")
    graph, result = capture(lambda: gpu_target.matmul(a, b, schedule="stream_k"))
    gpu_target.check(*gpu_target.operands(2304, 2048, 8192), schedule="stream_k")
    torch.cuda.empty_cache()
    bystander = gpu_target.nans(2**24)
    graph.replay()
    assert_accurate(result, a, b)
    assert bystander.isnan().all()


def count_differences(launches, expected, rounds):
    """Run each launch on a stream of its own, in turn, and count the elements that ever differ from `expected`."""
    streams = [torch.cuda.Stream() for _ in launches]
    differs = [torch.zeros_like(result, dtype=torch.bool) for result in expected]
    torch.cuda.synchronize()
    for stream in streams:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10**8)  # lets launches pile up, or each would finish before the next is issued
    for _ in range(rounds):
        for stream, launch, wanted, seen in zip(streams, launches, expected, differs, strict=True):
            with torch.cuda.stream(stream):
                seen |= launch() != wanted
    torch.cuda.synchronize()
    return sum(int(seen.sum()) for seen in differs)


@pytest.mark.parametrize("size", [DECODE, (1100, 4096, 4096)], ids=short_name)
def test_stream_k_on_two_streams_at_once(gpu_target, size):
    calls = [gpu_target.operands(*size) for _ in range(2)]
    expected = [gpu_target.check(*call, schedule="stream_k") for call in calls]
    launches = [lambda call=call: gpu_target.matmul(*call, schedule="stream_k") for call in calls]
    assert count_differences(launches, expected, 5000) == 0


def test_two_graphs_and_an_eager_call_at_once(gpu_target):
    calls = [gpu_target.operands(*DECODE) for _ in range(3)]
    expected = [gpu_target.check(*call, schedule="stream_k") for call in calls]

    def replayer(call):
        graph, result = capture(lambda: gpu_target.matmul(*call, schedule="stream_k"))

        def replay():
            graph.replay()
            return result

        return replay

    launches = [replayer(calls[0]), replayer(calls[1]), lambda: gpu_target.matmul(*calls[2], schedule="stream_k")]
    assert count_differences(launches, expected, 500) == 0


@pytest.mark.parametrize("own_streams", [False, True], ids=["one stream", "a stream each"])
def test_threads(gpu_target, own_streams):
    calls = [gpu_target.operands(*DECODE) for _ in range(4)]
    expected = [gpu_target.check(*call, schedule="stream_k") for call in calls]

    def repeat(call):
        with torch.cuda.stream(torch.cuda.Stream() if own_streams else None):
            return [gpu_target.matmul(*call, schedule="stream_k") for _ in range(200)]

    torch.cuda.synchronize()
    with ThreadPoolExecutor(len(calls)) as pool:
        results = list(pool.map(repeat, calls))
    torch.cuda.synchronize()
    for found, wanted in zip(results, expected, strict=True):
        assert (torch.stack(found) == wanted).all()


def test_a_thread_whose_first_cuda_call_is_ours(gpu_target):
    a, b = gpu_target.operands(*HANDED_OVER)
    out = gpu_target.nans(*HANDED_OVER[:2])
    with ThreadPoolExecutor(1) as pool:
        pool.submit(gpu_target.matmul, a, b, out=out, schedule="data_parallel").result()
    assert_accurate(out, a, b)


def check_a_product(target):
    target.check(*target.operands(*DECODE), schedule="stream_k")


def test_a_spawned_process(gpu_target):
    check_a_product(gpu_target)
    process = multiprocessing.get_context("spawn").Process(target=check_a_product, args=(gpu_target,), daemon=True)
    process.start()
    process.join(120)
    process.kill()
    assert process.exitcode == 0


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_the_tensors_device_is_used_and_the_current_one_is_kept(gpu_target):
    check_a_product(gpu_target)
    check_a_product(gpu_target._replace(device="cuda:1"))
    assert torch.cuda.current_device() == 0


def test_tritons_allocator_is_left_alone(gpu_target):
    from triton.runtime import _allocation

    before = _allocation._allocator.get()
    check_a_product(gpu_target)
    assert _allocation._allocator.get() is before


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_no_host_sync(gpu_target):
    a, b = (operand.requires_grad_() for operand in gpu_target.operands(16, 400, 7184))
    odd = gpu_target.operands(1023, 1025, 4097)
    grad = gpu_target.randn(16, 400)
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = gpu_target.matmul(a, b, schedule="stream_k")
        result.backward(grad)
        odd_result = gpu_target.matmul(*odd)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_accurate(result, a, b)
    assert_accurate(a.grad, grad, b.mT)
    assert_accurate(odd_result, *odd)
