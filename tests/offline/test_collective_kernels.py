"""The fused collectives on sm_90: they are sound, their PTX orders flags and data, and that check can fail."""

import functools
import re

import pytest
from quantized import E4M3, E5M2, INT8
from ranks import COLLECTIVES, eight_bit_exchange, exchange_of
from targets import FP16, FP32

from offline import ordering
from offline.ordering import ACQUIRE, BARRIER, COMMIT, FULL_WAIT, PROXY_FENCE, RELEASE, ordering_defects

pytest.importorskip("triton")
pytest.importorskip("cuda.bindings")

VARIANTS = {
    "reduce_scatter": ((128, 256), {}, {"bias": True, "activation": "gelu"}),
    "all_gather": ((128, 128), {"dtype": FP16, "activation": "swiglu"}, {"activation": "swiglu"}),
    "all_reduce": ((64, 128), {"out_dtype": FP32}, {"c": True, "order": "row"}),
}
EIGHT_BIT_VARIANTS = {
    "reduce_scatter": ((64, 128), {"dtypes": (INT8, INT8)}),
    "all_gather": ((128, 128), {"dtypes": (E4M3, E4M3)}),
    "all_reduce": ((64, 128), {"dtypes": (E5M2, E4M3), "fast_accum": True}),
}
ANNOUNCEMENT = {"wait": FULL_WAIT, "fence": PROXY_FENCE, "barrier": BARRIER, "release": RELEASE}

pytestmark = pytest.mark.parametrize("collective", COLLECTIVES)


@functools.cache
def compiled(in_compiler_process, collective):
    tile, types, options = VARIANTS[collective]
    exchange = exchange_of(collective, 8, 8192, 4096, 1024, **types)
    return in_compiler_process("offline.fused_variants:defects_and_ptx", exchange, tile, options)


@pytest.fixture
def lines(in_compiler_process, collective):
    return compiled(in_compiler_process, collective)[1].splitlines()


def defects(lines, collective):
    return ordering_defects("\n".join(lines), collective, consumers=VARIANTS[collective][0][0] // 64)


def places(lines, pattern):
    search = re.compile(pattern).search
    found = [at for at, line in enumerate(lines) if search(" ".join(line.split()))]
    assert found, pattern
    return found


def announcements(lines):
    """For each peer storer, the line of each piece. They share a block, so here the text is in running order."""
    pieces = {name: places(lines, pattern) for name, pattern in ANNOUNCEMENT.items()}
    return [{name: min(at for at in pieces[name] if at >= wait) for name in pieces} for wait in pieces["wait"]]


def edited(lines, changes):
    return [changes.get(at, line) for at, line in enumerate(lines)]


def without(lines, numbers):
    return edited(lines, dict.fromkeys(numbers, ""))


def test_it_is_sound(in_compiler_process, collective):
    assert compiled(in_compiler_process, collective)[0] == []


def test_flags_and_data_are_in_order(lines, collective):
    assert defects(lines, collective) == set()


def test_with_8_bits_it_is_sound_and_in_order(in_compiler_process, collective):
    tile, types = EIGHT_BIT_VARIANTS[collective]
    exchange = eight_bit_exchange(collective, 8, 8192, 4096, 1024, **types)
    found, ptx = in_compiler_process("offline.fused_variants:defects_and_ptx", exchange, tile, {})
    assert (found, ordering_defects(ptx, collective, consumers=tile[0] // 64)) == ([], set())
    assert "ld.global.nc" not in ptx  # peers write an all-gather's scales while the kernel runs


def test_a_piece_that_one_peer_storer_lacks_is_seen(lines, collective):
    for pieces in announcements(lines):
        for name, at in pieces.items():
            assert defects(without(lines, [at]), collective) == {ordering.EARLY_FLAG.breach}, name
    assert defects(without(lines, places(lines, COMMIT)), collective) == {ordering.EARLY_FLAG.breach}


@pytest.mark.parametrize("pair", [("wait", "fence"), ("fence", "barrier"), ("barrier", "release")], ids="-".join)
def test_swapped_pieces_are_seen(lines, collective, pair):
    first, second = map(announcements(lines)[-1].get, pair)
    swapped = edited(lines, {first: lines[second], second: lines[first]})
    assert defects(swapped, collective) == {ordering.EARLY_FLAG.breach}


@pytest.mark.parametrize(
    ("pattern", "strong", "weak", "defect"),
    [
        (FULL_WAIT, "wait_group", "wait_group.read", ordering.EARLY_FLAG.breach),
        (FULL_WAIT, "wait_group 0", "wait_group 1", ordering.EARLY_FLAG.breach),
        (FULL_WAIT, "cp.async", "@%p1 cp.async", ordering.EARLY_FLAG.breach),
        (PROXY_FENCE, ".global", ".shared::cta", ordering.EARLY_FLAG.breach),
        (RELEASE, ".sys", ".gpu", ordering.WEAK_FLAG),
        (RELEASE, ".release", ".relaxed", ordering.WEAK_FLAG),
    ],
    ids=["read", "one-pending", "one-thread", "shared-fence", "gpu-scope", "relaxed"],
)
def test_a_weakened_piece_is_seen(lines, collective, pattern, strong, weak, defect):
    (at,) = set(announcements(lines)[0].values()).intersection(places(lines, pattern))
    assert defects(edited(lines, {at: lines[at].replace(strong, weak)}), collective) == {defect}


@pytest.mark.parametrize("weak", ["relaxed.sys", "acquire.gpu"])
def test_a_weakened_poll_is_seen(lines, collective, weak):
    for at in places(lines, ACQUIRE):
        weakened = edited(lines, {at: lines[at].replace("acquire.sys", weak)})
        assert defects(weakened, collective) == {ordering.WEAK_POLL}


def test_a_missing_fence_between_a_poll_and_tma_is_seen(lines, collective):
    fences = set(places(lines, PROXY_FENCE)) - {pieces["fence"] for pieces in announcements(lines)}
    found = [defect for at in fences for defect in defects(without(lines, [at]), collective)]
    expected = [ordering.EARLY_COPY.breach] * len(announcements(lines))
    assert sorted(found) == expected + [ordering.EARLY_OPERAND.breach] * (collective == "all_gather")


def test_a_poll_that_is_not_shared_with_the_warp_is_seen(lines, collective):
    assert ordering.EARLY_UNIT.breach in defects(without(lines, places(lines, BARRIER)), collective)
