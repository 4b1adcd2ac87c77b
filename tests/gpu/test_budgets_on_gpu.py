"""Every kernel of a call keeps to its budget, by the SM ids that it records and by the profiler's grids."""

import moe_layers
import pytest
import torch
from profiled import grids_of

import tilewright as tw
from tilewright.measure.accuracy import assert_accurate
from tilewright.runtime.compiler import compiled_count

BUDGETS = (1, 4, 16, 64, 131)
SIZES = [162, 0, 2577, 446, 0, 83]


def training(function, *inputs):
    leaves = [each.requires_grad_() for each in inputs]
    grad = torch.randn_like(function(*leaves))
    return lambda: torch.autograd.grad(function(*leaves), leaves, grad)


def dense(target):
    def layer(a, b, bias, c):
        return target.matmul(a, b, bias=bias, activation="gelu", c=c, beta=0.5)

    return training(layer, *target.operands(2304, 2304, 2304), target.randn(2304), target.randn(2304, 2304))


def repacked_split_k(target):
    a, b = target.operands(1100, 1024, 2047)
    return lambda: target.matmul(a, b, schedule="split_k")


def dynamic(target):
    a, b = target.operands(2304, 4096, 512)
    return lambda: target.matmul(a, b, schedule="dynamic")


def grouped(target):
    def layer(a, b, bias):
        return target.grouped_matmul(a, b, sizes=SIZES, weight_indices=[0, 1, 2, 0, -1, 2], bias=bias)

    return training(layer, *target.grouped_operands("rows", 3, 3500, 2048, 2048), target.randn(3, 2048))


def moe(target):
    layer, grad = moe_layers.make_layer(target, 2048, 4, 8, 1024, 512), target.randn(2048, 1024)
    return lambda: moe_layers.run(target, layer, grad=grad)


each_operation = pytest.mark.parametrize("operation", [dense, repacked_split_k, dynamic, grouped, moe])


def assert_traced_within(trace, n):
    assert [(kernel.name, kernel.ctas, len(kernel.sms)) for kernel in trace.kernels if len(kernel.sms) > n] == []
    assert max(len(kernel.sms) for kernel in trace.kernels) > n // 2
    assert trace.torch_products == 0


def assert_profiled_within(function, n):
    grids = grids_of(function)
    assert [(name, ctas) for name, ctas in grids if ctas > n] == []
    assert max(ctas for _, ctas in grids) > n // 2


@each_operation
def test_recorded_sm_ids_keep_to_the_budget(gpu_target, operation):
    call = operation(gpu_target)
    for n in BUDGETS:
        with tw.trace() as trace, tw.sm_budget(n):
            call()
        assert_traced_within(trace, n)


@each_operation
def test_profiled_grids_keep_to_the_budget(gpu_target, operation):
    call = operation(gpu_target)
    assert max(ctas for _, ctas in grids_of(call)) > 64
    for n in BUDGETS:
        with tw.sm_budget(n):
            assert_profiled_within(call, n)


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "inductor"])
def test_autograd_s_thread_keeps_a_budget_that_has_ended(gpu_target, compiled):
    def layer(a, b, bias):
        return tw.matmul(a, b, bias=bias, activation="gelu", backend=gpu_target.backend)

    if compiled:
        torch.compiler.reset()
        layer = torch.compile(layer, fullgraph=True, options={"compile_threads": 1})
    leaves = [each.requires_grad_() for each in (*gpu_target.operands(2304, 2304, 2304), gpu_target.randn(2304))]
    grad = gpu_target.randn(2304, 2304)
    for n in (16, 4):
        with tw.sm_budget(n):
            result = layer(*leaves)
        assert_profiled_within(lambda result=result: torch.autograd.grad(result, leaves, grad), n)


def test_a_graph_keeps_its_budget_and_each_replay_is_traced(gpu_target):
    a, b = gpu_target.operands(2304, 4096, 512)
    graph = torch.cuda.CUDAGraph()
    with tw.trace() as trace:
        with tw.sm_budget(16), torch.cuda.graph(graph):
            result = gpu_target.matmul(a, b, schedule="dynamic")
        for _ in range(3):
            a.normal_()
            graph.replay()
    assert_accurate(result, a, b)
    assert [kernel.ctas for kernel in trace.kernels] == [1, 16] * 3
    assert_traced_within(trace, 16)
    assert_profiled_within(graph.replay, 16)


@pytest.mark.gpu
def test_auto_leaves_torch_when_there_is_a_budget():
    a = torch.randn(256, 4096, device="cuda").bfloat16()
    b = torch.randn(4096, 4096, device="cuda").bfloat16().T
    with tw.trace() as trace, tw.sm_budget(16):
        result = tw.matmul(a, b)
    assert_traced_within(trace, 16)
    assert_accurate(result, a, b)


def test_a_change_of_budget_compiles_nothing_for_the_same_tile(gpu_target):
    a, b = gpu_target.operands(1100, 2304, 2304)
    tiles = set()
    for sms in range(131, 0, -5):
        before, tile = compiled_count(), tw.explain(a, b, sms=sms, backend=gpu_target.backend).tile
        gpu_target.check(a, b, sms=sms)
        assert compiled_count() == before or tile not in tiles
        tiles.add(tile)


@pytest.mark.parametrize("counts", [(12, 11, 1), (1, 1, 1), (4, 4, 8)], ids=str)
def test_a_grid_launches_that_many_ctas(gpu_target, counts):
    grid, (a, b) = tw.Grid(*counts), gpu_target.operands(3000, 4096, 1024)
    if grid.ctas > torch.cuda.get_device_properties().multi_processor_count:
        pytest.skip("the card is too small")
    gpu_target.check(a, b, schedule=grid)
    assert {ctas for _, ctas in grids_of(lambda: gpu_target.matmul(a, b, schedule=grid))} == {grid.ctas}


def test_tickets_keep_the_bits_on_two_streams_at_once(gpu_target):
    a, b = gpu_target.operands(2304, 4096, 512)
    plan = tw.explain(a, b, schedule="dynamic", backend=gpu_target.backend)
    expected = gpu_target.check(a, b, schedule="data_parallel")
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    differs = torch.zeros(2, dtype=torch.bool, device="cuda")
    torch.cuda.synchronize()
    for turn in range(400):
        with torch.cuda.stream(streams[turn % 2]):
            differs[turn % 2] |= (gpu_target.matmul(a, b, schedule=plan) != expected).any()
    torch.cuda.synchronize()
    assert not differs.any()
