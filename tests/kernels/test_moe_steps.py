"""The steps round the layer's products, at sizes that span several blocks, chunks and CTAs."""

import pytest
import torch
from moe_layers import GPT_OSS, check, make_layer
from targets import BF16, FP32, short_name

from tilewright.ops.moe.halves import steps_for
from tilewright.spec.plan import Request


def steps_on(target, sms=None):
    return steps_for(torch.empty(0, device=target.device), Request(sms=sms, backend=target.backend))


def assert_sorted(routing, ids, experts):
    chosen = [each if 0 <= each < experts else experts for each in ids.flatten().tolist()]
    slots = sorted(range(len(chosen)), key=chosen.__getitem__)
    row_of = {slot: row for row, slot in enumerate(slots) if chosen[slot] < experts}
    counts = torch.tensor(chosen, dtype=torch.int64).bincount(minlength=experts + 1)
    assert routing.slots.tolist() == slots
    assert routing.experts.tolist() == sorted(chosen)
    assert routing.rows.flatten().tolist() == [row_of.get(slot, -1) for slot in range(len(chosen))]
    assert routing.ends.tolist() == counts[:-1].cumsum(0).tolist()
    assert all(tensor.dtype == torch.int32 and tensor.is_contiguous() for tensor in routing)


def random_ids(target, tokens, top_k, experts):
    """Column-major, with some that name no expert."""
    ids = torch.randint(-1, experts + 1, (top_k, tokens), device=target.device).T
    ids[::5, 0] += 2**32
    return ids


@pytest.mark.usefixtures("poisoned_memory")
@pytest.mark.parametrize(
    ("tokens", "top_k", "experts", "sms"), [(1, 1, 1, None), (171, 3, 5, 3), (3, 2, 300, None), (700, 3, 20, 3)]
)
def test_sort(steps_target, tokens, top_k, experts, sms):
    ids = random_ids(steps_target, tokens, top_k, experts)
    assert_sorted(steps_on(steps_target, sms).sort(ids, experts), ids, experts)


@pytest.mark.usefixtures("poisoned_memory")
def test_sort_with_long_chunks_and_many_experts(steps_target, monkeypatch):
    if steps_target.backend != "torch":
        monkeypatch.setattr("tilewright.lowering.moe_kernels.MOST_TABLE_CELLS", 4000)
    ids = random_ids(steps_target, 1100, 2, 1100).int()
    ids[100:400] = 1050
    assert_sorted(steps_on(steps_target).sort(ids, 1100), ids, 1100)


@pytest.mark.parametrize(
    "sizes", [(8192, 8, 128), (8192, 8, 4096), (8192, 8, 65536), (256, 8, 65536), (100_003, 3, 2)], ids=short_name
)
def test_sort_at_full_size(gpu_target, sizes):
    ids = random_ids(gpu_target, *sizes)
    for sms in (None, 5):
        assert_sorted(steps_on(gpu_target, sms).sort(ids, sizes[2]), ids, sizes[2])


def test_combine_adds_in_the_order_of_the_choices_and_rounds_once(steps_target):
    """The weights are powers of two, so a fused multiply-add changes nothing."""
    steps, ids = steps_on(steps_target, sms=3), random_ids(steps_target, 19, 11, 6)
    routing, rows = steps.sort(ids, 6), steps_target.randn(19 * 11, 304)
    weights = 2.0 ** torch.randint(-12, 12, ids.shape, device=steps_target.device)
    expected = torch.zeros(19, 304, dtype=FP32, device=steps_target.device)
    for chosen, weight in zip(routing.rows.T, weights.T, strict=True):
        expected += (rows[chosen] * weight[:, None]).where(chosen[:, None] >= 0, 0)
    assert torch.equal(steps.combine(rows, routing, weights), expected.to(BF16))


@pytest.mark.usefixtures("poisoned_memory")
@pytest.mark.parametrize(
    ("sizes", "activation"),
    [((17, 9, 2, 32, 16), GPT_OSS), ((8, 2, 2, 272, 272), GPT_OSS), ((8, 2, 2, 272, 272), "swiglu")],
    ids=["many-rows", "wide-interleaved", "wide"],
)
def test_several_blocks(steps_target, sizes, activation):
    options = {"biased": True, "order": "column"} if activation == GPT_OSS else {}
    check(steps_target, make_layer(steps_target, *sizes, **options), activation, sms=2)
