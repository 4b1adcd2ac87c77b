"""Partitions, over a stand-in for the driver's green contexts. `gpu/test_budgets_on_gpu.py` has the real ones."""

import gc

import pytest
import torch
from fake_card import GPU, fake_card

import tilewright as tw
from tilewright.ops import requests
from tilewright.planning.devices import CATALOG
from tilewright.runtime import green_contexts
from tilewright.spec.plan import Request


@pytest.fixture
def card(monkeypatch):
    return fake_card(monkeypatch)


@pytest.mark.parametrize(
    ("counts", "granted"),
    [
        ([64, None], [64, 68]),
        ([None, 1, 10], [112, 8, 12]),
        ([100, 32], [100, 32]),
        ([124, None], [124, 8]),
        ([12, 120], [12, 120]),
        ([8, 16, 24, None], [8, 16, 24, 84]),
        ([16] * 8, [16] * 7 + [20]),
        ([132], [132]),
    ],
    ids=str,
)
def test_counts_round_up_and_no_sm_is_granted_twice(card, counts, granted):
    found = tw.partition_sms(counts)
    assert [partition.sms for partition in found] == granted
    assert [card.sms_of_stream(partition.stream.cuda_stream) for partition in found] == granted
    held = [card.granules_of(partition) for partition in found]
    assert len(set().union(*held)) == sum(map(len, held))


def test_open_partitions_keep_their_sms_from_later_ones(card):
    (first,) = tw.partition_sms([104])
    with pytest.raises(ValueError, match=r"28 of the card's 132 SMs are available, with a granularity of 8.*close a"):
        tw.partition_sms([16, 16])
    (second,) = tw.partition_sms([None], device=0)
    assert second.sms == 28
    assert not card.granules_of(first) & card.granules_of(second)


@pytest.mark.parametrize("counts", [[133], [66, 66], [128, None], [8] * 17], ids=str)
def test_asking_for_too_much_sets_nothing_aside(card, counts):
    with pytest.raises(ValueError, match="132 of the card's 132 SMs are available, with a granularity of 8"):
        tw.partition_sms(counts)
    assert tw.partition_sms([None])[0].sms == 132


def test_closing_waits_once_frees_the_sms_and_leaks_no_context(card):
    for _ in range(3):
        (partition,) = tw.partition_sms([None], device="cuda:0")
        partition.close()
        partition.close()
    assert (card.waits, len(card.streams), partition.sms) == (3, 1, 132)
    with pytest.raises(ValueError, match="closed Partition of 132 SMs"), partition:
        pass


def test_sms_are_held_as_long_as_the_stream_is(card):
    stream = tw.partition_sms([64])[0].stream
    assert tw.partition_sms([None])[0].sms == 68
    del stream
    gc.collect()
    assert tw.partition_sms([None])[0].sms == 132


def test_a_call_takes_the_least_of_partition_and_budget(card):
    def limit(**options):
        return requests.settle(Request(**options), CATALOG["h200"], GPU).sms

    small, large = tw.partition_sms([16, 64])
    with large:
        assert (limit(), limit(sms=100), limit(sms=20), limit(backend="torch")) == (64, 64, 20, None)
        with small:
            assert limit() == 16
        with tw.sm_budget(8):
            assert limit() == 8
        with pytest.raises(ValueError, match="has 65 CTAs, and the call may use 64 SMs"):
            limit(schedule=tw.Grid(5, 13))
    with card.use(small.stream):
        assert limit() == 16
    assert limit() is None


def test_a_call_on_another_stream_inside_the_block_is_refused(card):
    first, second = tw.partition_sms([16, 16])
    with first, card.use(second.stream), pytest.raises(ValueError, match=r"stream=partition\.stream"):
        requests.surroundings(GPU)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((64,), TypeError, "counts=64 is not a list"),
        (([],), ValueError, "at least one entry"),
        (([None, None],), ValueError, "at most one None"),
        (([8, 0],), ValueError, r"counts\[1\]=0 is not positive"),
        (([0.5],), TypeError, r"counts\[0\]=0.5 is not an integer"),
        (([8], "cpu"), ValueError, "device='cpu' is not one of"),
        (([8], 1), ValueError, "device=1 is not one of"),
    ],
)
def test_wrong_arguments_are_named(card, arguments, error, message):
    with pytest.raises(error, match=message):
        tw.partition_sms(*arguments)


def test_an_old_driver_is_named(monkeypatch):
    driver = pytest.importorskip("cuda.bindings.driver")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(driver, "cuDriverGetVersion", lambda: (0, 12020))
    monkeypatch.setattr(green_contexts, "obstacle", green_contexts.obstacle.__wrapped__)
    with pytest.raises(RuntimeError, match=r"needs CUDA's green contexts, but the driver supports CUDA 12\.2"):
        tw.partition_sms([8])
    assert green_contexts.context_query() is None
