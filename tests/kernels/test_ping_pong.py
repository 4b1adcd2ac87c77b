"""Consumers that take whole tiles in turn give the bits of consumers that cooperate."""

import itertools
import json
import random
from collections import defaultdict
from dataclasses import replace

import pytest
import torch
from quantized import BLOCKS, E4M3, INT8, operands
from targets import BF16, FP32, Target, on_hopper

import tilewright as tw
from tilewright.measure.accuracy import assert_accurate
from tilewright.spec.plan import Plan, Tile

TILES = [Tile(128, 128, 64), Tile(128, 192, 64), Tile(64, 256, 64)]
# For 12 tiles of 5 steps. CTAs then have odd and even counts of units, and each pipeline goes round more than once.
SCHEDULES = {
    "data_parallel": {"schedule": "data_parallel", "ctas": 5},
    "one_cta": {"schedule": "data_parallel", "ctas": 1},
    "dynamic": {"schedule": "dynamic", "ctas": 3},
    "grid": {"schedule": "grid", "ctas": 2, "grid": tw.Grid(1, 2)},
    "split_k": {"schedule": "split_k", "ctas": 5, "splits": 3},
    "hand_over": {"schedule": "stream_k", "ctas": 5},
    "added_partials": {"schedule": "stream_k", "ctas": 31},
    "pairs": {"schedule": "stream_k", "ctas": 8, "multicast": "b"},
    "fours": {"schedule": "data_parallel", "ctas": 4, "multicast": "ab"},
}


def plan_of(tile=TILES[0], schedule="hand_over", stages=3):
    return Plan("hopper", tile, **SCHEDULES[schedule], warps=8, stages=stages, band=2, ping_pong=True)


def cooperative(plan):
    return replace(plan, ping_pong=False, warps=plan.tile.m // 16)


def ragged(target, tile, **options):
    return target.operands(2 * tile.m - 5, 6 * tile.n - 16, 5 * tile.k - 8, **options)


def check_against_cooperative(target, a, b, plan, **options):
    assert tw.explain(a, b, schedule=plan, **options).multicast == plan.multicast
    expected = target.matmul(a, b, schedule=cooperative(plan), **options).clone()
    assert torch.equal(target.check(a, b, schedule=plan, **options), expected)


@on_hopper
@pytest.mark.parametrize(("schedule", "tile"), list(zip(SCHEDULES, itertools.cycle(TILES))), ids=str)
def test_every_schedule(kernel_target, schedule, tile):
    check_against_cooperative(kernel_target, *ragged(kernel_target, tile), plan_of(tile, schedule))


@on_hopper
@pytest.mark.newest
def test_transposed_operands_and_a_whole_epilogue(kernel_target):
    a, b = ragged(kernel_target, TILES[0], orders=("column", "row"))
    bias, c = kernel_target.randn(b.shape[1]), kernel_target.randn(len(a), b.shape[1])
    check_against_cooperative(kernel_target, a, b, plan_of(), bias=bias, c=c, beta=0.5, activation="gelu")


@on_hopper
@pytest.mark.parametrize("gated", ["swiglu", tw.Gated("silu", interleaved=True)], ids=["halves", "interleaved"])
def test_gates_and_their_pre_activation(kernel_target, gated):
    a, b = ragged(kernel_target, TILES[0])
    preact = kernel_target.nans(len(a), b.shape[1])
    check_against_cooperative(kernel_target, a, b, plan_of(), activation=gated, preact_out=preact)


@on_hopper
def test_fp32_planes(kernel_target):
    tile = Tile(64, 64, 32)
    check_against_cooperative(kernel_target, *ragged(kernel_target, tile, dtype=FP32), plan_of(tile))


@on_hopper
def test_an_odd_product(kernel_target):
    check_against_cooperative(kernel_target, *kernel_target.operands(251, 701, 301), plan_of())


@on_hopper
@pytest.mark.parametrize(
    ("form", "schedule"),
    [*itertools.product(["rows", "depth", "slabs"], ["dynamic", "hand_over"]), ("rows", "pairs"), ("depth", "split_k")],
)
def test_groups(kernel_target, form, schedule):
    """There are empty groups and spare rows, whose blank tiles have no steps and must still pass the order on."""
    plan, sizes = plan_of(schedule=schedule), kernel_target.integers([300, 0, 170, 0, 0, 60])
    plan = replace(plan, schedule="data_parallel") if plan.multicast else plan
    m, n, k = {"rows": (800, 248, 264), "depth": (200, 248, 600), "slabs": (304, 248, 264)}[form]
    a, b = kernel_target.grouped_operands(form, 6, m, n, k)
    assert tw.explain(a, b, sizes=sizes, schedule=plan).multicast == plan.multicast
    expected = kernel_target.grouped_matmul(a, b, sizes=sizes, schedule=cooperative(plan))
    result = kernel_target.check_grouped(a, b, sizes=sizes, schedule=plan)
    # The device weighs each plan's own price of a hand-over, so cut tiles may be added in one plan only.
    assert schedule == "hand_over" or torch.equal(result, expected)


@on_hopper
@pytest.mark.parametrize(
    ("dtype", "scalings", "fast_accum", "tile"),
    [
        (E4M3, BLOCKS, False, Tile(64, 128, 128)),
        (E4M3, ("row", "row"), True, Tile(128, 128, 128)),
        (INT8, ("tensor", "tensor"), False, Tile(128, 128, 128)),
    ],
    ids=["blocks", "fast_accum", "int8"],
)
def test_eight_bit_operands(kernel_target, dtype, scalings, fast_accum, tile):
    a, b = operands(kernel_target, 2 * tile.m - 5, 6 * tile.n, 640, scalings, (dtype, dtype))
    options = {"scale_a": a.scale, "scale_b": b.scale, "fast_accum": fast_accum, "out_dtype": BF16}
    result = kernel_target.matmul(a.values, b.values, schedule=plan_of(tile), **options)
    assert_accurate(result, a.meant, b.meant)
    assert torch.equal(result, kernel_target.matmul(a.values, b.values, schedule=cooperative(plan_of(tile)), **options))


@pytest.mark.parametrize("seed", range(12))
def test_any_interleaving_of_short_and_long_units(seed):
    simulator = pytest.importorskip("simulator")
    draw, target = random.Random(seed), Target("hopper", "cpu")
    schedule = draw.choice(["one_cta", "dynamic", "hand_over", "added_partials"])
    plan = plan_of(Tile(64, 64, 32), schedule, stages=draw.choice([2, 3, 5]))
    a, b = target.operands(64 * draw.randint(1, 3), 64 * draw.randint(1, 5), 32 * draw.choice([1, 2, 4, 7, 12]))
    with simulator.simulated_hopper(32, resident=draw.randint(1, 3), seed=seed):
        check_against_cooperative(target, a, b, plan)


def test_a_consumer_does_not_take_the_other_s_stage_for_its_own(monkeypatch):
    """With as many steps as stages, each unit begins in the slot where the last began, which may not have landed."""
    simulator = pytest.importorskip("simulator")
    monkeypatch.setattr("simulator.scheduler._DISORDER", 1.0)
    target, plan = Target("hopper", "cpu"), plan_of(Tile(64, 64, 32), "one_cta", stages=2)
    a, b = target.operands(256, 256, 64)
    for seed in range(8):
        with simulator.simulated_hopper(seed=seed):
            target.check(a, b, schedule=plan)


@on_hopper
@pytest.mark.parametrize("schedule", ["data_parallel", "added_partials"])
def test_a_trace_has_the_units_of_both_consumers(kernel_target, schedule):
    plan, (a, b) = plan_of(schedule=schedule), ragged(kernel_target, TILES[0])
    with tw.trace() as trace:
        kernel_target.matmul(a, b, schedule=plan)
    (kernel,) = trace.kernels
    steps = defaultdict(list)
    for unit in kernel.units:
        steps[unit.corner] += unit.steps
        assert kernel.start_us <= unit.start_us < unit.end_us <= kernel.end_us
    assert [sorted(done) for done in steps.values()] == [[0, 1, 2, 3, 4]] * 12


@pytest.mark.gpu
@pytest.mark.parametrize("gpu_target", ["hopper"], indirect=True)
@pytest.mark.parametrize("tile", TILES, ids=str)
def test_many_waves_on_the_whole_card(gpu_target, tile):
    plan = replace(plan_of(tile, stages=8), ctas=120, multicast="b")
    check_against_cooperative(gpu_target, *gpu_target.operands(8192, 6144, 512), plan)


def test_the_plan_survives_a_record_and_an_operator_s_schema():
    plan = plan_of()
    assert Plan.from_dict(json.loads(json.dumps(plan.to_dict()))) == Plan._from_text(plan._text) == plan
    assert plan != replace(plan, ping_pong=False) and "ping-pong" in plan.summary


def test_an_untuned_call_takes_it_on_a_short_k_unless_its_stores_would_split_sectors():
    def takes_turns(n, **options):
        a, b = (torch.empty(rows, 512, dtype=BF16, device="meta") for rows in (8192, n))
        return tw.explain(a, b.T, backend="hopper", device="h100", **options).ping_pong

    assert takes_turns(7680) and takes_turns(7680, activation="swiglu")
    assert not takes_turns(7688) and not takes_turns(7680, out_dtype=FP32)


@pytest.mark.parametrize(
    ("changes", "dtype", "reason"),
    [
        ({"warps": 4}, BF16, "ping-pong needs 8 warps"),
        ({"tile": Tile(128, 64, 16)}, FP32, "fp32 needs a step of 32"),
        ({"tile": Tile(256, 64, 64)}, BF16, "64 or 128 rows"),
        ({"tile": Tile(128, 256, 64)}, BF16, "do not fit in the registers"),
        ({"backend": "triton"}, BF16, "only the Hopper kernel"),
    ],
)
def test_a_plan_that_cannot_take_turns_is_refused(changes, dtype, reason):
    a = torch.empty(1024, 1024, dtype=dtype, device="meta")
    with pytest.raises(ValueError, match=reason):
        tw.explain(a, a.T, device="h100", schedule=replace(plan_of(), **changes))
