"""FlashInfer's `green_ctx`, over a stand-in for the driver and on a real one."""

import types

import pytest
import torch
from fake_card import GPU, fake_card
from targets import Target

import tilewright as tw
from tilewright.compat.flashinfer.green_ctx import (
    get_sm_count_constraint,
    split_device_green_ctx,
    split_device_green_ctx_by_sm_count,
)
from tilewright.measure.accuracy import assert_accurate
from tilewright.runtime import green_contexts, partitions

# FlashInfer's own grid, with the counts that it grants on Hopper.
EQUAL_GROUPS = [(groups, count) for groups in (1, 2, 3) for count in (16, 32)]
COUNTS = [
    *[(counts, counts) for counts in ([16, 16, 16], [8, 16, 24], [32], [8, 8, 8, 8])],
    ([1, 2, 3, 4], [8, 8, 8, 8]),
    ([7, 8, 9, 10], [8, 8, 16, 16]),
    ([15, 16, 17, 18], [16, 16, 24, 24]),
]


@pytest.fixture
def card(monkeypatch):
    return fake_card(monkeypatch)


@pytest.fixture
def h200(card, monkeypatch):
    def resource_of(context, kind):
        return 0, types.SimpleNamespace(sm=types.SimpleNamespace(smCount=card.sms_of_stream(context)))

    driver = types.SimpleNamespace(
        cuStreamGetGreenCtx=lambda stream: (0, stream),
        cuGreenCtxGetDevResource=resource_of,
        CUdevResourceType=types.SimpleNamespace(CU_DEV_RESOURCE_TYPE_SM=1),
    )
    monkeypatch.setattr(green_contexts, "_driver", lambda: driver)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (9, 0))
    return card


@pytest.fixture
def real_sms():
    if obstacle := green_contexts.obstacle():
        pytest.skip(obstacle)
    if torch.cuda.get_device_capability(GPU) != (9, 0):
        pytest.skip("the counts are those of a Hopper GPU")
    return torch.cuda.get_device_properties(GPU).multi_processor_count


def check_grid(all_sms):
    """Every split is kept while the next is made."""
    splits = [(split_device_green_ctx(GPU, groups, count), [count] * groups) for groups, count in EQUAL_GROUPS]
    splits += [(split_device_green_ctx_by_sm_count(GPU, counts), granted) for counts, granted in COUNTS]
    for (streams, resources), granted in splits:
        expected = [*granted, all_sms - sum(granted)]
        assert [resource.sm.smCount for resource in resources] == expected
        for stream, sms in zip(streams, expected, strict=True):
            with torch.cuda.stream(stream):
                assert partitions.probe_of(GPU)() == sms


def test_flashinfer_s_grid(h200):
    check_grid(132)


@pytest.mark.gpu
def test_flashinfer_s_grid_on_a_gpu(real_sms):
    check_grid(real_sms)


@pytest.mark.gpu
def test_the_streams_of_a_split_run_products_on_sms_of_their_own(real_sms):
    a, b = Target("auto", "cuda").operands(4096, 4096, 1024)
    streams, resources = split_device_green_ctx_by_sm_count(GPU, [8, 16, 24])
    used = []
    for stream, resource in zip(streams, resources, strict=True):
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            with tw.trace() as trace:
                result = tw.matmul(a, b, schedule="data_parallel")
            assert_accurate(result, a, b)
        (kernel,) = trace.kernels
        assert kernel.ctas == resource.sm.smCount
        used.append(kernel.sms)
    assert len(frozenset().union(*used)) == sum(map(len, used))


def test_a_split_is_disjoint_and_sets_nothing_aside(h200):
    (partition,) = tw.partition_sms([64])
    streams, _ = split_device_green_ctx(torch.device("cuda"), 3, 17)
    granules = [granule.resource for stream in streams for granule in h200.streams[stream.cuda_stream]]
    assert sorted(granules) == list(range(16))
    assert tw.partition_sms([None])[0].sms == 132 - partition.sms


def test_splitting_again_makes_no_more_contexts(h200):
    for _ in range(3):
        split_device_green_ctx(GPU, 2, 16)
    assert len(h200.streams) == 3


@pytest.mark.parametrize(
    ("function", "arguments", "error", "message"),
    [
        (split_device_green_ctx, (GPU, 5, 32), RuntimeError, r"\[32, 32, 32, 32, 32\] SMs, .* of the card's 132"),
        (split_device_green_ctx, (GPU, 0, 16), ValueError, "num_groups=0 is not positive"),
        (split_device_green_ctx, (GPU, 2, 0.5), TypeError, r"min_count=0\.5 is not an integer"),
        (split_device_green_ctx, (torch.device("cpu"), 2, 16), ValueError, "is not one of the 1 GPUs"),
        (split_device_green_ctx_by_sm_count, (GPU, [128]), RuntimeError, "and one for the rest, do not fit"),
        (split_device_green_ctx_by_sm_count, (GPU, [8, 0]), ValueError, r"sm_counts\[1\]=0 is not positive"),
        (split_device_green_ctx_by_sm_count, (GPU, []), ValueError, r"sm_counts=\[\] is empty"),
        (split_device_green_ctx_by_sm_count, (GPU, 8), TypeError, "sm_counts=8 is not a list"),
    ],
)
def test_a_wrong_split_is_named_and_makes_no_context(h200, function, arguments, error, message):
    with pytest.raises(error, match=message):
        function(*arguments)
    assert not h200.streams


def test_a_machine_without_green_contexts_is_named(monkeypatch):
    monkeypatch.setattr(green_contexts, "obstacle", lambda: "torch finds no NVIDIA GPU")
    with pytest.raises(RuntimeError, match="needs CUDA's green contexts, but torch finds no NVIDIA GPU"):
        split_device_green_ctx(GPU, 2, 16)


def test_the_constraint_of_each_architecture():
    found = [get_sm_count_constraint(major, 0) for major in (6, 7, 8, 9, 12)]
    assert found == [(1, 1), (2, 2), (4, 2), (8, 8), (8, 8)]
    with pytest.raises(ValueError, match=r"compute capability 5\.2"):
        get_sm_count_constraint(5, 2)
