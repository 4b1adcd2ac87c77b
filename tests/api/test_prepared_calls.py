"""A prepared call is reused for every call with its key, and for no other."""

import dataclasses

import pytest
import torch
from targets import FP32

import tilewright as tw
from tilewright.measure.accuracy import worst_deviation
from tilewright.runtime import cache


def test_one_form_serves_each_m_of_its_block(kernel_target):
    a, b = kernel_target.operands(128, 72, 40)
    cache.forget()
    for m in (100, 65, 128, 66):
        kernel_target.check(a[:m], b)
    assert len(cache.own.entries) == 1


def test_forms_that_differ_only_in_pitch_or_alignment_are_kept_apart(kernel_target):
    wide, b = kernel_target.randn(24, 96), kernel_target.randn(40, 72, order="column")
    batched = kernel_target.randn(2, 12, 40)
    for a in (batched, wide[:1, :40].expand(24, 40), wide[:, :40], wide[:, 1:41], batched.view(24, 40)):
        kernel_target.check(a, b)


def test_factors_are_read_on_each_call(kernel_target):
    a, b = kernel_target.operands(24, 72, 40)
    c = kernel_target.randn(24, 72)
    for alpha, beta in ((2.0, 3.0), (-0.5, 0.25), (1.0, 0.0)):
        kernel_target.check(a, b, c=c, alpha=alpha, beta=beta)


@pytest.mark.parametrize("order", ["row", "column"])
def test_what_lies_beside_an_aligned_view_is_never_multiplied(kernel_target, order):
    def view(rows, cols):
        frame = kernel_target.nans(208, 208)
        return (frame if order == "row" else frame.T)[:rows, :cols].copy_(kernel_target.randn(rows, cols))

    kernel_target.check(view(131, 77), view(77, 136))


def test_a_batch_is_repacked(kernel_target):
    a, b = kernel_target.randn(3, 130, 33), kernel_target.randn(3, 33, 136, order="column")
    plan = tw.explain(a, b, backend=kernel_target.backend)
    kernel_target.check(a, b, schedule=dataclasses.replace(plan, repack=("a", "b")))


def test_tritons_launcher_gives_the_same_bits(gpu_target, monkeypatch):
    from tilewright.runtime import cuda_launcher

    a, b = gpu_target.operands(300, 520, 1001)
    options = {"bias": gpu_target.randn(520), "alpha": 0.5, "schedule": "split_k"}
    cache.forget()
    expected = gpu_target.check(a, b, **options)
    (prepared,) = cache.own.entries.values()
    assert all(isinstance(launch, cuda_launcher.CudaLaunch) for launch in prepared.program._launches)

    monkeypatch.setattr(cuda_launcher, "_declared_sizes", lambda compiled: None)
    cache.forget()
    assert torch.equal(gpu_target.matmul(a, b, **options), expected)
    (prepared,) = cache.own.entries.values()
    assert not any(isinstance(launch, cuda_launcher.CudaLaunch) for launch in prepared.program._launches)
    cache.forget()


def test_the_error_bound_is_tight(gpu_target):
    """After a product of 1, the tensor cores drop each one that is just under 2**-25."""
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("other tensor cores keep other numbers of bits")
    a = torch.ones(64, 4096, dtype=torch.bfloat16, device="cuda")
    b = torch.full((64, 4096), 0.99 * 2**-25, dtype=torch.bfloat16, device="cuda")
    b[:, 0] = 1
    result = gpu_target.matmul(a, b.T, out_dtype=FP32, batch_invariant=True)
    assert 0.7 < worst_deviation(result, a, b.T).ratio <= 1


def test_what_autograd_keeps_follows_each_call_of_one_key():
    """Rows, factors, host sizes and which inputs need a gradient are not part of the key."""
    weight, stack = (torch.randn(*groups, 8, 6).round().requires_grad_() for groups in ((), (2,)))  # sums are exact
    for rows, alpha, tracks_x in ((5, 2.0, True), (6, 2.0, True), (6, 3.0, True), (6, 3.0, False)):
        x = torch.randn(rows, 8).round().requires_grad_(tracks_x)
        inputs = (weight, x)[: 1 + tracks_x]
        found, expected = (tw.matmul(x, weight, alpha=alpha), alpha * x @ weight)
        torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), inputs) for each in (found, expected)))
    sizes = [2, 4]
    for first in (2, 5):
        sizes[:] = first, 6 - first
        found, expected = tw.grouped_matmul(x, stack, sizes=sizes), torch.cat([*map(torch.mm, x.split(sizes), stack)])
        torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), stack) for each in (found, expected)))
