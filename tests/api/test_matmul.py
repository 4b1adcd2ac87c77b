"""The bare product on every backend: dtypes, layouts, sizes, views, batches and schedules."""

import dataclasses

import pytest
import torch
from targets import BF16, FP16, FP32, Target, launched_plans, short_name, under_schedules

import tilewright as tw
from tilewright.measure.accuracy import assert_accurate

pytestmark = pytest.mark.usefixtures("poisoned_memory")

ORDERS = [("row", "row"), ("row", "column"), ("column", "row"), ("column", "column")]
M, N, K = 136, 144, 200
"""Aligned for TMA, but not a multiple of any tile."""


@pytest.mark.parametrize("orders", ORDERS, ids=short_name)
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=short_name)
def test_dtypes_and_layouts(target, dtype, orders):
    target.check(*target.operands(M, N, K, dtype, orders))


@pytest.mark.parametrize(("orders", "dtype"), list(zip(ORDERS, [FP16, BF16, FP32, BF16], strict=True)), ids=short_name)
def test_odd_sizes(target, orders, dtype):
    target.check(*target.operands(131, 77, 139, dtype, orders))


@pytest.mark.parametrize("orders", [("row", "column"), ("column", "row")], ids=short_name)
def test_tf32(target, orders, tf32):
    target.check(*target.operands(M, N, K, FP32, orders))


@pytest.mark.parametrize("m", [1, 5, 16, 40])
@pytest.mark.parametrize("b_order", ["row", "column"])
def test_few_rows(target, m, b_order):
    target.check(*target.operands(m, N, K, orders=("row", b_order)))


@pytest.mark.parametrize(
    "size", [(9, 24, 1), (9, 24, 7), (9, 24, 15), (9, 1, 24), (1, 1, 24), (1, 1, 1)], ids=short_name
)
def test_tiny_sizes(target, size):
    target.check(*target.operands(*size))


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [((0, 8), (8, 16)), ((4, 8), (8, 0)), ((0, 0), (0, 0)), ((0, 4, 8), (8, 16)), ((2, 0, 4, 8), (1, 8, 16))],
    ids=short_name,
)
def test_empty_result(target, a_shape, b_shape):
    a, b = target.randn(*a_shape), target.randn(*b_shape)
    assert target.check(a, b).shape == (a @ b).shape


@under_schedules("auto", "data_parallel", "split_k", "stream_k")
def test_no_k_gives_zeros_plus_bias(target, schedule):
    a, b = target.operands(9, 24, 0)
    bias = target.randn(24)
    assert torch.equal(target.matmul(a, b, schedule=schedule), a.new_zeros(9, 24))
    assert torch.equal(target.matmul(a, b, bias=bias, schedule=schedule), bias.expand(9, 24))


VIEWS = {
    "odd pitch": lambda buffer: buffer.as_strided((64, 64), (65, 1)),
    "odd start": lambda buffer: buffer.as_strided((64, 64), (64, 1), 1),
    "padded": lambda buffer: buffer.as_strided((64, 64), (80, 1), 16),
    "no unit stride": lambda buffer: buffer.as_strided((64, 64), (131, 2)),
    "one row repeated": lambda buffer: buffer.as_strided((64, 64), (0, 1)),
    "one column repeated": lambda buffer: buffer.as_strided((64, 64), (1, 0)),
    "one element repeated": lambda buffer: buffer.as_strided((64, 64), (0, 0)),
    "sliding window": lambda buffer: buffer.as_strided((64, 64), (8, 1)),
}


@pytest.mark.parametrize("view", VIEWS)
def test_views_read_only_their_own_elements(target, view):
    buffer = target.nans(64 * 131, dtype=FP16)
    elements = VIEWS[view](torch.arange(len(buffer), device=target.device)).unique()
    buffer[elements] = target.randn(len(elements), dtype=FP16)
    operand = VIEWS[view](buffer)
    a, b = target.operands(64, 64, 64, FP16)
    target.check(operand, b)
    target.check(a, operand.mT)


def test_nan_beside_a_ragged_k_is_not_read(target):
    a, b = target.nans(M, K + 8)[:, : K - 3], target.nans(N, K + 8)[:, : K - 3].mT
    target.check(a.copy_(target.randn(*a.shape)), b.copy_(target.randn(*b.shape)))


def test_one_shape_at_aligned_and_unaligned_addresses(target):
    buffer, b = target.randn(64 * 64 + 8, dtype=FP16), target.randn(64, 64, dtype=FP16, order="column")
    for start in (0, 1, 8, 4, 0):
        target.check(buffer[start : start + 64 * 64].view(64, 64), b)


def test_a_repeated_shape_reads_the_new_tensors(target):
    calls = [target.operands(M, N, K) for _ in range(3)]
    results = [target.matmul(a, b) for a, b in calls]
    for result, (a, b) in zip(results, calls, strict=True):
        assert_accurate(result, a, b)


def test_nan_stays_in_its_row_and_column(target):
    a, b = target.operands(M, N, K)
    a[3, K - 1] = b[0, 5] = torch.nan
    expected = torch.zeros(M, N, dtype=torch.bool, device=target.device)
    expected[3] = expected[:, 5] = True
    assert torch.equal(target.matmul(a, b).isnan(), expected)


OUTPUTS = {
    "contiguous": lambda buffer: buffer.as_strided((M, N), (N, 1), 64),
    "padded": lambda buffer: buffer.as_strided((M, N), (N + 16, 1), 64),
    "odd pitch and start": lambda buffer: buffer.as_strided((M, N), (N + 1, 1), 63),
    "column-major": lambda buffer: buffer.as_strided((M, N), (1, M + 8), 64),
    "no unit stride": lambda buffer: buffer.as_strided((M, N), (2 * N + 2, 2), 64),
    "ragged but aligned": lambda buffer: buffer.as_strided((M - 3, N - 3), (N, 1), 64),
    "few rows": lambda buffer: buffer.as_strided((3, N - 3), (N, 1), 64),
}


@pytest.mark.parametrize("view", OUTPUTS)
def test_nothing_outside_out_is_written(target, view):
    buffer = target.nans(4 * M * N)
    out = OUTPUTS[view](buffer)
    target.check(*target.operands(*out.shape, K), out=out)
    assert (~buffer.isnan()).sum() == out.numel()


def test_out_may_be_a_column_slice_beside_an_operand(target):
    buffer = target.randn(M, K + N)
    target.check(buffer[:, :K], target.randn(K, N, order="column"), out=buffer[:, K:])


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((3, 24, 40), (3, 40, 16)),
        ((3, 24, 40), (40, 16)),
        ((24, 40), (3, 40, 16)),
        ((1, 24, 40), (3, 40, 16)),
        ((2, 3, 24, 40), (2, 1, 40, 16)),
        ((2, 1, 24, 40), (3, 40, 16)),
        ((2, 1, 2, 24, 40), (1, 3, 1, 40, 16)),
        ((3, 23, 39), (3, 39, 15)),
        ((40,), (40, 16)),
        ((24, 40), (40,)),
        ((40,), (40,)),
        ((40,), (3, 40, 16)),
        ((3, 24, 40), (40,)),
    ],
    ids=short_name,
)
def test_batches_and_vectors_broadcast_as_in_torch(target, a_shape, b_shape):
    a, b = target.randn(*a_shape), target.randn(*b_shape, order="column" if len(b_shape) > 1 else "row")
    assert target.check(a, b).shape == (a @ b).shape


@pytest.mark.parametrize("batch", [(3,), (2, 3), (2, 3, 2)], ids=short_name)
def test_batch_dimensions_that_do_not_collapse(target, batch):
    inner = tuple(slice(size) for size in batch)
    padded = [size + 1 for size in batch]
    a, b = target.randn(*padded, 25, 40)[inner][..., :24, :], target.randn(*padded, 40, 16, order="column")[inner]
    buffer = target.nans(*padded, 26, 16)
    out = buffer[inner][..., :24, :]
    target.check(a, b, out=out)
    assert (~buffer.isnan()).sum() == out.numel()
    target.check(a, b[(0,) * len(batch)])


def test_heads_interleaved_with_rows(target):
    queries, keys = (target.randn(2, 24, 3, 40).transpose(1, 2) for _ in range(2))
    target.check(queries, keys.mT, out=target.nans(2, 24, 3, 24).transpose(1, 2))


# The budgets that give different plans. On one SM, Stream-K is data-parallel.
BUDGETS = {
    (264, 272, 200): {"data_parallel": (1, 3, 7, None), "split_k": (1, 3, 7, None), "stream_k": (3, 7, None)},
    (16, 72, 1096): {"data_parallel": (None,), "split_k": (1, 3, None), "stream_k": (1, 3, None)},
    (1, 8, 72): {"data_parallel": (None,), "split_k": (1, None), "stream_k": (None,)},
}


@pytest.mark.parametrize(
    ("size", "schedule", "sms"),
    [(size, schedule, sms) for size in BUDGETS for schedule, budgets in BUDGETS[size].items() for sms in budgets],
    ids=short_name,
)
def test_schedules(kernel_target, size, schedule, sms):
    kernel_target.check(*kernel_target.operands(*size), schedule=schedule, sms=sms)


@pytest.mark.parametrize("schedule", ["split_k", "stream_k"])
def test_schedules_run_across_a_batch(kernel_target, schedule):
    a, b = kernel_target.randn(3, 24, 520), kernel_target.randn(3, 520, 16, order="column")
    for sms in (2, 7):
        kernel_target.check(a, b, schedule=schedule, sms=sms)


@pytest.mark.parametrize("sms", [0, 10**6])
def test_no_budget_and_a_huge_one_mean_every_sm(target, sms):
    a, b = target.operands(M, N, K)
    assert torch.equal(target.matmul(a, b, sms=sms), target.matmul(a, b))


def test_a_plan_can_be_pinned(kernel_target):
    a, b = kernel_target.operands(M, N, K)
    usual = tw.explain(a, b, backend=kernel_target.backend)
    plan = next(each for each in (usual, *usual.runners_up) if each.tile != usual.tile)
    plan = dataclasses.replace(plan, schedule="data_parallel", ctas=1, splits=1, multicast=None, in_order=False)
    with launched_plans() as plans:
        assert_accurate(tw.matmul(a, b, schedule=plan), a, b)
    assert [(each.tile, each.ctas) for each in plans] == [(plan.tile, 1)]


def test_linear_takes_the_weight_as_torch_keeps_it(target):
    x, weight, bias = target.randn(2, M // 2, K), target.randn(N, K), target.randn(N)
    assert_accurate(tw.linear(x, weight, bias, backend=target.backend), x, weight.mT, bias=bias)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_auto_runs_what_explain_says(device):
    target = Target("auto", device)
    for size, options in (((64, 128, 256), {}), ((64, 128, 256), {"activation": "gelu"}), ((65, 129, 257), {})):
        a, b = target.operands(*size)
        with launched_plans() as plans:
            target.check(a, b, **options)
        assert plans == [tw.explain(a, b, **options)]
