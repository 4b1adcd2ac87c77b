"""Grouped products at the sizes of real models."""

import pytest
import torch
from targets import BF16

from tilewright.measure.accuracy import assert_accurate
from tilewright.measure.grouped_accuracy import assert_grouped_accurate

pytestmark = pytest.mark.usefixtures("poisoned_memory")

SKEWED = [162, 0, 2577, 446, 0, 83]


def check_three_passes(target, sizes, n, k, spare=0, **options):
    x, weights = target.grouped_operands("rows", len(sizes), sum(sizes) + spare, n, k)
    grad = target.randn(len(x), n)
    x[sum(sizes) :] = grad[sum(sizes) :] = torch.nan
    result = target.check_grouped(x.requires_grad_(), weights.requires_grad_(), sizes=target.integers(sizes), **options)
    grad_x, grad_weights = torch.autograd.grad(result, (x, weights), grad)
    assert_grouped_accurate(grad_x, grad, weights.mT, sizes=sizes)
    assert_grouped_accurate(grad_weights, x.mT, grad, sizes=sizes)
    return grad_weights


@pytest.mark.parametrize("schedule", ["auto", "data_parallel", "split_k", "stream_k", "dynamic"])
@pytest.mark.parametrize("sms", [None, 13])
def test_skewed_experts(gpu_target, schedule, sms):
    grad_weights = check_three_passes(gpu_target, SKEWED, 768, 2048, spare=301, schedule=schedule, sms=sms)
    assert not grad_weights[[1, 4]].any()


def test_a_decoding_step(gpu_target):
    check_three_passes(gpu_target, [group * 7 % 4 for group in range(32)], 768, 2048)


def test_the_most_groups(gpu_target):
    groups = 2**16
    sizes = gpu_target.integers([group % 3 for group in range(groups)])
    x, weights = gpu_target.grouped_operands("rows", groups, groups - 1, 8, 16)
    result = gpu_target.grouped_matmul(x, weights, sizes=sizes)
    assert_accurate(result[:, None], x[:, None], weights.repeat_interleave(sizes, 0))


@pytest.mark.much_memory
def test_weights_past_2_to_the_31_elements(gpu_target):
    groups, n, k = 64, 14336, 4096
    if torch.cuda.mem_get_info()[0] < 3 * groups * n * k * BF16.itemsize:
        pytest.skip("needs 23 GB of free GPU memory")
    check_three_passes(gpu_target, [0 if group % 9 == 1 else 5 + group for group in range(groups)], n, k)


@pytest.mark.parametrize("schedule", ["split_k", "stream_k", "dynamic"])
def test_repeats_give_the_same_bits(gpu_target, schedule):
    dy, x = gpu_target.grouped_operands("depth", 6, 768, 2048, sum(SKEWED))
    options = {"sizes": gpu_target.integers(SKEWED), "schedule": schedule}
    expected = gpu_target.check_grouped(dy, x, **options)
    differs = torch.zeros_like(expected, dtype=torch.bool)
    for _ in range(100):
        differs |= gpu_target.grouped_matmul(dy, x, **options) != expected
    assert not differs.any()


def test_batch_invariance_from_decoding_to_training(gpu_target):
    x, weights = gpu_target.grouped_operands("rows", 6, sum(SKEWED), 768, 2048)
    few = gpu_target.check_grouped(x[200:203], weights, sizes=[0, 0, 3, 0, 0, 0], batch_invariant=True)
    for options in ({}, {"sms": 13}, {"schedule": "stream_k"}, {"schedule": "dynamic"}):
        many = gpu_target.grouped_matmul(x, weights, sizes=SKEWED, batch_invariant=True, **options)
        assert torch.equal(many[200:203], few)
