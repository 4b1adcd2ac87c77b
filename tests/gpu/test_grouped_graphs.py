"""Grouped calls never wait for the GPU, so they can be captured, and replayed on other sizes."""

import contextlib

import pytest
import torch
from profiled import grids_of
from targets import apart

import tilewright as tw
from tilewright.measure.grouped_accuracy import assert_grouped_accurate

SIZES = [5, 0, 19, 9]
OTHER_SIZES = [[0, 40, 0, 0], [0, 0, 0, 0], [10, 10, 10, 10], [-3, 2, 2**31 - 1, 1]]


def capture(function):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return graph, result


@contextlib.contextmanager
def no_sync():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def training_step(target, x, weights, grad, multiply=None, **groups):
    x, weights = x.detach().requires_grad_(), weights.detach().requires_grad_()
    result = (multiply or target.grouped_matmul)(x, weights, **groups)
    return result.detach(), *torch.autograd.grad(result, (x, weights), grad)


def step_inputs(target):
    return *target.grouped_operands("rows", 4, 40, 24, 40), target.randn(40, 24)


def test_each_replay_leaves_its_own_spare_rows(gpu_target):
    (a, b), sizes = gpu_target.grouped_operands("slabs", 4, 40, 24, 40), gpu_target.integers(SIZES)
    out = gpu_target.nans(4, 40, 24)
    graph, _ = capture(lambda: gpu_target.grouped_matmul(a, b, sizes=sizes, out=out, zero_spare=False))
    for values in OTHER_SIZES:
        sizes.copy_(torch.tensor(values))
        out.fill_(torch.nan)
        graph.replay()
        spare = torch.arange(40, device="cuda") >= sizes[:, None]
        assert out[spare].isnan().all()
        assert_grouped_accurate(out.masked_fill(spare[..., None], 0), a, b, sizes=sizes)


@pytest.mark.parametrize("schedule", ["auto", "stream_k", "dynamic"])
def test_a_training_step_replays_on_other_sizes(gpu_target, schedule):
    (x, weights, grad), sizes = step_inputs(gpu_target), gpu_target.integers(SIZES)
    training_step(gpu_target, x, weights, grad, sizes=sizes, schedule=schedule)
    graph, results = capture(lambda: training_step(gpu_target, x, weights, grad, sizes=sizes, schedule=schedule))
    for values in OTHER_SIZES:
        sizes.copy_(torch.tensor(values))
        x.normal_()
        graph.replay()
        for result, operands in zip(results, [(x, weights), (grad, weights.mT), (x.mT, grad)], strict=True):
            assert_grouped_accurate(result, *operands, sizes=values)


@pytest.mark.parametrize("place", ["device", "list", "cpu"])
def test_weight_indices_neither_sync_nor_break_a_capture(gpu_target, place):
    spell = {"device": gpu_target.integers, "list": list, "cpu": torch.tensor}[place]
    inputs, groups = step_inputs(gpu_target), {"sizes": spell(SIZES), "weight_indices": spell([3, 0, 3, -1])}
    expected = training_step(gpu_target, *inputs, **groups)
    with no_sync():
        training_step(gpu_target, *inputs, **groups)
    graph, results = capture(lambda: training_step(gpu_target, *inputs, **groups))
    graph.replay()
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


def test_masked_slabs_do_not_sync(gpu_target):
    inputs = *gpu_target.grouped_operands("slabs", 4, 40, 24, 40), gpu_target.randn(4, 40, 24)
    sizes = gpu_target.integers(SIZES)
    training_step(gpu_target, *inputs, sizes=sizes)
    with no_sync():
        training_step(gpu_target, *inputs, sizes=sizes)


def test_lists_keep_their_addresses_in_a_graph(gpu_target):
    x, weights = gpu_target.grouped_operands("rows", 4, 33, 24, 40)
    pieces, members = apart(x, 0, SIZES), apart(weights)
    graph, result = capture(lambda: gpu_target.grouped_matmul(pieces, members))
    others = apart(-x, 0, SIZES[::-1]), apart(weights.flip(0))
    gpu_target.check_grouped(*others)
    with no_sync():
        gpu_target.grouped_matmul(*others)
    for piece in pieces:
        piece.normal_()
    graph.replay()
    assert_grouped_accurate(result, pieces, members)


@pytest.mark.parametrize("rank", [8, 16, 32, 64])
def test_adapters_are_added_in_a_graph(gpu_target, rank):
    x, shrink = gpu_target.grouped_operands("rows", 6, 48, rank, 4096)
    expand, base = gpu_target.randn(6, rank, 4096, order="column"), gpu_target.randn(48, 4096)
    groups = {"sizes": gpu_target.integers([12] * 4), "weight_indices": gpu_target.integers([0] * 4)}
    y = base.clone()

    def add_adapters():
        low_rank = gpu_target.grouped_matmul(x, shrink, **groups)
        gpu_target.grouped_matmul(low_rank, expand, c=y, out=y, **groups)
        return low_rank

    graph, low_rank = capture(add_adapters)
    for sizes, indices in [([1, 1, 1, 1], [5, -1, 5, 0]), ([30, 0, 1, 17], [2, 3, 4, -1])]:
        groups["sizes"].copy_(torch.tensor(sizes))
        groups["weight_indices"].copy_(torch.tensor(indices))
        y.copy_(base)
        graph.replay()
        assert_grouped_accurate(low_rank, x, shrink, **groups)
        assert_grouped_accurate(y, low_rank, expand, c=base, **groups)


@pytest.mark.parametrize("on_host", [False, True])
def test_inductor_gives_the_same_bits(gpu_target, on_host):
    torch.compiler.reset()
    spell, inputs = list if on_host else gpu_target.integers, step_inputs(gpu_target)
    groups = {"sizes": spell(SIZES), "weight_indices": spell([3, 0, 3, -1]), "backend": gpu_target.backend}
    found, expected = (
        training_step(gpu_target, *inputs, multiply, **groups)
        for multiply in (torch.compile(tw.grouped_matmul, fullgraph=True), tw.grouped_matmul)
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_the_check_variable_reads_sizes_from_the_device(gpu_target, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CHECK", "1")
    (x, weights, _), sizes = step_inputs(gpu_target), gpu_target.integers([5, -1, 19, 9])
    with pytest.raises(ValueError, match="group 1"):
        gpu_target.grouped_matmul(x, weights, sizes=sizes)
    graph, result = capture(lambda: gpu_target.grouped_matmul(x, weights, sizes=sizes))  # a capture cannot read them
    graph.replay()
    assert_grouped_accurate(result, x, weights, sizes=sizes)


@pytest.mark.parametrize("schedule", ["auto", "split_k", "stream_k", "dynamic"])
def test_no_kernel_of_a_training_step_exceeds_the_budget(gpu_target, schedule):
    inputs = *gpu_target.grouped_operands("rows", 6, 3500, 768, 2048), gpu_target.randn(3500, 768)
    options = {"sizes": gpu_target.integers([162, 0, 2577, 446, 0, 83]), "sms": 4, "schedule": schedule}
    training_step(gpu_target, *inputs, **options)
    assert max(ctas for _, ctas in grids_of(lambda: training_step(gpu_target, *inputs, **options))) <= 4


@pytest.mark.gpu
def test_the_torch_backend_clamps_on_a_gpu_too():
    x, weights = torch.randn(40, 16, device="cuda").bfloat16(), torch.randn(4, 16, 8, device="cuda").bfloat16()
    sizes = torch.tensor(OTHER_SIZES[-1], device="cuda")
    assert_grouped_accurate(tw.grouped_matmul(x, weights, sizes=sizes, backend="torch"), x, weights, sizes=sizes)
